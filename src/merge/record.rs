//! A record, as callers see it and as the merge refers to it.

use crate::format::ifile;
use crate::kernel::{Code, Key, starts_key};

/// A key and a value, lent until the next call on whatever gave them.
///
/// Both are as they were stored: for a Hadoop job, the serialized `Writable`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record<'a> {
    /// This record's own key. Under a [grouping](crate::Job::grouping) it can differ from its
    /// group's.
    pub key: &'a [u8],
    /// The record's value.
    pub value: &'a [u8],
    /// The number of the map that the record came from. A combiner's output has the number of its
    /// first input record. Meaningless in a sort.
    pub map: u32,
    /// In a [partitioned sort](crate::Node::sort_partitioned), its partition. Otherwise zero.
    pub partition: u32,
    /// Whether it is the first record of its group.
    pub starts_group: bool,
}

/// In a run, each record and the end marker start with a map's number, little-endian.
pub(crate) const RANK_BYTES: usize = 4;

/// The longest record header: a rank and two VInts of nine bytes each.
pub(crate) const HEADER_BYTES_MAX: usize = RANK_BYTES + 18;

/// A [rekeyed](super::rekey) record's value starts with this many bytes, little-endian: twice the
/// length of its own key, plus one if that key is irregular.
pub(super) const OWN_KEY_HEADER_BYTES: usize = 4;

/// In a partitioned sort, each sort key starts with the partition, big-endian.
pub(super) const PARTITION_BYTES: usize = 4;

/// What the keys in a merge's blocks are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keying {
    /// The records' own keys.
    Own,
    /// Sort keys, in [rekeyed](super::rekey) records.
    Rekeyed,
    /// Sort keys, each prefixed with its record's partition.
    Partitioned,
    /// The records' own keys, in a slab in which some blocks hold only references to values.
    Shared,
}

impl Keying {
    #[inline(always)]
    pub fn is_rekeyed(self) -> bool {
        matches!(self, Self::Rekeyed | Self::Partitioned)
    }

    /// A record as its caller gave it, from the record as it is stored.
    #[inline(always)]
    pub fn own(self, mut record: Record<'_>) -> Record<'_> {
        if self.is_rekeyed() {
            if self == Self::Partitioned {
                let partition = record.key.first_chunk().expect("the sort key has a partition");
                record.partition = u32::from_be_bytes(*partition);
            }
            (record.key, record.value, _) = split_rekeyed(record.value);
        }
        record
    }
}

/// Appends what comes before the own key in a rekeyed record.
#[inline]
pub(crate) fn append_rekeyed_head(
    sort_key: &[u8],
    [key_bytes, value_bytes]: [usize; 2],
    is_regular: bool,
    out: &mut Vec<u8>,
) {
    ifile::encode_header(sort_key.len(), OWN_KEY_HEADER_BYTES + key_bytes + value_bytes, out);
    out.extend_from_slice(sort_key);
    out.extend_from_slice(&(2 * key_bytes as u32 + u32::from(!is_regular)).to_le_bytes());
}

/// What ends a run.
pub(crate) const RUN_END: [u8; RANK_BYTES + 2] = [0, 0, 0, 0, ifile::END[0], ifile::END[1]];

/// Splits a rekeyed record's value into its own key, its own value, and whether that key is
/// irregular.
#[inline(always)]
pub(super) fn split_rekeyed(value: &[u8]) -> (&[u8], &[u8], bool) {
    let (header, rest) = value.split_first_chunk().expect("a rekeyed value has its header");
    let header = u32::from_le_bytes(*header) as usize;
    let (key, value) = rest.split_at(header / 2);
    (key, value, header % 2 == 1)
}

/// More [repeats](Entry) would save little, and make a batch long enough to delay a cancel.
pub(crate) const REPEATS_MAX: u8 = 31;

/// Where a record is in its block, and how it compares with the one before.
///
/// ```text
/// │ rank, in a run │ lengths │ prefix │ the rest of the key │ value │
///                start     key_at   sort_at             value_at  end
/// ```
///
/// In the final merge, the records that follow this record and differ from it only in their values'
/// bytes are its *repeats*. They share its entry, so they cost the tree nothing.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub(crate) struct Entry {
    pub code: Code,
    pub sort_at: u32,
    pub value_at: u32,
    pub end: u32,
    /// The map that the record came from.
    pub rank: u32,
    /// The index of the record's block among the slab's blocks.
    pub block: u32,
    pub lengths_bytes: u8,
    pub prefix_bytes: u8,
    pub repeats: u8,
    /// The distance from each repeat to the next.
    pub stride_bytes: u8,
}

impl Entry {
    /// The entry of the repeat that is `count` records further on.
    #[inline(always)]
    pub fn skip(&self, count: u8) -> Self {
        let shift = u32::from(count) * u32::from(self.stride_bytes);
        Self {
            code: self.rank.into(),
            sort_at: self.sort_at + shift,
            value_at: self.value_at + shift,
            end: self.end + shift,
            repeats: self.repeats - count,
            ..*self
        }
    }

    #[inline(always)]
    pub fn last_repeat(&self) -> Self {
        self.skip(self.repeats)
    }

    #[inline(always)]
    pub fn start(&self) -> usize {
        self.key_at() - usize::from(self.lengths_bytes)
    }

    #[inline(always)]
    pub fn key_at(&self) -> usize {
        self.sort_at as usize - usize::from(self.prefix_bytes)
    }

    #[inline(always)]
    pub(super) fn sort_key<'a>(&self, block: &'a [u8]) -> Key<'a> {
        Key::new(&block[self.sort_at as usize..], (self.value_at - self.sort_at) as usize)
    }

    /// The record as it is stored.
    #[inline(always)]
    pub fn record<'a>(&self, block: &'a [u8]) -> Record<'a> {
        let (before, value) = block[..self.end as usize].split_at(self.value_at as usize);
        Record {
            key: &before[self.key_at()..],
            value,
            map: self.rank,
            partition: 0,
            starts_group: starts_key(self.code),
        }
    }
}
