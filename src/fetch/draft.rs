//! Holds the map outputs that the caller is still writing.
//!
//! Invariant: between two writes, all of a draft's memory can be reclaimed. So a writer that is
//! idle, or whose reduce has stopped, blocks nothing else, and any number of writers can be open.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Feed, Intake};
use crate::error::Result;
use crate::io::{self, Keep, Piece, Spool};
use crate::memory::{PagePool, Use};
use crate::report::{Meter, Wait};
use crate::task::Stage;

/// One page is filled while the other is written to scratch.
const WRITER_PAGES: u64 = 2;
const SPILL_PAGES: u64 = 4;

type Shared = async_lock::Mutex<Body>;

#[derive(Default)]
struct Body {
    /// The part of the map output that precedes the spool's bytes.
    pieces: VecDeque<Piece>,
    spool: Option<Spool>,
}

impl Body {
    fn resident_bytes(&self) -> u64 {
        let pieces = self.pieces.iter().chain(self.spool.iter().flat_map(Spool::pieces));
        pieces.filter(|piece| piece.is_in_memory()).map(Piece::len).sum::<u64>()
            + u64::from(self.spool.is_some())
    }
}

/// The drafts of one reduce that have been written to, and so may hold memory.
pub(crate) struct Drafts {
    /// `None` once the reduce wants no more maps.
    bodies: Mutex<Option<Vec<Weak<Shared>>>>,
    stage: Stage,
}

impl Drafts {
    pub fn new(stage: Stage) -> Arc<Self> {
        Arc::new(Self { bodies: Mutex::new(Some(Vec::new())), stage })
    }

    pub(super) fn meter(&self) -> &Meter {
        &self.stage.meter
    }

    /// Registers a new draft. The first call starts the task that spills drafts on demand, and
    /// frees them all when the reduce wants no more maps.
    fn add(self: &Arc<Self>, feed: &Feed, intake: &Arc<Intake>) -> Arc<Shared> {
        let (body, mut bodies) = (Arc::default(), self.bodies.lock());
        let Some(list) = &mut *bodies else { return body };
        let is_first = list.capacity() == 0;
        if list.len() == list.capacity() {
            list.retain(|body| body.strong_count() > 0);
            list.reserve(list.len());
        }
        list.push(Arc::downgrade(&body));
        drop(bodies);
        if is_first {
            let (drafts, intake) = (Arc::clone(self), Arc::clone(intake));
            let (signal, reclaims) = (Arc::clone(&feed.signal), feed.reclaims.clone());
            self.stage.spawn(async move {
                let reclaim = async {
                    while reclaims.recv().await.is_ok() {
                        drafts.spill_largest(&intake).await?;
                    }
                    Ok(())
                };
                signal.guard(reclaim).await;
                let bodies = drafts.bodies.lock().take();
                bodies
                    .iter()
                    .flatten()
                    .filter_map(Weak::upgrade)
                    .for_each(|body| drafts.empty_if_closed(&body));
            });
        }
        body
    }

    /// Frees `body` if the reduce wants no more maps. A locked body is skipped: its writer calls
    /// this again after each write.
    fn empty_if_closed(&self, body: &Shared) {
        let is_closed = self.bodies.lock().is_none();
        if is_closed && let Some(mut body) = body.try_lock() {
            *body = Body::default();
        }
    }

    async fn spill_largest(&self, intake: &Intake) -> Result<()> {
        let bodies = Vec::from_iter(self.bodies.lock().iter().flatten().filter_map(Weak::upgrade));
        // A locked draft is being written to, so it is likely to be large.
        let size =
            |body: &Arc<Shared>| body.try_lock().map_or(u64::MAX, |body| body.resident_bytes());
        let largest =
            bodies.into_iter().map(|body| (size(&body), body)).max_by_key(|(size, _)| *size);
        let (room, Some((1.., body))) = (intake.account.room(), largest) else { return Ok(()) };
        if room.owed == 0 {
            return Ok(());
        }
        tracing::trace!(reason = "an open writer is spilled");
        let pool = PagePool::new(intake.account.charge(Use::Pass, SPILL_PAGES).await);
        let Body { pieces, spool } = &mut *body.lock().await;
        if let Some(spool) = spool.take() {
            pieces.extend(spool.finish().await?);
        }
        let (_, bytes) = io::last_resident(pieces, room.owed.max(room.data_capacity / 32));
        let spool = Spool::new(
            pool,
            Arc::clone(&intake.scratch),
            self.meter().clone(),
            Keep::Nothing,
            bytes,
        );
        io::evict(pieces, bytes, spool).await
    }
}

/// Calls [`Drafts::empty_if_closed`] when a write ends, or is dropped.
struct AfterWrite<'a>(&'a Drafts, &'a Shared);

impl Drop for AfterWrite<'_> {
    fn drop(&mut self) {
        self.0.empty_if_closed(self.1);
    }
}

/// One map output's bytes so far. Call its async methods only under [`Feed::guard`].
pub(super) struct Draft {
    drafts: Arc<Drafts>,
    body: Option<Arc<Shared>>,
}

impl Draft {
    pub fn new(drafts: Arc<Drafts>) -> Self {
        Self { drafts, body: None }
    }

    /// Appends `bytes`, if the open page has room for them.
    pub fn try_write(&mut self, bytes: &[u8]) -> bool {
        let Some(shared) = &self.body else { return false };
        let _after = AfterWrite(&self.drafts, shared);
        let body = shared.try_lock();
        body.is_some_and(|mut body| body.spool.as_mut().is_some_and(|spool| spool.try_write(bytes)))
    }

    pub async fn write(&mut self, parts: &[&[u8]], feed: &Feed) -> Result<()> {
        let intake = feed.intake().await;
        let shared = self.body.get_or_insert_with(|| self.drafts.add(feed, &intake));
        let _after = AfterWrite(&self.drafts, shared);
        let mut body = shared.lock().await;
        if body.spool.is_none() {
            // Unlock first: the pages awaited below may have to come from spilling this draft.
            drop(body);
            let (meter, account) = (self.drafts.meter(), &intake.account);
            let charge = meter.wait(Wait::Pages, account.data(WRITER_PAGES, |_| true)).await;
            let (pool, keep) = (
                PagePool::new(charge.expect("it never gives up")),
                Keep::WhileRoom(account.clone()),
            );
            body = shared.lock().await;
            body.spool =
                Some(Spool::new(pool, Arc::clone(&intake.scratch), meter.clone(), keep, 0));
        }
        let spool = body.spool.as_mut().expect("it has been made");
        for part in parts {
            spool.write(part).await?;
        }
        Ok(())
    }

    /// Appends `last`, and returns the pieces of the whole map output.
    pub async fn finish(&mut self, last: &[u8], feed: &Feed) -> Result<VecDeque<Piece>> {
        let intake = feed.intake().await;
        if self.body.is_none()
            && last.len() < intake.rules.limits.page_bytes as usize / 2
            && let Some(slices) = intake.packer.pack(last, || intake.account.try_data(1))
        {
            return Ok(slices.into_iter().map(Piece::Page).collect());
        }
        self.write(&[last], feed).await?;
        let shared = self.body.take().expect("it has been written to");
        let Body { mut pieces, spool } = std::mem::take(&mut *shared.lock().await);
        if let Some(spool) = spool {
            pieces.extend(spool.finish_packed(&intake.packer).await?);
        }
        Ok(pieces)
    }
}
