//! Makes a run of each sorted file as the merge reads it, and checks the order of its lines.

use std::io::{self, Read};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anyhow::{Context as _, Result};
use futures_lite::io::AssertAsync;
use futures_lite::{AsyncRead, Stream};

use super::encoder::LineEncoder;
use super::reader::{BadLine, Lines, Readers};
use super::stash::Stash;
use crate::format::{ifile, quote};
use crate::io::Pulled;
use crate::kernel::HEAD_BYTES;
use crate::merge::RUN_END;
use crate::{Order, Source};

/// A batch of records ends once it reaches this size.
const BATCH_BYTES: usize = 32 << 10;

/// A longer value waits in the stash, so that an input's memory does not depend on its lines.
const VALUE_BYTES_MAX: usize = 64 << 10;

/// The size that the merge assumes for a stream, whose real size is unknown.
const STREAM_BYTES: u64 = 1 << 30;

/// Makes a merge input from a sorted file. `map` is the file's number.
pub(super) fn source(
    map: u32,
    lines: Lines,
    encoder: LineEncoder,
    order: Order,
    readers: &Readers,
) -> Result<Source> {
    let input = Arc::clone(&lines.input);
    let (stash, bytes, saved_key) = (Arc::clone(&encoder.stash), Vec::new(), Vec::new());
    let batch = Batch { map, order, stash, bytes, long_value: 0..0, key: None, saved_key };
    let run = Run { lines, encoder, batch, sent_bytes: 0, has_ended: false };
    // Covers the batch, three keys (in the batch, in the encoder, and the previous key), and a
    // stream's pieces in transit.
    let own_bytes = 4 * BATCH_BYTES + VALUE_BYTES_MAX + 3 * HEAD_BYTES + readers.buffer_bytes;
    Ok(Source::pulled(Pulled {
        reader: match input.file {
            Some(_) => Box::pin(AssertAsync::new(run)),
            None => Box::pin(Threaded::start(run)?),
        },
        state_bytes: own_bytes as u64 + input.decoder_bytes(readers.opening.has_ample_memory),
        expected_bytes: input.expected_bytes().unwrap_or(STREAM_BYTES),
        map,
        name: input.name.clone(),
    }))
}

struct Run {
    lines: Lines,
    encoder: LineEncoder,
    batch: Batch,
    sent_bytes: usize,
    has_ended: bool,
}

/// The records that have been made and not all sent.
struct Batch {
    map: u32,
    order: Order,
    stash: Arc<Stash>,
    bytes: Vec<u8>,
    /// The last record's value, if that is in the stash.
    long_value: Range<u64>,
    /// Where the last key is in `bytes`. If `None`, the last key is `saved_key`.
    key: Option<Range<usize>>,
    saved_key: Vec<u8>,
}

impl Batch {
    /// Appends a record, and returns whether there is room for more.
    #[inline(always)]
    fn push(&mut self, line: &[u8], key: &[u8], value: &[u8]) -> Result<bool> {
        let previous = self.key.clone().map_or(&self.saved_key[..], |key| &self.bytes[key]);
        let is_in_order = match key.len() <= HEAD_BYTES {
            true => previous <= key,
            false => self.order.compare(previous, key).is_some_and(|order| order.is_le()),
        };
        if !is_in_order {
            return Err(unsorted(line));
        }
        self.bytes.extend_from_slice(&self.map.to_le_bytes());
        ifile::encode_header(key.len(), value.len(), &mut self.bytes);
        self.key = Some(self.bytes.len()..self.bytes.len() + key.len());
        self.bytes.extend_from_slice(key);
        if value.len() > VALUE_BYTES_MAX {
            let mut entry = self.stash.entry();
            entry.put(value, 0);
            self.long_value = entry.finish()?;
            return Ok(false);
        }
        self.bytes.extend_from_slice(value);
        Ok(self.bytes.len() < BATCH_BYTES)
    }

    fn clear(&mut self) {
        if let Some(key) = self.key.take() {
            self.bytes[key].clone_into(&mut self.saved_key);
        }
        self.bytes.clear();
    }
}

#[cold]
fn unsorted(line: &[u8]) -> anyhow::Error {
    let problem = format!(
        "{} belongs before the line above it; sort the file by the same keys first (with GNU sort, set LC_ALL=C; for --reducer without -t, also add `b` to each key)",
        quote(line)
    );
    BadLine(format!("the file is not sorted: {problem}")).into()
}

impl Read for Run {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { lines, encoder, batch, .. } = self;
        while self.sent_bytes == batch.bytes.len() {
            if !batch.long_value.is_empty() {
                return batch.stash.read(&mut batch.long_value, buffer).map(<[u8]>::len);
            }
            if self.has_ended {
                return Ok(0);
            }
            batch.clear();
            self.sent_bytes = 0;
            let has_more = lines
                .read_some(|line| encoder.encode(line, |key, value| batch.push(line, key, value)));
            if !has_more.map_err(|error| io::Error::other(format!("{error:#}")))? {
                encoder.finish();
                batch.bytes.extend(RUN_END);
                self.has_ended = true;
            }
        }
        let len = (&batch.bytes[self.sent_bytes..]).read(buffer)?;
        self.sent_bytes += len;
        Ok(len)
    }
}

/// A run that is read on a thread of its own, since a read of a pipe can wait for ever.
struct Threaded {
    pieces: Pin<Box<async_channel::Receiver<io::Result<Vec<u8>>>>>,
    piece: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Threaded {
    fn start(mut run: Run) -> Result<Self> {
        let (sender, pieces) = async_channel::bounded(1);
        let read = move || {
            loop {
                let mut piece = vec![0; BATCH_BYTES];
                let piece = run.read(&mut piece).map(|len| {
                    piece.truncate(len);
                    piece
                });
                let is_last = !piece.as_ref().is_ok_and(|piece| !piece.is_empty());
                if sender.send_blocking(piece).is_err() || is_last {
                    return;
                }
            }
        };
        std::thread::Builder::new()
            .name("reader".into())
            .spawn(read)
            .context("cannot start a thread")?;
        Ok(Self { pieces: Box::pin(pieces), piece: Default::default(), has_ended: false })
    }
}

impl AsyncRead for Threaded {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let len = self.piece.read(buffer)?;
            if len > 0 || self.has_ended {
                return Poll::Ready(Ok(len));
            }
            let piece = ready!(self.pieces.as_mut().poll_next(cx));
            let piece = piece.unwrap_or_else(|| Err(io::Error::other("its reader panicked")))?;
            (self.has_ended, self.piece) = (piece.is_empty(), io::Cursor::new(piece));
        }
    }
}
