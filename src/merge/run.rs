//! Writes a merge's records as a run: the format that another merge reads.
//!
//! A run is IFile records, each prefixed with its rank, so that equal keys keep their order through
//! any number of passes. A compressed run wraps these bytes in Hadoop's LZ4 blocks.

use std::future::poll_fn;

use futures_lite::future::yield_now;

use super::combine::Combining;
use super::pipeline::Opened;
use super::record::{Entry, RANK_BYTES, RUN_END};
use super::worker::{Chunks, Part, Records, Worker};
use crate::error::{Error, Result};
use crate::io::Spool;
use crate::memory::Buffer;
use crate::report::{Meter, Wait};

/// A record up to this long is copied with a fixed size. The next record overwrites the excess.
const COPY_BYTES: usize = 128;

/// Drains `merge` into `spool`. Returns the run's length without compression, and as it is stored.
pub(super) async fn write_run(
    merge: Opened,
    combining: Option<Combining>,
    compresses: bool,
    spool: &mut Spool,
    meter: &Meter,
) -> Result<[u64; 2]> {
    if compresses {
        tracing::trace!(reason = "a run is compressed");
    }
    let encoder = RunEncoder { chunks: merge.chunks(), open: None, combining, compresses };
    let mut out = RunWriter { encoder: encoder.clone(), spool, lengths: [0; 2] };
    let is_foreign = merge.shared.rules.foreign_order.is_some();
    let mut pipeline = merge.start(encoder);
    while let Some(part) = meter.wait(Wait::Input, poll_fn(|cx| pipeline.poll_next(cx))).await? {
        match part {
            Part::Chunk(chunk) => out.write_chunk(chunk).await?,
            // A record too large for a chunk bypasses the combiner.
            Part::Records(batch) => {
                let records = batch.records();
                for entry in records.entries {
                    out.write_record(entry, records.block_of(entry)).await?;
                }
            }
            Part::Long(mut record) => {
                out.write_record(&record.entry, &record.head).await?;
                while let Some(piece) = meter
                    .wait(Wait::Input, poll_fn(|cx| pipeline.poll_piece(&mut record, cx)))
                    .await
                {
                    out.write(piece.as_ref()).await?;
                }
            }
        }
        if is_foreign {
            // This loop runs inside a call by the reduce's reader, which may have a timeout.
            yield_now().await;
        }
    }
    out.write(&RUN_END).await?;
    Ok(out.lengths)
}

/// Some bytes of a run, as they are stored.
struct RunChunk {
    bytes: Buffer<u8>,
    plain_bytes: usize,
}

/// Makes a slab's records into chunks of a run.
struct RunEncoder {
    chunks: Chunks<u8>,
    open: Option<Buffer<u8>>,
    combining: Option<Combining>,
    compresses: bool,
}

impl Clone for RunEncoder {
    fn clone(&self) -> Self {
        Self { chunks: self.chunks.clone(), open: None, combining: self.combining.clone(), ..*self }
    }
}

impl RunEncoder {
    /// The most plain bytes whose LZ4 block is sure to fit a chunk.
    fn plain_bytes_max(&self) -> usize {
        if self.compresses { self.chunks.len * 7 / 8 - 32 } else { self.chunks.len }
    }

    fn compress(&self, plain: &[u8]) -> RunChunk {
        let mut bytes = self.chunks.take();
        for block in plain.chunks(self.plain_bytes_max()) {
            let start = bytes.len();
            bytes.resize(start + 8 + lz4_flex::block::get_maximum_output_size(block.len()), 0);
            let (lengths, out) = bytes[start..].split_at_mut(8);
            let len = lz4_flex::block::compress_into(block, out)
                .expect("there is room for the worst case");
            lengths.copy_from_slice(
                [block.len(), len].map(|len| (len as u32).to_be_bytes()).as_flattened(),
            );
            bytes.truncate(start + 8 + len);
        }
        RunChunk { bytes, plain_bytes: plain.len() }
    }
}

impl Worker for RunEncoder {
    type Chunk = RunChunk;
    type Error = Error;

    fn repeats_max(&self) -> u8 {
        0
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize> {
        let len_max = self.plain_bytes_max();
        let chunk = self.open.get_or_insert_with(|| self.chunks.take());
        let Some(combining) = &mut self.combining else {
            return Ok(copy_records(records, chunk, len_max));
        };
        let mut len = chunk.len();
        let fits = |entry: &&Entry| {
            len += RANK_BYTES + entry.end as usize - entry.start();
            len <= len_max
        };
        let taken = records.entries.iter().take_while(fits).count();
        if taken > 0 {
            let stored = |entry: &Entry| entry.record(records.block_of(entry));
            combining.combine(records.entries[..taken].iter().map(stored), chunk)?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> Option<Part<RunChunk>> {
        let bytes = self.open.take_if(|chunk| !chunk.is_empty())?;
        let plain_bytes = bytes.len();
        Some(Part::Chunk(if self.compresses {
            self.compress(&bytes)
        } else {
            RunChunk { bytes, plain_bytes }
        }))
    }
}

/// Appends records for as long as the chunk stays within `len_max`, and returns how many that is.
#[inline(never)]
fn copy_records(records: Records<'_>, chunk: &mut Vec<u8>, len_max: usize) -> usize {
    for (index, entry) in records.entries.iter().enumerate() {
        let (from, bytes) =
            (&records.block_of(entry)[entry.start()..], entry.end as usize - entry.start());
        if chunk.len() + RANK_BYTES + bytes > len_max {
            return index;
        }
        append_to_run(entry.rank, from, bytes, chunk, len_max);
    }
    records.len()
}

/// Appends the record that is the first `bytes` of `from`. `run` has room for `len_max` bytes.
#[inline(always)]
pub(crate) fn append_to_run(
    rank: u32,
    from: &[u8],
    bytes: usize,
    run: &mut Vec<u8>,
    len_max: usize,
) {
    run.extend_from_slice(&rank.to_le_bytes());
    let len = run.len() + bytes;
    // A fixed-size copy needs no call to `memcpy`, and hardly a branch.
    match from.first_chunk::<COPY_BYTES>().filter(|_| run.len() + COPY_BYTES <= len_max) {
        Some(from) if bytes <= 32 => run.extend_from_slice(&from[..32]),
        Some(from) if bytes <= COPY_BYTES => run.extend_from_slice(from),
        _ => run.extend_from_slice(&from[..bytes]),
    }
    run.truncate(len);
}

/// Writes a run and counts its bytes. Compresses what is not in a slab's chunk: large records and
/// the end marker.
struct RunWriter<'a> {
    encoder: RunEncoder,
    spool: &'a mut Spool,
    /// Without compression, and as stored.
    lengths: [u64; 2],
}

impl RunWriter<'_> {
    async fn write_record(&mut self, entry: &Entry, block: &[u8]) -> Result<()> {
        self.write(&entry.rank.to_le_bytes()).await?;
        self.write(&block[entry.start()..entry.end as usize]).await
    }

    async fn write(&mut self, plain: &[u8]) -> Result<()> {
        if !self.encoder.compresses {
            return self.store(plain, plain.len()).await;
        }
        for block in plain.chunks(self.encoder.plain_bytes_max()) {
            self.write_chunk(self.encoder.compress(block)).await?;
        }
        Ok(())
    }

    async fn write_chunk(&mut self, chunk: RunChunk) -> Result<()> {
        self.store(&chunk.bytes, chunk.plain_bytes).await
    }

    async fn store(&mut self, bytes: &[u8], plain_bytes: usize) -> Result<()> {
        self.lengths = [self.lengths[0] + plain_bytes as u64, self.lengths[1] + bytes.len() as u64];
        self.spool.write(bytes).await
    }
}
