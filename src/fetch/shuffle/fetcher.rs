//! A fetcher: a task that runs the scheduler's requests, one at a time, until there are no more.
//!
//! When it finds a map output to read in one pass, it stays with that connection, and starts
//! another fetcher in its place.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_channel::{Receiver, Sender};
use async_lock::SemaphoreGuardArc;
use futures_lite::FutureExt;
use tracing::Instrument;

use super::network::{Network, Socket};
use super::reply::ReplyReader;
use super::request::{self, Stop};
use super::scheduler::{Fault, FetchBatch, Next};
use super::session::Session;
use super::stream::{Origin, Stream};
use super::{FailureKind, FetchFailure, Shuffle};
use crate::error::Result;
use crate::fetch::one_pass::{CODEC_HEAD_BYTES, Pass};
use crate::fetch::{Arrival, Feed, Gate, Intake, Landing, Lengths, OnePass};
use crate::io::PageRequests;
use crate::memory::Use;
use crate::report::{Latency, Meter, Staged, Wait};

/// The queues of a node's fetcher threads.
pub(crate) struct FetchThreads {
    queues: Vec<Sender<Fetcher>>,
    turn: AtomicUsize,
    meter: Meter,
}

impl FetchThreads {
    pub fn new(threads: usize, meter: Meter) -> (Arc<Self>, Vec<Receiver<Fetcher>>) {
        let (queues, receivers) = (0..threads).map(|_| async_channel::unbounded()).unzip();
        (Arc::new(Self { queues, turn: 0.into(), meter }), receivers)
    }

    /// Starts a fetcher. Fetchers never change threads, so they are assigned round-robin.
    pub fn start(self: &Arc<Self>, session: &Arc<Session>, feed: &Feed) {
        let (session, feed, meter) = (Arc::clone(session), feed.clone(), self.meter.clone());
        let queue = &self.queues[self.turn.fetch_add(1, Relaxed) % self.queues.len()];
        // The queue is closed only once every reduce has been cancelled.
        let _ = queue.try_send(Fetcher { session, feed, meter, threads: Arc::clone(self) });
    }

    pub fn close(&self) {
        self.queues.iter().for_each(|queue| _ = queue.close());
    }
}

/// A task for a fetcher thread.
pub(crate) struct Fetcher {
    session: Arc<Session>,
    feed: Feed,
    meter: Meter,
    threads: Arc<FetchThreads>,
}

/// A connection that stays open for the merge, and the map output on it.
struct Held<S> {
    arrival: Arrival,
    stream: Stream<S>,
    requests: PageRequests,
    descriptor: SemaphoreGuardArc,
}

impl Fetcher {
    pub(super) fn settings(&self) -> &Shuffle {
        &self.session.settings
    }

    pub async fn run(self, network: impl Network) {
        let Some(Some(Held { arrival, stream, requests, descriptor })) =
            self.feed.guard(self.fetch_until_held(&network)).await
        else {
            return;
        };
        let signal = Arc::clone(&self.feed.signal);
        let hold = async {
            self.feed.deliver(arrival, &self.meter).await;
            // A reduce learns that no more maps can come when its last feed is dropped.
            drop(self);
            let outcome = stream.serve(requests, &network).await;
            drop(descriptor);
            outcome
        };
        signal.guard(hold).await;
    }

    async fn fetch_until_held<N: Network>(&self, network: &N) -> Result<Option<Held<N::Socket>>> {
        let gate = Arc::clone(&self.feed.intake().await.gate);
        while let Some(mut request) = self.next_request(network, &gate).await {
            let span =
                tracing::info_span!("fetch", host = &*request.host, maps = request.attempts.len());
            let (held, fault) =
                match self.meter.task(self.fetch(network, &mut request)).instrument(span).await {
                    Ok(held) => (held, None),
                    Err(Stop::Fault(fault)) => (None, Some(fault)),
                    Err(Stop::Fatal(error)) => return Err(error),
                };
            if let Some(
                Fault::Busy { .. }
                | Fault::Failed { kind: FailureKind::Connect | FailureKind::Server, .. },
            ) = fault
            {
                network.stop_keeping(&request.host);
                gate.note_refusal(&request.host).await;
            }
            self.settle(request, fault, network)?;
            if held.is_some() {
                for _ in 0..self.session.successors() {
                    self.threads.start(&self.session, &self.feed);
                }
                return Ok(held);
            }
        }
        Ok(None)
    }

    async fn next_request(&self, network: &impl Network, gate: &Gate) -> Option<FetchBatch> {
        loop {
            let (changed, now) = (self.session.changed.listen(), network.now());
            let next = {
                let mut scheduler = self.session.scheduler.lock();
                scheduler.ask_singly(gate.expects_one_pass(), gate.holds_connections());
                scheduler.poll_request(now)
            };
            match next {
                Next::Fetch(request) => return Some(request),
                Next::Wait(None) => changed.await,
                Next::Wait(Some(due)) => changed.or(network.sleep(due - now)).await,
                Next::Done => {
                    self.session.changed.notify(usize::MAX);
                    return None;
                }
            }
        }
    }

    /// Stages the request's maps. If the request is for one map and that is to be read in one pass,
    /// returns the open connection instead.
    async fn fetch<N: Network>(
        &self,
        network: &N,
        request: &mut FetchBatch,
    ) -> Result<Option<Held<N::Socket>>, Stop> {
        let (settings, intake) = (&self.session.settings, self.feed.intake().await);
        let inbox = self.meter.wait(Wait::Disk, intake.transit.page_for(Use::Inbox)).await;
        let mut start = network.now();

        let ids: Vec<_> = request.attempts.iter().map(|attempt| &*attempt.id).collect();
        let may_hold = ids.len() == 1 && intake.gate.mode != OnePass::Never;
        // Without keep-alive, the server frees a one-pass connection as soon as it has sent the
        // last byte.
        let keep_alive = !(may_hold && intake.gate.holds_connections());
        let asked = (&*request.host, &ids[..]);
        let (mut reader, is_kept) =
            request::ask(network, settings, asked, keep_alive, inbox, may_hold, &self.meter)
                .await?;

        while let Some(next) = request.attempts.front() {
            let (map, ids) = (next.map, request.attempts.iter().map(|attempt| &*attempt.id));
            let mut lengths = request::read_header(&mut reader, ids, settings.partition).await?;
            let mut key_stream = None;
            if let Some(key) = &intake.rules.cipher_key {
                lengths = lengths.without_prefix()?;
                key_stream =
                    Some(key.segment_stream(&reader.array().await.map_err(Stop::in_body)?));
            }
            let body_bytes = lengths.body_bytes(intake.rules.codec)?;
            let staged = match route(&mut reader, body_bytes, &intake).await? {
                Ok(_) if !may_hold => return Err(Stop::Fault(Fault::NeedsOwnConnection)),
                Ok((pass, head)) => {
                    return Ok(self.hold(reader, request, lengths, pass, &head, &intake));
                }
                Err(staged) => staged,
            };

            reader.is_sparing = false;
            let before_room = network.now();
            let landing = Landing::sized(Arc::clone(&intake), map, body_bytes, &self.meter).await;
            let (mut landing, waited) =
                (landing.decrypting(key_stream), network.now() - before_room);
            reader.body(&mut landing, body_bytes).await.map_err(Stop::in_body)?;
            let checksum = reader.array().await.map_err(Stop::in_body)?;
            if let Some(on_transfer) = &settings.on_transfer {
                on_transfer(&request.host, lengths.stored_bytes, network.now() - start - waited);
            }
            let arrival = Arrival {
                route: Some(Err(staged)),
                ..landing.finish(lengths, Some(checksum)).await?
            };

            let now = network.now();
            self.meter.metrics().record(Latency::Fetch, now - std::mem::replace(&mut start, now));
            let is_first_copy = self.session.scheduler.lock().handle_delivered(request);
            let deliver = async {
                if is_first_copy {
                    settings.on_fetched.iter().for_each(|on_fetched| on_fetched(map));
                    self.feed.deliver(arrival, &self.meter).await;
                }
            };
            // Delivering the last map can cancel this task, so return the connection to the pool
            // first.
            if request.attempts.is_empty() {
                let (socket, unread, _) = reader.into_parts();
                match is_kept && unread.is_empty() {
                    true => network.keep(&request.host, socket),
                    false => drop(socket),
                }
                deliver.await;
                break;
            }
            deliver.await;
        }
        Ok(None)
    }

    /// Keeps the connection for reading the request's map in one pass, unless another copy of the
    /// map has arrived.
    fn hold<S: Socket>(
        &self,
        reader: ReplyReader<'_, S>,
        request: &mut FetchBatch,
        lengths: Lengths,
        Pass { descriptor, socket_bytes, place }: Pass,
        head: &[u8],
        intake: &Intake,
    ) -> Option<Held<S>> {
        let (map, attempt, host) =
            (request.attempts[0].map, request.attempts[0].id.clone(), Arc::clone(&request.host));
        if !self.session.scheduler.lock().handle_delivered(request) {
            return None;
        }
        place.keep();
        intake.gate.note_connection(&host);
        let can_be_staged = intake.gate.mode == OnePass::Auto;
        let origin = Origin { map, attempt, host, lengths, socket_bytes, can_be_staged };
        let (socket, unread, _) = reader.into_parts();
        let stream =
            Stream::new(origin, socket, unread, Arc::clone(&self.session), self.meter.clone());
        let (piece, requests) = stream.open_piece();
        let arrival = Arrival {
            route: Some(Ok(())),
            ..lengths.arrival(map, intake.rules.codec, head, [piece].into())
        };
        Some(Held { arrival, stream, requests, descriptor })
    }

    /// Hands what is left of a request back to the scheduler, and tells the caller of failures.
    fn settle(
        &self,
        request: FetchBatch,
        fault: Option<Fault>,
        network: &impl Network,
    ) -> Result<()> {
        let (host, mut blamed) = (Arc::clone(&request.host), Vec::new());
        let outcome = self.session.tell(|scheduler| {
            scheduler.handle_end(request, fault.as_ref(), network.now(), &mut blamed)
        });
        self.session.tally.update(|progress| progress.fetch_failures += blamed.len() as u64);
        if let (Some(Fault::Failed { kind, problem, .. }), Some(on_failure)) =
            (&fault, &self.session.settings.on_failure)
        {
            for (map, attempt, tries) in &blamed {
                on_failure(&FetchFailure {
                    map: *map,
                    attempt,
                    host: &host,
                    tries: *tries,
                    kind: *kind,
                    problem,
                });
            }
        }
        outcome
    }
}

/// Decides how the body that comes next is read. For one pass, also returns the start of that body.
async fn route(
    reader: &mut ReplyReader<'_, impl Socket>,
    body_bytes: u64,
    intake: &Intake,
) -> Result<Result<(Pass, [u8; CODEC_HEAD_BYTES]), Staged>, Stop> {
    let Intake { gate, policy, account, rules, .. } = intake;
    let socket_bytes = match gate.consider(body_bytes, true, policy, || account.room()) {
        Ok(socket_bytes) => socket_bytes,
        Err(staged) => return Ok(Err(staged)),
    };
    let head = reader.item(|bytes| Ok(bytes.first_chunk().map(|head| (*head, 0))));
    let head = head.await.map_err(Stop::in_body)?;
    Ok(gate
        .admit(socket_bytes, rules.codec, &head, policy, &account.room())
        .map(|pass| (pass, head)))
}
