//! Cuts the inputs into slabs. This is the only part of a merge that one thread must do.
//!
//! Each input is looked into as far as its *reach*. The least of the records found there is the next
//! horizon. The cut then finds only roughly where that falls in each input, in a probe or two, and
//! leaves the exact search to the slab's own core.
//!
//! ```text
//!  input 0   ····[   ]══════════[   ]──────┤ reach      [ ]  boundary: a horizon falls in here
//!  input 1   ·······[ ]════════════════════█ reach      ═══  the next slab
//!  input 2   ··[   ]═══[   ]───────────────┤ reach       █   its horizon
//! ```

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::Rules;
use super::block::{Block, Found, index_of};
use super::horizon::{Boundary, Horizon, find_disorder, precedes, wrong_type};
use super::inlet::{Inlet, Status};
use crate::error::Result;

/// All records after one horizon, up to and including the next.
pub(super) struct Slab {
    pub blocks: Arc<[Arc<Block>]>,
    pub slices: Vec<Slice>,
    /// `None` in the first slab.
    pub after: Option<Arc<Horizon>>,
    /// `None` if the slab takes all that is left.
    pub until: Option<Arc<Horizon>>,
    /// If the horizon is the start of a long record: its block, and where the rest of its value comes from.
    pub long_record: Option<(usize, Arc<Inlet>)>,
    /// Roughly how much it holds.
    pub size_bytes: u64,
    /// The sources that have more to load now. The slab's core wakes them, to spare the cut that.
    pub sources: Vec<Waker>,
}

/// One input's part of a slab, which may turn out to be empty.
pub(super) struct Slice {
    /// Among the slab's blocks.
    pub blocks: Range<usize>,
    pub from: Boundary,
    pub to: Boundary,
}

/// What has been loaded of the inputs and not cut yet.
pub(super) struct Frontier {
    /// Those that have records left.
    inputs: Vec<Input>,
    /// How many of them are known to be ready for the next cut.
    ready: usize,
    horizon: Option<Arc<Horizon>>,
    rules: Arc<Rules>,
}

struct Input {
    inlet: Arc<Inlet>,
    blocks: Vec<Arc<Block>>,
    /// The position after the last block.
    loaded: u64,
    status: Status,
    /// Where the last horizon falls.
    boundary: Boundary,
    /// Its recent share of the slabs' bytes.
    share: f32,
    reach_bytes: u64,
}

impl Frontier {
    /// Takes each input with its size, and asks them all for what a slab of `slab_bytes` needs.
    pub fn new(inlets: Vec<(Arc<Inlet>, u64)>, slab_bytes: u64, rules: Arc<Rules>) -> Self {
        let total_bytes = inlets.iter().map(|(_, size_bytes)| *size_bytes as f32).sum::<f32>();
        let count = inlets.len();
        let input = |(inlet, size_bytes)| {
            let mut input = Input {
                inlet,
                blocks: Vec::new(),
                loaded: 0,
                status: Status::Flowing,
                boundary: 0..0,
                share: size_bytes as f32 / total_bytes.max(1.0),
                reach_bytes: 0,
            };
            input.look_ahead(slab_bytes, count).into_iter().for_each(Waker::wake);
            input
        };
        Self { inputs: inlets.into_iter().map(input).collect(), ready: 0, horizon: None, rules }
    }

    /// Waits until a slab can be cut, and returns false if no record is left. While `slabs_are_running`,
    /// it is better to wait for them to free some room than to cut a very small slab.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>, slabs_are_running: bool) -> Poll<bool> {
        while let Some(input) = self.inputs.get_mut(self.ready) {
            if !input.is_ready(slabs_are_running) {
                input.exchange(Some(cx.waker())).into_iter().for_each(Waker::wake);
                if !input.is_ready(slabs_are_running) {
                    return Poll::Pending;
                }
            }
            self.ready += 1;
        }
        self.inputs.retain(|input| input.boundary.start < input.loaded);
        Poll::Ready(!self.inputs.is_empty())
    }

    /// Cuts a slab, and prepares for the next one to have about `slab_bytes`. The frontier must be ready.
    pub fn cut(&mut self, slab_bytes: u64) -> Result<Slab> {
        let Rules { order, .. } = &*self.rules;
        let chosen = self.choose_horizon()?;
        let until = chosen.as_ref().map(|(.., horizon)| horizon);
        let mut blocks = Vec::with_capacity(2 * self.inputs.len());
        let (mut slices, mut long_record) = (Vec::with_capacity(self.inputs.len()), None);
        for (index, input) in self.inputs.iter().enumerate() {
            let to = match &chosen {
                Some((chosen, end, _)) if *chosen == index => *end..*end,
                Some((.., horizon)) => {
                    let (_, position, record) = input.at_reach();
                    if !input.limits_the_slab() && !horizon.precedes(record, order)? {
                        input.loaded..input.loaded
                    } else {
                        let tolerance_bytes =
                            (input.reach_bytes / 4).max(2 << self.rules.mark_shift());
                        horizon.narrow(
                            &input.blocks,
                            input.boundary.start..position,
                            tolerance_bytes,
                            order,
                        )?
                    }
                }
                None => input.loaded..input.loaded,
            };
            let (first, end) = (blocks.len(), to.end.max(input.boundary.end));
            blocks.extend(input.blocks.iter().take_while(|block| block.start < end).cloned());
            if blocks[first..].last().is_some_and(|block| block.value_bytes_left > 0) {
                long_record = Some((blocks.len() - 1, Arc::clone(&input.inlet)));
            }
            slices.push(Slice { blocks: first..blocks.len(), from: input.boundary.clone(), to });
        }

        let size_bytes = slices.iter().map(|slice| slice.to.start - slice.from.start).sum::<u64>();
        let mut sources = Vec::new();
        for (input, Slice { from, to, .. }) in self.inputs.iter_mut().zip(&slices) {
            input.share =
                (3.0 * input.share + (to.start - from.start) as f32 / size_bytes as f32) / 4.0;
            input.boundary = to.clone();
            let passed = input.blocks.iter().take_while(|block| block.end() <= to.start).count();
            input.blocks.drain(..passed);
            sources.extend(input.look_ahead(slab_bytes, slices.len()));
        }
        self.ready = 0;
        slices.retain(|slice| !slice.blocks.is_empty());
        let until = until.cloned();
        let after = std::mem::replace(&mut self.horizon, until.clone());
        Ok(Slab { blocks: blocks.into(), slices, after, until, long_record, size_bytes, sources })
    }

    /// The input of the next horizon, the position after it, and the horizon. `None` if all that is
    /// left is within reach.
    fn choose_horizon(&self) -> Result<Option<(usize, u64, Arc<Horizon>)>> {
        let order = &self.rules.order;
        let mut least = None::<(usize, &Block, Found<'_>)>;
        for (index, input) in
            self.inputs.iter().enumerate().filter(|(_, input)| input.limits_the_slab())
        {
            let (block, _, record) = input.at_reach();
            let is_less = match least {
                Some((.., least)) => !precedes((least.key, least.rank), record, order)?,
                None => order
                    .accepts(record.key)
                    .then_some(true)
                    .ok_or_else(|| wrong_type(record, order))?,
            };
            if is_less {
                least = Some((index, block, record));
            }
        }
        let Some((index, block, record)) = least else { return Ok(None) };
        // A horizon that fell would make the other inputs look unsorted.
        if let Some(last) = &self.horizon
            && order.compare(&last.key, record.key).is_some_and(|order| order.is_gt())
        {
            let Input { blocks, boundary, .. } = &self.inputs[index];
            return Err(find_disorder(blocks, boundary.start, last, order));
        }
        let horizon = Horizon::new(block, record, &self.rules);
        Ok(Some((index, block.start + record.end as u64, Arc::new(horizon))))
    }
}

impl Input {
    fn is_ready(&self, slabs_are_running: bool) -> bool {
        let ahead_bytes = self.loaded - self.boundary.start;
        let ends_in_long_record =
            || self.blocks.last().is_some_and(|last| last.value_bytes_left > 0);
        ahead_bytes >= self.reach_bytes
            || ends_in_long_record()
            || match self.status {
                Status::Flowing => false,
                Status::OutOfRoom if slabs_are_running => ahead_bytes > self.reach_bytes / 4,
                Status::OutOfRoom => ahead_bytes > 0,
                Status::Ended => true,
            }
    }

    /// Whether it has, or may have, records beyond its reach.
    fn limits_the_slab(&self) -> bool {
        self.status != Status::Ended || self.boundary.start + self.reach_bytes < self.loaded
    }

    /// The block, the position and the record at its reach, or its last one. That follows the last horizon.
    #[inline]
    fn at_reach(&self) -> (&Block, u64, Found<'_>) {
        let reach =
            (self.boundary.start + self.reach_bytes).max(self.boundary.end).min(self.loaded - 1);
        let block = &self.blocks[index_of(&self.blocks, reach)];
        let offset = block.mark(reach);
        (block, block.start + offset as u64, block.record_at(offset))
    }

    /// Sets the reach, and asks for blocks if they are running out. An input that gives most of the
    /// records reaches furthest, so inputs that do not overlap pass in large slabs too.
    fn look_ahead(&mut self, slab_bytes: u64, inputs: usize) -> Option<Waker> {
        let share = 0.75 * self.share + 0.25 / inputs as f32;
        self.reach_bytes = ((slab_bytes as f32 * share) as u64).max(1);
        let is_short = self.status != Status::Ended && self.loaded < self.wanted();
        is_short.then(|| self.exchange(None)).flatten()
    }

    /// Blocks are asked for two slabs before they are needed.
    fn wanted(&self) -> u64 {
        self.boundary.start + 3 * self.reach_bytes
    }

    fn exchange(&mut self, reader: Option<&Waker>) -> Option<Waker> {
        let (wanted, source);
        wanted = self.wanted();
        (self.status, source) = self.inlet.exchange(&mut self.blocks, wanted, reader);
        self.loaded = self.blocks.last().map_or(self.loaded, |last| last.end());
        source
    }
}
