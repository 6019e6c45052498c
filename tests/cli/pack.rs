//! `pack`, on files as people save them.

use std::fs::File;

use crate::support::{Sandbox, succeeds};

#[test]
fn line_ends_marks_and_blank_lines_change_nothing() {
    for text in [
        "b\t2\né\t5\na\t1\nb\t-7\n",
        "b\t2\né\t5\na\t1\nb\t-7",
        "\u{feff}b\t2\r\né\t5\r\na\t1\r\nb\t-7\r\n",
        "b\t2\ré\t5\ra\t1\rb\t-7\r",
        "\n\nb\t2\n \né\t5\n\t\na\t1\nb\t-7\n\n",
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("lines", text);
        succeeds(
            sandbox.command("pack --out job").stdin(File::open(sandbox.path("lines")).unwrap()),
        );
        assert_eq!(sandbox.ok("reduce job --reducer sum"), "a\t1\nb\t-5\né\t5\n", "{text:?}");
    }
}

#[test]
fn the_key_ends_at_the_first_tab_or_with_the_line() {
    let sandbox = Sandbox::new();
    sandbox.write("one", "k\tz\ty\nalone");
    sandbox.write("two", "\u{feff}k\ta\n\tno key\n");
    sandbox.ok("pack one two --out job --codec lz4");
    assert_eq!(sandbox.ok("reduce job"), "\tno key\nalone\t\nk\tz\ty\nk\ta\n");
    sandbox.exits("reduce job --reducer sum", 1, &["no key"]);
}

#[test]
fn keys_go_to_the_partitions_that_hadoop_chose() {
    let sandbox = Sandbox::with_job("real-map-none");
    sandbox.write("lines", sandbox.ok("reduce job"));
    sandbox.ok("pack lines --out packed --partitions 2");
    for partition in 0..2 {
        let [packed, original] = ["packed", "job"]
            .map(|job| sandbox.ok(&format!("reduce {job} --partition {partition}")));
        assert!(!original.is_empty() && packed == original);
    }
}

#[test]
fn input_beyond_the_memory_keeps_line_order() {
    let sandbox = Sandbox::new();
    let line = |n: u32| format!("{}\t{n}\n", n % 3);
    sandbox.write("lines", String::from_iter((0..900_000).map(line)));
    sandbox.ok("pack lines --out job --memory 16m");
    let expected: String = (0..3).flat_map(|key| (key..900_000).step_by(3)).map(line).collect();
    assert!(sandbox.ok("reduce job") == expected);
}

#[test]
fn key_flags_choose_the_key_and_the_job_records_their_order() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "city,n,x\nOslo,10,1\nBern,9,2\nOslo,9.0,4\n,-1,8\n");
    sandbox.ok("sort data --header -k9 -o data.gz");
    for (number, (flags, reducer, expected)) in [
        ("-k3,3", "identity", "1\tOslo,10\n2\tBern,9\n4\tOslo,9.0\n8\t,-1\n"),
        ("-k2,2nr", "identity", "10\tOslo,1\n9\tBern,2\n9.0\tOslo,4\n-1\t,8\n"),
        ("-k2,2 -n --value 3", "sum", "-1\t8\n9\t6\n10\t1\n"),
        ("-k1,1r -k2,2n", "sum", "Oslo,9.0\t4\nOslo,10\t1\nBern,9\t2\n,-1\t8\n"),
        ("-r", "count", "Oslo\t2\nBern\t1\n\t1\n"),
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.ok(&format!("pack data.gz --header -t, {flags} --out job{number}"));
        assert_eq!(
            sandbox.ok(&format!("reduce job{number} --reducer {reducer}")),
            expected,
            "{flags}"
        );
        sandbox.ok(&format!("inspect job{number}"));
    }
    assert!(sandbox.json("job0/job.json")["comparator"].is_null());
    sandbox.ok("pack data --header -t, -k2,2n --partitions 50 --out dealt");
    assert!(sandbox.ok("reduce dealt --reducer count").contains("9\t2\n"));
    sandbox.exits("pack data -k1,2 -k3 --out refused", 2, &["-k2,2"]);
}

#[test]
fn a_key_may_be_as_long_as_a_line() {
    let (sandbox, long) = (Sandbox::new(), "k".repeat(1 << 20));
    sandbox.write("lines", format!("{long}b\t1\n{long}a\t2\n"));
    sandbox.ok("pack lines --out job --memory 16m");
    assert!(sandbox.ok("reduce job --max-key-size 2m") == format!("{long}a\t2\n{long}b\t1\n"));
}

#[test]
fn no_lines_make_an_empty_job() {
    let sandbox = Sandbox::new();
    sandbox.ok("pack --out job");
    assert_eq!(sandbox.ok("reduce job"), "");
}

#[test]
fn bad_input_is_named_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("good", "a\t1\n");
    sandbox.write("wide", b"\xff\xfea\0\t\x001\0");
    sandbox.write("long", vec![b'x'; 3 << 20]);
    sandbox.exits("pack good wide --out job", 1, &["wide", "UTF-16"]);
    sandbox.exits("pack good long --out job --memory 16m", 1, &["long", "--memory"]);
    sandbox.write("lines.gz", b"\x1f\x8b");
    sandbox.exits("pack good lines.gz --out job", 1, &["lines.gz", "gzip"]);
    sandbox.exits("pack good absent --out job", 2, &["absent"]);
    sandbox.exits("pack good --out .", 2, &["not empty"]);
    assert_eq!(sandbox.list("."), ["good", "lines.gz", "long", "wide"]);
}
