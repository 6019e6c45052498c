//! Gives the system back the pages and the scratch space that the node has not needed for a while.
//!
//! Freeing them can take seconds, so the janitor has its own thread, which otherwise sleeps.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::io::Scratch;
use crate::memory::Budget;

/// Memory that is reused within this time is kept, since it would only be faulted in again.
const PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Janitor {
    /// Receives a message when there may be something to give back.
    pub unused: Receiver<()>,
    /// Never receives a message. Both channels disconnect when the node is dropped.
    pub closed: Receiver<()>,
    pub budget: Arc<Budget>,
    pub scratch: Arc<Scratch>,
    /// Whether to give nothing back while a reduce runs. Set if the node runs one job, whose next
    /// partition will need the same memory.
    pub waits_for_idleness: bool,
}

impl Janitor {
    /// The body of the janitor's thread.
    pub fn serve(self) {
        while self.unused.recv().is_ok() {
            self.budget.arena.take_stock();
            while self.watch_one_period() {}
        }
    }

    /// Waits one period, then frees what went unused in it. Returns whether another period may find
    /// more. It frees in small steps, so that neither a reduce nor the node's drop waits for long.
    fn watch_one_period(&self) -> bool {
        let extents_made = self.scratch.extents_made();
        if !self.is_open_after(PERIOD)
            || self.waits_for_idleness && self.budget.usage().reduces_running > 0
        {
            return false;
        }
        let [unneeded_bytes, unused_bytes] = self.budget.arena.take_stock();
        let mut left_bytes = unneeded_bytes;
        while self.is_open_after(Duration::ZERO)
            && let bytes @ 1.. = self.budget.arena.trim(left_bytes)
        {
            left_bytes = left_bytes.saturating_sub(bytes);
        }
        while self.is_open_after(Duration::ZERO) && self.scratch.rest(extents_made) {}
        unused_bytes > unneeded_bytes || self.scratch.extents_made() != extents_made
    }

    fn is_open_after(&self, time: Duration) -> bool {
        self.closed.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
    }
}
