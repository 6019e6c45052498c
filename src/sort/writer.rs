//! One thread's writer for a sort. It encodes records into a small buffer of its own.

use std::fmt;
use std::sync::Arc;

use futures_lite::future::{block_on, yield_now};

use super::chunk::wrong_type;
use super::staging::{ChunkSet, Slot};
use crate::error::{Error, Result};
use crate::format::{SortKeys, Writable, ifile};
use crate::memory::Page;
use crate::merge::{HEADER_BYTES_MAX, Keying, append_rekeyed_head};

/// Pushes records into a sort from another thread. Made by
/// [`Sorter::writer`](crate::Sorter::writer).
///
/// Dropping it without [`finish`](Self::finish) fails the sort, which would otherwise lack records.
/// Its buffer, a sixteenth of a page, is outside the node's budget.
#[must_use = "dropping a writer that is not finished fails the sort"]
pub struct SortWriter {
    /// Whole records. The buffer never grows beyond its first capacity.
    buffer: Vec<u8>,
    records: usize,
    /// The encoded bytes that precede the current record's key: its header and any sort key.
    head: Vec<u8>,
    sort_key: Vec<u8>,
    field_keys: Option<SortKeys>,
    keying: Keying,
    key_bytes_max: usize,
    record_bytes_max: u64,
    is_finished: bool,
    slot: Arc<Slot>,
    staging: Arc<ChunkSet>,
}

impl SortWriter {
    pub(crate) fn new(staging: &Arc<ChunkSet>) -> Result<Self> {
        let rules = &staging.rules;
        Ok(Self {
            buffer: Vec::with_capacity(rules.limits.page_bytes as usize / 16),
            records: 0,
            head: Vec::new(),
            sort_key: Vec::new(),
            field_keys: rules.key_fields.clone().map(SortKeys::new),
            keying: rules.keying,
            key_bytes_max: rules.limits.key_bytes_max as usize,
            record_bytes_max: rules.limits.record_bytes_max,
            is_finished: false,
            slot: staging.add_writer()?,
            staging: Arc::clone(staging),
        })
    }

    /// Raises the record size limit, so that a value of the largest size still has room for its
    /// key.
    #[cfg(feature = "cli")]
    pub(crate) fn with_room_for_keys(mut self) -> Self {
        self.record_bytes_max = self.staging.rules.run_record_bytes_max();
        self
    }

    /// As [`Sorter::push`](crate::Sorter::push).
    ///
    /// # Errors
    /// As for that method.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.push_to(0, key, value)
    }

    /// As [`Sorter::push_to`](crate::Sorter::push_to).
    ///
    /// # Errors
    /// As for that method.
    #[inline]
    pub fn push_to(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        if self.try_push_plain(partition, key, value) {
            Ok(())
        } else {
            self.push_slowly(partition, key, value)
        }
    }

    /// As [`Sorter::push_async`](crate::Sorter::push_async).
    ///
    /// # Errors
    /// As for that method.
    #[inline]
    pub async fn push_async(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.push_to_async(0, key, value).await
    }

    /// As [`Sorter::push_to_async`](crate::Sorter::push_to_async).
    ///
    /// # Errors
    /// As for that method.
    #[inline]
    pub async fn push_to_async(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        if self.try_push_plain(partition, key, value) {
            return Ok(());
        }
        self.make_head(partition, key, value)?;
        if self.try_buffer(key, value) {
            return Ok(());
        }
        yield_now().await;
        self.flush_and_push(key, value).await
    }

    /// Hands the last records to the sort.
    ///
    /// # Errors
    /// Whatever has ended the sort.
    pub fn finish(self) -> Result<()> {
        block_on(self.finish_async())
    }

    /// As [`finish`](Self::finish), for any async runtime.
    ///
    /// # Errors
    /// As for that method.
    pub async fn finish_async(mut self) -> Result<()> {
        let staging = Arc::clone(&self.staging);
        let finish = async {
            self.flush().await?;
            staging.end_writer(&self.slot)
        };
        guard(&staging, finish).await?;
        self.is_finished = true;
        Ok(())
    }

    #[inline(always)]
    fn try_push_plain(&mut self, partition: u32, key: &[u8], value: &[u8]) -> bool {
        let is_plain =
            self.keying == Keying::Own && partition == 0 && key.len() <= self.key_bytes_max;
        let is_pushed = is_plain && self.has_room(HEADER_BYTES_MAX + key.len() + value.len());
        if is_pushed {
            ifile::encode_header(key.len(), value.len(), &mut self.buffer);
            self.end_record(key, value);
        }
        is_pushed
    }

    #[inline(never)]
    fn push_slowly(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        self.make_head(partition, key, value)?;
        if self.try_buffer(key, value) { Ok(()) } else { block_on(self.flush_and_push(key, value)) }
    }

    #[inline(always)]
    fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.buffer.capacity() - self.buffer.len()
    }

    #[inline(always)]
    fn end_record(&mut self, key: &[u8], value: &[u8]) {
        self.buffer.extend_from_slice(key);
        self.buffer.extend_from_slice(value);
        self.records += 1;
    }

    fn try_buffer(&mut self, key: &[u8], value: &[u8]) -> bool {
        let has_room = self.has_room(self.head.len() + key.len() + value.len());
        if has_room {
            self.buffer.extend_from_slice(&self.head);
            self.end_record(key, value);
        }
        has_room
    }

    /// Checks a record's sizes and partition, and fills `head` and `sort_key` for it.
    fn make_head(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        let (rules, map) = (&self.staging.rules, self.slot.writer);
        let check_key = |key: &[u8], limit_bytes: usize| {
            let [size_bytes, limit_bytes] = [key.len(), limit_bytes].map(|bytes| bytes as u64);
            (size_bytes <= limit_bytes).then_some(()).ok_or(Error::KeyTooLarge {
                map,
                size_bytes,
                limit_bytes,
            })
        };
        check_key(key, self.key_bytes_max)?;
        let size_bytes = (key.len() + value.len()) as u64;
        if size_bytes > self.record_bytes_max {
            return Err(Error::RecordTooLarge {
                map,
                size_bytes,
                limit_bytes: self.record_bytes_max,
            });
        }
        self.head.clear();
        self.sort_key.clear();
        if self.keying == Keying::Partitioned {
            self.sort_key.extend(partition.to_be_bytes());
        } else if partition > 0 {
            return Err(Error::Invalid(
                "this sort has no partitions; start it with sort_partitioned".into(),
            ));
        } else if self.keying == Keying::Own {
            ifile::encode_header(key.len(), value.len(), &mut self.head);
            return Ok(());
        }
        let len_max = rules.sort_key_bytes_max();
        let is_regular = match &mut self.field_keys {
            Some(fields) => {
                Writable::Text.payload(key).map(|_| fields.append(key, &mut self.sort_key, len_max))
            }
            None => rules.own_order.append_sort_key(key, &mut self.sort_key).then_some(true),
        };
        let is_regular = is_regular.ok_or_else(|| wrong_type(map, key, &rules.own_order))?;
        check_key(&self.sort_key, len_max)?;
        append_rekeyed_head(&self.sort_key, [key.len(), value.len()], is_regular, &mut self.head);
        Ok(())
    }

    async fn flush_and_push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let staging = Arc::clone(&self.staging);
        let push = async {
            self.flush().await?;
            if self.try_buffer(key, value) {
                return Ok(());
            }
            let page_bytes = staging.rules.limits.page_bytes as usize - Page::TRAILER_BYTES;
            let parts = [&self.head, key, value];
            match self.head.len() + key.len() + value.len() <= page_bytes {
                true => staging.append(&self.slot, &parts, 1).await,
                false => staging.append_long(&self.slot, &parts).await,
            }
        };
        guard(&staging, push).await
    }

    async fn flush(&mut self) -> Result<()> {
        if self.records > 0 {
            self.staging.append(&self.slot, &[&self.buffer], self.records).await?;
        }
        self.buffer.clear();
        self.records = 0;
        Ok(())
    }
}

/// Runs `work` until the sort stops. The caller has no iterator yet, so it gets the error itself.
async fn guard(staging: &ChunkSet, work: impl Future<Output = Result<()>>) -> Result<()> {
    let signal = &staging.feed.signal;
    signal.guard(work).await.ok_or_else(|| signal.take_error())
}

impl Drop for SortWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            self.staging.feed.signal.stop(Error::Unfinished { writer: self.slot.writer });
        }
    }
}

impl fmt::Debug for SortWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SortWriter").field(&self.slot.writer).finish()
    }
}
