//! Where the result and the report go.

use std::io::Read;

use crate::support::{Running, Sandbox, first_line, succeeds};

#[test]
fn stdout_has_the_partitions_in_order_however_many_run_at_once() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 4 --partitions 9 --bytes 6m");
    sandbox.ok("reduce job --output out --concurrent-reduces 3");
    let names = sandbox.list("out");
    assert_eq!((names.len(), names[0].as_str()), (10, "_SUCCESS"));
    let files: Vec<u8> =
        names.iter().flat_map(|name| sandbox.read(format!("out/{name}"))).collect();
    sandbox.exits("reduce job --concurrent-reduces 9 --memory 16m", 2, &["too little"]);
    for at_once in [1, 4] {
        let output = sandbox
            .command(&format!("reduce job --concurrent-reduces {at_once}"))
            .output()
            .unwrap();
        assert!(output.status.success() && output.stdout == files && output.stderr.is_empty());
    }
}

/// A later partition that waits for its turn with a long record must not keep an earlier one from its own.
#[test]
fn long_records_reach_stdout_from_partitions_that_run_at_once() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 3 --partitions 4 --bytes 150m --value-size 7m");
    let print =
        |at_once| sandbox.ok(&format!("reduce job --memory 64m --concurrent-reduces {at_once}"));
    let alone = print(1);
    assert!(alone.len() > 100 << 20 && print(4) == alone);
}

#[test]
fn single_partitions_share_a_directory_and_overwrite_nothing() {
    let sandbox = Sandbox::with_job("real-map-none");
    sandbox.ok("reduce job --output out --partition 1 --reducer sum");
    sandbox.exits("reduce job --output out", 2, &["part-r-00001"]);
    sandbox.ok("reduce job --output out --partition 0 --reducer sum");
    assert_eq!(sandbox.list("out"), ["part-r-00000", "part-r-00001"]);
    assert_eq!(sandbox.read("out/part-r-00001"), sandbox.read("job/sum-1.txt"));
}

#[test]
fn a_url_or_a_file_is_no_output_directory() {
    let sandbox = Sandbox::with_job("real-map-none");
    for verb in ["reduce job", "pack", "gen"] {
        for flag in ["--out", "--output"] {
            sandbox.exits(&format!("{verb} {flag} hdfs://cluster/out"), 2, &["local path"]);
            sandbox.exits(&format!("{verb} {flag} job/secret"), 2, &["job/secret"]);
        }
    }
    assert_eq!(sandbox.list("."), ["job"]);
}

#[test]
fn compressed_text_opens_with_the_usual_tools() {
    let sandbox = Sandbox::with_job("real-map-none");
    sandbox.ok("reduce job --output out --reducer sum --output-codec gzip");
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(&sandbox.read("out/part-r-00000.gz")[..])
        .read_to_end(&mut text)
        .unwrap();
    assert_eq!(text, sandbox.read("job/sum-0.txt"));
}

#[test]
fn a_streaming_reducer_sees_the_records_and_the_settings() {
    let sandbox = Sandbox::with_job("real-map-none");
    assert_eq!(sandbox.ok("reduce job --pipe cat"), sandbox.ok("reduce job"));
    let script = "cat >/dev/null; echo reporter:counter:g,n,2 >&2\necho $my_setting $mapreduce_task_partition";
    sandbox.write("script", script);
    let output = succeeds(
        sandbox
            .command("reduce job -D my.setting=x --report report.json")
            .args(["--pipe", "sh script"]),
    );
    assert_eq!(output, "x 0\t\nx 1\t\n");
    assert_eq!(sandbox.json("report.json")["partitions"][1]["counters"]["g"]["n"], 2);
    sandbox.exits("reduce job --pipe false --output out", 1, &["false"]);
    assert!(sandbox.list("out").is_empty());
}

#[test]
fn a_closed_stdout_is_a_quiet_exit() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 2 --partitions 3 --bytes 6m --workload urls");
    for line in ["reduce job", "reduce job --pipe cat", "inspect job --records"] {
        let mut command = Running::start(&mut sandbox.command(line));
        assert!(first_line(command.0.stdout.take().unwrap()).starts_with("https://"));
        assert_eq!(first_line(command.0.stderr.take().unwrap()), "", "{line}");
        assert_eq!(command.0.wait().unwrap().code(), Some(141), "{line}");
    }
}

#[test]
fn a_job_beyond_the_memory_spills_inside_the_cap_and_the_report_says_so() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 400 --bytes 40m --value-size 1k");
    let (_server, address) = sandbox.serve("job");
    let reduce = format!("reduce job --from {address} --reducer null --digest --scratch .");
    sandbox.ok(&format!("{reduce} --memory 256m --report roomy.json"));
    let text = sandbox.exits(
        &format!("{reduce} --memory 16m --report tight.json --verbose"),
        0,
        &["reducer", "p99"],
    );
    assert!(text.lines().count() <= 32, "{text}");
    let tables = text.split("\n\n").skip(1).take(2);
    assert_eq!(tables.flat_map(str::lines).map(str::len).max(), Some(80));

    let [roomy, tight] = ["roomy.json", "tight.json"].map(|name| sandbox.json(name));
    assert_eq!(roomy["partitions"][0]["keys_sha256"], tight["partitions"][0]["keys_sha256"]);
    assert_eq!(roomy["scratch_bytes_written"], 0);
    assert!(tight["scratch_bytes_written"].as_u64().unwrap() > 20 << 20);
    assert!(tight["peak_rss_bytes"].as_u64().unwrap() < 48 << 20);
    sandbox.exits(&format!("{reduce} --memory 16m --scratch-limit 0"), 1, &["--scratch-limit"]);
    assert_eq!(sandbox.list("."), ["job", "roomy.json", "tight.json"]);
}

#[test]
fn compressed_chunks_fit_the_jobs_codec_buffer() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 2 --bytes 1m");
    for (codec, chunk_bytes) in [("snappy", 54_582), ("lz4", 65_263)] {
        let line = format!(
            "reduce job --output {codec} --output-codec {codec} -D io.compression.codec.{codec}.buffersize"
        );
        sandbox.exits(&format!("{line}=30"), 2, &["buffersize"]);
        sandbox.ok(&format!("{line}=65536"));
        let file = sandbox.read(format!("{codec}/part-r-00000.{codec}"));
        assert_eq!(file[..4], u32::to_be_bytes(chunk_bytes));
    }
}

#[test]
fn a_stdout_that_does_not_block_is_waited_for() {
    use std::io::{Read, Write};

    use nix::fcntl::{FcntlArg, OFlag, fcntl};

    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 2 --bytes 1m");
    sandbox.write("in.tsv", "a\t1\n");
    for line in [
        "reduce job",
        "inspect job --records",
        "completions bash",
        "--help",
        "gen --out new --maps 1 --bytes 64k",
        "pack in.tsv --out new",
    ] {
        // The pipe is full from the start, and is read only after a while.
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let filled_bytes: usize = std::iter::from_fn(|| writer.write(&[0; 4096]).ok()).sum();
        let mut child = sandbox.command(line).stdout(writer).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(200));
        let mut stdout = Vec::new();
        reader.read_to_end(&mut stdout).unwrap();
        assert!(child.wait().unwrap().success(), "{line}");
        _ = std::fs::remove_dir_all(sandbox.path("new"));
        assert!(String::from_utf8_lossy(&stdout[filled_bytes..]) == sandbox.ok(line), "{line}");
        _ = std::fs::remove_dir_all(sandbox.path("new"));
    }
}
