//! The workers of the reducers that need no groups: `identity` and `null`.

use std::convert::Infallible;
use std::hint::black_box;

use super::ReducerError;
use crate::memory::Buffer;
use crate::merge::{Chunks, Part, REPEATS_MAX, Records, Worker};
use crate::reduce::output::Formatter;

/// Formats every record.
pub(super) struct Identity {
    formatter: Formatter,
    chunks: Chunks<u8>,
    open: Option<Buffer<u8>>,
}

impl Identity {
    pub fn new(formatter: Formatter, chunks: Chunks<u8>) -> Self {
        Self { formatter, chunks, open: None }
    }
}

impl Clone for Identity {
    fn clone(&self) -> Self {
        Self::new(self.formatter.clone(), self.chunks.clone())
    }
}

impl Worker for Identity {
    type Chunk = Buffer<u8>;
    type Error = ReducerError;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, ReducerError> {
        let out = &mut **self.open.get_or_insert_with(|| self.chunks.take());
        let (for_each_record, for_each_byte) =
            (self.formatter.bytes_max(1, 0), self.formatter.bytes_max(0, 1));
        for index in 0..records.len() {
            let (first, count) = records.first(index);
            let bytes_max =
                count * (for_each_record + for_each_byte * (first.key.len() + first.value.len()));
            if out.len() + bytes_max > self.chunks.len {
                return Ok(index);
            }
            records.try_for_each_of(index, |record| {
                self.formatter.append(record.key, record.value, out)
            })?;
        }
        Ok(records.len())
    }

    fn flush(&mut self) -> Option<Part<Buffer<u8>>> {
        self.open.take_if(|out| !out.is_empty()).map(Part::Chunk)
    }
}

/// Reads a byte of each value.
#[derive(Clone)]
pub(super) struct Null;

impl Worker for Null {
    type Chunk = Infallible;
    type Error = ReducerError;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, ReducerError> {
        let mut seen = 0;
        for index in 0..records.len() {
            records.try_for_each_of(index, |record| {
                seen ^= record.value.first().unwrap_or(&0);
                Ok::<_, ReducerError>(())
            })?;
        }
        black_box(seen);
        Ok(records.len())
    }

    fn flush(&mut self) -> Option<Part<Infallible>> {
        None
    }
}
