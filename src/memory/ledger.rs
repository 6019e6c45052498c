//! Counts who holds how much of the budget, and says who must spill. Performs no I/O and never
//! waits.
//!
//! ```text
//! │ long records │ a spill │ transit │ data and final merges ──►     │ floors │ headroom │
//! ╰─── reserves, shared by all ─────╯                                 ╰─ left by large reduces ─╯
//! ```
//!
//! No reduce has a fixed share, and only the oldest has memory kept for it. Progress rests on three
//! rules:
//! 1. The reserves are never lent, so some data can always be received and spilled.
//! 2. A task that lacks memory registers a want. The reduces with the most data *owe* it and spill.
//! 3. A final merge *pins* its memory: no spill can free it. Later reduces never pin what the
//!    oldest needs for its own final merge.

use std::collections::{BTreeMap, BTreeSet};

use super::Limits;
use super::holding::{Holding, State, Totals, Use};

/// Reduces are numbered as they are admitted, so a lower number is older.
pub(super) type Id = u64;

/// A reduce's tasks and queues are outside the budget, so a node counts as full once it has one
/// reduce for every this many bytes of budget.
const BYTES_FOR_EACH_REDUCE: u64 = 64 << 10;

/// The most reduces that are asked to spill at once.
const DEBTORS_MAX: usize = 32;

#[derive(Debug)]
pub(super) struct Ledger {
    pub(super) limits: Limits,
    pub(super) memory_bytes: u64,
    /// The bound that the charges are known to be under. After the budget is lowered, this stays at
    /// the old value until enough has been freed.
    ceiling_bytes: u64,
    pub(super) holdings: BTreeMap<Id, Holding>,
    pub(super) totals: Totals,
    /// The reduces that can spill, ordered by their bytes of data.
    spillable: BTreeSet<(i64, Id)>,
    /// The bytes that tasks are waiting for, indexed by `Use`.
    wanted: [i64; Use::COUNT],
    admitted: u64,
    peak_bytes: u64,
}

impl Ledger {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            memory_bytes: limits.memory_bytes,
            ceiling_bytes: limits.memory_bytes,
            holdings: BTreeMap::new(),
            totals: Totals::default(),
            spillable: BTreeSet::new(),
            wanted: [0; Use::COUNT],
            admitted: 0,
            peak_bytes: 0,
        }
    }

    /// Admits a reduce, unless `reduces_max` are already running.
    pub fn open(&mut self) -> Option<Id> {
        (self.holdings.len() < self.limits.reduces_max).then(|| {
            self.admitted += 1;
            self.holdings.insert(self.admitted, Holding::default());
            self.admitted
        })
    }

    pub fn close(&mut self, id: Id) {
        let held = self.holdings.remove(&id).expect("the reduce is open");
        assert_eq!(held.total(), 0, "a charge outlived its account");
        self.totals = self.totals.count(-1, &held, &self.limits);
    }

    /// Whether a new reduce would exceed the limit on reduces, or would have to wait for memory
    /// that final merges hold.
    pub fn is_full(&self) -> bool {
        let reduces_max =
            ((self.memory_bytes / BYTES_FOR_EACH_REDUCE) as usize).max(self.limits.shares);
        self.holdings.len() >= reduces_max.min(self.limits.reduces_max)
            || self.unpinned_beside(&self.totals) - self.kept_for_oldest(None)
                < self.limits.data_floor_bytes() as i64
    }

    /// The bytes charged now, and their peak.
    pub fn used_bytes(&self) -> (u64, u64) {
        (self.totals.held.total() as u64, self.peak_bytes)
    }

    pub fn set_memory(&mut self, memory_bytes: u64) {
        (self.memory_bytes, self.ceiling_bytes) =
            (memory_bytes, self.ceiling_bytes.max(memory_bytes));
    }

    pub fn is_shrinking(&self) -> bool {
        self.ceiling_bytes > self.memory_bytes
    }

    /// Returns true once for each lowered budget, when the charges first fit in it.
    pub fn finish_shrinking(&mut self) -> bool {
        let has_shrunk = self.is_shrinking() && self.free() >= 0;
        self.ceiling_bytes = if has_shrunk { self.memory_bytes } else { self.ceiling_bytes };
        has_shrunk
    }

    pub fn try_charge(&mut self, id: Id, kind: Use, bytes: u64) -> bool {
        let is_free =
            bytes == 0 || i64::try_from(bytes).is_ok_and(|bytes| bytes <= self.free_for(id, kind));
        if is_free {
            self.change(id, |held| *held.of(kind) += bytes as i64);
        }
        is_free
    }

    /// Changes what a reduce holds, whether or not the memory is free.
    pub fn change(&mut self, id: Id, change: impl FnOnce(&mut Holding)) {
        let held = self.holdings.get_mut(&id).expect("the reduce is open");
        let (before, limits) = (*held, &self.limits);
        change(held);
        self.totals = self.totals.count(-1, &before, limits).count(1, held, limits);
        if (before.data, before.state) != (held.data, held.state) {
            self.spillable.remove(&(before.data, id));
            self.spillable.extend(held.can_spill().then_some((held.data, id)));
        }
        self.peak_bytes = self.peak_bytes.max(self.totals.held.total() as u64);
        assert!(self.used_bytes().0 + self.limits.outside_bytes <= self.ceiling_bytes);
    }

    pub fn wanted(&mut self, kind: Use) -> &mut i64 {
        &mut self.wanted[kind as usize]
    }

    pub fn is_wanted(&self, kind: Use) -> bool {
        self.wanted[kind as usize] > 0
    }

    pub fn has_waiters(&self) -> bool {
        self.wanted != [0; Use::COUNT]
    }

    /// The reduces that must spill, and how many bytes each. Those with the most data come first,
    /// until the shortfall is covered.
    pub fn debts(&self) -> impl Iterator<Item = (Id, u64)> {
        // Large reduces also spill to keep three quarters of the headroom free.
        let keeps_headroom = self.limits.can_spill && self.limits.reduces_max > 1;
        let (mut needed, mut desired) =
            (self.missing(), i64::from(keeps_headroom) * -(self.ample(0) + self.headroom() / 4));
        let large_data = (self.most_data(None) / 2).max(self.limits.data_floor_bytes() as i64);
        self.spillable.iter().rev().take(DEBTORS_MAX).map_while(move |&(data, id)| {
            let debt = needed.max(if data > large_data { desired } else { 0 }).min(data);
            (debt > 0).then(|| {
                // A final merge may have little that it can spill, so its debt does not count
                // towards the shortfall.
                needed -= if self.holdings[&id].state == State::Filling { debt } else { 0 };
                desired -= debt;
                (id, debt as u64)
            })
        })
    }

    /// The bytes that must be spilled to satisfy the waiting tasks, or to fit a lowered budget.
    fn missing(&self) -> i64 {
        let (free, wanted) = (self.free(), |kind: Use| self.wanted[kind as usize]);
        let lacks = |wanted: i64, free: i64| if wanted > 0 { wanted - free } else { 0 };
        let [record, pass, transit] = self.unused_reserves();
        let lacking = [
            lacks(wanted(Use::Data), self.ample_now(1)),
            lacks(wanted(Use::FirstData) + wanted(Use::Inbox) + wanted(Use::Pinned), free),
            lacks(wanted(Use::Pass), free + pass),
            lacks(wanted(Use::Transit) - transit, free),
            lacks(wanted(Use::Record) - (record - self.record_reserve_of_oldest()).max(0), free),
        ];
        lacking.into_iter().fold(if self.limits.can_spill { -free } else { 0 }, i64::max)
    }

    pub(super) fn free_for(&self, id: Id, kind: Use) -> i64 {
        let free = self.free_in_budget_for(id, kind);
        if self.is_shrinking() { free.max(self.free_in_old_budget_for(id, kind)) } else { free }
    }

    /// What a small reduce may take while large ones spill to meet a lowered budget, so that it need
    /// not wait for them. It is no more than will be free once they have spilled.
    fn free_in_old_budget_for(&self, id: Id, kind: Use) -> i64 {
        let (held, limits) = (&self.holdings[&id], &self.limits);
        let unpinned = self.unpinned_beside(&self.totals);
        let (for_one, for_all) = match kind {
            Use::Data | Use::FirstData => {
                (limits.small_reduce_bytes(), unpinned - self.totals.small_bytes)
            }
            Use::Pinned => (
                limits.small_reduce_bytes() + limits.smallest_merge_bytes,
                self.pinnable_of(id, unpinned + held.pinned) - held.pinned - held.data,
            ),
            _ => return 0,
        };
        self.free_in(self.ceiling_bytes).min(for_one as i64 - held.data - held.pinned).min(for_all)
    }

    fn free_in_budget_for(&self, id: Id, kind: Use) -> i64 {
        let (held, free, limits) = (&self.holdings[&id], self.free(), &self.limits);
        let (data_floor, [record, pass, transit]) =
            (limits.data_floor_bytes() as i64, self.unused_reserves());
        match kind {
            Use::Data | Use::SpareData => {
                let waiting = data_floor + self.wanted[Use::Data as usize];
                let ample = self.ample_now(1) - if kind == Use::Data { 0 } else { waiting };
                // A reduce may take memory at once if a much larger reduce can spill afterwards.
                let minor =
                    (self.most_data(Some(id)) / 2 - held.data).min(free - self.headroom() / 2);
                ample.max(minor).max(free.min(data_floor - held.data))
            }
            Use::FirstData => free,
            // A fetch holds transit and inbox pages while it waits for data pages, so neither kind
            // may take all the memory. Beyond their reserve, transit pages take at most half of
            // what is unpinned. Inboxes leave the data floor.
            Use::Transit => {
                transit + free.min(self.unpinned() / 2 - self.totals.held.transit).max(0)
            }
            Use::Inbox => free.min(self.unpinned() - data_floor),
            // While the budget is being lowered, a spill may still use the old budget.
            Use::Pass => {
                let floor = limits.merge_floor_bytes as i64 - self.totals.held.pass;
                (free + pass).max(floor.min(self.free_in(self.ceiling_bytes) + pass))
            }
            Use::Pinned => free.min(self.pinnable(id) - held.pinned - held.data),
            Use::Record => {
                let is_oldest = self.holdings.keys().next() == Some(&id);
                let not_ours = if is_oldest { 0 } else { self.record_reserve_of_oldest() };
                (record - not_ours).max(0) + free.max(0)
            }
        }
    }

    /// The unused part of the record reserve that only the oldest reduce may take.
    fn record_reserve_of_oldest(&self) -> i64 {
        let limits = &self.limits;
        let reserve = (limits.record_reserves - 1) * limits.record_bytes_in(self.memory_bytes);
        (reserve as i64 - self.holdings.values().next().map_or(0, |held| held.record)).max(0)
    }

    /// The bytes that are neither held nor reserved. Negative only under a lowered budget.
    pub(super) fn free(&self) -> i64 {
        self.free_in(self.memory_bytes)
    }

    fn free_in(&self, memory_bytes: u64) -> i64 {
        let (held, [record, pass, transit]) =
            (self.totals.held, self.limits.reserves(memory_bytes));
        (memory_bytes - self.limits.outside_bytes) as i64
            - (held.data + held.pinned)
            - (held.record.max(record) + held.pass.max(pass) + held.transit.max(transit))
    }

    fn unused_reserves(&self) -> [i64; 3] {
        let (held, [record, pass, transit]) =
            (self.totals.held, self.limits.reserves(self.memory_bytes));
        [record - held.record, pass - held.pass, transit - held.transit].map(|bytes| bytes.max(0))
    }

    /// The bytes that are free on an empty node.
    pub(super) fn shared_bytes(&self) -> i64 {
        self.limits.shared_bytes(self.memory_bytes)
    }

    fn unpinned(&self) -> i64 {
        self.unpinned_beside(&self.totals) - self.totals.reading_data
    }

    /// The bytes that would be left once the reduces summed in `others` had spilled all they can.
    pub(super) fn unpinned_beside(&self, others: &Totals) -> i64 {
        let [record_reserve, ..] = self.limits.reserves(self.memory_bytes);
        self.shared_bytes()
            - others.held.pinned
            - others.settled_data
            - (others.held.record - record_reserve).max(0)
    }

    /// The bytes that large reduces leave free, so that a small reduce need not wait for a spill.
    pub(super) fn headroom(&self) -> i64 {
        if self.limits.reduces_max > 1 { self.memory_bytes as i64 / 32 } else { 0 }
    }

    /// What large reduces leave free for their own merges and transit pages, beyond the reserves.
    pub(super) fn floors(&self, fillers: i64) -> i64 {
        let [_, pass, transit] = self.limits.reserves(self.memory_bytes);
        let fillers = fillers.min(self.limits.shares as i64);
        (fillers * self.limits.work_floor_bytes() as i64 - pass - transit).max(0)
    }

    /// The bytes free for a large reduce's data once the running passes have ended, assuming that
    /// at least `fillers_min` large reduces are taking in data.
    pub(super) fn ample(&self, fillers_min: i64) -> i64 {
        let Totals { held, large_fillers, .. } = self.totals;
        self.shared_bytes()
            - held.data
            - held.pinned
            - self.floors(large_fillers.max(fillers_min))
            - self.headroom()
    }

    /// As `ample`, but limited to what is free now, and less what merges are waiting for.
    fn ample_now(&self, fillers_min: i64) -> i64 {
        let wanted = self.wanted[Use::Pinned as usize] + self.wanted[Use::Pass as usize];
        self.ample(fillers_min).min(self.free() - self.headroom()) - wanted
    }

    fn most_data(&self, except: Option<Id>) -> i64 {
        self.spillable.iter().rev().find(|(_, id)| Some(*id) != except).map_or(0, |(data, _)| *data)
    }

    /// The bytes that reduce `id` must leave unpinned for the oldest reduce's final merge.
    fn kept_for_oldest(&self, id: Option<Id>) -> i64 {
        let oldest = self.holdings.first_key_value().filter(|(oldest, _)| Some(**oldest) != id);
        oldest.map_or(0, |(_, held)| (self.limits.merge_floor_bytes as i64 - held.kept()).max(0))
    }

    /// The most that a reduce's final merge may hold now, its data included.
    pub(super) fn pinnable(&self, id: Id) -> i64 {
        self.pinnable_of(id, self.unpinned() + self.holdings[&id].kept())
    }

    /// As `pinnable`, given that the other final merges leave `unpinned` bytes. The result holds
    /// some of those back for the oldest reduce and for later final merges.
    pub(super) fn pinnable_of(&self, id: Id, unpinned: i64) -> i64 {
        let unpinned = unpinned - self.kept_for_oldest(Some(id));
        let readers = self.totals.readers + i64::from(self.holdings[&id].state == State::Filling);
        let is_last = readers as usize >= self.limits.reduces_max;
        let left = if is_last {
            0
        } else {
            (self.headroom() + self.limits.smallest_merge_bytes as i64).min(unpinned / 2)
        };
        (unpinned - left).max(unpinned.min(self.limits.merge_floor_bytes as i64))
    }

    /// How much must be free before a reduce can pin `bytes`.
    pub fn needed_to_pin(&self, id: Id, bytes: u64) -> u64 {
        let (held, pinnable) = (&self.holdings[&id], self.pinnable(id));
        let left = self.unpinned() + held.kept() - pinnable;
        bytes
            + if held.data + held.pinned + bytes as i64 > pinnable { left.max(0) as u64 } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A node of 64 MiB, and a reduce that has taken all the data that it may.
    fn with_a_hoarder() -> (Ledger, Id) {
        let limits = Limits::new(64 * MIB, 8, 2, None, 1 << 16).unwrap().admitting(None);
        let mut ledger = Ledger::new(limits);
        let hoarder = ledger.open().unwrap();
        assert!(ledger.try_charge(hoarder, Use::Data, ledger.room(hoarder).data));
        (ledger, hoarder)
    }

    #[test]
    fn a_lone_reduce_has_three_quarters_however_many_are_idle() {
        let (mut ledger, hoarder) = with_a_hoarder();
        let alone = ledger.room(hoarder);
        (0..5000).for_each(|_| _ = ledger.open().unwrap());
        assert!(ledger.used_bytes().0 > 48 * MIB);
        assert_eq!(
            (ledger.room(hoarder).data_capacity, ledger.debts().count()),
            (alone.data_capacity, 0)
        );
    }

    #[test]
    fn small_reduces_take_the_headroom_and_the_largest_restores_it() {
        let (mut ledger, hoarder) = with_a_hoarder();
        for number in 1..=100 {
            let small = ledger.open().unwrap();
            assert!(ledger.try_charge(small, Use::Data, 10_000));
            let debt = (number * 10_000u64).checked_sub(ledger.headroom() as u64 / 4);
            assert_eq!(
                Vec::from_iter(ledger.debts()),
                Vec::from_iter(debt.map(|debt| (hoarder, debt)))
            );
        }
        assert!(!ledger.try_charge(hoarder, Use::Data, 1));
    }

    #[test]
    fn later_readers_leave_the_oldest_its_final_merge() {
        let (mut ledger, oldest) = with_a_hoarder();
        ledger.change(oldest, |held| held.data = 0);
        while !ledger.is_full() {
            let later = ledger.open().unwrap();
            assert!(ledger.try_charge(later, Use::Pinned, ledger.room(later).last));
            ledger.change(later, |held| held.state = State::Settled);
        }
        assert!(ledger.try_charge(oldest, Use::Pinned, ledger.limits.merge_floor_bytes));
    }

    #[test]
    fn with_a_limit_on_reduces_the_oldest_always_has_room_for_a_record() {
        let mut ledger = Ledger::new(Limits::new(64 * MIB, 3, 1, None, 1 << 16).unwrap());
        let [first, second, third] = [(); 3].map(|()| ledger.open().unwrap());
        assert!(ledger.try_charge(first, Use::Pass, ledger.free_for(first, Use::Pass) as u64));
        assert!(ledger.try_charge(third, Use::Record, 8 * MIB));
        assert!(!ledger.try_charge(second, Use::Record, 1));
        assert!(ledger.try_charge(first, Use::Record, 8 * MIB));
    }

    #[test]
    fn data_is_spilled_for_a_record_that_cannot_have_the_reserve_of_the_oldest() {
        let mut ledger = Ledger::new(Limits::new(64 * MIB, 3, 1, None, 1 << 16).unwrap());
        let [_, second, third] = [(); 3].map(|()| ledger.open().unwrap());
        assert!(ledger.try_charge(second, Use::Record, 8 * MIB));
        assert!(ledger.try_charge(third, Use::FirstData, ledger.free() as u64));
        assert!(!ledger.try_charge(third, Use::Record, 8 * MIB));
        *ledger.wanted(Use::Record) += 8 * MIB as i64;
        assert_eq!(ledger.missing(), 8 * MIB as i64);
    }

    #[test]
    fn small_reduces_need_not_wait_for_a_lowered_budget_and_cannot_keep_it_from_being_met() {
        let (mut ledger, hoarder) = with_a_hoarder();
        ledger.change(hoarder, |held| held.state = State::Reading);
        ledger.set_memory(24 * MIB);
        let small = ledger.open().unwrap();
        assert!(ledger.try_charge(small, Use::Data, 10_000));
        assert!(ledger.try_charge(small, Use::Pinned, 100_000));
        assert!(!ledger.try_charge(small, Use::Pinned, 4 * MIB));
        while !ledger.finish_shrinking() {
            let spilled = ledger.holdings[&hoarder].data.min(MIB as i64);
            assert!(spilled > 0, "small reduces alone exceed the budget");
            ledger.change(hoarder, |held| held.data -= spilled);
            while let Some(next) = ledger.open()
                && ledger.try_charge(next, Use::Data, 10_000)
            {}
        }
    }

    #[test]
    fn a_lowered_budget_is_owed_and_can_be_spilled_for() {
        let (mut ledger, hoarder) = with_a_hoarder();
        ledger.set_memory(24 * MIB);
        assert!(!ledger.finish_shrinking() && !ledger.try_charge(hoarder, Use::FirstData, 1));
        let room = ledger.room(hoarder);
        assert_eq!(room.work, ledger.limits.merge_floor_bytes);
        ledger.change(hoarder, |held| held.data -= room.owed as i64);
        assert!(ledger.finish_shrinking() && ledger.used_bytes().0 > 16 * MIB);
    }
}
