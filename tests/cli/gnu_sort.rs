//! `sort` and `merge` beside GNU sort, on seeded flags and awkward lines.

use std::process::Command;

use fastrand::Rng;

use crate::support::Sandbox;

const PIECES: [&[u8]; 36] = [
    b" ",
    b" ",
    b"  ",
    b"\t",
    b",",
    b",",
    b",",
    b"=",
    b"-",
    b"-",
    b".",
    b"0",
    b"0",
    b"00",
    b"1",
    b"5",
    b"9",
    b"10",
    b"-0",
    b"1.50",
    b"-.5",
    b"+3",
    b"1e3",
    b"a",
    b"b",
    b"B",
    b"ab",
    b"\r",
    b"\0",
    b"\x01",
    b"\x02",
    b"\n",
    b"\x7f",
    b"\xff",
    "é".as_bytes(),
    b"123456789012345678901",
];

fn flags(random: &mut Rng) -> Vec<String> {
    let mut flags = Vec::from_iter(
        ["-n", "-r", "-u", "-z"].into_iter().filter(|_| random.u8(..4) == 0).map(String::from),
    );
    flags.extend(
        random
            .choice(["", "", "-t,", "-t,", "-t=", "-t ", "-t-", "-t\\0", "-t."])
            .filter(|flag| !flag.is_empty())
            .map(String::from),
    );
    for _ in 0..random.usize(..4) {
        let mut position = |least_byte| {
            let byte = if random.u8(..4) == 0 {
                format!(".{}", random.u8(least_byte..5))
            } else {
                String::new()
            };
            let letters = random.choice(["", "", "", "", "n", "r", "b", "nr", "bn"]).unwrap();
            format!("{}{byte}{letters}", random.u8(1..5))
        };
        let (start, end) = (position(1), position(0));
        flags.push(if random.u8(..4) == 0 {
            format!("-k{start}")
        } else {
            format!("-k{start},{end}")
        });
    }
    flags
}

/// Lines that may start with one of `prefixes`, and of which the last may lack its end.
fn text(random: &mut Rng, lines: usize, terminator: u8, prefixes: &[Vec<u8>]) -> Vec<u8> {
    let mut text = Vec::new();
    for _ in 0..lines {
        text.extend(random.choice(prefixes).into_iter().flatten());
        (0..random.usize(..9)).for_each(|_| text.extend(*random.choice(&PIECES).unwrap()));
        text.push(terminator);
    }
    text.truncate(text.len().saturating_sub(random.usize(..2)));
    text
}

/// Sorts three files of so many lines, and merges them once GNU sort has sorted each.
fn compare(seed: u64, lines: usize, prefixes: &[Vec<u8>], tuning: &str) {
    let (random, sandbox) = (&mut Rng::with_seed(seed), Sandbox::new());
    let flags = flags(random);
    let terminator = if flags.iter().any(|flag| flag == "-z") { 0 } else { b'\n' };
    let stdout = |command: &mut Command| {
        let output = command.current_dir(sandbox.path("")).env("LC_ALL", "C").output().unwrap();
        assert!(
            output.status.success(),
            "seed {seed}: {command:?}: {}",
            output.stderr.escape_ascii()
        );
        output.stdout
    };
    let names = ["a", "b", "c"];
    for name in names {
        let lines = random.usize(lines / 2..=lines);
        sandbox.write(name, text(random, lines, terminator, prefixes));
    }
    let expected = stdout(Command::new("sort").arg("-s").args(&flags).args(names));
    let sorted = stdout(sandbox.command(&format!("sort {tuning}")).args(&flags).args(names));
    assert!(sorted == expected, "seed {seed}: sort {flags:?}");

    let keeping_repeats = flags.iter().filter(|&flag| flag != "-u");
    for name in names {
        stdout(Command::new("sort").args(["-s", "-o", name, name]).args(keeping_repeats.clone()));
    }
    let merged = stdout(sandbox.command(&format!("merge {tuning}")).args(&flags).args(names));
    assert!(merged == expected, "seed {seed}: merge {flags:?}");
}

#[test]
fn random_flags_and_awkward_lines_give_the_bytes_of_gnu_sort() {
    let seeds = std::env::var("RINGMERGE_SORT_SEEDS").map_or(250, |count| count.parse().unwrap());
    (0..seeds).for_each(|seed| compare(seed, 60, &[], "--threads 1"));
}

#[test]
fn so_do_files_that_spill_on_many_threads() {
    let prefixes = [Vec::new(), b"2026-01-01 GET /a/long/path/that/many/lines/share,".repeat(3)];
    (0..4).for_each(|seed| compare(seed, 100_000, &prefixes, "--memory 32m --threads 5"));
}

#[test]
fn so_do_keys_that_agree_for_longer_than_the_engines_limit() {
    let prefixes = [49_135, 50_172, 50_176, 70_000, 70_001, 300_000].map(|len| vec![b'7'; len]);
    let prefixes =
        [&prefixes[..], &[Vec::new(), vec![1; 30_000], [&b"x,y "[..], &[b'7'; 70_000]].concat()]]
            .concat();
    (0..12).for_each(|seed| compare(seed, 60, &prefixes, "--memory 16m"));
}
