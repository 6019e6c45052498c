//! Reads a stream back from wherever its pieces are, ahead of its consumer, and frees each piece
//! as it goes.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_lock::SemaphoreGuardArc;
use bytes::Bytes;
use crc32fast::Hasher;
use futures_lite::FutureExt;

use super::operation::{Action, Completion, Outcome, no_reply};
use super::scratch::ScratchSlot;
use super::stream::Stream;
use super::{Disk, DiskFile, Pulled};
use crate::error::{Damage, Error, Result};
use crate::memory::{Charge, Page, PagePool};

/// A part of a stream. A piece is never empty.
pub(crate) enum Piece {
    /// In the arena, charged to the budget.
    Page(Bytes),
    /// In a buffer that the caller handed over.
    Buffer(Bytes),
    /// Consecutive pages on scratch that hold `page_len` bytes each.
    Scratch { first: ScratchSlot, page_len: usize, pages: u64 },
    /// Left in a local map output.
    File(Box<FileRange>),
    /// Still on its server, behind an open connection.
    Stream(Box<Stream>),
    /// A whole stream, which a reader produces on demand.
    Pulled(Box<Pulled>),
}

impl Piece {
    pub fn len(&self) -> u64 {
        match self {
            Self::Page(bytes) | Self::Buffer(bytes) => bytes.len() as u64,
            Self::Scratch { page_len, pages, .. } => *page_len as u64 * pages,
            Self::File(range) => range.len(),
            Self::Stream(stream) => stream.left_bytes,
            Self::Pulled(_) => u64::MAX,
        }
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self, Self::Page(_) | Self::Buffer(_))
    }

    /// Whether the piece was staged but did not fit in memory.
    pub fn is_spilled(&self) -> bool {
        match self {
            Self::Scratch { .. } => true,
            Self::File(range) => range.is_verified,
            _ => false,
        }
    }
}

/// Bytes of a local map output that the merge will read.
pub(crate) struct FileRange {
    map: u32,
    file: Arc<DiskFile>,
    disk: Disk,
    start: u64,
    end: u64,
    /// The expected checksum of the range, and the running checksum of the bytes read so far.
    checksums: [Hasher; 2],
    /// Whether the range has been read and verified once. It is verified again in case the file has
    /// changed.
    is_verified: bool,
    _descriptor: SemaphoreGuardArc,
}

impl FileRange {
    /// An empty range at `offset`. `descriptor` is its permit to keep the file open.
    pub fn new(
        map: u32,
        file: Arc<DiskFile>,
        offset: u64,
        disk: Disk,
        descriptor: SemaphoreGuardArc,
    ) -> Self {
        Self {
            map,
            file,
            disk,
            start: offset,
            end: offset,
            checksums: Default::default(),
            is_verified: true,
            _descriptor: descriptor,
        }
    }

    /// Makes an empty range cover `bytes` that have not been read, and should have `checksum`.
    pub fn unverified(mut self, bytes: u64, checksum: u32) -> Piece {
        self.checksums[0] = Hasher::new_with_initial_len(checksum, bytes);
        (self.end, self.is_verified) = (self.start + bytes, false);
        Piece::File(Box::new(self))
    }

    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }

    pub(super) fn skip(&mut self, bytes: u64) {
        assert_eq!(self.len(), 0);
        self.start += bytes;
        self.end += bytes;
    }

    pub(super) fn extend(&mut self, bytes: u64, checksum: u32) {
        self.checksums[0].combine(&Hasher::new_with_initial_len(checksum, bytes));
        self.end += bytes;
    }

    /// Adds the next page to the checksum. At the last page, fails if the checksum does not match.
    fn accept(&mut self, page: Page) -> Result<Page> {
        self.checksums[1].update(page.as_ref());
        self.start += page.len() as u64;
        let [expected, found] = self.checksums.clone().map(Hasher::finalize);
        match self.len() > 0 || expected == found {
            true => Ok(page),
            false if self.is_verified => {
                Err(self.error(io::Error::other("the file changed while it was being merged")))
            }
            false => Err(Error::Damaged {
                map: self.map,
                from: self.file.path.display().to_string(),
                damage: Damage::Checksum,
            }),
        }
    }

    /// Reads the next page on this thread, if the page cache has all of it. The bytes are then in
    /// this core's cache for the checksum and for decoding.
    fn read_if_cached(&self, mut page: Page) -> Option<Page> {
        page.set_len(self.len().min(page.capacity() as u64) as usize);
        let len = page.len();
        (self.file.read_cached(&mut page.whole()[..len], self.start) == len).then_some(page)
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Unreadable { map: self.map, from: self.file.path.display().to_string(), cause }
    }
}

pub(crate) struct Reader {
    /// The pieces that have not been returned yet.
    pieces: VecDeque<Piece>,
    /// Reads of the next pages that are on disk, in order.
    reads: VecDeque<Completion>,
    /// Where the next read starts: a number of pieces from the back, and a page in that piece.
    ahead: (usize, u64),
    pool: PagePool,
    depth: usize,
}

impl Reader {
    /// If any piece is outside memory, `pool` must have `depth` pages for this reader. Pages that
    /// the caller still holds from earlier calls are in addition to those.
    pub fn new(pieces: VecDeque<Piece>, pool: PagePool, depth: usize) -> Self {
        Self { ahead: (pieces.len(), 0), pieces, reads: VecDeque::new(), pool, depth }
    }

    pub fn has_ended(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn pieces(&self) -> &VecDeque<Piece> {
        &self.pieces
    }

    /// Replaces the resident pieces in `range` with their copies on scratch, `written`, and returns
    /// the resident pieces. A reader that has had no pages for reading ahead gets them from
    /// `pages`.
    pub async fn replace(
        &mut self,
        range: Range<usize>,
        written: VecDeque<Piece>,
        pages: Option<Charge>,
    ) -> Vec<Piece> {
        // The reads in flight are for pieces after `range`. They are dropped and issued again.
        for read in std::mem::take(&mut self.reads) {
            drop(read.await);
        }
        if let Some(pages) = pages {
            self.pool.grow(pages);
            self.depth = 2;
        }
        let behind = self.pieces.split_off(range.end);
        let resident = self.pieces.drain(range).collect();
        self.pieces.extend(written.into_iter().chain(behind));
        self.ahead = (self.pieces.len(), 0);
        resident
    }

    pub fn is_on_network(&self) -> bool {
        matches!(self.pieces.front(), Some(Piece::Stream(_)))
    }

    /// The next bytes of the stream, which are not empty.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        if let Some(Piece::Pulled(pulled)) = self.pieces.front_mut() {
            let page = ready!(pulled.poll_page(cx, lend(&self.pool)))?;
            if page.is_none() {
                self.pieces.clear();
                self.ahead = (0, 0);
            }
            return Poll::Ready(Ok(page.map(Page::freeze)));
        }
        let bytes = if let Some(Piece::File(range)) = self.pieces.front_mut()
            && self.reads.is_empty()
            && let Some(page) = range.read_if_cached(lend(&self.pool))
        {
            let page = range.accept(page)?;
            self.ahead = (self.pieces.len() - usize::from(self.pieces[0].len() == 0), 0);
            page.freeze()
        } else if let Some(Piece::Stream(stream)) = self.pieces.front_mut()
            && self.reads.is_empty()
            && let Some(page) = stream.read_if_arrived(lend(&self.pool))
        {
            page.freeze()
        } else {
            self.read_ahead();
            match self.pieces.front_mut() {
                None => return Poll::Ready(Ok(None)),
                Some(Piece::Page(bytes) | Piece::Buffer(bytes)) => std::mem::take(bytes),
                Some(piece) => {
                    let outcome = ready!(
                        self.reads.front_mut().expect("the front piece is being read").poll(cx)
                    );
                    self.reads.pop_front();
                    let page = Self::advance(piece, outcome.map_err(|_| no_reply())?)?;
                    if self.ahead.0 == self.pieces.len() {
                        self.ahead.1 -= 1;
                    }
                    page.freeze()
                }
            }
        };
        if self.pieces[0].len() == 0 {
            self.pieces.pop_front();
        }
        Poll::Ready(Ok(Some(bytes)))
    }

    /// Takes the page that has been read off the front of `piece`.
    fn advance(piece: &mut Piece, outcome: Outcome) -> Result<Page> {
        match (piece, outcome) {
            (Piece::Scratch { first, pages, .. }, Outcome::Read(page)) => {
                *pages -= 1;
                if let Some(next) = first.after(1) {
                    *first = next;
                }
                Ok(page)
            }
            (Piece::File(range), Outcome::Read(page)) => range.accept(page),
            (Piece::Stream(stream), Outcome::Read(page)) => {
                stream.left_bytes -= page.len() as u64;
                Ok(page)
            }
            (_, Outcome::Broken(error)) => Err(*error),
            (Piece::Scratch { first, .. }, Outcome::Failed(cause, _)) => Err(first.error(cause)),
            (Piece::File(range), Outcome::Failed(cause, _)) => Err(range.error(cause)),
            _ => unreachable!("a piece in memory needs no read"),
        }
    }

    fn read_ahead(&mut self) {
        while self.reads.len() < self.depth && self.ahead.0 > 0 {
            let (from_back, index) = self.ahead;
            let new_page = || lend(&self.pool);
            let is_last = match &self.pieces[self.pieces.len() - from_back] {
                Piece::Page(_) | Piece::Buffer(_) | Piece::Pulled(_) => true,
                Piece::Scratch { first, page_len, pages } => {
                    let (slot, mut page) =
                        (first.after(index).expect("a piece is inside its extent"), new_page());
                    page.set_len(*page_len);
                    self.reads.push_back(first.disk().submit(Action::Read(slot), page));
                    index + 1 == *pages
                }
                Piece::File(range) => {
                    let mut page = new_page();
                    let offset = range.start + index * page.capacity() as u64;
                    page.set_len((range.end - offset).min(page.capacity() as u64) as usize);
                    let is_last = offset + page.len() as u64 == range.end;
                    self.reads.push_back(
                        range.disk.submit(Action::ReadInput(Arc::clone(&range.file), offset), page),
                    );
                    is_last
                }
                // The kernel reads ahead, and a request in flight would keep the tap from being used.
                Piece::Stream(stream) if !self.reads.is_empty() && stream.has_tap() => return,
                Piece::Stream(stream) => {
                    let (reply, is_last) = stream.request(index, new_page());
                    self.reads.push_back(reply);
                    is_last
                }
            };
            self.ahead = if is_last { (from_back - 1, 0) } else { (from_back, index + 1) };
        }
    }
}

fn lend(pool: &PagePool) -> Page {
    pool.try_page().expect("each reader has its own pages")
}
