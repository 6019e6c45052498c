//! The public handles, and the wiring of stages and queues behind them.

mod builder;
mod driver;
mod engine;
mod inputs;
mod janitor;
mod job;
mod machine;
mod sorter;
mod source;

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

#[cfg(feature = "cli")]
pub(crate) use builder::THREADS_MAX;
pub use builder::{IoMode, NodeBuilder};
#[cfg(all(test, feature = "net"))]
pub(crate) use engine::Queues;
pub(crate) use engine::{Engine, IfFull};
pub use inputs::Inputs;
pub use job::Job;
#[cfg(feature = "cli")]
pub(crate) use machine::descriptors;
pub use sorter::Sorter;
pub use source::Source;

use crate::error::Result;
use crate::reduce::groups::Groups;
use crate::report::{Backend, IoUse, Settings, Snapshot, StageName};
use crate::task::{Threads, block_for};

/// A memory budget, scratch space and the threads that run reduces in them. Make one and keep it.
///
/// Any number of reduces run at once, and each holds only the memory that it uses. Memory that has
/// gone unused for a second goes back to the system, and an idle node uses no CPU. Dropping the
/// node cancels its reduces and waits for its threads.
pub struct Node {
    engine: Engine,
    settings: Settings,
    backend: Backend,
    direct: bool,
    fallbacks: Vec<String>,
    // Declared after the engine, because dropping the engine is what ends the threads.
    threads: Threads,
}

impl Node {
    /// Settings for a node, all with defaults.
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// Starts a reduce over maps numbered from 0 to `maps - 1`, and returns at once.
    ///
    /// Give each map's output to the [`Inputs`], and read the result from the [`Groups`]. The
    /// reduce has its own errors and can be cancelled alone. If the node is
    /// [full](Self::try_reduce), the reduce's pushes and reads wait.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong, or there are more
    /// than 16,777,216 maps.
    pub fn reduce(&self, job: &Job, maps: u32) -> Result<(Inputs, Groups)> {
        self.engine.reduce(job, Some(maps), IfFull::Wait)
    }

    /// Starts a reduce over `sources`, which are numbered from 0, and returns at once.
    ///
    /// # Errors
    /// As [`reduce`](Self::reduce) and [`Inputs::add`].
    pub fn merge(&self, job: &Job, sources: impl IntoIterator<Item = Source>) -> Result<Groups> {
        self.merge_or(job, sources, IfFull::Wait)
    }

    /// As [`reduce`](Self::reduce), for maps whose number is not known yet. The first record comes
    /// once [`Inputs::set_count`] has given the number and every map has arrived.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong.
    pub fn reduce_uncounted(&self, job: &Job) -> Result<(Inputs, Groups)> {
        self.engine.reduce(job, None, IfFull::Wait)
    }

    /// Starts to sort records that come in any order, and returns at once. The job gives the order,
    /// and any grouping and combiner. On the node, a sort counts as a reduce.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong.
    pub fn sort(&self, job: &Job) -> Result<Sorter> {
        self.engine.sort(job, false, IfFull::Wait)
    }

    /// As [`sort`](Self::sort), for records that each have a [partition](Sorter::push_to), which
    /// sorts before the key. No group has records of two partitions. Each key is stored twice.
    ///
    /// # Errors
    /// As [`sort`](Self::sort).
    pub fn sort_partitioned(&self, job: &Job) -> Result<Sorter> {
        self.engine.sort(job, true, IfFull::Wait)
    }

    /// As [`reduce`](Self::reduce), but fails if the node is full. A node is full if it runs as
    /// many reduces as it [may](NodeBuilder::concurrent_reduces), or one reduce for each 64 KiB of
    /// its memory, or if the reduces that are being read hold all of its memory.
    ///
    /// # Errors
    /// [`Error::Full`](crate::Error::Full), or as `reduce`.
    pub fn try_reduce(&self, job: &Job, maps: u32) -> Result<(Inputs, Groups)> {
        self.engine.reduce(job, Some(maps), IfFull::Fail)
    }

    /// As [`merge`](Self::merge), unless the node is [full](Self::try_reduce).
    ///
    /// # Errors
    /// [`Error::Full`](crate::Error::Full), or as `merge`.
    pub fn try_merge(
        &self,
        job: &Job,
        sources: impl IntoIterator<Item = Source>,
    ) -> Result<Groups> {
        self.merge_or(job, sources, IfFull::Fail)
    }

    /// As [`sort`](Self::sort), unless the node is [full](Self::try_reduce).
    ///
    /// # Errors
    /// [`Error::Full`](crate::Error::Full), or as `sort`.
    pub fn try_sort(&self, job: &Job) -> Result<Sorter> {
        self.engine.sort(job, false, IfFull::Fail)
    }

    /// Completes when the node is not [full](Self::try_reduce). Another caller may fill it again
    /// first.
    pub async fn room(&self) {
        self.engine.budget.room().await;
    }

    /// Changes the [memory](NodeBuilder::memory), and returns at once. If it is lowered, the
    /// reduces with the most data spill, even those that are idle;
    /// [`wait_shrunk`](Self::wait_shrunk) tells when they have. Small reduces go on meanwhile.
    ///
    /// A reduce that is being read keeps its read buffers until it ends. If those leave less than
    /// about an eighth of the lowered memory, other reduces and `wait_shrunk` wait for that reader.
    ///
    /// The page size, the threads and the record limit stay as they were at the start. A reduce
    /// fails if one of its records cannot fit in the lowered memory at all.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if `bytes` is out of range; the message names the
    /// minimum for this node's page size. Also fails if the system refuses the address space.
    pub fn set_memory(&self, bytes: u64) -> Result<()> {
        self.engine.budget.set_memory(bytes)
    }

    /// Waits up to `timeout` for the node to fit in its memory and return the excess to the system,
    /// and returns whether it has. Do not wait without a timeout on a thread that must read a
    /// reduce: see [`set_memory`](Self::set_memory).
    pub fn wait_shrunk(&self, timeout: Duration) -> bool {
        block_for(timeout, self.shrunk()).is_some()
    }

    /// As [`wait_shrunk`](Self::wait_shrunk), for any async runtime.
    pub async fn shrunk(&self) {
        self.engine.budget.shrunk().await;
    }

    #[cfg(feature = "cli")]
    pub(crate) fn scratch(&self) -> std::sync::Arc<crate::io::Scratch> {
        self.engine.scratch.clone()
    }

    /// Changes the [rate of scratch I/O](NodeBuilder::scratch_rate). Zero is no limit.
    pub fn set_scratch_rate(&self, bytes_per_second: u64) {
        self.engine.scratch.throttle.set_rate(NonZeroU64::new(bytes_per_second));
    }

    fn merge_or(
        &self,
        job: &Job,
        sources: impl IntoIterator<Item = Source>,
        if_full: IfFull,
    ) -> Result<Groups> {
        let sources = Vec::from_iter(sources);
        let maps = sources.len().try_into().unwrap_or(u32::MAX);
        let (inputs, groups) = self.engine.reduce(job, Some(maps), if_full)?;
        (0..).zip(sources).try_for_each(|(map, source)| inputs.add(map, source)).map(|()| groups)
    }

    /// An executor that runs closures on the final merge's threads. They must never block.
    #[cfg(feature = "cli")]
    pub(crate) fn executor(&self) -> crate::reduce::output::Executor {
        let stage = self.engine.stages.last.clone();
        std::sync::Arc::new(move |job| stage.spawn(async move { job() }))
    }

    /// The node's current settings and counters.
    pub fn snapshot(&self) -> Snapshot {
        let (metrics, threads) = (&self.engine.metrics, self.threads.usage());
        let io_threads = threads.iter().filter(|thread| thread.stage == StageName::Io).count();
        let memory_bytes = self.engine.budget.memory_bytes();
        Snapshot {
            settings: Settings { memory_bytes, ..self.settings.clone() },
            io: IoUse {
                backend: self.backend,
                direct: self.direct,
                fallbacks: self.fallbacks.clone(),
                operations: metrics.io_operations.get(),
                system_calls: metrics.io_system_calls.get(),
                queue_depth: metrics.io_queue_depth.get(),
                busy_s: metrics.io_busy.seconds() / io_threads as f64,
                network_bytes: metrics.network_bytes.get(),
            },
            memory: self.engine.budget.usage(),
            scratch: self.engine.scratch.usage(metrics),
            merges: *metrics.merges.lock(),
            stages: metrics.stages(&threads),
            latency: metrics.latencies(),
            threads,
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.settings).finish()
    }
}
