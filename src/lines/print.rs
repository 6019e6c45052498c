//! Turns records back into lines, on the cores that merge them.

use std::io::Write;
use std::sync::Arc;

use super::encoder::{Form, Value};
use super::stash::Stash;
use crate::format::Writable;
use crate::kernel::HEAD_BYTES;
use crate::memory::Buffer;
use crate::merge::{Chunks, Part, REPEATS_MAX, Record, Records, Worker};
use crate::reduce::builtin::{Print, ReducerError};
use crate::reduce::groups::{Groups, Item};
use crate::reduce::output::{OutputError, Sink};

/// How records that hold their lines are printed.
#[derive(Clone, Copy)]
pub(super) struct LinePrint {
    pub is_plain: bool,
    pub is_unique: bool,
    pub terminator: u8,
}

impl LinePrint {
    /// Gives `write` every line, in large pieces.
    pub fn write_all(
        self,
        groups: Groups,
        mut write: impl FnMut(&[u8]) -> Result<(), OutputError>,
    ) -> Result<(), ReducerError> {
        groups.reduce_slabs(
            |chunks| LineWorker { print: self, chunks, open: None },
            |item| {
                Ok(match item {
                    Item::Chunk(lines) => write(&lines),
                    Item::Record(record) if self.is_unique && !record.starts_group => Ok(()),
                    Item::Record(record) => [self.head(record), record.value, &[self.terminator]]
                        .into_iter()
                        .try_for_each(&mut write),
                }?)
            },
        )
    }

    /// The part of the line that is not in the value.
    #[inline(always)]
    fn head(self, record: Record<'_>) -> &[u8] {
        &record.key[..if self.is_plain { record.key.len().min(HEAD_BYTES) } else { 0 }]
    }
}

struct LineWorker {
    print: LinePrint,
    chunks: Chunks<u8>,
    open: Option<Buffer<u8>>,
}

impl Clone for LineWorker {
    fn clone(&self) -> Self {
        Self { print: self.print, chunks: self.chunks.clone(), open: None }
    }
}

impl Worker for LineWorker {
    type Chunk = Buffer<u8>;
    type Error = ReducerError;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, ReducerError> {
        let (print, out) = (self.print, &mut **self.open.get_or_insert_with(|| self.chunks.take()));
        for index in 0..records.len() {
            let (first, count) = records.first(index);
            if out.len() + count * (print.head(first).len() + first.value.len() + 1)
                > self.chunks.len
            {
                return Ok(index);
            }
            records.try_for_each_of(
                index,
                #[inline(always)]
                |record| {
                    if record.starts_group || !print.is_unique {
                        for part in [print.head(record), record.value] {
                            if !part.is_empty() {
                                out.extend_from_slice(part);
                            }
                        }
                        out.push(print.terminator);
                    }
                    Ok::<_, ReducerError>(())
                },
            )?;
        }
        Ok(records.len())
    }

    fn flush(&mut self) -> Option<Part<Buffer<u8>>> {
        self.open.take_if(|out| !out.is_empty()).map(Part::Chunk)
    }
}

/// How a group's keys and its total are printed.
#[derive(Clone)]
pub(super) struct TotalPrint {
    pub form: Arc<Form>,
    pub stash: Arc<Stash>,
    pub total: Writable,
    pub terminator: u8,
}

impl TotalPrint {
    fn joiner(&self) -> u8 {
        self.form.keys.separator.unwrap_or(b'\t')
    }

    /// The names of the columns, from the input's header.
    pub fn write_header<W: Write>(
        &self,
        header: &[u8],
        sink: &mut Sink<W>,
    ) -> Result<(), OutputError> {
        let keys = &self.form.keys;
        for key in &keys.keys {
            sink.write_formatted(&header[keys.select(key, header)])?;
            sink.write_formatted(&[self.joiner()])?;
        }
        sink.write_formatted(match self.form.value {
            Value::Field(number) => keys.field(header, number).map_or(b"sum", <[u8]>::trim_ascii),
            _ => b"count",
        })?;
        sink.write_formatted(&[self.terminator])
    }

    fn append_total(&self, total: &[u8], out: &mut Vec<u8>) -> Result<(), OutputError> {
        out.push(self.joiner());
        self.total.print(total, out)?;
        out.push(self.terminator);
        Ok(())
    }
}

impl Print for TotalPrint {
    #[inline]
    fn bytes_max(&self, key: &[u8], value_bytes: usize) -> usize {
        // A key with a tail in the stash has no known length, so claim that it fits no buffer.
        if key.len() > HEAD_BYTES { u32::MAX as usize } else { 4 * (key.len() + 1) + value_bytes }
    }

    #[inline]
    fn append(&self, key: &[u8], total: &[u8], out: &mut Vec<u8>) -> Result<(), OutputError> {
        match self.form.keys.keys[..] {
            [only] if !only.is_numeric && !only.is_reversed => out.extend_from_slice(key),
            _ => self.form.keys.print(key.iter().copied(), self.joiner(), |byte| out.push(byte)),
        }
        self.append_total(total, out)
    }

    fn write<W: Write>(
        &self,
        key: &[u8],
        total: &[u8],
        sink: &mut Sink<W>,
    ) -> Result<(), OutputError> {
        let (head, reference) = key.split_at(key.len().min(HEAD_BYTES));
        let tail = (!reference.is_empty()).then(|| self.stash.bytes(reference));
        let (mut out, mut outcome) = (Vec::new(), Ok(()));
        self.form.keys.print(
            head.iter().copied().chain(tail.into_iter().flatten()),
            self.joiner(),
            |byte| {
                out.push(byte);
                if out.len() == HEAD_BYTES {
                    outcome = std::mem::replace(&mut outcome, Ok(()))
                        .and_then(|()| sink.write_formatted(&out));
                    out.clear();
                }
            },
        );
        outcome?;
        self.append_total(total, &mut out)?;
        sink.write_formatted(&out)
    }
}
