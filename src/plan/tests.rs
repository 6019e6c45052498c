use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use futures_lite::future::block_on;

use super::*;
use crate::kernel::Order;
use crate::memory::{Account, Budget, Charge, Limits, Use};
use crate::merge::Rules;

const MIB: u64 = 1 << 20;
const UNLIMITED: usize = u32::MAX as usize;

/// A planner on a real ledger, with sizes for segments. Each plan is carried out at once.
struct Rig {
    planner: Planner,
    account: Account,
    rules: Rules,
    segments: HashMap<SegmentId, (Shape, Charge)>,
    /// The kind and width of each plan so far.
    plans: Vec<(MergeKind, usize)>,
    written_bytes: u64,
}

impl Rig {
    fn new(memory_bytes: u64, maps: u32, merge_factor: usize) -> Self {
        let limits = Limits::new(memory_bytes, 1, 2, None, Limits::KEY_BYTES_DEFAULT).unwrap();
        let rules = Rules::new(&Order::raw(), limits);
        let mut planner = Planner::new(rules.policy(maps, merge_factor));
        planner.handle_read();
        Self {
            planner,
            account: block_on(Budget::new(limits, || ()).unwrap().admit()).unwrap(),
            rules,
            segments: HashMap::new(),
            plans: Vec::new(),
            written_bytes: 0,
        }
    }

    fn page_bytes(&self) -> u64 {
        self.rules.limits.page_bytes
    }

    /// A segment of which `resident_bytes`, a whole number of pages, are in memory.
    fn segment(&self, raw_bytes: u64, resident_bytes: u64) -> (Shape, Charge) {
        let reading = self.rules.map_reading(resident_bytes < raw_bytes, false);
        let shape = Shape { resident_bytes, ..self.rules.shape(reading, raw_bytes) };
        (shape, self.account.try_data(resident_bytes / self.page_bytes()).unwrap())
    }

    fn add(&mut self, segment: (Shape, Charge)) {
        self.segments.insert(self.planner.handle_map(Some(segment.0)).unwrap(), segment);
    }

    /// Brings in a map as a fetcher does: it waits for room, unless it may go to scratch as it is.
    fn fetch(&mut self, pages: u64) {
        let bytes = pages * self.page_bytes();
        loop {
            let mut room = self.account.room();
            if bytes <= room.data || self.planner.policy.spills_as_it_is(pages, &room) {
                let resident_bytes = bytes.min(room.data / self.page_bytes() * self.page_bytes());
                self.written_bytes += bytes - resident_bytes;
                self.add(self.segment(bytes, resident_bytes));
                break;
            }
            room.owed = bytes - room.data;
            match self.planner.poll_step(&room) {
                Step::Run(plan) => self.run(&plan),
                step => panic!(
                    "a fetch is short of memory, nothing is running, and the plan is {step:?}"
                ),
            }
        }
        self.catch_up();
    }

    fn catch_up(&mut self) {
        while let Step::Run(plan) = self.planner.poll_step(&self.account.room()) {
            self.run(&plan);
        }
    }

    fn run(&mut self, plan: &Plan) {
        assert!(self.plans.len() < 100_000, "the plans do not end");
        drop(
            self.account
                .try_charge(Use::Pass, plan.total.pages, plan.total.heap_bytes)
                .expect("a plan fits"),
        );
        self.planner.handle_start(plan);
        let inputs: Vec<_> =
            plan.inputs.iter().map(|id| self.segments.remove(id).unwrap().0).collect();
        let real_bytes = |shape: &Shape| if shape.is_supplied { MIB } else { shape.raw_bytes };
        let raw_bytes = inputs.iter().map(real_bytes).sum();
        let (resident_bytes, written_bytes) = match plan.kind {
            MergeKind::Evict => {
                let bytes = plan.freed_bytes.next_multiple_of(self.page_bytes());
                (inputs[0].resident_bytes - bytes, bytes)
            }
            MergeKind::MemoryToMemory | MergeKind::Stage => (raw_bytes, 0),
            MergeKind::MemoryToDisk | MergeKind::DiskToDisk => (0, raw_bytes),
        };
        let output = self.segment(raw_bytes, resident_bytes);
        self.segments.insert(self.planner.handle_finish(plan, output.0), output);
        self.plans.push((plan.kind, inputs.len()));
        self.written_bytes += written_bytes;
    }

    /// Plans up to the final merge, and checks that it takes every segment once and fits.
    fn finish(&mut self) -> FinalPlan {
        self.catch_up();
        let plan = match self.planner.poll_step(&self.account.room()) {
            Step::Final(plan) => plan,
            step => panic!("every map is in, nothing is running, and the plan is {step:?}"),
        };
        assert!(
            self.account
                .try_start_reading(plan.width.total.pages, plan.width.total.heap_bytes)
                .is_ok()
        );
        let inputs = plan.inputs.clone();
        assert_eq!(inputs.len(), self.segments.len());
        assert_eq!(BTreeSet::from_iter(&inputs), self.segments.keys().collect());
        let on_disk = self.segments.values().filter(|(shape, _)| shape.on_disk);
        assert!(on_disk.count() <= self.planner.policy.merge_factor);
        plan
    }
}

/// The fewest bytes that passes of `factor` can write: Huffman's construction, padded with empty
/// runs.
fn least_written_bytes(sizes: &[u64], factor: usize) -> u64 {
    let mut runs: BinaryHeap<_> = sizes.iter().copied().map(Reverse).collect();
    while !(runs.len() - 1).is_multiple_of(factor - 1) {
        runs.push(Reverse(0));
    }
    let mut written_bytes = 0;
    while runs.len() > factor {
        let merged_bytes = (0..factor).map(|_| runs.pop().unwrap().0).sum();
        written_bytes += merged_bytes;
        runs.push(Reverse(merged_bytes));
    }
    written_bytes
}

fn passes_over(sizes: &[u64], factor: usize) -> Rig {
    let mut rig = Rig::new(256 * MIB, sizes.len() as u32, factor);
    sizes.iter().for_each(|&bytes| rig.add(rig.segment(bytes, 0)));
    rig.finish();
    rig
}

#[test]
fn only_the_first_pass_is_narrow() {
    for (runs, widths) in
        [(10, &[][..]), (11, &[2]), (19, &[10]), (20, &[2, 10]), (33, &[6, 10, 10])]
    {
        let rig = passes_over(&vec![MIB; runs], 10);
        assert_eq!(Vec::from_iter(rig.plans.iter().map(|plan| plan.1)), widths);
    }
}

#[test]
fn passes_write_the_least_that_is_possible() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let sizes: Vec<_> = (0..rng.usize(1..100)).map(|_| rng.u64(1..1000) * MIB).collect();
        let factor = rng.usize(2..12);
        assert_eq!(passes_over(&sizes, factor).written_bytes, least_written_bytes(&sizes, factor));
    }
}

#[test]
fn without_a_merge_factor_the_memory_sets_the_fan_in_of_the_same_plan() {
    let mut rng = fastrand::Rng::with_seed(3);
    let sizes: Vec<_> = (0..2000).map(|_| rng.u64(1..1000) * MIB).collect();
    let rig = passes_over(&sizes, UNLIMITED);
    let fan_in = rig.plans.iter().map(|plan| plan.1).max().unwrap();
    assert!(fan_in > 100 && rig.segments.len() >= fan_in);
    assert!(rig.written_bytes <= least_written_bytes(&sizes, fan_in));
}

#[test]
fn a_merge_widens_with_its_memory_and_never_costs_more_than_it_has() {
    let limits = Limits::new(4096 * MIB, 1, 64, None, Limits::KEY_BYTES_DEFAULT).unwrap();
    let policy = Rules::new(&Order::raw(), limits).policy(128, UNLIMITED);
    let shapes = [Shape { raw_bytes: 1024 * MIB, ..policy.map_shape }; 128];
    let demand = policy.demand(shapes.iter(), 0);
    let bytes = |width: Width| width.total.bytes(policy.page_bytes);
    let (narrowest, mut slots) = (policy.width(&demand, 0), 1);
    assert_eq!(bytes(narrowest), 128 * policy.cursor_bytes(&shapes[0]) + policy.merge_bytes());
    for spare_bytes in (0..12).map(|doublings| MIB << doublings) {
        let width = policy.width(&demand, spare_bytes);
        assert!(width.slots >= slots && bytes(width) <= bytes(narrowest) + spare_bytes);
        slots = width.slots;
    }
    assert_eq!(slots, 128);
}

#[test]
fn never_waits_when_nothing_could_wake_it() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let (maps, pages_max) = (rng.u32(..400), 1 << rng.u32(..12));
        let mut rig = Rig::new(
            (rng.u64(16..40) * MIB) << rng.u32(..4),
            maps,
            [2, 10, UNLIMITED][rng.usize(..3)],
        );
        (0..maps).for_each(|_| rig.fetch(rng.u64(1..=pages_max)));
        rig.finish();
    }
}

/// Fetches equal maps of `pages` that add up to `percent` of the room for data. Returns that room
/// too.
fn fill(percent: u64, pages: u64) -> (Rig, u64) {
    let empty = Rig::new(1024 * MIB, 0, UNLIMITED);
    let capacity_bytes = empty.account.room().data_capacity;
    let maps = capacity_bytes * percent / 100 / (pages * empty.page_bytes());
    let mut rig = Rig::new(1024 * MIB, maps as u32, UNLIMITED);
    (0..maps).for_each(|_| rig.fetch(pages));
    rig.finish();
    (rig, capacity_bytes)
}

#[test]
fn what_fits_is_not_written() {
    for pages in [2, 4, 16, 100, 2000] {
        assert_eq!(fill(80, pages).0.written_bytes, 0, "maps of {pages} pages");
    }
}

#[test]
fn little_more_than_the_overflow_is_written() {
    for pages in [2, 4, 16, 100] {
        for percent in [105, 130, 200, 500] {
            let (rig, capacity_bytes) = fill(percent, pages);
            let excess_percent =
                (rig.written_bytes * 100 / capacity_bytes).saturating_sub(percent - 100);
            assert!(
                excess_percent <= percent / 5,
                "{excess_percent}% too much at {percent}% in maps of {pages} pages"
            );
        }
    }
}

#[test]
fn large_maps_are_written_without_a_merge() {
    let (rig, _) = fill(500, 100);
    assert!(rig.written_bytes > 0 && rig.plans.iter().all(|plan| plan.0 == MergeKind::Evict));
}

#[test]
fn tiers_rewrite_a_record_about_as_seldom_as_a_plan_made_in_hindsight() {
    for (runs, factor) in [(100, 10), (2000, 10), (500, 3), (300, 2)] {
        let mut rig = Rig::new(256 * MIB, runs + 1, factor);
        for _ in 0..runs {
            rig.add(rig.segment(MIB, 0));
            rig.catch_up();
        }
        assert!(rig.segments.len() <= 6 * factor, "runs pile up while the fetch goes on");
        rig.planner.handle_map(None);
        rig.finish();
        let least_bytes = least_written_bytes(&vec![MIB; runs as usize], factor);
        assert!(
            rig.written_bytes <= least_bytes * 4 / 3,
            "{} against {least_bytes}",
            rig.written_bytes
        );
    }
}

#[test]
fn memory_that_is_owed_is_spilled_once() {
    let mut rig = Rig::new(256 * MIB, 3, UNLIMITED);
    (0..2).for_each(|_| rig.fetch(40));
    let room = Room { owed: MIB, ..rig.account.room() };
    let Step::Run(plan) = rig.planner.poll_step(&room) else { panic!("nothing is spilled") };
    assert!(plan.freed_bytes >= MIB);
    rig.planner.handle_start(&plan);
    assert!(matches!(rig.planner.poll_step(&room), Step::Wait));
}

#[test]
fn decoders_that_do_not_fit_side_by_side_are_run_one_at_a_time() {
    let with_decoders = |state_bytes| {
        let mut rig = Rig::new(16 * MIB, 3, UNLIMITED);
        for _ in 0..3 {
            let (shape, charge) = rig.segment(MIB, 0);
            rig.add((
                Shape {
                    is_costly: true,
                    own: Weight { pages: 1, heap_bytes: state_bytes },
                    ..shape
                },
                charge,
            ));
        }
        rig
    };
    let mut rig = with_decoders(9 * MIB);
    rig.finish();
    assert_eq!(rig.plans[0], (MergeKind::DiskToDisk, 1));

    let rig = with_decoders(16 * MIB);
    assert!(matches!(rig.planner.poll_step(&rig.account.room()), Step::TooLarge { .. }));
}

#[test]
fn supplies_that_are_shorter_than_expected_are_merged_in_a_balanced_tree() {
    let mut rig = Rig::new(256 * MIB, 256, 2);
    for _ in 0..256 {
        let (shape, charge) = rig.segment(1024 * MIB, 0);
        rig.add((Shape { is_supplied: true, ..shape }, charge));
    }
    rig.finish();
    assert_eq!(rig.written_bytes, least_written_bytes(&[MIB; 256], 2));
}
