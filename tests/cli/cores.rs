//! A large machine keeps to the cap, and accepts whatever one core does.

use std::process::Command;

use ringmerge::format::index;

use crate::support::{Sandbox, succeeds};

const ONE_CORE: &str = "--threads 1 --concurrent-reduces 1";

/// Reduces `job` in 16 MiB, with the threads and glibc's arenas of 256 cores.
fn keeps_to_the_cap(sandbox: &Sandbox, flags: &str) {
    let line = format!("reduce job --memory 16m --threads 256 --report report.json {flags}");
    succeeds(sandbox.command(&line).env("MALLOC_ARENA_MAX", "2048"));
    let peak_bytes = sandbox.json("report.json")["peak_rss_bytes"].as_u64().unwrap();
    assert!(peak_bytes <= (16 + 32) << 20, "{peak_bytes}");
}

fn small_job(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("lines", String::from_iter((0..1000).map(|n| format!("{n}\t1\n"))));
    sandbox.ok(&format!("pack lines --out job --partitions 8 {flags}"));
    sandbox
}

#[test]
fn many_threads_keep_to_the_cap() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --bytes 32m --maps 200 --partitions 2 --codec snappy");
    keeps_to_the_cap(&sandbox, "--output out");
}

#[test]
fn freed_bzip2_decoders_do_not_pile_up_in_many_threads() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --bytes 4m --maps 60 --partitions 4 --codec bzip2");
    keeps_to_the_cap(&sandbox, "--reducer null");
}

#[test]
fn the_longest_record_passes_with_many_partitions_at_once() {
    let sandbox = Sandbox::new();
    let line = format!("k\t{}\n", "x".repeat(31 << 20));
    sandbox.write("lines", &line);
    sandbox.ok("pack lines --out job --partitions 8 --memory 512m");
    assert!(sandbox.ok("reduce job --memory 256m --threads 256 --concurrent-reduces 8") == line);
}

#[test]
fn settings_that_need_the_whole_budget_get_it() {
    let sandbox = small_job("--codec snappy");
    let expected = sandbox.ok("reduce job");
    let mut accepted = 0;
    for kib in (1..=16).map(|step| step * 1024) {
        let buffer = format!("-D io.compression.codec.snappy.buffersize={}", kib << 10);
        for setting in [buffer, format!("--max-key-size {kib}k")] {
            let line = format!("reduce job --memory 72m {setting}");
            if sandbox.command(&format!("{line} {ONE_CORE}")).output().unwrap().status.success() {
                assert_eq!(sandbox.ok(&format!("{line} --threads 256")), expected);
                accepted += 1;
            }
        }
    }
    assert!((1..32).contains(&accepted), "the sizes must span the limit");
}

#[test]
fn a_late_decoder_that_needs_the_whole_budget_gets_it() {
    let sandbox = Sandbox::new();
    // A small map output would be decoded as it arrives, with no window.
    sandbox.ok("gen --out job --bytes 4m --maps 1 --partitions 8 --codec zstd");
    let expected = sandbox.ok("reduce job");
    sandbox.ok("reduce job --output plain");
    let data = &sandbox.map_outputs("job")[0];
    let entries = index::parse(&sandbox.read(data.with_extension("out.index"))).unwrap();
    sandbox.edit(data, |bytes| {
        let (frame, checksum) = bytes[entries[7].offset as usize..].split_last_chunk_mut().unwrap();
        assert_eq!(frame[4] & 0x20, 0, "the frame has a window descriptor");
        // A window of 128 MiB.
        frame[5] = 17 << 3;
        *checksum = crc32fast::hash(frame).to_be_bytes();
    });
    let line = "reduce job --memory 152m --threads 256";
    assert!(sandbox.ok(line) == expected);
    sandbox.exits(&format!("{line} --output out"), 0, &["starting again"]);
    assert_eq!(sandbox.list("out"), sandbox.list("plain"));
    assert!(sandbox.read("out/part-r-00007") == sandbox.read("plain/part-r-00007"));
    sandbox.exits("reduce job --memory 128m --reducer null", 1, &["--memory"]);
}

#[test]
fn partitions_that_fit_in_memory_only_alone_need_no_scratch() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --bytes 56m --maps 20 --partitions 2");
    let (_server, address) = sandbox.serve("job");
    let line = format!("reduce job --memory 64m --scratch-limit 0 --from {address}");
    assert!(sandbox.ok(&line) == sandbox.ok(&format!("{line} {ONE_CORE}")));
}

#[test]
fn a_limit_on_descriptors_that_one_core_meets_is_met_by_many_threads() {
    let sandbox = small_job("");
    let line = "ulimit -n 40; $0 reduce job --memory 1g --threads 256";
    let mut shell = Command::new("sh");
    shell.args(["-ec", line, env!("CARGO_BIN_EXE_ringmerge")]).current_dir(sandbox.path(""));
    assert_eq!(succeeds(&mut shell), sandbox.ok("reduce job"));
}
