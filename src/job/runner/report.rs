//! What a reduce did: one structure, whose JSON has units in its keys.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde::Serialize;

use super::partition_log::PartitionLog;
use crate::Snapshot;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub kernel: String,
    /// Empty for `sort` and `merge`, whose maps are their files.
    pub job_id: String,
    pub maps: usize,
    /// The time from the first fetch to the commit.
    pub wall_s: f64,
    /// The process's CPU time during `wall_s`, not counting Streaming reducers.
    pub cpu_s: f64,
    pub peak_rss_bytes: u64,
    /// The bytes of keys and values given to the reducer, per second of `wall_s`.
    pub bytes_per_s: f64,
    pub records_per_s: f64,
    pub scratch_bytes_written: u64,
    #[serde(flatten)]
    pub node: Snapshot,
    pub partitions: PartitionLog,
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
        partitions: PartitionLog,
    ) -> Report {
        let wall_s = self.started.elapsed().as_secs_f64();
        let sums = partitions.sums();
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
            bytes_per_s: sums.bytes as f64 / wall_s,
            records_per_s: sums.records as f64 / wall_s,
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
