//! A Streaming reducer's directories, its side files, and how it ends.

use std::fs;

use nix::sys::signal::Signal::{SIGHUP, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1};

use crate::support::{Running, Sandbox, first_line, succeeds, wait_until};

const BOTH: &str = "reduce job --concurrent-reduces 2 --memory 128m --scratch scratch";

/// A job of 40 keys in two partitions, and a reducer `./run`. In the script, `meet NAME` waits for
/// the other partition's reducer to get as far.
fn with_reducer(script: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("in.tsv", String::from_iter((10..50).map(|key| format!("{key}\t1\n"))));
    sandbox.ok("pack in.tsv --partitions 2 --out job");
    ["scratch", "met"].iter().for_each(|dir| fs::create_dir(sandbox.path(dir)).unwrap());
    let meet = r#"p=$mapreduce_task_partition
        meet() { : > met/$1$p; until [ -e met/$1$((1 - p)) ]; do sleep 0.01; done; }"#;
    sandbox.write("run", format!("{meet}\n{script}\n"));
    sandbox
}

fn reduce(sandbox: &Sandbox, line: &str) -> std::process::Command {
    let mut command = sandbox.command(line);
    command.args(["--pipe", "sh ./run"]);
    command
}

#[track_caller]
fn fails(sandbox: &Sandbox, line: &str, word: &str) {
    let output = reduce(sandbox, line).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && stderr.contains(word),
        "{}: {stderr}",
        output.status
    );
    assert_eq!(sandbox.list("scratch"), [""; 0]);
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

#[test]
fn reducers_that_run_at_once_have_their_own_files_and_see_the_callers() {
    let sandbox = with_reducer(
        r#"set -e; test -s in.tsv; test -s job/job.json; test -s "../${PWD##*/}/in.tsv"; test -d "../$(cat sibling)"
        cat > rows; meet a; cat rows > "$TMPDIR/rows"; meet b; cat "$TMPDIR/rows""#,
    );
    let sibling = Sandbox::new();
    sandbox.write(
        "sibling",
        sibling.path("x").parent().unwrap().file_name().unwrap().as_encoded_bytes(),
    );
    let mut lines = Vec::from_iter(succeeds(&mut reduce(&sandbox, BOTH)).lines().map(String::from));
    lines.sort();
    assert_eq!((lines.join("\n") + "\n").into_bytes(), sandbox.read("in.tsv"));
    assert!(!sandbox.path("rows").exists() && sandbox.list("scratch").is_empty());
}

#[test]
fn a_temporary_file_that_the_caller_already_has_is_not_shared_in_silence() {
    let sandbox = with_reducer("cat > rows; meet a; cat rows");
    sandbox.write("rows", "from a trial by hand\n".repeat(100));
    fails(&sandbox, &format!("{BOTH} --output out"), "rows changed");
    assert!(!sandbox.path("out").exists());
    let one_at_a_time = succeeds(&mut reduce(&sandbox, "reduce job --concurrent-reduces 1"));
    assert_eq!(one_at_a_time.lines().count(), 40);

    // Another program's file may grow meanwhile.
    sandbox.write("run", format!("cat; echo more >> '{}'", sandbox.path("rows").display()));
    assert_eq!(succeeds(&mut reduce(&sandbox, BOTH)).lines().count(), 40);
}

#[test]
fn reducers_that_share_a_directory_of_the_callers_are_run_again_one_at_a_time() {
    for end in ["true", "rm -f tmp/rows"] {
        let sandbox =
            with_reducer(&format!("cat > tmp/rows; sleep 0.5; cat tmp/rows; sleep 0.2; {end}"));
        fs::create_dir(sandbox.path("tmp")).unwrap();
        succeeds(&mut reduce(&sandbox, "reduce job --memory 128m --output out"));
        let parts =
            [0, 1].map(|p| String::from_utf8(sandbox.read(format!("out/part-r-0000{p}"))).unwrap());
        let mut lines = Vec::from_iter(parts.iter().flat_map(|part| part.split_inclusive('\n')));
        lines.sort();
        assert_eq!(lines.concat().into_bytes(), sandbox.read("in.tsv"));
    }
    let sandbox = with_reducer("sleep 0.2; cat job/job.json > /dev/null; cat");
    let output = reduce(&sandbox, "reduce job --memory 128m --output job/out").output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn a_file_of_the_callers_that_a_reducer_replaces_is_updated() {
    let sandbox = with_reducer("cat; sed -i s/^/$p/ state");
    sandbox.write("state", "old\n");
    succeeds(&mut reduce(&sandbox, "reduce job --concurrent-reduces 1"));
    assert_eq!(sandbox.read("state"), b"10old\n");
}

#[test]
fn side_files_are_committed_with_the_parts() {
    // The second file is written by a child that outlives the reducer.
    let sandbox = with_reducer(
        r#"set -e; case $mapreduce_output_fileoutputformat_outputdir in file:/*/out) ;; *) exit 3; esac
        mkdir "$mapred_work_output_dir/logs"; tee "${mapreduce_task_output_dir#file:}/extra-$p"
        (sleep 0.3; echo late) > "$mapred_work_output_dir/logs/$p" &"#,
    );
    succeeds(&mut reduce(&sandbox, &format!("{BOTH} --output out")));
    let names = ["_SUCCESS", "extra-0", "extra-1", "logs", "part-r-00000", "part-r-00001"];
    assert_eq!(sandbox.list("out"), names);
    for p in 0..2 {
        assert_eq!(
            sandbox.read(format!("out/extra-{p}")),
            sandbox.read(format!("out/part-r-0000{p}"))
        );
        assert_eq!(sandbox.read(format!("out/logs/{p}")), b"late\n");
    }
}

#[test]
fn side_files_that_would_be_lost_or_replace_something_fail_the_run() {
    let sandbox = with_reducer(r#"cat > "$mapreduce_task_output_dir/same""#);
    fails(&sandbox, BOTH, "output directory");
    fails(&sandbox, &format!("{BOTH} --output out"), "same was written twice");
    assert!(!sandbox.path("out").exists());
    let linking =
        with_reducer(r#"cat > rows; ln -s "$PWD/rows" "$mapreduce_task_output_dir/link$p""#);
    fails(&linking, &format!("{BOTH} --output out"), "is a link into");
    sandbox.write("out/same", "old");
    fails(&sandbox, &format!("{BOTH} --output out --partition 0"), "already exists");
    assert_eq!(
        (sandbox.list("out"), sandbox.read("out/same")),
        (vec!["same".into()], b"old".into())
    );
}

#[test]
fn a_child_that_keeps_stdout_is_waited_for_but_not_for_ever() {
    let sandbox = with_reducer("cat > /dev/null; (sleep 0.3; echo late) &");
    assert_eq!(succeeds(&mut reduce(&sandbox, "reduce job --partition 0")), "late\t\n");

    sandbox.write("run", "sleep 600 & echo $! > met/child; cat");
    fails(&sandbox, &format!("{BOTH} --partition 0 -D mapreduce.task.timeout=200"), "child");
    wait_until(|| !is_running(String::from_utf8(sandbox.read("met/child")).unwrap().trim()));

    let mut run = Running::start(&mut reduce(&sandbox, "reduce job --partition 0"));
    assert!(first_line(run.0.stderr.as_mut().unwrap()).contains("waiting for a child"));
    assert_eq!(run.stop(SIGTERM), Some(143));
}

#[test]
fn no_signal_leaves_a_reducer_or_a_file_behind() {
    let sandbox = with_reducer("");
    // `timeout` leads a process group of its own. The flood of stderr, which nobody reads, leaves
    // the run unable to unwind.
    let waits = "timeout 600 sleep 600 & a=$!; sleep 600 & echo $$ $a $! >&2; wait";
    let floods = "sleep 600 & echo $$ $! >&2; yes >&2";
    for (signal, script) in
        [(SIGHUP, waits), (SIGQUIT, waits), (SIGUSR1, waits), (SIGTERM, floods), (SIGKILL, floods)]
    {
        sandbox.write("run", format!(": > rows; : > $mapred_work_output_dir/side; {script}"));
        let mut command = reduce(&sandbox, &format!("{BOTH} --partition 0 --output out"));
        let default = move || {
            // SAFETY: it is one system call. A shell has its background jobs ignore SIGQUIT.
            unsafe { libc::signal(signal as i32, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: as above.
        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, default) };
        let mut run = Running::start(&mut command);
        let pids = first_line(run.0.stderr.as_mut().unwrap());
        assert!(pids.split_whitespace().all(is_running), "{pids}");
        if script == floods {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        assert_eq!(run.stop(signal), (signal != SIGKILL).then_some(128 + signal as i32));
        wait_until(|| {
            !pids.split_whitespace().any(is_running) && sandbox.list("scratch").is_empty()
        });
        assert_eq!(sandbox.path("out").exists(), signal == SIGKILL, "{signal}");
    }
    sandbox.ok("reduce job --partition 0 --output out");
    assert_eq!(sandbox.list("out"), ["part-r-00000"]);
}

#[test]
fn a_hangup_that_the_parent_ignores_is_ignored() {
    let sandbox = with_reducer("kill -HUP $PPID; sleep 0.2; cat");
    let mut nohup = std::process::Command::new("nohup");
    nohup.arg(env!("CARGO_BIN_EXE_ringmerge")).args(["reduce", "job", "--pipe", "sh ./run"]);
    assert_eq!(succeeds(nohup.current_dir(sandbox.path("."))).lines().count(), 40);
}

#[test]
fn a_counter_that_the_report_has_no_room_for_goes_to_stderr() {
    let sandbox = with_reducer("seq -f reporter:counter:g,n%g,7 121 >&2");
    let output =
        reduce(&sandbox, "reduce job --partition 0 --report report.json").output().unwrap();
    assert_eq!(output.stderr, b"no room in the report for counter g,n121,7\n");
    assert_eq!(sandbox.json("report.json")["partitions"][0]["counters"]["g"]["n120"], 7);
}
