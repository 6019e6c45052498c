//! Gives the system back the pages and the scratch space that the node has not needed for a while.
//!
//! That can take seconds, so it has a thread of its own, which sleeps while there is nothing to give.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::io::Scratch;
use crate::memory::Budget;

/// What is needed again within this time is kept, since it would only have to be faulted in again.
const PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Janitor {
    /// Told when there may be something to give back.
    pub unused: Receiver<()>,
    /// Never told. Both are closed with the node.
    pub closed: Receiver<()>,
    pub budget: Arc<Budget>,
    pub scratch: Arc<Scratch>,
    /// Whether the node runs one job, whose next partition will want the same memory.
    pub waits_for_idleness: bool,
}

impl Janitor {
    /// The body of its thread.
    pub fn serve(self) {
        while self.unused.recv().is_ok() {
            self.budget.arena.take_stock();
            while self.watch_one_period() {}
        }
    }

    /// Returns whether another period may find more. Small steps keep a reduce, or a drop, from waiting.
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
