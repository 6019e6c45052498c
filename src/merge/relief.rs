//! Makes a running final merge spill pages it has not read yet, when its reduce owes memory.
//!
//! So a slow reader keeps its cursors and little else. An input of only a few pages is not spilled,
//! since reading it back would take as many pages.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::oneshot;
use futures_lite::FutureExt;

use crate::io::{Keep, Scratch, Spool};
use crate::memory::{Account, Charge, Limits, PagePool, Use};
use crate::report::Meter;
use crate::task::queue::{self, Receiver, Sender};

/// The pages to read a spill back: the current page, one of read-ahead, and the second block.
const CURSOR_PAGES: u64 = 3;
/// An input spills up to `STEP_PAGES` at a time, and nothing if it has under `STEP_PAGES_MIN`.
pub(super) const STEP_PAGES: u64 = 64;
pub(super) const STEP_PAGES_MIN: u64 = 2 * CURSOR_PAGES;

/// Asks an input to spill its last resident pages.
pub(super) struct SpillRequest {
    pub spool: Spool,
    pub cursor: Charge,
    /// Signalled if the input has spilled, in which case it will be asked again.
    pub spilled: oneshot::Sender<()>,
}

/// The inputs that may still have pages to spill.
#[derive(Default)]
pub(crate) struct Relief(VecDeque<Sender<SpillRequest>>);

impl Relief {
    pub(super) fn add_input(&mut self) -> Receiver<SpillRequest> {
        let (sender, requests) = queue::bounded(1);
        self.0.push_back(sender);
        requests
    }

    /// Ends when no input has anything left to spill.
    pub async fn run(mut self, account: Account, scratch: Arc<Scratch>, meter: Meter) {
        while let Some(input) = self.0.pop_front() {
            let has_ended = async {
                input.closed().await;
                None
            };
            let Some(mut cursor) =
                has_ended.or(async { Some(pages_once_owed(&account).await) }).await
            else {
                continue;
            };
            let pool = PagePool::new(cursor.split(cursor.pages() - CURSOR_PAGES, 0));
            let bytes = STEP_PAGES * account.limits().page_bytes;
            let spool = Spool::new(pool, Arc::clone(&scratch), meter.clone(), Keep::Nothing, bytes);
            let (spilled, outcome) = oneshot::channel();
            input.send(SpillRequest { spool, cursor, spilled }).await;
            self.0.extend(outcome.await.ok().map(|()| input));
        }
        account.settle();
    }
}

/// Waits until the reduce owes memory, and then for the pages to spill through.
async fn pages_once_owed(account: &Account) -> Charge {
    loop {
        let owes = account.owes();
        if account.room().owed > 0 {
            break;
        }
        owes.await;
    }
    match account.try_charge(Use::Pass, 2 * Limits::SPILL_RESERVE_PAGES, 0) {
        Some(charge) => charge,
        None => account.charge(Use::Pass, CURSOR_PAGES + 2).await,
    }
}
