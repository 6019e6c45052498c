//! Accepts connections and answers their requests.
//!
//! Invariant: every wait for a client has a deadline, and a waiting client holds no thread. Files
//! are read on the server's threads, as in Hadoop: map outputs are mostly in the page cache.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::reply::{self, ReplyPart};
use super::request::{self, ErrorReply};
use super::{Service, send};
use crate::format::shuffle::Secret;
use crate::io::Duplex;

/// The most clients that are being sent a 429 at once. Others wait in the kernel's backlog.
pub const REFUSALS_MAX: usize = 64;
/// How long a refused client has to read the error reply.
const LINGER: Duration = Duration::from_millis(500);

pub async fn accept(listener: TcpListener, port: u16, service: Arc<Service>, limit: usize) {
    let served = Arc::new(Semaphore::new(limit.min(Semaphore::MAX_PERMITS)));
    let refused = Arc::new(Semaphore::new(REFUSALS_MAX));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors or memory, which closing connections give back.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let opening = Connection::open(stream, port, Arc::clone(&service));
        if let Ok(permit) = Arc::clone(&served).try_acquire_owned() {
            service.meter.count(|stats| stats.connections += 1);
            tokio::spawn(async move {
                if let Err(error) = async { opening.await?.serve().await }.await {
                    tracing::debug!(%error, "shuffle connection dropped");
                }
                drop(permit);
            });
        } else if let Ok(permit) = Arc::clone(&refused).acquire_owned().await {
            service.meter.count(|stats| stats.connections_refused += 1);
            tokio::spawn(async move {
                let refusal = ErrorReply::new("429 Too Many Requests", "too many connections");
                let _ = async { opening.await?.refuse(&refusal).await }.await;
                drop(permit);
            });
        }
    }
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<dyn Duplex>),
}

impl Stream {
    fn duplex(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => &mut **stream,
        }
    }
}

struct Connection {
    stream: Stream,
    /// The listening port, which clients sign.
    port: u16,
    service: Arc<Service>,
}

/// A reply that is ready to be sent.
struct Answer {
    pieces: Vec<ReplyPart>,
    maps: u64,
    keep_alive: bool,
}

impl Connection {
    async fn open(stream: TcpStream, port: u16, service: Arc<Service>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let stream = match &service.tls {
            Some(tls) => {
                Stream::Tls(timeout(service.idle_timeout, tls.handshake(stream, "")).await??)
            }
            None => Stream::Plain(stream),
        };
        Ok(Self { stream, port, service })
    }

    async fn serve(&mut self) -> io::Result<()> {
        let mut received = Vec::with_capacity(2048);
        loop {
            let next = timeout(self.service.idle_timeout, self.next_answer(&mut received));
            let answer = match next.await?? {
                None => return Ok(()),
                Some(Ok(answer)) => answer,
                Some(Err(refusal)) => {
                    self.service.meter.count(|stats| stats.requests_failed += 1);
                    return self.refuse(&refusal).await;
                }
            };
            let sent = match &mut self.stream {
                Stream::Plain(stream) => send::plain(&self.service, stream, &answer.pieces).await,
                Stream::Tls(stream) => {
                    send::through_tls(&self.service, &mut **stream, &answer.pieces).await
                }
            };
            self.service.meter.charge_cpu();
            self.service.meter.count(|stats| match sent {
                Ok(()) => {
                    (stats.requests, stats.maps) = (stats.requests + 1, stats.maps + answer.maps)
                }
                Err(_) => stats.requests_failed += 1,
            });
            sent?;
            if !answer.keep_alive {
                return timeout(LINGER, self.stream.duplex().shutdown()).await?;
            }
        }
    }

    /// Reads a request and decides on its answer. `None` means that the client has left.
    async fn next_answer(
        &mut self,
        received: &mut Vec<u8>,
    ) -> io::Result<Option<Result<Answer, ErrorReply>>> {
        loop {
            if let Some(answer) = self.answer(received).transpose() {
                return Ok(Some(answer));
            }
            if self.stream.duplex().read_buf(received).await? == 0 {
                return Ok(None);
            }
        }
    }

    /// Answers the first request in `received`, if it is whole, and removes it.
    fn answer(&self, received: &mut Vec<u8>) -> Result<Option<Answer>, ErrorReply> {
        let Some(request) = request::parse(received)? else {
            return Ok(None);
        };
        let service = &*self.service;
        let secret = Secret { algorithm: service.hmac, key: &service.secret };
        let reply_hash = request.authenticate(&service.job_id, secret, self.port)?;
        let keep_alive = service.keep_alive || request.keep_alive;
        let idle = keep_alive.then_some(service.idle_timeout);
        let pieces = reply::map_outputs(&request, &reply_hash, idle, &service.catalog)?;
        let answer = Answer { pieces, maps: request.map_ids.len() as u64, keep_alive };
        received.drain(..request.head_bytes);
        Ok(Some(answer))
    }

    async fn refuse(&mut self, refusal: &ErrorReply) -> io::Result<()> {
        tracing::debug!(refusal.status, refusal.reason, "shuffle request refused");
        let farewell = async {
            let stream = self.stream.duplex();
            stream.write_all(reply::refusal(refusal).as_bytes()).await?;
            stream.shutdown().await?;
            // Closing with unread input would send a reset, which can overtake the reply.
            tokio::io::copy(stream, &mut tokio::io::sink()).await.map(drop)
        };
        timeout(LINGER, farewell).await?
    }
}
