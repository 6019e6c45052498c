//! `file.out.index` (`SpillRecord`): where each partition lies in `file.out`.
//!
//! Three big-endian `i64` for each partition, then one that holds the CRC-32 of them all.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::FormatError;

const ENTRY_BYTES: usize = 24;
const CHECKSUM_BYTES: usize = 8;
const WRONG_SIZE: FormatError =
    FormatError::Index("its size is not 24 bytes for each partition plus 8");
const WRONG_CHECKSUM: FormatError = FormatError::Index("its checksum does not match");

/// One partition's segment in a map output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexEntry {
    /// Where the segment starts in `file.out`.
    pub offset: u64,
    /// Hadoop's `rawLength`: the records and the end marker, before compression.
    pub raw_bytes: u64,
    /// Hadoop's `partLength`: the segment as the file holds it, checksum included.
    pub stored_bytes: u64,
}

/// The most partitions that an index may have.
pub const PARTITIONS_MAX: u32 = 250_000;

/// Reads an index file. Fails if it has more than [`PARTITIONS_MAX`] partitions.
pub fn load(file: impl Read) -> io::Result<Vec<u8>> {
    const BYTES_MAX: usize = ENTRY_BYTES * PARTITIONS_MAX as usize + 8;
    let mut bytes = Vec::new();
    if file.take(BYTES_MAX as u64 + 1).read_to_end(&mut bytes)? > BYTES_MAX {
        return Err(io::Error::other(format!(
            "an index may have at most {PARTITIONS_MAX} partitions"
        )));
    }
    Ok(bytes)
}

/// Verifies a whole index file and returns an entry for each partition.
pub fn parse(bytes: &[u8]) -> Result<Vec<IndexEntry>, FormatError> {
    let entry_bytes = partitions_in(bytes.len() as u64)? as usize * ENTRY_BYTES;
    // Reading from a slice of the right length cannot fail, so any error is the checksum's.
    verify(bytes, entry_bytes).map_err(|_| WRONG_CHECKSUM)?;
    bytes[..entry_bytes].as_chunks().0.iter().map(parse_entry).collect()
}

fn parse_entry(bytes: &[u8; ENTRY_BYTES]) -> Result<IndexEntry, FormatError> {
    let field = |number: usize| {
        u64::try_from(i64::from_be_bytes(bytes.as_chunks().0[number]))
            .map_err(|_| FormatError::Index("it holds a negative offset or length"))
    };
    Ok(IndexEntry { offset: field(0)?, raw_bytes: field(1)?, stored_bytes: field(2)? })
}

/// An open index whose checksum has been verified. It is never held in memory.
///
/// Errors of the kind `InvalidData` hold a [`FormatError`].
pub(crate) struct IndexFile {
    file: File,
    pub partitions: u32,
    #[cfg_attr(not(feature = "net"), expect(dead_code))]
    pub stamp: Stamp,
}

/// Which version of which file was verified: its inode, its size and the time of its last change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp(u64, u64, i64, i64);

impl IndexFile {
    /// Reads the whole index to verify it, unless it is still the file that `verified` came from.
    pub fn open(path: &Path, verified: Option<Stamp>) -> io::Result<Self> {
        let file = File::open(path)?;
        let facts = file.metadata()?;
        let partitions = partitions_in(facts.len()).map_err(invalid)?;
        let stamp = Stamp(facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec());
        if verified != Some(stamp) {
            verify(&file, partitions as usize * ENTRY_BYTES)?;
        }
        Ok(Self { file, partitions, stamp })
    }

    /// Returns `None` if the index has no such partition.
    pub fn entry(&self, partition: u32) -> io::Result<Option<IndexEntry>> {
        if partition >= self.partitions {
            return Ok(None);
        }
        let mut bytes = [0; ENTRY_BYTES];
        self.file.read_exact_at(&mut bytes, u64::from(partition) * ENTRY_BYTES as u64)?;
        parse_entry(&bytes).map(Some).map_err(invalid)
    }
}

/// The number of partitions in an index of this size.
pub(crate) fn partitions_in(file_bytes: u64) -> Result<u32, FormatError> {
    let entry_bytes = file_bytes.checked_sub(CHECKSUM_BYTES as u64).ok_or(WRONG_SIZE)?;
    let partitions = u32::try_from(entry_bytes / ENTRY_BYTES as u64).ok();
    partitions.filter(|_| entry_bytes.is_multiple_of(ENTRY_BYTES as u64)).ok_or(WRONG_SIZE)
}

fn verify(mut file: impl Read, mut entry_bytes: usize) -> io::Result<()> {
    const BLOCK_BYTES: usize = 16 << 10;
    let mut hasher = crc32fast::Hasher::new();
    let mut block = vec![0; entry_bytes.min(BLOCK_BYTES) + CHECKSUM_BYTES];
    while entry_bytes > BLOCK_BYTES {
        file.read_exact(&mut block[..BLOCK_BYTES])?;
        hasher.update(&block[..BLOCK_BYTES]);
        entry_bytes -= BLOCK_BYTES;
    }
    block.truncate(entry_bytes + CHECKSUM_BYTES);
    file.read_exact(&mut block)?;
    let (entries, checksum) = block.split_at(entry_bytes);
    hasher.update(entries);
    match checksum == u64::from(hasher.finalize()).to_be_bytes() {
        true => Ok(()),
        false => Err(invalid(WRONG_CHECKSUM)),
    }
}

fn invalid(error: FormatError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

/// The index file for these partitions.
pub fn encode(entries: &[IndexEntry]) -> Vec<u8> {
    let mut bytes: Vec<u8> = entries
        .iter()
        .flat_map(|entry| [entry.offset, entry.raw_bytes, entry.stored_bytes])
        .flat_map(u64::to_be_bytes)
        .collect();
    bytes.extend(u64::from(crc32fast::hash(&bytes)).to_be_bytes());
    bytes
}
