//! Names what limits a run, and what would help. Performs no I/O.
//!
//! For each resource: how long would a run's work take on it alone, at its limit? A run cannot be
//! shorter than any of these times, so the longest is the bottleneck, and its share of the run
//! says how near its limit it ran.

use serde::Serialize;

use super::limits::{Limits, Rates};
use super::offer::Offer;
use crate::Snapshot;
use crate::job::units::{show_bytes, show_count};
use crate::report::StageName;

/// A resource that needs less of a run than this is not what holds it up.
const NEAR_LIMIT: f64 = 0.5;
/// A device with I/O in flight for this much of a run is the limit, whatever it did when probed.
const ALWAYS_BUSY: f64 = 0.85;
/// A path that carries less than this share of what the server can send is the narrower of the two.
const NARROW_PATH: f64 = 0.7;

/// The mean of the timed runs, and the machine's limits.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub wall_s: f64,
    pub cpu_s: f64,
    /// Of a server that runs on the same cores.
    pub server_cpu_s: f64,
    pub cores: usize,
    /// How many of them other processes kept busy.
    pub other_cores: f64,
    /// Keys and values, and the map outputs as they are stored.
    pub bytes: f64,
    pub shuffle_bytes: f64,
    pub stage_cpu_s: Vec<(StageName, f64)>,
    pub busiest_thread: (String, f64),
    /// Each has a thread that cuts slabs and runs the reducer.
    pub concurrent_reduces: usize,
    pub scratch_written_bytes: f64,
    pub scratch_read_bytes: f64,
    pub rewritten_bytes: f64,
    pub scratch_busy_s: f64,
    /// `None` unless the engine's I/O is direct, as the probe's is.
    pub scratch_rates: Option<Rates>,
    pub network_bytes_per_s: f64,
    pub server_bytes_per_s: f64,
    pub is_rate_limited: bool,
    pub is_loopback: bool,
    pub memory_copy_bytes_per_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Cores,
    Server,
    Network,
    Scratch,
    /// The reducer's thread, where the reducer takes the larger part of it.
    Reducer,
    /// That thread, where the merge does.
    LastMerge,
    /// The busiest of the stages' threads.
    Thread,
    MemoryCopy,
}

#[derive(Debug, Serialize)]
pub struct Load {
    pub resource: Resource,
    /// The work, and the limit that it is set against.
    pub basis: String,
    /// For a run's work, at that limit.
    pub needs_s: f64,
    /// Of a run's time. It passes 1 if the resource did better than when it was probed.
    pub share: f64,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    /// The first load's resource, or `None` if even that is far from its limit.
    pub bottleneck: Option<Resource>,
    pub advice: String,
    /// The largest first.
    pub loads: Vec<Load>,
}

impl Figures {
    /// Those that the totals of `runs` runs and the probes give.
    pub fn of(engine: &Snapshot, runs: f64, limits: &Limits, offer: &Offer) -> Self {
        let busiest = engine.threads.iter().max_by(|a, b| a.cpu_s.total_cmp(&b.cpu_s));
        Self {
            stage_cpu_s: engine
                .stages
                .iter()
                .map(|stage| (stage.stage, stage.cpu_s / runs))
                .collect(),
            busiest_thread: busiest
                .map(|thread| (thread.name.clone(), thread.cpu_s / runs))
                .unwrap_or_default(),
            concurrent_reduces: engine.settings.concurrent_reduces,
            scratch_written_bytes: engine.scratch.written_bytes as f64 / runs,
            scratch_read_bytes: engine.scratch.read_bytes as f64 / runs,
            rewritten_bytes: engine.merges.disk_to_disk_bytes as f64 / runs,
            scratch_busy_s: engine.io.busy_s / runs,
            scratch_rates: limits.scratch_rates().filter(|_| engine.io.direct),
            network_bytes_per_s: limits.network_bytes_per_s,
            server_bytes_per_s: limits.server_bytes_per_s,
            is_rate_limited: offer.rate_limit_bytes_per_s.is_some(),
            memory_copy_bytes_per_s: limits.memory_copy_bytes_per_s,
            ..Self::default()
        }
    }

    fn stage_s(&self, name: StageName) -> f64 {
        self.stage_cpu_s.iter().find(|stage| stage.0 == name).map_or(0.0, |stage| stage.1)
    }

    fn load(&self, resource: Resource, needs_s: f64, basis: String) -> Load {
        Load { resource, basis, needs_s, share: needs_s / self.wall_s }
    }

    fn loads(&self) -> Vec<Load> {
        let (thread, thread_s) = &self.busiest_thread;
        let all_cpu_s = self.cpu_s + self.server_cpu_s;
        let cores = show_count(self.cores as u64, "core");
        let whose = if self.server_cpu_s > 0.0 { ", the server's too" } else { "" };
        let mut loads = vec![
            self.load(
                Resource::Cores,
                all_cpu_s / self.cores as f64,
                format!("{all_cpu_s:.2} s of CPU on {cores}{whose}"),
            ),
            self.path_load(),
            self.reducer_load(),
            self.load(Resource::Thread, *thread_s, format!("the CPU time of {thread}")),
            self.load(
                Resource::MemoryCopy,
                self.bytes / self.memory_copy_bytes_per_s,
                moving(self.bytes, self.memory_copy_bytes_per_s),
            ),
        ];
        loads.extend(self.scratch_load());
        loads.sort_by(|a, b| b.needs_s.total_cmp(&a.needs_s));
        loads
    }

    fn path_load(&self) -> Load {
        // On one machine the two probes measure the same thing, and differ only by noise.
        let is_narrow =
            !self.is_loopback && self.network_bytes_per_s < NARROW_PATH * self.server_bytes_per_s;
        let resource = if is_narrow { Resource::Network } else { Resource::Server };
        self.load(
            resource,
            self.shuffle_bytes / self.network_bytes_per_s,
            moving(self.shuffle_bytes, self.network_bytes_per_s),
        )
    }

    fn reducer_load(&self) -> Load {
        let [merge_s, reducer_s] = [StageName::Iterator, StageName::Reducer]
            .map(|stage| self.stage_s(stage) / self.concurrent_reduces as f64);
        let resource = if reducer_s > merge_s { Resource::Reducer } else { Resource::LastMerge };
        self.load(
            resource,
            merge_s + reducer_s,
            format!("one thread: {merge_s:.2} s cutting, {reducer_s:.2} s reducer"),
        )
    }

    fn scratch_load(&self) -> Option<Load> {
        if self.scratch_written_bytes == 0.0 {
            return None;
        }
        let busy =
            self.load(Resource::Scratch, self.scratch_busy_s, "the time with I/O in flight".into());
        let Some(Rates { write_bytes_per_s, read_bytes_per_s }) = self.scratch_rates else {
            return Some(busy);
        };
        let needs_s = self.scratch_written_bytes / write_bytes_per_s
            + self.scratch_read_bytes / read_bytes_per_s;
        let basis = format!(
            "writes {}, reads {}",
            show_rate(write_bytes_per_s),
            show_rate(read_bytes_per_s)
        );
        let probed = self.load(Resource::Scratch, needs_s, basis);
        // On saturated cores a completion waits for its thread, and the device only seems busy.
        let has_spare_cpu = (self.cpu_s + self.server_cpu_s) / self.wall_s + self.other_cores
            < NEAR_LIMIT * self.cores as f64;
        let has_slowed = has_spare_cpu && busy.share > ALWAYS_BUSY && probed.share < NEAR_LIMIT;
        let has_sped_up = busy.needs_s < probed.needs_s;
        Some(if has_slowed || has_sped_up { busy } else { probed })
    }

    fn advice(&self, bottleneck: Option<Resource>) -> String {
        let compress = match self.shuffle_bytes >= self.bytes {
            true => ", or compress the map outputs (--codec lz4)",
            false => "",
        };
        // A tenth is where another pass over the data begins to show.
        let passes = (self.rewritten_bytes > self.bytes / 10.0).then(|| {
            format!(
                "more --memory or a higher --merge-factor, since extra passes rewrote {}",
                show_bytes(self.rewritten_bytes as u64)
            )
        });
        match (bottleneck, passes) {
            (None, _) if self.other_cores > self.cores as f64 / 4.0 => {
                "again, when no other process takes the cores".into()
            }
            (None, _) => {
                "more --partitions at once, more --bytes, or a --trace to see the waits".into()
            }
            (Some(Resource::Server), _) if self.is_rate_limited => {
                format!("a higher --rate on the server{compress}")
            }
            (Some(Resource::Server), _) => {
                format!("a faster machine to serve from (--serve){compress}")
            }
            (Some(Resource::Network), _) => format!(
                "a faster link, since the server can send {}{compress}",
                show_rate(self.server_bytes_per_s)
            ),
            (Some(Resource::Scratch | Resource::Cores | Resource::Thread), Some(passes)) => passes,
            (Some(Resource::Scratch), None) => format!(
                "a faster drive, one more --scratch, or {} more --memory",
                show_bytes(self.scratch_written_bytes as u64)
            ),
            (Some(Resource::Cores), None) if self.server_cpu_s > self.cpu_s / 4.0 => {
                "more cores, or another machine for the server (--serve)".into()
            }
            (Some(Resource::Cores), None) => "more cores".into(),
            (Some(Resource::Reducer), _) => {
                "a cheaper reducer, or more --partitions, since each has its own thread".into()
            }
            (Some(Resource::LastMerge), _) => {
                "more --partitions, since each has its own thread, or faster cores".into()
            }
            (Some(Resource::Thread), None) => {
                "more --threads or --partitions to spread its work, or faster cores".into()
            }
            (Some(Resource::MemoryCopy), _) => {
                "more memory channels, or --cores of one NUMA node".into()
            }
        }
    }
}

pub fn judge(figures: &Figures) -> Verdict {
    let loads = figures.loads();
    let bottleneck = (loads[0].share >= NEAR_LIMIT).then_some(loads[0].resource);
    Verdict { bottleneck, advice: figures.advice(bottleneck), loads }
}

pub fn show_rate(bytes_per_s: f64) -> String {
    format!("{}/s", show_bytes(bytes_per_s as u64))
}

fn moving(bytes: f64, bytes_per_s: f64) -> String {
    format!("{} at {}", show_bytes(bytes as u64), show_rate(bytes_per_s))
}

#[cfg(test)]
mod tests;
