//! Gives each record of a map output a sort key, so that `KeyFieldBasedComparator` parses it only
//! once.
//!
//! ```text
//! │ lengths │ sort key │ header │ own key │ own value │      the last three are its IFile value
//! ```
//!
//! Invariant: an input's sort keys never decrease. Where the comparator contradicts itself, a map
//! may have put a key too late. That key takes the previous key's sort key. This depends only on
//! its own map output, so the merge has a total order and gives the same bytes every time. A key is
//! *irregular* if it was too late, lacks a field, or has a number that is not plain.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::Rules;
use super::block::{Block, Found};
use super::record::{HEADER_BYTES_MAX, OWN_KEY_HEADER_BYTES, append_rekeyed_head};
use super::rules::ReadMode;
use super::split::{Load, Splitter};
use crate::error::{Error, Result};
use crate::format::{KeyFields, SortKeys, Writable, ifile, quote};
use crate::kernel::{Order, Vectors};
use crate::plan::Weight;

pub(super) struct Rekeyer {
    /// The splitter's blocks, and how much of the first has been rekeyed.
    unread: VecDeque<Block>,
    offset: usize,
    has_ended: bool,
    /// The first piece of a long value, if the splitter has already delivered it.
    value: Bytes,
    keys: Keys,
    /// Whether the block being built has an irregular key.
    has_irregular_keys: bool,
    block_bytes: usize,
    weight: Weight,
    rules: Arc<Rules>,
}

struct Keys {
    map: u32,
    fields: Arc<KeyFields>,
    sort_keys: SortKeys,
    previous: Vec<u8>,
    /// The sort key of `previous`, whether it was made from `previous` and not inherited from an
    /// earlier key, and whether `previous` is regular.
    sort_key: Vec<u8>,
    is_own: bool,
    is_regular: bool,
    next_sort_key: Vec<u8>,
    violations: u64,
}

/// Where a record is in the splitter's block, and where it and its sort key are in the new one.
#[derive(Clone, Copy, Default)]
struct Rekeyed {
    offset: usize,
    start: usize,
    sort_at: usize,
    sort_end: usize,
}

impl Rekeyer {
    pub fn new(
        map: u32,
        fields: Arc<KeyFields>,
        reading: ReadMode,
        raw_bytes: u64,
        rules: Arc<Rules>,
    ) -> Self {
        let keys = Keys {
            map,
            sort_keys: SortKeys::new(Arc::clone(&fields)),
            fields,
            previous: Vec::new(),
            sort_key: Vec::new(),
            is_own: true,
            is_regular: true,
            next_sort_key: Vec::new(),
            violations: 0,
        };
        let (unread, value) = Default::default();
        let block_bytes = rules.block_bytes(reading, raw_bytes) as usize;
        let weight = rules.block_weight(reading, raw_bytes);
        let (has_ended, has_irregular_keys) = (false, false);
        Self {
            unread,
            offset: 0,
            has_ended,
            value,
            keys,
            has_irregular_keys,
            block_bytes,
            weight,
            rules,
        }
    }

    /// How many keys have followed a greater one.
    pub fn violations(&self) -> u64 {
        self.keys.violations
    }

    /// As [`Splitter::load`].
    pub async fn load(&mut self, splitter: &mut Splitter) -> Result<Load> {
        let size_bytes = self.block_bytes;
        let mut out = splitter.plain.window.buffers.take(size_bytes);
        // Zeroing takes ownership of all cache lines at once. Small stores would wait for each.
        out.clear();
        out.resize(size_bytes, 0);
        std::hint::black_box(&mut *out).clear();
        let value_bytes_left = loop {
            if let Some(value_bytes_left) = self.rekey_unread(&mut out)? {
                break value_bytes_left;
            }
            if self.has_ended {
                break 0;
            }
            let load = splitter.load().await?;
            self.unread.extend(load.blocks.into_iter().flatten());
            self.has_ended = load.is_last;
        };

        let (map, mut bytes) = (Some(self.keys.map), Bytes::from_owner(out));
        let mut block = match value_bytes_left {
            0 => Block::split_off(&mut bytes, map, size_bytes, usize::MAX, self.rules.mark_shift())
                .map(|(block, _)| block),
            _ => Some(Block::of_record(bytes, map, value_bytes_left)),
        };
        if let Some(block) = &mut block {
            block.has_irregular_keys = std::mem::take(&mut self.has_irregular_keys);
        }
        let is_last = self.has_ended && self.unread.is_empty() && value_bytes_left == 0;
        Ok(Load { blocks: [block, None], weight: self.weight, is_last })
    }

    /// As [`Splitter::piece`].
    pub async fn piece(&mut self, splitter: &mut Splitter, left_bytes: usize) -> Result<Bytes> {
        if self.value.is_empty() {
            return splitter.piece(left_bytes).await;
        }
        Ok(std::mem::take(&mut self.value))
    }

    /// Appends rekeyed records to `out`. If `out` fills up, returns how many bytes of the last
    /// value are missing. Returns `None` if the unread blocks run out first.
    fn rekey_unread(&mut self, out: &mut Vec<u8>) -> Result<Option<usize>> {
        while let Some(block) = self.unread.front() {
            while self.offset < block.bytes.len() {
                let offset = self.keys.rekey_regular(block, self.offset, out, &self.rules);
                if std::mem::replace(&mut self.offset, offset) < offset {
                    continue;
                }
                let found = block.record_at(self.offset);
                let value_at = found.key_at + found.key.len();
                // The sort key is not known yet, so this guess may leave the record to the next
                // buffer.
                let guess_bytes =
                    HEADER_BYTES_MAX + OWN_KEY_HEADER_BYTES + found.end - found.key_at;
                if !out.is_empty()
                    && (guess_bytes > out.capacity() - out.len() || block.value_bytes_left > 0)
                {
                    return Ok(Some(0));
                }
                self.keys.parse(found.key, &self.rules)?;
                let room_bytes = out.capacity() - out.len();
                let is_whole = guess_bytes + self.keys.longest_sort_key() <= room_bytes
                    && block.value_bytes_left == 0;
                if !is_whole && !out.is_empty() {
                    return Ok(Some(0));
                }

                let is_regular = self.keys.accept(found.key)?;
                self.has_irregular_keys |= !is_regular;
                let lengths = [found.key.len(), found.end - value_at + block.value_bytes_left];
                append_rekeyed_head(&self.keys.sort_key, lengths, is_regular, out);
                self.offset = found.end;
                if is_whole {
                    out.extend_from_slice(&block.bytes[found.key_at..found.end]);
                    continue;
                }
                out.extend_from_slice(found.key);
                self.value = block.bytes.slice(value_at..found.end);
                let value_bytes_left = self.value.remaining() + block.value_bytes_left;
                if self.offset == block.bytes.len() {
                    (_, self.offset) = (self.unread.pop_front(), 0);
                }
                return Ok(Some(value_bytes_left));
            }
            (_, self.offset) = (self.unread.pop_front(), 0);
        }
        Ok(None)
    }
}

/// Appends the short records that follow `record` in `block` and differ from it only in their
/// values' bytes. `record` has been rekeyed at `start`, as the last of `out`. Returns the offset
/// after them.
#[inline(always)]
fn append_repeats(
    block: &[u8],
    record: Range<usize>,
    value_bytes: usize,
    start: usize,
    out: &mut Vec<u8>,
) -> usize {
    const COPY_BYTES: usize = 32;
    let (stride, mut next) = (record.len(), record.end);
    let Some(head) = block[record.start..].first_chunk() else { return next };
    let is_repeat = |next: usize| {
        let equal = |other| Vectors::BASELINE.equal_bytes(head, other).trailing_ones() as usize;
        block[next..].first_chunk().is_some_and(|other| equal(other) >= stride - value_bytes)
    };
    let rekeyed_bytes = out.len() - start - value_bytes;
    let has_room = |out: &Vec<u8>| out.capacity() - out.len() >= 2 * COPY_BYTES;
    if rekeyed_bytes.max(value_bytes) > COPY_BYTES || !is_repeat(next) || !has_room(out) {
        return next;
    }
    out.extend_from_slice(&[0; COPY_BYTES]);
    let rekeyed: [u8; COPY_BYTES] = *out[start..].first_chunk().expect("it has been padded");
    out.truncate(out.len() - COPY_BYTES);
    // A fixed-size copy needs no call to `memcpy`.
    while has_room(out)
        && is_repeat(next)
        && let Some(value) = block[next + stride - value_bytes..].first_chunk::<COPY_BYTES>()
    {
        for (bytes, len) in [(&rekeyed, rekeyed_bytes), (value, value_bytes)] {
            let end = out.len() + len;
            out.extend_from_slice(bytes);
            out.truncate(end);
        }
        next += stride;
    }
    next
}

impl Keys {
    /// The fast path: appends a few records from `offset` on, while their keys are regular and in
    /// order and they surely fit. Returns the offset of the first record not appended.
    ///
    /// The order is checked afterwards, since a load stalls on bytes that have only just been
    /// stored.
    fn rekey_regular(
        &mut self,
        block: &Block,
        offset: usize,
        out: &mut Vec<u8>,
        rules: &Rules,
    ) -> usize {
        const RECORDS: usize = 32;
        if !self.is_regular || block.value_bytes_left > 0 {
            return offset;
        }
        let (len_max, specs) = (rules.sort_key_bytes_max(), self.fields.specs());
        let (mut made, mut count) = ([Rekeyed::default(); RECORDS], 0);
        let mut next = offset;
        while count < RECORDS && next < block.bytes.len() {
            let Found { key, key_at, end, .. } = block.record_at(next);
            let sort_bytes_max = specs * (2 * key.len() + 8);
            let value_bytes = OWN_KEY_HEADER_BYTES + end - key_at;
            if sort_bytes_max > len_max
                || HEADER_BYTES_MAX + sort_bytes_max + value_bytes > out.capacity() - out.len()
            {
                break;
            }
            let start = out.len();
            ifile::encode_header(0, value_bytes, out);
            let mut sort_at = out.len();
            if Writable::Text.payload(key).is_none() || !self.sort_keys.append(key, out, usize::MAX)
            {
                out.truncate(start);
                break;
            }
            let sort_bytes = out.len() - sort_at;
            match i8::try_from(sort_bytes) {
                Ok(len) => out[start] = len as u8,
                Err(_) => {
                    let mut header = Vec::new();
                    ifile::encode_header(sort_bytes, value_bytes, &mut header);
                    out.splice(start..sort_at, header);
                    sort_at = out.len() - sort_bytes;
                }
            }
            made[count] = Rekeyed { offset: next, start, sort_at, sort_end: out.len() };
            count += 1;
            out.extend_from_slice(&(2 * key.len() as u32).to_le_bytes());
            out.extend_from_slice(&block.bytes[key_at..end]);
            next = append_repeats(&block.bytes, next..end, end - key_at - key.len(), start, out);
        }

        let mut before = &self.sort_key[..];
        let rises = |record: &&Rekeyed| {
            let sort_key = &out[record.sort_at..record.sort_end];
            std::mem::replace(&mut before, sort_key) <= sort_key
        };
        let (rising, rest) = made[..count].split_at(made[..count].iter().take_while(rises).count());
        if let Some(last) = rising.last() {
            out[last.sort_at..last.sort_end].clone_into(&mut self.sort_key);
            block.record_at(last.offset).key.clone_into(&mut self.previous);
        }
        rest.first().map_or(next, |fallen| {
            out.truncate(fallen.start);
            fallen.offset
        })
    }

    /// Puts the sort key of `key` in `next_sort_key`, followed by a byte that says whether `key` is
    /// regular. Leaves `next_sort_key` empty if `key` equals `previous`.
    #[inline(always)]
    fn parse(&mut self, key: &[u8], rules: &Rules) -> Result<()> {
        let map = self.map;
        self.next_sort_key.clear();
        if key == self.previous && !key.is_empty() {
            return Ok(());
        }
        if Writable::Text.payload(key).is_none() {
            let expected = Writable::Text.class_name().into();
            return Err(Error::WrongKeyType { map, key: quote(key), expected });
        }
        let len_max = rules.sort_key_bytes_max();
        let is_regular = self.sort_keys.append(key, &mut self.next_sort_key, len_max);
        if self.next_sort_key.len() > len_max {
            // The fields overlap, and together they are too long.
            let size_bytes = self.next_sort_key.len() as u64;
            return Err(Error::KeyTooLarge { map, size_bytes, limit_bytes: len_max as u64 });
        }
        self.next_sort_key.push(is_regular.into());
        Ok(())
    }

    fn longest_sort_key(&self) -> usize {
        self.sort_key.len().max(self.next_sort_key.len())
    }

    /// Makes the key that was just parsed the current one, and returns whether it is regular.
    #[inline(always)]
    fn accept(&mut self, key: &[u8]) -> Result<bool> {
        // A key that repeats the one before has not been parsed.
        let parsed = self.next_sort_key.pop().map(|is_regular| is_regular == 1);
        let falls = parsed.is_some() && self.next_sort_key < self.sort_key;
        let is_regular = parsed.unwrap_or(self.is_regular) && !falls;
        let both_are_regular = is_regular && self.is_regular;
        if !both_are_regular && !self.previous.is_empty() {
            self.check_irregular(key, falls)?;
        }
        if parsed.is_some() {
            if !falls {
                std::mem::swap(&mut self.sort_key, &mut self.next_sort_key);
            }
            key.clone_into(&mut self.previous);
            (self.is_own, self.is_regular) = (!falls, is_regular);
        }
        Ok(is_regular)
    }

    #[cold]
    fn check_irregular(&mut self, key: &[u8], falls: bool) -> Result<()> {
        if self.fields.is_disorder(&self.previous, key) {
            let text = Order::of(Writable::Text);
            let [previous, key] = [&self.previous, key].map(|key| text.quote(key));
            return Err(Error::Unsorted { map: self.map, previous, key });
        }
        let is_first_fall = falls && self.is_own;
        self.violations +=
            u64::from(is_first_fall || self.fields.compare(&self.previous, key).is_gt());
        Ok(())
    }
}
