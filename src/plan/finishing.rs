//! After the last map: passes until one merge can read what is left, and then the final merge.

use super::{DISK, FinalPlan, MEMORY, MergeKind, Plan, Planner, Room, Step};

impl Planner {
    pub(super) fn after_last_map(&self, room: &Room) -> Step {
        let policy = &self.policy;
        let demand = policy.demand(self.idle.values(), 0);
        let needed_bytes = policy.width(&demand, 0).total.bytes(policy.page_bytes);
        if self.waits_for_other_readers(needed_bytes, room) {
            return Step::Crowded;
        }
        // A reduce may exceed its fair share of memory to keep its supplies off scratch.
        let unfair_bytes =
            if demand.is_any_supplied { needed_bytes.min(room.last_unfair) } else { 0 };
        let room = &Room { last: room.last.max(unfair_bytes), ..*room };

        // Data that fits in memory is never spilled for speed. If some is on disk anyway, spill a
        // little more to make room for slabs.
        let slabs_bytes = match self.by_size[DISK].len() + self.running[DISK] {
            0 => 0,
            _ => policy.widening_bytes(&demand).min(room.data_capacity / 8),
        };
        let surplus_runs = self.surplus_runs(room, slabs_bytes);
        if let Some(plan) = self.next_pass(surplus_runs, room) {
            return Step::Run(plan);
        }
        if self.is_running() {
            return Step::Wait;
        }

        // A merge of many slabs would search each tiny segment many times.
        if demand.raw_bytes > 64 * policy.page_bytes
            && let Some(plan) = self.gather(policy.memory_fan_in / 64, room)
        {
            return Step::Run(plan);
        }
        if let Some(plan) = self.spill((needed_bytes + slabs_bytes).saturating_sub(room.last), room)
        {
            return Step::Run(plan);
        }
        let deficit_bytes = needed_bytes.saturating_sub(room.last);
        if deficit_bytes == 0 && surplus_runs == 0 && self.surplus_in_memory() == 0 {
            let widening_bytes = room.widening * (1 + u64::from(policy.slab_bytes.is_some()));
            let width = policy.width(&demand, (room.last - needed_bytes).min(widening_bytes));
            return Step::Final(FinalPlan { inputs: self.idle.keys().copied().collect(), width });
        }
        self.gather_surplus(room)
            .or_else(|| self.shed_cursors(deficit_bytes, room))
            .map_or_else(|| self.rewrite_costliest(room), Step::Run)
    }

    /// Whether to wait for other reduces' final merges to end. They may leave so little memory that
    /// spilling would gain nothing, or that supplies would be copied to scratch although they need
    /// only a small part of the node.
    fn waits_for_other_readers(&self, needed_bytes: u64, room: &Room) -> bool {
        let is_worth_waiting = !room.is_oldest
            && needed_bytes <= room.work_ever / 4
            && self.idle.values().any(|shape| shape.is_supplied);
        room.last_unfair < needed_bytes && room.pinnable < self.policy.smallest_merge_bytes()
            || is_worth_waiting && room.pinnable < needed_bytes
    }

    /// How many more inputs are on disk than the final merge can read. Spilling makes room for a
    /// cursor at far less cost than a pass does, so memory limits the fan-in only once nothing is
    /// resident.
    fn surplus_runs(&self, room: &Room, slabs_bytes: u64) -> usize {
        let (policy, runs) = (&self.policy, self.by_size[DISK].len() + self.running[DISK]);
        let mut fan_in = policy.merge_factor;
        if runs > 2 && self.resident().next().is_none() {
            let [memory_bytes, disk_bytes] = [MEMORY, DISK].map(|side| {
                self.smallest(side).map(|id| policy.cursor_bytes(&self.idle[&id])).sum::<u64>()
            });
            let disk_bytes =
                disk_bytes + self.running[DISK] as u64 * policy.cursor_bytes(&policy.run_shape);
            let room_bytes =
                room.last.saturating_sub(policy.merge_bytes() + slabs_bytes + memory_bytes);
            fan_in = fan_in.min((room_bytes / disk_bytes.div_ceil(runs as u64)).max(2) as usize);
        }
        runs.saturating_sub(fan_in)
    }

    fn surplus_in_memory(&self) -> usize {
        self.by_size[MEMORY].len().saturating_sub(4 * self.policy.memory_fan_in)
    }

    /// Merges the smallest runs. Only the first pass is narrow, as in a k-ary Huffman plan.
    fn next_pass(&self, surplus: usize, room: &Room) -> Option<Plan> {
        if surplus == 0 || self.running[MEMORY] > 0 || self.running[DISK] >= self.policy.threads {
            return None;
        }
        let full_fan_in = self.pass_fan_in((room.work + self.working_bytes).max(room.work_floor));
        let fan_in = (surplus - 1) % (full_fan_in - 1) + 2;
        let inputs = self.smallest(DISK).take(fan_in);
        // Accept a narrower pass than planned only if no running plan will free memory.
        let least_fan_in = if self.is_running() { fan_in } else { 2 };
        self.merge(
            MergeKind::DiskToDisk,
            "runs outnumber the final merge's inputs",
            inputs,
            room.work,
        )
        .filter(|plan| plan.inputs.len() >= least_fan_in)
    }

    fn gather_surplus(&self, room: &Room) -> Option<Plan> {
        let fan_in = (self.surplus_in_memory() + 1).min(self.policy.memory_fan_in);
        self.merge(
            MergeKind::MemoryToMemory,
            "too many segments",
            self.smallest(MEMORY).take(fan_in),
            room.work,
        )
        .filter(|plan| plan.inputs.len() > 1)
    }

    /// Merges the smallest segments, as many as it takes for the cursors to cost `deficit_bytes`
    /// less.
    fn shed_cursors(&self, deficit_bytes: u64, room: &Room) -> Option<Plan> {
        let side =
            if self.by_size[MEMORY].len() > self.by_size[DISK].len() { MEMORY } else { DISK };
        let mut left_bytes = deficit_bytes + self.policy.cursor_bytes(&self.policy.run_shape);
        let inputs = self
            .smallest(side)
            .chain(self.smallest(1 - side))
            .take(self.policy.merge_factor)
            .enumerate()
            .map_while(|(taken, id)| {
                let before = left_bytes;
                left_bytes = before.saturating_sub(self.policy.cursor_bytes(&self.idle[&id]));
                (before > 0 || taken < 2).then_some(id)
            });
        let mut plan = self.merge(
            MergeKind::DiskToDisk,
            "the inputs' read buffers do not fit in memory",
            inputs,
            room.work,
        )?;
        if plan.inputs.iter().all(|id| !self.idle[id].on_disk) {
            plan.kind = MergeKind::MemoryToDisk;
        }
        (plan.inputs.len() > 1).then_some(plan)
    }

    /// The last resort, where no two cursors fit side by side: rewrites a segment as a run.
    fn rewrite_costliest(&self, room: &Room) -> Step {
        if let Some(plan) = self.spill(u64::MAX / 2, room) {
            return Step::Run(plan);
        }
        let costly = self.idle.iter().filter(|(_, shape)| shape.is_costly);
        let Some((&segment, shape)) =
            costly.max_by_key(|(_, shape)| self.policy.cursor_bytes(shape))
        else {
            return Step::Wait;
        };
        let size_bytes = self.policy.cursor_bytes(shape) + self.policy.run_merge_bytes();
        if size_bytes > room.work_ever {
            return Step::TooLarge { segment, size_bytes };
        }
        let work_bytes = size_bytes.max(room.work).min(room.work_unfair);
        self.merge(
            MergeKind::DiskToDisk,
            "the codec's state is large",
            [segment].into_iter(),
            work_bytes,
        )
        .map_or(Step::Wait, Step::Run)
    }
}
