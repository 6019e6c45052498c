//! A node's figures at one moment. Counters run from the node's start.

use std::path::PathBuf;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Everything that a node knows about itself.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The settings in force, given or derived.
    pub settings: Settings,
    /// The I/O path, and what went through it.
    pub io: IoUse,
    /// The memory budget.
    pub memory: MemoryUse,
    /// Scratch space.
    pub scratch: ScratchUse,
    /// The merges that all reduces have finished before their final ones.
    pub merges: Merges,
    /// Each stage's time, in pipeline order.
    pub stages: Vec<StageUse>,
    /// The node's own threads.
    pub threads: Vec<ThreadUse>,
    /// Latency distributions.
    pub latency: Latencies,
}

/// The settings in force.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// The budget.
    pub memory_bytes: u64,
    /// The unit of buffering and of scratch I/O.
    pub page_bytes: u64,
    /// The longest key.
    pub max_key_bytes: u64,
    /// The largest record.
    pub max_record_bytes: u64,
    /// How many reduces may run at once. Without a limit, `usize::MAX`.
    pub concurrent_reduces: usize,
    /// How many connections one reduce stages map outputs through.
    pub connections: usize,
    /// The threads of each merging stage.
    pub threads: usize,
    /// The cores that the threads are pinned to, if any.
    pub cores: Vec<usize>,
    /// Whether kernel threads poll the scratch rings.
    pub sqpoll: bool,
    /// Where spills go.
    pub scratch_dirs: Vec<PathBuf>,
    /// The cap on scratch space, if any.
    pub scratch_limit_bytes: Option<u64>,
}

/// How I/O reaches the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// io_uring, for sockets and files.
    IoUring,
    /// epoll for sockets, and threads that call `pread` and `pwrite` for files.
    Sync,
}

/// The I/O path, and what went through it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct IoUse {
    /// The back end that is running.
    pub backend: Backend,
    /// Whether every scratch file bypasses the page cache.
    pub direct: bool,
    /// Why the fast path is not in use, one reason for each fallback.
    pub fallbacks: Vec<String>,
    /// File reads and writes submitted.
    pub operations: u64,
    /// The system calls that submitted those operations.
    pub system_calls: u64,
    /// File operations queued or in flight now.
    pub queue_depth: u64,
    /// The time for which each I/O thread had an operation in flight, averaged over the threads.
    pub busy_s: f64,
    /// Bytes received from shuffle servers.
    pub network_bytes: u64,
}

/// The memory budget.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryUse {
    /// What is charged to the budget now.
    pub used_bytes: u64,
    /// The peak of `used_bytes`.
    pub peak_bytes: u64,
    /// Pages that are allocated.
    pub pages_in_use: u64,
    /// Pages of the budget that are not allocated.
    pub pages_free: u64,
    /// Reduces that have been admitted and have not ended.
    pub reduces_running: usize,
    /// Reduces that wait for their turn.
    pub reduces_queued: usize,
}

/// Scratch space.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ScratchUse {
    /// The space that is in use now.
    pub used_bytes: u64,
    /// The peak of `used_bytes`.
    pub peak_bytes: u64,
    /// Bytes written.
    pub written_bytes: u64,
    /// Bytes read back.
    pub read_bytes: u64,
}

/// Finished merges, by where they read and wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Merges {
    /// Merges of many small segments into one, in memory.
    pub memory_to_memory: u64,
    /// Spills.
    pub memory_to_disk: u64,
    /// Passes over runs that outnumber the fan-in.
    pub disk_to_disk: u64,
    /// The bytes that those passes wrote.
    pub disk_to_disk_bytes: u64,
}

/// A stage of the pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StageName {
    /// Fetches from shuffle servers.
    Fetch,
    /// Reads local files and the caller's buffers.
    Load,
    /// Decides what to merge or spill.
    Plan,
    /// Merges segments that are in memory.
    MemoryMerge,
    /// Merges runs that are on disk.
    DiskMerge,
    /// Submits file I/O, and computes and verifies its checksums.
    Io,
    /// Reads and decodes the final inputs, merges their slabs, and runs a built-in reducer on
    /// those.
    FinalMerge,
    /// Cuts the final merge into slabs and takes them in order, on the caller's thread.
    Iterator,
    /// The caller's own code between batches.
    Reducer,
}

impl StageName {
    pub(crate) const ALL: [Self; 9] = [
        Self::Fetch,
        Self::Load,
        Self::Plan,
        Self::MemoryMerge,
        Self::DiskMerge,
        Self::Io,
        Self::FinalMerge,
        Self::Iterator,
        Self::Reducer,
    ];

    /// Short, since the kernel keeps only 15 bytes of a thread's name.
    pub(crate) fn thread_name(self) -> &'static str {
        ["fetch", "load", "plan", "mem", "disk", "io", "final", "iterator", "reducer"]
            [self as usize]
    }
}

/// One stage's time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageUse {
    /// Which stage.
    pub stage: StageName,
    /// The number of its threads. The iterator and the reducer have none: they run on the caller's
    /// thread.
    pub threads: usize,
    /// CPU time of those threads. For the iterator and the reducer, time elapsed inside them.
    pub cpu_s: f64,
    /// The time for which at least one of its tasks was alive.
    pub active_s: f64,
    /// The summed lifetimes of the stage's finished tasks: requests, loads and merges.
    pub task_s: f64,
    /// The parts of the tasks' lifetimes that they spent waiting.
    pub waits: Waits,
}

/// Waiting time, summed over tasks.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Waits {
    /// Waiting for the previous stage.
    pub input_s: f64,
    /// Waiting for a spill to free memory.
    pub pages_s: f64,
    /// Waiting for the next stage.
    pub output_s: f64,
    /// Waiting for a read or a write.
    pub disk_s: f64,
    /// Waiting for a shuffle server.
    pub network_s: f64,
}

/// One of the node's threads.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ThreadUse {
    /// The thread's name, as `perf` and `top` show it.
    pub name: String,
    /// The stage that it serves.
    pub stage: StageName,
    /// The kernel's thread id.
    pub id: i32,
    /// Its CPU time.
    pub cpu_s: f64,
}

/// Latency distributions.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Latencies {
    /// The time to fetch one map output: from the request, or from the end of the previous map
    /// output, to its last byte.
    pub fetch: Percentiles,
    /// One page read from a file, queueing included.
    pub read: Percentiles,
    /// One page written to scratch, queueing included.
    pub write: Percentiles,
    /// The time from a task becoming ready to a thread running it.
    pub queue_wait: Percentiles,
}

/// A distribution of durations, exact to 1%.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Percentiles {
    /// How many were recorded.
    pub count: u64,
    /// The median.
    pub p50_us: u64,
    /// The 90th percentile.
    pub p90_us: u64,
    /// The 99th percentile.
    pub p99_us: u64,
    /// The 99.9th percentile.
    pub p999_us: u64,
    /// The longest.
    pub max_us: u64,
    /// The whole distribution, in microseconds.
    #[serde(skip)]
    pub histogram: Histogram<u64>,
}

impl From<Histogram<u64>> for Percentiles {
    fn from(histogram: Histogram<u64>) -> Self {
        let [p50_us, p90_us, p99_us, p999_us] =
            [0.5, 0.9, 0.99, 0.999].map(|share| histogram.value_at_quantile(share));
        Self {
            count: histogram.len(),
            p50_us,
            p90_us,
            p99_us,
            p999_us,
            max_us: histogram.max(),
            histogram,
        }
    }
}
