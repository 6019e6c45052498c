//! Compresses a text file on all cores.
//!
//! Invariant: the stream is cut at every multiple of the codec's piece size, and nowhere else.

use std::io::{self, Write};

use super::SinkOptions;
use super::pipeline::{Task, TaskQueue};
use crate::format::{Codec, Compression, Compressor, Joiner};

/// Writes one compressed stream, which is whole only after [`finish`](Self::finish).
pub struct CompressedWriter<W> {
    out: W,
    /// `None` passes bytes through.
    stream: Option<(TaskQueue<CompressTask>, Joiner)>,
    piece_bytes: usize,
}

struct CompressTask {
    plain: Vec<u8>,
    is_last: bool,
    compressor: Compressor,
}

impl Task for CompressTask {
    fn run(&mut self) -> io::Result<()> {
        self.compressor.compress(&self.plain, self.is_last)
    }
}

impl CompressTask {
    fn deliver(&mut self, joiner: &mut Joiner, out: &mut impl Write) -> io::Result<()> {
        self.plain.clear();
        joiner.append(self.compressor.piece(), out)
    }
}

impl<W: Write> CompressedWriter<W> {
    pub fn new(out: W, compression: Compression, options: &SinkOptions) -> io::Result<Self> {
        let piece_bytes = compression.piece_bytes();
        let new_piece = move || {
            let compressor = Compressor::new(compression)?;
            Ok(CompressTask { plain: Vec::with_capacity(piece_bytes), is_last: false, compressor })
        };
        let stream = match compression.codec() {
            Codec::None => None,
            codec => {
                Some((options.pipeline(compression.memory_bytes(), new_piece)?, Joiner::new(codec)))
            }
        };
        Ok(Self { out, stream, piece_bytes })
    }

    /// Ends the stream and returns the writer, without flushing it.
    pub fn finish(mut self) -> io::Result<W> {
        if let Some((mut pieces, mut joiner)) = self.stream {
            pieces.open.is_last = true;
            pieces.flush(|piece| piece.deliver(&mut joiner, &mut self.out))?;
            joiner.finish(&mut self.out)?;
        }
        Ok(self.out)
    }
}

impl<W: Write> Write for CompressedWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((pieces, joiner)) = &mut self.stream else {
            return self.out.write(bytes);
        };
        // Submit a full piece only when more bytes come, since the last piece must end the stream.
        if pieces.open.plain.len() == self.piece_bytes && !bytes.is_empty() {
            pieces.submit(|piece| piece.deliver(joiner, &mut self.out))?;
        }
        let taken = bytes.len().min(self.piece_bytes - pieces.open.plain.len());
        pieces.open.plain.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    /// Does not compress the open piece.
    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
