//! Hadoop's compression codecs, and what each costs in memory.
//!
//! Snappy and LZ4 are *block* codecs: independent chunks in Hadoop's own framing. The others are
//! *stream* codecs in their usual formats. Both kinds decode in memory that is known beforehand,
//! whatever the compression ratio.

mod allocator;
mod block;
mod bzip2;
mod decoder;
mod encoder;
mod joiner;
mod piece;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "zstd")]
mod zstd;

use std::fmt;
use std::str::FromStr;

pub use decoder::{DecodeReader, Decoder};
pub(crate) use encoder::{Encoder, StreamCompressor};
pub(crate) use joiner::Joiner;
pub(crate) use piece::{Compression, Compressor};

use super::FormatError;

/// How map output or final output is compressed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Codec {
    /// Not compressed.
    #[default]
    None,
    /// Hadoop's `DefaultCodec` and `DeflateCodec`: a zlib stream.
    Zlib,
    /// A gzip member.
    Gzip,
    /// A bzip2 stream.
    Bzip2,
    /// Raw snappy in Hadoop's blocks.
    Snappy,
    /// Raw LZ4 in Hadoop's blocks.
    Lz4,
    /// A Zstandard frame. Needs the `zstd` feature.
    Zstd,
}

impl Codec {
    /// Every codec.
    pub const ALL: [Self; 7] =
        [Self::None, Self::Zlib, Self::Gzip, Self::Bzip2, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The default of `io.compression.codec.snappy.buffersize` and of its LZ4 equivalent.
    pub const BUFFER_BYTES: usize = 256 << 10;
    /// The smallest snappy or LZ4 buffer size that output can be written for.
    pub const BUFFER_BYTES_MIN: usize = 256;

    fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::None => ("none", "", ""),
            Self::Zlib => ("zlib", ".deflate", "org.apache.hadoop.io.compress.DefaultCodec"),
            Self::Gzip => ("gzip", ".gz", "org.apache.hadoop.io.compress.GzipCodec"),
            Self::Bzip2 => ("bzip2", ".bz2", "org.apache.hadoop.io.compress.BZip2Codec"),
            Self::Snappy => ("snappy", ".snappy", "org.apache.hadoop.io.compress.SnappyCodec"),
            Self::Lz4 => ("lz4", ".lz4", "org.apache.hadoop.io.compress.Lz4Codec"),
            Self::Zstd => ("zstd", ".zst", "org.apache.hadoop.io.compress.ZStandardCodec"),
        }
    }

    /// The full name of the Java class. [`Codec::None`] has none.
    pub fn class_name(self) -> Option<&'static str> {
        (self != Self::None).then(|| self.names().2)
    }

    /// The ending of a compressed text file's name, such as `.gz`. Empty for [`Codec::None`].
    pub fn suffix(self) -> &'static str {
        self.names().1
    }

    /// The most that [`Decoder::decode`] grows its `output` to.
    pub fn output_bytes(self, buffer_bytes: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Snappy | Self::Lz4 => buffer_bytes,
            Self::Zlib | Self::Gzip | Self::Bzip2 | Self::Zstd => stream::OUTPUT_BYTES,
        }
    }

    /// The most that [`Decoder::decode`] grows its `staging` to.
    pub fn staging_bytes(self, buffer_bytes: usize) -> usize {
        match self {
            Self::Snappy | Self::Lz4 => buffer_bytes,
            _ => 0,
        }
    }

    /// The most heap that a [`Decoder`] needs for a stream that begins with `head`.
    ///
    /// Bzip2 and Zstandard declare it in their first 18 bytes. Given too few to tell, this
    /// allows for bzip2's highest level and for a Zstandard window of 8 MiB.
    pub fn state_bytes(self, head: &[u8]) -> usize {
        match self {
            Self::None | Self::Snappy | Self::Lz4 => 0,
            _ => stream::state_bytes(self, head),
        }
    }

    /// Fails for [`Codec::Zstd`] in a build without the `zstd` feature.
    pub fn check_built(self) -> Result<(), FormatError> {
        if self == Self::Zstd && !cfg!(feature = "zstd") {
            return Err(FormatError::ZstdNotBuilt);
        }
        Ok(())
    }

    /// Fails if this codec's output cannot be written for a reader with such a buffer.
    pub(crate) fn check_buffer(self, buffer_bytes: usize) -> Result<(), FormatError> {
        if matches!(self, Self::Snappy | Self::Lz4) && buffer_bytes < Self::BUFFER_BYTES_MIN {
            return Err(FormatError::BufferTooSmall { codec: self, buffer_bytes });
        }
        Ok(())
    }

    #[cold]
    fn corrupt(self, reason: impl ToString) -> FormatError {
        FormatError::Corrupt { codec: self, reason: reason.to_string() }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names().0)
    }
}

impl FromStr for Codec {
    type Err = FormatError;

    /// Takes a short name such as `snappy`, or the Java class with or without its package.
    fn from_str(name: &str) -> Result<Self, FormatError> {
        let is = |short| name.eq_ignore_ascii_case(short);
        let is_class = |class| super::names_class(name, class);
        if is("default") || is("deflate") || is_class("org.apache.hadoop.io.compress.DeflateCodec")
        {
            return Ok(Self::Zlib);
        }
        Self::ALL
            .into_iter()
            .find(|codec| is(codec.names().0) || codec.class_name().is_some_and(is_class))
            .ok_or_else(|| FormatError::UnknownCodec(name.to_owned()))
    }
}

/// What one call of a codec's library did.
struct Step {
    read_bytes: usize,
    written_bytes: usize,
    is_end: bool,
}

/// Makes `buffer` at least `len` long, in few steps, and never longer than `len_max`.
fn grow(buffer: &mut Vec<u8>, len: usize, len_max: usize) {
    if buffer.len() < len {
        let len = len.next_power_of_two().min(len_max);
        buffer.reserve_exact(len - buffer.len());
        buffer.resize(len, 0);
    }
}
