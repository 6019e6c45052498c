//! How much memory to free, and whether by a merge or by writing pages as they are.
//!
//! Segments go oldest first, since neighbours in time share pages.

use super::policy::WRITE_PAGES_MAX;
use super::{MergeKind, Plan, Planner, Room, SegmentId, Shape};

const REASON: &str = "memory is full";

impl Planner {
    /// The memory that the remaining maps will need, if they are like the maps so far.
    fn expected_bytes(&self) -> u64 {
        let maps_done = self.policy.maps - self.maps_left;
        (self.arrived_bytes / u64::from(maps_done.max(1))).saturating_mul(self.maps_left.into())
    }

    /// How much memory to free beyond what running plans will free. After the first spill, spills
    /// run ahead of the fetcher so that it need not wait. An estimate alone never starts the first.
    pub(super) fn shortfall(&self, room: &Room) -> u64 {
        let ahead =
            if self.has_spilled { self.expected_bytes().min(room.data_capacity / 4) } else { 0 };
        room.owed.max(ahead.saturating_sub(room.data)).saturating_sub(self.freeing_bytes)
    }

    /// Starts to free `needed_bytes` or more.
    pub(super) fn spill(&self, needed_bytes: u64, room: &Room) -> Option<Plan> {
        if needed_bytes == 0 {
            return None;
        }
        let (oldest, shape) = self.resident().next()?;
        if !self.goes_as_it_is(shape, room) {
            let batch_bytes = self.batch_bytes(needed_bytes, room);
            match self.merge_oldest(batch_bytes, room) {
                Some(plan) if plan.freed_bytes >= batch_bytes / 2 && plan.inputs.len() > 1 => {
                    return Some(plan);
                }
                // A short batch would make a short run. The running merge will give memory back.
                _ if self.is_running() => return None,
                Some(plan) if plan.inputs.len() > 1 || self.policy.has_combiner => {
                    return Some(plan);
                }
                _ => {}
            }
        }
        self.evict(oldest, needed_bytes, room)
    }

    pub(super) fn resident(&self) -> impl Iterator<Item = (SegmentId, &Shape)> {
        self.idle
            .iter()
            .filter(|(_, shape)| shape.resident_bytes > 0)
            .map(|(&id, shape)| (id, shape))
    }

    fn goes_as_it_is(&self, shape: &Shape, room: &Room) -> bool {
        let pages = shape.resident_bytes / self.policy.page_bytes;
        shape.on_disk || shape.is_supplied || self.policy.spills_as_it_is(pages, room)
    }

    /// How much to spill in one merge. Larger batches make fewer runs, but little more than the
    /// overflow should be spilled.
    fn batch_bytes(&self, needed_bytes: u64, room: &Room) -> u64 {
        let overflow_bytes = self.expected_bytes().saturating_sub(room.data + self.freeing_bytes);
        overflow_bytes.clamp(room.data_capacity / 16, room.data_capacity / 2).max(needed_bytes)
    }

    fn merge_oldest(&self, batch_bytes: u64, room: &Room) -> Option<Plan> {
        let sizes = self
            .resident()
            .filter(|(_, shape)| !self.goes_as_it_is(shape, room))
            .map(|(id, shape)| (id, shape.resident_bytes));
        let batch = enough_for(batch_bytes, sizes).take(4 * self.policy.memory_fan_in);
        self.merge(MergeKind::MemoryToDisk, REASON, batch, room.work)
    }

    /// Plans to write resident pages as they are: `needed_bytes`, plus enough to pay for the cursor
    /// that the segment will need once it is on disk.
    fn evict(&self, id: SegmentId, needed_bytes: u64, room: &Room) -> Option<Plan> {
        let page_bytes = self.policy.page_bytes;
        let pages = (room.work / page_bytes / 2).clamp(1, WRITE_PAGES_MAX);
        let wanted_bytes = (needed_bytes + self.policy.cursor_bytes(&self.policy.map_shape))
            .max(room.data_capacity / 64);
        (pages * page_bytes <= room.work).then(|| Plan {
            freed_bytes: wanted_bytes.min(self.idle[&id].resident_bytes),
            ..Self::copy(MergeKind::Evict, REASON, id, [0, pages])
        })
    }
}

/// Takes the segments up to and including the one with which their sizes reach `total_bytes`.
fn enough_for(
    mut total_bytes: u64,
    sizes: impl Iterator<Item = (SegmentId, u64)>,
) -> impl Iterator<Item = SegmentId> {
    sizes.map_while(move |(id, bytes)| {
        let is_needed = total_bytes > 0;
        total_bytes = total_bytes.saturating_sub(bytes);
        is_needed.then_some(id)
    })
}
