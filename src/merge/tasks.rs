//! Carries out the planner's plans, each as a task that owns its segments and its memory.

use std::future::poll_fn;
use std::sync::Arc;

use tracing::{Instrument, Span};

use super::combine::Combining;
use super::cut::Frontier;
use super::decode::Plain;
use super::foreign_spill::write_combined;
use super::inlet::Inlet;
use super::pipeline::{Executor, Opened};
use super::rekey::Rekeyer;
use super::relief::{Relief, STEP_PAGES_MIN};
use super::run::write_run;
use super::slab::MergeContext;
use super::source::InputTask;
use super::split::Splitter;
use super::window::{InputClaim, Window};
use super::{Layout, Rules, Segment};
use crate::error::Result;
use crate::io::{Keep, Piece, Reader, Scratch, Spool, evict, last_resident};
use crate::memory::{Account, Charge, PagePool};
use crate::plan::{MergeKind, Plan, Width};
use crate::report::{Merges, Tally};
use crate::task::{Signal, Stage};

/// What the merges of one reduce share.
#[derive(Clone)]
pub(crate) struct Merger {
    pub rules: Arc<Rules>,
    pub account: Account,
    pub scratch: Arc<Scratch>,
    pub tally: Arc<Tally>,
    pub signal: Arc<Signal>,
}

impl Merger {
    /// Turns `segments` into one, on the threads of `stage`.
    pub async fn run(
        &self,
        plan: &Plan,
        mut segments: Vec<Segment>,
        mut charge: Charge,
        stage: &Stage,
    ) -> Result<Segment> {
        let (pool, meter) = (PagePool::new(charge.split(plan.write_pages, 0)), &stage.meter);
        let input_bytes = segments.iter().map(|segment| segment.raw_bytes).sum::<u64>();
        let keep = match plan.kind {
            MergeKind::MemoryToMemory | MergeKind::Stage => Keep::WhileRoom(self.account.clone()),
            _ => Keep::Nothing,
        };
        let spool = |bytes| Spool::new(pool, Arc::clone(&self.scratch), meter.clone(), keep, bytes);
        if let MergeKind::Evict | MergeKind::Stage = plan.kind {
            let mut segment = segments.pop().expect("the plan has one input");
            if plan.kind == MergeKind::Stage {
                let span = tracing::info_span!("stage", reason = plan.reason, bytes = input_bytes);
                return self.stage(segment, spool(input_bytes), charge).instrument(span).await;
            }
            let span = tracing::info_span!("spill", reason = plan.reason, bytes = plan.freed_bytes);
            evict(&mut segment.pieces, plan.freed_bytes, spool(plan.freed_bytes))
                .instrument(span)
                .await?;
            return Ok(segment);
        }

        let span = tracing::info_span!("merge", kind = ?plan.kind, reason = plan.reason, inputs = segments.len(), bytes = input_bytes);
        let mut spool = spool(input_bytes);
        let combining = Combining::new(&self.rules, &self.tally);
        let merge = async {
            let merge = self.open(segments, plan.width, charge, stage, None, Span::current())?;
            let written = match self.rules.foreign_combiner_of(plan.kind) {
                Some(combiner) => {
                    let combiner = &mut *combiner.lock().await;
                    let (map, bytes) = write_combined(merge, combiner, &mut spool, meter).await?;
                    (Layout::Plain { map }, [bytes; 2])
                }
                None => (
                    Layout::Run { is_compressed: plan.compresses },
                    write_run(merge, combining, plan.compresses, &mut spool, meter).await?,
                ),
            };
            Result::Ok((written, spool.finish().await?))
        };
        let ((layout, [raw_bytes, stored_bytes]), pieces) = merge.instrument(span).await?;

        let count = |merges: &mut Merges| match plan.kind {
            MergeKind::DiskToDisk => {
                merges.disk_to_disk += 1;
                merges.disk_to_disk_bytes += stored_bytes;
            }
            _ if pieces.iter().all(Piece::is_in_memory) => merges.memory_to_memory += 1,
            _ => merges.memory_to_disk += 1,
        };
        self.tally.update(|progress| count(&mut progress.merges));
        count(&mut meter.metrics().merges.lock());
        Ok(Segment::new(layout, pieces, raw_bytes))
    }

    /// Opens the final merge, whose tasks run on `stage`.
    pub fn open_final(
        &self,
        segments: Vec<Segment>,
        width: Width,
        charge: Charge,
        stage: &Stage,
    ) -> Result<(Opened, Relief)> {
        let span = tracing::info_span!(
            "merge",
            kind = "Final",
            reason = "every input has arrived",
            inputs = segments.len()
        );
        let mut relief = Relief::default();
        Ok((self.open(segments, width, charge, stage, Some(&mut relief), span)?, relief))
    }

    /// Starts an `InputTask` for each segment. Only the final merge has a `relief`, through which
    /// its inputs are asked to spill.
    fn open(
        &self,
        segments: Vec<Segment>,
        width: Width,
        mut charge: Charge,
        stage: &Stage,
        mut relief: Option<&mut Relief>,
        span: Span,
    ) -> Result<Opened> {
        let (Self { rules, signal, .. }, is_final) = (self, relief.is_some());
        let spillable_bytes = STEP_PAGES_MIN * rules.limits.page_bytes;
        let pool = PagePool::new(charge.split(charge.pages(), 0));
        let window = Window::new(&width, self.account.clone(), charge);
        let raw_bytes = segments.iter().map(|segment| segment.raw_bytes).sum();
        let is_supplied = segments.iter().any(|segment| segment.supply.is_some());
        let inlets: Vec<_> = segments
            .iter()
            .map(|segment| Inlet::new(segment.supply.is_some() && rules.slab_bytes.is_none()))
            .collect();
        let frontier = Frontier::new(inlets.clone(), width.slab_bytes_max, Arc::clone(rules));
        let mut executor = match width.is_inline {
            true => Executor::Inline(Default::default()),
            false => Executor::Stage(stage.clone()),
        };
        for (segment, inlet) in segments.into_iter().zip(inlets) {
            let (reading, map) = (segment.reading(rules), segment.layout.map());
            let raw_bytes_max = segment.raw_bytes_max();
            let is_spilled = segment.pieces.iter().any(Piece::is_spilled);
            let can_spill = rules.limits.can_spill
                && last_resident(&segment.pieces, spillable_bytes).1 >= spillable_bytes;
            let relief = relief.as_mut().filter(|_| can_spill).map(|relief| relief.add_input());
            let reader =
                Reader::new(segment.pieces, pool.clone(), 1 + width.read_ahead_pages as usize);
            let (window, meter) = (Arc::clone(&window), stage.meter.clone());
            let claim = InputClaim::new(Arc::clone(&window));
            let mut plain =
                Plain::new(reader, segment.layout, rules, window, Arc::clone(signal), meter)?;
            if let Some(supply) = segment.supply {
                plain.pull_from(supply, is_final && !reading.is_rekeyed, rules);
            }
            let rekeyer = map.zip(rules.key_fields.clone()).map(|(map, fields)| {
                Box::new(Rekeyer::new(map, fields, reading, raw_bytes_max, Arc::clone(rules)))
            });
            let splitter = Splitter::new(plain, map, reading, raw_bytes_max, Arc::clone(rules));
            let tally = Arc::clone(&self.tally);
            let source = InputTask { splitter, rekeyer, claim, inlet, is_spilled, tally, relief };
            let span = tracing::info_span!(target: "thread", parent: &span, "read blocks", map);
            executor.spawn(signal, source.run().instrument(span));
        }
        // Under a foreign order, inputs are decoded on the stage, but the consumer merges the
        // slabs.
        if rules.foreign_order.is_some() && !width.is_inline {
            executor = Executor::Inline(Default::default());
        }
        let shared = Arc::new(MergeContext {
            rules: Arc::clone(rules),
            signal: Arc::clone(signal),
            meter: stage.meter.clone(),
            tally: is_final.then(|| Arc::clone(&self.tally)),
            _window: window,
        });
        Ok(Opened { frontier, executor, shared, width, raw_bytes, is_supplied, span })
    }

    /// Reads a one-pass input to its end, which frees its connection. `charge` pays for one page.
    async fn stage(&self, segment: Segment, mut spool: Spool, charge: Charge) -> Result<Segment> {
        let mut reader = Reader::new(segment.pieces, PagePool::new(charge), 1);
        // The stored length includes the checksum.
        let mut stored_bytes = size_of::<u32>() as u64;
        while let Some(bytes) = poll_fn(|cx| reader.poll_next(cx)).await? {
            let mut page = spool.page().await?;
            page.fill_from(&mut &bytes[..]);
            spool.put(page, None)?;
            stored_bytes += bytes.len() as u64;
        }
        self.tally.update(|progress| progress.routes.restage(stored_bytes));
        Ok(Segment { pieces: spool.finish().await?, ..segment })
    }
}
