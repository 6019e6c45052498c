//! The shuffle protocol against captured traffic.

use std::fs;
use std::time::Duration;

use ringmerge::format::FormatError;
use ringmerge::format::shuffle::*;

use crate::support::fixtures;

const JOB: &str = "job_1700000000000_0001";

fn read(name: &str) -> Vec<u8> {
    fs::read(fixtures().join("http").join(name)).unwrap()
}

/// The head's verdict and the body of a captured reply.
fn captured(name: &str) -> (Reply, Vec<u8>) {
    let request = String::from_utf8(read(&format!("captures/{name}.request"))).unwrap();
    let hash = request.lines().find_map(|line| line.strip_prefix("UrlHash: "));
    let expected = reply_hash(&read("secret"), hash.unwrap_or_default());
    let response = read(&format!("captures/{name}.response"));
    let (reply, head_bytes) = parse_reply(&response, &expected).unwrap().unwrap();
    for len in 0..head_bytes {
        assert_eq!(parse_reply(&response[..len], &expected), Ok(None));
    }
    (reply, response[head_bytes..].to_vec())
}

#[test]
fn requests_are_signed_as_hadoops_are() {
    let (secret, port) = (read("secret"), 46239);
    let maps = ["attempt_1700000000000_0001_m_000000_0", "attempt_1700000000000_0001_m_000001_0"];
    let ours = request("127.0.0.1:46239", port, &secret, JOB, 0, &maps);
    let text = String::from_utf8(ours.bytes).unwrap();
    let hadoops = String::from_utf8(read("captures/fetcher-close-0.request")).unwrap();
    for line in text.lines().filter(|line| *line != "Connection: close") {
        assert!(hadoops.lines().any(|theirs| theirs == line), "{line}");
    }
    let response = read("captures/fetcher-close-0.response");
    let verdict = |hash| parse_reply(&response, hash).unwrap().unwrap().0;
    assert_eq!(verdict(&ours.reply_hash), Reply::Ok);
    assert_eq!(verdict("other"), Reply::WrongHash);

    let target = text.split(' ').nth(1).unwrap();
    let hash = url_hash(&secret, port, target);
    assert!(verify_url_hash(&secret, port, target, hash.as_bytes()));
    assert!(!verify_url_hash(&secret, port + 1, target, hash.as_bytes()));
    assert!(!verify_url_hash(&secret, port, target, b""));
}

#[test]
fn map_headers_are_read_and_written_back() {
    let (_, body) = captured("fetcher-keep-alive-0");
    let (mut rest, mut maps) = (&body[..], 0);
    while let Some((header, len)) = MapHeader::parse(rest).unwrap() {
        assert!((0..len).all(|cut| MapHeader::parse(&rest[..cut]) == Ok(None)));
        let mut encoded = Vec::new();
        header.encode(&mut encoded);
        assert_eq!(encoded, rest[..len]);
        assert_eq!(header.stored_bytes, header.raw_bytes + 4);
        rest = &rest[len + header.stored_bytes as usize..];
        maps += 1;
    }
    assert_eq!((maps, rest.len()), (2, 0));
}

#[test]
fn failures_are_told_apart() {
    assert_eq!(captured("error-bad-hash").0, Reply::Refused { status: 401 });
    assert_eq!(captured("error-wrong-version").0, Reply::Refused { status: 400 });
    let (reply, body) = captured("error-unknown-map");
    assert_eq!(reply, Reply::Ok);
    assert_eq!(MapHeader::parse(&body[..5]), Err(FormatError::SplicedReply));

    let verdict = |head: &str| parse_reply(head.as_bytes(), "").map(|reply| reply.unwrap().0);
    let busy = |ms| Ok(Reply::Busy { retry_after: Duration::from_millis(ms) });
    assert_eq!(verdict("HTTP/1.1 429 Busy\r\nretry-after: 20\r\n\r\n"), busy(20));
    assert_eq!(verdict("HTTP/1.1 429 Busy\r\nRetry-After: -1\r\n\r\n"), busy(1000));
    assert_eq!(verdict("HTTP/1.1 200 OK\r\n\r\n"), Ok(Reply::WrongVersion));
    assert!(verdict("SSH-2.0-OpenSSH\r\n").is_err());
    assert!(verdict(&format!("HTTP/1.1 200 OK\r\nx: {}", "y".repeat(HEAD_BYTES_MAX))).is_err());

    for bad in [&b"\x00"[..], b"\x8e\x03\xe9", b"\x09..", b"\x01a\xff\x00\x00"] {
        assert!(MapHeader::parse(bad).is_err(), "{bad:?}");
    }
    assert!(is_valid_id(JOB) && !is_valid_id("") && !is_valid_id("../x"));
}

/// The signatures are those of the JDK's `javax.crypto.Mac`.
#[test]
fn every_hmac_algorithm_signs_as_java_does() {
    const TARGET: &str = "/mapOutput?job=job_1_0001&reduce=0&map=attempt_1_0001_m_000000_0";
    for (name, signature) in [
        ("HmacMD5", "jo0V1wl3qPPm0BPbOg8DlA=="),
        ("HmacSHA1", "h7JhRRGIi2BtCiSfabak5CPLuLM="),
        ("HmacSHA224", "iJLSlHU5hUOkzRlxDHoWV67Q/2ZCAnVvKMa/sw=="),
        ("HmacSHA256", "nqjRkYxvVWGdLZ4wnpH+UX2It5m8swtbrIRCxe8+UW4="),
        ("HmacSHA384", "7U7N2ezefrgZgBTGSxitdoQX/LBZCmwlMmKcYPtB6dx1dvRlrmjxT5Am/WEuLMFx"),
        (
            "HmacSHA512",
            "TPyoeCoZmQYNU1S+DYZ0mHcgsE7MJhT+TZie0yfie8bJyCdJtMisv8gQddYhRCJKxxwjKteXNkwC/5y98p1Mew==",
        ),
        ("HmacSHA512/224", "BnFM2FhRbWjWn3cPi/MXWgM+ZaqzUqh8fY9dsg=="),
        ("HmacSHA512/256", "5wCJWdJchw2TcUANX8FtQuGNISU/zr5VBx2FolCwWBE="),
        ("HmacSHA3-224", "8QmkC2i48FguKNOuyWpe4wPzzziozbIwhAhwlQ=="),
        ("HmacSHA3-256", "2/aNWejb1B1jXDBzTiwNbnaXGKS35/b452wnVLCZxZI="),
        ("HmacSHA3-384", "uGH57UsG/0oAZaqc0wqQhc9D8mXvFL1AuZUoMPKygp8vYWtSPlEj6RQmlVdyUb6Z"),
        (
            "HmacSHA3-512",
            "KSwGvWQ5xD4iiWlRTeHj+MMdmMrcG5K5a3KUBJNp1gKB51s8S0YkmkGW9c83PTzMUv3wajOHTU6mr75nOKvAyw==",
        ),
    ] {
        let secret = Secret { algorithm: name.to_uppercase().parse().unwrap(), key: b"secret" };
        assert_eq!(url_hash(secret, 13562, TARGET), signature, "{name}");
        assert!(verify_url_hash(secret, 13562, TARGET, signature.as_bytes()));
        assert_eq!(
            verify_url_hash(b"secret", 13562, TARGET, signature.as_bytes()),
            name == "HmacSHA1"
        );
    }
    assert_eq!("HmacSM3".parse::<HmacAlgorithm>(), Err(FormatError::UnknownHmac("HmacSM3".into())));
}
