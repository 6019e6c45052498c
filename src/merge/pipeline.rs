//! Runs a merge from its consumer's side: cuts slabs, starts their tasks, and takes their parts in
//! order.
//!
//! Invariant: all state is here and none in a future, so a consumer may drop a pending call and
//! make another. The oldest slab has a queue of its own, so it never waits for a later one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use parking_lot::Mutex;
use tracing::{Instrument, Span};

use super::cut::Frontier;
use super::record::Entry;
use super::slab::{self, MergeContext, Message};
use super::worker::{Chunks, Collect, LongRecord, Part, ValuePiece, Worker};
use crate::error::Result;
use crate::plan::Width;
use crate::task::queue::{self, Receiver};
use crate::task::{Signal, Stage};

/// Where a merge's tasks run.
pub(super) enum Executor {
    Stage(Stage),
    /// On the consumer's thread: for a merge that takes less time than waking another, or in a
    /// foreign order.
    Inline(Mutex<Vec<Boxed<()>>>),
}

impl Executor {
    /// The task's error or panic stops the reduce.
    pub fn spawn(
        &mut self,
        signal: &Arc<Signal>,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let signal = Arc::clone(signal);
        let task = async move { _ = signal.guard(task).await };
        match self {
            Self::Stage(stage) => stage.spawn(task),
            Self::Inline(tasks) => tasks.get_mut().push(task.boxed()),
        }
    }

    fn poll_inline(&mut self, cx: &mut Context<'_>) {
        if let Self::Inline(tasks) = self {
            tasks.get_mut().retain_mut(|task| task.poll(cx).is_pending());
        }
    }
}

/// A merge whose sources are loading, and whose consumer has not chosen a worker yet.
pub(crate) struct Opened {
    pub(super) frontier: Frontier,
    pub(super) executor: Executor,
    pub(super) shared: Arc<MergeContext>,
    pub(super) width: Width,
    pub(super) raw_bytes: u64,
    /// Whether any input is a supply.
    pub(super) is_supplied: bool,
    /// The parent of each slab's span.
    pub(super) span: Span,
}

impl Opened {
    /// The buffers for the worker's chunks.
    pub fn chunks<T>(&self) -> Chunks<T> {
        Chunks::new(self.width.chunk_bytes)
    }

    /// Starts the merge for a consumer that reads each record itself.
    ///
    /// Records that the caller supplies are then merged on the consumer's thread, a batch at a
    /// time. They would otherwise pass through the caches of three cores, which costs more than
    /// merging them.
    pub fn start_collecting(mut self) -> Pipeline<Collect> {
        if self.is_supplied && !self.width.is_inline {
            let batch_bytes = (self.shared.rules.batch_len() * size_of::<Entry>()) as u64;
            self.width = Width { slots: 1, chunks: 1, chunk_bytes: batch_bytes, ..self.width };
            self.executor = Executor::Inline(Default::default());
        }
        let worker = Collect::new(self.chunks());
        self.start(worker)
    }

    pub fn start<W: Worker>(self, worker: W) -> Pipeline<W> {
        let slab_bytes = self.width.first_slab_bytes();
        Pipeline { merge: self, worker, running: VecDeque::new(), slab_bytes, done_bytes: 0 }
    }
}

pub(crate) struct Pipeline<W: Worker> {
    // `merge` is declared last, since it holds the memory charge for the other fields.
    running: VecDeque<Running<W>>,
    worker: W,
    slab_bytes: u64,
    done_bytes: u64,
    merge: Opened,
}

struct Running<W: Worker> {
    parts: Receiver<Message<W>>,
    size_bytes: u64,
    parts_taken: u64,
}

impl<W: Worker> Pipeline<W> {
    /// The next part, or `None` at the end. Drop the previous part first, since it may hold blocks.
    /// If a task fails, this stays pending and the reduce is stopped.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Message<W>> {
        loop {
            self.merge.executor.poll_inline(cx);
            let has_more = self.start_slabs(cx)?;
            self.merge.executor.poll_inline(cx);
            let Some(oldest) = self.running.front_mut() else {
                return if has_more { Poll::Pending } else { Poll::Ready(Ok(None)) };
            };
            let Poll::Ready(Some(message)) = oldest.parts.poll_recv(cx) else {
                return Poll::Pending;
            };
            if let Some(part) = message? {
                oldest.parts_taken += u64::from(matches!(part, Part::Chunk(_) | Part::Records(_)));
                return Poll::Ready(Ok(Some(part)));
            }
            self.done_bytes += oldest.size_bytes;
            self.slab_bytes = self.merge.width.next_slab_bytes(
                self.slab_bytes,
                oldest.size_bytes,
                oldest.parts_taken,
            );
            self.running.pop_front();
        }
    }

    /// The next piece of a long record's value. The previous piece must have been dropped.
    pub fn poll_piece(
        &mut self,
        record: &mut LongRecord,
        cx: &mut Context<'_>,
    ) -> Poll<Option<ValuePiece>> {
        self.merge.executor.poll_inline(cx);
        record.poll_piece(cx)
    }

    /// The share of the inputs that has been consumed, from 0 to 1.
    pub fn share_done(&self) -> f64 {
        (self.done_bytes as f64 / self.merge.raw_bytes.max(1) as f64).min(1.0)
    }

    /// Fills the free slots with slabs, as far as the inputs are loaded. Returns whether records
    /// are left.
    fn start_slabs(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let Opened { frontier, executor, shared, width, span, .. } = &mut self.merge;
        while self.running.len() < width.slots {
            let slab = match frontier.poll_cut(cx, self.slab_bytes, !self.running.is_empty())? {
                Poll::Ready(Some(slab)) => slab,
                Poll::Ready(None) => return Ok(false),
                Poll::Pending => break,
            };
            let (out, parts) = queue::bounded(width.chunks);
            self.running.push_back(Running { parts, size_bytes: slab.size_bytes, parts_taken: 0 });
            let span = tracing::info_span!(parent: &*span, "slab", inputs = slab.slices.len(), bytes = slab.size_bytes);
            let (worker, own) = (self.worker.clone(), Arc::clone(shared));
            executor.spawn(&shared.signal, async move {
                own.meter.task(slab::run(slab, worker, &own, out)).instrument(span).await;
                Ok(())
            });
        }
        Ok(true)
    }
}
