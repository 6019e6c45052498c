//! Runs the whole engine on one thread, under a simulated clock, network and disk.
//!
//! A seed picks the `scenario` and then each task that runs next. Every run must give the exact
//! result or the right error, stay inside its budget, never get stuck, leave the disk alone if its
//! data clearly fits, and give everything back.
//!
//! `RINGMERGE_SEEDS=17 cargo test --lib simulation` replays a failure; `0..1000000` runs a range.

mod caller;
mod census;
mod data;
mod disk;
mod network;
mod pushers;
mod scenario;
mod sources;
mod world;

use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use self::caller::Caller;
use self::census::Census;
use self::data::KeyType;
use self::disk::{Defect, Volume};
use self::network::{Cluster, IDLE_SOCKETS_MAX, Mishap};
use self::scenario::{Flaw, Habit, NodeSpec, Reduce, Route, Way};
use self::world::{Actor, World};
use crate::format::Codec;
use crate::io::{Disk, DiskQueue, Scratch};
use crate::memory::Budget;
use crate::node::{Engine, Queues};
use crate::report::{Metrics, Phase};

/// Many times what the longest run takes.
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

/// What a thousand seeds must bring about.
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
        "merge: MemoryToDisk: the cursors outgrow the memory",
        "merge: DiskToDisk: the codec's state is large",
        "merge: Final: every map is in",
        "stage: a server limits its connections",
        "a file is merged in place",
        "a file or a connection is read in one pass",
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
    let count = rng.usize(1..=node.limits.slots) + usize::from(rng.u8(..6) == 0);
    let reduces = (0..count).map(|_| Reduce::new(rng, &node.limits)).collect();
    (node, reduces)
}

/// Runs one seed, and returns its fingerprint.
fn simulate(seed: u64, census: &Census) -> (u64, Duration) {
    let mut rng = Rng::with_seed(seed);
    let (node, reduces) = scenario(&mut rng);
    let fits =
        reduces.iter().all(|reduce| reduce.generous_bytes(&node.limits) <= node.share_bytes());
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

    run.settle();
    while let Some(parked) = callers.iter().find(|caller| caller.parked.borrow().is_some()) {
        census.note("an iterator is left unread");
        run.check_nobody_is_held_up(&callers);
        parked.parked.take();
        run.settle();
    }
    for caller in &callers {
        assert!(caller.has_ended.get(), "stuck: {:?}", caller.control.borrow());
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

    /// Holds a handle of a reduce to the end of the run. Once the reduce is over, it must cost nothing.
    fn keep(&self, handle: impl Any) {
        self.kept.borrow_mut().push(Box::new(handle));
    }

    /// Runs until nothing can move.
    fn settle(&self) {
        let limits = &self.node.limits;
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
            assert!(
                usage.peak_bytes <= limits.memory_bytes && usage.reduces_running <= limits.slots
            );
            let sockets_max = limits.slots * limits.openings_max() + self.node.descriptors;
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

    /// An unread iterator may keep another reduce from only three things, which no floor covers: a
    /// slot, the state of a large codec, and the reserve for a long record.
    fn check_nobody_is_held_up(&self, callers: &[Rc<Caller>]) {
        let is_parked = |caller: &&Rc<Caller>| caller.parked.borrow().is_some();
        let may_hold_a_record = callers
            .iter()
            .filter(is_parked)
            .any(|caller| caller.reduce.spec.habit != Habit::ParksAfter(0));
        for caller in callers.iter().filter(|caller| !caller.has_ended.get() && !is_parked(caller))
        {
            let progress = caller.control.borrow().as_ref().unwrap().progress();
            let is_excused = match progress.phase {
                Phase::Queued => self.budget.usage().reduces_running == self.node.limits.slots,
                Phase::Merging => {
                    let spec = &caller.reduce.spec;
                    spec.codec == Codec::Zlib || spec.key_type == KeyType::Fields
                }
                Phase::Reducing => may_hold_a_record,
                Phase::Fetching | Phase::Done => false,
            };
            assert!(is_excused, "held up by an unread iterator: {progress:?}");
        }
    }

    fn check_all_is_back(&self) {
        let (memory, scratch) = (self.budget.usage(), self.scratch.usage(&self.metrics));
        assert_eq!((memory.used_bytes, memory.pages_in_use, scratch.used_bytes), (0, 0, 0));
        assert_eq!((memory.reduces_running, memory.reduces_queued), (0, 0));
        assert_eq!((self.metrics.io_queue_depth.get(), self.cluster.open_sockets.get()), (0, 0));
        assert!(scratch.peak_bytes <= self.node.scratch_limit_bytes.unwrap_or(u64::MAX));
        self.kept.take();
        assert_eq!(Rc::strong_count(&self.cluster), 1, "a fetcher is left");
    }
}
