//! A run that cannot be right says why, exits with 1 and commits nothing.

use std::fs;

use ringmerge::format::{Codec, MapOutputWriter};
use socket2::{Domain, Socket, Type};

use crate::support::Sandbox;

/// Three maps of two partitions.
fn job() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 3 --partitions 2 --bytes 30k");
    sandbox
}

#[track_caller]
fn fails(sandbox: &Sandbox, flags: &str, words: &[&str]) -> String {
    let stderr =
        sandbox.exits(&format!("reduce job --output out --retry-for 200ms {flags}"), 1, words);
    assert_eq!(sandbox.list("out"), [""; 0]);
    stderr
}

#[track_caller]
fn fails_by_every_route(sandbox: &Sandbox, words: &[&str]) {
    let (_server, address) = sandbox.serve("job");
    for io in ["auto", "sync"] {
        fails(sandbox, &format!("--io {io}"), words);
        fails(sandbox, &format!("--io {io} --from {address}"), words);
    }
}

#[test]
fn a_flipped_bit_in_the_last_partition() {
    let sandbox = job();
    sandbox
        .edit(&sandbox.map_outputs("job")[1], |bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 1);
    fails_by_every_route(&sandbox, &["m_000001_0", "checksum"]);
}

#[test]
fn a_truncated_or_missing_file_or_index() {
    for name in ["file.out", "file.out.index"] {
        let sandbox = job();
        let path = sandbox.map_outputs("job")[2].with_file_name(name);
        sandbox.edit(&path, |bytes| bytes.truncate(bytes.len() - 5));
        fails_by_every_route(&sandbox, &["m_000002_0"]);
        fs::remove_file(path).unwrap();
        fails_by_every_route(&sandbox, &["m_000002_0"]);
    }
}

#[test]
fn an_unsorted_map() {
    let sandbox = job();
    let mut writer = MapOutputWriter::new(Vec::new(), Codec::None);
    writer.end_partition().unwrap();
    writer.append(b"\x04pear", b"\x00").unwrap();
    writer.append(b"\x05apple", b"\x00").unwrap();
    writer.end_partition().unwrap();
    let (data, index) = writer.finish().unwrap();
    let path = &sandbox.map_outputs("job")[1];
    sandbox.write(path, data);
    sandbox.write(path.with_extension("out.index"), index);
    fails_by_every_route(&sandbox, &["m_000001_0", "not sorted", "pear", "apple"]);
}

#[test]
fn the_wrong_codec_or_key_type_names_its_flag() {
    let sandbox = job();
    fails(&sandbox, "--codec snappy", &["--codec"]);
    fails(&sandbox, "--key-type long", &["--key-type"]);
}

#[test]
fn a_key_over_the_limit_names_the_flag_that_admits_it() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 2 --key-size 100k --bytes 400k");
    fails(&sandbox, "", &["--max-key-size"]);
    assert_eq!(sandbox.ok("reduce job --max-key-size 128k").lines().count(), 4);
}

#[test]
fn a_wrong_secret_which_is_never_shown() {
    let sandbox = job();
    let (_server, address) = sandbox.serve("job");
    sandbox.write("job/secret", "swordfish");
    let stderr = fails(&sandbox, &format!("--from {address}"), &["secret", &address]);
    assert!(!stderr.contains("swordfish"));
}

#[test]
fn a_dead_server_is_warned_of_before_the_run_gives_up() {
    // Bound but not listening, so that nothing else can take the port.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    let stderr = fails(&job(), &format!("--from {address}"), &["refused", "--retry-for"]);
    let lines: Vec<_> = stderr.lines().collect();
    assert!(
        lines.len() == 2 && lines[0].contains(&address) && lines[0].contains("retrying"),
        "{stderr}"
    );
}

#[test]
fn a_server_that_has_more_partitions_than_the_settings() {
    let sandbox = job();
    let (_server, address) = sandbox.serve("job");
    sandbox.edit_manifest(|manifest| manifest["partitions"] = 1.into());
    fails(&sandbox, &format!("--from {address}"), &[&address, "has partition 1"]);
    let output = sandbox.command(&format!("reduce job --from {address}")).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
}

#[test]
fn what_fails_after_the_commit_has_a_status_of_its_own() {
    let sandbox = job();
    for (flag, out) in [("--report", "a"), ("--trace", "b")] {
        let line = format!("reduce job --output {out} {flag} /dev/full");
        sandbox.exits(&line, 3, &["result is complete", flag]);
        assert_eq!(sandbox.list(out), ["_SUCCESS", "part-r-00000", "part-r-00001"]);
    }
    sandbox.write("lines", "a\t1\n");
    for (verb, out) in [("gen --bytes 1k", "c"), ("pack lines", "d")] {
        let full = fs::File::create("/dev/full").unwrap();
        let output = sandbox.command(&format!("{verb} --out {out}")).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(3), "{verb}");
        sandbox.ok(&format!("inspect {out}"));
    }
}
