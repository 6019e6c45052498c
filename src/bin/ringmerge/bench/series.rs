//! Figures over time: the lines of `--interval`, the log of `--histogram-log`, and the traffic for `--html`.
//!
//! Invariant: each entry covers what happened since the one before, so the entries add up to the
//! report's totals.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use ringmerge::bench::report::Traffic;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::report::Percentiles;
use ringmerge::{Node, Snapshot};
use serde_json::json;

use crate::stdio;

/// A node's figures, and when they were read.
pub struct Reading {
    at: Instant,
    node: Snapshot,
}

impl Reading {
    pub fn of(node: &Node) -> Self {
        Self { at: Instant::now(), node: node.snapshot() }
    }

    fn latencies_since(
        &self,
        before: &Self,
    ) -> impl Iterator<Item = (&'static str, Histogram<u64>)> {
        let pairs = latencies(&self.node).into_iter().zip(latencies(&before.node));
        pairs.map(|((name, now), (_, before))| (name, now.histogram.clone() - &before.histogram))
    }
}

pub fn latencies(node: &Snapshot) -> [(&'static str, &Percentiles); 4] {
    let latency = &node.latency;
    [
        ("fetch", &latency.fetch),
        ("read", &latency.read),
        ("write", &latency.write),
        ("queue_wait", &latency.queue_wait),
    ]
}

/// Prints the `--interval` lines for one point of a sweep.
pub struct Intervals<'a> {
    swept: &'a BTreeMap<String, String>,
    started: Instant,
    previous: Reading,
}

impl<'a> Intervals<'a> {
    pub fn start(swept: &'a BTreeMap<String, String>, first: Reading) -> Self {
        Self { swept, started: first.at, previous: first }
    }

    pub fn print(&mut self, now: Reading, runs_done: usize) -> Result<()> {
        let before = &self.previous;
        let interval_s = (now.at - before.at).as_secs_f64();
        let per_s = |counter: fn(&Snapshot) -> f64| {
            (counter(&now.node) - counter(&before.node)) / interval_s
        };
        let latency: BTreeMap<_, Percentiles> =
            now.latencies_since(before).map(|(name, times)| (name, times.into())).collect();
        let line = json!({
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "elapsed_s": (now.at - self.started).as_secs_f64(),
            "interval_s": interval_s,
            "swept": self.swept,
            "runs_done": runs_done,
            "network_bytes_per_s": per_s(|node| node.io.network_bytes as f64),
            "scratch_write_bytes_per_s": per_s(|node| node.scratch.written_bytes as f64),
            "scratch_read_bytes_per_s": per_s(|node| node.scratch.read_bytes as f64),
            "scratch_busy_share": per_s(|node| node.io.busy_s),
            "busy_cores": per_s(|node| node.stages.iter().map(|stage| stage.cpu_s).sum()),
            "memory_used_bytes": now.node.memory.used_bytes,
            "queue_depth": now.node.io.queue_depth,
            "latency": latency,
        });
        self.previous = now;
        writeln!(stdio::stdout(), "{line}").context(Stdout)
    }
}

/// Samples of a node's network and scratch traffic. When there are too many, every second one is dropped.
pub struct TrafficLog {
    started: Instant,
    pub samples: Vec<Traffic>,
}

impl TrafficLog {
    pub const PERIOD: Duration = Duration::from_millis(50);

    pub fn start() -> Self {
        Self { started: Instant::now(), samples: vec![Traffic { elapsed_s: 0.0, bytes: [0; 3] }] }
    }

    pub fn sample(&mut self, node: &Node) {
        const SAMPLES_MAX: usize = 1 << 16;
        if self.samples.len() == SAMPLES_MAX {
            self.samples = self.samples.iter().copied().step_by(2).collect();
        }
        let Snapshot { io, scratch, .. } = node.snapshot();
        let bytes = [io.network_bytes, scratch.written_bytes, scratch.read_bytes];
        self.samples.push(Traffic { elapsed_s: self.started.elapsed().as_secs_f64(), bytes });
    }
}

/// HdrHistogram's interval log, with one tag for each latency. Its values are microseconds.
pub struct HistogramLog {
    file: File,
    started: Instant,
}

impl HistogramLog {
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            let (mut file, now) = (File::create(path)?, SystemTime::now());
            IntervalLogWriterBuilder::new()
                .add_comment("[Histogram log format version 1.3]")
                .with_start_time(now)
                .with_base_time(now)
                .begin_log_with(&mut file, &mut V2DeflateSerializer::new())?;
            io::Result::Ok(Self { file, started: Instant::now() })
        };
        create().map_err(|error| usage!("--histogram-log {}: {error}", path.display()))
    }

    /// Appends `comment`, and then the latencies between two readings.
    pub fn append(&mut self, comment: &str, before: &Reading, now: &Reading) -> Result<()> {
        let (mut entries, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment(comment)
            .begin_log_with(&mut entries, &mut serializer)?;
        for (name, times) in now.latencies_since(before) {
            log.write_histogram(
                &times,
                before.at - self.started,
                now.at - before.at,
                Tag::new(name),
            )
            .map_err(|error| anyhow!("{error}"))?;
        }
        self.file.write_all(&entries).context("--histogram-log")
    }
}
