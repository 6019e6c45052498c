//! A block: whole records of one input, and the offsets of enough of them to search.

use std::hint::select_unpredictable;
use std::sync::Arc;

use bytes::Bytes;

use super::record::{Entry, RANK_BYTES};
use super::window::Credit;
use crate::format::ifile::{self, Header, Parsed};
use crate::kernel::prefetch;
use crate::supply::SharedValues;

/// How far ahead `walk` prefetches, since the page may have left the cache.
const AHEAD_BYTES: usize = 2048;

pub(crate) struct Block {
    // `bytes` is declared before `credit`, so that the memory is freed before its room is released.
    pub(super) bytes: Bytes,
    /// The rank of every record, or `None` in a run, where each record carries its own.
    pub(super) map: Option<u32>,
    /// The block's byte offset in its input's records. Such an offset is a *position*.
    pub(super) start: u64,
    /// For each stretch of `1 << mark_shift` bytes, the last record that starts before its end.
    pub(super) marks: Box<[u32]>,
    pub(super) mark_shift: u32,
    /// If not zero, the block is the start of a long record, and this much of its value follows.
    pub(super) value_bytes_left: usize,
    /// Whether the block is [rekeyed](super::rekey) and has an irregular key, whose group cannot be
    /// told from its sort key.
    pub(super) has_irregular_keys: bool,
    /// The caller's shared values, if the records hold only references to them.
    pub(super) values: Option<Box<SharedValues>>,
    pub(super) credit: Option<Arc<Credit>>,
}

/// A record that has been found in a block. Offsets are from the block's start.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub key: &'a [u8],
    pub rank: u32,
    pub header_bytes: usize,
    pub key_at: usize,
    pub end: usize,
}

impl Found<'_> {
    /// The record's entry, without a code. `block` is its block's index in the slab, and the order
    /// skips the first `prefix_bytes` of the key.
    #[inline(always)]
    pub fn entry(&self, block: usize, prefix_bytes: usize) -> Entry {
        Entry {
            sort_at: (self.key_at + prefix_bytes) as u32,
            value_at: (self.key_at + self.key.len()) as u32,
            end: self.end as u32,
            rank: self.rank,
            block: block as u32,
            lengths_bytes: self.header_bytes as u8,
            prefix_bytes: prefix_bytes as u8,
            ..Entry::default()
        }
    }
}

impl Block {
    /// A block of one record, or of the start of one.
    pub(super) fn of_record(bytes: Bytes, map: Option<u32>, value_bytes_left: usize) -> Self {
        let marks = [0].into();
        Self {
            bytes,
            map,
            start: 0,
            marks,
            mark_shift: 32,
            value_bytes_left,
            has_irregular_keys: false,
            values: None,
            credit: None,
        }
    }

    /// Takes whole records off the front of `bytes`, until they make `size_bytes`, and counts them.
    /// Stops at anything else: a part of a record, the end marker, a key over `key_bytes_max`.
    pub(super) fn split_off(
        bytes: &mut Bytes,
        map: Option<u32>,
        size_bytes: usize,
        key_bytes_max: usize,
        mark_shift: u32,
    ) -> Option<(Self, u64)> {
        let size_bytes = size_bytes.min(bytes.len());
        let mut marks = vec![0; size_bytes.div_ceil(1 << mark_shift)];
        let (end, records) = match map {
            Some(_) => walk::<0>(bytes, key_bytes_max, &mut marks, mark_shift),
            None => walk::<RANK_BYTES>(bytes, key_bytes_max, &mut marks, mark_shift),
        };
        // A stretch inside a large record has no record start, so it takes the previous mark.
        marks.iter_mut().fold(0, |before, mark| {
            *mark = before.max(*mark);
            *mark
        });
        (records > 0).then(|| {
            let block = Self::of_record(bytes.split_to(end), map, 0);
            (Self { marks: marks.into(), mark_shift, ..block }, records)
        })
    }

    /// The position after its last record.
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Log2 of the ratio of the records' full size, with their shared values, to the block's size.
    pub(super) fn scale_shift(&self) -> u32 {
        self.values.as_ref().map_or(0, |values| (1 + values.bytes / self.bytes.len()).ilog2())
    }

    /// The offset of a record near `position`: the last to start in or before that position's
    /// stretch.
    #[inline]
    pub(super) fn mark(&self, position: u64) -> usize {
        let stretch = ((position - self.start) >> self.mark_shift) as usize;
        self.marks[stretch.min(self.marks.len() - 1)] as usize
    }

    #[inline]
    pub(super) fn prefetch_mark(&self, position: u64) {
        prefetch(&self.marks, ((position - self.start) >> self.mark_shift) as usize);
    }

    /// The record that starts at `offset`.
    #[inline(always)]
    pub(super) fn record_at(&self, offset: usize) -> Found<'_> {
        let record = &self.bytes[offset..];
        let (tag_bytes, found) = match self.map {
            Some(_) => (0, header::<0>(record)),
            None => (RANK_BYTES, header::<RANK_BYTES>(record)),
        };
        let (tag, Header { key_bytes, value_bytes, header_bytes }) =
            found.expect("a block holds whole records");
        let key_at = offset + tag_bytes + header_bytes;
        Found {
            key: &self.bytes[key_at..][..key_bytes],
            rank: tag.or(self.map).expect("a record has a tag or a map"),
            header_bytes,
            key_at,
            end: key_at + key_bytes + value_bytes - self.value_bytes_left,
        }
    }
}

/// Which of an input's consecutive blocks holds `position`.
#[inline]
pub(super) fn index_of(blocks: &[Arc<Block>], position: u64) -> usize {
    blocks[1..].partition_point(|block| block.start <= position)
}

/// Marks the records that start in the stretches of `marks`. Returns their end and their number.
#[inline(never)]
fn walk<const TAG_BYTES: usize>(
    bytes: &[u8],
    key_bytes_max: usize,
    marks: &mut [u32],
    mark_shift: u32,
) -> (usize, u64) {
    // A shorter series of equal lengths does not repay the branch misses at its two ends.
    const SERIES_LEN_MIN: u32 = 12;
    let (mut start, mut records, mut series_len, mut size_before) = (0, 0, 0, 0);
    while let Some(mark) = marks.get_mut(start >> mark_shift)
        && let Some((_, header)) = header::<TAG_BYTES>(&bytes[start..])
    {
        let size_bytes = TAG_BYTES + header.header_bytes + header.key_bytes + header.value_bytes;
        if start + size_bytes > bytes.len() || header.key_bytes > key_bytes_max {
            break;
        }
        prefetch(bytes, start + AHEAD_BYTES);
        (*mark, start, records) = (start as u32, start + size_bytes, records + 1);
        series_len = select_unpredictable(size_bytes == size_before, series_len + 1, 0);
        size_before = size_bytes;
        if series_len < SERIES_LEN_MIN || header.header_bytes != 2 {
            continue;
        }
        // In a series the record size is known, so the next address does not depend on a load.
        let lengths =
            |start: usize| bytes.get(start + TAG_BYTES..).and_then(<[u8]>::first_chunk::<2>);
        let same = lengths(start - size_bytes);
        while lengths(start) == same
            && start + size_bytes <= bytes.len()
            && let Some(mark) = marks.get_mut(start >> mark_shift)
        {
            prefetch(bytes, start + AHEAD_BYTES);
            (*mark, start, records) = (start as u32, start + size_bytes, records + 1);
        }
    }
    (start, records)
}

/// The rank, in a run, and the header of the record at the front of `record`.
#[inline(always)]
pub(crate) fn header<const TAG_BYTES: usize>(record: &[u8]) -> Option<(Option<u32>, Header)> {
    let (tag, record) = record.split_at_checked(TAG_BYTES)?;
    let header = match *record.first_chunk()? {
        [key, value] if key | value < 0x80 => {
            Header { key_bytes: key.into(), value_bytes: value.into(), header_bytes: 2 }
        }
        _ => long_header(record)?,
    };
    Some((tag.try_into().map(u32::from_le_bytes).ok(), header))
}

/// A header with a length of 128 or more. Usually that is the value's, in one or two bytes after a
/// marker.
#[inline(always)]
fn long_header(record: &[u8]) -> Option<Header> {
    let (key, value_bytes, header_bytes) = match *record {
        [key @ ..0x80, 0x8f, low, ..] => (key, low.into(), 3),
        [key @ ..0x80, 0x8e, high, low, ..] => (key, u16::from_be_bytes([high, low]).into(), 4),
        _ => return any_header(record),
    };
    Some(Header { key_bytes: key.into(), value_bytes, header_bytes })
}

#[cold]
fn any_header(record: &[u8]) -> Option<Header> {
    if let Ok(Parsed::Record(header)) = ifile::parse_header(record) { Some(header) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_of_any_lengths_is_read_whole_or_not_at_all() {
        let lengths = [0, 127, 128, 255, 256, 0x1234, 65_535, 65_536, 1 << 24];
        for (key_bytes, value_bytes) in lengths.into_iter().flat_map(|a| lengths.map(|b| (a, b))) {
            let mut bytes = Vec::new();
            ifile::encode_header(key_bytes, value_bytes, &mut bytes);
            let expected = Header { key_bytes, value_bytes, header_bytes: bytes.len() };
            assert_eq!(header::<0>(&bytes), Some((None, expected)));
            assert_eq!(header::<0>(&bytes[..bytes.len() - 1]), None);
        }
    }
}
