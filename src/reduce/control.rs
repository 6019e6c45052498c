//! The handle with which any thread cancels a reduce or watches it.

use std::fmt;
use std::sync::Arc;

use crate::error::Error;
use crate::report::{Progress, Tally};
use crate::task::Signal;

/// Cancels a reduce, or watches it, from any thread. Dropping it does nothing.
#[derive(Clone)]
pub struct Control {
    pub(super) signal: Arc<Signal>,
    pub(super) tally: Arc<Tally>,
}

impl Control {
    /// Stops the reduce's work and frees that work's memory. The reduce's [`Groups`](crate::Groups)
    /// return [`Error::Cancelled`] within a batch of records, and then free the rest.
    pub fn cancel(&self) {
        self.signal.stop(Error::Cancelled);
    }

    /// Whether the reduce has been ended by a cancel, or by dropping its [`Groups`](crate::Groups)
    /// or its node.
    pub fn is_cancelled(&self) -> bool {
        self.signal.is_stopped() && matches!(self.signal.echo(), Error::Cancelled)
    }

    /// The reduce's counters now.
    pub fn progress(&self) -> Progress {
        self.tally.get()
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&self.progress()).finish()
    }
}
