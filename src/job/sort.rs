//! The map side of a job in miniature: partitions records and sorts them in memory.
//!
//! Invariant: records leave by partition, then in their key type's order, then as they came.

use std::io::{self, Write};

use clap::builder::RangedI64ValueParser;

use crate::format::{MapOutputWriter, Writable};

pub const PARTITIONS_MAX: u32 = 250_000;

/// Parses `--partitions`.
pub fn partition_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(PARTITIONS_MAX))
}

/// Hadoop's `HashPartitioner` on a `Text` with these bytes, which it takes as signed.
pub fn text_partition(text: &[u8], partitions: u32) -> u32 {
    let step = |hash: i32, &byte: &u8| hash.wrapping_mul(31).wrapping_add((byte as i8).into());
    (text.iter().fold(1, step) & i32::MAX) as u32 % partitions
}

/// The records of one map, whose keys are `Text` or `Long`.
pub struct SortBuffer {
    key: Writable,
    partitions: u32,
    records: Vec<u8>,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    /// The partition in the high bits and the start of the key below, which settles most orders.
    rank: u64,
    offset: usize,
    key_bytes: u32,
    value_bytes: u32,
}

impl SortBuffer {
    pub(super) fn new(key: Writable, partitions: u32) -> Self {
        assert!(matches!(key, Writable::Text | Writable::Long));
        Self { key, partitions, records: Vec::new(), entries: Vec::new() }
    }

    /// What it takes to sort so many records. A stable sort borrows half an entry for each.
    pub fn memory_bytes(record_bytes: u64, records: u64) -> u64 {
        record_bytes.saturating_add(records.saturating_mul(size_of::<Entry>() as u64 * 3 / 2))
    }

    pub fn record_bytes(&self) -> u64 {
        self.records.len() as u64
    }

    pub fn held_bytes(&self) -> u64 {
        Self::memory_bytes(self.record_bytes(), self.entries.len() as u64)
    }

    /// The bits of a rank that hold the partition: one at least, to keep shifts in range.
    fn partition_bits(&self) -> u32 {
        self.partitions.ilog2() + 1
    }

    /// Adds a serialized key and value, each under 2 GiB, and returns them end to end.
    pub fn push(&mut self, partition: u32, key: &[u8], value: &[u8]) -> &[u8] {
        let payload = self.key.payload(key).expect("a key of the buffer's type");
        let mut start = [0; 8];
        let length = payload.len().min(8);
        start[..length].copy_from_slice(&payload[..length]);
        let sign = u64::from(self.key == Writable::Long) << 63;
        let bits = self.partition_bits();
        let rank = u64::from(partition) << (64 - bits) | (u64::from_be_bytes(start) ^ sign) >> bits;

        let offset = self.records.len();
        let (key_bytes, value_bytes) = (key.len() as u32, value.len() as u32);
        self.entries.push(Entry { rank, offset, key_bytes, value_bytes });
        self.records.extend_from_slice(key);
        self.records.extend_from_slice(value);
        &self.records[offset..]
    }

    /// Writes every partition, and leaves the buffer empty.
    pub(super) fn drain_into(
        &mut self,
        writer: &mut MapOutputWriter<impl Write>,
    ) -> io::Result<()> {
        let shift = 64 - self.partition_bits();
        let key = |entry: &Entry| &self.records[entry.offset..][..entry.key_bytes as usize];
        // Longs of equal rank have the same sign, so their bytes order them too.
        let payload = |entry: &Entry| self.key.payload(key(entry));
        self.entries.sort_by(|a, b| a.rank.cmp(&b.rank).then_with(|| payload(a).cmp(&payload(b))));

        let mut entries = self.entries.iter().peekable();
        for partition in 0..u64::from(self.partitions) {
            while let Some(entry) = entries.next_if(|entry| entry.rank >> shift == partition) {
                let value = &self.records[entry.offset + entry.key_bytes as usize..];
                writer.append(key(entry), &value[..entry.value_bytes as usize])?;
            }
            writer.end_partition()?;
        }
        self.entries.clear();
        self.records.clear();
        Ok(())
    }
}
