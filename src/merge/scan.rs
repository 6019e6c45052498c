//! Parses, checks and codes the next few records of a block, in one tight loop.
//!
//! Doing this ahead keeps it off the tree's critical path. The scan simply stops at anything
//! unusual (the block's end, a bad key) and leaves that to the cursor.

use super::block::header;
use super::record::{Entry, RANK_BYTES, split_rekeyed};
use crate::kernel::{Code, Coder, EXHAUSTED, Key, Vectors, prefetch};

/// One input's scanned records. The entry after the last has the code [`EXHAUSTED`].
pub(super) type Scanned = [Entry; SCANNED_LEN];

/// With more, the entries and records of a hundred inputs would outgrow a core's cache.
pub(super) const SCANNED_LEN: usize = 8;

pub(super) const AHEAD_BYTES: usize = 128 * SCANNED_LEN;

/// The settings that all scans of one slab share.
#[derive(Clone, Copy)]
pub(super) struct Scanner {
    /// Zero if the merge's reader needs an entry for each record.
    pub repeats_max: u8,
    pub is_rekeyed: bool,
}

/// The part of a block that a cursor is in.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockRange<'a> {
    /// The whole block, since wide loads run on past a key.
    pub bytes: &'a [u8],
    /// The offset in `bytes` at which the slab's records end.
    pub end: usize,
    pub is_run: bool,
}

impl Scanner {
    /// Replaces `entries` with the valid records that follow `entries[last]`, and returns the
    /// number of new entries. If there are none, `entries[0]` is left as it was.
    #[inline(always)]
    pub fn scan(
        &self,
        span: &BlockRange<'_>,
        entries: &mut Scanned,
        last: usize,
        coder: &impl Coder,
    ) -> usize {
        let found = match span.is_run {
            true => coder.run(
                #[inline(always)]
                |coder| self.scan_tagged::<RANK_BYTES>(span, entries, last, coder),
            ),
            false => coder.run(
                #[inline(always)]
                |coder| self.scan_tagged::<0>(span, entries, last, coder),
            ),
        };
        if found > 0 {
            entries[found].code = EXHAUSTED;
        }
        found
    }

    #[inline(always)]
    fn scan_tagged<const TAG_BYTES: usize>(
        &self,
        span: &BlockRange<'_>,
        entries: &mut Scanned,
        last: usize,
        coder: &impl Coder,
    ) -> usize {
        let (block, last) = (span.bytes, entries[last % SCANNED_LEN].last_repeat());
        let mut previous = last.sort_key(block);
        let mut previous_lead = coder.lead(previous);
        let (mut found, mut start) = (0, last.end as usize);
        while found < SCANNED_LEN - 1 && start < span.end {
            let Some(rest) = block.get(start..) else { break };
            let Some((tag, header)) = header::<TAG_BYTES>(rest) else { break };
            let key_at = TAG_BYTES + header.header_bytes;
            let value_at = key_at + header.key_bytes;
            let stride = value_at + header.value_bytes;
            let Some(after) = rest.get(stride..) else { break };
            // Prefetch for the next scan: a fixed distance ahead if records are short, or else the
            // start of the record one scan ahead, assuming that records are of equal size.
            let ahead_bytes = AHEAD_BYTES.max(stride * (SCANNED_LEN - 1));
            prefetch(after, ahead_bytes);
            prefetch(after, ahead_bytes + 64);

            let key = Key::new(&rest[key_at..], header.key_bytes);
            let Some(prefix_bytes) = coder.prefix_bytes(key) else { break };
            let key = key.skip(prefix_bytes);
            let (lead, rank) = (coder.lead(key), tag.unwrap_or(last.rank));
            let Some(code) = lead.code_after(previous_lead, rank, coder, || [previous, key]) else {
                break;
            };
            if code == Code::from(rank)
                && let [.., first] = &mut entries[..found]
                && let repeats @ 1.. = self.fold::<TAG_BYTES>(span, first, coder.vectors())
            {
                start += usize::from(repeats) * stride;
                continue;
            }
            entries[found] = Entry {
                code,
                sort_at: (start + key_at + prefix_bytes) as u32,
                value_at: (start + value_at) as u32,
                end: (start + stride) as u32,
                rank,
                block: last.block,
                lengths_bytes: header.header_bytes as u8,
                prefix_bytes: prefix_bytes as u8,
                repeats: 0,
                stride_bytes: 0,
            };
            (previous, previous_lead, found, start) = (key, lead, found + 1, start + stride);
        }
        found
    }

    /// Adds to an entry the repeats that follow it, and returns their number. Each is found with
    /// one vector comparison, so a long key has no repeats.
    #[inline(always)]
    fn fold<const TAG_BYTES: usize>(
        &self,
        span: &BlockRange<'_>,
        entry: &mut Entry,
        vectors: Vectors,
    ) -> u8 {
        let (block, start) = (span.bytes, entry.start() - TAG_BYTES);
        let value = &block[entry.value_at as usize..entry.end as usize];
        // A rekeyed record's own key must repeat too.
        let value = if self.is_rekeyed { split_rekeyed(value).1 } else { value };
        let stride = entry.end as usize - start;
        let head_bytes = stride - value.len();
        let (0, Ok(stride_bytes), Some(head)) =
            (entry.repeats, stride.try_into(), block[start..].first_chunk())
        else {
            return 0;
        };
        let (mut repeats, mut rest) = (0, &block[start + stride..]);
        let beyond_bytes = block.len() - span.end;
        while repeats < self.repeats_max
            && rest.len() > beyond_bytes
            && let (Some(next), Some(after)) = (rest.first_chunk(), rest.get(stride..))
            && vectors.equal_bytes(head, next).trailing_ones() as usize >= head_bytes
        {
            (repeats, rest) = (repeats + 1, after);
            prefetch(rest, AHEAD_BYTES);
        }
        (entry.repeats, entry.stride_bytes) = (repeats, stride_bytes);
        repeats
    }
}
