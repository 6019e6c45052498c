//! Runs the whole engine on one thread, under a simulated clock, network and disk.
//!
//! A seed picks the `scenario` and then each task that runs next. Every run must give the exact
//! result or the right error, stay inside its budget, never get stuck, not spill if its data
//! clearly fits, and release all memory, scratch space and sockets.
//!
//! `RINGMERGE_SEEDS=17 cargo test --lib simulation` replays a failure; `0..1000000` runs a range.

mod caller;
mod census;
mod data;
mod disk;
mod network;
mod parking;
mod pushers;
mod scenario;
mod sources;
mod suppliers;
mod world;

use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{block_on, poll_once};

use self::caller::Caller;
use self::census::Census;
use self::data::KeyType;
use self::disk::{Defect, Volume};
use self::network::{Cluster, IDLE_SOCKETS_MAX, Mishap};
use self::scenario::{Flaw, NodeSpec, Reduce, Route, Way};
use self::world::{Actor, World};
use crate::format::{CipherKey, Codec};
use crate::io::{Disk, DiskQueue, Scratch};
use crate::memory::Budget;
use crate::node::{Engine, Queues};
use crate::report::{Metrics, Phase};

/// A run with more steps counts as endless. This is many times what the longest run needs.
const STEPS_MAX: u32 = 2_000_000;

#[test]
fn every_seed_ends_as_it_should() {
    let (seeds, census) = (seeds(), Census::default());
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| simulate(seed, &census))).is_err();
    let failed: Vec<_> = census.watch(|| seeds.clone().filter(fails).take(10).collect());
    if let Some(&seed) = failed.first() {
        let (node, reduces) = scenario(&mut Rng::with_seed(seed));
        let reduces: Vec<_> = reduces.iter().map(|reduce| &reduce.spec).collect();
        panic!(
            "seeds {failed:?} fail; replay the first with RINGMERGE_SEEDS={seed}\n{node:?}\n{reduces:?}"
        );
    }

    let counts = census.counts();
    println!("{counts:#?}");
    if seeds.count() >= 1000 {
        let unseen: Vec<_> = events().filter(|event| !counts.contains_key(event)).collect();
        assert!(unseen.is_empty(), "no seed has led to {unseen:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let census = Census::default();
    for seed in seeds().take(100) {
        assert_eq!(simulate(seed, &census), simulate(seed, &census), "seed {seed}");
    }
}

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("RINGMERGE_SEEDS") else {
        return 0..1000;
    };
    let number = |text: &str| text.parse().expect("RINGMERGE_SEEDS is N or N..M");
    match seeds.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&seeds)..number(&seeds) + 1,
    }
}

/// The events that must each occur at least once in a thousand seeds.
fn events() -> impl Iterator<Item = String> {
    fn names(all: &[impl std::fmt::Debug]) -> Vec<String> {
        all.iter().map(|event| format!("{event:?}")).collect()
    }
    let others = [
        "spill: memory is full",
        "merge: MemoryToMemory: many tiny segments",
        "merge: MemoryToMemory: too many segments",
        "merge: MemoryToDisk: memory is full",
        "merge: DiskToDisk: runs outnumber the fan-in",
        "merge: DiskToDisk: runs outnumber the final merge's inputs",
        "merge: MemoryToDisk: the inputs' read buffers do not fit in memory",
        "merge: DiskToDisk: the codec's state is large",
        "merge: Final: every input has arrived",
        "stage: a server limits its connections",
        "a file is merged in place",
        "a file or a connection is read in one pass",
        "a merge reads its connection itself",
        "a connection is resumed",
        "a connection is closed while it is idle",
        "a connection is reused",
        "a kept connection has been closed",
        "a server is full",
        "a map is staged for memory",
        "a map is staged for descriptors",
        "a one-pass reduce is to be redone",
        "a group crosses a cut",
        "a long record ends a slab",
        "a long record is put together by its source",
        "a run is compressed",
        "sort: a chunk is sealed",
        "a chunk goes straight to scratch",
        "key fields contradict themselves",
        "a reduce is exact",
        "an iterator is dropped",
        "an iterator is left unread",
        "an open writer is spilled",
        "a final merge spills",
        "a short source is staged",
        "the streams are too many, and are staged",
        "a lowered budget is reached beside an idle reduce",
        "more reduces run than there are shares",
        "everything fits",
        "Error::Cancelled",
        "Error::CodecTooLarge",
        "Error::Combiner",
        "Error::Panicked",
        "Error::Scratch",
        "Error::ScratchLimit",
    ];
    let faults = [
        names(&Mishap::ALL),
        names(&Defect::ALL),
        names(&Flaw::ALL),
        names(&Route::ALL),
        names(&Way::ALL),
    ];
    faults.into_iter().flatten().chain(others.map(String::from))
}

fn scenario(rng: &mut Rng) -> (NodeSpec, Vec<Reduce>) {
    let node = NodeSpec::new(rng);
    let most =
        if node.limits.reduces_max == usize::MAX && rng.bool() { 8 } else { node.limits.shares };
    let count = rng.usize(1..=most) + usize::from(rng.u8(..6) == 0);
    let reduces = (0..count).map(|_| Reduce::new(rng, &node.limits)).collect();
    (node, reduces)
}

/// Runs one seed, and returns its fingerprint.
fn simulate(seed: u64, census: &Census) -> (u64, Duration) {
    let mut rng = Rng::with_seed(seed);
    let (node, reduces) = scenario(&mut rng);
    let fits = reduces
        .iter()
        .all(|reduce| reduce.generous_bytes(&node.limits) <= node.share_bytes(reduces.len()));
    let run = Run::new(node, rng.u64(..), census);
    let callers: Vec<_> = reduces.into_iter().map(Caller::new).collect();
    for (number, caller) in callers.iter().enumerate() {
        run.world.spawn(Actor::Caller, Rc::clone(caller).run(Rc::clone(&run), number));
    }
    if let Some(delay) = run.node.dropped_at {
        let shared = Rc::clone(&run);
        run.world.spawn(Actor::Caller, async move {
            shared.world.sleep(delay).await;
            shared.engine.take();
        });
    }

    let shared = Rc::clone(&run);
    run.world.spawn(Actor::Caller, async move {
        for &(pause, bytes) in &shared.node.budgets {
            shared.world.sleep(pause).await;
            shared.budget.set_memory(bytes).unwrap();
        }
    });

    run.settle();
    while let Some(parked) = callers.iter().find(|caller| caller.parking.is_in_use()) {
        census.note("an iterator is left unread");
        run.check_nobody_is_held_up(&callers);
        parked.parking.release();
        run.settle();
    }
    for caller in &callers {
        assert!(
            caller.has_ended.get(),
            "stuck: {:?}\n{}",
            caller.control.borrow(),
            run.budget.describe()
        );
    }
    if fits {
        census.note("everything fits");
        assert_eq!(run.scratch.usage(&run.metrics).peak_bytes, 0, "what fits has spilled");
    }
    run.check_all_is_back();
    run.world.fingerprint()
}

/// One seed's engine, and what stands in for its threads.
struct Run {
    node: NodeSpec,
    world: Rc<World>,
    cluster: Rc<Cluster>,
    /// `None` once the node has been dropped.
    engine: RefCell<Option<Engine>>,
    queues: Queues,
    disks: Vec<(DiskQueue, Rc<Volume>)>,
    budget: Arc<Budget>,
    scratch: Arc<Scratch>,
    metrics: Arc<Metrics>,
    kept: RefCell<Vec<Box<dyn Any>>>,
}

impl Run {
    fn new(node: NodeSpec, seed: u64, census: &Census) -> Rc<Self> {
        let metrics = Arc::new(Metrics::default());
        let (disks, disk_queues): (Vec<_>, Vec<_>) =
            node.volumes.iter().map(|_| Disk::new(&metrics)).unzip();
        let files = node.volumes.iter().map(|volume| volume.file());
        let scratch = Scratch::new(
            files.zip(disks.clone()).collect(),
            None,
            node.limits.page_bytes,
            node.scratch_limit_bytes,
            CipherKey::new(&[7; 16]).filter(|_| seed.is_multiple_of(4)),
        );
        let (engine, queues) = Engine::new(
            node.limits,
            Arc::clone(&scratch),
            disks,
            node.descriptors,
            Arc::clone(&metrics),
        )
        .unwrap();
        let world = World::new(seed, queues.stages.len(), census.clone());
        let volumes = node.volumes.iter().map(|&spec| Volume::new(&world, spec, &metrics));
        Rc::new(Self {
            cluster: Cluster::new(&world),
            disks: disk_queues.into_iter().zip(volumes).collect(),
            budget: Arc::clone(&engine.budget),
            engine: Some(engine).into(),
            kept: RefCell::default(),
            node,
            world,
            queues,
            scratch,
            metrics,
        })
    }

    /// Keeps one of a reduce's handles until the run ends, to check that it holds no resources after the reduce.
    fn keep(&self, handle: impl Any) {
        self.kept.borrow_mut().push(Box::new(handle));
    }

    /// Runs until no task is ready and no timer is set, and checks the node's limits after each step.
    fn settle(&self) {
        let (limits, mut is_crowded) = (&self.node.limits, false);
        for _ in 0..STEPS_MAX {
            self.collect_work();
            if !self.world.step() {
                return;
            }
            let usage = self.budget.usage();
            assert!(
                usage.pages_in_use * limits.page_bytes <= usage.used_bytes,
                "a page is not charged"
            );
            assert!(usage.used_bytes <= self.budget.memory_bytes() || !self.has_shrunk());
            assert!(usage.reduces_running <= limits.reduces_max);
            if usage.reduces_running > limits.shares && !std::mem::replace(&mut is_crowded, true) {
                self.world.census.note("more reduces run than there are shares");
            }
            let sockets_max =
                limits.reduces_max.min(9) * limits.openings_max() + self.node.descriptors;
            assert!(self.cluster.open_sockets.get() <= sockets_max + IDLE_SOCKETS_MAX);
        }
        panic!("the run does not end");
    }

    fn collect_work(&self) {
        for (stage, (_, queue)) in self.queues.stages.iter().enumerate() {
            while let Some(task) = queue.take() {
                self.world.adopt(Actor::Stage(stage), task);
            }
        }
        for queue in &self.queues.fetchers {
            while let Ok(fetcher) = queue.try_recv() {
                self.world.spawn(Actor::Fetcher, fetcher.run(Rc::clone(&self.cluster)));
            }
        }
        for (queue, volume) in &self.disks {
            while let Some(operation) = queue.take() {
                self.world.spawn(Actor::Disk, Rc::clone(volume).serve(operation));
            }
        }
    }

    fn has_shrunk(&self) -> bool {
        block_on(poll_once(self.budget.shrunk())).is_some()
    }

    /// Checks that parked callers block other reduces only where that is allowed. A caller that has not begun to read
    /// must block nobody, and must not keep the node above a lowered budget. One that has begun may hold memory that
    /// later reduces need. It may block the oldest reduce only for memory that no floor covers: the state of a large
    /// codec, a long record, and a part of a lowered budget.
    fn check_nobody_is_held_up(&self, callers: &[Rc<Caller>]) {
        let progress =
            |caller: &Caller| caller.control.borrow().as_ref().map(|control| control.progress());
        let running = Vec::from_iter(callers.iter().filter(|caller| !caller.has_ended.get()));
        let is_read =
            |caller: &Caller| progress(caller).is_some_and(|now| now.phase >= Phase::Reducing);
        let is_any_read = running.iter().any(|caller| is_read(caller));
        let oldest = running.iter().filter_map(|caller| caller.started_at.get()).min();
        let is_lowered = self.node.lowest_bytes() < self.node.limits.memory_bytes;
        if is_lowered && !is_any_read && self.node.limits.can_spill {
            assert!(self.has_shrunk(), "idle reduces keep memory: {:?}", self.budget.usage());
            self.world.census.note("a lowered budget is reached beside an idle reduce");
        }
        let is_at_limit = self.budget.usage().reduces_running == self.node.limits.reduces_max;
        for caller in running.iter().filter(|caller| !caller.parking.is_in_use()) {
            let (spec, is_later) = (&caller.reduce.spec, caller.started_at.get() != oldest);
            let may_lack_memory = is_any_read && (is_later || is_lowered) || is_later && is_lowered;
            let is_excused = match progress(caller).map_or(Phase::Queued, |now| now.phase) {
                Phase::Queued => {
                    is_at_limit || caller.started_at.get().is_none() && may_lack_memory
                }
                Phase::Fetching => may_lack_memory,
                Phase::Merging => {
                    may_lack_memory
                        || is_any_read
                            && (spec.codec == Codec::Zlib || spec.key_type == KeyType::Fields)
                }
                Phase::Reducing => {
                    running.iter().any(|other| other.parking.is_in_use() && is_read(other))
                }
                Phase::Done => false,
            };
            assert!(
                is_excused,
                "held up by an idle caller: {:?}\n{}",
                progress(caller),
                self.budget.describe()
            );
        }
    }

    fn check_all_is_back(&self) {
        let (memory, scratch) = (self.budget.usage(), self.scratch.usage(&self.metrics));
        assert_eq!((memory.used_bytes, memory.pages_in_use, scratch.used_bytes), (0, 0, 0));
        assert_eq!((memory.reduces_running, memory.reduces_queued), (0, 0));
        assert_eq!((self.metrics.io_queue_depth.get(), self.cluster.open_sockets.get()), (0, 0));
        assert!(scratch.peak_bytes <= self.node.scratch_limit_bytes.unwrap_or(u64::MAX));
        assert!(self.has_shrunk());
        self.kept.take();
        assert_eq!(Rc::strong_count(&self.cluster), 1, "a fetcher is left");
    }
}
