//! Encodes a record's partition and key as the key that the engine sorts by, and decodes them.

use anyhow::{Context, Result};
use ringmerge::Record;
use ringmerge::format::{Writable, ifile, vint};

/// Java puts the partition before each key, big-endian.
const PARTITION_BYTES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum KeyForm {
    /// The engine takes the partition and the key separately, and stores a sort key beside the key.
    Partitioned,
    /// One key: the partition's low `partition_bytes` bytes, then the key without `writable`'s
    /// length prefix. A short record takes half as much memory as in `Partitioned`.
    Joined { partition_bytes: usize, writable: Option<Writable> },
}

impl KeyForm {
    /// The form under the job's comparator: the key exactly as Java wrote it, partition included.
    pub const FOREIGN: Self = Self::Joined { partition_bytes: PARTITION_BYTES, writable: None };

    /// Chooses the form for `order`, the name of a built-in order.
    pub fn of(order: &str, partitions: u32) -> Self {
        let partition_bytes = (u32::BITS - (partitions - 1).leading_zeros()).div_ceil(8) as usize;
        match order.parse() {
            Ok(writable @ (Writable::Text | Writable::Bytes)) => {
                Self::Joined { partition_bytes, writable: Some(writable) }
            }
            _ if order == "raw" => Self::Joined { partition_bytes, writable: None },
            _ => Self::Partitioned,
        }
    }

    /// Converts a key from Java into the partition and key for the sorter. May overwrite `key`.
    #[inline(always)]
    pub fn encode(self, key: &mut [u8]) -> Result<(u32, &[u8])> {
        let (&partition, own) = key.split_first_chunk().expect("Java has put the partition first");
        let Self::Joined { partition_bytes, writable } = self else {
            return Ok((u32::from_be_bytes(partition), &key[PARTITION_BYTES..]));
        };
        let payload = writable.map_or(Some(own), |writable| writable.payload(own));
        let payload_at = key.len() - payload.context("a key is not of the job's key class")?.len();
        key[payload_at - PARTITION_BYTES..payload_at].copy_from_slice(&partition);
        Ok((0, &key[payload_at - partition_bytes..]))
    }

    #[inline(always)]
    pub fn partition(self, record: Record<'_>) -> u32 {
        match self {
            Self::Partitioned => record.partition,
            Self::Joined { partition_bytes, .. } => record.key[..partition_bytes]
                .iter()
                .fold(0, |high, &low| high << 8 | u32::from(low)),
        }
    }

    /// Appends a record in IFile format, with its key as the job serialized it.
    #[inline(always)]
    pub fn append(self, Record { key, value, .. }: Record<'_>, out: &mut Vec<u8>) {
        match self {
            Self::Joined { partition_bytes, writable: Some(writable) } => {
                let payload = &key[partition_bytes..];
                let length_bytes = match writable {
                    Writable::Text => vint::encoded_len(payload.len() as i64),
                    _ => size_of::<i32>(),
                };
                ifile::encode_header(length_bytes + payload.len(), value.len(), out);
                writable.serialize(payload, out);
            }
            Self::Joined { partition_bytes, .. } => {
                ifile::encode_header(key.len() - partition_bytes, value.len(), out);
                out.extend_from_slice(&key[partition_bytes..]);
            }
            Self::Partitioned => {
                ifile::encode_header(key.len(), value.len(), out);
                out.extend_from_slice(key);
            }
        }
        out.extend_from_slice(value);
    }
}
