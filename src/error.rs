//! Why a node could not start, or a reduce could not finish.

use std::io;
use std::path::PathBuf;

use crate::format::FormatError;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the caller's own.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, where, and what to do about it.
///
/// The first error of a reduce ends it and is returned once, by its [`Groups`](crate::Groups).
/// Every other call on that reduce gives [`Error::Stopped`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A setting or an argument is wrong.
    #[error("{0}")]
    Invalid(String),

    /// The system refused something that a node needs.
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },

    /// A local map output, its index, or the caller's reader could not be read.
    #[error("map {map}: cannot read {from}: {cause}")]
    Unreadable { map: u32, from: String, cause: io::Error },

    /// A local map output is not what its index or checksum says.
    #[error("map {map}: {from}: {damage}")]
    Damaged { map: u32, from: String, damage: Damage },

    /// A map output has a good checksum, and still does not parse as records.
    #[error("map {map}: {problem}")]
    Malformed { map: u32, problem: String },

    /// A key is not an instance of the job's key type.
    #[error("map {map}: the key {key} is not a serialized {expected}; check the job's key type")]
    WrongKeyType { map: u32, key: String, expected: String },

    /// An input is not in the job's order.
    #[error(
        "input {map} is not sorted: {previous} comes before {key}; check that it is in the job's order"
    )]
    Unsorted { map: u32, previous: String, key: String },

    /// A key is longer than [`NodeBuilder::max_key_bytes`](crate::NodeBuilder::max_key_bytes).
    #[error(
        "input {map}: a key of {size_bytes} bytes is over the limit of {limit_bytes}; raise the maximum key size"
    )]
    KeyTooLarge { map: u32, size_bytes: u64, limit_bytes: u64 },

    /// A record is larger than an eighth of the memory that the node started with, or than a
    /// lowered memory has room for.
    #[error(
        "input {map}: a record of {size_bytes} bytes is over the limit of {limit_bytes}; \
         start with a memory budget of at least eight times the record's size"
    )]
    RecordTooLarge { map: u32, size_bytes: u64, limit_bytes: u64 },

    /// A map output cannot be decompressed inside the budget.
    #[error(
        "map {map}: decompressing it takes {size_bytes} bytes of memory, but a merge may use only \
         {limit_bytes}; give the node more memory"
    )]
    CodecTooLarge { map: u32, size_bytes: u64, limit_bytes: u64 },

    /// A map output could not be fetched, and retrying did not help.
    #[error("map {map} ({attempt}) from {host}: gave up at try {tries}: {problem}")]
    Fetch { map: u32, attempt: String, host: String, tries: u32, problem: String },

    /// A server has closed a connection of a [one-pass](crate::OnePass) merge, and has no room for
    /// another.
    #[error(
        "map {map}: {host} allows too few connections to read all of its map outputs at once; \
         turn one-pass merging off"
    )]
    ServerFull { map: u32, host: String },

    /// The network loses packets under the many connections of
    /// [`OnePass::Auto`](crate::OnePass::Auto).
    #[error(
        "{connections} connections have lost packets, which makes one-pass merging slow; turn it off"
    )]
    Congested { connections: u32 },

    /// The [`Inputs`](crate::Inputs) were dropped before every map had a source.
    #[error("input {map} was never delivered ({missing} missing in all); add or skip every one")]
    MissingMap { map: u32, missing: u32 },

    /// A [`MapWriter`](crate::MapWriter) was dropped before it was finished, or a push was dropped
    /// while it was pending.
    #[error("input {map} was abandoned before its end; await every push, and finish any writer")]
    Abandoned { map: u32 },

    /// The caller's own [`Source`](crate::Source) failed. [`Error::downcast`] gives its error type
    /// back.
    #[error("input {map}: {cause}")]
    Source { map: u32, cause: Box<dyn std::error::Error + Send + Sync> },

    /// The node is full and the reduce cannot wait: either a `try_` method was starting it, or it
    /// reads or is read by another reduce.
    #[error("the node is full; try again when a reduce has ended, or give it more memory")]
    Full,

    /// The [`Inputs`](crate::Inputs) of an uncounted reduce were dropped before they were counted.
    #[error("`Inputs` was dropped before the number of inputs was set; call set_count first")]
    Uncounted,

    /// A [`SortWriter`](crate::SortWriter) was not finished, so the sort may lack records.
    #[error("writer {writer} of the sort was not finished; finish each writer before the sorter")]
    Unfinished { writer: u32 },

    /// A scratch file could not be made, written or read.
    #[error("scratch directory {}: {cause}; check that disk and its free space, or name another directory", dir.display())]
    Scratch { dir: PathBuf, cause: io::Error },

    /// The reduce needs more scratch space than the node may use.
    #[error(
        "the data does not fit in memory plus {limit_bytes} bytes of scratch; raise the memory or the scratch limit"
    )]
    ScratchLimit { limit_bytes: u64 },

    /// The combiner failed. [`Error::downcast`] gives its own error type back.
    #[error("the combiner failed: {0}")]
    Combiner(Box<dyn std::error::Error + Send + Sync>),

    /// The combiner emitted a key that is out of order at the position of its input.
    #[error("the combiner's output is out of order: it emitted {key} for the key {expected}")]
    CombinerOrder { key: String, expected: String },

    /// A comparator, a combiner or the engine panicked on one of the node's threads.
    #[error("a stage of the reduce panicked: {0}")]
    Panicked(String),

    /// The reduce was cancelled, or its node was dropped.
    #[error("the reduce was cancelled")]
    Cancelled,

    /// The reduce has failed. The original error is returned by its `Groups`.
    #[error("the reduce has stopped: {0}")]
    Stopped(String),
}

impl Error {
    /// The error of your own source or combiner, if it is an `E`.
    ///
    /// # Errors
    /// Any other error, unchanged.
    pub fn downcast<E: std::error::Error + 'static>(self) -> Result<E> {
        match self {
            Self::Source { map, cause } => {
                cause.downcast().map_err(|cause| Self::Source { map, cause })
            }
            Self::Combiner(cause) => cause.downcast().map_err(Self::Combiner),
            other => Err(other),
        }
        .map(|cause| *cause)
    }

    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), cause: cause.into() }
    }
}

/// How a map output differs from what was promised about it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// The bytes do not have the CRC-32 that follows them.
    #[error("its checksum does not match, so it is damaged; rerun the map")]
    Checksum,

    /// The stored and the raw length do not fit the job's codec.
    #[error(
        "its stored size ({stored_bytes} bytes) does not match its uncompressed size \
         ({raw_bytes} bytes); check the job's codec setting"
    )]
    Lengths {
        /// Hadoop's `partLength`.
        stored_bytes: u64,
        /// Hadoop's `rawLength`.
        raw_bytes: u64,
    },

    /// The bytes are not a stream of the job's codec.
    #[error("{0}")]
    Codec(FormatError),

    /// The index does not parse.
    #[error("{0}")]
    Index(FormatError),

    /// The index has too few partitions.
    #[error("it has {partitions} partitions, so there is no partition {partition}")]
    NoPartition {
        /// The partition that was asked for.
        partition: u32,
        /// How many partitions the index has.
        partitions: usize,
    },
}
