//! Cuts the inputs into slabs. This is the only part of a merge that one thread must do.
//!
//! Each input has a *milestone*: the record that lies a fixed stride ahead. The least milestone is
//! passed and replaced by its input's next, until the strides that were passed add up to a slab.
//! The last one passed is the horizon. In every other input the horizon falls between two
//! milestones, and the exact search is left to the slab's own core.
//!
//! ```text
//!  input 0   ───○─────╎═══○═════════○═════╎───●────     ○  a milestone that has been passed
//!  input 1   ○────────█═════════○═════════█─────────●   ●  the input's current milestone
//!  input 2   ──────○──╎═══════════════════╎──────●──    █  a horizon     ═  the slab
//! ```
//!
//! A slab is measured in bytes passed, so its size does not depend on the keys. It is the same if
//! inputs do not overlap, if one input has most of the records, or if one key does.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::Rules;
use super::block::{Block, index_of};
use super::horizon::{Boundary, Horizon, find_disorder};
use super::inlet::{Inlet, Status};
use super::milestone::{Milestone, Milestones};
use crate::error::Result;

/// All records after one horizon, up to and including the next.
pub(super) struct Slab {
    pub blocks: Arc<[Arc<Block>]>,
    pub slices: Vec<Slice>,
    /// `None` in the first slab.
    pub after: Option<Arc<Horizon>>,
    pub until: Arc<Horizon>,
    /// If the horizon is a long record: its index in `blocks`, and the inlet that delivers the rest
    /// of its value.
    pub long_record: Option<(usize, Arc<Inlet>)>,
    /// The approximate size of the slab's records.
    pub size_bytes: u64,
}

/// One input's part of a slab, which may turn out to be empty.
pub(super) struct Slice {
    pub input: usize,
    /// A range of indices into the slab's blocks.
    pub blocks: Range<usize>,
    pub from: Boundary,
    pub to: Boundary,
}

/// What has been loaded of the inputs and not cut yet.
pub(super) struct Frontier {
    inputs: Vec<Input>,
    /// The inputs that have records in the next slab, or after it.
    live: Vec<usize>,
    milestones: Milestones,
    /// The inputs that need a milestone before another can be passed.
    unplaced: Vec<usize>,
    /// The last milestone passed for the next slab, and the bytes passed since the last cut.
    passed: Option<Milestone>,
    passed_bytes: u64,
    /// The bytes passed in a *streak*, which is consecutive milestones of one input.
    streak: Recent,
    horizon: Option<Arc<Horizon>>,
    stride_bytes: u64,
    rules: Arc<Rules>,
}

struct Input {
    inlet: Arc<Inlet>,
    blocks: Vec<Arc<Block>>,
    /// The position after the last block.
    loaded: u64,
    status: Status,
    /// Where the last horizon falls.
    from: Boundary,
    /// Where the next horizon falls: between the end of this input's last passed milestone and the
    /// start of its current one.
    to: Boundary,
    /// The next stride. First strides differ, so that similar inputs do not advance in lockstep.
    stride_bytes: u64,
    /// The bytes that this input gave to the current and previous slabs, which set how far ahead it
    /// loads. Consecutive strides within one key are not counted, since they do not predict the
    /// keys that follow.
    given: Recent,
    /// Load at least to this position: where this input's next streak will end if it is as long as
    /// recent streaks. Set by `load_successors`.
    expected: u64,
    /// A block of shared values holds only references to them, so it is smaller than its records. A
    /// stride is shifted right by [this much](Block::scale_shift) to give a distance in such
    /// blocks.
    scale_shift: u32,
    /// Set for a supply until the first slab is cut. Only one block is requested until then, so
    /// that the first records come at once.
    is_starting: bool,
}

/// The bytes counted in the current streak or slab, and in the one before it.
#[derive(Default)]
struct Recent {
    current_bytes: u64,
    previous_bytes: u64,
}

impl Recent {
    fn start_next(&mut self) {
        self.previous_bytes = std::mem::take(&mut self.current_bytes);
    }

    fn max_bytes(&self) -> u64 {
        self.current_bytes.max(self.previous_bytes)
    }
}

impl Frontier {
    /// Asks each input for its first blocks. `slab_bytes` is the size that most slabs will have.
    pub fn new(inlets: Vec<Arc<Inlet>>, slab_bytes: u64, rules: Arc<Rules>) -> Self {
        let (count, page_bytes) = (inlets.len() as u64, rules.limits.page_bytes);
        let stride_bytes = (slab_bytes / count.max(1)).clamp(page_bytes / 64, page_bytes / 2);
        let input = |(number, inlet): (u64, Arc<Inlet>)| {
            let mut input = Input {
                is_starting: inlet.may_pause,
                scale_shift: 0,
                inlet,
                blocks: Vec::new(),
                loaded: 0,
                status: Status::Flowing,
                from: 0..0,
                to: 0..0,
                stride_bytes: stride_bytes * number / count,
                given: Recent::default(),
                expected: 0,
            };
            input.exchange(stride_bytes, None);
            input
        };
        let inputs: Vec<_> = (1..).zip(inlets).map(input).collect();
        let (live, unplaced) = ((0..inputs.len()).collect(), (0..inputs.len()).rev().collect());
        let (milestones, passed, horizon) = Default::default();
        Self {
            inputs,
            live,
            milestones,
            unplaced,
            passed,
            passed_bytes: 0,
            streak: Recent::default(),
            horizon,
            stride_bytes,
            rules,
        }
    }

    /// Cuts a slab of about `slab_bytes`. If an input's next block is not loaded, cuts a smaller
    /// slab once it is half full, or if waiting would stall the merge. Returns `None` at the end.
    /// `slabs_are_running` says that blocks will be freed even without a new slab.
    pub fn poll_cut(
        &mut self,
        cx: &mut Context<'_>,
        slab_bytes: u64,
        slabs_are_running: bool,
    ) -> Poll<Result<Option<Slab>>> {
        while self.passed_bytes < slab_bytes {
            while let Some(&index) = self.unplaced.last() {
                if !self.place(index, cx.waker())? {
                    self.load_successors(slab_bytes);
                    let Input { blocks, status, is_starting, .. } = &self.inputs[index];
                    let is_held_up =
                        matches!(status, Status::OutOfRoom | Status::Paused) || *is_starting;
                    let is_stuck = blocks.last().is_some_and(|last| last.value_bytes_left > 0)
                        || is_held_up && !slabs_are_running;
                    // A large part of a slab is better merged now than left waiting for one input.
                    let is_enough = self.passed_bytes >= slab_bytes / 2;
                    return match self.passed.is_some() && (is_stuck || is_enough) {
                        true => Poll::Ready(Ok(self.cut())),
                        false => Poll::Pending,
                    };
                }
                self.unplaced.pop();
            }
            let Some(least) = self.milestones.pop(&self.rules.order) else { break };
            self.pass(least)?;
        }
        Poll::Ready(Ok(self.cut()))
    }

    /// While the cut waits for one input, asks the inputs that come next to load one recent
    /// streak's length ahead. Otherwise a key with many records in each input would be decoded by
    /// one thread at a time. Loading further ahead would take room from the other inputs.
    fn load_successors(&mut self, slab_bytes: u64) {
        let streak_bytes = self.streak.max_bytes().min(slab_bytes / 2);
        for index in self.milestones.near_least(2 * self.rules.limits.threads - 1) {
            let input = &mut self.inputs[index];
            if input.status != Status::Ended && input.expected < input.to.start + streak_bytes {
                input.expected = input.to.start + streak_bytes;
                input.exchange(self.stride_bytes, None);
            }
        }
    }

    /// Gives an input its next milestone, unless the input has ended. Returns false if the next
    /// block is not loaded yet.
    fn place(&mut self, index: usize, reader: &Waker) -> Result<bool> {
        let input = &mut self.inputs[index];
        let passed = input.to.start;
        if input.status != Status::Ended && input.loaded < input.wanted(self.stride_bytes) {
            input.exchange(self.stride_bytes, (input.loaded == passed).then_some(reader));
        }
        if input.loaded == passed {
            return Ok(input.status == Status::Ended);
        }
        let stride_bytes = std::mem::replace(&mut input.stride_bytes, self.stride_bytes);
        let position = (passed + (stride_bytes >> input.scale_shift)).min(input.loaded - 1);
        let block = &input.blocks[index_of(&input.blocks, position)];
        let milestone = Milestone::near(position, index, block, &self.rules.order)?;
        input.to.end = milestone.start();
        self.milestones.push(milestone, &self.rules.order);
        Ok(true)
    }

    fn pass(&mut self, milestone: Milestone) -> Result<()> {
        let (input, order) = (&mut self.inputs[milestone.input], &self.rules.order);
        // Catch an unsorted input here. Otherwise the horizon would move back, and the error would
        // name another input, which is sorted.
        let greater_key = match (&self.passed, &self.horizon) {
            (Some(before), _) => milestone.precedes(before, order).then(|| before.key()),
            (None, Some(before)) => order
                .compare(&before.key, milestone.key())
                .is_some_and(|by_key| by_key.is_gt())
                .then_some(&before.key[..]),
            (None, None) => None,
        };
        if let Some(key) = greater_key {
            return Err(find_disorder(&input.blocks, input.to.start, key, order));
        }
        let bytes = milestone.end - input.to.start;
        let streak = self.passed.as_ref().filter(|before| before.input == milestone.input);
        if streak.is_none_or(|before| before.key() != milestone.key()) {
            input.given.current_bytes += bytes;
        }
        if self.passed.is_some() && streak.is_none() {
            self.streak.start_next();
        }
        self.streak.current_bytes += bytes;
        self.passed_bytes += bytes << milestone.block.scale_shift();
        input.to = milestone.end..milestone.end;
        self.unplaced.push(milestone.input);
        self.passed = Some(milestone);
        Ok(())
    }

    /// Makes a slab of the records up to the last milestone passed, or `None` if none was passed.
    fn cut(&mut self) -> Option<Slab> {
        let last = self.passed.take()?;
        let mut blocks = Vec::with_capacity(2 * self.live.len());
        let (mut slices, mut long_record) = (Vec::with_capacity(self.live.len()), None);
        self.live.retain(|&index| {
            let input = &mut self.inputs[index];
            let (first, to) = (blocks.len(), input.to.clone());
            let from = std::mem::replace(&mut input.from, to.clone());
            input.given.start_next();
            input.is_starting = false;
            if from.start < to.end {
                let passed =
                    input.blocks.iter().take_while(|block| block.end() <= to.start).count();
                blocks.extend(input.blocks.drain(..passed));
                blocks
                    .extend(input.blocks.iter().take_while(|block| block.start < to.end).cloned());
                slices.push(Slice { input: index, blocks: first..blocks.len(), from, to });
            }
            if index == last.input && last.block.value_bytes_left > 0 {
                long_record = Some((blocks.len() - 1, Arc::clone(&input.inlet)));
            }
            input.status != Status::Ended || !input.blocks.is_empty()
        });
        let until =
            Arc::new(Horizon::new(&last.block, last.record(), self.inputs.len(), &self.rules));
        let after = self.horizon.replace(Arc::clone(&until));
        let size_bytes = std::mem::take(&mut self.passed_bytes);
        Some(Slab { blocks: blocks.into(), slices, after, until, long_record, size_bytes })
    }
}

impl Input {
    /// The position up to which blocks should be loaded: about two slabs ahead of the cut.
    fn wanted(&self, stride_bytes: u64) -> u64 {
        if self.is_starting {
            return 1;
        }
        let stride_bytes = (stride_bytes >> self.scale_shift).max(1);
        let slab_bytes = self.given.max_bytes().max(stride_bytes);
        (self.to.start + stride_bytes + 2 * slab_bytes).max(self.expected)
    }

    fn exchange(&mut self, stride_bytes: u64, reader: Option<&Waker>) {
        let wanted = self.wanted(stride_bytes);
        self.status = self.inlet.exchange(&mut self.blocks, wanted, reader);
        if let Some(last) = self.blocks.last() {
            (self.loaded, self.scale_shift) = (last.end(), last.scale_shift());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;
    use crate::kernel::Order;
    use crate::memory::Limits;

    const BLOCK_BYTES: u64 = 16 << 10;
    const SLAB_BYTES: u64 = 256 << 10;
    /// Each input starts with this many bytes of one key.
    const HOT_BYTES: u64 = 1 << 20;

    /// The block of input `map` at the position `start`, in records of 16 bytes.
    fn block(map: u32, start: u64) -> Arc<Block> {
        let record =
            |at: u64| [&[8, 6][..], &at.max(HOT_BYTES - 1).to_be_bytes(), &[0; 6]].concat();
        let mut bytes = (start..start + BLOCK_BYTES).step_by(16).flat_map(record).collect();
        let (block, _) = Block::split_off(&mut bytes, Some(map), usize::MAX, 8, 8).unwrap();
        Arc::new(Block { start, ..block })
    }

    #[test]
    fn a_key_with_many_records_makes_no_input_load_far_beyond_it() {
        let limits = Limits::new(64 << 20, 1, 2, Some(64 << 10), 128).unwrap();
        let inlets = Vec::from_iter((0..16).map(|_| Inlet::new(false)));
        let rules = Arc::new(Rules::new(&Order::raw(), limits));
        let mut frontier = Frontier::new(inlets.clone(), SLAB_BYTES, rules);
        let (mut loaded, mut cut_bytes) = ([0; 16], 0);
        while cut_bytes < 15 * HOT_BYTES {
            for ((map, inlet), loaded) in (0..).zip(&inlets).zip(&mut loaded) {
                while block_on(poll_once(inlet.demand(*loaded))).is_some() {
                    inlet.push([block(map, *loaded)].into_iter(), Status::Flowing);
                    *loaded += BLOCK_BYTES;
                }
            }
            let cx = &mut Context::from_waker(Waker::noop());
            if let Poll::Ready(slab) = frontier.poll_cut(cx, SLAB_BYTES, true) {
                cut_bytes += slab.unwrap().unwrap().size_bytes;
            }
        }
        let beyond_bytes =
            loaded.iter().map(|loaded| loaded.saturating_sub(HOT_BYTES)).sum::<u64>();
        assert!(beyond_bytes <= 16 * 8 * BLOCK_BYTES, "{loaded:?}");
    }
}
