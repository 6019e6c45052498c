//! `ringmerge bench` and `--trace`, run as a user runs them. No test depends on a speed.
#![cfg(feature = "cli")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

const TINY: &str = "--bytes 256k --maps 4";
const SPILLING: &str = "--bytes 20m --maps 64 --memory 16m --merge-factor 4";

/// A working directory, with `tmp` in it for the workload and for scratch.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::create_dir(dir.path().join("tmp")).unwrap();
        Self(dir)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringmerge"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        command.env("TMPDIR", self.0.path().join("tmp"));
        command
    }

    /// Expects this exit status and nothing left behind. Returns stdout and stderr.
    #[track_caller]
    fn exits(&self, line: &str, status: i32) -> [String; 2] {
        let output = self.command(line).output().unwrap();
        let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {}", texts[1]);
        assert!(self.is_clean(), "{line}");
        texts
    }

    #[track_caller]
    fn report(&self, line: &str) -> Value {
        serde_json::from_str(&self.exits(&format!("{line} --format json"), 0)[0]).unwrap()
    }

    /// Starts the command, and waits for its first line.
    fn start(&self, line: &str) -> (Running, String) {
        let mut child = Running(self.command(line).stdout(Stdio::piped()).spawn().unwrap());
        let mut first = String::new();
        BufReader::new(child.0.stdout.as_mut().unwrap()).read_line(&mut first).unwrap();
        (child, first)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    fn is_clean(&self) -> bool {
        fs::read_dir(self.0.path().join("tmp")).unwrap().next().is_none()
    }

    fn wait_until_clean(&self) {
        let mut tries = (0..6000).inspect(|_| std::thread::sleep(Duration::from_millis(10)));
        assert!(tries.any(|_| self.is_clean()), "the workload is still there");
    }
}

struct Running(Child);

impl Running {
    fn stop(mut self, signal: Signal) -> Option<i32> {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn items(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().unwrap().iter()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// Checks that every bar of a trace ends, and returns each kind with the stage that ran it.
fn spans_on_threads(trace: &Value) -> BTreeSet<[&str; 2]> {
    let of_phase = |phase: &'static str| items(trace).filter(move |event| event["ph"] == phase);
    let [begun, ended] = ["b", "e"].map(|phase| {
        let mut ids: Vec<_> = of_phase(phase).map(|event| event["id2"].to_string()).collect();
        ids.sort();
        ids
    });
    assert_eq!(begun, ended);
    for counter in ["free", "I/O queue"] {
        assert!(of_phase("C").any(|event| event["name"] == counter), "{counter}");
    }
    let threads: Vec<_> = of_phase("M").collect();
    let on_thread = of_phase("X").map(|slice| {
        let thread = threads.iter().find(|event| event["tid"] == slice["tid"]).unwrap();
        let (stage, _) = thread["args"]["name"].as_str().unwrap().rsplit_once('-').unwrap();
        [slice["name"].as_str().unwrap(), stage]
    });
    on_thread.collect()
}

#[test]
fn a_benchmark_that_spills_fits_a_screen_and_its_files_agree_with_its_report() {
    let sandbox = Sandbox::new();
    let files = "--report report.json --trace trace.json --histogram-log latency.hlog";
    let [text, _] = sandbox.exits(&format!("bench {SPILLING} --repeat 2 {files}"), 0);
    let lines = text.lines().filter(|line| !line.starts_with("Note"));
    assert!(lines.clone().count() <= 26, "{text}");
    assert!(lines.skip(4).all(|line| line.chars().count() <= 110), "{text}");
    for start in ["\nSpeed ", "\nLimit ", "\nTry "] {
        assert!(text.contains(start), "{text}");
    }

    let report = sandbox.json("report.json");
    let (result, engine) = (&report["results"][0], &report["results"][0]["engine"]);
    assert_eq!(items(&result["runs"]).count(), 2);
    for load in items(&result["verdict"]["loads"]) {
        let [share, needs_s, median] =
            [&load["share"], &load["needs_s"], &result["wall_s"]["median"]].map(number);
        assert_eq!(share, needs_s / median);
    }
    assert!(humantime::parse_rfc3339(report["date"].as_str().unwrap()).is_ok());
    assert!(report["limits"]["scratch"][0]["mount_options"].as_str().unwrap().starts_with("rw"));
    assert!(result["bytes"].as_u64() >= Some(20 << 20));
    assert!(engine["scratch"]["written_bytes"].as_u64() > Some(0));
    // The warm-up is no part of the totals, nor the server of the threads.
    assert_eq!(engine["latency"]["fetch"]["count"], 2 * 64);
    assert!(items(&result["placement"]).all(|thread| {
        thread["name"].as_str().unwrap().starts_with("rm-") && thread["core"].is_u64()
    }));

    let mut logged = BTreeMap::<_, u64>::new();
    let log = sandbox.read("latency.hlog");
    for entry in IntervalLogIterator::new(&log) {
        if let LogEntry::Interval(entry) = entry.unwrap() {
            use base64::prelude::{BASE64_STANDARD, Engine};
            let bytes = BASE64_STANDARD.decode(entry.encoded_histogram()).unwrap();
            let times: Histogram<u64> = Deserializer::new().deserialize(&mut &*bytes).unwrap();
            *logged.entry(entry.tag().unwrap().as_str()).or_default() += times.len();
        }
    }
    for tag in ["fetch", "read", "write"] {
        assert_eq!(engine["latency"][tag]["count"], logged[tag], "{tag}");
    }

    let trace = sandbox.json("trace.json");
    let spans = spans_on_threads(&trace);
    assert!(items(&trace).any(|event| event["ph"] == "b" && event["name"] == "wait for disk"));
    for span in
        [["fetch", "rm-fetch"], ["spill", "rm-mem"], ["I/O", "rm-io"], ["read blocks", "rm-final"]]
    {
        assert!(spans.contains(&span), "{spans:?}");
    }
    assert_eq!(
        items(&trace).filter(|event| event["ph"] == "b" && event["name"] == "reduce").count(),
        2
    );
}

#[test]
fn reduce_writes_a_trace_too() {
    let sandbox = Sandbox::new();
    sandbox.exits(&format!("gen --out job {TINY}"), 0);
    sandbox.exits("reduce job --reducer null --trace trace.json", 0);
    let trace = sandbox.json("trace.json");
    assert!(spans_on_threads(&trace).contains(&["load", "rm-load"]));
    assert!(sandbox.exits("reduce job --reducer null --trace /dev/full", 3)[1].contains("--trace"));
}

#[test]
fn every_workload_and_a_custom_shape_pass_their_check_and_print_only_the_report() {
    let sandbox = Sandbox::new();
    for (flags, records, codec, reducer) in [
        ("--workload fits --reducer identity", "terasort", "none", "identity"),
        ("--workload words", "wordcount", "snappy", "sum"),
        ("--workload urls --pipe cat", "urls", "lz4", "cat"),
        ("--workload many --maps 30", "terasort", "none", "null"),
        ("--key-size 3 --duplicates 0.5 --codec gzip --partitions 3", "custom", "gzip", "null"),
    ] {
        let report = sandbox.report(&format!("bench --bytes 256k --repeat 1 {flags}"));
        let workload = &report["workload"];
        assert_eq!(
            [&workload["records"], &workload["codec"], &report["reducer"]],
            [records, codec, reducer]
        );
        assert_eq!(workload["partitions"], items(&report["results"][0]["checked"]).count());
    }
}

#[test]
fn a_sweep_gives_a_row_for_each_combination_with_the_settings_that_were_in_force() {
    let sandbox = Sandbox::new();
    let sweep =
        format!("bench {TINY} --repeat 1 --sweep memory=16m,1g --sweep cores=1 --sweep io=sync");
    let [csv, _] = sandbox.exits(&format!("{sweep} --format csv"), 0);
    let settings: Vec<_> =
        csv.lines().map(|line| line.split(',').collect::<Vec<_>>()[2..6].join(" ")).collect();
    assert_eq!(
        settings,
        ["memory_bytes cores merge_factor io", "16777216 1  sync", "1073741824 1  sync"]
    );

    let [text, _] = sandbox.exits(&sweep, 0);
    assert!(text.contains("\n1     sync  16m  ") && text.contains("\n1     sync  1g  "), "{text}");
    assert!(text.contains("\nFastest   unknown"), "{text}");
    assert!(csv.lines().skip(1).all(|line| line.contains("direct I/O are turned off")), "{csv}");
}

#[test]
fn a_sweep_varies_the_workload_and_any_tuning_flag() {
    let sweeps =
        "--sweep one-pass=never,always --sweep maps=2,3 --sweep skew=false --sweep threads=1";
    let report = Sandbox::new().report(&format!("bench {TINY} --skew --repeat 1 {sweeps}"));
    let in_force = items(&report["results"]).map(|result| {
        let one_pass = &result["checked"][0]["routes"]["one_pass"];
        let threads = &result["engine"]["settings"]["threads"];
        format!(
            "{} {one_pass} {} {threads}",
            result["workload"]["maps"], result["workload"]["skew"]
        )
    });
    assert_eq!(
        Vec::from_iter(in_force),
        ["2 0 false 1", "2 2 false 1", "3 0 false 1", "3 3 false 1"]
    );
}

#[test]
fn the_users_own_job_and_text_files_are_measured() {
    let sandbox = Sandbox::new();
    sandbox.exits(&format!("gen --out job {TINY} --partitions 2"), 0);
    sandbox.exits("reduce job --reducer null --digest --report reduce.json", 0);
    let (report, reduced) =
        (sandbox.report("bench --job job --repeat 2"), sandbox.json("reduce.json"));
    let digest = &report["results"][0]["checked"][1]["keys_sha256"];
    assert!(digest.is_string() && *digest == reduced["partitions"][1]["keys_sha256"]);
    assert_eq!([&report["workload"]["source"], &report["reducer"]], ["job", "identity"]);

    let (_server, listening) = sandbox.start("serve job --listen 127.0.0.1:0");
    let address = listening.split_whitespace().nth(1).unwrap();
    let report =
        sandbox.report(&format!("bench --job job --partition 1 --repeat 1 --from {address}"));
    assert_eq!(report["results"][0]["checked"][0]["keys_sha256"], *digest);
    assert!(number(&report["limits"]["network_bytes_per_s"]) > 0.0);

    sandbox.write("sort", "b,1\na,2\nb,3\n");
    let sort = "sort -t, -k1,1 --reducer sum -S 20M --threads 3 sort";
    let line = format!("bench --repeat 2 --sweep threads=1,2 --report sorted.json {sort}");
    sandbox.exits(&line, 0);
    let result = &sandbox.json("sorted.json")["results"][1];
    let settings = &result["engine"]["settings"];
    assert_eq!([&result["bytes"], &result["records"], &result["groups"]], [12, 3, 2]);
    assert_eq!([&settings["threads"], &settings["memory_bytes"]], [2, 20 << 20]);
}

#[test]
fn the_cpu_time_includes_a_streaming_reducers_and_is_the_sum_of_its_parts() {
    let report = Sandbox::new().report(&format!("bench {TINY} --repeat 3 --pipe cat"));
    let parts = items(&report["results"][0]["cpu_parts"]);
    assert!(parts.clone().any(|part| part["name"] == "pipe"));
    let sum: f64 = parts.map(|part| number(&part["cpu_s"])).sum();
    assert_eq!(sum, number(&report["results"][0]["cpu_s"]["median"]));
}

#[test]
fn no_output_replaces_an_input_and_a_full_disk_does_not_lose_the_results() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "b\na\n");
    for flag in ["--report", "--html", "--trace", "--histogram-log"] {
        let [_, message] = sandbox.exits(&format!("bench {flag} ./data sort data"), 2);
        assert!(message.contains(&format!("{flag} would overwrite data")), "{message}");
    }
    assert_eq!(sandbox.read("data"), b"b\na\n");
    let [text, message] = sandbox.exits("bench --repeat 1 --report /dev/full sort data", 3);
    assert!(text.contains("Speed") && message.contains("--report /dev/full"), "{message}");
}

#[test]
fn a_report_of_the_first_release_is_a_baseline_and_a_slowdown_can_fail() {
    let sandbox = Sandbox::new();
    let released: Value =
        serde_json::from_str(include_str!("fixtures/release-0.1.0/bench.json")).unwrap();
    let with_times = |wall_s: f64| {
        let mut baseline = released.clone();
        let runs = baseline["results"][0]["runs"].as_array_mut().unwrap();
        runs[0]["wall_s"] = wall_s.into();
        *runs = vec![runs[0].clone(); 3];
        // As some editors save it.
        sandbox.write("before.json", &format!("\u{feff}{baseline:#}").replace('\n', "\r\n"));
    };
    let line =
        format!("bench {TINY} --repeat 3 --memory 17m --baseline before.json --fail-if-slower");

    with_times(1e9);
    let change = &sandbox.report(&line)["results"][0]["change"];
    assert_eq!(change["verdict"], "faster");
    let memory =
        serde_json::json!({"name": "settings.memory_bytes", "before": 16 << 20, "now": 17 << 20});
    assert!(items(&change["conditions"]).any(|condition| *condition == memory), "{change}");
    assert!(!items(&change["conditions"]).any(|condition| condition["name"] == "workload.maps"));

    with_times(1e-9);
    let [text, _] = sandbox.exits(&format!("{line} --report now.json"), 4);
    assert!(
        text.contains("\nVerdict   slower: +") && text.contains("16.00 MiB -> 17.00 MiB"),
        "{text}"
    );
    let same = format!("bench {TINY} --repeat 1 --baseline now.json --tolerance 1000 --format csv");
    assert!(sandbox.exits(&same, 0)[0].contains(",unclear,"));
}

#[test]
fn a_page_needs_no_other_file_and_keeps_names_as_text() {
    let (sandbox, name) = (Sandbox::new(), "<script>&");
    fs::create_dir(sandbox.0.path().join(name)).unwrap();
    sandbox.exits(&format!("bench {TINY} --repeat 1 --report before.json"), 0);
    let flags = format!("--sweep scratch={name},tmp --baseline before.json --html page.html");
    sandbox.exits(&format!("bench {TINY} --repeat 3 {flags}"), 0);
    let page = String::from_utf8(sandbox.read("page.html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(
        page.split("<svg")
            .nth(1)
            .unwrap()
            .split("</svg>")
            .next()
            .unwrap()
            .contains("&lt;script&gt;&amp;")
    );
    assert!(["<script", "src=", "href="].iter().all(|text| !page.contains(text)));
}

#[test]
fn scratch_in_ram_is_not_taken_for_a_device() {
    let report = Sandbox::new().report(&format!("bench {SPILLING} --repeat 1 --scratch /dev/shm"));
    let (scratch, result) = (&report["limits"]["scratch"][0], &report["results"][0]);
    assert_eq!(scratch["file_system"], "tmpfs");
    assert!(scratch["write_bytes_per_s"].is_null() && result["engine"]["io"]["direct"] == false);
    assert!(items(&result["verdict"]["loads"]).all(|load| load["resource"] != "scratch"));
    assert!(report["notes"].to_string().contains("it is in RAM"));
}

#[test]
fn one_machine_serves_and_the_command_that_it_prints_runs_on_another() {
    let (serving, measuring) = (Sandbox::new(), Sandbox::new());
    let (server, command) =
        serving.start(&format!("bench --serve 127.0.0.1:0 --workload words {TINY} --rate 1g"));
    let line = command.strip_prefix("ringmerge ").unwrap().trim();
    let report = measuring.report(&format!("{line} --repeat 1"));
    assert_eq!([&report["workload"]["name"], &report["reducer"]], ["words", "sum"]);
    assert!(line.contains(report["server"].as_str().unwrap()));

    let (address, token) = (report["server"].as_str().unwrap(), line.rsplit(' ').next().unwrap());
    assert!(!report.to_string().contains(token) && report["command"][4] == "--token");

    for (seed, status) in [(1, 0), (2, 2)] {
        let (other, flags) =
            (Sandbox::new(), format!("--workload words {TINY} --seed {seed} --token {token}"));
        let (_server, command) = other.start(&format!("bench --serve 127.0.0.2:0 {flags}"));
        let both = format!("{address},{}", command.split(' ').nth(3).unwrap());
        let [text, message] =
            measuring.exits(&format!("bench --from {both} --token={token} --repeat 1"), status);
        assert!(text.contains(&format!("from {both}")) || message.contains("different workloads"));
        assert!(!text.contains(token));
    }

    assert!(measuring.exits(&format!("{line}0"), 1)[1].contains("--token"));
    assert!(measuring.exits(&format!("{line} --bytes 1m"), 2)[1].contains("--bytes"));
    assert!(!serving.is_clean());
    assert_eq!(server.stop(Signal::SIGINT), Some(130));
    assert!(serving.is_clean());
    assert!(measuring.exits(line, 1)[1].contains("cannot connect"));
}

#[test]
fn intervals_add_up_to_the_report() {
    let sandbox = Sandbox::new();
    let [lines, text] = sandbox
        .exits(&format!("bench {TINY} --duration 100ms --interval 20ms --report report.json"), 0);
    assert!(text.contains("\nLimit "));
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().all(|line| humantime::parse_rfc3339(line["time"].as_str().unwrap()).is_ok())
    );
    let fetches: u64 =
        lines.iter().map(|line| line["latency"]["fetch"]["count"].as_u64().unwrap()).sum();
    let runs = items(&sandbox.json("report.json")["results"][0]["runs"]).count() as u64;
    assert_eq!((fetches, lines.last().unwrap()["runs_done"].as_u64()), (4 * runs, Some(runs)));
}

#[test]
fn a_signal_a_kill_or_a_closed_pipe_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let endless = format!("bench {TINY} --duration 1h --interval 200ms");
    for (signal, status) in [(Signal::SIGTERM, Some(143)), (Signal::SIGKILL, None)] {
        let (bench, _) = sandbox.start(&endless);
        assert!(!sandbox.is_clean());
        assert_eq!(bench.stop(signal), status);
        sandbox.wait_until_clean();
    }
    let (mut bench, _) = sandbox.start(&endless);
    bench.0.stdout = None;
    assert_eq!(bench.0.wait().unwrap().code(), Some(141));
    assert!(sandbox.is_clean());
}

#[test]
fn an_interrupted_benchmark_reports_the_runs_that_it_finished() {
    let sandbox = Sandbox::new();
    let line = format!(
        "bench {TINY} --duration 1h --interval 100ms --sweep io=sync,auto --report report.json"
    );
    let mut bench = Running(sandbox.command(&line).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(bench.0.stdout.take().unwrap()).lines();
    let runs_done =
        |line: String| serde_json::from_str::<Value>(&line).unwrap()["runs_done"].as_u64();
    let seen = lines.find_map(|line| runs_done(line.unwrap()).filter(|&runs| runs > 0)).unwrap();
    assert_eq!(bench.stop(Signal::SIGINT), Some(130));

    let report = fs::read(sandbox.0.path().join("report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(
        (&report["interrupted"], items(&report["results"]).count()),
        (&Value::Bool(true), 1)
    );
    assert!(items(&report["results"][0]["runs"]).count() as u64 >= seen);
    sandbox.wait_until_clean();
}

#[test]
fn a_call_that_cannot_work_is_refused_with_its_flag() {
    let sandbox = Sandbox::new();
    for (flags, word) in [
        ("--bytes 1000000t", "lower --bytes"),
        ("--bytes 0", "--bytes"),
        ("--bytes 64", "did you mean 64m"),
        ("--bytes 1m --rate 200", "did you mean 200m"),
        // The generator would refuse the share, so the directory is tried before it starts.
        ("--bytes 1m --duplicates 2 --scratch /dev/null", "--scratch /dev/null"),
        ("--bytes 1m --data missing", "--data missing"),
        ("--bytes 1m --scratch missing", "--scratch missing"),
        ("--bytes 1m --duplicates 2", "--duplicates"),
        ("--trace missing/trace.json", "--trace"),
        ("--histogram-log missing/log", "--histogram-log"),
        ("--sweep cores=60000", "--sweep cores"),
        ("--sweep memory=64m,1m", "--sweep memory=1m"),
        ("--sweep io=aio", "--sweep io=aio"),
        ("--sweep repeat=1,2", "--sweep repeat"),
        ("--sweep skew=yes", "true or false"),
        ("--job tmp --sweep maps=1,2", "--maps"),
        ("--job missing", "missing"),
        ("--from 127.0.0.1:1", "--token"),
        ("--baseline missing", "--baseline missing"),
        ("--baseline /dev/null", "bench --report"),
        ("--html missing/page", "--html"),
        ("sort", "name the files"),
        ("sort /dev/null", "many times"),
        ("sort -o out tmp", "-o"),
        ("--maps 3 sort tmp", "--maps cannot be given"),
        ("--cores 60000", "--cores"),
        ("--serve 13562", "--serve 13562: expected HOST:PORT"),
        ("--serve 127.0.0.1:0 --threads 2", "--threads"),
        ("--serve 127.0.0.1:0 --repeat 2", "--repeat"),
    ] {
        let [_, message] = sandbox.exits(&format!("bench {flags}"), 2);
        assert!(message.contains(word), "{flags}: {message}");
    }
}
