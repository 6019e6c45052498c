//! The memory of one merge's blocks.
//!
//! Invariant: each input has room of its own for its newest block. An older block that is still in
//! use is paid for from the room that the inputs share. An input that has nothing left to cut holds
//! only blocks that slabs will free, so it can always load another.

use std::sync::Arc;

use async_lock::Semaphore;
use event_listener::Event;
use futures_lite::FutureExt;
use parking_lot::Mutex;

use crate::memory::{Account, Buffer, Buffers, Charge, Use};
use crate::plan::{Weight, Width};

pub(super) struct Window {
    pub buffers: Arc<Buffers<u8>>,
    /// A decoder has a second buffer while it decodes, so only a few do that at once.
    pub decoders: Semaphore,
    shared: Mutex<Weight>,
    released: Event,
    /// The bytes that are charged for long records but not in use.
    long_bytes: Mutex<usize>,
    account: Account,
    kind: Use,
    /// Pays for all of the merge's heap. It grows when long records are put together.
    charges: Mutex<Vec<Charge>>,
}

impl Window {
    pub fn new(width: &Width, account: Account, heap: Charge) -> Arc<Self> {
        Arc::new(Self {
            buffers: Buffers::new(width.buffers_bytes as usize),
            decoders: Semaphore::new(width.slots),
            shared: Mutex::new(width.shared),
            released: Event::new(),
            long_bytes: Mutex::new(0),
            account,
            kind: heap.kind(),
            charges: Mutex::new(vec![heap]),
        })
    }

    /// A buffer for a whole long record, if the budget has ample room for one. It is paid for from
    /// room that is set aside for long records, and that grows as they need it.
    pub fn try_long_buffer(self: &Arc<Self>, size_bytes: usize) -> Option<LongBuffer> {
        // Sizes are rounded up by at most a quarter, so that buffers can be used again.
        let capacity = size_bytes.next_multiple_of(size_bytes.next_power_of_two() / 8);
        let mut free_bytes = self.long_bytes.lock();
        if *free_bytes < capacity {
            let room = self.account.room();
            let missing_bytes = (capacity - *free_bytes) as u64;
            let spare_bytes =
                if self.kind == Use::Pass { room.work } else { room.last.min(room.widening) };
            let is_ample = spare_bytes.saturating_sub(missing_bytes)
                > room.data_capacity.min(room.widening) / 4;
            self.charges
                .lock()
                .push(is_ample.then(|| self.account.try_charge(self.kind, 0, missing_bytes))??);
            self.buffers.raise_limit(missing_bytes as usize);
            *free_bytes = capacity;
        }
        *free_bytes -= capacity;
        let (buffer, window) = (self.buffers.take(capacity), Arc::clone(self));
        Some(LongBuffer { buffer, _lease: LongLease { window, capacity } })
    }

    /// Adds to the room that the inputs share.
    pub fn widen(&self, weight: Weight) {
        *self.shared.lock() += weight;
        self.released.notify_additional(1);
    }

    fn try_take(&self, weight: Weight) -> bool {
        let mut shared = self.shared.lock();
        shared.checked_sub(weight).map(|left| *shared = left).is_some()
    }
}

pub(super) struct LongBuffer {
    pub buffer: Buffer<u8>,
    _lease: LongLease,
}

struct LongLease {
    window: Arc<Window>,
    capacity: usize,
}

impl Drop for LongLease {
    fn drop(&mut self) {
        *self.window.long_bytes.lock() += self.capacity;
    }
}

impl AsRef<[u8]> for LongBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

/// One input's claim on a [`Window`].
pub(super) struct InputClaim {
    window: Arc<Window>,
    /// The number and weight of the credit that occupies the input's own room, if any does.
    newest: Mutex<Option<(u64, Weight)>>,
    freed: Event,
}

impl InputClaim {
    pub fn new(window: Arc<Window>) -> Arc<Self> {
        Arc::new(Self { window, newest: Mutex::new(None), freed: Event::new() })
    }

    /// Waits until the input's own room is free for another block. Calls `on_wait` if it is not.
    pub async fn make_room(&self, mut on_wait: impl FnMut()) {
        while !self.try_make_room() {
            let changed = self.freed.listen().or(self.window.released.listen());
            if self.try_make_room() {
                return;
            }
            on_wait();
            changed.await;
        }
    }

    fn try_make_room(&self) -> bool {
        let mut newest = self.newest.lock();
        newest.take_if(|(_, weight)| self.window.try_take(*weight));
        newest.is_none()
    }

    /// Accounts for a block that has been made in the input's own room. `number` is new each time.
    pub fn credit(self: &Arc<Self>, number: u64, weight: Weight) -> Arc<Credit> {
        let before = self.newest.lock().replace((number, weight));
        assert!(before.is_none(), "room was made");
        Arc::new(Credit { claim: Arc::clone(self), number, weight })
    }
}

/// Holds the room for one block, or for a stitched record and the next block, until dropped.
pub(super) struct Credit {
    claim: Arc<InputClaim>,
    number: u64,
    weight: Weight,
}

impl Drop for Credit {
    fn drop(&mut self) {
        let InputClaim { window, newest, freed } = &*self.claim;
        if newest.lock().take_if(|(number, _)| *number == self.number).is_some() {
            freed.notify(1);
        } else {
            window.widen(self.weight);
        }
    }
}
