//! What every source of one reduce shares: the pages to receive into, and the queue to the planner.

use std::sync::{Arc, OnceLock, Weak};

use async_lock::OnceCell;
use futures_lite::FutureExt;
use futures_lite::future::pending;

#[cfg(feature = "net")]
use super::shuffle::Session;
use super::{Gate, Roster};
use crate::error::Result;
use crate::io::Scratch;
use crate::memory::{Account, Packer, PagePool};
use crate::merge::{Rules, Segment};
use crate::plan::Policy;
use crate::report::{Meter, Staged, Wait};
use crate::supply::Nesting;
use crate::task::Signal;
use crate::task::queue::Sender;

pub(crate) const MAPS_MAX: u32 = 1 << 24;

/// A map output on its way to the planner, or the notice that a map was skipped.
pub(crate) struct Arrival {
    pub map: u32,
    /// `None` if it has no records.
    pub segment: Option<Segment>,
    /// Hadoop's `partLength` and `rawLength`, or `None` if the map was skipped.
    pub sizes: Option<(u64, u64)>,
    /// `Ok` if the map output is read in one pass, or else why it was staged. `None` if there was
    /// no choice to make, as for the caller's own records.
    pub route: Option<Result<(), Staged>>,
}

/// The memory that map outputs arrive in. It exists from a reduce's admission to its last map.
pub(crate) struct Intake {
    pub rules: Arc<Rules>,
    pub policy: Policy,
    pub account: Account,
    pub scratch: Arc<Scratch>,
    pub transit: PagePool,
    pub packer: Packer,
    pub gate: Arc<Gate>,
    /// Whether the caller's streams are staged. Decided once for all of them.
    pub stages_streams: OnceLock<bool>,
}

/// A source's link to its reduce. When the last one is dropped, no more maps can come.
#[derive(Clone)]
pub(crate) struct Feed {
    pub arrivals: Sender<Arrival>,
    pub intake: Arc<OnceCell<Weak<Intake>>>,
    pub signal: Arc<Signal>,
    pub nesting: Arc<Nesting>,
    pub roster: Arc<Roster>,
    /// Set when the caller first asks for the result.
    pub is_read: Arc<OnceCell<()>>,
    /// Receives a message when the reduce must give memory back and the planner has nothing to
    /// spill. Closes after the last map.
    pub reclaims: async_channel::Receiver<()>,
    /// The reduce's shuffle, if its job has one.
    #[cfg(feature = "net")]
    pub session: Option<Arc<Session>>,
}

impl Feed {
    /// Runs `work` until it ends, the reduce stops, or every map is in. Its error stops the reduce.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Option<T> {
        let no_longer_wanted = async {
            self.arrivals.closed().await;
            None
        };
        no_longer_wanted.or(self.signal.guard(work)).await
    }

    /// Stops fetching a map that the caller has given from another source, so that a failed fetch
    /// of that map cannot fail the reduce.
    #[cfg_attr(not(feature = "net"), expect(unused_variables))]
    pub fn stop_fetching(&self, map: u32) {
        #[cfg(feature = "net")]
        self.session.iter().for_each(|session| session.forget(map));
    }

    /// Waits for the reduce to be admitted. Only for work under [`guard`](Self::guard).
    pub async fn intake(&self) -> Arc<Intake> {
        match self.intake.wait().await.upgrade() {
            Some(intake) => intake,
            // The queue is closing, and that ends the guarded work.
            None => pending().await,
        }
    }

    pub async fn deliver(&self, arrival: Arrival, meter: &Meter) {
        // If the queue is closed, another copy of the map was the last that the reduce needed.
        meter.wait(Wait::Output, self.arrivals.send(arrival)).await;
    }
}
