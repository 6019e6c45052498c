//! Names what limits a run, and what would help. Performs no I/O.
//!
//! For each resource, it computes how long a run's work would take at that resource's full speed. A
//! run cannot be shorter than any of these times, so the longest is the bottleneck. That time's
//! share of the run says how near to its limit the resource ran.

use serde::Serialize;

use super::limits::{Limits, Rates};
use crate::Snapshot;
use crate::job::units::{show_bytes, show_count};
use crate::report::StageName;

/// A resource that needs less than this share of a run's time is not named as the bottleneck.
const NEAR_LIMIT: f64 = 0.5;
/// A device with I/O in flight for more than this share of a run may be the bottleneck, even if its probe was fast.
const ALWAYS_BUSY: f64 = 0.85;
/// If the network delivers less than this share of the server's loopback rate, it is blamed instead of the server.
const NARROW_PATH: f64 = 0.7;

/// One run, and the machine's limits.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub wall_s: f64,
    /// The CPU time of this process.
    pub cpu_s: f64,
    pub pipe_cpu_s: f64,
    /// The CPU time of the server, if it runs on the same cores.
    pub server_cpu_s: f64,
    pub cores: usize,
    /// How many of those cores other processes kept busy.
    pub other_cores: f64,
    /// The bytes of keys and values. `shuffle_bytes` is the size of the map outputs as stored.
    pub bytes: f64,
    pub shuffle_bytes: f64,
    pub stage_cpu_s: Vec<(StageName, f64)>,
    pub busiest_thread: (String, f64),
    /// Each concurrent reduce has one thread that cuts slabs and runs the reducer.
    pub concurrent_reduces: usize,
    pub scratch_written_bytes: f64,
    pub scratch_read_bytes: f64,
    pub rewritten_bytes: f64,
    /// The time with I/O in flight, averaged over the `io_threads`.
    pub scratch_busy_s: f64,
    pub io_threads: usize,
    pub is_scratch_in_ram: bool,
    /// The probed rates. `None` unless the engine uses direct I/O, as the probe does.
    pub scratch_rates: Option<Rates>,
    pub network_bytes_per_s: Option<f64>,
    pub server_bytes_per_s: Option<f64>,
    pub is_rate_limited: bool,
    pub is_loopback: bool,
    pub memory_copy_bytes_per_s: f64,
    /// Whether the workload is generated, so that advice may name the workload's flags.
    pub is_generated: bool,
    pub is_sort: bool,
}

#[derive(Debug, Serialize)]
pub struct CpuPart {
    pub name: &'static str,
    pub cpu_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Cores,
    Server,
    Network,
    Scratch,
    /// The reducer's thread, when the reducer takes most of its time.
    Reducer,
    /// The reducer's thread, when cutting slabs takes most of its time.
    LastMerge,
    /// The busiest of the stages' threads.
    Thread,
    MemoryCopy,
}

#[derive(Debug, Serialize)]
pub struct Load {
    pub resource: Resource,
    /// The amount of work and the speed that `needs_s` is computed from, as text.
    pub basis: String,
    /// The time that one run's work takes at the resource's full speed.
    pub needs_s: f64,
    /// `needs_s` as a share of the run's time. It exceeds 1 if the resource was faster than when it was probed.
    pub share: f64,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    /// The first load's resource, or `None` if even that is far from its limit.
    pub bottleneck: Option<Resource>,
    pub advice: String,
    /// Sorted by `needs_s`, largest first.
    pub loads: Vec<Load>,
}

impl Figures {
    /// The figures that follow from a node's counters before and after a run, and from the probes.
    pub fn between(before: &Snapshot, after: &Snapshot, limits: &Limits) -> Self {
        let more = |counter: fn(&Snapshot) -> u64| (counter(after) - counter(before)) as f64;
        let stages = after.stages.iter().zip(&before.stages);
        let threads = after.threads.iter().zip(&before.threads);
        let threads =
            threads.map(|(after, before)| (after.name.clone(), after.cpu_s - before.cpu_s));
        Self {
            stage_cpu_s: stages
                .map(|(after, before)| (after.stage, after.cpu_s - before.cpu_s))
                .collect(),
            busiest_thread: threads.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default(),
            concurrent_reduces: after.settings.concurrent_reduces,
            scratch_written_bytes: more(|node| node.scratch.written_bytes),
            scratch_read_bytes: more(|node| node.scratch.read_bytes),
            rewritten_bytes: more(|node| node.merges.disk_to_disk_bytes),
            scratch_busy_s: after.io.busy_s - before.io.busy_s,
            io_threads: after.threads.iter().filter(|thread| thread.stage == StageName::Io).count(),
            is_scratch_in_ram: limits.scratch.iter().all(|scratch| scratch.is_in_ram),
            scratch_rates: limits.scratch_rates().filter(|_| after.io.direct),
            network_bytes_per_s: limits.network_bytes_per_s,
            server_bytes_per_s: limits.server_bytes_per_s,
            is_rate_limited: limits.rate_limit_bytes_per_s.is_some(),
            memory_copy_bytes_per_s: limits.memory_copy_bytes_per_s,
            ..Self::default()
        }
    }

    /// Splits the CPU time of this process and of a Streaming reducer into parts, largest first.
    pub fn cpu_parts(&self) -> Vec<CpuPart> {
        let stages = [
            ("fetch", StageName::Fetch),
            ("load", StageName::Load),
            ("plan", StageName::Plan),
            (if self.is_sort { "sort" } else { "spill" }, StageName::MemoryMerge),
            ("disk merge", StageName::DiskMerge),
            ("file I/O", StageName::Io),
            ("final merge", StageName::FinalMerge),
        ];
        let stages = stages.map(|(name, stage)| (name, self.stage_s(stage)));
        let stages_s = stages.iter().map(|(_, cpu_s)| cpu_s).sum::<f64>();
        let others = [
            (if self.is_sort { "lines" } else { "other" }, (self.cpu_s - stages_s).max(0.0)),
            ("pipe", self.pipe_cpu_s),
        ];
        let parts = stages.into_iter().chain(others).filter(|(_, cpu_s)| *cpu_s > 0.0);
        let mut parts = Vec::from_iter(parts.map(|(name, cpu_s)| CpuPart { name, cpu_s }));
        parts.sort_by(|a, b| b.cpu_s.total_cmp(&a.cpu_s));
        parts
    }

    fn all_cpu_s(&self) -> f64 {
        self.cpu_s + self.pipe_cpu_s + self.server_cpu_s
    }

    fn stage_s(&self, name: StageName) -> f64 {
        self.stage_cpu_s.iter().find(|stage| stage.0 == name).map_or(0.0, |stage| stage.1)
    }

    fn load(&self, resource: Resource, needs_s: f64, basis: String) -> Load {
        Load { resource, basis, needs_s, share: needs_s / self.wall_s }
    }

    fn loads(&self) -> Vec<Load> {
        let (thread, thread_s) = &self.busiest_thread;
        let (all_cpu_s, cores) = (self.all_cpu_s(), show_count(self.cores as u64, "core"));
        let servers = match self.server_cpu_s {
            0.0 => String::new(),
            cpu_s => format!(", {cpu_s:.3} s of it the server's"),
        };
        let mut loads = vec![
            self.load(
                Resource::Cores,
                all_cpu_s / self.cores as f64,
                format!("{all_cpu_s:.3} s of CPU on {cores}{servers}"),
            ),
            self.reducer_load(),
            self.load(Resource::Thread, *thread_s, format!("the CPU time of {thread}")),
            self.load(
                Resource::MemoryCopy,
                self.bytes / self.memory_copy_bytes_per_s,
                moving(self.bytes, self.memory_copy_bytes_per_s),
            ),
        ];
        loads.extend(self.path_load().into_iter().chain(self.scratch_load()));
        loads.sort_by(|a, b| b.needs_s.total_cmp(&a.needs_s));
        loads
    }

    fn path_load(&self) -> Option<Load> {
        let rate = self.network_bytes_per_s?;
        // Over loopback the client's probe and the server's measure the same thing, and differ only by noise.
        let is_narrow = !self.is_loopback
            && self.server_bytes_per_s.is_some_and(|at_home| rate < NARROW_PATH * at_home);
        let resource = if is_narrow { Resource::Network } else { Resource::Server };
        Some(self.load(resource, self.shuffle_bytes / rate, moving(self.shuffle_bytes, rate)))
    }

    fn reducer_load(&self) -> Load {
        let [merge_s, reducer_s] = [StageName::Iterator, StageName::Reducer]
            .map(|stage| self.stage_s(stage) / self.concurrent_reduces as f64);
        let resource = if reducer_s > merge_s { Resource::Reducer } else { Resource::LastMerge };
        self.load(
            resource,
            merge_s + reducer_s,
            format!("one thread: {merge_s:.3} s cutting, {reducer_s:.3} s reducer"),
        )
    }

    fn scratch_load(&self) -> Option<Load> {
        // Spilling to RAM takes only CPU time.
        if self.scratch_written_bytes == 0.0 || self.is_scratch_in_ram {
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
            moving(self.scratch_written_bytes, write_bytes_per_s),
            moving(self.scratch_read_bytes, read_bytes_per_s)
        );
        let probed = self.load(Resource::Scratch, needs_s, basis);
        // On saturated cores a completion waits for its thread, and the device only seems busy.
        let has_spare_cpu =
            self.all_cpu_s() / self.wall_s + self.other_cores < NEAR_LIMIT * self.cores as f64;
        let has_slowed = has_spare_cpu && busy.share > ALWAYS_BUSY && probed.share < NEAR_LIMIT;
        // An upper bound on the time that any device was busy. Devices may take turns, so their times are added.
        let any_busy_s = (self.scratch_busy_s * self.io_threads as f64).min(self.wall_s);
        Some(match has_slowed {
            true => busy,
            false if any_busy_s < probed.needs_s => {
                self.load(Resource::Scratch, any_busy_s, busy.basis)
            }
            false => probed,
        })
    }

    fn advice(&self, bottleneck: Option<Resource>) -> String {
        let compress = match (self.shuffle_bytes >= self.bytes, self.is_generated) {
            (true, true) => ", or compressed map outputs (--codec lz4)",
            (true, false) => ", or compressed map outputs",
            (false, _) => "",
        };
        let partitions = if self.is_generated { "--partitions" } else { "partitions" };
        // Extra merge passes become noticeable once they rewrite a tenth of the data.
        let passes = (self.rewritten_bytes > self.bytes / 10.0).then(|| {
            format!(
                "more --memory or a higher --merge-factor, since extra passes rewrote {}",
                show_bytes(self.rewritten_bytes as u64)
            )
        });
        match (bottleneck, passes) {
            (None, _) if self.other_cores > self.cores as f64 / 4.0 => {
                "running again when no other process is using the cores".into()
            }
            (None, _) if !self.is_generated => {
                "a --trace to see the waits; the input's own disk is not measured".into()
            }
            (Some(Resource::Reducer | Resource::LastMerge), _) if self.is_sort => {
                "a faster --pipe, if there is one, or faster cores".into()
            }
            (None, _) => {
                "more --partitions at once, more --bytes, or a --trace to see the waits".into()
            }
            (Some(Resource::Server), _) if self.is_rate_limited => {
                format!("a higher --rate on the server{compress}")
            }
            (Some(Resource::Server), _) if !self.is_generated => {
                format!("faster servers or a faster link{compress}")
            }
            (Some(Resource::Server), _) => {
                format!("a faster machine to serve from (--serve){compress}")
            }
            (Some(Resource::Network), _) => format!(
                "a faster link, since the server can send {}{compress}",
                show_rate(self.server_bytes_per_s.unwrap_or_default())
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
                format!("a cheaper reducer, or more {partitions}, since each has its own thread")
            }
            (Some(Resource::LastMerge), _) => {
                format!("more {partitions}, since each has its own thread, or faster cores")
            }
            (Some(Resource::Thread), None) => {
                "more --threads to spread its work, or faster cores".into()
            }
            (Some(Resource::MemoryCopy), _) => {
                "more memory channels, or --cores of one NUMA node".into()
            }
        }
    }
}

impl Resource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cores => "cores",
            Self::Server => "server",
            Self::Network => "network",
            Self::Scratch => "scratch device",
            Self::Reducer => "reducer",
            Self::LastMerge => "cutting slabs",
            Self::Thread => "busiest thread",
            Self::MemoryCopy => "memory copy",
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
