//! Accepts connections and moves their bytes.
//!
//! Invariant: every wait for a client has a deadline, and a waiting client holds no thread. Files
//! are read on the server's threads, as in Hadoop: map outputs are mostly in the page cache.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::sendfile::sendfile64;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Service;
use super::reply::{self, Piece};
use super::request::{self, Refusal};
use crate::format::shuffle::Secret;

/// Clients over the limit that are being told so at once. Others wait in the kernel's backlog.
pub const REFUSALS_MAX: usize = 64;
/// How long a refused client has to read why.
const LINGER: Duration = Duration::from_millis(500);
/// The most that one connection sends before others on its thread get a turn.
const SEND_BYTES_MAX: u64 = 2 << 20;

pub async fn accept(listener: TcpListener, port: u16, service: Arc<Service>, limit: usize) {
    let served = Arc::new(Semaphore::new(limit.min(Semaphore::MAX_PERMITS)));
    let refused = Arc::new(Semaphore::new(REFUSALS_MAX));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors or memory, which closing connections give back.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let mut connection = Connection { stream, port, service: Arc::clone(&service) };
        if let Ok(permit) = Arc::clone(&served).try_acquire_owned() {
            service.meter.count(|stats| stats.connections += 1);
            tokio::spawn(async move {
                if let Err(error) = connection.serve().await {
                    tracing::debug!(%error, "shuffle connection dropped");
                }
                drop(permit);
            });
        } else if let Ok(permit) = Arc::clone(&refused).acquire_owned().await {
            service.meter.count(|stats| stats.connections_refused += 1);
            tokio::spawn(async move {
                let refusal = Refusal::new("429 Too Many Requests", "too many connections");
                let _ = connection.refuse(&refusal).await;
                drop(permit);
            });
        }
    }
}

struct Connection {
    stream: TcpStream,
    /// The listening port, which clients sign.
    port: u16,
    service: Arc<Service>,
}

/// A reply that is ready to be sent.
struct Answer {
    pieces: Vec<Piece>,
    maps: u64,
    keep_alive: bool,
}

impl Connection {
    async fn serve(&mut self) -> io::Result<()> {
        self.stream.set_nodelay(true)?;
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
            let sent = self.send(&answer.pieces).await;
            self.service.meter.charge_cpu();
            self.service.meter.count(|stats| match sent {
                Ok(()) => {
                    (stats.requests, stats.maps) = (stats.requests + 1, stats.maps + answer.maps)
                }
                Err(_) => stats.requests_failed += 1,
            });
            if sent.is_err() || !answer.keep_alive {
                return sent;
            }
        }
    }

    /// Reads a request and decides on its answer. `None` means that the client has left.
    async fn next_answer(
        &mut self,
        received: &mut Vec<u8>,
    ) -> io::Result<Option<Result<Answer, Refusal>>> {
        loop {
            if let Some(answer) = self.answer(received).transpose() {
                return Ok(Some(answer));
            }
            if self.stream.read_buf(received).await? == 0 {
                return Ok(None);
            }
        }
    }

    /// Answers the first request in `received`, if it is whole, and removes it.
    fn answer(&self, received: &mut Vec<u8>) -> Result<Option<Answer>, Refusal> {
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

    async fn send(&self, pieces: &[Piece]) -> io::Result<()> {
        for Piece { bytes, file } in pieces {
            // A header shares its packet with the segment that follows.
            let flags = libc::MSG_NOSIGNAL | if file.is_some() { libc::MSG_MORE } else { 0 };
            self.send_all(bytes.len() as u64, |done, count| {
                let bytes = &bytes[done as usize..][..count];
                SockRef::from(&self.stream).send_with_flags(bytes, flags)
            })
            .await?;
            if let Some((path, entry)) = file {
                let file = File::open(path)?;
                self.send_all(entry.stored_bytes, |done, count| {
                    let mut offset = (entry.offset + done) as i64;
                    Ok(sendfile64(&self.stream, &file, Some(&mut offset), count)?)
                })
                .await?;
            }
        }
        Ok(())
    }

    /// Calls `send(bytes done, most to send)` whenever there is room, until `length` are sent.
    async fn send_all(
        &self,
        length: u64,
        send: impl Fn(u64, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let Service { pacer, meter, stall_timeout, .. } = &*self.service;
        let slice_bytes = pacer.as_ref().map_or(u64::MAX, |pacer| pacer.slice_bytes());
        let mut done = 0;
        while done < length {
            let count = (length - done).min(slice_bytes).min(SEND_BYTES_MAX) as usize;
            let sending = self.stream.async_io(Interest::WRITABLE, || send(done, count));
            let sent = match timeout(*stall_timeout, sending).await? {
                Ok(0) => return Err(reply::truncated()),
                Ok(sent) => sent as u64,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            done += sent;
            meter.count(|stats| {
                stats.sent_bytes += sent;
                stats.send_calls += 1;
            });
            if let Some(pacer) = pacer {
                sleep_until(pacer.book(sent, Instant::now())).await;
            } else if sent == SEND_BYTES_MAX {
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    async fn refuse(&mut self, refusal: &Refusal) -> io::Result<()> {
        tracing::debug!(refusal.status, refusal.reason, "shuffle request refused");
        let farewell = async {
            self.stream.write_all(reply::refusal(refusal).as_bytes()).await?;
            self.stream.shutdown().await?;
            // Closing with unread input would send a reset, which can overtake the reply.
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
        };
        timeout(LINGER, farewell).await?
    }
}
