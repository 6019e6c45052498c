//! Merges the slices of one slab, a batch of entries at a time. Performs no I/O and never waits.
//!
//! Each cursor has an array of a few scanned entries. A *head* is an index into all these arrays,
//! flattened, so an entry's successor is at the next index.

use std::ops::Range;
use std::sync::Arc;

use super::block::{Block, index_of};
use super::horizon::{unsorted, wrong_type};
use super::record::Entry;
use super::scan::{AHEAD_BYTES, BlockRange, SCANNED_LEN, Scanned, Scanner};
use crate::error::Result;
use crate::kernel::{
    Code, Coder, Contender, EXHAUSTED, Heads, Key, Order, Tree, prefetch, prefetch_near, with_coder,
};

/// The records of one input that are in a slab: some of the slab's blocks, and positions in them.
pub(super) struct SlabRange {
    pub blocks: Range<usize>,
    pub positions: Range<u64>,
}

pub(super) struct SlabMerge<'a> {
    cursors: Cursors<'a>,
    tree: Tree,
    winner: Contender,
}

struct Cursors<'a> {
    scanned: Vec<Scanned>,
    /// For each cursor, the code of the entry after the one in the tree. Unlike `scanned`, these
    /// codes fit the L1 cache, so there is no cache miss between one winner and the next.
    upcoming: Vec<Code>,
    spans: Vec<BlockRange<'a>>,
    /// The position at which each cursor ends.
    ends: Vec<u64>,
    blocks: &'a [Arc<Block>],
    scanner: Scanner,
    order: &'a Order,
}

impl<'a> SlabMerge<'a> {
    /// Each range in `extents` must hold at least one record.
    pub fn new(
        blocks: &'a [Arc<Block>],
        extents: &[SlabRange],
        scanner: Scanner,
        order: &'a Order,
    ) -> Result<Self> {
        let mut cursors = Cursors {
            scanned: vec![Scanned::default(); extents.len()],
            upcoming: vec![EXHAUSTED; extents.len()],
            spans: vec![BlockRange::default(); extents.len()],
            ends: extents.iter().map(|extent| extent.positions.end).collect(),
            blocks,
            scanner,
            order,
        };
        // Each scan prefetches for the next scan. This prefetches for the first.
        for SlabRange { blocks: own, positions } in extents {
            let block = &blocks[own.start + index_of(&blocks[own.clone()], positions.start)];
            let offsets = positions.start - block.start..positions.end - block.start;
            offsets
                .take(AHEAD_BYTES)
                .step_by(64)
                .for_each(|offset| prefetch(&block.bytes, offset as usize));
        }
        let (tree, winner) = with_coder!(order, |coder| {
            let open = |(cursor, SlabRange { blocks: own, positions }): (usize, &SlabRange)| {
                let block = own.start + index_of(&blocks[own.clone()], positions.start);
                cursors.enter(cursor, block, positions.start, None, coder)
            };
            let firsts = extents.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
            Tree::new(&firsts, coder, &cursors)
        });
        Ok(Self { cursors, tree, winner })
    }

    /// Fills `batch` with the next entries and returns their number, which is zero at the end.
    pub fn fill(&mut self, batch: &mut [Entry]) -> Result<usize> {
        with_coder!(self.cursors.order, |coder| coder.run(
            #[inline(always)]
            |coder| self.fill_with(batch, coder)
        ))
    }

    /// The merge's inner loop.
    #[inline(always)]
    fn fill_with(&mut self, batch: &mut [Entry], coder: &impl Coder) -> Result<usize> {
        let Self { cursors, tree, .. } = self;
        let (mut winner, mut filled) = (self.winner, 0);
        while winner.code != EXHAUSTED
            && let Some(slot) = batch.get_mut(filled)
        {
            let rising = match cursors.take(winner.head, slot, coder) {
                Some(rising) => rising,
                None => cursors.seek(winner.head / SCANNED_LEN, slot, coder)?,
            };
            slot.code = winner.code;
            // The same key from the same map wins again, and changes no code in the tree.
            winner = if rising.code == Code::from(slot.rank) {
                rising
            } else {
                tree.replay(winner.head / SCANNED_LEN, rising, coder, cursors)
            };
            filled += 1;
        }
        self.winner = winner;
        Ok(filled)
    }
}

impl Cursors<'_> {
    /// Copies the entry at `head` to `slot`, and returns its successor unless that takes a seek.
    #[inline(always)]
    fn take(&mut self, head: usize, slot: &mut Entry, coder: &impl Coder) -> Option<Contender> {
        let (cursor, index) = (head / SCANNED_LEN, head % SCANNED_LEN);
        let (entries, upcoming) = (&mut self.scanned[cursor], &mut self.upcoming[cursor]);
        slot.clone_from(&entries[index]);
        if *upcoming != EXHAUSTED {
            // A tie in the tree will read the end of the successor's key.
            let key_end = entries[(index + 1) % SCANNED_LEN].value_at as usize;
            prefetch_near(self.spans[cursor].bytes, key_end);
            prefetch_near(self.spans[cursor].bytes, key_end.wrapping_sub(48));
            let code = std::mem::replace(upcoming, entries[(index + 2) % SCANNED_LEN].code);
            return Some(Contender { code, head: head + 1 });
        }
        (self.scanner.scan(&self.spans[cursor], entries, index, coder) > 0).then(|| {
            *upcoming = entries[1].code;
            Contender { code: entries[0].code, head: cursor * SCANNED_LEN }
        })
    }

    /// Handles what stopped the scan after `last`: the cursor's end, its block's end, or a bad key.
    #[cold]
    #[inline(never)]
    fn seek(&mut self, cursor: usize, last: &Entry, coder: &impl Coder) -> Result<Contender> {
        let (last, block) = (last.last_repeat(), &self.blocks[last.block as usize]);
        let position = block.start + u64::from(last.end);
        if position == self.ends[cursor] {
            return Ok(Contender::EXHAUSTED);
        }
        let next_block = last.block as usize + usize::from(position == block.end());
        self.enter(cursor, next_block, position, Some(&last), coder)
    }

    /// Puts a cursor on the record at `position`. `last` is the cursor's previous record, if any.
    fn enter(
        &mut self,
        cursor: usize,
        block_index: usize,
        position: u64,
        last: Option<&Entry>,
        coder: &impl Coder,
    ) -> Result<Contender> {
        let block = &self.blocks[block_index];
        let record = block.record_at((position - block.start) as usize);
        let key = Key::new(&block.bytes[record.key_at..], record.key.len());
        let prefix_bytes = coder.prefix_bytes(key).ok_or_else(|| wrong_type(record, self.order))?;
        let key = key.skip(prefix_bytes);
        let code = match last {
            None => coder.lead(key).first_code(),
            Some(last) => {
                let bytes = &self.blocks[last.block as usize].bytes;
                let previous = last.sort_key(bytes);
                let code =
                    coder
                        .lead(key)
                        .code_after(coder.lead(previous), record.rank, coder, || [previous, key]);
                code.ok_or_else(|| unsorted(last.record(bytes).key, record, self.order))?
            }
        };
        self.scanned[cursor][0] = Entry { code, ..record.entry(block_index, prefix_bytes) };
        let end = (self.ends[cursor].min(block.end()) - block.start) as usize;
        self.spans[cursor] = BlockRange { bytes: &block.bytes, end, is_run: block.map.is_none() };
        Ok(Contender { code, head: cursor * SCANNED_LEN })
    }
}

impl Heads for Cursors<'_> {
    #[inline(always)]
    fn key(&self, head: usize) -> Key<'_> {
        self.scanned.as_flattened()[head].sort_key(self.spans[head / SCANNED_LEN].bytes)
    }

    #[inline(always)]
    fn rank(&self, head: usize) -> u32 {
        self.scanned.as_flattened()[head].rank
    }
}
