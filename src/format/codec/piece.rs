//! Compresses one piece of a stream independently of the others, so that pieces can run in
//! parallel.
//!
//! Invariant: a piece's bytes depend only on its plain bytes, and not on what its compressor did
//! before. A [`Joiner`](super::Joiner) makes one stream of the pieces.

use std::io;
use std::ops::Range;

use flate2::{FlushCompress, Status};

use super::block::{BlockEncoder, plain_chunk_bytes};
use super::{Codec, FormatError, bzip2};

/// A codec, and the buffer that its reader has.
#[derive(Debug, Clone, Copy)]
pub struct Compression {
    codec: Codec,
    buffer_bytes: usize,
}

impl Compression {
    /// For a reader with default settings.
    pub fn of(codec: Codec) -> Self {
        Self { codec, buffer_bytes: Codec::BUFFER_BYTES }
    }

    /// For a reader with this buffer size, capped at the default so that default readers work too.
    pub fn with_buffer(codec: Codec, buffer_bytes: usize) -> Result<Self, FormatError> {
        codec.check_buffer(buffer_bytes)?;
        Ok(Self { codec, buffer_bytes: buffer_bytes.min(Codec::BUFFER_BYTES) })
    }

    pub fn codec(self) -> Codec {
        self.codec
    }

    /// The length of every piece but the last: long enough that starting afresh costs little.
    pub fn piece_bytes(self) -> usize {
        match self.codec {
            Codec::None => 0,
            Codec::Zlib | Codec::Gzip => 512 << 10,
            Codec::Bzip2 => bzip2::ONE_BLOCK_BYTES,
            Codec::Zstd => 1 << 20,
            Codec::Snappy | Codec::Lz4 => {
                let chunk_bytes = plain_chunk_bytes(self.codec, self.buffer_bytes);
                Codec::BUFFER_BYTES / chunk_bytes * chunk_bytes
            }
        }
    }

    /// An output size that is enough for any codec to compress `plain_bytes`.
    pub fn bound_bytes(plain_bytes: usize) -> usize {
        plain_bytes + plain_bytes / 5 + 1024
    }

    /// The most memory that a [`Compressor`] and one plain piece take, whatever the buffer.
    pub fn memory_bytes(self) -> usize {
        let (piece_bytes, state_bytes) = match self.codec {
            Codec::None => return 0,
            Codec::Zlib | Codec::Gzip => (self.piece_bytes(), 512 << 10),
            Codec::Snappy | Codec::Lz4 => (Codec::BUFFER_BYTES, 64 << 10),
            Codec::Zstd => (self.piece_bytes(), 3 << 20),
            // The figure in bzip2's manual.
            Codec::Bzip2 => (self.piece_bytes(), 7_600_000),
        };
        piece_bytes + Self::bound_bytes(piece_bytes) + state_bytes
    }
}

/// Holds a codec's state and its last compressed piece. Both are reused for the next piece.
pub struct Compressor {
    codec: Codec,
    state: State,
    out: Vec<u8>,
    filled: Range<usize>,
    plain_bytes: usize,
    checksum: u32,
}

enum State {
    Deflate(flate2::Compress),
    Bzip2,
    Block(BlockEncoder),
    #[cfg(feature = "zstd")]
    Zstd(super::zstd::Encoder),
}

/// A compressed piece.
pub struct Piece<'a> {
    /// Empty only for the one piece of an empty stream.
    pub(super) bytes: &'a [u8],
    pub(super) plain_bytes: usize,
    /// The checksum of the plain bytes: Adler-32 for zlib, and CRC-32 for gzip.
    pub(super) checksum: u32,
}

impl Compressor {
    /// Allocates here and not on first use, so the memory is from the owner's `malloc` arena.
    ///
    /// # Panics
    /// On [`Codec::None`].
    pub fn new(compression: Compression) -> io::Result<Self> {
        let Compression { codec, buffer_bytes } = compression;
        let state = match codec {
            Codec::None => panic!("plain data needs no compressor"),
            Codec::Zlib | Codec::Gzip => {
                State::Deflate(flate2::Compress::new(flate2::Compression::default(), false))
            }
            Codec::Bzip2 => State::Bzip2,
            Codec::Snappy | Codec::Lz4 => State::Block(BlockEncoder::new(codec, buffer_bytes)),
            #[cfg(feature = "zstd")]
            Codec::Zstd => State::Zstd(super::zstd::Encoder::new()?),
            #[cfg(not(feature = "zstd"))]
            Codec::Zstd => return Err(FormatError::ZstdNotBuilt.into()),
        };
        let out = Vec::with_capacity(Compression::bound_bytes(compression.piece_bytes()));
        Ok(Self { codec, state, out, filled: 0..0, plain_bytes: 0, checksum: 0 })
    }

    /// Compresses up to [`Compression::piece_bytes`]. Only a stream's last piece may be empty.
    pub fn compress(&mut self, plain: &[u8], is_last: bool) -> io::Result<()> {
        let room_bytes = Compression::bound_bytes(plain.len());
        self.out.resize(self.out.len().max(room_bytes), 0);
        let out = &mut self.out[..room_bytes];
        self.filled = match &mut self.state {
            State::Deflate(deflate) => {
                deflate.reset();
                // A sync flush ends on a byte, and leaves the stream open.
                let flush = if is_last { FlushCompress::Finish } else { FlushCompress::Sync };
                let status = deflate.compress(plain, out, flush)?;
                let (read, written) = (deflate.total_in() as usize, deflate.total_out() as usize);
                assert!(read == plain.len() && written < room_bytes, "the worst case has room");
                assert_eq!(status == Status::StreamEnd, is_last);
                0..written
            }
            _ if plain.is_empty() => 0..0,
            State::Bzip2 => 0..bzip2::compress(plain, out)?,
            State::Block(blocks) => 0..blocks.compress(plain, out),
            #[cfg(feature = "zstd")]
            State::Zstd(zstd) => zstd.compress(plain, out)?,
        };
        self.plain_bytes = plain.len();
        self.checksum = match self.codec {
            Codec::Zlib => adler2::adler32_slice(plain),
            Codec::Gzip => crc32fast::hash(plain),
            _ => 0,
        };
        Ok(())
    }

    /// What [`compress`](Self::compress) last made.
    pub fn piece(&self) -> Piece<'_> {
        let Self { plain_bytes, checksum, .. } = *self;
        Piece { bytes: &self.out[self.filled.clone()], plain_bytes, checksum }
    }
}
