//! What can be wrong with bytes or with a name. The caller adds whose bytes they were.

use std::io;

use super::{Codec, Writable};

/// Bytes that do not follow their format, or a name that selects no format.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// A name or class that is no [`Writable`].
    #[error("unsupported type {0:?}; the supported ones are {names}, or their Java classes", names = list(&Writable::ALL))]
    UnknownWritable(String),
    /// A name or class that is no [`Codec`].
    #[error("unsupported codec {0:?}; the supported ones are {names}, or their Java classes", names = list(&Codec::ALL))]
    UnknownCodec(String),
    /// A name that is no HMAC algorithm of the JDK.
    #[error(
        "unsupported HMAC algorithm {0:?}; the supported ones are the JDK's, such as HmacSHA1, HmacSHA256 and HmacSHA3-512"
    )]
    UnknownHmac(String),
    /// Zstandard data, in a build that leaves that codec out.
    #[error("this build has no zstd codec; rebuild ringmerge with the `zstd` feature")]
    ZstdNotBuilt,
    /// A `-k` option that `KeyFieldBasedComparator` cannot use.
    #[error("malformed key field option {0:?}; the form is -kFIELD[.CHAR][nr][,FIELD[.CHAR][nr]]")]
    KeyFieldOption(String),
    /// Key fields with nothing to separate them.
    #[error("the key field separator is empty; check mapreduce.map.output.key.field.separator")]
    KeyFieldSeparator,
    /// A key or value that is no instance of its declared type.
    #[error("{quoted} is not a serialized {expected}; check the job's key and value types")]
    Malformed {
        /// The declared type.
        expected: Writable,
        /// The bytes, as [`quote`] shows them.
        quoted: String,
    },
    /// Bytes that a codec rejects.
    #[error("not valid {codec} data ({reason}); check the job's map output codec")]
    Corrupt {
        /// The codec that was tried.
        codec: Codec,
        /// What it found.
        reason: String,
    },
    /// Compressed data that stops inside a block or stream.
    #[error("the {0} data ends early; check the job's map output codec")]
    Truncated(Codec),
    /// A chunk that Hadoop's decompressor would have no room for either.
    #[error(
        "a {codec} chunk of {chunk_bytes} bytes exceeds the codec's buffer of {buffer_bytes}; \
         check the job's map output codec and io.compression.codec.{codec}.buffersize"
    )]
    ChunkTooLarge {
        /// Snappy or LZ4.
        codec: Codec,
        /// The size claimed, before or after compression.
        chunk_bytes: usize,
        /// The limit.
        buffer_bytes: usize,
    },
    /// A stream whose decoder would outgrow the memory set aside for it.
    #[error(
        "a {codec} stream needs {needed_bytes} bytes of decoder state, but {state_bytes} were \
         set aside; compress all of a map output at one level"
    )]
    StateTooLarge {
        /// Bzip2 or Zstandard.
        codec: Codec,
        /// What the stream's header asks for.
        needed_bytes: usize,
        /// The limit.
        state_bytes: usize,
    },
    /// The system has no memory for a decoder.
    #[error("no memory for a {0} decoder; raise the process's limit, or lower the budget")]
    OutOfMemory(Codec),
    /// A codec buffer that leaves no room for a chunk.
    #[error(
        "io.compression.codec.{codec}.buffersize is {buffer_bytes}; set it to {} or more",
        Codec::BUFFER_BYTES_MIN
    )]
    BufferTooSmall {
        /// Snappy or LZ4.
        codec: Codec,
        /// The size given.
        buffer_bytes: usize,
    },
    /// An IFile record with a negative length, or one beyond 32 bits.
    #[error(
        "a record claims a key of {key_bytes} bytes and a value of {value_bytes}; \
         check the job's map output codec"
    )]
    RecordLengths {
        /// The key length as read.
        key_bytes: i64,
        /// The value length as read.
        value_bytes: i64,
    },
    /// A damaged `file.out.index`.
    #[error("damaged index: {0}")]
    Index(&'static str),
    /// A reply that breaks the shuffle protocol.
    #[error("not a shuffle reply: {0}")]
    Reply(String),
    /// An HTTP reply where a map output should begin, which is how Hadoop 2 reports a failure.
    #[error("the server sent an HTTP error in place of a map output; check its shuffle log")]
    SplicedReply,
}

impl From<FormatError> for io::Error {
    fn from(error: FormatError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

fn list(items: &[impl ToString]) -> String {
    let names: Vec<_> = items.iter().map(ToString::to_string).collect();
    names.join(", ")
}

/// Shows a key or value in a message: in quotes, escaped, and cut short if it is long.
pub fn quote(bytes: &[u8]) -> String {
    const SHOWN_BYTES_MAX: usize = 64;
    if bytes.len() <= SHOWN_BYTES_MAX {
        return format!("\"{}\"", bytes.escape_ascii());
    }
    let shown = bytes[..SHOWN_BYTES_MAX].escape_ascii();
    format!("\"{shown}\"... ({} bytes)", bytes.len())
}
