//! The reading end of a map output that is still on its server.
//!
//! A task on a fetcher's thread owns the connection. Like an I/O thread, it is sent pages to fill.
//! Bytes that have already arrived are read by the merge's own thread instead, which saves two
//! wake-ups and leaves them in the cache of the core that parses them.

#![cfg_attr(not(feature = "net"), expect(dead_code))]

use std::sync::Arc;

use crc32fast::Hasher;
use futures_channel::oneshot;
use parking_lot::Mutex;

use super::Piece;
use super::operation::{Completion, Outcome};
use crate::error::Result;
use crate::memory::Page;
use crate::task::queue::{self, Receiver, Sender};

/// More than a reader ever has in flight.
const REQUESTS_MAX: usize = 16;

/// Reads a connection from any thread, without waiting, and returns the number of bytes. That is
/// zero if too few have arrived to be worth a page, and after an error or a close.
pub(crate) type Tap = Box<dyn Fn(&mut [u8]) -> usize + Send>;

/// What the merge has been given of a map output, by either thread.
#[derive(Default)]
pub(crate) struct Given {
    pub bytes: u64,
    pub checksum: Hasher,
    /// Set while the merge may read the socket itself: it is open, and the fetcher holds no bytes
    /// that the merge has not had.
    pub tap: Option<Tap>,
}

impl Given {
    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.checksum.update(bytes);
    }
}

pub(crate) struct Stream {
    pub(super) left_bytes: u64,
    /// What the kernel may buffer for its connection.
    pub socket_bytes: u64,
    given: Arc<Mutex<Given>>,
    requests: Sender<(Page, PageReply)>,
}

impl Stream {
    /// A piece of `size_bytes`, and the requests for its pages.
    pub fn open(
        size_bytes: u64,
        socket_bytes: u64,
        given: Arc<Mutex<Given>>,
    ) -> (Piece, PageRequests) {
        let (requests, receiver) = queue::bounded(REQUESTS_MAX);
        let stream = Self { left_bytes: size_bytes, socket_bytes, given, requests };
        (Piece::Stream(Box::new(stream)), PageRequests(receiver))
    }

    pub(super) fn has_tap(&self) -> bool {
        self.given.lock().tap.is_some()
    }

    /// Reads the next bytes on this thread, if they have arrived. No request may be in flight. The
    /// last page is left to the connection's task, which verifies the checksum.
    pub(super) fn read_if_arrived(&mut self, mut page: Page) -> Option<Page> {
        let (mut given, room_bytes) = (self.given.lock(), page_len(&page));
        let tap = given.tap.as_ref().filter(|_| self.left_bytes > room_bytes)?;
        let len @ 1.. = tap(&mut page.whole()[..room_bytes as usize]) else { return None };
        tracing::trace!(reason = "a merge reads its connection itself");
        page.set_len(len);
        given.add(page.as_ref());
        self.left_bytes -= len as u64;
        Some(page)
    }

    /// Asks for the page that is `index` pages beyond the next, and says whether it is the last.
    pub(super) fn request(&self, index: u64, mut page: Page) -> (Completion, bool) {
        let page_len = page_len(&page);
        let left_bytes = self.left_bytes - index * page_len;
        page.set_len(left_bytes.min(page_len) as usize);
        let (reply, receiver) = oneshot::channel();
        assert!(
            self.requests.try_send((page, PageReply(reply))).is_ok(),
            "too many reads are in flight"
        );
        (receiver, left_bytes <= page_len)
    }
}

/// How many of a stream's bytes a page takes. The last page needs room for the checksum.
fn page_len(page: &Page) -> u64 {
    (page.capacity() - size_of::<u32>()) as u64
}

/// The merge's requests, in order. Each is a page whose length is set to the number of bytes to
/// read into it.
pub(crate) struct PageRequests(Receiver<(Page, PageReply)>);

impl PageRequests {
    /// `None` once the reader has gone.
    pub async fn next(&self) -> Option<(Page, PageReply)> {
        self.0.recv().await
    }
}

pub(crate) struct PageReply(oneshot::Sender<Outcome>);

impl PageReply {
    pub fn send(self, filled: Result<Page>) {
        let _ =
            self.0.send(filled.map_or_else(|error| Outcome::Broken(error.into()), Outcome::Read));
    }
}
