//! The public handles, and the wiring of stages and queues behind them.

mod builder;
mod driver;
mod engine;
mod inputs;
mod janitor;
mod job;
mod machine;
mod sorter;

use std::fmt;

#[cfg(feature = "cli")]
pub(crate) use builder::THREADS_MAX;
pub use builder::{IoMode, NodeBuilder};
pub(crate) use engine::Engine;
#[cfg(all(test, feature = "net"))]
pub(crate) use engine::Queues;
pub use inputs::{Inputs, Source};
pub use job::Job;
#[cfg(feature = "cli")]
pub(crate) use machine::descriptors;
pub use sorter::Sorter;

use crate::error::Result;
use crate::reduce::groups::Groups;
use crate::report::{Backend, IoUse, Settings, Snapshot, StageName};
use crate::task::Threads;

/// A memory budget, scratch space and the threads that run reduces in them. Make one and keep it.
///
/// An idle node uses no CPU, and gives its memory and scratch space back. Dropping it cancels its
/// reduces and waits for its threads.
pub struct Node {
    engine: Engine,
    settings: Settings,
    backend: Backend,
    direct: bool,
    fallbacks: Vec<String>,
    // Declared after the engine, whose drop is what ends them.
    threads: Threads,
}

impl Node {
    /// Settings for a node, all with defaults.
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// Starts a reduce over maps numbered from 0 to `maps - 1`, and returns at once.
    ///
    /// Give each map's output to the [`Inputs`], and read the result from the [`Groups`]. The reduce
    /// has its own errors and can be cancelled alone. If the node is running as many as it
    /// [may](NodeBuilder::concurrent_reduces), it waits its turn.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong, or there are more
    /// than 16,777,216 maps.
    pub fn reduce(&self, job: &Job, maps: u32) -> Result<(Inputs, Groups)> {
        self.engine.reduce(job, Some(maps))
    }

    /// As [`reduce`](Self::reduce), for maps whose number is not known yet. The first record comes
    /// once [`Inputs::set_count`] has told it, and every map is in.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong.
    pub fn reduce_uncounted(&self, job: &Job) -> Result<(Inputs, Groups)> {
        self.engine.reduce(job, None)
    }

    /// Starts to sort records that come in any order, and returns at once. The job gives the order,
    /// and any grouping and combiner. On the node, a sort counts as a reduce.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if the job's settings are wrong.
    pub fn sort(&self, job: &Job) -> Result<Sorter> {
        self.engine.sort(job, false)
    }

    /// As [`sort`](Self::sort), for records that each have a [partition](Sorter::push_to), which
    /// sorts before the key. No group has records of two partitions. Each key is stored twice.
    ///
    /// # Errors
    /// As [`sort`](Self::sort).
    pub fn sort_partitioned(&self, job: &Job) -> Result<Sorter> {
        self.engine.sort(job, true)
    }

    /// Runs jobs that never block on the threads of the final merge.
    #[cfg(feature = "cli")]
    pub(crate) fn executor(&self) -> crate::reduce::output::Executor {
        let stage = self.engine.stages.last.clone();
        std::sync::Arc::new(move |job| stage.spawn(async move { job() }))
    }

    /// The node's figures now.
    pub fn snapshot(&self) -> Snapshot {
        let (metrics, threads) = (&self.engine.metrics, self.threads.usage());
        let io_threads = threads.iter().filter(|thread| thread.stage == StageName::Io).count();
        Snapshot {
            settings: self.settings.clone(),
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
