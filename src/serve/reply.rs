//! Lays out a reply before any of it is sent.
//!
//! Invariant: status 200 goes out only when every requested segment has been seen to exist, so a
//! missing map is a clean 500. A reply holds no open file, and copies at most [`COPIED_BYTES_MAX`].
//!
//! ```text
//! head, header, small segment, header, small segment, header │ large segment │ header │ large ...
//! └───────────────────────── one send ───────────────────────┴─── sendfile ──┘
//! ```

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use super::catalog::Catalog;
use super::request::{ErrorReply, Request};
use crate::format::IndexEntry;
use crate::format::shuffle::MapHeader;

/// A segment up to this size is copied, which costs less than its own system call and packet.
const SMALL_SEGMENT_BYTES: u64 = 16 << 10;
const COPIED_BYTES_MAX: u64 = 256 << 10;

const COMMON_HEADERS: &str = "name: mapreduce\r\nversion: 1.0.0\r\n";

/// Bytes from memory, then a range of a file.
pub struct ReplyPart {
    pub bytes: Vec<u8>,
    pub file: Option<(PathBuf, IndexEntry)>,
}

/// The answer to an authenticated request. `keep_alive` is how long the connection will wait for
/// another.
pub fn map_outputs(
    request: &Request,
    reply_hash: &str,
    keep_alive: Option<Duration>,
    catalog: &Catalog,
) -> Result<Vec<ReplyPart>, ErrorReply> {
    let mut body = Body::default();
    for map_id in &request.map_ids {
        let added = catalog.find(map_id, request.partition).and_then(|(path, entry)| {
            let added = body.add(map_id, request.partition, path, entry);
            added.map_err(|error| format!("file.out: {error}"))
        });
        added.map_err(|why| {
            ErrorReply::new("500 Internal Server Error", format!("{map_id}: {why}"))
        })?;
    }
    let Body { mut pieces, pending, .. } = body;
    if !pending.is_empty() {
        pieces.push(ReplyPart { bytes: pending, file: None });
    }

    let length = |piece: &ReplyPart| {
        piece.bytes.len() as u64 + piece.file.as_ref().map_or(0, |(_, entry)| entry.stored_bytes)
    };
    let length: u64 = pieces.iter().map(length).sum();
    let connection = match keep_alive {
        Some(idle) => format!("keep-alive\r\nKeep-Alive: timeout={}", idle.as_secs().max(1)),
        None => "close".into(),
    };
    let head = format!(
        "HTTP/1.1 200 OK\r\nReplyHash: {reply_hash}\r\n{COMMON_HEADERS}\
         Content-Length: {length}\r\nConnection: {connection}\r\n\r\n"
    );
    pieces[0].bytes.splice(..0, head.into_bytes());
    Ok(pieces)
}

#[derive(Default)]
struct Body {
    pieces: Vec<ReplyPart>,
    /// What follows the last of `pieces`.
    pending: Vec<u8>,
    copied_bytes: u64,
}

impl Body {
    fn add(
        &mut self,
        id: &str,
        partition: u32,
        path: PathBuf,
        entry: IndexEntry,
    ) -> io::Result<()> {
        let IndexEntry { offset, raw_bytes, stored_bytes } = entry;
        MapHeader { attempt: id.into(), stored_bytes, raw_bytes, partition }
            .encode(&mut self.pending);
        if stored_bytes <= SMALL_SEGMENT_BYTES.min(COPIED_BYTES_MAX - self.copied_bytes) {
            self.copied_bytes += stored_bytes;
            let start = self.pending.len();
            self.pending.resize(start + stored_bytes as usize, 0);
            let read = File::open(path)?.read_exact_at(&mut self.pending[start..], offset);
            return read.map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => truncated(),
                _ => error,
            });
        }
        if fs::metadata(&path)?.len() < offset.saturating_add(stored_bytes) {
            return Err(truncated());
        }
        let bytes = std::mem::take(&mut self.pending);
        self.pieces.push(ReplyPart { bytes, file: Some((path, entry)) });
        Ok(())
    }
}

pub fn truncated() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it is shorter than its index says")
}

pub fn refusal(ErrorReply { status, reason }: &ErrorReply) -> String {
    // Hadoop reads `Retry-After` as milliseconds.
    let retry = if status.starts_with("429") { "Retry-After: 1000\r\n" } else { "" };
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=UTF-8\r\n{COMMON_HEADERS}{retry}\
         Content-Length: {}\r\nConnection: close\r\n\r\n{reason}",
        reason.len()
    )
}
