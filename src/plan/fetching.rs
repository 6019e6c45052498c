//! What is worth doing while maps are still arriving.

use super::{DISK, MEMORY, MergeKind, Plan, Planner, Room};

impl Planner {
    pub(super) fn while_fetching(&self, room: &Room) -> Option<Plan> {
        self.pay_debt(room).or_else(|| self.gather_tiny(room)).or_else(|| self.merge_a_tier(room))
    }

    pub(super) fn pay_debt(&self, room: &Room) -> Option<Plan> {
        self.has_free_thread().then(|| self.spill(self.shortfall(room), room))?
    }

    fn has_free_thread(&self) -> bool {
        self.running[MEMORY] < self.policy.threads
    }

    /// Merges tiny segments in memory, so that they never pile up. Each would cost a later merge a
    /// search in every slab, for a few records.
    fn gather_tiny(&self, room: &Room) -> Option<Plan> {
        self.has_free_thread().then(|| self.gather(self.policy.memory_fan_in / 4, room))?
    }

    /// Merges the tiny segments in memory, if there are `least` or more and a copy of them fits.
    pub(super) fn gather(&self, least: usize, room: &Room) -> Option<Plan> {
        let tiny = self.by_size[MEMORY]
            .range(..(self.policy.tiny_bytes, 0))
            .take(self.policy.memory_fan_in);
        if self.tiny_segments < least.max(2)
            || tiny.clone().map(|(raw_bytes, _)| raw_bytes).sum::<u64>() > room.data / 2
        {
            return None;
        }
        self.merge(
            MergeKind::MemoryToMemory,
            "many tiny segments",
            tiny.map(|&(_, id)| id),
            room.work,
        )
        .filter(|plan| plan.inputs.len() > 1)
    }

    /// Merges some runs, once there are certainly too many for the final merge. The runs must be of
    /// similar size, or the same records would be rewritten again and again.
    fn merge_a_tier(&self, room: &Room) -> Option<Plan> {
        let runs = &self.by_size[DISK];
        let fan_in = self.pass_fan_in(room.work_floor);
        let surplus = (runs.len() + self.running[DISK])
            .saturating_sub(self.policy.final_fan_in(room, &self.policy.run_shape));
        if surplus + 1 < fan_in || self.running[DISK] >= self.policy.threads.div_ceil(2) {
            return None;
        }
        let first = runs
            .iter()
            .zip(runs.iter().skip(fan_in - 1))
            .position(|(least, most)| most.0 <= 3 * least.0)?;
        let plan = self.merge(
            MergeKind::DiskToDisk,
            "runs outnumber the fan-in",
            runs.iter().skip(first).take(fan_in).map(|&(_, id)| id),
            room.work,
        )?;
        (plan.inputs.len() > fan_in / 2).then_some(plan)
    }
}
