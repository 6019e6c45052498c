//! The final iterator: what a reducer reads.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_lock::OnceCell;
use event_listener::EventListener;
use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::{block_on, yield_now};

use super::control::Control;
use super::slab_stream::{FinalMerge, Next, Output, SlabStream};
use crate::error::{Error, Result};
use crate::merge::{Batch, Chunks, Collect, Record, Records, Worker};
use crate::report::{Meter, Metrics, Phase, StageName, Tally, Wait};
use crate::supply::Nesting;
use crate::task::{ReaderTasks, Signal, block_for};

/// An async caller's task yields after this many records, even if more are always ready.
const RECORDS_PER_TURN: u64 = 8192;

/// A reduce's result: every record of every map, in key order. Equal keys come in map order, and
/// then in the order in which their map had them.
///
/// Read it by [groups](Self::next_group), by [records](Self::next_record),
/// [all at once](Self::try_for_each) or [on all cores](Self::fold_ranges). The first call waits for
/// the last map, and starts the final merge. Values stream, so a group can be of any size. Dropping
/// this cancels the reduce.
///
/// An error is never a short result: the end is `Ok(None)` only if every record has been given.
pub struct Groups {
    /// The next entry of the batch, and the batch's length.
    next: usize,
    len: usize,
    /// How many repeats of entry `next - 1` are still to come.
    repeats: u8,
    batch: Option<Batch>,
    /// The batch index of the current group's key. Once that batch is gone, `saved_key` has a copy.
    key_at: Option<usize>,
    saved_key: Vec<u8>,
    merge: State,
    records_this_turn: u64,
    stopped: Option<EventListener>,
    control: Control,
    is_read: Arc<OnceCell<()>>,
    pub(super) nesting: Arc<Nesting>,
    pub(crate) tasks: Arc<ReaderTasks>,
    clock: Clock,
}

enum State {
    Pending(oneshot::Receiver<FinalMerge>),
    Opened(Box<FinalMerge>),
    Reading(Box<SlabStream<Collect>>),
    Ended,
    Failed,
}

/// What a reducer that works on slabs is given, in order.
pub(crate) enum Item<'a, Chunk> {
    Chunk(Chunk),
    /// A record that no worker has reduced, so the consumer must.
    Record(Record<'a>),
}

impl Groups {
    pub(crate) fn new(
        merge: oneshot::Receiver<FinalMerge>,
        is_read: Arc<OnceCell<()>>,
        nesting: Arc<Nesting>,
        signal: Arc<Signal>,
        tally: Arc<Tally>,
        metrics: &Arc<Metrics>,
    ) -> Self {
        Self {
            next: 0,
            len: 0,
            repeats: 0,
            batch: None,
            key_at: None,
            saved_key: Vec::new(),
            merge: State::Pending(merge),
            records_this_turn: 0,
            stopped: None,
            control: Control { signal, tally },
            is_read,
            nesting,
            tasks: Arc::default(),
            clock: Clock {
                iterator: Meter::new(metrics, StageName::Iterator),
                reducer: Meter::new(metrics, StageName::Reducer),
                left: None,
            },
        }
    }

    /// A handle to cancel this reduce or watch its progress from another thread.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Moves to the next group, past whatever is left of the current one.
    ///
    /// # Errors
    /// Whatever has ended the reduce, in any of its stages.
    #[inline]
    pub fn next_group(&mut self) -> Result<Option<Group<'_>>> {
        self.key_at = None;
        loop {
            if !self.has_record()? {
                return Ok(None);
            }
            if self.take_record().starts_group {
                self.key_at = Some(self.next - 1);
                return Ok(Some(Group { groups: self, is_first: true }));
            }
        }
    }

    /// The next record, whichever group it is in.
    ///
    /// # Errors
    /// As [`next_group`](Self::next_group).
    #[inline(always)]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>> {
        Ok(if self.has_record()? { Some(self.take_record()) } else { None })
    }

    /// Calls `reduce` with each record that is left. This is the fastest way to read them.
    ///
    /// # Errors
    /// The first error of `reduce`, or as [`next_group`](Self::next_group).
    #[inline]
    pub fn try_for_each<E: From<Error>>(
        mut self,
        mut reduce: impl FnMut(Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.repeats > 0 {
            self.take_record();
            (self.next, self.repeats) = (self.next - 1, 0);
        }
        while self.has_record()? {
            self.records().skip(self.next).try_for_each(&mut reduce)?;
            self.next = self.len;
        }
        Ok(())
    }

    /// As [`next_record`](Self::next_record), for any async runtime. It never blocks its thread,
    /// and yields to other tasks every few thousand records. Dropping the future loses no record.
    ///
    /// # Errors
    /// As [`next_group`](Self::next_group).
    pub async fn next_record_async(&mut self) -> Result<Option<Record<'_>>> {
        Ok(if self.has_record_async().await? { Some(self.take_record()) } else { None })
    }

    /// As [`next_group`](Self::next_group), for any async runtime. Read the group with
    /// [`Group::next_record_async`].
    ///
    /// # Errors
    /// As `next_group`.
    pub async fn next_group_async(&mut self) -> Result<Option<Group<'_>>> {
        self.key_at = None;
        while self.has_record_async().await? {
            if self.take_record().starts_group {
                self.key_at = Some(self.next - 1);
                return Ok(Some(Group { groups: self, is_first: true }));
            }
        }
        Ok(None)
    }

    /// Waits up to `timeout` for the final merge to start, and returns whether it has. After that
    /// the other calls wait only for the disk, the node's own threads, and inputs that are read in
    /// one pass.
    ///
    /// # Errors
    /// As [`next_group`](Self::next_group).
    pub fn wait_ready(&mut self, timeout: Duration) -> Result<bool> {
        self.nesting.check_may_block()?;
        block_for(timeout, poll_fn(|cx| self.poll_ready(cx)))
            .transpose()
            .map(|ready| ready.is_some())
    }

    /// Waits up to `timeout` until [`next_record`](Self::next_record) would not block. Returns
    /// false on timeout.
    #[doc(hidden)]
    #[inline]
    pub fn wait_record(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.has_more_in_batch()
            || block_for(timeout, poll_fn(|cx| self.poll_batch(cx))).transpose()?.is_some())
    }

    /// Returns the record that the previous call returned.
    #[doc(hidden)]
    pub fn same_record(&self) -> Record<'_> {
        self.record(self.next - 1)
    }

    /// Has a clone of `worker` reduce each slab on the core that merges it, and gives the results
    /// to `consume` in order. If some records have been read already, `consume` gets the others as
    /// they are.
    pub(crate) fn reduce_slabs<W: Worker>(
        mut self,
        worker: impl FnOnce(Chunks<u8>) -> W,
        mut consume: impl FnMut(Item<'_, W::Chunk>) -> Result<(), W::Error>,
    ) -> Result<(), W::Error> {
        while !self.wait_ready(Duration::MAX)? {}
        let Some(merge) = self.take_merge() else {
            return self.try_for_each(|record| consume(Item::Record(record)));
        };
        let worker = worker(merge.opened.chunks());
        let mut slabs = merge.start(worker);
        loop {
            match block_on(poll_fn(|cx| self.poll_output(&mut slabs, cx)))? {
                Some(Output::Chunk(chunk)) => consume(Item::Chunk(chunk))?,
                Some(Output::Records(batch)) => {
                    batch.records().try_for_each(|record| consume(Item::Record(record)))?
                }
                None => return Ok(()),
            }
        }
    }

    pub(super) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_guarded(cx, |groups, cx| groups.poll_merge(cx).map(Ok))
    }

    /// Takes the final merge, if it is ready and reading has not begun.
    pub(super) fn take_merge(&mut self) -> Option<Box<FinalMerge>> {
        match std::mem::replace(&mut self.merge, State::Failed) {
            State::Opened(merge) => Some(merge),
            state => {
                self.merge = state;
                None
            }
        }
    }

    /// Polls a merge that has been [taken](Self::take_merge).
    pub(super) fn poll_output<W: Worker>(
        &mut self,
        slabs: &mut SlabStream<W>,
        cx: &mut Context<'_>,
    ) -> Poll<Next<W>> {
        // A worker's own error is not the engine's, so it passes through `poll_guarded` inside
        // `Ok`.
        let next =
            |groups: &mut Self, cx: &mut Context<'_>| match ready!(groups.poll_slabs(slabs, cx)) {
                Err(_) if groups.control.signal.is_stopped() => Poll::Ready(Err(Error::Cancelled)),
                output => Poll::Ready(Ok(output)),
            };
        Poll::Ready(ready!(self.poll_guarded(cx, next))?)
    }

    #[inline]
    async fn has_record_async(&mut self) -> Result<bool> {
        if self.records_this_turn >= RECORDS_PER_TURN {
            self.records_this_turn = 0;
            yield_now().await;
        }
        if !self.has_more_in_batch() {
            poll_fn(|cx| self.poll_batch(cx)).await?;
            // A batch of one long record is as much work as many short ones.
            self.records_this_turn += RECORDS_PER_TURN / 32;
        }
        self.records_this_turn += 1;
        Ok(self.has_more_in_batch())
    }

    #[inline(always)]
    pub(super) fn has_record(&mut self) -> Result<bool> {
        if self.has_more_in_batch() {
            return Ok(true);
        }
        self.wait_for_batch().map(|()| self.len > 0)
    }

    #[inline(always)]
    fn has_more_in_batch(&self) -> bool {
        self.next < self.len || self.repeats > 0
    }

    #[inline(always)]
    fn records(&self) -> Records<'_> {
        self.batch.as_ref().expect("there is a batch").records()
    }

    #[inline(always)]
    fn record(&self, index: usize) -> Record<'_> {
        self.records().first(index).0
    }

    #[inline(always)]
    fn take_record(&mut self) -> Record<'_> {
        let batch = self.batch.as_mut().expect("there is a batch");
        if self.repeats > 0 {
            batch.step(self.next - 1);
        } else {
            batch.records().prefetch(self.next);
            self.next += 1;
        }
        let (record, count) = batch.records().first(self.next - 1);
        self.repeats = (count - 1) as u8;
        record
    }

    #[cold]
    fn wait_for_batch(&mut self) -> Result<()> {
        self.nesting.check_may_block()?;
        block_on(poll_fn(|cx| self.poll_batch(cx)))
    }

    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some((index, batch)) = self.key_at.take().zip(self.batch.take()) {
            batch.records().first(index).0.key.clone_into(&mut self.saved_key);
        }
        (self.next, self.len) = (0, 0);
        if matches!(self.merge, State::Ended) {
            return Poll::Ready(Ok(()));
        }
        self.poll_guarded(cx, |groups, cx| {
            ready!(groups.poll_merge(cx));
            let mut slabs = match std::mem::replace(&mut groups.merge, State::Failed) {
                State::Reading(slabs) => slabs,
                State::Opened(merge) => merge.start_collecting().into(),
                _ => unreachable!("the merge has come, and has not ended"),
            };
            let output = groups.poll_slabs(&mut slabs, cx)?;
            groups.merge =
                if let Poll::Ready(None) = output { State::Ended } else { State::Reading(slabs) };
            if let Some(Output::Records(batch)) = ready!(output) {
                (groups.len, groups.batch) = (batch.records().len(), Some(batch));
            }
            Poll::Ready(Ok(()))
        })
    }

    /// Polls the final merge, and records its time and progress.
    fn poll_slabs<W: Worker>(
        &mut self,
        slabs: &mut SlabStream<W>,
        cx: &mut Context<'_>,
    ) -> Poll<Next<W>> {
        let output = self.clock.time(|| slabs.poll_next(cx));
        let has_ended = matches!(output, Poll::Ready(Ok(None)));
        self.control.tally.update(|progress| {
            progress.reduced = if has_ended { 1.0 } else { slabs.pipeline.share_done() };
            progress.phase = if has_ended { Phase::Done } else { Phase::Reducing };
        });
        output
    }

    fn poll_merge(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let State::Pending(pending) = &mut self.merge {
            self.nesting.note_read();
            _ = self.is_read.set_blocking(());
            // The sender is dropped only if the reduce has been stopped, and the stop signal wakes
            // us.
            let Ok(merge) = ready!(pending.poll(cx)) else {
                return Poll::Pending;
            };
            self.merge = State::Opened(merge.into());
        }
        Poll::Ready(())
    }

    /// Polls `step` unless the reduce has been stopped. Turns any failure into the reduce's first
    /// error.
    fn poll_guarded<T>(
        &mut self,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut Self, &mut Context<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        if !self.control.signal.is_stopped() || matches!(self.merge, State::Ended) {
            self.tasks.run(cx);
            // The caller's comparator may unwind through here, and leave a cut half done.
            let signal = Arc::clone(&self.control.signal);
            match signal.stop_on_unwind(|| step(self, cx)) {
                Poll::Ready(Ok(output)) => return Poll::Ready(Ok(output)),
                Poll::Ready(Err(error)) => signal.stop(error),
                Poll::Pending => {
                    let stopped = self.stopped.get_or_insert_with(|| signal.listen());
                    if stopped.poll(cx).is_pending() && !signal.is_stopped() {
                        return Poll::Pending;
                    }
                }
            }
        }
        (self.batch, self.merge, self.key_at) = (None, State::Failed, None);
        (self.next, self.len, self.repeats) = (0, 0, 0);
        Poll::Ready(Err(self.control.signal.take_error()))
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.control.cancel();
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Groups").field(&self.control.progress()).finish()
    }
}

/// The records of one key, or of one group of keys under a [grouping](crate::Job::grouping).
#[derive(Debug)]
pub struct Group<'a> {
    groups: &'a mut Groups,
    is_first: bool,
}

impl Group<'_> {
    /// The key of the group's first record.
    #[inline]
    pub fn key(&self) -> &[u8] {
        self.groups.key_at.map_or(&self.groups.saved_key, |index| self.groups.record(index).key)
    }

    /// The group's next record. There is at least one.
    ///
    /// # Errors
    /// As [`Groups::next_group`].
    #[inline(always)]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>> {
        let groups = &mut *self.groups;
        if std::mem::take(&mut self.is_first) {
            return Ok(Some(groups.record(groups.next - 1)));
        }
        let is_ours =
            groups.repeats > 0 || groups.has_record()? && !groups.record(groups.next).starts_group;
        Ok(is_ours.then(|| groups.take_record()))
    }

    /// As [`next_record`](Self::next_record), for any async runtime.
    ///
    /// # Errors
    /// As `Groups::next_group`.
    pub async fn next_record_async(&mut self) -> Result<Option<Record<'_>>> {
        if self.is_first || self.groups.has_record_async().await? {
            self.next_record()
        } else {
            Ok(None)
        }
    }
}

/// Splits the caller's time between cutting, waiting for the merge, and the reducer.
struct Clock {
    iterator: Meter,
    reducer: Meter,
    /// When the last poll returned, and whether it was ready.
    left: Option<(Instant, bool)>,
}

impl Clock {
    fn time<T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        let entered = Instant::now();
        match self.left {
            Some((left, true)) => self.reducer.on_caller(None, entered - left),
            Some((left, false)) => self.iterator.on_caller(Some(Wait::Input), entered - left),
            None => {}
        }
        let outcome = poll();
        let left = Instant::now();
        self.iterator.on_caller(None, left - entered);
        self.left = Some((left, outcome.is_ready()));
        outcome
    }
}
