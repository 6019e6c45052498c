//! The reducers that make one value of each group, `count` and `sum`, on many cores.
//!
//! A group can span any number of chunks, so a worker formats only the groups that start and end in
//! its chunk. For the groups at the chunk's two ends it returns partial totals, which the
//! [`GroupJoiner`] adds up in order.

use std::io::Write;

use super::{ReducerError, SumError};
use crate::memory::Buffer;
use crate::merge::{Chunks, Part, REPEATS_MAX, Records, Worker};
use crate::reduce::groups::Item;
use crate::reduce::output::{Formatter, OutputError, Sink};

/// The longest serialized total.
const TOTAL_BYTES_MAX: usize = 128;

/// Formats a key and its total for a sink.
pub(crate) trait Print: Clone + Send + 'static {
    /// The most bytes that [`append`](Self::append) writes for `key` and a value of `value_bytes`.
    fn bytes_max(&self, key: &[u8], value_bytes: usize) -> usize;

    fn append(&self, key: &[u8], value: &[u8], out: &mut Vec<u8>) -> Result<(), OutputError>;

    /// As `append`, but writes straight to `sink`, so the key may be of any length.
    fn write<W: Write>(
        &self,
        key: &[u8],
        value: &[u8],
        sink: &mut Sink<W>,
    ) -> Result<(), OutputError>;
}

impl Print for Formatter {
    #[inline(always)]
    fn bytes_max(&self, key: &[u8], value_bytes: usize) -> usize {
        self.bytes_max(1, key.len() + value_bytes)
    }

    #[inline(always)]
    fn append(&self, key: &[u8], value: &[u8], out: &mut Vec<u8>) -> Result<(), OutputError> {
        self.append(key, value, out)
    }

    #[inline(always)]
    fn write<W: Write>(
        &self,
        key: &[u8],
        value: &[u8],
        sink: &mut Sink<W>,
    ) -> Result<(), OutputError> {
        sink.write(key, value)
    }
}

/// Accumulates a group's values into one value.
pub(super) trait Total: Clone + Send + 'static {
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), SumError>;

    /// Appends the serialized result, and starts over.
    fn take(&mut self, out: &mut Vec<u8>);

    /// Adds a partial total that [`take`](Self::take) produced for other values of the group.
    fn add_partial(&mut self, key: &[u8], partial: &[u8]) -> Result<(), SumError> {
        self.add(key, partial)
    }

    /// Adds each record of the entry at `index`.
    #[inline(always)]
    fn add_entry(&mut self, records: Records<'_>, index: usize) -> Result<(), SumError> {
        records.try_for_each_of(index, |record| self.add(record.key, record.value))
    }
}

#[derive(Clone, Default)]
pub(super) struct Count(i64);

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

    fn add_partial(&mut self, _: &[u8], partial: &[u8]) -> Result<(), SumError> {
        self.0 += i64::from_be_bytes(partial.try_into().expect("a count has eight bytes"));
        Ok(())
    }

    #[inline(always)]
    fn add_entry(&mut self, records: Records<'_>, index: usize) -> Result<(), SumError> {
        self.0 += records.first(index).1 as i64;
        Ok(())
    }
}

/// A worker's result for some consecutive records.
pub(super) struct Folded {
    /// The total of the leading records, if they continue a group from an earlier chunk.
    head: Option<Vec<u8>>,
    /// The last key of those leading records, if `writes_last_key` is set.
    head_key: Option<Vec<u8>>,
    /// The groups that start and end here, formatted.
    lines: Buffer<u8>,
    /// The key and the total so far of the last group that starts here.
    tail: Option<(Vec<u8>, Vec<u8>)>,
}

pub(super) struct Fold<T, P> {
    total: T,
    writes_last_key: bool,
    print: P,
    chunks: Chunks<u8>,
    /// The chunk being built. `total` accumulates its last group: the tail if any, else the head.
    open: Option<Folded>,
}

impl<T: Total, P: Print> Fold<T, P> {
    pub fn new(total: T, writes_last_key: bool, print: P, chunks: Chunks<u8>) -> Self {
        Self { total, writes_last_key, print, chunks, open: None }
    }
}

impl<T: Total, P: Print> Clone for Fold<T, P> {
    fn clone(&self) -> Self {
        Self::new(self.total.clone(), self.writes_last_key, self.print.clone(), self.chunks.clone())
    }
}

impl<T: Total, P: Print> Worker for Fold<T, P> {
    type Chunk = Folded;
    type Error = ReducerError;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, ReducerError> {
        let Self { total, writes_last_key, print, chunks, open } = self;
        let Folded { head, head_key, lines, tail } = open.get_or_insert_with(|| Folded {
            head: None,
            head_key: None,
            lines: chunks.take(),
            tail: None,
        });
        let line_bytes_max = |key: &[u8]| print.bytes_max(key, TOTAL_BYTES_MAX);
        // The open group's key is borrowed, and is copied only at the end of this call.
        let (saved_key, mut result) =
            tail.take().map_or_else(Default::default, |(key, result)| (Some(key), result));
        let (mut key, mut taken) = (saved_key.as_deref(), 0);
        while taken < records.len() {
            let (first, _) = records.first(taken);
            if first.starts_group {
                if lines.len() + key.map_or(0, line_bytes_max) + line_bytes_max(first.key)
                    > chunks.len
                {
                    break;
                }
                if let Some(key) = key {
                    result.clear();
                    total.take(&mut result);
                    print.append(key, &result, lines)?;
                } else if let Some(head) = head {
                    total.take(head);
                }
                key = Some(first.key);
            } else if key.is_none() {
                head.get_or_insert_default();
                if *writes_last_key {
                    first.key.clone_into(head_key.get_or_insert_default());
                }
            } else if *writes_last_key {
                key = Some(first.key);
            }
            total.add_entry(records, taken)?;
            taken += 1;
        }
        *tail = key.map(|key| (key.to_vec(), result));
        Ok(taken)
    }

    fn flush(&mut self) -> Option<Part<Folded>> {
        let mut folded = self.open.take()?;
        let partial = folded.tail.as_mut().map(|(_, partial)| partial).or(folded.head.as_mut())?;
        partial.clear();
        self.total.take(partial);
        Some(Part::Chunk(folded))
    }
}

/// Adds up the groups that span chunks, and writes all groups in order.
pub(super) struct GroupJoiner<'a, T, P, W: Write> {
    total: T,
    print: P,
    writes_last_key: bool,
    /// The key of the open group, if there is one.
    key: Option<Vec<u8>>,
    result: Vec<u8>,
    sink: &'a mut Sink<W>,
}

impl<'a, T: Total, P: Print, W: Write> GroupJoiner<'a, T, P, W> {
    pub fn new(total: T, writes_last_key: bool, print: P, sink: &'a mut Sink<W>) -> Self {
        Self { total, writes_last_key, print, key: None, result: Vec::new(), sink }
    }

    #[inline]
    pub fn take(&mut self, item: Item<'_, Folded>) -> Result<(), ReducerError> {
        match item {
            Item::Record(record) => {
                if record.starts_group {
                    self.end_group()?;
                }
                if record.starts_group || self.writes_last_key {
                    record.key.clone_into(self.key.get_or_insert_default());
                }
                self.total.add(record.key, record.value)?;
            }
            Item::Chunk(Folded { head, head_key, lines, tail }) => {
                if head_key.is_some() {
                    self.key = head_key;
                }
                if let Some(partial) = head {
                    self.total
                        .add_partial(self.key.as_ref().expect("the group has started"), &partial)?;
                }
                if let Some((key, partial)) = tail {
                    self.end_group()?;
                    self.sink.write_formatted(&lines)?;
                    self.total.add_partial(self.key.insert(key), &partial)?;
                }
            }
        }
        Ok(())
    }

    /// Writes the open group, if there is one.
    pub fn end_group(&mut self) -> Result<(), ReducerError> {
        let Some(key) = &self.key else { return Ok(()) };
        self.result.clear();
        self.total.take(&mut self.result);
        Ok(self.print.write(key, &self.result, self.sink)?)
    }
}
