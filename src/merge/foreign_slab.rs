//! Merges one slab in a [foreign order](super::foreign). Only keys cross to the other language.
//!
//! A record with the same key bytes and rank as the previous record of its input is a *copy*. It
//! follows that record without entering the tournament. No other keys are known to be equal, so
//! every other record starts a group.

use std::sync::Arc;

use super::block::{Block, Found, index_of};
use super::cursors::SlabRange;
use super::foreign::{ForeignOrder, Tournament};
use super::horizon::unsorted;
use super::record::Entry;
use crate::error::Result;
use crate::kernel::{DIFFERS, Order, prefetch};

/// The keys that a tournament holds, of all inputs together. They should fit a core's cache.
const KEYS_BYTES: usize = 256 << 10;
/// A key's length and its rank.
const KEY_HEAD_BYTES: usize = 8;

pub(super) struct ForeignMerge<'a> {
    cursors: Vec<ForeignCursor<'a>>,
    tournament: Box<dyn Tournament>,
    /// The buffer for one input's next keys, and the size at which it counts as full.
    keys: Vec<u8>,
    keys_bytes: usize,
    winners: Vec<i32>,
    winners_taken: usize,
    /// The record that was merged last, and its input.
    last: Option<(usize, Found<'a>)>,
    order: &'a Order,
}

/// The records that one input has left in the slab.
#[derive(Clone, Copy)]
struct ForeignCursor<'a> {
    blocks: &'a [Arc<Block>],
    block: usize,
    position: u64,
    end: u64,
}

impl<'a> ForeignCursor<'a> {
    #[inline(always)]
    fn peek(&self) -> Option<Found<'a>> {
        (self.position < self.end).then(|| {
            let block = &self.blocks[self.block];
            block.record_at((self.position - block.start) as usize)
        })
    }

    #[inline(always)]
    fn pass(&mut self, record: Found<'_>) {
        let block = &self.blocks[self.block];
        self.position = block.start + record.end as u64;
        self.block += usize::from(self.position == block.end());
    }
}

impl<'a> ForeignMerge<'a> {
    /// No extent may be empty. `order` is used only to quote keys in errors.
    pub fn new(
        blocks: &'a [Arc<Block>],
        extents: &[SlabRange],
        foreign: &dyn ForeignOrder,
        order: &'a Order,
    ) -> Self {
        let cursor = |SlabRange { blocks: own, positions }: &SlabRange| {
            let block = own.start + index_of(&blocks[own.clone()], positions.start);
            ForeignCursor { blocks, block, position: positions.start, end: positions.end }
        };
        let keys_bytes = (KEYS_BYTES / extents.len().max(1)).clamp(512, 16 << 10);
        let mut merge = Self {
            cursors: extents.iter().map(cursor).collect(),
            tournament: foreign
                .tournament(extents.len(), extents.len() * keys_bytes.div_ceil(KEY_HEAD_BYTES)),
            keys: Vec::new(),
            keys_bytes,
            winners: Vec::new(),
            winners_taken: 0,
            last: None,
            order,
        };
        (0..extents.len()).for_each(|input| merge.play(input));
        merge
    }

    /// Fills `batch` with the next entries and returns their number, which is zero at the end.
    pub fn fill(&mut self, batch: &mut [Entry]) -> Result<usize> {
        for (filled, slot) in batch.iter_mut().enumerate() {
            let copy = self.last.and_then(|(input, last)| {
                Some((input, self.cursors[input].peek().filter(|next| is_copy(next, &last))?))
            });
            let Some((input, record)) =
                copy.map_or_else(|| self.winner(), |copy| Ok(Some(copy)))?
            else {
                return Ok(filled);
            };
            let cursor = &mut self.cursors[input];
            *slot = Entry {
                code: if copy.is_some() { record.rank.into() } else { DIFFERS },
                ..record.entry(cursor.block, 0)
            };
            cursor.pass(record);
            self.last = Some((input, record));
        }
        Ok(batch.len())
    }

    #[inline(always)]
    fn winner(&mut self) -> Result<Option<(usize, Found<'a>)>> {
        if self.winners_taken == self.winners.len()
            && let Some((input, _)) = self.last.filter(|_| !self.winners.is_empty())
        {
            self.play(input);
        }
        let Some(&winner) = self.winners.get(self.winners_taken) else { return Ok(None) };
        self.winners_taken += 1;
        let input = winner.max(!winner) as usize;
        let record = self.cursors[input].peek().expect("a winner is a record of its input");
        match self.last {
            Some((_, previous)) if winner < 0 => Err(unsorted(previous.key, record, self.order)),
            _ => Ok(Some((input, record))),
        }
    }

    /// Gives the tournament the next keys of `input`, and collects the resulting winners.
    fn play(&mut self, input: usize) {
        let (mut ahead, mut previous) = (self.cursors[input], None);
        self.keys.clear();
        while self.keys.len() < self.keys_bytes
            && let Some(record) = ahead.peek()
        {
            prefetch(&ahead.blocks[ahead.block].bytes, record.end + 1024);
            if !previous.replace(record).is_some_and(|previous| is_copy(&record, &previous)) {
                let head = [record.key.len() as u32, record.rank].map(u32::to_le_bytes);
                self.keys.extend_from_slice(head.as_flattened());
                self.keys.extend_from_slice(record.key);
            }
            ahead.pass(record);
        }
        self.winners.clear();
        self.winners_taken = 0;
        self.tournament.play(input, &self.keys, &mut self.winners);
    }
}

#[inline(always)]
fn is_copy(record: &Found<'_>, previous: &Found<'_>) -> bool {
    record.rank == previous.rank && record.key == previous.key
}
