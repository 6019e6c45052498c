//! A fetcher: one connection's worth of work at a time, for as long as the scheduler has any.

use std::sync::Arc;

use futures_lite::FutureExt;
use tracing::Instrument;

use super::network::{Network, Socket};
use super::reply::{ReadError, ReplyReader};
use super::scheduler::{Fault, Next, Request};
use super::session::{Session, port_of};
use super::{FailureKind, FetchFailure};
use crate::error::{Error, Result};
use crate::fetch::landing::Lengths;
use crate::fetch::{Arrival, Feed, Intake, Landing, Refusal};
use crate::format::FormatError;
use crate::format::shuffle::{self, MapHeader, Reply};
use crate::report::{Latency, Meter, Wait};

/// A task for a fetcher thread.
pub(crate) struct Fetcher {
    pub session: Arc<Session>,
    pub feed: Feed,
    pub meter: Meter,
}

/// Why a request has ended early.
enum Stop {
    Fault(Fault),
    Fatal(Error),
}

impl Stop {
    fn failed(kind: FailureKind, problem: impl ToString, first_only: bool) -> Self {
        Self::Fault(Fault::Failed { kind, problem: problem.to_string(), first_only })
    }

    /// Once the head is read, each fault is that of the map that was next.
    fn in_body(error: ReadError) -> Self {
        match error {
            ReadError::Socket(cause) => Self::failed(
                FailureKind::Read,
                format!("{cause}; check that host's shuffle log"),
                true,
            ),
            // The server does this when it lacks any of the request's maps.
            ReadError::Garbled(error @ FormatError::SplicedReply) => {
                Self::failed(FailureKind::Server, error, false)
            }
            ReadError::Garbled(error) => Self::failed(FailureKind::Data, error, true),
            ReadError::Fatal(error) => Self::Fatal(error),
        }
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Damaged(damage) => Self::failed(FailureKind::Data, damage, true),
            Refusal::Fatal(error) => Self::Fatal(error),
        }
    }
}

impl Fetcher {
    pub async fn run(self, network: impl Network) {
        let work = async {
            self.feed.intake().await;
            while let Some(mut request) = self.next_request(&network).await {
                let span = tracing::info_span!(
                    "fetch",
                    host = &*request.host,
                    maps = request.attempts.len()
                );
                let fault = match self
                    .meter
                    .task(self.fetch(&network, &mut request))
                    .instrument(span)
                    .await
                {
                    Ok(()) => None,
                    Err(Stop::Fault(fault)) => Some(fault),
                    Err(Stop::Fatal(error)) => return Err(error),
                };
                self.settle(request, fault, &network)?;
            }
            Ok(())
        };
        self.feed.guard(work).await;
    }

    async fn next_request(&self, network: &impl Network) -> Option<Request> {
        loop {
            let (changed, now) = (self.session.changed.listen(), network.now());
            let next = self.session.scheduler.lock().poll_request(now);
            match next {
                Next::Request(request) => return Some(request),
                Next::Wait(None) => changed.await,
                Next::Wait(Some(due)) => changed.or(network.sleep(due - now)).await,
                Next::Done => {
                    self.session.changed.notify(usize::MAX);
                    return None;
                }
            }
        }
    }

    async fn fetch(&self, network: &impl Network, request: &mut Request) -> Result<(), Stop> {
        let (settings, intake) = (&self.session.settings, self.feed.intake().await);
        let inbox = self.meter.wait(Wait::Disk, intake.transit.page()).await;
        let mut start = network.now();

        let ids: Vec<_> = request.attempts.iter().map(|attempt| &*attempt.id).collect();
        let port = port_of(&request.host).expect("it was checked when it was announced");
        let signed = shuffle::request(
            &request.host,
            port,
            settings.secret(),
            &settings.job_id,
            settings.partition,
            &ids,
        );
        let socket = self
            .meter
            .wait(Wait::Network, network.open(&request.host, signed.bytes, settings.read_timeout))
            .await;
        let unreachable = |cause: std::io::Error| match cause.raw_os_error() {
            // The fault is ours. Blaming the map would have a good one rerun.
            Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN) => Stop::Fatal(Error::system(
                "connect, for want of a descriptor or a thread (see ulimit)",
                cause,
            )),
            _ => Stop::failed(
                FailureKind::Connect,
                format!("cannot connect: {cause}; check that the server is running"),
                false,
            ),
        };
        let mut reader = ReplyReader::new(socket.map_err(unreachable)?, inbox, &self.meter);
        check_head(reader.item(|bytes| shuffle::parse_reply(bytes, &signed.reply_hash)).await)?;

        while !request.attempts.is_empty() {
            let header = reader.item(MapHeader::parse).await.map_err(Stop::in_body)?;
            check_header(&header, request, settings.partition)?;

            let lengths =
                Lengths { stored_bytes: header.stored_bytes, raw_bytes: header.raw_bytes };
            let map = request.attempts[0].map;
            let arrival = self.receive(&mut reader, &intake, map, lengths).await?;
            let now = network.now();
            self.meter.metrics().record(Latency::Fetch, now - std::mem::replace(&mut start, now));
            let is_first_copy = self.session.scheduler.lock().handle_delivered(request);
            if is_first_copy {
                settings.on_fetched.iter().for_each(|on_fetched| on_fetched(map));
                self.feed.deliver(arrival, &self.meter).await;
            }
        }
        Ok(())
    }

    async fn receive(
        &self,
        reader: &mut ReplyReader<'_, impl Socket>,
        intake: &Arc<Intake>,
        map: u32,
        lengths: Lengths,
    ) -> Result<Arrival, Stop> {
        let body_bytes = lengths.body_bytes(intake.rules.codec)?;
        let mut landing = Landing::sized(Arc::clone(intake), map, body_bytes, &self.meter).await;
        reader.body(&mut landing, body_bytes).await.map_err(Stop::in_body)?;
        let checksum = reader
            .item(|bytes| Ok(bytes.first_chunk().map(|checksum| (*checksum, checksum.len()))));
        let checksum = checksum.await.map_err(Stop::in_body)?;
        Ok(landing.finish(lengths, Some(checksum)).await?)
    }

    /// Hands what is left of a request back to the scheduler, and tells the caller of failures.
    fn settle(&self, request: Request, fault: Option<Fault>, network: &impl Network) -> Result<()> {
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

/// No checksum covers a header, and one flipped bit can turn an id into its neighbour's. So only the
/// map that is next in the request is taken, which is the order in which Hadoop answers.
fn check_header(header: &MapHeader, request: &Request, partition: u32) -> Result<(), Stop> {
    let position = request.attempts.iter().position(|attempt| *attempt.id == header.attempt);
    match position.filter(|_| header.partition == partition) {
        Some(0) => Ok(()),
        Some(_) => Err(Stop::Fault(Fault::OutOfOrder)),
        None => {
            let problem = format!(
                "it sent partition {} of {}, which was not asked for",
                header.partition, header.attempt
            );
            Err(Stop::failed(FailureKind::Data, problem, true))
        }
    }
}

fn check_head(head: Result<Reply, ReadError>) -> Result<(), Stop> {
    let (kind, problem) = match head {
        Ok(Reply::Ok) => return Ok(()),
        Ok(Reply::Busy { retry_after }) => return Err(Stop::Fault(Fault::Busy { retry_after })),
        Ok(Reply::Refused { status: 401 }) => (
            FailureKind::Handshake,
            "it answered 401: the secret is wrong, or it does not know this job".into(),
        ),
        Ok(Reply::Refused { status: status @ 500.. }) => (
            FailureKind::Server,
            format!(
                "it answered {status}; its output may be missing, so check that host's shuffle log"
            ),
        ),
        Ok(Reply::Refused { status }) => (
            FailureKind::Handshake,
            format!("it answered {status}; check that it is a shuffle server"),
        ),
        Ok(Reply::WrongHash) => (
            FailureKind::Handshake,
            "its ReplyHash is wrong, so it does not have this job's secret".into(),
        ),
        Ok(Reply::WrongVersion) => {
            (FailureKind::Handshake, "it is not a MapReduce shuffle server of version 1.0.0".into())
        }
        Err(ReadError::Garbled(error)) => (FailureKind::Handshake, error.to_string()),
        Err(ReadError::Socket(cause)) => {
            (FailureKind::Server, format!("no reply: {cause}; check that host's shuffle log"))
        }
        Err(ReadError::Fatal(error)) => return Err(Stop::Fatal(error)),
    };
    Err(Stop::failed(kind, problem, false))
}
