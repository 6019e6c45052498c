//! Every job that Hadoop wrote gives Hadoop's digests and texts, by every route.

use std::io::Read;
use std::path::Path;

use crate::support::{FIXTURES, Sandbox};

fn check_all(io: &str, served: bool) {
    let mut jobs = 0;
    for entry in Path::new(FIXTURES).read_dir().unwrap() {
        let dir = entry.unwrap().path();
        if dir.join("job.json").exists() {
            check(dir.file_name().unwrap().to_str().unwrap(), io, served);
            jobs += 1;
        }
    }
    assert!(jobs >= 30);
}

fn check(name: &str, io: &str, served: bool) {
    let sandbox = Sandbox::with_job(name);
    let server = served.then(|| sandbox.serve("job"));
    let from = server.as_ref().map_or(String::new(), |(_, address)| format!("--from {address}"));
    let expected = sandbox.json("job/expected.json");
    let expected = expected["partitions"].as_array().unwrap();

    for reducer in expected[0]["text"].as_object().unwrap().keys() {
        let flags = format!("{from} --io {io} --reducer {reducer} --output {reducer}");
        sandbox.ok(&format!("reduce job {flags} --digest --report report.json"));
        let report = sandbox.json("report.json");
        assert_eq!(report["io"]["backend"], if io == "sync" { "sync" } else { "io_uring" });
        assert_eq!(report["partitions"].as_array().unwrap().len(), expected.len());
        for (partition, expected) in expected.iter().enumerate() {
            for field in
                ["partition", "records", "groups", "bytes", "keys_sha256", "records_crc_sum"]
            {
                assert_eq!(
                    report["partitions"][partition][field], expected[field],
                    "{name}: {field}"
                );
            }
            let ours = sandbox.read(format!("{reducer}/part-r-{partition:05}"));
            let theirs = expected_text(&sandbox, expected["text"][reducer].as_str().unwrap());
            let [ours, theirs] = [&ours, &theirs].map(|text| comparable(name, reducer, text));
            assert!(ours == theirs, "{name}: {reducer} of partition {partition}");
        }
    }
}

fn expected_text(sandbox: &Sandbox, file: &str) -> Vec<u8> {
    let bytes = sandbox.read(format!("job/{file}"));
    if !file.ends_with(".gz") {
        return bytes;
    }
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(&bytes[..]).read_to_end(&mut text).unwrap();
    text
}

/// The lines, less what may differ: Hadoop leaves the order of one key's values open (the digest
/// has the keys' order), and Java 17 prints some floats with more digits than they need.
fn comparable(name: &str, reducer: &str, text: &[u8]) -> Vec<Vec<u8>> {
    let by_value = |line: &[u8]| {
        let (key, value) = str::from_utf8(line).ok()?.split_once('\t')?;
        let key: f64 = match name {
            "key-float" => key.parse::<f32>().unwrap().into(),
            "key-double" => key.parse().unwrap(),
            _ => return None,
        };
        Some(format!("{key:?}\t{value}").into_bytes())
    };
    let lines = text.split(|&byte| byte == b'\n');
    let mut lines: Vec<_> =
        lines.map(|line| by_value(line).unwrap_or_else(|| line.into())).collect();
    if reducer == "identity" {
        lines.sort();
    }
    lines
}

fn io_uring_is_allowed() -> bool {
    let ring = io_uring::IoUring::new(2);
    ring.inspect_err(|error| crate::ring::refused(format_args!("this host refuses it: {error}")))
        .is_ok()
}

#[test]
fn from_files_on_io_uring() {
    if io_uring_is_allowed() {
        check_all("uring", false);
    }
}

#[test]
fn from_a_server_on_io_uring() {
    if io_uring_is_allowed() {
        check_all("uring", true);
    }
}

#[test]
fn from_files_on_the_fallback() {
    check_all("sync", false);
}

#[test]
fn from_a_server_on_the_fallback() {
    check_all("sync", true);
}

#[test]
fn job_directories_of_the_first_release_give_its_results() {
    for verb in ["pack", "gen"] {
        let sandbox = Sandbox::with_job(&format!("release-0.1.0/{verb}"));
        let expected = std::fs::read_to_string(format!("{FIXTURES}/release-0.1.0/{verb}.txt"));
        let expected = expected.unwrap();
        let (_server, address) = sandbox.serve("job");
        assert_eq!(sandbox.ok("reduce job"), expected);
        assert_eq!(sandbox.ok(&format!("reduce job --from {address}")), expected);
    }
}
