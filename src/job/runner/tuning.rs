//! The flags that change how fast a reduce runs and what it takes, but never its result.

use std::fmt;
use std::iter::successors;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;

use super::JobPlan;
use super::resources::{Resources, start};
use crate::format::Codec;
use crate::job::error::usage;
use crate::job::set;
use crate::job::units::{self, MEMORY_BYTES_MIN, MIB};
use crate::node::THREADS_MAX;
use crate::{Node, NodeBuilder, OnePass};

/// Partitions run side by side only while each has this much of the budget.
const REDUCE_BYTES_MIN: u64 = 32 * MIB;
/// The process may exceed its budget by 32 MiB. This much of that is for output buffers and
/// settings.
pub(crate) const OUTPUT_BYTES_FREE: u64 = 12 * MIB;
/// The memory for a partition's thread: its stack and its share of the allocator's overhead.
const REDUCER_THREAD_BYTES: u64 = 256 << 10;
/// The memory that each reduce after the first keeps per map. The first has a separate allowance.
const MAP_BYTES: u64 = 256;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    #[command(flatten)]
    pub resources: Resources,
    /// When to merge map outputs as they are read, without storing them first [default: auto; for bench, never]
    #[arg(long, value_name = "WHEN")]
    pub one_pass: Option<Passes>,
    /// The longest key allowed, from 128 bytes to 1g; a high limit needs more --memory [default: 64k]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub max_key_size: Option<u64>,
    /// Partitions to reduce at once; always one when printing a bzip2 or zstd job to stdout
    /// [default: one for each core, as long as each gets 32m of memory]
    #[arg(long, value_name = "N")]
    pub concurrent_reduces: Option<NonZeroUsize>,
    /// Drop a connection that is silent for this long, and try again [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    pub read_timeout: Option<Duration>,
    /// Fail the run when fetching a map has kept failing for this long [default: 3m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub retry_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Passes {
    /// For large map outputs, if no output is visible before the checksums are verified: with
    /// --reducer null, or a built-in reducer and --output
    Auto,
    /// For small map outputs too, and with stdout or --pipe, which may then get damaged records before the run fails
    Always,
    /// Read and verify each map output in full before merging it
    Never,
}

impl Tuning {
    /// How `plan`'s map outputs are read at the first try.
    pub fn one_pass(&self, plan: &JobPlan) -> OnePass {
        match self.one_pass.unwrap_or(Passes::Auto) {
            Passes::Auto if plan.can_redo() => OnePass::Auto,
            Passes::Always => OnePass::Always,
            Passes::Auto | Passes::Never => OnePass::Never,
        }
    }

    /// The memory that each partition may use to compress its output on other cores.
    pub(super) fn compressing_bytes(
        &self,
        plan: &JobPlan,
        Concurrency { reduces, threads }: Concurrency,
    ) -> u64 {
        let wanted_bytes = (threads.div_ceil(reduces) + 1) * plan.format.task_bytes();
        (wanted_bytes as u64).min(
            self.resources.memory_bytes().saturating_sub(MEMORY_BYTES_MIN) / 4 / reduces as u64,
        )
    }

    fn demand(&self, plan: &JobPlan) -> Demand {
        Demand {
            memory_bytes: self.resources.memory_bytes(),
            partitions: plan.partitions.numbers().len(),
            maps: plan.job.maps.list.len() as u64,
            output_bytes: plan.output_bytes() + REDUCER_THREAD_BYTES,
            shared_bytes: plan.shared_bytes(),
            key_bytes: self.max_key_size.unwrap_or(0),
        }
    }

    /// The most partitions and threads at once that the cores and `plan`'s memory needs allow.
    pub(super) fn spread(&self, plan: &JobPlan) -> Concurrency {
        let demand = self.demand(plan);
        let reduces = match self.concurrent_reduces {
            // These decoders can need memory that a later partition holds while it waits to print.
            _ if plan.prints() && matches!(plan.records.codec, Codec::Bzip2 | Codec::Zstd) => 1,
            Some(reduces) => reduces.get().min(demand.partitions),
            None => demand.reduces(self.resources.cores()),
        };
        let (widest, job) =
            (Concurrency { reduces, threads: self.resources.threads() }, plan.engine_job());
        let has_room = |&spread: &Concurrency| {
            self.builder(plan, spread).is_ok_and(|node| node.has_room_for(&job))
        };
        let halved = |&spread: &Concurrency| self.narrower(spread, spread.reduces.max(2) / 2);
        // If no spread fits, starting the node or its first reduce reports why.
        successors(Some(widest), halved).find(has_room).unwrap_or(widest)
    }

    /// The next smaller spread: down to `reduces` partitions at once, or else down to one thread.
    pub(super) fn narrower(&self, spread: Concurrency, reduces: usize) -> Option<Concurrency> {
        if spread.reduces > reduces && self.concurrent_reduces.is_none() {
            return Some(Concurrency { reduces, ..spread });
        }
        // A number of threads that is out of range stays an error.
        (2..=THREADS_MAX).contains(&spread.threads).then_some(Concurrency { threads: 1, ..spread })
    }

    /// Starts a node that is sized for `plan`.
    pub fn start_node(&self, plan: &JobPlan) -> Result<Node> {
        self.start_spread(plan, self.spread(plan))
    }

    pub(super) fn start_spread(&self, plan: &JobPlan, spread: Concurrency) -> Result<Node> {
        start(self.builder(plan, spread)?)
    }

    fn builder(&self, plan: &JobPlan, spread: Concurrency) -> Result<NodeBuilder> {
        let (demand, reduces) = (self.demand(plan), spread.reduces);
        let engine_bytes = demand.engine_bytes(reduces);
        if reduces > 1 && engine_bytes < MEMORY_BYTES_MIN {
            return Err(usage!(
                "--memory is too little for --concurrent-reduces {reduces}; allow about 32m for each"
            ));
        }
        // A single reduce must finish in the minimum budget, however much its output takes.
        let compressing_bytes = reduces as u64 * self.compressing_bytes(plan, spread);
        let engine_bytes = engine_bytes.saturating_sub(compressing_bytes).max(MEMORY_BYTES_MIN);
        let builder = self.resources.builder(engine_bytes).partitions_at_once(reduces);
        let builder = set(builder, demand.page_bytes(reduces), NodeBuilder::page_bytes);
        Ok(set(builder, self.max_key_size, NodeBuilder::max_key_bytes).threads(spread.threads))
    }
}

/// How many partitions run at once, and on how many threads.
#[derive(Clone, Copy)]
pub(super) struct Concurrency {
    pub reduces: usize,
    pub threads: usize,
}

impl fmt::Display for Concurrency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--concurrent-reduces {} --threads {}", self.reduces, self.threads)
    }
}

/// What a run asks of its memory.
struct Demand {
    memory_bytes: u64,
    partitions: usize,
    maps: u64,
    /// The memory that each reduce takes outside the engine.
    output_bytes: u64,
    /// The memory that the whole run takes outside the engine.
    shared_bytes: u64,
    key_bytes: u64,
}

impl Demand {
    /// How many reduces to run at once: one per core and partition, while each has enough memory.
    fn reduces(&self, cores: usize) -> usize {
        // A merge holds a few keys for each run that it reads.
        let bytes_each = REDUCE_BYTES_MIN.max(self.key_bytes.saturating_mul(32));
        let has_room = |&reduces: &usize| self.engine_bytes(reduces) / reduces as u64 >= bytes_each;
        (2..=cores.min(self.partitions)).rfind(has_room).unwrap_or(1)
    }

    /// A larger page size than the node's default, if the maps are so few that one merge still
    /// reads them all. Reading a socket in pages of half the size takes a tenth more CPU time.
    fn page_bytes(&self, reduces: usize) -> Option<u64> {
        const PAGE_BYTES: u64 = MIB / 2;
        let share_pages = self.engine_bytes(reduces) / reduces as u64 / PAGE_BYTES;
        (share_pages >= 7 * self.maps.max(128)).then_some(PAGE_BYTES)
    }

    /// The budget, less what `reduces` concurrent reduces take outside the engine.
    fn engine_bytes(&self, reduces: usize) -> u64 {
        let reduces = reduces as u64;
        let outside =
            self.shared_bytes + reduces * self.output_bytes + (reduces - 1) * self.maps * MAP_BYTES;
        self.memory_bytes.saturating_sub(outside.saturating_sub(OUTPUT_BYTES_FREE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: Demand = Demand {
        memory_bytes: 256 * MIB,
        partitions: 100,
        maps: 0,
        output_bytes: 0,
        shared_bytes: 0,
        key_bytes: 0,
    };

    #[test]
    fn cores_partitions_and_memory_each_limit_the_reduces() {
        assert_eq!(JOB.reduces(4), 4);
        assert_eq!(Demand { partitions: 3, ..JOB }.reduces(64), 3);
        assert_eq!(JOB.reduces(64), 8);
        assert_eq!(Demand { memory_bytes: 63 * MIB, ..JOB }.reduces(64), 1);
        assert_eq!(Demand { maps: 200_000, ..JOB }.reduces(64), 3);
    }

    #[test]
    fn pages_are_large_only_where_each_map_has_room_for_them() {
        let job = Demand { memory_bytes: 512 * MIB, maps: 128, ..JOB };
        assert_eq!([1, 2].map(|reduces| job.page_bytes(reduces)), [Some(MIB / 2), None]);
        assert_eq!(Demand { maps: 200, ..job }.page_bytes(1), None);
        assert_eq!(Demand { maps: 1, ..JOB }.page_bytes(1), None);
    }

    #[test]
    fn output_buffers_beyond_their_allowance_come_out_of_the_budget() {
        let job = Demand { output_bytes: 5 * MIB, ..JOB };
        assert_eq!([2, 6].map(|reduces| job.engine_bytes(reduces) / MIB), [256, 238]);
        assert_eq!(job.reduces(64), 7);
    }
}
