//! The reading end of a map output that is still on its server.
//!
//! A task on a fetcher's thread owns the connection. Like an I/O thread, it is sent pages to fill.

#![cfg_attr(not(feature = "net"), expect(dead_code))]

use futures_channel::oneshot;

use super::Piece;
use super::operation::{Completion, Outcome};
use crate::error::Result;
use crate::memory::Page;
use crate::task::queue::{self, Receiver, Sender};

/// More than a reader ever has in flight.
const REQUESTS_MAX: usize = 16;

pub(crate) struct Stream {
    pub(super) left_bytes: u64,
    /// What the kernel may buffer for its connection.
    pub socket_bytes: u64,
    requests: Sender<(Page, PageReply)>,
}

impl Stream {
    /// A piece of `size_bytes`, and the requests for its pages.
    pub fn open(size_bytes: u64, socket_bytes: u64) -> (Piece, PageRequests) {
        let (requests, receiver) = queue::bounded(REQUESTS_MAX);
        let stream = Self { left_bytes: size_bytes, socket_bytes, requests };
        (Piece::Stream(Box::new(stream)), PageRequests(receiver))
    }

    /// Asks for the page that is `index` pages beyond the next, and says whether it is the last.
    pub(super) fn request(&self, index: u64, mut page: Page) -> (Completion, bool) {
        // The last page needs room for the map output's checksum.
        let page_len = (page.capacity() - size_of::<u32>()) as u64;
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

/// Pages to fill to their lengths, in order.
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
