//! Writes a merge's records through a [foreign combiner](super::foreign).
//!
//! The combiner's output cannot be traced to its input. So the result is not a run but a map
//! output, under the number of one of the maps that went into it.

use std::future::poll_fn;

use futures_lite::future::yield_now;

use super::Record;
use super::foreign::ForeignCombiner;
use super::pipeline::Opened;
use super::worker::{Collect, Part};
use crate::error::{Error, Result};
use crate::format::ifile;
use crate::io::Spool;
use crate::report::{Meter, Wait};

/// Drains `merge` into `spool`. Returns the result's map number and its length.
pub(super) async fn write_combined(
    merge: Opened,
    combiner: &mut dyn ForeignCombiner,
    spool: &mut Spool,
    meter: &Meter,
) -> Result<(u32, u64)> {
    let buffer = Vec::with_capacity(merge.width.chunk_bytes as usize);
    let mut out = CombiningWriter { combiner, buffer, holds_records: false, spool, raw_bytes: 0 };
    let (worker, mut map) = (Collect::new(merge.chunks()), 0);
    let mut pipeline = merge.start(worker);
    while let Some(part) = meter.wait(Wait::Input, poll_fn(|cx| pipeline.poll_next(cx))).await? {
        match part {
            Part::Records(mut batch) => {
                for index in 0..batch.records().len() {
                    loop {
                        let (record, count) = batch.records().first(index);
                        map = record.map;
                        out.push(record).await?;
                        if count == 1 {
                            break;
                        }
                        batch.step(index);
                    }
                }
            }
            Part::Long(mut record) => {
                map = record.map();
                out.pass_by(record.start(), record.value_bytes_left).await?;
                while let Some(piece) = meter
                    .wait(Wait::Input, poll_fn(|cx| pipeline.poll_piece(&mut record, cx)))
                    .await
                {
                    out.store(piece.as_ref()).await?;
                }
            }
        }
        // This loop runs inside a call by the reduce's reader, which may have a timeout.
        yield_now().await;
    }
    out.flush().await?;
    out.store(&ifile::END).await?;
    Ok((map, out.raw_bytes))
}

struct CombiningWriter<'a> {
    combiner: &'a mut dyn ForeignCombiner,
    /// Carries records to the combiner and back. It never grows.
    buffer: Vec<u8>,
    holds_records: bool,
    spool: &'a mut Spool,
    raw_bytes: u64,
}

impl CombiningWriter<'_> {
    async fn push(&mut self, record: Record<'_>) -> Result<()> {
        let lengths = [record.key, record.value].map(|bytes| (bytes.len() as u32).to_le_bytes());
        let parts = [lengths.as_flattened(), record.key, record.value];
        let size_bytes: usize = parts.iter().map(|part| part.len()).sum();
        if size_bytes > self.buffer.capacity() {
            return self.pass_by(record, 0).await;
        }
        if self.buffer.len() + size_bytes > self.buffer.capacity() && self.hand_over()? {
            self.flush().await?;
        }
        parts.into_iter().for_each(|part| self.buffer.extend_from_slice(part));
        self.holds_records = true;
        Ok(())
    }

    /// Writes a large record uncombined. The caller appends the last `missing_bytes` of the value.
    async fn pass_by(&mut self, record: Record<'_>, missing_bytes: usize) -> Result<()> {
        self.flush().await?;
        let mut header = Vec::new();
        ifile::encode_header(record.key.len(), record.value.len() + missing_bytes, &mut header);
        for part in [&header, record.key, record.value] {
            self.store(part).await?;
        }
        Ok(())
    }

    /// Passes the buffered records to the combiner. Returns true if the combiner is full.
    fn hand_over(&mut self) -> Result<bool> {
        let is_full = self.combiner.write(&self.buffer).map_err(Error::Combiner);
        self.buffer.clear();
        is_full
    }

    /// Combines and writes every record so far.
    async fn flush(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.holds_records) {
            return Ok(());
        }
        self.hand_over()?;
        self.combiner.combine().map_err(Error::Combiner)?;
        self.buffer.resize(self.buffer.capacity(), 0);
        while let len @ 1.. = self.combiner.read(&mut self.buffer).map_err(Error::Combiner)? {
            self.raw_bytes += len as u64;
            self.spool.write(&self.buffer[..len]).await?;
        }
        self.buffer.clear();
        Ok(())
    }

    async fn store(&mut self, bytes: &[u8]) -> Result<()> {
        self.raw_bytes += bytes.len() as u64;
        self.spool.write(bytes).await
    }
}
