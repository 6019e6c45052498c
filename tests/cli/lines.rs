//! What `sort` and `merge` do beyond the order of their lines.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::{Running, Sandbox, succeeds, wait_until};

fn numbered(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| format!("{number:09}\n")).collect()
}

/// The command under a shell, which runs `before` first.
fn in_shell(sandbox: &Sandbox, before: &str, line: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", &format!("{before}; exec \"$0\" {line}"), env!("CARGO_BIN_EXE_ringmerge")]);
    command.current_dir(sandbox.path("")).stdin(Stdio::null());
    command
}

#[test]
fn other_flags_of_gnu_sort_are_refused_by_name() {
    let sandbox = Sandbox::new();
    for flag in
        ["-b", "-c", "-d", "-f", "-g", "-h", "-i", "-m", "-M", "-R", "-V", "--debug", "--merge"]
    {
        sandbox.exits(&format!("sort -n {flag}"), 2, &[flag, "GNU sort", "not supported"]);
    }
    sandbox.exits("merge --parallel=4", 2, &["--parallel", "--threads"]);
    sandbox.exits("sort -k2,2f", 2, &["`f`", "not supported"]);
    sandbox.exits("sort -k0", 2, &["from 1"]);
    sandbox.exits("sort -t, -t;", 2, &["-t", "twice"]);
    sandbox.exits("sort -t\\t", 2, &["$'\\t'"]);
    assert_eq!(sandbox.ok("sort -s -n -n -S 1M -T ."), "");
}

#[test]
fn files_are_decompressed_and_compressed_by_their_suffix() {
    let sandbox = Sandbox::new();
    sandbox.write("plain", numbered((0..50_000).rev()));
    for suffix in ["gz", "zst", "bz2"] {
        sandbox.ok(&format!("sort plain -o sorted.{suffix}"));
        let compressed = sandbox.read(format!("sorted.{suffix}"));
        assert!(compressed.len() < 250_000);
        sandbox.write(format!("twice.{suffix}"), compressed.repeat(2));
        assert!(sandbox.ok(&format!("sort -u twice.{suffix}")) == numbered(0..50_000));
        sandbox.ok(&format!("sort -o nothing.{suffix}"));
        assert_eq!(sandbox.ok(&format!("merge nothing.{suffix}")), "");
        for (verb, len) in
            [("sort", compressed.len() - 9), ("merge", compressed.len() - 9), ("sort", 0)]
        {
            sandbox.write(format!("cut.{suffix}"), &compressed[..len]);
            sandbox.exits(
                &format!("{verb} cut.{suffix} -o out"),
                1,
                &[&format!("cut.{suffix}"), "cut short"],
            );
        }
    }
    let thrice = numbered((0..50_000).flat_map(|number| [number; 3]));
    assert!(sandbox.ok("merge sorted.gz sorted.zst sorted.bz2") == thrice);
    sandbox.write("lines.xz", "");
    sandbox.exits("sort lines.xz", 2, &[".xz"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn the_first_header_stays_on_top_and_the_others_go() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "");
    sandbox.write("one", "name\r\nb\nd");
    sandbox.write("two", "other name\na\nc\n");
    sandbox.write("three", "only a header");
    for verb in ["sort", "merge"] {
        assert_eq!(
            sandbox.ok(&format!("{verb} --header empty one three two")),
            "name\r\na\nb\nc\nd\n"
        );
        assert_eq!(sandbox.ok(&format!("{verb} --header empty")), "");
    }
}

#[test]
fn the_output_replaces_its_file_only_when_it_is_whole() {
    let sandbox = Sandbox::new();
    sandbox.write("dir/data", "b\na\n");
    fs::set_permissions(sandbox.path("dir/data"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("dir/data", sandbox.path("link")).unwrap();
    sandbox.exits("merge link -o link", 1, &["link, line 2", "not sorted", "\"a\""]);
    assert_eq!(sandbox.read("dir/data"), b"b\na\n");

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut sort = Running::start(sandbox.command("sort -o link").stdin(Stdio::piped()));
        sort.0.stdin.as_mut().unwrap().write_all(numbered(0..100_000).as_bytes()).unwrap();
        assert_ne!(sort.stop(signal), Some(0));
        assert_eq!(sandbox.read("dir/data"), b"b\na\n");
    }
    sandbox.ok("sort link dir/data -o link");
    assert_eq!(sandbox.read("dir/data"), b"a\na\nb\nb\n");
    assert_eq!(fs::metadata(sandbox.path("dir/data")).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(
        (sandbox.list("."), sandbox.list("dir").len()),
        (vec!["dir".into(), "link".into()], 1)
    );
    assert_eq!(sandbox.ok("sort -u link -o /dev/stdout"), "a\nb\n");
    sandbox.exits("sort link --report dir/data", 2, &["overwrite link"]);
    sandbox.exits("sort link -o absent/file", 2, &["absent/file"]);
    sandbox.exits("sort link -o /dev/full", 1, &["/dev/full", "No space"]);
}

#[test]
fn totals_do_not_depend_on_how_a_file_was_saved() {
    for text in [
        "city,n,sum\nOslo,1,2.5\nBern,07,-1\nOslo,7,1e1\n",
        "\u{feff}city,n,sum\r\nOslo,1,2.5\r\nBern,07,-1\r\n\r\nOslo,7,1e1",
        "\ncity,n,sum\rOslo,1, 2.5\rBern,07,-1\rOslo,7,1e1\r",
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("data", text);
        let run = |flags| sandbox.ok(&format!("sort -t, --header data --reducer {flags}"));
        assert_eq!(run("sum --value 3"), "city,sum\nBern,-1\nOslo,12.5\n");
        assert_eq!(run("sum -k2,2nr"), "n,sum\n7,9\n1,2.5\n");
        assert_eq!(run("count -k1,1r -k2,2n"), "city,n,count\nOslo,1,1\nOslo,7,1\nBern,7,1\n");
    }
}

#[test]
fn totals_of_many_lines_and_of_very_long_keys_are_exact() {
    let (sandbox, long) = (Sandbox::new(), "k".repeat(200_000));
    let lines = (0..600_000).map(|n| format!("{:>1$} 0.5\n", n % 1000, 3 + n % 4));
    let long_lines = ["b", "a", "b"].map(|end| format!("{long}{end} 2\n"));
    sandbox.write("data", String::from_iter(lines.chain(long_lines)));
    let mut keys = Vec::from_iter((0..1000).map(|key| key.to_string()));
    keys.sort();
    for (flags, total, [a, b]) in [("sum", "300.0", [2, 4]), ("count -k1,1", "600", [1, 2])] {
        let expected = String::from_iter(keys.iter().map(|key| format!("{key}\t{total}\n")));
        let found = sandbox.ok(&format!("sort data --memory 16m --reducer {flags}"));
        assert!(found == format!("{expected}{long}a\t{a}\n{long}b\t{b}\n"));
    }
}

#[test]
fn a_line_that_would_give_a_wrong_total_is_named() {
    let sandbox = Sandbox::new();
    let good = "a,1\r\n".repeat(2_000_000);
    for (bad, problem) in [("b,x", "\"x\""), ("b", "no field 2"), ("\"b,5\",1", "quotes")] {
        sandbox.write("data", format!("{good}{bad}\r\n"));
        sandbox.exits(
            "sort -t, --reducer sum --threads 4 data",
            1,
            &["data, line 2000001", problem],
        );
    }
    sandbox.write("wide", b"\xff\xfea\0\t\x001\0");
    sandbox.exits("sort --reducer count wide", 1, &["wide", "UTF-16"]);
    sandbox.exits("sort wide", 0, &["wide", "UTF-16"]);
    sandbox.exits("sort -k1 --reducer sum data", 2, &["-k1,1"]);
}

#[test]
fn lines_that_may_be_split_wrongly_give_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.write("semicolons", "a;1\nb;2\n");
    sandbox.write("tabs", "Route 66\t5\n");
    sandbox.write("one", "k,v\na,1\n");
    sandbox.write("same", "\u{feff}k,v\r\na,1\r\n");
    sandbox.write("swapped", "v,k\n1,2\n");
    for verb in ["sort", "merge"] {
        sandbox.exits(
            &format!("{verb} -t, -k2,2 --reducer count semicolons"),
            0,
            &["2 lines had no field 2"],
        );
        sandbox.exits(
            &format!("{verb} --reducer sum tabs"),
            0,
            &["1 line had both tabs and spaces"],
        );
        let warned = sandbox.exits(
            &format!("{verb} -t, --header --reducer sum one same swapped"),
            0,
            &["swapped"],
        );
        assert_eq!(warned.lines().count(), 1, "{warned}");
    }
    sandbox.exits("pack -t, --value 3 one --out job", 0, &["2 lines had no field 3"]);
    sandbox.write("quoted", "a,\"x,5,y\",7\n");
    sandbox.exits("pack -t, --value 3 quoted --out refused", 1, &["line 1", "quotes"]);
}

#[test]
fn a_pipe_gets_the_lines_and_gives_its_bytes_as_they_are() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "top\nb\r\na\na\n");
    sandbox.write("many", numbered((0..500_000).rev()));
    let piped = |flags: &str, command| succeeds(sandbox.command(flags).args(["--pipe", command]));
    assert_eq!(piped("sort --header -u data", "tee copy"), "top\na\nb\r\n");
    assert_eq!(sandbox.read("copy"), b"a\nb\r\n");
    assert_eq!(piped("sort many", "head -c 11"), "000000000\n0");
    assert_eq!(piped("merge", "wc -l"), "0\n");
    sandbox.exits("sort many --pipe false -o out", 1, &["false"]);
    sandbox.exits("merge many --pipe cat -o out", 1, &["many, line 2"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_merge_reads_more_files_in_one_pass_than_it_may_open() {
    let sandbox = Sandbox::new();
    for file in 0..100 {
        sandbox.write(format!("part{file}"), numbered((file..2_000_000).step_by(100)));
    }
    let line = "merge part* --threads 64 --memory 2g --scratch-limit 0 --report report";
    assert!(succeeds(&mut in_shell(&sandbox, "ulimit -n 48", line)) == numbered(0..2_000_000));
    let merged =
        succeeds(&mut in_shell(&sandbox, "ulimit -n 48", "merge part* --threads 2 --memory 16m"));
    assert!(merged == numbered(0..2_000_000));
}

#[test]
fn a_merge_of_pipes_gives_lines_before_they_end() {
    let sandbox = Sandbox::new();
    sandbox.write("odd", numbered((1..2_000_000).step_by(2)));
    let out = File::create(sandbox.path("out")).unwrap();
    let mut merge = Running::start(
        in_shell(&sandbox, ":", "merge --threads 1 - <(cat odd)").stdin(Stdio::piped()).stdout(out),
    );
    let mut stdin = merge.0.stdin.take().unwrap();
    stdin.write_all(numbered((0..2_000_000).step_by(2)).as_bytes()).unwrap();
    wait_until(|| !sandbox.read("out").is_empty());
    drop(stdin);
    assert!(merge.0.wait().unwrap().success());
    assert!(sandbox.read("out") == numbered(0..2_000_000).as_bytes());
}

#[test]
fn lines_up_to_an_eighth_of_the_memory_stay_inside_the_cap() {
    const LIMIT: usize = 2 << 20;
    let sandbox = Sandbox::new();
    let line = |end: u8| [&vec![b'x'; LIMIT - 1][..], &[end, b'\n']].concat();
    (0..30).for_each(|file| sandbox.write(format!("part{file:02}"), line(b'z' - file)));
    let (names, expected) =
        (sandbox.list(".").join(" "), Vec::from_iter((b'z' - 29..=b'z').flat_map(line)));
    for flags in ["sort", "merge", "sort -k1 -k1r", "merge -u -k1,1 -k1r"] {
        sandbox.ok(&format!("{flags} {names} --memory 16m --threads 64 -o out --report report"));
        assert!(sandbox.read("out") == expected, "{flags}");
        assert!(sandbox.json("report")["peak_rss_bytes"].as_u64().unwrap() < 48 << 20, "{flags}");
    }
    sandbox.write("long", [&b"a\n"[..], &vec![b'x'; LIMIT + 1]].concat());
    sandbox.exits("sort long -S 16M", 1, &["long, line 2", "--memory"]);
}

#[test]
fn the_report_and_the_trace_tell_of_a_sort_that_spills() {
    let sandbox = Sandbox::new();
    sandbox
        .write("data", numbered((0..3_000_000).map(|number| number % 7 * 1_000_000 + number / 14)));
    let shown = sandbox.exits(
        "sort data -S 16M -o out --report report --trace trace -v",
        0,
        &["3,000,000 lines"],
    );
    let report = sandbox.json("report");
    assert_eq!(report["partitions"][0]["groups"], 1_500_002, "{shown}");
    assert!(report["scratch_bytes_written"].as_u64().unwrap() > 10 << 20);
    assert!(report["peak_rss_bytes"].as_u64().unwrap() < 48 << 20);
    assert!(sandbox.json("trace").to_string().contains("\"sort\""));
    sandbox.exits("sort data -S 16M --scratch-limit 1m", 1, &["--scratch-limit"]);
}

#[test]
fn spilled_runs_and_the_tails_of_long_keys_share_one_scratch_limit() {
    // The runs and the tails each fit in the lower limit, but not together.
    let sandbox = Sandbox::new();
    let line = |number: u32| format!("{:05}{}\n", number * 7919 % 800, "x".repeat(100_000));
    sandbox.write("data", (0..800).map(line).collect::<String>());
    sandbox.exits("sort data -S 16M -o out --scratch-limit 90m", 1, &["--scratch-limit"]);
    sandbox.ok("sort data -S 16M -o out --scratch-limit 160m");
}
