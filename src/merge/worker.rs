//! What is done with a slab's records on the core that merges them, and what reaches the consumer.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::block::Block;
use super::inlet::Inlet;
use super::record::{Entry, Keying, OWN_KEY_HEADER_BYTES, REPEATS_MAX, Record};
use crate::error::Error;
use crate::kernel::{prefetch, starts_key};
use crate::memory::{Buffer, Buffers};

/// Turns a slab's records into *chunks* of a bounded size. Each slab has a clone of its own.
pub(crate) trait Worker: Clone + Send + 'static {
    type Chunk: Send + 'static;
    type Error: From<Error> + Send + 'static;

    /// The most [repeats](Entry) that an entry may have.
    fn repeats_max(&self) -> u8;

    /// Adds records to the open chunk until it is full, and returns the number of entries taken. A
    /// record that does not fit an empty chunk goes to the consumer unprocessed.
    fn take(&mut self, records: Records<'_>) -> Result<usize, Self::Error>;

    /// Closes the open chunk, if there is one.
    fn flush(&mut self) -> Option<Part<Self::Chunk>>;
}

/// What a consumer gets, in the order of the records.
pub(crate) enum Part<Chunk> {
    Chunk(Chunk),
    Records(Batch),
    Long(LongRecord),
}

/// Lends the buffers for one merge's chunks.
pub(crate) struct Chunks<T> {
    buffers: Arc<Buffers<T>>,
    /// How many items a chunk holds.
    pub len: usize,
}

impl<T> Chunks<T> {
    pub(super) fn new(chunk_bytes: u64) -> Self {
        Self { buffers: Buffers::new(usize::MAX), len: chunk_bytes as usize / size_of::<T>() }
    }

    pub fn take(&self) -> Buffer<T> {
        let mut buffer = self.buffers.take(self.len);
        buffer.clear();
        buffer
    }
}

impl<T> Clone for Chunks<T> {
    fn clone(&self) -> Self {
        Self { buffers: Arc::clone(&self.buffers), len: self.len }
    }
}

/// Consecutive records of a merge: entries, and the blocks that they refer to.
#[derive(Clone, Copy)]
pub(crate) struct Records<'a> {
    pub(super) entries: &'a [Entry],
    pub(super) blocks: &'a Arc<[Arc<Block>]>,
    pub(super) keying: Keying,
}

impl<'a> Records<'a> {
    /// How many entries there are.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn skip(self, entries: usize) -> Self {
        Self { entries: &self.entries[entries..], ..self }
    }

    pub fn truncate(self, entries: usize) -> Self {
        Self { entries: &self.entries[..entries], ..self }
    }

    #[inline(always)]
    pub(super) fn block_of(&self, entry: &Entry) -> &'a [u8] {
        &self.blocks[entry.block as usize].bytes
    }

    #[inline(always)]
    pub(super) fn record_of(&self, entry: &Entry, block: &'a [u8]) -> Record<'a> {
        let mut record = entry.record(block);
        if self.keying == Keying::Own {
            return record;
        }
        if let Some(values) = &self.blocks[entry.block as usize].values {
            record.value = values.get(record.value);
        }
        self.keying.own(record)
    }

    /// The first record of the entry at `index`, and how many records that entry stands for. They
    /// have one key, and values of one length.
    #[inline(always)]
    pub fn first(&self, index: usize) -> (Record<'a>, usize) {
        let entry = &self.entries[index];
        (self.record_of(entry, self.block_of(entry)), 1 + usize::from(entry.repeats))
    }

    /// Visits each record of the entry at `index`.
    #[inline(always)]
    pub fn try_for_each_of<E>(
        &self,
        index: usize,
        mut visit: impl FnMut(Record<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let entry = &self.entries[index];
        let block = self.block_of(entry);
        let first = self.record_of(entry, block);
        visit(first)?;
        if entry.repeats == 0 {
            return Ok(());
        }
        let mut rest = &block[entry.end as usize - first.value.len()..];
        for _ in 0..entry.repeats {
            rest = &rest[entry.stride_bytes.into()..];
            visit(Record { value: &rest[..first.value.len()], starts_group: false, ..first })?;
        }
        Ok(())
    }

    /// Visits each record with prefetching, for a core other than the one that merged them.
    #[inline(always)]
    pub fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(Record<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        for index in 0..self.len() {
            self.prefetch(index);
            self.try_for_each_of(index, &mut visit)?;
        }
        Ok(())
    }

    /// Prefetches records that come some entries after `index`.
    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
        const AHEAD_ENTRIES: usize = 32;
        if let Some(ahead) = self.entries.get(index + AHEAD_ENTRIES) {
            let block = self.block_of(ahead);
            prefetch(block, ahead.sort_at as usize);
            prefetch(block, ahead.end as usize - 1);
        }
        // The two cache lines above miss most of a long value, and all of a shared value.
        let near = index + AHEAD_ENTRIES / 4;
        if let Some(entry) = self.entries.get(near)
            && (self.keying == Keying::Shared || entry.end - entry.value_at > 128)
        {
            let value = self.first(near).0.value;
            (0..value.len().min(1024) + 63).step_by(64).for_each(|offset| prefetch(value, offset));
        }
    }

    /// Counts the records (repeats included), the groups that they start, and the bytes of their
    /// keys and values.
    pub(super) fn totals(&self) -> [u64; 3] {
        self.entries.iter().fold([0; 3], |[records, groups, bytes], entry| {
            let count = 1 + u64::from(entry.repeats);
            let start = match self.keying.is_rekeyed() {
                true => entry.value_at as usize + OWN_KEY_HEADER_BYTES,
                false => entry.key_at(),
            };
            let size_bytes = if self.keying == Keying::Shared {
                let Record { key, value, .. } = self.record_of(entry, self.block_of(entry));
                (key.len() + value.len()) as u64
            } else {
                u64::from(entry.end) - start as u64
            };
            [
                records + count,
                groups + u64::from(starts_key(entry.code)),
                bytes + count * size_bytes,
            ]
        })
    }
}

/// [`Records`] that own their entries and keep their blocks alive.
pub(crate) struct Batch {
    entries: Buffer<Entry>,
    blocks: Arc<[Arc<Block>]>,
    keying: Keying,
}

impl Batch {
    /// A batch of the first entry of `records`.
    pub(super) fn of_first(records: Records<'_>) -> Self {
        let mut entries = Buffers::new(1).take(1);
        entries.push(records.entries[0]);
        Self { entries, blocks: Arc::clone(records.blocks), keying: records.keying }
    }

    #[inline(always)]
    pub fn records(&self) -> Records<'_> {
        Records { entries: &self.entries, blocks: &self.blocks, keying: self.keying }
    }

    /// Puts the first repeat of the entry at `index` in that entry's place.
    #[inline(always)]
    pub fn step(&mut self, index: usize) {
        self.entries[index] = self.entries[index].skip(1);
    }
}

/// The worker for a consumer that reads the records itself. It only collects their entries.
pub(crate) struct Collect {
    chunks: Chunks<Entry>,
    open: Option<Batch>,
}

impl Collect {
    pub fn new(chunks: Chunks<Entry>) -> Self {
        Self { chunks, open: None }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn take_batch(&mut self) -> Option<Batch> {
        self.open.take()
    }
}

impl Clone for Collect {
    fn clone(&self) -> Self {
        Self::new(self.chunks.clone())
    }
}

impl Worker for Collect {
    type Chunk = std::convert::Infallible;
    type Error = Error;

    fn repeats_max(&self) -> u8 {
        REPEATS_MAX
    }

    fn take(&mut self, records: Records<'_>) -> Result<usize, Error> {
        let Batch { entries, .. } = self.open.get_or_insert_with(|| Batch {
            entries: self.chunks.take(),
            blocks: Arc::clone(records.blocks),
            keying: records.keying,
        });
        let taken = records.len().min(self.chunks.len - entries.len());
        entries.extend_from_slice(&records.entries[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> Option<Part<Self::Chunk>> {
        self.open.take().map(Part::Records)
    }
}

/// The start of a record that is too long to stitch. The consumer must read the rest of its value
/// before it asks for the next part.
pub(crate) struct LongRecord {
    /// The record's bytes so far, preceded by its rank if it comes from a run.
    pub head: Vec<u8>,
    pub value_bytes_left: usize,
    pub(super) entry: Entry,
    inlet: Arc<Inlet>,
    keying: Keying,
}

/// A piece of a long record's value.
pub(crate) struct ValuePiece(Block);

impl AsRef<[u8]> for ValuePiece {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl LongRecord {
    /// Copies the start of the first of `records`, so that its block can be freed.
    pub(super) fn new(records: Records<'_>, inlet: Arc<Inlet>) -> Self {
        let entry = records.entries[0];
        let Block { bytes, value_bytes_left, .. } = &*records.blocks[entry.block as usize];
        let (head, value_bytes_left) = (bytes.to_vec(), *value_bytes_left);
        Self { head, value_bytes_left, entry, inlet, keying: records.keying }
    }

    pub fn map(&self) -> u32 {
        self.entry.rank
    }

    /// The record as its caller gave it, with only the start of its value.
    pub(super) fn start(&self) -> Record<'_> {
        self.keying.own(self.entry.record(&self.head))
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<ValuePiece>> {
        if self.value_bytes_left == 0 {
            return Poll::Ready(None);
        }
        let piece = ready!(self.inlet.poll_piece(cx));
        self.value_bytes_left -= piece.bytes.len();
        Poll::Ready(Some(ValuePiece(piece)))
    }

    /// Makes a batch of the complete record. `whole` is `head` with every piece appended.
    pub fn finish(self, whole: Bytes) -> Batch {
        let entry = Entry { end: whole.len() as u32, block: 0, ..self.entry };
        let blocks = [Arc::new(Block::of_record(whole, None, 0))].into();
        Batch::of_first(Records { entries: &[entry], blocks: &blocks, keying: self.keying })
    }
}
