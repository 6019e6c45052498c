//! Milestones: one record ahead in each input, in a heap that gives the least.

use std::ops::Range;
use std::sync::Arc;

use super::block::{Block, Found};
use super::horizon::wrong_type;
use crate::error::Result;
use crate::kernel::{Lead, Order};

pub(super) struct Milestone {
    pub input: usize,
    pub block: Arc<Block>,
    offset: usize,
    key: Range<usize>,
    rank: u32,
    /// Settles most comparisons without a look at the block.
    lead: Lead,
    /// The position after the record.
    pub end: u64,
}

impl Milestone {
    /// A record of `block` near `position`: the one that [`Block::mark`] gives.
    pub fn near(position: u64, input: usize, block: &Arc<Block>, order: &Order) -> Result<Self> {
        let offset = block.mark(position);
        let record = block.record_at(offset);
        Ok(Self {
            input,
            block: Arc::clone(block),
            offset,
            key: record.key_at..record.key_at + record.key.len(),
            rank: record.rank,
            lead: order.lead(record.key).ok_or_else(|| wrong_type(record, order))?,
            end: block.start + record.end as u64,
        })
    }

    pub fn start(&self) -> u64 {
        self.block.start + self.offset as u64
    }

    pub fn key(&self) -> &[u8] {
        &self.block.bytes[self.key.clone()]
    }

    pub fn record(&self) -> Found<'_> {
        self.block.record_at(self.offset)
    }

    #[inline]
    pub fn precedes(&self, other: &Self, order: &Order) -> bool {
        let by_rest =
            || order.compare(self.key(), other.key()).expect("both keys have been checked");
        self.lead.order(other.lead, by_rest).then(self.rank.cmp(&other.rank)).is_lt()
    }
}

/// A binary min-heap. `BinaryHeap` cannot take a comparator.
#[derive(Default)]
pub(super) struct Milestones(Vec<Milestone>);

impl Milestones {
    pub fn push(&mut self, milestone: Milestone, order: &Order) {
        self.0.push(milestone);
        self.sift_up(self.0.len() - 1, order);
    }

    /// Removes the least milestone. The heap's last element replaces it and probably belongs near
    /// the bottom, so it sinks to a leaf at one comparison for each level, and then rises.
    pub fn pop(&mut self, order: &Order) -> Option<Milestone> {
        let least = (!self.0.is_empty()).then(|| self.0.swap_remove(0))?;
        let mut index = 0;
        while let Some([left, right]) = self.0.get(2 * index + 1..).and_then(<[_]>::first_chunk) {
            let child = 2 * index + 1 + usize::from(right.precedes(left, order));
            self.0.swap(index, child);
            index = child;
        }
        if 2 * index + 2 == self.0.len() {
            self.0.swap(index, 2 * index + 1);
            index = 2 * index + 1;
        }
        self.sift_up(index, order);
        Some(least)
    }

    /// The inputs of `count` milestones from the top of the heap.
    pub fn near_least(&self, count: usize) -> impl Iterator<Item = usize> {
        self.0.iter().take(count).map(|milestone| milestone.input)
    }

    fn sift_up(&mut self, mut index: usize, order: &Order) {
        while index > 0 && self.0[index].precedes(&self.0[(index - 1) / 2], order) {
            self.0.swap(index, (index - 1) / 2);
            index = (index - 1) / 2;
        }
    }
}
