//! Compares the merge kernel with `itertools::kmerge_by`: one core, the same bytes, the same result.
//!
//! Each contender parses the records, finds the groups and reads a byte of each value. Ours also
//! checks the order and keeps equal keys in input order; `kmerge` does neither.

mod support;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytes::Bytes;
use itertools::Itertools;
use ringmerge::format::Writable;
use ringmerge::{Cursor, Job, Merge, Node, Order, Source};
use support::Totals;

/// Reads a segment whose key and value lengths are all under 128, as they are in these workloads.
#[derive(Clone, Copy)]
struct Records<'a> {
    rest: &'a [u8],
    text: &'a [u8],
    value: &'a [u8],
}

impl Cursor for Records<'_> {
    type Error = Infallible;

    #[inline(always)]
    fn advance(&mut self) -> Result<bool, Infallible> {
        let &[key_bytes @ ..0x80, value_bytes, ref rest @ ..] = self.rest else {
            return Ok(false);
        };
        let (key, rest) = rest.split_at(key_bytes.into());
        (self.text, (self.value, self.rest)) = (&key[1..], rest.split_at(value_bytes.into()));
        Ok(true)
    }

    #[inline(always)]
    fn key(&self) -> &[u8] {
        self.text
    }
}

fn cursors(segments: &[Bytes]) -> impl Iterator<Item = Records<'_>> {
    segments.iter().map(|rest| Records { rest, text: &[], value: &[] })
}

#[inline(never)]
fn kmerge(segments: &[Bytes]) -> (Totals, Duration) {
    let (start, mut totals, mut previous) = (Instant::now(), Totals::default(), None);
    let runs = cursors(segments).map(|mut run| {
        std::iter::from_fn(move || run.advance().unwrap().then_some((run.text, run.value)))
    });
    for (key, value) in runs.kmerge_by(|a, b| a.0 < b.0) {
        totals.add(previous.replace(key) != Some(key), value);
    }
    (totals, start.elapsed())
}

/// The public `Merge`, which must save each key before its cursor moves on.
#[inline(never)]
fn standalone(segments: &[Bytes]) -> (Totals, Duration) {
    let (start, mut totals) = (Instant::now(), Totals::default());
    let mut merge = Merge::new(Order::raw(), cursors(segments));
    while let Some(next) = merge.next_key().unwrap() {
        totals.add(next.starts_group, next.cursor.value);
    }
    (totals, start.elapsed())
}

/// Times the final merge of a one-thread node together with its iterator, both on one core.
#[inline(never)]
fn engine(node: &Node, segments: &[Bytes]) -> (Totals, Duration) {
    let (inputs, mut groups) =
        node.reduce(&Job::new(Order::of(Writable::Text)), segments.len() as u32).unwrap();
    for (map, segment) in (0..).zip(segments) {
        inputs.add(map, Source::bytes(segment.clone(), segment.len() as u64 - 4)).unwrap();
    }
    assert!(groups.wait_ready(Duration::from_secs(60)).unwrap());
    assert_eq!(node.snapshot().merges.memory_to_memory, 0, "some merging was done off the clock");
    let start = Instant::now();
    (Totals::of(groups), start.elapsed())
}

fn main() {
    let mut first_core = nix::sched::CpuSet::new();
    first_core.set(0).unwrap();
    nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &first_core).unwrap();
    let node = Node::builder().memory(2 << 30).threads(1).scratch_limit(0).start().unwrap();
    println!("ns for each record      kmerge   engine          Merge");
    for (workload, bytes) in [("terasort", "512m"), ("wordcount", "256m"), ("urls", "512m")] {
        for inputs in [2, 16, 128, 1024, 4096] {
            let case = format!("{workload}/{inputs}/");
            if !support::is_selected(&case) {
                continue;
            }
            let job = support::generate(&format!(
                "--workload {workload} --maps {inputs} --partitions 1 --bytes {bytes}"
            ));
            let segments: Vec<Bytes> = support::map_outputs(&job)
                .iter()
                .map(|path| std::fs::read(path).unwrap().into())
                .collect();
            drop(job);

            let expected = kmerge(&segments).0;
            let ns_each = |(totals, time): (Totals, Duration)| {
                assert_eq!(totals, expected);
                time.as_nanos() as f64 / totals.0 as f64
            };
            let [heap, ours, alone] = support::medians(
                3,
                [
                    &mut || ns_each(kmerge(&segments)),
                    &mut || ns_each(engine(&node, &segments)),
                    &mut || ns_each(standalone(&segments)),
                ],
            );
            println!(
                "{case:<22}{heap:8.1} {ours:8.1} {:4.1}x {alone:8.1} {:4.1}x",
                heap / ours,
                heap / alone
            );
        }
    }
}
