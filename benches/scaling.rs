//! How the cost changes with cores, bytes, maps and the number of reduces.

mod support;

use std::process::Command;
use std::time::Instant;

use ringmerge::{Job, Node, Order};
use tempfile::TempDir;

/// A job, and the flags that it is reduced with.
struct Workload(TempDir, &'static str);

/// Generates a job with `ringmerge gen` and `flags`.
fn workload(flags: &str, reduce_flags: &'static str) -> Workload {
    let job = support::generate(flags);
    nix::unistd::sync();
    Workload(job, reduce_flags)
}

/// The report of one `ringmerge reduce` from local files, on `cores` alone.
fn reduce(Workload(job, flags): &Workload, cores: &str, more_flags: &str) -> serde_json::Value {
    let scratch = support::temp_dir();
    let report = scratch.path().join("report.json");
    let mut command = Command::new("taskset");
    command.args(["-c", cores, support::COMMAND, "reduce", "--reducer"]);
    command.args(flags.split(' ').chain(more_flags.split_whitespace()));
    command.arg("--output").arg(scratch.path().join("out"));
    command.arg(job.path()).arg("--scratch").arg(scratch.path()).arg("--report").arg(&report);
    support::warm_memory();
    let start = Instant::now();
    assert!(command.status().unwrap().success());
    let process_s = start.elapsed().as_secs_f64();
    let mut report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    report["wall_s"] = process_s.into();
    report
}

fn figure(report: &serde_json::Value, name: &str) -> f64 {
    report[name].as_f64().unwrap()
}

/// The share of the CPU time that the partition's own thread and the planner's take.
fn serial_share(report: &serde_json::Value) -> f64 {
    let threads = report["threads"].as_array().unwrap().iter();
    let parallel_s: f64 = threads
        .filter(|thread| thread["stage"] != "plan")
        .map(|thread| figure(thread, "cpu_s"))
        .sum();
    1.0 - parallel_s / figure(report, "cpu_s")
}

fn two_cores_against_one(case: &str, flags: &str, reduce_flags: &'static str) {
    let workload = workload(&format!("--maps 128 {flags}"), reduce_flags);
    let wall_s = |cores| figure(&reduce(&workload, cores, ""), "wall_s");
    wall_s("0,1");
    let [one, two, serial] = support::medians(
        7,
        [&mut || wall_s("0"), &mut || wall_s("0,1"), &mut || {
            serial_share(&reduce(&workload, "0,1", ""))
        }],
    );
    println!(
        "{case}: {one:.3} s on one core, {two:.3} s on two: {:.2}x; {:.1}% is serial",
        one / two,
        100.0 * serial
    );
}

fn ten_times(case: &str, flags: [&str; 2], reduce_flags: &'static str) {
    let workloads = flags.map(|flags| workload(flags, reduce_flags));
    let wall_s = |index: usize| figure(&reduce(&workloads[index], "0,1", ""), "wall_s");
    let [small, large] = support::medians(7, [&mut || wall_s(0), &mut || wall_s(1)]);
    println!("{case}: {small:.3} then {large:.3} s: {:.2}x", large / small);
}

fn key_fields(case: &str, flags: &str, reduce_flags: &'static str) {
    const BY_FIELD: &str = "-D mapreduce.partition.keycomparator.options=-k1,1 -D \
        mapreduce.job.output.key.comparator.class=org.apache.hadoop.mapred.lib.KeyFieldBasedComparator";
    let workload = workload(&format!("--maps 128 {flags}"), reduce_flags);
    let cpu_s = |flags| figure(&reduce(&workload, "0,1", flags), "cpu_s");
    let [text, fields] = support::medians(5, [&mut || cpu_s(""), &mut || cpu_s(BY_FIELD)]);
    println!("{case}: {text:.2} s of CPU as Text, {fields:.2} s by a field: {:.2}x", fields / text);
}

fn small_reduces(case: &str) {
    const REDUCES: u32 = 10_000;
    let (node, job) = (Node::builder().start().unwrap(), Job::new(Order::raw()));
    let start = Instant::now();
    for _ in 0..REDUCES {
        let (inputs, groups) = node.reduce(&job, 4).unwrap();
        for map in 0..4 {
            let mut writer = inputs.writer(map).unwrap();
            (0..10).for_each(|key| writer.push(&[key], b"value").unwrap());
            writer.finish().unwrap();
        }
        assert_eq!(support::Totals::of(groups).0, 40);
    }
    println!("{case}: {:?} for each, of 4 maps and 40 records", start.elapsed() / REDUCES);
}

/// Runs one case, and prints a line that starts with the given name.
type Case = fn(&str);

fn main() {
    const WORDS: &str = "--workload wordcount --bytes 512m --codec snappy";
    const URLS: &str = "--workload urls --bytes 2g --codec lz4";
    let cases: [(&str, Case); 12] = [
        ("cores-fits", |case| two_cores_against_one(case, "--bytes 1g", "null --memory 2g")),
        ("cores-spills", |case| two_cores_against_one(case, "--bytes 4g", "null --memory 512m")),
        ("cores-words", |case| two_cores_against_one(case, WORDS, "sum --memory 256m")),
        ("cores-urls", |case| two_cores_against_one(case, URLS, "null --memory 512m")),
        ("cores-64-partitions", |case| {
            two_cores_against_one(case, "--bytes 1g --partitions 64", "null --memory 2g")
        }),
        ("ten-times-the-bytes", |case| {
            ten_times(
                case,
                ["--maps 128 --bytes 400m", "--maps 128 --bytes 4000m"],
                "null --memory 256m",
            )
        }),
        ("ten-times-the-maps", |case| {
            ten_times(case, ["--maps 128 --bytes 1g", "--maps 1280 --bytes 1g"], "null --memory 2g")
        }),
        ("ten-times-the-partitions", |case| {
            let flags =
                ["--maps 128 --bytes 1g --partitions 64", "--maps 128 --bytes 1g --partitions 640"];
            ten_times(case, flags, "null --memory 2g")
        }),
        ("key-fields-letters", |case| {
            key_fields(case, "--value-size 20 --bytes 512m", "null --memory 1g")
        }),
        ("key-fields-words", |case| key_fields(case, WORDS, "sum --memory 1g")),
        ("key-fields-urls", |case| key_fields(case, URLS, "null --memory 1g")),
        ("small-reduces", small_reduces),
    ];
    cases
        .into_iter()
        .filter(|(case, _)| support::is_selected(case))
        .for_each(|(case, run)| run(case));
}
