//! A node without its threads: the budget, the scratch space and the queues of the stages.
//!
//! Whoever serves the [`Queues`] runs it: the node's threads, or a simulation on one thread.

use std::sync::{Arc, Weak, mpsc};

use async_lock::{OnceCell, Semaphore};
use futures_channel::oneshot;
use parking_lot::Mutex;

use super::driver::{Queued, Stages};
use super::inputs::InputStages;
use super::janitor::Janitor;
use super::{Inputs, Job, Sorter};
use crate::error::{Error, Result};
#[cfg(feature = "net")]
use crate::fetch::shuffle::{FetchThreads, Fetcher, Session};
use crate::fetch::{Feed, Gate, MAPS_MAX, OnePass};
use crate::format::{Codec, Decoder};
use crate::io::{Disk, Scratch};
use crate::memory::{Budget, Limits};
use crate::merge::Rules;
use crate::plan::Policy;
use crate::reduce::groups::Groups;
#[cfg(feature = "net")]
use crate::report::Meter;
use crate::report::{Metrics, StageName, Tally};
use crate::sort::ChunkSet;
use crate::supply::Nesting;
use crate::task::{RunQueue, Signal, Stage, queue};

/// The most segments that can be queued between the fetchers and the planner.
const ARRIVALS_MAX: u32 = 256;

/// The receiving ends of an engine's queues.
pub(crate) struct Queues {
    pub stages: Vec<(StageName, RunQueue)>,
    pub(super) janitor: Janitor,
    /// One for each fetcher thread.
    #[cfg(feature = "net")]
    pub fetchers: Vec<async_channel::Receiver<Fetcher>>,
}

/// Dropping this cancels every reduce and closes every queue.
pub(crate) struct Engine {
    pub budget: Arc<Budget>,
    pub scratch: Arc<Scratch>,
    pub metrics: Arc<Metrics>,
    limits: Limits,
    plan: Stage,
    pub(super) stages: Stages,
    sources: InputStages,
    reduces: Mutex<Vec<Weak<Signal>>>,
    /// Dropping these ends the janitor.
    _janitor: (Arc<mpsc::SyncSender<()>>, mpsc::Sender<()>),
}

/// What a new reduce does if the node is full.
#[derive(Clone, Copy)]
pub(crate) enum IfFull {
    Wait,
    Fail,
}

impl Engine {
    /// `disks` are the queues of `scratch`'s volumes. There is at least one, for input files.
    /// `descriptors` is how many files and connections may be kept open for merges to read.
    pub fn new(
        limits: Limits,
        scratch: Arc<Scratch>,
        disks: Vec<Disk>,
        descriptors: usize,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, Queues)> {
        let ((on_unused, unused), (open, closed)) = (mpsc::sync_channel(1), mpsc::channel());
        let on_unused = Arc::new(on_unused);
        // The budget can outlive the node, and must not keep the janitor waiting.
        let janitor = Arc::downgrade(&on_unused);
        let budget =
            Budget::new(limits, move || _ = janitor.upgrade().map(|janitor| janitor.try_send(())))?;

        let mut run_queues = Vec::new();
        let mut stage = |name| {
            let (stage, queue) = Stage::new(name, &metrics);
            run_queues.push((name, queue));
            stage
        };
        let (load, plan) = (stage(StageName::Load), stage(StageName::Plan));
        let stages = Stages {
            memory: stage(StageName::MemoryMerge),
            disk: stage(StageName::DiskMerge),
            last: stage(StageName::FinalMerge),
        };
        #[cfg(feature = "net")]
        let (fetch, fetchers) = FetchThreads::new(
            limits.threads.min(limits.openings_max() * limits.shares),
            Meter::new(&metrics, StageName::Fetch),
        );
        let sources = InputStages {
            load,
            disks: disks.into(),
            descriptors: Arc::new(Semaphore::new(descriptors)),
            #[cfg(feature = "net")]
            fetch,
        };
        let queues = Queues {
            stages: run_queues,
            janitor: Janitor {
                unused,
                closed,
                budget: Arc::clone(&budget),
                scratch: Arc::clone(&scratch),
                waits_for_idleness: limits.divides_evenly,
            },
            #[cfg(feature = "net")]
            fetchers,
        };
        Ok((
            Self {
                budget,
                scratch,
                metrics,
                limits,
                plan,
                stages,
                sources,
                reduces: Mutex::default(),
                _janitor: (on_unused, open),
            },
            queues,
        ))
    }

    /// Starts a reduce. If `maps` is `None`, the caller gives the number of maps later.
    pub fn reduce(
        &self,
        job: &Job,
        maps: Option<u32>,
        if_full: IfFull,
    ) -> Result<(Inputs, Groups)> {
        let (started, groups) = self.start(job, rules(job, self.limits), maps, if_full)?;
        let Started { feed, count, .. } = started;
        let (sources, reader_tasks) = (self.sources.clone(), Arc::downgrade(&groups.tasks));
        Ok((Inputs::new(maps, count, self.limits, feed, sources, reader_tasks), groups))
    }

    pub fn sort(&self, job: &Job, is_partitioned: bool, if_full: IfFull) -> Result<Sorter> {
        if job.foreign_order.is_some() {
            return Err(Error::Invalid("a sort cannot have a foreign order; use a reduce".into()));
        }
        let rules = Rules { codec: Codec::None, ..rules(job, self.limits) };
        let rules = if is_partitioned { rules.partitioned() } else { rules };
        let (Started { feed, count, rules, tally }, groups) =
            self.start(job, rules, None, if_full)?;
        Sorter::new(ChunkSet::start(feed, count, rules, tally, self.stages.memory.clone()), groups)
    }

    fn start(
        &self,
        job: &Job,
        rules: Rules,
        maps: Option<u32>,
        if_full: IfFull,
    ) -> Result<(Started, Groups)> {
        let policy = checked_policy(&rules, maps.unwrap_or(MAPS_MAX), job.merge_factor)?;
        if rules.cipher_key.is_some() && !self.scratch.is_encrypted() {
            return Err(Error::Invalid(
                "encrypted map outputs need a node that was built with encrypt_scratch(true)"
                    .into(),
            ));
        }
        let one_pass = if rules.cipher_key.is_some() { OnePass::Never } else { job.one_pass };
        let (rules, count) = (Arc::new(rules), Arc::<OnceCell<u32>>::default());
        let (signal, tally) = (Arc::new(Signal::default()), Arc::new(Tally::default()));
        tally.update(|progress| progress.maps = maps.unwrap_or(0));
        #[cfg(feature = "net")]
        let session = job
            .shuffle
            .clone()
            .map(|shuffle| {
                Session::new(shuffle, maps.unwrap_or(0), &self.limits, Arc::clone(&tally))
            })
            .transpose()?;

        let admission = match if_full {
            IfFull::Wait => self.budget.admit(),
            IfFull::Fail => self.budget.try_admit()?,
        };
        let mut reduces = self.reduces.lock();
        if reduces.len() == reduces.capacity() {
            reduces.retain(|signal| signal.strong_count() > 0);
            let alive = reduces.len();
            reduces.reserve(alive);
        }
        reduces.push(Arc::downgrade(&signal));
        drop(reduces);

        let (sender, arrivals) = queue::bounded(policy.maps.clamp(1, ARRIVALS_MAX) as usize);
        let (reclaim, reclaims) = async_channel::bounded(1);
        let feed = Feed {
            arrivals: sender,
            intake: Arc::default(),
            nesting: Nesting::new(Arc::as_ptr(&self.budget).addr()),
            roster: Arc::default(),
            is_read: Arc::default(),
            reclaims,
            signal: Arc::clone(&signal),
            #[cfg(feature = "net")]
            session: session.map(Arc::new),
        };
        let (output, merge) = oneshot::channel();
        let groups = Groups::new(
            merge,
            Arc::clone(&feed.is_read),
            Arc::clone(&feed.nesting),
            Arc::clone(&signal),
            Arc::clone(&tally),
            &self.metrics,
        );
        let queued = Queued {
            admission,
            nesting: Arc::clone(&feed.nesting),
            roster: Arc::clone(&feed.roster),
            is_read: Arc::clone(&feed.is_read),
            reclaims: reclaim,
            rules: Arc::clone(&rules),
            policy,
            count: maps.is_none().then(|| Arc::clone(&count)),
            gate: Arc::new(Gate::new(one_pass, Arc::clone(&self.sources.descriptors))),
            intake: Arc::clone(&feed.intake),
            scratch: Arc::clone(&self.scratch),
            stages: self.stages.clone(),
            reader_tasks: Arc::downgrade(&groups.tasks),
            signal,
            tally: Arc::clone(&tally),
        };
        self.plan.spawn(queued.run(arrivals, output));
        Ok((Started { feed, count, rules, tally }, groups))
    }
}

/// The input side of a reduce or a sort that has been started.
struct Started {
    feed: Feed,
    count: Arc<OnceCell<u32>>,
    rules: Arc<Rules>,
    tally: Arc<Tally>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.reduces
            .get_mut()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|signal| signal.stop(Error::Cancelled));
        self.scratch.throttle.set_rate(None);
        let Stages { memory, disk, last } = &self.stages;
        [&self.sources.load, &self.plan, memory, disk, last].into_iter().for_each(Stage::close);
        self.sources.disks.iter().for_each(Disk::close);
        #[cfg(feature = "net")]
        self.sources.fetch.close();
    }
}

pub(super) fn rules(job: &Job, limits: Limits) -> Rules {
    Rules {
        codec: job.codec,
        codec_buffer_bytes: job.codec_buffer_bytes,
        grouping: job.grouping.clone(),
        slab_bytes: job.range_bytes.map(|bytes| bytes.clamp(limits.page_bytes, 1 << 30)),
        combiner: job.combiner.clone().filter(|_| job.order.fields().is_none()),
        foreign_order: job.foreign_order.clone(),
        foreign_combiner: job.foreign_combiner.clone(),
        cipher_key: job.cipher_key.clone(),
        ..Rules::new(&job.order, limits)
    }
}

/// Refuses a job that could not finish on this node.
pub(super) fn checked_policy(rules: &Rules, maps: u32, merge_factor: usize) -> Result<Policy> {
    if maps > MAPS_MAX {
        return Err(Error::Invalid(format!(
            "{maps} maps are more than the {MAPS_MAX} that a reduce can have"
        )));
    }
    if merge_factor < 2 {
        return Err(Error::Invalid(format!(
            "a merge factor of {merge_factor} can merge nothing; use 2 or more"
        )));
    }
    if rules.codec_buffer_bytes > 1 << 30 {
        return Err(Error::Invalid("a codec's buffer must be at most 1 GiB".into()));
    }
    if rules.codec != Codec::None {
        Decoder::new(rules.codec, rules.codec_buffer_bytes, 0)
            .map_err(|error| Error::Invalid(error.to_string()))?;
    }
    let policy = rules.policy(maps, merge_factor);
    if policy.smallest_merge_bytes() > rules.limits.merge_floor_bytes {
        return Err(Error::Invalid(format!(
            "a merge with keys of up to {} bytes and the codec {} (buffers of {} bytes) does not \
             fit in one reduce's share of the memory ({} bytes in all); give the node more memory",
            rules.limits.key_bytes_max,
            rules.codec,
            rules.codec_buffer_bytes,
            rules.limits.memory_bytes
        )));
    }
    Ok(policy)
}
