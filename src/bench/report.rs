//! A benchmark's result: one structure, with units in its keys, as text, JSON or CSV.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::limits::Limits;
use super::machine::{Machine, Placement};
use super::verdict::{Resource, Verdict};
use super::workload::Shape;
use crate::Snapshot;
use crate::job::runner::{self, PartitionReport, Sums};
use crate::report::Backend;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Csv,
}

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub machine: Machine,
    pub workload: Shape,
    /// A built-in one's name, or a command.
    pub reducer: String,
    /// `None` is a child process on loopback.
    pub server: Option<String>,
    pub limits: Limits,
    /// Whether a signal ended the benchmark, so that only the runs before it are here.
    pub interrupted: bool,
    /// One for each point of the sweep.
    pub results: Vec<Measurement>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub swept: BTreeMap<String, String>,
    /// Keys and values, over the median of `wall_s`.
    pub bytes_per_s: f64,
    pub records_per_s: f64,
    pub wall_s: Spread,
    pub shuffle_s: Spread,
    pub cpu_s: Spread,
    /// A child server's, for each run. It is no part of `cpu_s`.
    pub server_cpu_s: Option<f64>,
    /// What was neither idle nor this process nor its server.
    pub other_cores: Option<f64>,
    pub peak_rss_bytes: Option<u64>,
    /// The most during the warm-up.
    pub huge_page_bytes: Option<u64>,
    /// For each run.
    pub records: u64,
    pub groups: u64,
    pub bytes: u64,
    pub shuffle_bytes: u64,
    pub verdict: Verdict,
    pub merge_factor: Option<u32>,
    pub placement: Vec<Placement>,
    /// The settings in force, and the totals of all timed runs.
    pub engine: Snapshot,
    pub runs: Vec<Run>,
    /// The warm-up's partitions, with their digests.
    pub checked: Vec<PartitionReport>,
}

#[derive(Serialize)]
pub struct Run {
    pub wall_s: f64,
    /// The part before the final merge, weighted over the partitions.
    pub shuffle_s: f64,
    pub cpu_s: f64,
    pub fetch_failures: u64,
}

impl Run {
    pub fn of(report: &runner::Report) -> Self {
        let Sums { shuffle_s, reduce_s, fetch_failures, .. } = report.partitions.sums();
        Self {
            wall_s: report.wall_s,
            shuffle_s: report.wall_s * shuffle_s / (shuffle_s + reduce_s),
            cpu_s: report.cpu_s,
            fetch_failures,
        }
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// There is at least one value.
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: f64::midpoint(values[last / 2], values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// A line of the CSV. Its columns are the same whatever was swept.
#[derive(Serialize)]
struct Row<'a> {
    workload: &'a str,
    bytes: u64,
    memory_bytes: u64,
    cores: usize,
    merge_factor: Option<u32>,
    io: Backend,
    direct: bool,
    runs: usize,
    wall_s: f64,
    wall_min_s: f64,
    wall_max_s: f64,
    bytes_per_s: u64,
    records_per_s: u64,
    cpu_s: f64,
    peak_rss_bytes: Option<u64>,
    scratch_bytes_written: u64,
    bottleneck: Option<Resource>,
    share: f64,
}

impl Measurement {
    /// One run's part of a total in `engine`.
    pub fn each_run(&self, total: u64) -> u64 {
        (total as f64 / self.runs.len() as f64).round() as u64
    }
}

impl Report {
    pub fn render(&self, format: Format) -> Result<Vec<u8>> {
        Ok(match format {
            Format::Text => self.to_string().into(),
            Format::Json => (serde_json::to_string_pretty(self)? + "\n").into(),
            Format::Csv => {
                let mut csv = csv::Writer::from_writer(Vec::new());
                self.results.iter().try_for_each(|result| csv.serialize(self.row(result)))?;
                csv.into_inner()?
            }
        })
    }

    fn row(&self, result: &Measurement) -> Row<'_> {
        let Snapshot { settings, io, scratch, .. } = &result.engine;
        Row {
            workload: &self.workload.name,
            bytes: result.bytes,
            memory_bytes: settings.memory_bytes,
            cores: if settings.cores.is_empty() {
                self.machine.cores
            } else {
                settings.cores.len()
            },
            merge_factor: result.merge_factor,
            io: io.backend,
            direct: io.direct,
            runs: result.runs.len(),
            wall_s: result.wall_s.median,
            wall_min_s: result.wall_s.min,
            wall_max_s: result.wall_s.max,
            bytes_per_s: result.bytes_per_s as u64,
            records_per_s: result.records_per_s as u64,
            cpu_s: result.cpu_s.median,
            peak_rss_bytes: result.peak_rss_bytes,
            scratch_bytes_written: result.each_run(scratch.written_bytes),
            bottleneck: result.verdict.bottleneck,
            share: result.verdict.loads[0].share,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        let spread = |values: &[f64]| Spread::of(values.iter().copied());
        assert_eq!(spread(&[9.0, 1.0, 2.0, 4.0]), Spread { median: 3.0, min: 1.0, max: 9.0 });
        assert_eq!(spread(&[9.0, 1.0, 2.0]).median, 2.0);
        assert_eq!(spread(&[7.0]).median, 7.0);
    }
}
