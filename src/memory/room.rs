//! What one reduce has free, and what it may plan for. Performs no I/O.

use super::holding::{Totals, Use};
use super::ledger::{Id, Ledger};

/// One reduce's view of the budget at one moment, in bytes. What is *due* to it need not be free:
/// it will be once the running passes have ended and larger reduces have spilled.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// Free for data.
    pub data: u64,
    /// Due for data, including the data that the reduce already holds.
    pub data_capacity: u64,
    /// Free for a pass now (`work`), and due for a pass (`work_due`).
    pub work: u64,
    pub work_due: u64,
    /// Due for a pass if the reduce may exceed its fair share (`work_unfair`), and on an empty node
    /// (`work_ever`).
    pub work_unfair: u64,
    pub work_ever: u64,
    /// The size that every job's smallest merge is checked to fit in.
    pub work_floor: u64,
    /// Due for the final merge, besides the reduce's data.
    pub last: u64,
    /// As `last`, if the reduce may exceed its fair share. `pinnable` is such a limit for the final
    /// merge and the reduce's data together.
    pub last_unfair: u64,
    pub pinnable: u64,
    /// Due for the final merge's cursors, if the reduce held no data.
    pub cursors: u64,
    /// How much of `last` the final merge may take beyond its minimum, to run faster.
    pub widening: u64,
    /// The largest record that can be assembled. Under a lowered budget, this can be less than the
    /// node's record limit.
    pub record: u64,
    /// How much the reduce must spill, for its own sake or another's.
    pub owed: u64,
    /// Whether some stream is waiting for a transit page.
    pub lacks_transit: bool,
    pub is_oldest: bool,
}

impl Ledger {
    pub fn room(&self, id: Id) -> Room {
        let (held, limits, shared_bytes) = (self.holdings[&id], &self.limits, self.shared_bytes());
        let others = self.totals.count(-1, &held, limits);
        let Totals { large_fillers, large_readers, small_bytes, .. } = others;
        let (floor, [_, pass_reserve, _]) =
            (limits.merge_floor_bytes as i64, limits.reserves(self.memory_bytes));

        // A reduce's data and final merge may have an equal share, or all that others leave unused.
        let (sharers, small_bytes) = match limits.divides_evenly {
            true => (self.holdings.len() as i64, 0),
            false => (large_fillers + large_readers + 1, small_bytes),
        };
        let share = (shared_bytes - self.headroom() - small_bytes) / sharers;
        let unused = shared_bytes
            - self.headroom()
            - others.held.data
            - others.held.pinned
            - self.floors(large_fillers);
        let unused = if limits.divides_evenly { unused.min(held.data + floor) } else { unused };
        let unpinned = self.unpinned_beside(&others);
        let pinnable = self.pinnable_of(id, unpinned);
        let due = share.max(unused).max(floor).min(pinnable);

        let floors = self.floors(large_fillers + 1);
        let data_capacity = (share - floors / sharers)
            .max(if limits.divides_evenly { 0 } else { held.data + self.ample(large_fillers + 1) })
            .min(unpinned - held.pinned - floors - self.headroom())
            .max(limits.data_floor_bytes() as i64);
        // Cursors cannot be spilled, so they leave room for a small merge in every other share.
        let others_bytes =
            (limits.shares as i64 - 1 - large_readers).max(0) * limits.smallest_merge_bytes as i64;
        let cursors =
            (unpinned - self.headroom() - if limits.divides_evenly { 0 } else { others_bytes })
                .max(floor)
                - held.pinned;
        let own = held.data + held.pinned;
        let work_unfair = unpinned + pass_reserve - held.pinned - held.pass;
        let work_due = ((due - own - held.transit).max(floor) - held.pass).min(work_unfair);
        let is_shared = limits.reduces_max > 1 && !limits.divides_evenly;
        let bytes = |bytes: i64| bytes.max(0) as u64;
        Room {
            data: bytes(self.free_for(id, Use::Data)),
            data_capacity: bytes(data_capacity),
            work: bytes(work_due.min(self.free_for(id, Use::Pass))),
            work_due: bytes(work_due),
            work_unfair: bytes(work_unfair),
            work_ever: bytes(shared_bytes + pass_reserve),
            work_floor: limits.merge_floor_bytes,
            last: bytes(cursors.min(due - own)),
            last_unfair: bytes(cursors.min(pinnable - own)),
            pinnable: bytes(pinnable - held.pinned),
            cursors: bytes(cursors),
            is_oldest: self.holdings.keys().next() == Some(&id),
            widening: bytes(if is_shared {
                unpinned / 3 / (large_readers + 1).pow(2)
            } else {
                shared_bytes / limits.shares as i64
            }),
            record: limits.record_bytes_in(self.memory_bytes)
                + bytes(shared_bytes - self.totals.held.pinned - self.totals.settled_data),
            owed: self.debts().find(|(debtor, _)| *debtor == id).map_or(0, |(_, debt)| debt),
            lacks_transit: self.is_wanted(Use::Transit),
        }
    }
}
