//! Runs the caller's reducer on every core: one fold for each slab.
//!
//! A group can span slabs, so the records that continue a group are not folded with their own slab.
//! The reading thread receives them unfolded, and adds them to the previous state.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_lite::future::block_on;

use super::control::Control;
use super::groups::Groups;
use super::slab_stream::{Output, SlabStream};
use crate::error::Error;
use crate::merge::{Collect, Part, REPEATS_MAX, Record, Records, Worker};

/// Adds records to a fold's state, creating the state if there is none.
type Fold<S, E> = Arc<dyn Fn(&mut Option<S>, Records<'_>) -> Result<(), E> + Send + Sync>;

impl Groups {
    /// Reduces on all of the node's cores. The result is cut into key ranges of up to a few MiB, or
    /// of [a size that you choose](crate::Job::range_bytes). For each, one core calls `new`, and
    /// then `fold` with each record in order. You get those states in key order.
    ///
    /// Each state has one group or more, and all of their records. Where the ranges end differs
    /// from run to run. Up to two states for each thread exist at once, outside the node's budget.
    /// Call this before you read any record.
    ///
    /// ```
    /// use ringmerge::{Job, Node, Order, Source};
    ///
    /// let node = Node::builder().memory(64 << 20).start()?;
    /// let newest_first = [[("a", ""), ("b", "new")], [("a", "deleted"), ("b", "old")]];
    /// let groups = node.merge(&Job::new(Order::raw()), newest_first.map(Source::records))?;
    /// let tables = groups.fold_ranges(Vec::new, |table, record| {
    ///     if record.starts_group && !record.value.is_empty() {
    ///         table.extend_from_slice(record.value);
    ///     }
    ///     Ok::<(), ringmerge::Error>(())
    /// });
    /// assert_eq!(tables.collect::<Result<Vec<_>, _>>()?.concat(), b"new");
    /// # Ok::<(), ringmerge::Error>(())
    /// ```
    pub fn fold_ranges<S, E>(
        self,
        new: impl Fn() -> S + Send + Sync + 'static,
        fold: impl Fn(&mut S, Record<'_>) -> Result<(), E> + Send + Sync + 'static,
    ) -> Folds<S, E>
    where
        S: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let fold: Fold<S, E> = Arc::new(move |state, records| {
            let state = state.get_or_insert_with(&new);
            records.try_for_each(|record| fold(state, record))
        });
        Folds { groups: self, fold, slabs: None, open: None, has_ended: false }
    }
}

/// The states of [`Groups::fold_ranges`], in key order. It ends after an error, and dropping it
/// cancels the reduce.
#[must_use = "nothing is merged until it is read"]
pub struct Folds<S: Send + 'static, E: From<Error> + Send + 'static> {
    groups: Groups,
    fold: Fold<S, E>,
    slabs: Option<SlabStream<Folder<S, E>>>,
    /// The latest state, held back because its last group may continue in the next slab.
    open: Option<S>,
    has_ended: bool,
}

impl<S: Send + 'static, E: From<Error> + Send + 'static> Folds<S, E> {
    /// As [`next`](Iterator::next), for any async runtime. Dropping the future loses no state.
    pub async fn next_async(&mut self) -> Option<Result<S, E>> {
        if self.has_ended {
            return None;
        }
        let next = poll_fn(|cx| self.poll_next(cx)).await;
        if next.is_err() {
            self.groups.control().cancel();
            (self.slabs, self.open, self.has_ended) = (None, None, true);
        }
        next.transpose()
    }

    /// A handle to cancel this reduce or watch its progress from another thread.
    pub fn control(&self) -> Control {
        self.groups.control()
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<S>, E>> {
        if self.slabs.is_none() {
            ready!(self.groups.poll_ready(cx))?;
            let too_late =
                || Error::Invalid("fold_ranges must come before any record is read".into());
            let merge = self.groups.take_merge().ok_or_else(too_late)?;
            let continuing = Collect::new(merge.opened.chunks());
            self.slabs =
                Some(merge.start(Folder { fold: Arc::clone(&self.fold), continuing, state: None }));
        }
        loop {
            let slabs = self.slabs.as_mut().expect("the merge has started");
            let closed = match ready!(self.groups.poll_output(slabs, cx))? {
                Some(Output::Chunk(state)) => self.open.replace(state),
                Some(Output::Records(batch)) => {
                    let closed = self.open.take_if(|_| batch.records().first(0).0.starts_group);
                    (self.fold)(&mut self.open, batch.records())?;
                    closed
                }
                None => {
                    (self.slabs, self.has_ended) = (None, true);
                    return Poll::Ready(Ok(self.open.take()));
                }
            };
            if closed.is_some() {
                return Poll::Ready(Ok(closed));
            }
        }
    }
}

impl<S: Send + 'static, E: From<Error> + Send + 'static> Iterator for Folds<S, E> {
    type Item = Result<S, E>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.groups.nesting.check_may_block() {
            Err(error) if !std::mem::replace(&mut self.has_ended, true) => Some(Err(error.into())),
            _ => block_on(self.next_async()),
        }
    }
}

impl<S: Send + 'static, E: From<Error> + Send + 'static> fmt::Debug for Folds<S, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Folds").field(&self.control().progress()).finish()
    }
}

/// Folds a slab from its first group's start on, and collects the records before that.
struct Folder<S, E> {
    fold: Fold<S, E>,
    continuing: Collect,
    state: Option<S>,
}

impl<S, E> Clone for Folder<S, E> {
    fn clone(&self) -> Self {
        Self { fold: Arc::clone(&self.fold), continuing: self.continuing.clone(), state: None }
    }
}

impl<S: Send + 'static, E: From<Error> + Send + 'static> Worker for Folder<S, E> {
    type Chunk = S;
    type Error = E;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, E> {
        if self.state.is_none() {
            let continuing = (0..records.len())
                .take_while(|&index| !records.first(index).0.starts_group)
                .count();
            if continuing > 0 {
                return Ok(self.continuing.take(records.truncate(continuing))?);
            }
            if self.continuing.is_open() {
                return Ok(0);
            }
        }
        (self.fold)(&mut self.state, records).map(|()| records.len())
    }

    fn flush(&mut self) -> Option<Part<S>> {
        self.continuing
            .take_batch()
            .map(Part::Records)
            .or_else(|| self.state.take().map(Part::Chunk))
    }
}
