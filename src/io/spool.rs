//! Takes a stream of pages, keeps what the budget allows, and writes the rest to scratch in the
//! background.
//!
//! So only the overflow touches the disk, and a stream of any length never waits for memory.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::future::poll_once;

use super::operation::{Action, Completion, Outcome, no_reply};
use super::scratch::ScratchSlot;
use super::{FileRange, Piece, Scratch};
use crate::error::Result;
use crate::memory::{Account, Charge, Packer, Page, PagePool, Use};
use crate::report::{Meter, Wait};

/// Which pages stay in memory.
pub(crate) enum Keep {
    /// The pages that the charge pays for, normally all. Further pages are kept while there is
    /// room.
    Reserved(Charge),
    /// The first pages, until the budget refuses one.
    WhileRoom(Account),
    Nothing,
}

impl Keep {
    fn page(&mut self) -> Option<Charge> {
        match self {
            Self::Reserved(charge) if charge.pages() > 0 => Some(charge.split(1, 0)),
            Self::Reserved(charge) => charge.account().try_charge(Use::SpareData, 1, 0),
            Self::WhileRoom(account) => account.try_charge(Use::SpareData, 1, 0),
            Self::Nothing => None,
        }
    }
}

pub(crate) struct Spool {
    pool: PagePool,
    scratch: Arc<Scratch>,
    meter: Meter,
    keep: Keep,
    /// The file that the stream is read from, if any. Overflow is then left in that file instead of
    /// being written to scratch.
    in_place: Option<FileRange>,
    /// Sizes the extents. A wrong guess costs only some space.
    expected_bytes: u64,
    put_bytes: u64,
    /// The page that [`write`](Self::write) is filling.
    open: Option<Page>,
    next_slot: Option<ScratchSlot>,
    writing: VecDeque<(ScratchSlot, usize, Completion)>,
    pieces: VecDeque<Piece>,
}

impl Spool {
    pub fn new(
        pool: PagePool,
        scratch: Arc<Scratch>,
        meter: Meter,
        keep: Keep,
        expected_bytes: u64,
    ) -> Self {
        Self {
            pool,
            scratch,
            meter,
            keep,
            in_place: None,
            expected_bytes,
            put_bytes: 0,
            open: None,
            next_slot: None,
            writing: VecDeque::new(),
            pieces: VecDeque::new(),
        }
    }

    /// Sets the file in which overflow is left. `range` is empty and starts where the stream
    /// starts. With `None`, overflow goes to scratch.
    pub fn leave_overflow_in(&mut self, range: Option<FileRange>) {
        self.in_place = range;
    }

    /// The pieces that have been kept or written so far.
    pub fn pieces(&self) -> &VecDeque<Piece> {
        &self.pieces
    }

    /// As [`write`](Self::write), if the open page has room for all of `bytes`.
    pub fn try_write(&mut self, mut bytes: &[u8]) -> bool {
        let page = self.open.as_mut().filter(|page| page.capacity() - page.len() >= bytes.len());
        page.map(|page| page.fill_from(&mut bytes)).is_some()
    }

    /// Copies `bytes` into full pages, so that the stream is a few long pieces on scratch.
    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        loop {
            if let Some(page) = &mut self.open {
                page.fill_from(&mut bytes);
            }
            if bytes.is_empty() {
                return Ok(());
            }
            self.open.take().map_or(Ok(()), |page| self.put(page, None))?;
            self.open = Some(self.page().await?);
        }
    }

    /// As [`finish`](Self::finish), with the last page that was written as a
    /// [tail](Self::put_tail).
    pub async fn finish_packed(mut self, packer: &Packer) -> Result<VecDeque<Piece>> {
        self.open.take().map_or(Ok(()), |page| self.put_tail(page, None, packer))?;
        self.finish().await
    }

    /// An empty page to fill and [`put`](Self::put).
    pub async fn page(&mut self) -> Result<Page> {
        while let Some((.., reply)) = self.writing.front_mut()
            && let Some(outcome) = poll_once(reply).await
        {
            self.settle(outcome.ok()).await?;
        }
        loop {
            if let Some(page) = self.pool.try_page() {
                return Ok(page);
            }
            // A failed write holds its page, so finish our own writes before waiting for the pool.
            if !self.settle_oldest().await? {
                return Ok(self.meter.wait(Wait::Disk, self.pool.page()).await);
            }
        }
    }

    /// Appends a page. `checksum` is its CRC-32, if known. Otherwise an I/O thread computes it.
    pub fn put(&mut self, mut page: Page, checksum: Option<u32>) -> Result<()> {
        let (len, capacity) = (page.len(), page.capacity() as u64);
        if len == 0 {
            return Ok(());
        }
        if let Some(charge) = self.keep.page() {
            page.charge_to(charge);
            self.push_kept(page.freeze());
            return Ok(());
        }
        self.keep = Keep::Nothing;
        if let Some(range) = &mut self.in_place {
            range.extend(len as u64, checksum.expect("a file is verified as it is read"));
            return Ok(());
        }
        let slot = match self.next_slot.take() {
            Some(slot) => slot,
            None => {
                let left_bytes =
                    self.expected_bytes.checked_sub(self.put_bytes).unwrap_or(self.put_bytes / 4);
                ScratchSlot::first(self.scratch.allocate(left_bytes.div_ceil(capacity), &[])?)
            }
        };
        self.next_slot = slot.after(1);
        self.put_bytes += len as u64;
        let reply = slot.disk().submit(Action::Write(slot.clone(), checksum), page);
        self.writing.push_back((slot, len, reply));
        Ok(())
    }

    /// Puts the stream's last page, sharing a page with others if it would waste much of its own.
    pub fn put_tail(&mut self, page: Page, checksum: Option<u32>, packer: &Packer) -> Result<()> {
        if !matches!(self.keep, Keep::Nothing)
            && page.len() < page.capacity() / 8 * 7
            && let Some(slices) =
                packer.pack(page.as_ref(), || self.keep.page().or_else(|| self.pool.give_up_data()))
        {
            slices.into_iter().for_each(|slice| self.push_kept(slice));
            return Ok(());
        }
        self.put(page, checksum)
    }

    /// Waits for the writes, and returns the stream's pieces.
    pub async fn finish(mut self) -> Result<VecDeque<Piece>> {
        self.open.take().map_or(Ok(()), |page| self.put(page, None))?;
        while self.settle_oldest().await? {}
        self.pieces.extend(
            self.in_place.filter(|range| range.len() > 0).map(|range| Piece::File(Box::new(range))),
        );
        Ok(self.pieces)
    }

    fn push_kept(&mut self, bytes: Bytes) {
        self.put_bytes += bytes.len() as u64;
        self.in_place.iter_mut().for_each(|range| range.skip(bytes.len() as u64));
        self.pieces.push_back(Piece::Page(bytes));
    }

    /// Returns false if no write is in flight.
    async fn settle_oldest(&mut self) -> Result<bool> {
        let Some((.., reply)) = self.writing.front_mut() else {
            return Ok(false);
        };
        let outcome = self.meter.wait(Wait::Disk, reply).await;
        self.settle(outcome.ok()).await.map(|()| true)
    }

    /// Records the oldest write as a piece. If that write failed, retries on each other volume.
    async fn settle(&mut self, mut outcome: Option<Outcome>) -> Result<()> {
        let (mut slot, len, _) = self.writing.pop_front().expect("a write is in flight");
        let mut tried = Vec::new();
        while let Outcome::Failed(cause, page) = outcome.ok_or_else(no_reply)? {
            self.scratch.suspect(slot.volume());
            self.next_slot.take_if(|next| next.volume() == slot.volume());
            tried.push(slot.volume());
            if tried.len() == self.scratch.volumes() {
                return Err(slot.error(cause));
            }
            slot = ScratchSlot::first(self.scratch.allocate(1, &tried)?);
            let reply = slot.disk().submit(Action::Write(slot.clone(), None), page);
            outcome = self.meter.wait(Wait::Disk, reply).await.ok();
        }
        match self.pieces.back_mut() {
            Some(Piece::Scratch { first, page_len, pages })
                if *page_len == len && first.precedes(&slot, *pages) =>
            {
                *pages += 1
            }
            _ => self.pieces.push_back(Piece::Scratch { first: slot, page_len: len, pages: 1 }),
        }
        Ok(())
    }
}
