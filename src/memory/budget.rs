//! Shares the ledger and the arena between threads, and wakes whoever waits for them.
//!
//! A waiter starts listening, then looks at the ledger, then sleeps, so no change is missed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use event_listener::{Event, EventListener};
use futures_channel::oneshot;
use parking_lot::{Mutex, MutexGuard};

use super::arena::{Arena, Frame};
use super::holding::{self, Use};
use super::ledger::{Id, Ledger};
use super::{Limits, Room};
use crate::error::{Error, Result};
use crate::report::MemoryUse;

/// A node's memory.
pub(crate) struct Budget {
    limits: Limits,
    pub(crate) arena: Arc<Arena>,
    state: Mutex<State>,
    /// Notified whenever a waiting task may be able to proceed.
    changed: Event,
}

struct State {
    ledger: Ledger,
    /// The part of all charges that is spent outside the arena.
    heap_bytes: u64,
    queue: VecDeque<oneshot::Sender<Account>>,
    /// Each reduce's [`Account::owes`].
    debtors: BTreeMap<Id, Arc<Event>>,
}

impl Budget {
    /// `on_unused` is called when there may be pages or scratch space to give back. It must not
    /// block.
    pub fn new(limits: Limits, on_unused: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let arena = Arena::new(limits.page_bytes as usize, on_unused);
        arena.grow_to(limits.memory_bytes as usize)?;
        let (heap_bytes, queue, debtors) = Default::default();
        let state = Mutex::new(State { ledger: Ledger::new(limits), heap_bytes, queue, debtors });
        Ok(Arc::new(Self { limits, arena, state, changed: Event::new() }))
    }

    /// Queues a reduce for an account. Accounts are granted in call order, and at once unless the
    /// number of concurrent reduces is limited.
    pub fn admit(self: &Arc<Self>) -> oneshot::Receiver<Account> {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().queue.push_back(sender);
        self.admit_next();
        receiver
    }

    /// As [`admit`](Self::admit), unless the node is full.
    pub fn try_admit(self: &Arc<Self>) -> Result<oneshot::Receiver<Account>> {
        let mut state = self.state.lock();
        let account =
            (!state.is_full()).then(|| self.open(&mut state)).flatten().ok_or(Error::Full)?;
        drop(state);
        let (sender, receiver) = oneshot::channel();
        _ = sender.send(account);
        Ok(receiver)
    }

    /// Completes once [`try_admit`](Self::try_admit) would succeed.
    pub async fn room(&self) {
        self.until(|state| !state.is_full()).await;
    }

    pub fn memory_bytes(&self) -> u64 {
        self.state.lock().ledger.memory_bytes
    }

    pub fn set_memory(&self, memory_bytes: u64) -> Result<()> {
        self.limits.check_memory(memory_bytes)?;
        self.arena.grow_to(memory_bytes as usize)?;
        self.update(|state| (state.ledger.set_memory(memory_bytes), true));
        Ok(())
    }

    /// Completes once the charges and the resident pages fit in the budget.
    pub async fn shrunk(&self) {
        self.until(|state| !state.ledger.is_shrinking()).await;
    }

    /// Dumps the ledger, for the report of a failed simulation.
    #[cfg(all(test, feature = "net"))]
    pub fn describe(&self) -> String {
        format!("{:?}", self.state.lock().ledger)
    }

    pub fn usage(&self) -> MemoryUse {
        let state = self.state.lock();
        let (used_bytes, peak_bytes) = state.ledger.used_bytes();
        let pages_in_use = self.arena.frames_in_use() as u64;
        let pages =
            (state.ledger.memory_bytes - self.limits.outside_bytes) / self.limits.page_bytes;
        MemoryUse {
            used_bytes,
            peak_bytes,
            pages_in_use,
            pages_free: pages.saturating_sub(pages_in_use),
            reduces_running: state.debtors.len(),
            reduces_queued: state.queue.iter().filter(|waiter| !waiter.is_canceled()).count(),
        }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    fn admit_next(self: &Arc<Self>) {
        loop {
            let mut state = self.state.lock();
            while state.queue.front().is_some_and(oneshot::Sender::is_canceled) {
                state.queue.pop_front();
            }
            let Some(account) = (!state.queue.is_empty()).then(|| self.open(&mut state)).flatten()
            else {
                return;
            };
            let waiter = state.queue.pop_front().expect("the queue is not empty");
            drop(state);
            // If the waiter has just gone, the account is dropped again.
            _ = waiter.send(account);
        }
    }

    fn open(self: &Arc<Self>, state: &mut State) -> Option<Account> {
        let (id, owes) = (state.ledger.open()?, Arc::new(Event::new()));
        state.debtors.insert(id, Arc::clone(&owes));
        Some(Account(Arc::new(Entry { budget: Arc::clone(self), id, owes })))
    }

    /// Applies `change`, then wakes the reduces that must spill. `change` also returns whether to
    /// wake the tasks that wait for memory.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> (T, bool)) -> T {
        let mut state = self.state.lock();
        let (output, concerns_waiters) = change(&mut state);
        self.announce(state, concerns_waiters);
        output
    }

    /// Releases the lock, then wakes the reduces that must spill and, if `concerns_waiters`, the
    /// tasks that wait for memory.
    fn announce(&self, mut state: MutexGuard<'_, State>, concerns_waiters: bool) {
        let has_shrunk = state.ledger.finish_shrinking();
        let debtors: Vec<_> =
            state.ledger.debts().map(|(id, _)| Arc::clone(&state.debtors[&id])).collect();
        // Final merges can keep a lowered budget from being met after everything else has spilled.
        if has_shrunk || state.ledger.is_shrinking() && debtors.is_empty() {
            self.fit_arena(&state);
        }
        drop(state);
        debtors.iter().for_each(|owes| _ = owes.notify(usize::MAX));
        if concerns_waiters {
            self.changed.notify(usize::MAX);
        }
    }

    /// Returns free pages to the kernel until the arena and the heap together fit in the budget.
    fn fit_arena(&self, state: &State) {
        let bytes = state.ledger.memory_bytes - self.limits.outside_bytes;
        self.arena.shrink_to(bytes.saturating_sub(state.heap_bytes) as usize);
    }
}

impl State {
    fn is_full(&self) -> bool {
        self.ledger.is_full() || self.queue.iter().any(|waiter| !waiter.is_canceled())
    }
}

/// One admitted reduce's claim on the budget. The account closes when its last clone and its last
/// charge are dropped.
#[derive(Clone)]
pub(crate) struct Account(Arc<Entry>);

struct Entry {
    budget: Arc<Budget>,
    id: Id,
    owes: Arc<Event>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.budget.update(|state| {
            state.debtors.remove(&self.id);
            (state.ledger.close(self.id), true)
        });
        self.budget.admit_next();
        self.budget.arena.note_unused();
    }
}

impl Account {
    pub fn limits(&self) -> &Limits {
        &self.0.budget.limits
    }

    pub fn room(&self) -> Room {
        self.0.budget.state.lock().ledger.room(self.0.id)
    }

    /// Completes when memory has been released, or what is due to a reduce may have changed.
    pub fn changed(&self) -> EventListener {
        self.0.budget.changed.listen()
    }

    /// Completes at any change that leaves this reduce [owing](Room::owed) memory.
    pub fn owes(&self) -> EventListener {
        self.0.owes.listen()
    }

    /// Charges for `pages` pages and `heap_bytes` of heap, if that much is free.
    pub fn try_charge(&self, kind: Use, pages: u64, heap_bytes: u64) -> Option<Charge> {
        self.try_charge_and(kind, pages, heap_bytes, None)
    }

    pub fn try_data(&self, pages: u64) -> Option<Charge> {
        self.try_charge(Use::Data, pages, 0)
    }

    /// Charges for the final merge. On failure, returns the bytes to pass to [`want`](Self::want).
    pub fn try_start_reading(&self, pages: u64, heap_bytes: u64) -> Result<Charge, u64> {
        self.try_charge_and(Use::Pinned, pages, heap_bytes, Some(holding::State::Reading))
            .ok_or_else(|| {
                let bytes = pages * self.limits().page_bytes + heap_bytes;
                self.0.budget.state.lock().ledger.needed_to_pin(self.0.id, bytes)
            })
    }

    /// Records that the final merge has nothing left to spill.
    pub fn settle(&self) {
        self.0.budget.update(|State { ledger, .. }| {
            ledger.change(self.0.id, |held| held.state = holding::State::Settled);
            ((), ledger.has_waiters())
        });
    }

    /// Waits until `pages` can be charged. Meanwhile, reduces are asked to spill to make room.
    pub async fn charge(&self, kind: Use, pages: u64) -> Charge {
        let charge = self.wait(pages, |_| Some(kind)).await;
        charge.expect("it never gives up")
    }

    /// As [`charge`](Self::charge), for data. Gives up as soon as `worth_waiting` returns false.
    pub async fn data(&self, pages: u64, worth_waiting: impl Fn(&Room) -> bool) -> Option<Charge> {
        if let Some(charge) = self.try_data(pages) {
            return Some(charge);
        }
        let kind = |bytes: u64| {
            let data = self.0.budget.state.lock().ledger.holdings[&self.0.id].data as u64;
            let is_first = data + bytes <= self.limits().data_floor_bytes();
            worth_waiting(&self.room()).then_some(if is_first { Use::FirstData } else { Use::Data })
        };
        self.wait(pages, kind).await
    }

    /// Registers in `want` that the caller waits for `bytes` of `kind`, replacing any earlier
    /// request.
    pub fn want(&self, want: &mut Option<Want>, kind: Use, bytes: u64) {
        if want.as_ref().is_none_or(|want| (want.kind, want.bytes) != (kind, bytes)) {
            let new = Want { account: self.clone(), kind, bytes };
            new.count(1);
            *want = Some(new);
        }
    }

    async fn wait(&self, pages: u64, kind: impl Fn(u64) -> Option<Use>) -> Option<Charge> {
        let (bytes, mut want, mut changed) = (pages * self.limits().page_bytes, None, None);
        loop {
            let kind = kind(bytes)?;
            if let Some(charge) = self.try_charge(kind, pages, 0) {
                return Some(charge);
            }
            if let Some(changed) = changed.take() {
                self.want(&mut want, kind, bytes);
                changed.await;
            }
            changed = Some(self.changed());
        }
    }

    fn try_charge_and(
        &self,
        kind: Use,
        pages: u64,
        heap_bytes: u64,
        next: Option<holding::State>,
    ) -> Option<Charge> {
        let (Entry { budget, id, .. }, page_bytes) = (&*self.0, self.limits().page_bytes);
        let bytes = pages.saturating_mul(page_bytes).saturating_add(heap_bytes);
        let mut state = budget.state.lock();
        // A refused charge wakes nobody: a reduce that owes memory would wake, retry and be refused
        // in a loop.
        if !state.ledger.try_charge(*id, kind, bytes) {
            return None;
        }
        next.into_iter().for_each(|next| state.ledger.change(*id, |held| held.state = next));
        state.heap_bytes += heap_bytes;
        if heap_bytes > 0 {
            budget.fit_arena(&state);
        }
        let concerns_waiters =
            matches!(kind, Use::Pinned | Use::Inbox | Use::Record) && state.ledger.has_waiters();
        budget.announce(state, concerns_waiters);
        Some(Charge { account: self.clone(), kind, bytes, heap_bytes })
    }

    /// The caller must hold a charge for the frame.
    pub(super) fn take_frame(&self) -> Frame {
        self.0.budget.arena.take()
    }
}

/// A request for memory that is not free. The ledger counts it until it is dropped.
pub(crate) struct Want {
    account: Account,
    kind: Use,
    bytes: u64,
}

impl Want {
    fn count(&self, sign: i64) {
        self.account.0.budget.update(|State { ledger, .. }| {
            let concerns_waiters = match self.kind {
                Use::Transit => !ledger.is_wanted(Use::Transit),
                Use::Pinned | Use::Pass => sign < 0 && ledger.is_wanted(Use::Data),
                _ => false,
            };
            (*ledger.wanted(self.kind) += sign * self.bytes as i64, concerns_waiters)
        });
    }
}

impl Drop for Want {
    fn drop(&mut self) {
        self.count(-1);
    }
}

/// Bytes of the budget, held until this is dropped. Drop it after the memory that it pays for.
pub(crate) struct Charge {
    account: Account,
    kind: Use,
    bytes: u64,
    heap_bytes: u64,
}

impl Charge {
    /// The pages that this charge pays for.
    pub fn pages(&self) -> u64 {
        (self.bytes - self.heap_bytes) / self.account.limits().page_bytes
    }

    /// Moves `pages` pages and `heap_bytes` of heap into a charge of their own.
    pub fn split(&mut self, pages: u64, heap_bytes: u64) -> Self {
        assert!(
            pages <= self.pages() && heap_bytes <= self.heap_bytes,
            "a split takes more than was planned"
        );
        let bytes = pages * self.account.limits().page_bytes + heap_bytes;
        self.bytes -= bytes;
        self.heap_bytes -= heap_bytes;
        Self { account: self.account.clone(), kind: self.kind, bytes, heap_bytes }
    }

    /// Adds another charge of the same account to this one. If the two have different uses, the
    /// caller must then free the same amount of data.
    pub fn absorb(&mut self, mut other: Self) {
        let Entry { budget, id, .. } = &*self.account.0;
        assert!(Arc::ptr_eq(&self.account.0, &other.account.0));
        if !(self.kind == other.kind || self.is_data() && other.is_data()) {
            let convert = |held: &mut holding::Holding| {
                *held.of(other.kind) -= other.bytes as i64;
                *held.of(self.kind) += other.bytes as i64;
            };
            budget.update(|state| (state.ledger.change(*id, convert), true));
        }
        self.bytes += std::mem::take(&mut other.bytes);
        self.heap_bytes += std::mem::take(&mut other.heap_bytes);
    }

    /// Spends `bytes` of this charge on heap instead of pages. Free pages go back to the kernel
    /// before the heap grows.
    pub fn spend_on_heap(&mut self, bytes: u64) {
        let budget = &self.account.0.budget;
        self.heap_bytes += bytes;
        assert!(self.heap_bytes <= self.bytes);
        let mut state = budget.state.lock();
        state.heap_bytes += bytes;
        budget.fit_arena(&state);
    }

    pub fn kind(&self) -> Use {
        self.kind
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub(super) fn is_data(&self) -> bool {
        matches!(self.kind, Use::Data | Use::FirstData | Use::SpareData)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let Entry { budget, id, .. } = &*self.account.0;
        budget.update(|state| {
            state.heap_bytes -= self.heap_bytes;
            (state.ledger.change(*id, |held| *held.of(self.kind) -= self.bytes as i64), true)
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn free_pages_go_back_while_a_final_merge_keeps_a_lowered_budget_from_being_met() {
        let limits = Limits::new(64 << 20, 1, 2, None, 1 << 16).unwrap();
        let budget = Budget::new(limits, || ()).unwrap();
        let account = block_on(budget.admit()).unwrap();
        drop(Vec::from_iter((0..(16 << 20) / limits.page_bytes).map(|_| budget.arena.take())));
        let _cursors = account.try_start_reading(0, 32 << 20).unwrap();
        budget.set_memory(32 << 20).unwrap();
        assert!(block_on(poll_once(budget.shrunk())).is_none());
        assert_eq!(budget.arena.take_stock(), [0, 0]);
    }

    #[test]
    fn a_debtor_is_not_woken_by_its_own_refused_charge() {
        let limits = Limits::new(64 << 20, 1, 2, None, 1 << 16).unwrap();
        let budget = Budget::new(limits, || ()).unwrap();
        let account = block_on(budget.admit()).unwrap();
        let _data = account.try_data(account.room().data / limits.page_bytes).unwrap();
        budget.set_memory(32 << 20).unwrap();
        let owes = account.owes();
        assert!(account.room().owed > 0 && account.try_start_reading(1, 0).is_err());
        assert!(block_on(poll_once(owes)).is_none());
    }
}
