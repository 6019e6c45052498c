//! Compresses whole streams on the calling thread, as Hadoop's codecs do at their default levels.

use std::io::{self, Write};

use super::{Codec, Compression, Compressor, Joiner};

/// Writes one compressed stream, which is whole only after [`finish`](Self::finish).
pub struct Encoder<W> {
    out: W,
    /// `None` passes bytes through.
    stream: Option<(Compressor, Joiner)>,
    /// The open piece. A full one waits for more bytes, since the last piece ends the stream.
    plain: Vec<u8>,
    piece_bytes: usize,
}

impl<W: Write> Encoder<W> {
    /// Starts a stream. With [`Codec::None`] bytes pass through.
    pub fn new(out: W, codec: Codec) -> io::Result<Self> {
        let compression = Compression::of(codec);
        let stream = match codec {
            Codec::None => None,
            _ => Some((Compressor::new(compression)?, Joiner::new(codec))),
        };
        Ok(Self { out, stream, plain: Vec::new(), piece_bytes: compression.piece_bytes() })
    }

    /// Ends the stream and returns the writer, without flushing it.
    pub fn finish(mut self) -> io::Result<W> {
        if let Some((mut compressor, mut joiner)) = self.stream {
            compressor.compress(&self.plain, true)?;
            joiner.append(compressor.piece(), &mut self.out)?;
            joiner.finish(&mut self.out)?;
        }
        Ok(self.out)
    }

    pub fn get_mut(&mut self) -> &mut W {
        &mut self.out
    }
}

impl<W: Write> Write for Encoder<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((compressor, joiner)) = &mut self.stream else {
            return self.out.write(bytes);
        };
        if self.plain.len() == self.piece_bytes && !bytes.is_empty() {
            compressor.compress(&self.plain, false)?;
            joiner.append(compressor.piece(), &mut self.out)?;
            self.plain.clear();
        }
        let taken = bytes.len().min(self.piece_bytes - self.plain.len());
        self.plain.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    /// Does not compress the open piece.
    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Compresses each slice as a separate stream, reusing one compressor.
pub struct StreamCompressor {
    compression: Compression,
    compressor: Compressor,
}

impl StreamCompressor {
    pub fn new(compression: Compression) -> io::Result<Self> {
        Ok(Self { compression, compressor: Compressor::new(compression)? })
    }

    pub fn compress(&mut self, mut plain: &[u8], out: &mut impl Write) -> io::Result<()> {
        let mut joiner = Joiner::new(self.compression.codec());
        loop {
            let piece;
            (piece, plain) = plain.split_at(plain.len().min(self.compression.piece_bytes()));
            self.compressor.compress(piece, plain.is_empty())?;
            joiner.append(self.compressor.piece(), out)?;
            if plain.is_empty() {
                return joiner.finish(out);
            }
        }
    }
}
