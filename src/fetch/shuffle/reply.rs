//! Reads a reply from a socket. Headers and small bodies pass through one page, the inbox. Large
//! bodies go straight into their own pages.

use std::io;

use super::network::Socket;
use crate::error::Error;
use crate::fetch::Landing;
use crate::format::FormatError;
use crate::memory::Page;
use crate::report::{Meter, Wait};

/// Enough for many tiny map outputs in one read, and little to copy when a large one follows.
const READ_AHEAD_BYTES: usize = 32 << 10;

/// The read-ahead when the next body may be read in one pass. Bytes read ahead of such a body are
/// held outside the budget.
const SHORT_READ_AHEAD_BYTES: usize = 1 << 10;

pub(super) enum ReadError {
    Socket(io::Error),
    Garbled(FormatError),
    /// The fault is on this side, and ends the reduce.
    Fatal(Error),
}

pub(super) struct ReplyReader<'a, S> {
    socket: S,
    /// The receive buffer. `None` only while a read is using it.
    inbox: Option<Page>,
    /// How much of the inbox has been used.
    used_bytes: usize,
    /// Whether to read only `SHORT_READ_AHEAD_BYTES` ahead.
    pub is_sparing: bool,
    meter: &'a Meter,
}

impl<'a, S: Socket> ReplyReader<'a, S> {
    pub fn new(socket: S, inbox: Page, is_sparing: bool, meter: &'a Meter) -> Self {
        Self { socket, inbox: Some(inbox), used_bytes: 0, is_sparing, meter }
    }

    /// The socket, what has been received and not used, and the inbox.
    pub fn into_parts(self) -> (S, Vec<u8>, Page) {
        let unused = self.unused().to_vec();
        (self.socket, unused, self.inbox.expect("no read is under way"))
    }

    /// Reads until `parse` returns an item and its length, and consumes that many bytes.
    pub async fn item<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<(T, usize)>, FormatError>,
    ) -> Result<T, ReadError> {
        loop {
            if let Some((item, len)) = parse(self.unused()).map_err(ReadError::Garbled)? {
                self.used_bytes += len;
                return Ok(item);
            }
            self.refill().await?;
        }
    }

    pub async fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        self.item(|bytes| Ok(bytes.first_chunk().map(|array| (*array, N)))).await
    }

    /// Moves the next `left_bytes` into `landing`.
    pub async fn body(
        &mut self,
        landing: &mut Landing,
        mut left_bytes: u64,
    ) -> Result<(), ReadError> {
        while left_bytes > 0 {
            let buffered = left_bytes.min(self.unused().len() as u64) as usize;
            if buffered > 0 {
                landing.write(&self.unused()[..buffered]).await.map_err(ReadError::Fatal)?;
                self.used_bytes += buffered;
                left_bytes -= buffered as u64;
            } else if left_bytes < READ_AHEAD_BYTES as u64 / 2 {
                self.refill().await?;
            } else {
                let mut page = landing.take_page().await.map_err(ReadError::Fatal)?;
                let (before, limit_bytes) =
                    (page.len(), left_bytes.min(page.spare().len() as u64) as usize);
                let (page, outcome) =
                    receive(&mut self.socket, page, limit_bytes, left_bytes, self.meter).await;
                outcome?;
                left_bytes -= (page.len() - before) as u64;
                landing.give_back(page);
            }
        }
        Ok(())
    }

    fn unused(&self) -> &[u8] {
        &self.inbox.as_ref().expect("no read is under way").as_ref()[self.used_bytes..]
    }

    async fn refill(&mut self) -> Result<(), ReadError> {
        let mut inbox = self.inbox.take().expect("no read is under way");
        let unused = std::mem::take(&mut self.used_bytes)..inbox.len();
        inbox.set_len(unused.len());
        inbox.whole().copy_within(unused, 0);
        let ahead_bytes = if self.is_sparing { SHORT_READ_AHEAD_BYTES } else { READ_AHEAD_BYTES };
        let outcome;
        (inbox, outcome) = match inbox.spare().len().min(ahead_bytes) {
            0 => (
                inbox,
                Err(ReadError::Garbled(FormatError::Reply(
                    "a header is longer than a page".into(),
                ))),
            ),
            limit_bytes => receive(&mut self.socket, inbox, limit_bytes, 0, self.meter).await,
        };
        self.inbox = Some(inbox);
        outcome
    }
}

/// As [`Socket::receive`], but the end of the stream is an error.
pub(super) async fn receive(
    socket: &mut impl Socket,
    page: Page,
    limit_bytes: usize,
    owed_bytes: u64,
    meter: &Meter,
) -> (Page, Result<(), ReadError>) {
    let before = page.len();
    let (page, outcome) =
        meter.wait(Wait::Network, socket.receive(page, limit_bytes, owed_bytes)).await;
    meter.metrics().network_bytes.add((page.len() - before) as u64);
    let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed early");
    let outcome = outcome.and_then(|()| (page.len() > before).then_some(()).ok_or_else(closed));
    (page, outcome.map_err(ReadError::Socket))
}
