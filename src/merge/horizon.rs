//! A horizon is the last record of a slab. This finds where it falls in the other inputs.
//!
//! Records are ordered by their keys and then by their ranks. A rank is in only one input, so no
//! record of another input equals a horizon.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Rules;
use super::block::{Block, Found, index_of};
use super::record::split_rekeyed;
use crate::error::{Error, Result};
use crate::format::quote;
use crate::kernel::{Coder, Key, Order, prefetch, with_coder};

const UNKNOWN: u64 = u64::MAX;

/// A slab's last record. The key is copied, so that a horizon keeps no block from being freed.
pub(super) struct Horizon {
    pub key: Vec<u8>,
    pub rank: u32,
    /// The own key of a rekeyed record, and whether it is irregular.
    pub own_key: Option<(Vec<u8>, bool)>,
    /// The horizon's position in each input, once either adjacent slab has searched for it.
    positions: Box<[AtomicU64]>,
}

/// The range of one input in which a horizon falls: no record before `start` follows the horizon,
/// and the record at `end` does. Each is the position of a record, or the end of what is loaded.
pub(super) type Boundary = Range<u64>;

impl Horizon {
    pub fn new(block: &Block, record: Found<'_>, inputs: usize, rules: &Rules) -> Self {
        let own_key = rules.keying.is_rekeyed().then(|| {
            let (key, _, is_irregular) =
                split_rekeyed(&block.bytes[record.key_at + record.key.len()..]);
            (key.to_vec(), is_irregular)
        });
        let positions = (0..inputs).map(|_| AtomicU64::new(UNKNOWN)).collect();
        Self { key: record.key.to_vec(), rank: record.rank, own_key, positions }
    }

    /// For each search, the position of the first record that follows the horizon. Two slabs that
    /// both search get the same answers, even if an input is not sorted.
    pub fn locate<'a>(
        &self,
        searches: impl Iterator<Item = Search<'a>>,
        rules: &Rules,
    ) -> Result<Vec<u64>> {
        let (mut positions, mut open) = (Vec::with_capacity(searches.size_hint().0), Vec::new());
        for search in searches {
            let known = self.positions[search.input].load(Relaxed);
            positions.push(if known == UNKNOWN { search.boundary.start } else { known });
            if known == UNKNOWN && !search.boundary.is_empty() {
                open.push(Probe {
                    number: positions.len() - 1,
                    block: &search.blocks[0],
                    offset: 0,
                    search,
                });
            }
        }
        with_coder!(rules.order, |coder| coder.run(
            #[inline(always)]
            |coder| self.search(open, &mut positions, coder, rules)
        ))?;
        Ok(positions)
    }

    /// Every probe misses the cache twice. So all inputs take each step together, and their misses
    /// overlap.
    #[inline(always)]
    fn search(
        &self,
        mut open: Vec<Probe<'_>>,
        positions: &mut [u64],
        coder: &impl Coder,
        rules: &Rules,
    ) -> Result<()> {
        let own = Key::exact(&self.key);
        let own = own.skip(coder.prefix_bytes(own).expect("a horizon's key has been checked"));
        let (own_lead, walked_bytes) = (coder.lead(own), 2 << rules.mark_shift());
        while !open.is_empty() {
            // A long boundary is bisected by the block's marks. A short one is scanned linearly.
            for Probe { search: Search { blocks, boundary, .. }, block, .. } in &mut open {
                let is_long = boundary.end - boundary.start > walked_bytes;
                let position =
                    if is_long { boundary.start.midpoint(boundary.end) } else { boundary.start };
                *block = &blocks[index_of(blocks, position)];
                block.prefetch_mark(position);
            }
            for Probe { search: Search { boundary, .. }, block, offset, .. } in &mut open {
                *offset = match boundary.end - boundary.start > walked_bytes {
                    true => block.mark(boundary.start.midpoint(boundary.end)),
                    false => (boundary.start - block.start) as usize,
                };
                prefetch(&block.bytes, *offset);
                prefetch(&block.bytes, *offset + 64);
            }
            for Probe { search: Search { boundary, input, .. }, block, offset, number } in &mut open
            {
                let is_walk = boundary.end - boundary.start <= walked_bytes;
                loop {
                    let record = block.record_at(*offset);
                    let key = Key::new(&block.bytes[record.key_at..], record.key.len());
                    let key = key.skip(
                        coder.prefix_bytes(key).ok_or_else(|| wrong_type(record, &rules.order))?,
                    );
                    let by_key = own_lead.order(coder.lead(key), || coder.order(own, key));
                    if by_key.then(self.rank.cmp(&record.rank)).is_lt() {
                        boundary.end = block.start + *offset as u64;
                    } else {
                        (boundary.start, *offset) = (block.start + record.end as u64, record.end);
                    }
                    if !is_walk || boundary.is_empty() || *offset == block.bytes.len() {
                        break;
                    }
                }
                if boundary.is_empty() {
                    positions[*number] = boundary.start;
                    self.positions[*input].store(boundary.start, Relaxed);
                }
            }
            open.retain(|probe| !probe.search.boundary.is_empty());
        }
        Ok(())
    }
}

/// Where a horizon is to be found: an input's number, some of its blocks, and a boundary in those.
pub(super) struct Search<'a> {
    pub input: usize,
    pub blocks: &'a [Arc<Block>],
    pub boundary: Boundary,
}

/// A search that is under way, and the record that it looks at next.
struct Probe<'a> {
    search: Search<'a>,
    number: usize,
    block: &'a Block,
    offset: usize,
}

fn record_at(blocks: &[Arc<Block>], position: u64) -> (&Block, Found<'_>) {
    let block = &blocks[index_of(blocks, position)];
    (block, block.record_at((position - block.start) as usize))
}

#[cold]
pub(super) fn wrong_type(record: Found<'_>, order: &Order) -> Error {
    Error::WrongKeyType { map: record.rank, key: quote(record.key), expected: order.key_name() }
}

#[cold]
pub(super) fn unsorted(previous: &[u8], record: Found<'_>, order: &Order) -> Error {
    let [previous, key] = [previous, record.key].map(|key| order.quote(key));
    Error::Unsorted { map: record.rank, previous, key }
}

/// The error for an input that a search has found unsorted from `position` on. Names the first two
/// adjacent records that are out of order, or else the key `before` and the record at `position`.
#[cold]
pub(super) fn find_disorder(
    blocks: &[Arc<Block>],
    mut position: u64,
    before: &[u8],
    order: &Order,
) -> Error {
    let (first, mut previous) = (record_at(blocks, position).1, None::<Found<'_>>);
    while blocks.last().is_some_and(|last| position < last.end()) {
        let (block, record) = record_at(blocks, position);
        if order.lead(record.key).is_none() {
            return wrong_type(record, order);
        }
        if let Some(previous) = previous
            && order.compare(previous.key, record.key).is_some_and(|order| order.is_gt())
        {
            return unsorted(previous.key, record, order);
        }
        (position, previous) = (block.start + record.end as u64, Some(record));
    }
    unsorted(before, first, order)
}
