//! The reducers that need no code: identity, null, sum, count, and a Hadoop Streaming [`Pipe`].
//!
//! Each drains a [`Groups`] and leaves its [`Sink`] for the caller to finish. Each shows every
//! record to `observe` first; pass `|_| {}` and that compiles to nothing.

mod decimal;
mod pipe;
mod sum;

use std::hint::black_box;
use std::io::Write;

pub use pipe::{Pipe, PipeDirs, PipeError, PipeEvent};
pub use sum::{Sum, SumError};

use super::output::{OutputError, Sink};
use crate::{Groups, Record};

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

/// Writes every record as it is.
pub fn identity<W: Write>(
    groups: Groups,
    sink: &mut Sink<W>,
    mut observe: impl FnMut(Record<'_>),
) -> Result<(), ReducerError> {
    groups.try_for_each(|record| {
        observe(record);
        Ok(sink.write(record.key, record.value)?)
    })
}

/// Reads a byte of each value and writes nothing: the cost of everything but a reducer.
pub fn null(groups: Groups, mut observe: impl FnMut(Record<'_>)) -> Result<(), ReducerError> {
    let mut seen = 0;
    groups.try_for_each(|record| {
        observe(record);
        seen ^= record.value.first().unwrap_or(&0);
        Ok::<_, ReducerError>(())
    })?;
    black_box(seen);
    Ok(())
}

/// Writes each group's first key with the number of its values, as a `LongWritable`.
pub fn count<W: Write>(
    groups: Groups,
    sink: &mut Sink<W>,
    observe: impl FnMut(Record<'_>),
) -> Result<(), ReducerError> {
    fold(groups, sink, observe, Count(0))
}

/// Writes each group's first key with the sum of its values, which keeps their type.
pub fn sum<W: Write>(
    groups: Groups,
    sum: Sum,
    sink: &mut Sink<W>,
    observe: impl FnMut(Record<'_>),
) -> Result<(), ReducerError> {
    sum::with_total!(sum, |total| fold(groups, sink, observe, total))
}

/// Makes one value of a group's many.
trait Total {
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), SumError>;

    /// Appends the serialized result, and starts over.
    fn take(&mut self, out: &mut Vec<u8>);
}

struct Count(i64);

impl Total for Count {
    #[inline]
    fn add(&mut self, _: &[u8], _: &[u8]) -> Result<(), SumError> {
        self.0 += 1;
        Ok(())
    }

    #[inline]
    fn take(&mut self, out: &mut Vec<u8>) {
        out.extend(std::mem::take(&mut self.0).to_be_bytes());
    }
}

fn fold<W: Write, T: Total>(
    groups: Groups,
    sink: &mut Sink<W>,
    mut observe: impl FnMut(Record<'_>),
    mut total: T,
) -> Result<(), ReducerError> {
    let (mut key, mut result) = (None::<Vec<u8>>, Vec::new());
    let mut end_group = |key: &Option<Vec<u8>>, total: &mut T| {
        let Some(key) = key else { return Ok(()) };
        result.clear();
        total.take(&mut result);
        sink.write(key, &result)
    };
    groups.try_for_each(|record| {
        if record.starts_group {
            end_group(&key, &mut total)?;
            record.key.clone_into(key.get_or_insert_default());
        }
        observe(record);
        Ok::<_, ReducerError>(total.add(record.key, record.value)?)
    })?;
    Ok(end_group(&key, &mut total)?)
}
