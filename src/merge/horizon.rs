//! A horizon is the last record of a slab. This finds where it falls in the other inputs.
//!
//! Records are ordered by their keys and then by their ranks. A rank is in only one input, so no
//! record of another input equals a horizon.

use std::ops::Range;
use std::sync::Arc;

use super::Rules;
use super::block::{Block, Found, index_of};
use super::record::split_rekeyed;
use crate::error::{Error, Result};
use crate::format::quote;
use crate::kernel::Order;

/// A copy of the record's key, so that it keeps no block from being freed.
pub(super) struct Horizon {
    pub key: Vec<u8>,
    pub rank: u32,
    /// The own key of a rekeyed record, and whether it is irregular.
    pub own_key: Option<(Vec<u8>, bool)>,
}

/// Where a horizon falls in one input: the records before `start` do not follow it, and the record at
/// `end` does. Both are the positions of records, or of the end of what is loaded.
pub(super) type Boundary = Range<u64>;

impl Horizon {
    pub fn new(block: &Block, record: Found<'_>, rules: &Rules) -> Self {
        let own_key = rules.key_fields.as_ref().map(|_| {
            let (key, _, is_irregular) =
                split_rekeyed(&block.bytes[record.key_at + record.key.len()..]);
            (key.to_vec(), is_irregular)
        });
        Self { key: record.key.to_vec(), rank: record.rank, own_key }
    }

    #[inline]
    pub fn precedes(&self, record: Found<'_>, order: &Order) -> Result<bool> {
        precedes((&self.key, self.rank), record, order)
    }

    /// Halves `boundary` until it is no longer than `tolerance_bytes`, which spans two marks or more.
    pub fn narrow(
        &self,
        blocks: &[Arc<Block>],
        mut boundary: Boundary,
        tolerance_bytes: u64,
        order: &Order,
    ) -> Result<Boundary> {
        while boundary.end - boundary.start > tolerance_bytes {
            let middle = boundary.start.midpoint(boundary.end);
            let block = &blocks[index_of(blocks, middle)];
            let offset = block.mark(middle);
            let record = block.record_at(offset);
            if self.precedes(record, order)? {
                boundary.end = block.start + offset as u64;
            } else {
                boundary.start = block.start + record.end as u64;
            }
        }
        Ok(boundary)
    }

    /// The position of the first record that follows the horizon. The slabs on both sides of a
    /// boundary each call this, and get the same answer even if the input is not sorted.
    pub fn locate(&self, blocks: &[Arc<Block>], boundary: Boundary, rules: &Rules) -> Result<u64> {
        let Range { start: mut position, end } =
            self.narrow(blocks, boundary, 2 << rules.mark_shift(), &rules.order)?;
        while position < end {
            let (block, record) = record_at(blocks, position);
            if self.precedes(record, &rules.order)? {
                break;
            }
            position = block.start + record.end as u64;
        }
        Ok(position)
    }
}

/// Whether a key, which is of the order's type, comes before `record` if it has this rank.
#[inline]
pub(super) fn precedes(
    (key, rank): (&[u8], u32),
    record: Found<'_>,
    order: &Order,
) -> Result<bool> {
    let by_key = order.compare(key, record.key).ok_or_else(|| wrong_type(record, order))?;
    Ok(by_key.then(rank.cmp(&record.rank)).is_lt())
}

#[inline]
pub(super) fn record_at(blocks: &[Arc<Block>], position: u64) -> (&Block, Found<'_>) {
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

/// A search has shown that an input is not sorted from `position` on. This names the two neighbours.
/// If it has no such pair, its record there is out of order with the one before, which is `horizon`.
#[cold]
pub(super) fn find_disorder(
    blocks: &[Arc<Block>],
    mut position: u64,
    horizon: &Horizon,
    order: &Order,
) -> Error {
    let (first, mut previous) = (record_at(blocks, position).1, None::<Found<'_>>);
    while blocks.last().is_some_and(|last| position < last.end()) {
        let (block, record) = record_at(blocks, position);
        if !order.accepts(record.key) {
            return wrong_type(record, order);
        }
        if let Some(previous) = previous
            && order.compare(previous.key, record.key).is_some_and(|order| order.is_gt())
        {
            return unsorted(previous.key, record, order);
        }
        (position, previous) = (block.start + record.end as u64, Some(record));
    }
    unsorted(&horizon.key, first, order)
}
