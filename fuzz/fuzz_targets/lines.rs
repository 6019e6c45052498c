//! A text file, through `sort` and its totals. A sort must match a plain one. A total, or its
//! failure, must not depend on the order of the lines.
#![no_main]

use std::sync::{Arc, LazyLock};

use clap::Parser;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::{Observer, Resources};
use ringmerge::lines::{SortPlan, Verb, Work, run_plan};
use ringmerge::{Error, Node};

static DIR: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
static NODE: LazyLock<Node> = LazyLock::new(|| plan("").start_node().unwrap());

#[derive(Parser)]
#[command(disable_help_flag = true)]
struct Flags {
    #[command(flatten)]
    work: Work,
    #[command(flatten)]
    resources: Resources,
}

struct Silent;

impl Observer for Silent {
    fn warn(&self, _: &str) {}
    fn log(&self, _: &str) {}
    fn progress(&self, _: f64, _: &str) {}
    fn wants_progress(&self) -> bool {
        false
    }
}

fn plan(flags: &str) -> SortPlan {
    let words = format!("sort --memory 16m --threads 1 --io sync {flags}");
    let Flags { mut work, resources } = Flags::parse_from(words.split_whitespace());
    work.reading.files = vec![DIR.path().join("input")];
    SortPlan::new(Verb::Sort, &work, resources).unwrap()
}

/// The output of `sort` with `flags`, or `None` if it refuses the text.
fn sort(flags: &str, text: &[u8]) -> Option<Vec<u8>> {
    let [input, output] = ["input", "output"].map(|name| DIR.path().join(name));
    std::fs::write(input, text).unwrap();
    let stdout = Box::new(std::fs::File::create(&output).unwrap());
    let outcome = run_plan(&plan(flags), &NODE, stdout, Arc::new(Silent), &Interrupt::default());
    if let Some(Error::Panicked(message)) = outcome.as_ref().err().and_then(|e| e.downcast_ref()) {
        panic!("{message}");
    }
    outcome.ok().map(|_| std::fs::read(output).unwrap())
}

fn join(lines: &[&[u8]]) -> Vec<u8> {
    lines.iter().flat_map(|line| [line, &b"\n"[..]]).flatten().copied().collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    const TOTALS: [&str; 4] =
        ["--reducer count", "--reducer sum", "-t, --reducer sum", "-t, -k2,2n --reducer count"];
    let [choice, text @ ..] = data else { return };
    let without_newline = |line| <[u8]>::strip_suffix(line, b"\n").unwrap_or(line);
    let mut lines = Vec::from_iter(text.split_inclusive(|&b| b == b'\n').map(without_newline));
    let Some(flags) = TOTALS.get(usize::from(choice % 6)) else {
        let has_header = choice % 2 == 1 && !lines.is_empty();
        lines[usize::from(has_header)..].sort();
        return assert_eq!(
            sort(if has_header { "--header" } else { "" }, text),
            Some(join(&lines))
        );
    };
    let total = sort(flags, text);
    // A byte-order mark counts only at the start, so the first line stays there.
    if let [_, rest @ ..] = &mut lines[..] {
        rest.reverse();
        assert_eq!(sort(flags, &join(&lines)), total);
    }
});
