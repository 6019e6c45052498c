//! Decides the next spill or merge from sizes and the budget. Performs no I/O.
//!
//! Call [`Planner::poll_step`] after every change. If it returns a plan, charge the plan's memory,
//! call [`Planner::handle_start`], and later [`Planner::handle_finish`]. If the memory is not free
//! yet, ask the budget for it and poll again at the next change.
//!
//! Invariant: while a fetch is short of memory and a segment is resident, something is being
//! spilled. After the last map, every step lowers the resident bytes, the number of segments, or
//! the number of costly ones, so the final merge is always reached.

mod fetching;
mod finishing;
mod policy;
mod shape;
mod spilling;
mod step;
#[cfg(test)]
mod tests;
mod width;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use policy::Policy;
pub(crate) use shape::{Shape, Weight};
pub(crate) use step::{FinalPlan, MergeKind, Plan, SegmentId, Step};
pub(crate) use width::Width;

use crate::memory::Room;

pub(crate) struct Planner {
    policy: Policy,
    /// The segments that no merge is using.
    idle: BTreeMap<SegmentId, Shape>,
    /// The idle segments, smallest first: those wholly in memory, and the others.
    by_size: [BTreeSet<(u64, SegmentId)>; 2],
    /// How many idle segments in memory are tiny.
    tiny_segments: usize,
    next_id: SegmentId,
    /// The maps still to come. Until their number is known, assumes as many more as have arrived.
    maps_left: u32,
    is_counted: bool,
    /// The bytes of the maps so far that were in memory on arrival.
    arrived_bytes: u64,
    /// The total length of the maps so far, as stored and uncompressed.
    stored_bytes: u64,
    raw_bytes: u64,
    has_spilled: bool,
    /// Whether a disk-to-disk pass has had a supply among its inputs.
    has_merged_supply: bool,
    /// Whether the caller has asked for the result. Until then, all that is resident can be
    /// spilled.
    is_read: bool,
    /// The idle segments that hold a connection, and whether a server needs those closed.
    connected: BTreeSet<SegmentId>,
    is_server_full: bool,
    /// How many plans are running on the in-memory merger and on the disk merger.
    running: [usize; 2],
    /// What those plans have charged, and the resident bytes that they will free.
    working_bytes: u64,
    freeing_bytes: u64,
}

/// Indices into `by_size` and `running`.
const MEMORY: usize = 0;
const DISK: usize = 1;

impl Planner {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            idle: BTreeMap::new(),
            by_size: Default::default(),
            tiny_segments: 0,
            next_id: 0,
            maps_left: policy.maps,
            is_counted: true,
            arrived_bytes: 0,
            stored_bytes: 0,
            raw_bytes: 0,
            has_spilled: false,
            has_merged_supply: false,
            is_read: false,
            connected: BTreeSet::new(),
            is_server_full: false,
            working_bytes: 0,
            running: [0; 2],
            freeing_bytes: 0,
        }
    }

    /// A planner that is told the number of maps [later](Self::handle_count).
    pub fn uncounted(policy: Policy) -> Self {
        Self { is_counted: false, ..Self::new(Policy { maps: 1, ..policy }) }
    }

    pub fn handle_count(&mut self, maps: u32) {
        self.maps_left = maps - (self.policy.maps - self.maps_left);
        (self.policy.maps, self.is_counted) = (maps, true);
    }

    pub fn handle_read(&mut self) {
        self.is_read = true;
    }

    pub fn is_read(&self) -> bool {
        self.is_read
    }

    /// Whether no segment is resident, or on its way out of memory.
    pub fn has_nothing_to_spill(&self) -> bool {
        self.running[MEMORY] == 0 && self.resident().next().is_none()
    }

    pub fn has_every_map(&self) -> bool {
        self.maps_left == 0
    }

    /// A map is done. It has no segment if it was empty.
    pub fn handle_map(&mut self, shape: Option<Shape>) -> Option<SegmentId> {
        if self.is_counted {
            self.maps_left -= 1;
        } else {
            (self.policy.maps, self.maps_left) = (self.policy.maps + 2, self.maps_left + 1);
        }
        self.arrived_bytes += shape?.resident_bytes;
        shape.map(|shape| self.insert(shape))
    }

    /// Notes a map's `partLength` and `rawLength`.
    pub fn handle_lengths(&mut self, stored_bytes: u64, raw_bytes: u64) {
        self.stored_bytes = self.stored_bytes.saturating_add(stored_bytes);
        self.raw_bytes = self.raw_bytes.saturating_add(raw_bytes);
    }

    /// A server has turned a fetch away, perhaps because of the connections that segments hold.
    pub fn handle_full_server(&mut self) {
        self.is_server_full = true;
    }

    pub fn handle_start(&mut self, plan: &Plan) {
        for id in &plan.inputs {
            let shape = self.idle.remove(id).expect("a plan's inputs are idle");
            self.by_size[usize::from(shape.on_disk)].remove(&(shape.raw_bytes, *id));
            self.connected.remove(id);
            self.has_merged_supply |= shape.is_supplied && plan.kind == MergeKind::DiskToDisk;
            self.tiny_segments -= usize::from(self.policy.is_tiny(&shape));
        }
        self.running[usize::from(plan.kind == MergeKind::DiskToDisk)] += 1;
        self.working_bytes += plan.total.bytes(self.policy.page_bytes);
        self.freeing_bytes += plan.freed_bytes;
        self.has_spilled |= !matches!(plan.kind, MergeKind::MemoryToMemory | MergeKind::Stage);
    }

    pub fn handle_finish(&mut self, plan: &Plan, output: Shape) -> SegmentId {
        self.running[usize::from(plan.kind == MergeKind::DiskToDisk)] -= 1;
        self.working_bytes -= plan.total.bytes(self.policy.page_bytes);
        self.freeing_bytes -= plan.freed_bytes;
        self.insert(output)
    }

    /// Whether so many small segments wait for a busy merger that the fetcher should pause.
    pub fn is_behind(&self) -> bool {
        self.running[MEMORY] > 0 && self.by_size[MEMORY].len() >= 8 * self.policy.memory_fan_in
    }

    /// Whether memory that is freed elsewhere could change the next step.
    pub fn is_short_of_memory(&self, room: &Room) -> bool {
        self.maps_left == 0 && self.is_read
            || self.shortfall(room) > 0
            || self.must_stage().is_some()
    }

    pub fn poll_step(&self, room: &Room) -> Step {
        if let Some(id) = self.must_stage() {
            let plan = Self::copy(MergeKind::Stage, "a server limits its connections", id, [1, 3]);
            let has_room = plan.total.bytes(self.policy.page_bytes) <= room.work;
            return if has_room && self.running[MEMORY] < self.policy.threads {
                Step::Run(plan)
            } else {
                Step::Wait
            };
        }
        if self.maps_left > 0 || !self.is_read {
            return self.while_fetching(room).map_or(Step::Wait, Step::Run);
        }
        // A spill of owed memory uses only memory that is free now. Any other step is planned for
        // the memory that is due to the reduce, and may wait for it.
        if self.shortfall(room) > 0 && self.resident().next().is_some() {
            return self.pay_debt(room).map_or(Step::Wait, Step::Run);
        }
        self.after_last_map(&Room { work: room.work_due, ..*room })
    }

    fn must_stage(&self) -> Option<SegmentId> {
        self.connected.first().copied().filter(|_| self.is_server_full)
    }

    fn insert(&mut self, shape: Shape) -> SegmentId {
        self.next_id += 1;
        self.idle.insert(self.next_id, shape);
        self.tiny_segments += usize::from(self.policy.is_tiny(&shape));
        self.connected.extend((shape.socket_bytes > 0).then_some(self.next_id));
        self.by_size[usize::from(shape.on_disk)].insert((shape.raw_bytes, self.next_id));
        self.next_id
    }

    fn is_running(&self) -> bool {
        self.running != [0; 2]
    }

    /// The idle segments of `side`, smallest first. Supplies, whose lengths are unknown, come last
    /// so that they stay off scratch. Once a pass has had to take a supply they come first, or one
    /// run would be rewritten for each remaining supply.
    fn smallest(&self, side: usize) -> impl Iterator<Item = SegmentId> + Clone {
        let ids = self.by_size[side].iter().map(|&(_, id)| id);
        let are_first = side == DISK && self.has_merged_supply;
        let is_first = move |id: &SegmentId| are_first && self.idle[id].is_supplied;
        let first = are_first.then(|| ids.clone().filter(is_first));
        first.into_iter().flatten().chain(ids.filter(move |id| !is_first(id)))
    }
}
