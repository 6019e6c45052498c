//! What a reduce did: one structure, whose JSON has units in its keys.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde::Serialize;

use crate::Snapshot;
use crate::job::digest::Digests;

const COUNTERS_MAX: usize = 120;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub version: &'static str,
    pub kernel: String,
    pub job_id: String,
    pub maps: usize,
    /// From the first fetch to the commit.
    pub wall_s: f64,
    /// Of the whole process in that time, without a Streaming reducer's.
    pub cpu_s: f64,
    pub peak_rss_bytes: u64,
    /// The keys and values that the reducer was given, for each second of `wall_s`.
    pub bytes_per_s: f64,
    pub records_per_s: f64,
    pub scratch_bytes_written: u64,
    #[serde(flatten)]
    pub node: Snapshot,
    pub partitions: Vec<PartitionReport>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct PartitionReport {
    pub partition: u32,
    /// What the reducer was given. `bytes` is serialized keys and values.
    pub records: u64,
    pub groups: u64,
    pub bytes: u64,
    #[serde(flatten)]
    pub digests: Option<Digests>,
    /// With digests: the records whose place or group the sort order alone does not explain.
    #[serde(skip)]
    pub misplaced: u64,
    /// The map outputs as they were stored.
    pub shuffle_bytes: u64,
    /// Until the final merge began, and from then on.
    pub shuffle_s: f64,
    pub reduce_s: f64,
    pub fetch_failures: u64,
    /// Keys on which `KeyFieldBasedComparator` contradicted the order of a map output.
    pub order_violations: u64,
    /// A Streaming reducer's, by group and name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, BTreeMap<String, i64>>,
    /// A Streaming reducer's last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
}

impl PartitionReport {
    /// Adds to a Streaming counter. Those beyond Hadoop's limit of 120 are dropped, so that a
    /// reducer that makes one for each key cannot take the memory.
    pub fn count(&mut self, group: &str, name: &str, amount: i64) {
        if let Some(total) = self.counters.get_mut(group).and_then(|group| group.get_mut(name)) {
            *total = total.wrapping_add(amount);
        } else if self.counters.values().map(BTreeMap::len).sum::<usize>() < COUNTERS_MAX {
            self.counters.entry(group.into()).or_default().insert(name.into(), amount);
        }
    }
}

/// Measures the process from the start of a run.
pub struct Stopwatch {
    started: Instant,
    cpu_before: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { started: Instant::now(), cpu_before: process_cpu() }
    }

    pub fn report(
        self,
        job_id: &str,
        maps: usize,
        node: Snapshot,
        partitions: Vec<PartitionReport>,
    ) -> Report {
        let wall_s = self.started.elapsed().as_secs_f64();
        let per_s = |field: fn(&PartitionReport) -> u64| {
            partitions.iter().map(field).sum::<u64>() as f64 / wall_s
        };
        let kernel =
            nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned());
        Report {
            version: env!("CARGO_PKG_VERSION"),
            kernel: kernel.unwrap_or_default(),
            job_id: job_id.into(),
            maps,
            wall_s,
            cpu_s: (process_cpu() - self.cpu_before).as_secs_f64(),
            peak_rss_bytes: peak_rss_bytes(),
            bytes_per_s: per_s(|partition| partition.bytes),
            records_per_s: per_s(|partition| partition.records),
            scratch_bytes_written: node.scratch.written_bytes,
            node,
            partitions,
        }
    }
}

fn own_usage() -> nix::sys::resource::Usage {
    getrusage(UsageWho::RUSAGE_SELF).expect("a process may read its own usage")
}

fn process_cpu() -> Duration {
    let usage = own_usage();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

/// `getrusage` counts the parent's peak too, as it was before `exec`; `/proc` does not.
fn peak_rss_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok());
    1024 * kib.unwrap_or_else(|| own_usage().max_rss() as u64)
}
