//! One slab's task: it finds the slab's two ends, merges it, marks its groups and feeds a worker.

use std::sync::Arc;

use super::Rules;
use super::cursors::{SlabMerge, SlabRange};
use super::cut::{Slab, Slice};
use super::foreign_slab::ForeignMerge;
use super::horizon::{Boundary, Horizon, Search, find_disorder};
use super::record::{Entry, Keying, PARTITION_BYTES, split_rekeyed};
use super::scan::Scanner;
use super::window::Window;
use super::worker::{Batch, LongRecord, Part, Records, Worker};
use crate::error::{Error, Result};
use crate::kernel::{DIFFERS, starts_key};
use crate::report::{Meter, Tally, Wait};
use crate::task::Signal;
use crate::task::queue::Sender;

/// What the slabs of one merge share.
pub(super) struct MergeContext {
    pub rules: Arc<Rules>,
    pub signal: Arc<Signal>,
    pub meter: Meter,
    /// Counts what the final merge produces. Other merges have none.
    pub tally: Option<Arc<Tally>>,
    pub _window: Arc<Window>,
}

/// A part, or `None` for the slab's end. If the queue closes before `None`, the reduce has stopped.
pub(super) type Message<W> = Result<Option<Part<<W as Worker>::Chunk>>, <W as Worker>::Error>;

pub(super) async fn run<W: Worker>(
    slab: Slab,
    mut worker: W,
    shared: &MergeContext,
    out: Sender<Message<W>>,
) {
    let end = merge(&slab, &mut worker, shared, &out).await;
    // Free the blocks now: the source may need their room to load the rest of a long record.
    drop((slab, worker));
    match end {
        Ok(long_record) => {
            if let Some(record) = long_record {
                tracing::trace!(reason = "a long record ends a slab");
                out.send(Ok(Some(Part::Long(record)))).await;
            }
            out.send(Ok(None)).await;
        }
        Err(error) => out.send(Err(error)).await,
    }
}

enum AnyMerge<'a> {
    Native(SlabMerge<'a>),
    Foreign(ForeignMerge<'a>),
}

impl AnyMerge<'_> {
    fn fill(&mut self, batch: &mut [Entry]) -> Result<usize> {
        match self {
            Self::Native(merge) => merge.fill(batch),
            Self::Foreign(merge) => merge.fill(batch),
        }
    }
}

/// Merges the slab and sends its parts. A long record at the slab's end is returned, not sent.
async fn merge<W: Worker>(
    slab: &Slab,
    worker: &mut W,
    shared: &MergeContext,
    out: &Sender<Message<W>>,
) -> Result<Option<LongRecord>, W::Error> {
    let (rules, blocks) = (&*shared.rules, &slab.blocks);
    let is_shared = blocks.iter().any(|block| block.values.is_some());
    let keying = if is_shared { Keying::Shared } else { rules.keying };
    // Only the final merge and a combiner need to know where groups start. The job's grouping
    // function must see every two adjacent keys, even equal ones. So if there is one, each record
    // needs its own entry.
    let needs_groups = shared.tally.is_some() || rules.combiner.is_some();
    // A run does not remember whether its keys are regular.
    let may_be_irregular = rules.key_fields.is_some()
        && (blocks.iter().any(|block| block.has_irregular_keys || block.map.is_none())
            || slab.after.as_ref().is_some_and(|after| matches!(after.own_key, Some((_, true)))));
    let compares_neighbours = needs_groups && (may_be_irregular || rules.grouping.is_some());
    let repeats_max = if compares_neighbours || is_shared { 0 } else { worker.repeats_max() };
    let scanner = Scanner { repeats_max, is_rekeyed: keying.is_rekeyed() };
    let extents = extents(slab, rules)?;
    let mut merge = match &rules.foreign_order {
        None => AnyMerge::Native(SlabMerge::new(blocks, &extents, scanner, &rules.order)?),
        Some(order) => {
            AnyMerge::Foreign(ForeignMerge::new(blocks, &extents, &**order, &rules.order))
        }
    };
    let send = |part| shared.meter.wait(Wait::Output, out.send(Ok(Some(part))));

    let mut batch = vec![Entry::default(); rules.batch_len()];
    let (mut last, mut long_record, mut totals) = (None, None, [0; 3]);
    while let mut len @ 1.. = merge.fill(&mut batch)? {
        if shared.signal.is_stopped() {
            return Err(Error::Cancelled.into());
        }
        if last.is_none()
            && let Some(horizon) = &slab.after
        {
            follow(horizon, &mut batch[0], slab, rules)?;
        }
        if compares_neighbours {
            mark_groups(&mut batch[..len], last, slab, shared);
        }
        last = Some(batch[len - 1]);
        if shared.tally.is_some() {
            let more = Records { entries: &batch[..len], blocks, keying }.totals();
            totals = [0, 1, 2].map(|index| totals[index] + more[index]);
        }
        // The long record is the slab's last. A record follows it only if an input is unsorted.
        if let Some((block, inlet)) = &slab.long_record
            && let Some(index) =
                batch[..len].iter().position(|entry| entry.block as usize == *block)
        {
            let records = Records { entries: &batch[index..len], blocks, keying };
            (long_record, len) = (Some(LongRecord::new(records, Arc::clone(inlet))), index);
        }

        let mut records = Records { entries: &batch[..len], blocks, keying };
        while records.len() > 0 {
            let taken = worker.take(records)?;
            records = records.skip(taken);
            if taken == 0 {
                let part = worker.flush().unwrap_or_else(|| {
                    let batch = Batch::of_first(records);
                    records = records.skip(1);
                    Part::Records(batch)
                });
                send(part).await;
            }
        }
    }
    if let Some(part) = worker.flush() {
        send(part).await;
    }
    if let Some(tally) = &shared.tally {
        let long_bytes = long_record.as_ref().map_or(0, |record| record.value_bytes_left as u64);
        tally.update(|progress| {
            progress.records += totals[0];
            progress.groups += totals[1];
            progress.record_bytes += totals[2] + long_bytes;
        });
    }
    Ok(long_record)
}

/// Searches each slice for its two ends, and leaves out those that are empty.
fn extents(slab: &Slab, rules: &Rules) -> Result<Vec<SlabRange>> {
    let locate = |horizon: &Horizon, boundary: fn(&Slice) -> &Boundary| {
        let search = |slice: &Slice| Search {
            input: slice.input,
            blocks: &slab.blocks[slice.blocks.clone()],
            boundary: boundary(slice).clone(),
        };
        horizon.locate(slab.slices.iter().map(search), rules)
    };
    // Search for the end first: the result is cached in the horizon, where the next slab finds it
    // as its start.
    let ends = locate(&slab.until, |slice| &slice.to)?;
    let starts = slab
        .after
        .as_ref()
        .map_or_else(|| Ok(vec![0; ends.len()]), |after| locate(after, |slice| &slice.from))?;

    let mut extents = Vec::with_capacity(slab.slices.len());
    for (Slice { blocks, from, .. }, (start, end)) in
        slab.slices.iter().zip(starts.into_iter().zip(ends))
    {
        let (own, positions) = (&slab.blocks[blocks.clone()], start..end);
        if positions.start > positions.end {
            let after = slab.after.as_ref().expect("the first slab starts at the start");
            return Err(find_disorder(own, from.start, &after.key, &rules.order));
        }
        if !positions.is_empty() {
            extents.push(SlabRange { blocks: blocks.clone(), positions });
        }
    }
    Ok(extents)
}

/// Compares a slab's first record with the previous slab's last, which no tree has done.
fn follow(horizon: &Horizon, first: &mut Entry, slab: &Slab, rules: &Rules) -> Result<()> {
    let key = first.record(&slab.blocks[first.block as usize].bytes).key;
    let order = rules.order.compare(&horizon.key, key).expect("both keys have been checked");
    if order.is_gt() {
        let [previous, key] = [&horizon.key, key].map(|key| rules.order.quote(key));
        return Err(Error::Unsorted { map: first.rank, previous, key });
    }
    if order.is_eq() {
        tracing::trace!(reason = "a group crosses a cut");
    }
    first.code = if order.is_lt() { DIFFERS } else { first.rank.into() };
    Ok(())
}

/// Sets where groups start, overriding the tree's codes. As in Hadoop's new API, each key is
/// compared with the previous key. For the first of `entries`, that is `last` or the horizon.
fn mark_groups(entries: &mut [Entry], last: Option<Entry>, slab: &Slab, shared: &MergeContext) {
    let Rules { grouping, key_fields, keying, .. } = &*shared.rules;
    let partition_bytes = if *keying == Keying::Partitioned { PARTITION_BYTES } else { 0 };
    // A record's partition, its own key, and whether that is irregular.
    let own_key = |entry: &Entry| {
        let record = entry.record(&slab.blocks[entry.block as usize].bytes);
        let (key, _, is_irregular) = if keying.is_rekeyed() {
            split_rekeyed(record.value)
        } else {
            (record.key, record.value, false)
        };
        (&record.key[..partition_bytes], key, is_irregular)
    };
    let horizon = slab.after.as_deref().map(|horizon| {
        let (key, is_irregular) = horizon
            .own_key
            .as_ref()
            .map_or((&horizon.key, false), |(key, is_irregular)| (key, *is_irregular));
        (&horizon.key[..partition_bytes], &key[..], is_irregular)
    });
    let mut previous = last.as_ref().map(own_key).or(horizon);
    for entry in entries {
        let current @ (partition, key, is_irregular) = own_key(entry);
        let Some((previous_partition, previous, was_irregular)) = previous.replace(current) else {
            continue;
        };
        let starts_group = match (grouping, key_fields) {
            _ if partition_bytes > 0 && partition != previous_partition => true,
            (Some(same_group), _) if shared.tally.is_some() => !same_group(previous, key),
            // A combiner must join neither different keys nor different groups.
            (Some(same_group), _) => starts_key(entry.code) || !same_group(previous, key),
            (None, Some(fields)) if is_irregular || was_irregular => {
                fields.compare(previous, key).is_ne()
            }
            (None, _) => continue,
        };
        entry.code = if starts_group { DIFFERS } else { 0 };
    }
}
