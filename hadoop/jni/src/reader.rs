//! Gives Java the merged records in batches.
//!
//! ```text
//! record = i32 key length, i32 value length, key, value        (little-endian)
//! ```
//!
//! The batches form one stream and may end inside a record, so fixed-size buffers can carry records
//! of any size. The job's Java code must run on the task's thread, so that thread reads the reduce
//! while such code can be called: to the end under the job's comparator, and otherwise until the
//! final merge begins. From then on a [`Pump`] reads it.

use std::time::Duration;

use anyhow::Result;
use ringmerge::{Groups, Record};

use crate::pump::Pump;

/// `BatchIterator.java` leaves room for this much.
pub const BATCH_BYTES: usize = 256 << 10;

pub enum Read<'a> {
    /// A batch, which is never empty.
    Batch(&'a [u8]),
    NotYet,
    End,
}

pub enum Reader {
    /// The final merge has not begun. The option is `None` only while the groups move to the pump.
    Waiting(Option<Box<Groups>>),
    Pumped(Pump),
    Direct(Box<Direct>),
}

impl Reader {
    pub fn new(groups: Groups, is_order_foreign: bool) -> Self {
        if !is_order_foreign {
            return Self::Waiting(Some(groups.into()));
        }
        let batch = Vec::with_capacity(BATCH_BYTES);
        Self::Direct(Direct { groups, batch, given_bytes: None }.into())
    }

    /// Waits up to `timeout` for the next batch.
    pub fn read(&mut self, timeout: Duration) -> Result<Read<'_>> {
        if let Self::Waiting(waiting) = self
            && let Some(groups) = waiting
            && groups.wait_ready(timeout)?
        {
            *self = Self::Pumped(Pump::start(*waiting.take().expect("it has just been used"))?);
        }
        match self {
            Self::Waiting(_) => Ok(Read::NotYet),
            Self::Pumped(pump) => pump.read(timeout),
            Self::Direct(direct) => direct.read(timeout),
        }
    }
}

pub struct Direct {
    groups: Groups,
    batch: Vec<u8>,
    /// If the last batch ended inside a record, the bytes of that record already returned.
    given_bytes: Option<usize>,
}

impl Direct {
    fn read(&mut self, mut timeout: Duration) -> Result<Read<'_>> {
        let Self { groups, batch, given_bytes } = self;
        batch.clear();
        if let Some(skipped_bytes) = *given_bytes {
            *given_bytes = append(groups.same_record(), skipped_bytes, batch);
            timeout = Duration::ZERO;
        }
        while given_bytes.is_none() && groups.wait_record(timeout)? {
            match groups.next_record()? {
                Some(record) => *given_bytes = append(record, 0, batch),
                None if batch.is_empty() => return Ok(Read::End),
                None => break,
            }
            timeout = Duration::ZERO;
        }
        Ok(if batch.is_empty() { Read::NotYet } else { Read::Batch(batch) })
    }
}

/// Appends a record, without its first `skipped_bytes`. If `batch` fills first, returns the offset
/// in the record at which to continue.
#[inline(always)]
fn append(record: Record<'_>, skipped_bytes: usize, batch: &mut Vec<u8>) -> Option<usize> {
    let (room_bytes, mut start) = (BATCH_BYTES - batch.len(), 0);
    let end = skipped_bytes + room_bytes;
    for part in [&lengths(record), record.key, record.value] {
        let [from, to] = [skipped_bytes, end].map(|at| at.saturating_sub(start).min(part.len()));
        batch.extend_from_slice(&part[from..to]);
        start += part.len();
    }
    (start > end).then_some(end)
}

/// Encodes a record's header. The engine refuses records of 2 GiB, so each length fits in an `i32`.
#[inline(always)]
pub fn lengths(record: Record<'_>) -> [u8; 8] {
    (record.key.len() as u64 | (record.value.len() as u64) << 32).to_le_bytes()
}
