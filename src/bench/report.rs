//! A benchmark's result: one structure, with units in its keys. Performs no I/O.

use serde::Serialize;

use super::baseline::{Baseline, Change};
use super::limits::Limits;
use super::machine::{Machine, Placement};
use super::noise::{Difference, Direction, RUNS_MIN, Sample, Spread};
use super::sweep::{Swept, label};
use super::verdict::{CpuPart, Verdict};
use super::workload::Shape;
use crate::Snapshot;
use crate::job::runner::{self, PartitionReport, Sums};

/// The report notes other processes if they kept at least this many cores busy.
const OTHER_CORES_NOTED_MIN: f64 = 0.3;

/// The `ringmerge bench` invocation that a report came from.
#[derive(Serialize)]
pub struct Call {
    pub version: &'static str,
    /// The start time, in RFC 3339 format.
    pub date: String,
    /// The command line, with secrets hidden.
    pub command: Vec<String>,
    pub machine: Machine,
    /// The hosts of `--from`, with commas between them.
    pub server: Option<String>,
    /// The smallest relative change in time that counts as faster or slower.
    pub tolerance: f64,
    /// Whether a signal ended the benchmark, so that only the runs before it are here.
    pub interrupted: bool,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub call: Call,
    /// `workload`, `reducer` and `limits` are copied from the first result.
    pub workload: Shape,
    pub reducer: String,
    pub limits: Limits,
    /// Caveats about the figures, such as a fallback or a debug build.
    pub notes: Vec<String>,
    /// The point of a sweep that beats every other point by more than the noise and the tolerance.
    pub fastest: Option<Swept>,
    /// One for each point of the sweep.
    pub results: Vec<Measurement>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub swept: Swept,
    pub workload: Shape,
    /// A built-in reducer's name, or the `--pipe` command.
    pub reducer: String,
    pub limits: Limits,
    /// The bytes of keys and values, divided by the median of `wall_s`.
    pub bytes_per_s: f64,
    pub records_per_s: f64,
    pub wall_s: Spread,
    /// See [`Sample::noise`].
    pub noise: f64,
    pub shuffle_s: Spread,
    /// It includes a Streaming reducer's. Its `median` is that of the run with the median time.
    pub cpu_s: Spread,
    /// The parts of that median, the largest part first.
    pub cpu_parts: Vec<CpuPart>,
    /// The CPU time of the local server process in the median run. The other CPU figures exclude it.
    pub server_cpu_s: Option<f64>,
    /// The mean number of cores that unrelated processes kept busy.
    pub other_cores: Option<f64>,
    pub peak_rss_bytes: Option<u64>,
    /// The peak of memory in huge pages during the warm-up.
    pub huge_page_bytes: Option<u64>,
    /// This count and the next three are for one run.
    pub records: u64,
    pub groups: u64,
    pub bytes: u64,
    pub shuffle_bytes: u64,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    pub merge_factor: Option<u32>,
    pub one_pass: String,
    pub placement: Vec<Placement>,
    /// The settings in force, and the totals of all timed runs.
    pub engine: Snapshot,
    pub runs: Vec<Run>,
    /// The warm-up's partitions, with their digests.
    pub checked: Vec<PartitionReport>,
    /// Sampled only for `--html`.
    #[serde(skip)]
    pub traffic: Vec<Traffic>,
}

/// The total bytes moved by some time after the first run began.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub elapsed_s: f64,
    /// Fetched, written to scratch, and read from it.
    pub bytes: [u64; 3],
}

#[derive(Serialize)]
pub struct Run {
    pub wall_s: f64,
    /// The part of `wall_s` before the final merge, estimated from the partitions' own times.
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

impl Measurement {
    /// Divides a total from `engine` by the number of runs.
    pub fn each_run(&self, total: u64) -> u64 {
        (total as f64 / self.runs.len() as f64).round() as u64
    }

    /// Each run's time per byte, so that workloads of different sizes can be compared.
    fn times_for_each_byte(&self) -> Sample {
        Sample::of(self.runs.iter().map(|run| run.wall_s / self.bytes.max(1) as f64))
    }

    fn notes(&self, tolerance: f64) -> Vec<String> {
        let mut notes = self.engine.io.fallbacks.clone();
        if let Some(cores) = self.other_cores.filter(|&cores| cores >= OTHER_CORES_NOTED_MIN) {
            notes.push(format!("other processes kept {cores:.1} cores busy meanwhile"));
        }
        if let failures @ 1.. = self.runs.iter().map(|run| run.fetch_failures).sum::<u64>() {
            notes.push(format!("fetches that failed and were tried again: {failures}"));
        }
        let mut conditions = self.change.iter().flat_map(|change| &change.conditions);
        if conditions.any(|it| it.name.starts_with("workload.") || it.name == "reducer") {
            notes.push(
                "the baseline measured other work, so only the time per byte is compared".into(),
            );
        }
        let fewest_runs =
            self.change.as_ref().map(|change| change.baseline.runs.len().min(self.runs.len()));
        if fewest_runs.is_some_and(|runs| runs < RUNS_MIN) {
            notes.push(format!("a verdict needs at least {RUNS_MIN} runs on each side"));
        } else if self.noise > tolerance {
            let percent = 100.0 * self.noise;
            notes.push(format!(
                "the runs vary so much that the time is known only to ±{percent:.0}%"
            ));
        }
        notes
    }
}

impl Report {
    /// `results` must not be empty.
    pub fn new(call: Call, results: Vec<Measurement>, baseline: Option<&Baseline>) -> Self {
        let Measurement { workload, reducer, limits, .. } = &results[0];
        let (workload, reducer, limits) = (workload.clone(), reducer.clone(), limits.clone());
        let mut report =
            Self { call, workload, reducer, limits, notes: Vec::new(), fastest: None, results };
        if let Some(baseline) = baseline {
            let json = serde_json::to_value(&report).expect("a report is JSON");
            for (result, change) in
                report.results.iter_mut().zip(baseline.changes(&json, report.call.tolerance))
            {
                result.change = change;
            }
        }
        report.notes = report.all_notes();
        let fastest = match report.contenders()[..] {
            [best] if report.results.len() > 1 => Some(best.swept.clone()),
            _ => None,
        };
        Self { fastest, ..report }
    }

    /// The point with the highest speed, and those that it does not clearly beat.
    pub fn contenders(&self) -> Vec<&Measurement> {
        let mut results = Vec::from_iter(&self.results);
        results.sort_by(|a, b| b.bytes_per_s.total_cmp(&a.bytes_per_s));
        let best = results[0];
        results.retain(|other| {
            let [before, now] = [best, other].map(Measurement::times_for_each_byte);
            Difference::between(&before, &now, self.call.tolerance).verdict != Direction::Slower
        });
        results
    }

    pub fn is_slower(&self) -> bool {
        let mut changes = self.results.iter().filter_map(|result| result.change.as_ref());
        changes.any(|change| change.time.verdict == Direction::Slower)
    }

    /// The notes on the whole benchmark, followed by those on `result`.
    pub(super) fn notes_on(&self, result: &Measurement) -> Vec<String> {
        let Call { interrupted, machine, tolerance, .. } = &self.call;
        let general = [
            (*interrupted, "a signal ended the benchmark; these are the runs that had finished"),
            (machine.debug_build, "this is a debug build; measure one built with --release"),
        ];
        let general = general.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into());
        general.chain(result.notes(*tolerance)).collect()
    }

    /// All notes, without duplicates. A note that does not apply to every point is prefixed with its point.
    fn all_notes(&self) -> Vec<String> {
        let each = Vec::from_iter(self.results.iter().map(|result| self.notes_on(result)));
        let is_common = |note: &&String| each.iter().all(|notes| notes.contains(note));
        let own = self.results.iter().zip(&each).flat_map(|(result, notes)| {
            let own = notes.iter().filter(|note| !is_common(note));
            own.map(|note| format!("{}: {note}", label(&result.swept)))
        });
        each[0].iter().filter(is_common).cloned().chain(own).collect()
    }
}
