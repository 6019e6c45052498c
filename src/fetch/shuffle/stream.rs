//! Reads one map output from its connection, a page at a time, as its merge asks for them.
//!
//! Hadoop's server has no range requests. So a connection that breaks, or that the server closes
//! while it is idle, is resumed by asking again and skipping what the merge already has.
//!
//! Invariant: the last page is given only once the whole map output has matched its checksum.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use crc32fast::Hasher;
use futures_lite::FutureExt;
use parking_lot::Mutex;

use super::network::{Network, Socket};
use super::reply::ReplyReader;
use super::request::{self, Stop};
use super::scheduler::{Fault, STAYS_BUSY, backoff};
use super::{FetchFailure, Session};
use crate::error::{Damage, Error, Result};
use crate::fetch::landing::{CHECKSUM_BYTES, Lengths};
use crate::io::{self, Given, PageRequests, Piece, Tap};
use crate::memory::Page;
use crate::report::{Meter, Wait};

/// How long to retry a server that answers 429, if the map could be staged instead. A merge needs
/// all of its connections at once, so a full server may never have room.
const FULL_FOR_MAX: Duration = Duration::from_secs(2);

/// How many times a stream checks for lost packets. It checks before its first pages and while it
/// waits for the merge, when restarting the reduce costs little.
const LOOKS_FOR_LOSS: u32 = 8;
const FIRST_LOOK_AFTER: Duration = Duration::from_millis(10);

/// Which map output a stream reads.
pub(super) struct Origin {
    pub map: u32,
    pub attempt: Box<str>,
    pub host: Arc<str>,
    pub lengths: Lengths,
    pub socket_bytes: u64,
    /// Whether the caller can do the reduce again with this map staged.
    pub can_be_staged: bool,
}

pub(super) struct Stream<S> {
    origin: Origin,
    /// The connection, and what was received with the header.
    connection: Option<(S, Vec<u8>)>,
    given: Arc<Mutex<Given>>,
    session: Arc<Session>,
    meter: Meter,
}

/// A result and the page, which is returned even on failure because the merge has no other.
type Step<T> = (Page, Result<T, Stop>);

impl<S: Socket> Stream<S> {
    pub fn new(
        origin: Origin,
        mut socket: S,
        unread: Vec<u8>,
        session: Arc<Session>,
        meter: Meter,
    ) -> Self {
        socket.limit_buffer(origin.socket_bytes);
        Self { origin, connection: Some((socket, unread)), given: Arc::default(), session, meter }
    }

    /// The merge's end of this stream, and its requests for [`serve`](Self::serve).
    pub fn open_piece(&self) -> (Piece, PageRequests) {
        io::Stream::open(self.left_bytes(), self.origin.socket_bytes, Arc::clone(&self.given))
    }

    /// Fills pages until the map output has ended, or its merge has. Fails only if the network is
    /// too congested for one pass. Any other error goes to the merge.
    pub async fn serve(
        mut self,
        requests: PageRequests,
        network: &impl Network<Socket = S>,
    ) -> Result<()> {
        let mut looks = if self.origin.can_be_staged { 0..LOOKS_FOR_LOSS } else { 0..0 };
        while self.left_bytes() > 0 {
            let mut request = pin!(requests.next());
            let request = loop {
                let Some(look) = looks.next() else { break request.await };
                if self.connection.as_ref().is_some_and(|(socket, _)| socket.has_lost_packets()) {
                    self.session.note_loss()?;
                    looks = 0..0;
                }
                let pause = async {
                    network.sleep(FIRST_LOOK_AFTER * (1 << look)).await;
                    None
                };
                if let Some(request) = async { Some(request.as_mut().await) }.or(pause).await {
                    break request;
                }
            };
            let Some((page, reply)) = request else { break };
            let filled = self.meter.clone().task(self.fill(page, network)).await;
            let has_failed = filled.is_err();
            reply.send(filled);
            if has_failed {
                break;
            }
        }
        Ok(())
    }

    /// How much of the body the merge has not been given.
    fn left_bytes(&self) -> u64 {
        self.origin.lengths.stored_bytes - CHECKSUM_BYTES - self.given.lock().bytes
    }

    /// Replaces the page's bytes with the next ones, however many connections that takes.
    async fn fill(&mut self, mut page: Page, network: &impl Network<Socket = S>) -> Result<Page> {
        let (len, mut failing_since) = (page.len(), None);
        let is_last = len as u64 == self.left_bytes();
        for tries in 0.. {
            let mut outcome = Ok(());
            if self.connection.is_none() {
                (page, outcome) = self.resume(page, network).await;
            }
            if outcome.is_ok() {
                let checksum_bytes = usize::from(is_last) * CHECKSUM_BYTES as usize;
                (page, outcome) = self.receive(page, len + checksum_bytes).await;
            }
            let Err(stop) = outcome else { break };
            (self.connection, self.given.lock().tap) = (None, None);
            let now = network.now();
            let failing_for = now - *failing_since.get_or_insert(now);
            network.sleep(self.pause_after(stop, tries, failing_for)?).await;
        }

        let (bytes, checksum) = page.as_ref().split_at(len);
        let mut given = self.given.lock();
        given.add(bytes);
        if given.tap.is_none() {
            given.tap = self.tap();
        }
        if is_last && given.checksum.clone().finalize().to_be_bytes() != checksum {
            return Err(self.damaged(Damage::Checksum));
        }
        page.set_len(len);
        Ok(page)
    }

    /// The socket's tap, once the bytes that came with the header have been given.
    fn tap(&self) -> Option<Tap> {
        let (socket, _) = self.connection.as_ref().filter(|(_, unread)| unread.is_empty())?;
        let (tap, meter) = (socket.tap()?, self.meter.clone());
        Some(Box::new(move |buffer| {
            let len = tap(buffer);
            meter.metrics().network_bytes.add(len as u64);
            len
        }))
    }

    /// Replaces the page's bytes with the next `len` from the connection.
    async fn receive(&mut self, mut page: Page, len: usize) -> Step<()> {
        let (socket, unread) = self.connection.as_mut().expect("the stream is connected");
        page.set_len(0);
        page.fill_from(&mut unread.drain(..len.min(unread.len())).as_slice());
        while let missing_bytes @ 1.. = len - page.len() {
            // The low-water mark must fit in the socket's buffer.
            let owed_bytes = (missing_bytes as u64).min(self.origin.socket_bytes / 8);
            let outcome;
            (page, outcome) =
                super::reply::receive(socket, page, missing_bytes, owed_bytes, &self.meter).await;
            if let Err(error) = outcome {
                return (page, Err(Stop::in_body(error)));
            }
        }
        (page, Ok(()))
    }

    /// Asks for the map output again, and reads up to where the merge is.
    async fn resume(&mut self, page: Page, network: &impl Network<Socket = S>) -> Step<()> {
        self.session.tally.update(|progress| progress.routes.resumed += 1);
        let (mut page, outcome) = self.reconnect(page, network).await;
        if outcome.is_err() {
            return (page, outcome);
        }
        let (mut skipped, mut left_bytes) = (Hasher::new(), self.given.lock().bytes);
        while left_bytes > 0 {
            let len = left_bytes.min(page.capacity() as u64) as usize;
            let outcome;
            (page, outcome) = self.receive(page, len).await;
            if outcome.is_err() {
                return (page, outcome);
            }
            skipped.update(page.as_ref());
            left_bytes -= len as u64;
        }
        let is_same = skipped.finalize() == self.given.lock().checksum.clone().finalize();
        (page, is_same.then_some(()).ok_or_else(|| Stop::Fatal(self.damaged(Damage::Checksum))))
    }

    async fn reconnect(&mut self, mut page: Page, network: &impl Network<Socket = S>) -> Step<()> {
        let (Origin { attempt, host, lengths, socket_bytes, .. }, settings) =
            (&self.origin, &self.session.settings);
        let attempts = [&**attempt];
        let opening = request::open(network, settings, host, &attempts);
        let (socket, reply_hash) = match self.meter.wait(Wait::Network, opening).await {
            Ok(opened) => opened,
            Err(stop) => return (page, Err(stop)),
        };
        page.set_len(0);
        let mut reader = ReplyReader::new(socket, page, true, &self.meter);
        let header = async {
            request::read_head(&mut reader, &reply_hash).await?;
            request::read_header(&mut reader, attempts.into_iter(), settings.partition).await
        };
        let header = header.await;
        let (mut socket, unread, page) = reader.into_parts();
        socket.limit_buffer(*socket_bytes);
        let outcome = header.and_then(|found| match found == *lengths {
            true => Ok(()),
            false => Err(Stop::Fatal(self.damaged(Damage::Checksum))),
        });
        self.connection = Some((socket, unread));
        (page, outcome)
    }

    /// How long to wait after a failure, or the error if it is time to give up. The first failure
    /// is not counted, since a server may close a connection that has been idle.
    fn pause_after(&self, stop: Stop, tries: u32, failing_for: Duration) -> Result<Duration> {
        let (Origin { map, attempt, host, .. }, settings) = (&self.origin, &self.session.settings);
        let (map, pause) = (*map, backoff(tries));
        let (problem, pause) = match stop {
            Stop::Fatal(error) => return Err(error),
            Stop::Fault(_) if tries == 0 => return Ok(Duration::ZERO),
            Stop::Fault(Fault::Failed { kind, problem, .. }) => {
                self.session.tally.update(|progress| progress.fetch_failures += 1);
                let failure = FetchFailure { map, attempt, host, tries, kind, problem: &problem };
                settings.on_failure.iter().for_each(|on_failure| on_failure(&failure));
                (problem, pause)
            }
            Stop::Fault(_)
                if self.origin.can_be_staged
                    && failing_for >= FULL_FOR_MAX.min(settings.retry_for / 2) =>
            {
                return Err(Error::ServerFull { map, host: host.to_string() });
            }
            Stop::Fault(_) => (STAYS_BUSY.into(), pause),
        };
        if failing_for >= settings.retry_for {
            return Err(Error::Fetch {
                map,
                attempt: attempt.to_string(),
                host: host.to_string(),
                tries,
                problem,
            });
        }
        Ok(pause.min(settings.retry_for / 8))
    }

    fn damaged(&self, damage: Damage) -> Error {
        let Origin { map, attempt, host, .. } = &self.origin;
        Error::Damaged { map: *map, from: format!("{attempt} from {host}"), damage }
    }
}
