//! Shares the ledger and the arena between threads, and wakes whoever waits for them.
//!
//! A waiter starts listening, then looks at the ledger, then sleeps, so no change is missed.

use std::collections::VecDeque;
use std::sync::Arc;

use event_listener::{Event, EventListener};
use futures_channel::oneshot;
use parking_lot::Mutex;

use super::arena::{Arena, Frame};
use super::ledger::{Ledger, Use};
use super::{Limits, Room};
use crate::error::Result;
use crate::report::MemoryUse;

/// A node's memory.
pub(crate) struct Budget {
    limits: Limits,
    arena: Arc<Arena>,
    state: Mutex<State>,
    released: Event,
    refused: Event,
    on_idle: Box<dyn Fn() + Send + Sync>,
}

struct State {
    ledger: Ledger,
    /// The part of all charges that is spent outside the arena.
    heap_bytes: u64,
    queue: VecDeque<oneshot::Sender<Account>>,
}

impl Budget {
    /// `on_idle` is called whenever the last reduce has left.
    pub fn new(limits: Limits, on_idle: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let pages = limits.shared_bytes() / limits.page_bytes;
        Ok(Arc::new(Self {
            limits,
            arena: Arena::new(limits.page_bytes as usize, pages as usize)?,
            state: Mutex::new(State {
                ledger: Ledger::new(limits),
                heap_bytes: 0,
                queue: VecDeque::new(),
            }),
            released: Event::new(),
            refused: Event::new(),
            on_idle: Box::new(on_idle),
        }))
    }

    /// Queues for a slot. Accounts are given out in the order of these calls.
    pub fn admit(self: &Arc<Self>) -> oneshot::Receiver<Account> {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().queue.push_back(sender);
        self.admit_next();
        receiver
    }

    /// If no page is in use, returns some to the kernel and says whether there are more.
    pub fn rest(&self) -> bool {
        self.arena.rest()
    }

    pub fn usage(&self) -> MemoryUse {
        let state = self.state.lock();
        let (used_bytes, peak_bytes) = state.ledger.used_bytes();
        let pages_in_use = self.arena.frames_in_use() as u64;
        MemoryUse {
            used_bytes,
            peak_bytes,
            pages_in_use,
            pages_free: self.limits.shared_bytes() / self.limits.page_bytes - pages_in_use,
            reduces_running: state.ledger.open_slots(),
            reduces_queued: state.queue.iter().filter(|waiter| !waiter.is_canceled()).count(),
        }
    }

    fn admit_next(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while state.queue.front().is_some_and(oneshot::Sender::is_canceled) {
            state.queue.pop_front();
        }
        if !state.queue.is_empty()
            && let Some(slot) = state.ledger.open()
        {
            let waiter = state.queue.pop_front().expect("the queue is not empty");
            drop(state);
            // If the waiter has just gone, the account is dropped, which admits the next one.
            let _ = waiter.send(Account(Arc::new(Slot { budget: Arc::clone(self), index: slot })));
        } else if state.ledger.open_slots() == 0 {
            drop(state);
            (self.on_idle)();
        }
        // Every fair share has changed.
        self.released.notify(usize::MAX);
    }
}

/// One admitted reduce's claim on the budget. The slot is free once every clone and charge is gone.
#[derive(Clone)]
pub(crate) struct Account(Arc<Slot>);

struct Slot {
    budget: Arc<Budget>,
    index: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.budget.state.lock().ledger.close(self.index);
        self.budget.admit_next();
    }
}

impl Account {
    pub fn limits(&self) -> &Limits {
        &self.0.budget.limits
    }

    pub fn room(&self) -> Room {
        self.0.budget.state.lock().ledger.room(self.0.index)
    }

    /// Completes when any reduce has released memory.
    pub fn released(&self) -> EventListener {
        self.0.budget.released.listen()
    }

    /// Completes when any reduce has been refused memory for data, which may call for a spill.
    pub fn refused(&self) -> EventListener {
        self.0.budget.refused.listen()
    }

    pub fn try_data(&self, pages: u64) -> Option<Charge> {
        self.try_pages(Use::Data, pages)
    }

    /// A page for a stream that can do without it.
    pub fn try_spare_page(&self) -> Option<Charge> {
        self.try_pages(Use::Spare, 1)
    }

    /// Waits for room for data, and meanwhile shows the planner that it must spill. Gives up as
    /// soon as `worth_waiting` says so.
    pub async fn data(&self, pages: u64, worth_waiting: impl Fn(&Room) -> bool) -> Option<Charge> {
        if let Some(charge) = self.try_data(pages) {
            return Some(charge);
        }
        let mut want = None;
        loop {
            let released = self.released();
            if !worth_waiting(&self.room()) {
                return None;
            }
            want.get_or_insert_with(|| Want::new(self, pages * self.limits().page_bytes));
            if let Some(charge) = self.try_data(pages) {
                return Some(charge);
            }
            released.await;
        }
    }

    /// Charges for a piece of work.
    pub fn try_work(&self, pages: u64, heap_bytes: u64) -> Option<Charge> {
        let bytes = pages * self.limits().page_bytes + heap_bytes;
        let mut charge = self.try_charge(Use::Work, bytes)?;
        charge.spend_on_heap(heap_bytes);
        Some(charge)
    }

    /// Charges for a record to be put together on the heap.
    pub fn try_record(&self, bytes: u64) -> Option<Charge> {
        self.try_charge(Use::Record, bytes).or_else(|| self.try_work(0, bytes))
    }

    fn try_pages(&self, kind: Use, pages: u64) -> Option<Charge> {
        let charge = self.try_charge(kind, pages.saturating_mul(self.limits().page_bytes));
        if charge.is_none() {
            self.0.budget.refused.notify(usize::MAX);
        }
        charge
    }

    fn try_charge(&self, kind: Use, bytes: u64) -> Option<Charge> {
        let granted = self.0.budget.state.lock().ledger.try_charge(self.0.index, kind, bytes);
        granted.then(|| Charge { account: self.clone(), kind, bytes, heap_bytes: 0 })
    }
}

/// Bytes that a fetch is waiting for.
struct Want<'a>(&'a Account, u64);

impl<'a> Want<'a> {
    fn new(account: &'a Account, bytes: u64) -> Self {
        *account.0.budget.state.lock().ledger.wanted(account.0.index) += bytes;
        Self(account, bytes)
    }
}

impl Drop for Want<'_> {
    fn drop(&mut self) {
        let Self(Account(slot), bytes) = self;
        *slot.budget.state.lock().ledger.wanted(slot.index) -= *bytes;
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

    /// Adds a charge of the same account and use to this one.
    pub fn absorb(&mut self, mut other: Self) {
        assert!(self.kind == other.kind && Arc::ptr_eq(&self.account.0, &other.account.0));
        self.bytes += std::mem::take(&mut other.bytes);
        self.heap_bytes += std::mem::take(&mut other.heap_bytes);
    }

    /// Has `bytes` of this charge pay for heap. Free pages go back to the kernel before the heap grows.
    pub fn spend_on_heap(&mut self, bytes: u64) {
        let budget = &self.account.0.budget;
        self.heap_bytes += bytes;
        assert!(self.heap_bytes <= self.bytes);
        let mut state = budget.state.lock();
        state.heap_bytes += bytes;
        let arena_bytes = budget.limits.shared_bytes() - state.heap_bytes;
        drop(state);
        budget.arena.shrink_to(arena_bytes as usize);
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub(super) fn take_frame(&self) -> Frame {
        self.account.0.budget.arena.take()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let Slot { budget, index } = &*self.account.0;
        let mut state = budget.state.lock();
        state.heap_bytes -= self.heap_bytes;
        state.ledger.release(*index, self.kind, self.bytes);
        drop(state);
        budget.released.notify(usize::MAX);
    }
}
