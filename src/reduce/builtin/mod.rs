//! The reducers that need no code: identity, null, sum, count, and a Hadoop Streaming [`Pipe`].
//!
//! Each drains a [`Groups`] and leaves its [`Sink`] for the caller to finish. All but the pipe
//! reduce and format each slab on the core that merges it. If given an `observe` callback, they
//! instead run on the caller's thread and pass it every record in order.

mod decimal;
mod fold;
mod identity;
mod pipe;
mod sum;

use std::io::Write;

pub use pipe::{Pipe, PipeDirs, PipeError, PipeEvent};
pub use sum::{Sum, SumError};

#[cfg(feature = "cli")]
pub(crate) use self::decimal::Decimal;
pub(crate) use self::fold::Print;
use self::fold::{Count, Fold};
use self::identity::{Identity, Null};
use super::groups::{Groups, Item};
use super::output::{OutputError, Sink};
use crate::merge::{Chunks, Record, Worker};

/// Why a built-in reducer stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReducerError {
    /// Its input failed or was cancelled.
    #[error(transparent)]
    Input(#[from] crate::Error),
    /// Its output failed.
    #[error(transparent)]
    Output(#[from] OutputError),
    /// A value could not be added.
    #[error(transparent)]
    Sum(#[from] SumError),
    /// The Streaming reducer failed.
    #[error(transparent)]
    Pipe(#[from] PipeError),
}

/// A callback that sees each record before the reducer does.
pub type Observer<'a> = &'a mut dyn FnMut(Record<'_>);

/// Writes every record as it is.
pub fn identity<W: Write>(
    groups: Groups,
    sink: &mut Sink<W>,
    observe: Option<Observer<'_>>,
) -> Result<(), ReducerError> {
    let formatter = sink.formatter();
    run(
        groups,
        observe,
        |chunks| Identity::new(formatter, chunks),
        |item| {
            Ok(match item {
                Item::Chunk(lines) => sink.write_formatted(&lines),
                Item::Record(record) => sink.write(record.key, record.value),
            }?)
        },
    )
}

/// Reads a byte of each value and writes nothing: the cost of everything but a reducer.
pub fn null(groups: Groups, observe: Option<Observer<'_>>) -> Result<(), ReducerError> {
    run(groups, observe, |_| Null, |_| Ok(()))
}

/// Writes each group's first key with the number of its values, as a `LongWritable`.
pub fn count<W: Write>(
    groups: Groups,
    sink: &mut Sink<W>,
    observe: Option<Observer<'_>>,
) -> Result<(), ReducerError> {
    fold(groups, sink.formatter(), sink, observe, Count::default(), false)
}

/// Writes each group's first key, or its [last](Sum::last_key), with the sum of its values, which
/// keeps their type.
pub fn sum<W: Write>(
    groups: Groups,
    sum: Sum,
    sink: &mut Sink<W>,
    observe: Option<Observer<'_>>,
) -> Result<(), ReducerError> {
    sum_with(groups, sum, sink.formatter(), sink, observe)
}

/// As [`sum`], for keys that are no `Writable`.
pub(crate) fn sum_with<W: Write>(
    groups: Groups,
    sum: Sum,
    print: impl Print,
    sink: &mut Sink<W>,
    observe: Option<Observer<'_>>,
) -> Result<(), ReducerError> {
    sum::with_total!(sum, |total| fold(groups, print, sink, observe, total, sum.writes_last_key))
}

fn fold<W: Write>(
    groups: Groups,
    print: impl Print,
    sink: &mut Sink<W>,
    observe: Option<Observer<'_>>,
    total: impl fold::Total,
    writes_last_key: bool,
) -> Result<(), ReducerError> {
    let mut joiner = fold::GroupJoiner::new(total.clone(), writes_last_key, print.clone(), sink);
    run(
        groups,
        observe,
        |chunks| Fold::new(total, writes_last_key, print, chunks),
        |item| joiner.take(item),
    )?;
    joiner.end_group()
}

fn run<W: Worker<Error = ReducerError>>(
    groups: Groups,
    observe: Option<Observer<'_>>,
    worker: impl FnOnce(Chunks<u8>) -> W,
    mut consume: impl FnMut(Item<'_, W::Chunk>) -> Result<(), ReducerError>,
) -> Result<(), ReducerError> {
    let Some(observe) = observe else { return groups.reduce_slabs(worker, consume) };
    groups.try_for_each(|record| {
        observe(record);
        consume(Item::Record(record))
    })
}
