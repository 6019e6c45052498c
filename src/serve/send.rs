//! Sends a reply's pieces, at the server's rate.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::sys::sendfile::sendfile64;
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::Service;
use super::reply::{self, ReplyPart};
use crate::io::Duplex;

/// The most that one connection sends before others on its thread get a turn.
const SEND_BYTES_MAX: u64 = 2 << 20;
/// TLS cannot send from the page cache, so files pass through a buffer of this size.
const TLS_BUFFER_BYTES: u64 = 64 << 10;

pub async fn plain(service: &Service, stream: &TcpStream, pieces: &[ReplyPart]) -> io::Result<()> {
    for ReplyPart { bytes, file } in pieces {
        // A header shares its packet with the segment that follows.
        let flags = libc::MSG_NOSIGNAL | if file.is_some() { libc::MSG_MORE } else { 0 };
        send_all(service, stream, bytes.len() as u64, |done, count| {
            SockRef::from(stream).send_with_flags(&bytes[done as usize..][..count], flags)
        })
        .await?;
        if let Some((path, entry)) = file {
            let file = File::open(path)?;
            send_all(service, stream, entry.stored_bytes, |done, count| {
                let mut offset = (entry.offset + done) as i64;
                Ok(sendfile64(stream, &file, Some(&mut offset), count)?)
            })
            .await?;
        }
    }
    Ok(())
}

pub async fn through_tls(
    service: &Service,
    stream: &mut dyn Duplex,
    pieces: &[ReplyPart],
) -> io::Result<()> {
    let mut buffer = vec![0; slice_bytes(service).min(TLS_BUFFER_BYTES) as usize];
    for ReplyPart { bytes, file } in pieces {
        for slice in bytes.chunks(buffer.len()) {
            write(service, stream, slice).await?;
        }
        let Some((path, entry)) = file else { continue };
        let file = File::open(path)?;
        for done in (0..entry.stored_bytes).step_by(buffer.len()) {
            let len = (entry.stored_bytes - done).min(buffer.len() as u64) as usize;
            file.read_exact_at(&mut buffer[..len], entry.offset + done)?;
            write(service, stream, &buffer[..len]).await?;
        }
    }
    timeout(service.stall_timeout, stream.flush()).await?
}

async fn write(service: &Service, stream: &mut dyn Duplex, bytes: &[u8]) -> io::Result<()> {
    timeout(service.stall_timeout, stream.write_all(bytes)).await??;
    count_and_pace(service, bytes.len() as u64).await;
    Ok(())
}

/// Calls `send(bytes done, most to send)` whenever there is room, until `length` are sent.
async fn send_all(
    service: &Service,
    stream: &TcpStream,
    length: u64,
    send: impl Fn(u64, usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < length {
        let count = (length - done).min(slice_bytes(service)) as usize;
        let sending = stream.async_io(Interest::WRITABLE, || send(done, count));
        let sent = match timeout(service.stall_timeout, sending).await? {
            Ok(0) => return Err(reply::truncated()),
            Ok(sent) => sent as u64,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        done += sent;
        count_and_pace(service, sent).await;
    }
    Ok(())
}

/// The most to send in one call.
fn slice_bytes(service: &Service) -> u64 {
    service.pacer.as_ref().map_or(u64::MAX, |pacer| pacer.slice_bytes()).min(SEND_BYTES_MAX)
}

async fn count_and_pace(service: &Service, sent_bytes: u64) {
    service.meter.count(|stats| {
        stats.sent_bytes += sent_bytes;
        stats.send_calls += 1;
    });
    if let Some(pacer) = &service.pacer {
        sleep_until(pacer.book(sent_bytes, Instant::now())).await;
    } else if sent_bytes == SEND_BYTES_MAX {
        tokio::task::yield_now().await;
    }
}
