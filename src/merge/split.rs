//! Splits a segment's plain bytes into blocks of whole records. The framing of IFile ends here.
//!
//! A record that straddles two pages is *stitched*: copied into a block of its own. If the record
//! is longer than the longest allowed key and memory is tight, only its start is copied, and its
//! value follows in pieces.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::Rules;
use super::block::Block;
use super::decode::{Plain, malformed};
use super::record::{HEADER_BYTES_MAX, RANK_BYTES};
use super::relief::{STEP_PAGES, STEP_PAGES_MIN};
use super::rules::ReadMode;
use crate::error::{Error, Result};
use crate::format::ifile::{self, Header, Parsed};
use crate::io::{Piece, Spool, last_resident};
use crate::memory::Charge;
use crate::plan::Weight;

/// The result of one load, which is accounted for as one block.
#[derive(Default)]
pub(super) struct Load {
    /// A stitched record, and the whole records that follow it.
    pub blocks: [Option<Block>; 2],
    pub weight: Weight,
    pub is_last: bool,
}

pub(super) struct Splitter {
    pub plain: Plain,
    /// What has been read and is in no block yet.
    rest: Bytes,
    map: Option<u32>,
    block_bytes: usize,
    /// The memory that a block or a piece keeps allocated.
    pub weight: Weight,
    /// How many records have been found.
    pub records: u64,
    /// How the input is read, apart from rekeying, and an upper bound on its length.
    reading: ReadMode,
    raw_bytes: u64,
    is_rekeyed: bool,
    has_passed_end_marker: bool,
    rules: Arc<Rules>,
}

impl Splitter {
    pub fn new(
        plain: Plain,
        map: Option<u32>,
        reading: ReadMode,
        raw_bytes: u64,
        rules: Arc<Rules>,
    ) -> Self {
        let is_rekeyed = reading.is_rekeyed;
        let reading = ReadMode { is_rekeyed: false, ..reading };
        Self {
            plain,
            rest: Bytes::new(),
            map,
            block_bytes: rules.block_bytes(reading, raw_bytes) as usize,
            weight: rules.block_weight(reading, raw_bytes),
            records: 0,
            reading,
            raw_bytes,
            is_rekeyed,
            has_passed_end_marker: false,
            rules,
        }
    }

    /// The next records. There must be room for a block, and no long value may be unfinished.
    pub async fn load(&mut self) -> Result<Load> {
        let mut load = Load { weight: self.weight, ..Load::default() };
        if !self.has_passed_end_marker {
            self.fill().await?;
            load.blocks[1] = self.whole_records();
            if load.blocks[1].is_none() {
                load.blocks[0] = self.stitch(&mut load.weight).await?;
                if load.blocks[0].as_ref().is_some_and(|block| block.value_bytes_left == 0) {
                    load.blocks[1] = self.whole_records();
                }
            }
        }
        if self.has_passed_end_marker {
            // Reading on to the end lets a decoder or a file make its last checks.
            let is_empty = std::mem::take(&mut self.rest).is_empty();
            if !is_empty || self.plain.next().await?.is_some() {
                return Err(self.malformed("there are bytes after the end marker"));
            }
        }
        let is_whole = load.blocks[0].as_ref().is_none_or(|block| block.value_bytes_left == 0);
        let only_the_marker_is_left = self.rest.get(self.tag_bytes()..) == Some(&ifile::END);
        load.is_last = self.has_passed_end_marker
            || is_whole && only_the_marker_is_left && self.plain.has_ended();
        Ok(load)
    }

    /// Up to `left_bytes` of a long value. There must be room for a block.
    pub async fn piece(&mut self, left_bytes: usize) -> Result<Bytes> {
        self.fill().await?;
        Ok(self.rest.split_to(left_bytes.min(self.rest.len())))
    }

    /// Spills the last resident pages and returns true. If they are too few or the write fails,
    /// they stay in memory.
    pub async fn spill(&mut self, mut spool: Spool, cursor: Charge) -> bool {
        let page_bytes = self.rules.limits.page_bytes;
        let pieces = self.plain.reader.pieces();
        let (range, bytes) = last_resident(pieces, STEP_PAGES * page_bytes);
        if bytes < STEP_PAGES_MIN * page_bytes {
            return false;
        }
        let write = async move {
            for piece in pieces.range(range.clone()) {
                let Piece::Page(page) = piece else { unreachable!("it is resident") };
                spool.write(page).await?;
            }
            Result::<_>::Ok((range, spool.finish().await?))
        };
        let Ok((range, written)) = write.await else { return false };
        let cursor = (!std::mem::replace(&mut self.reading.on_disk, true)).then_some(cursor);
        self.weight = self.rules.block_weight(self.reading, self.raw_bytes);
        // A rekeyer copies its blocks into heap buffers, so its second block needs no page.
        let second_block = Weight {
            pages: u64::from(cursor.is_some() && !self.is_rekeyed) * self.weight.pages,
            heap_bytes: 0,
        };
        drop(self.plain.reader.replace(range, written, cursor).await);
        self.plain.window.widen(second_block);
        true
    }

    fn whole_records(&mut self) -> Option<Block> {
        let (key_bytes_max, mark_shift) = (self.key_bytes_max(), self.rules.mark_shift());
        let (block, records) = Block::split_off(
            &mut self.rest,
            self.map,
            self.block_bytes,
            key_bytes_max,
            mark_shift,
        )?;
        self.records += records;
        Some(Block { values: self.plain.values.take().map(Box::new), ..block })
    }

    /// Copies the next record from as many pages as it takes. `None` is the end marker.
    async fn stitch(&mut self, weight: &mut Weight) -> Result<Option<Block>> {
        let mut head = Vec::with_capacity(HEADER_BYTES_MAX);
        let header = loop {
            let parsed = ifile::parse_header(head.get(self.tag_bytes()..).unwrap_or_default());
            match parsed.map_err(malformed(self.plain.map))? {
                Parsed::Incomplete => {
                    let len = head.len() + 1;
                    self.copy(&mut head, len).await?;
                }
                Parsed::End { .. } => {
                    self.has_passed_end_marker = true;
                    return Ok(None);
                }
                Parsed::Record(header) => break header,
            }
        };
        let rank = self.map.or(head.first_chunk().copied().map(u32::from_le_bytes));
        self.check_sizes(rank.expect("a run's record has its rank"), header)?;
        self.records += 1;

        let size_bytes = head.len() + header.key_bytes + header.value_bytes;
        let (window, stitch_bytes) = (Arc::clone(&self.plain.window), self.rules.stitch_bytes());
        let bytes = if size_bytes <= self.rules.small_stitch_bytes() {
            head.reserve_exact(size_bytes - head.len());
            self.copy(&mut head, size_bytes).await?;
            Bytes::from(head)
        } else if size_bytes > stitch_bytes
            && !self.is_rekeyed
            && let Some(mut long) = window.try_long_buffer(size_bytes)
        {
            tracing::trace!(reason = "a long record is put together by its source");
            head.clone_into(&mut long.buffer);
            self.copy(&mut long.buffer, size_bytes).await?;
            Bytes::from_owner(long)
        } else {
            let mut buffer = window.buffers.take(size_bytes.next_power_of_two().min(stitch_bytes));
            weight.heap_bytes += buffer.capacity() as u64;
            head.clone_into(&mut buffer);
            self.copy(&mut buffer, size_bytes.min(stitch_bytes)).await?;
            Bytes::from_owner(buffer)
        };
        let value_bytes_left = size_bytes - bytes.len();
        Ok(Some(Block::of_record(bytes, self.map, value_bytes_left)))
    }

    /// Appends the next bytes to `to` until it is `len` long.
    async fn copy(&mut self, to: &mut Vec<u8>, len: usize) -> Result<()> {
        while to.len() < len {
            self.fill().await?;
            let part_bytes = self.rest.len().min(len - to.len());
            to.extend_from_slice(&self.rest[..part_bytes]);
            self.rest.advance(part_bytes);
        }
        Ok(())
    }

    /// Makes sure that `rest` is not empty.
    async fn fill(&mut self) -> Result<()> {
        if self.rest.is_empty() {
            // Even an empty `Bytes` keeps its page allocated.
            self.rest = Bytes::new();
            let next = self.plain.next().await?;
            self.rest =
                next.ok_or_else(|| self.malformed("the records stop without an end marker"))?;
        }
        Ok(())
    }

    fn tag_bytes(&self) -> usize {
        if self.map.is_some() { 0 } else { RANK_BYTES }
    }

    fn key_bytes_max(&self) -> usize {
        match self.map {
            Some(_) => self.rules.limits.key_bytes_max as usize,
            None => self.rules.sort_key_bytes_max(),
        }
    }

    fn check_sizes(&self, map: u32, header: Header) -> Result<()> {
        let limits = &self.rules.limits;
        let size_bytes = (header.key_bytes + header.value_bytes) as u64;
        // A run's records have been checked, and may have gained a sort key since.
        let limit_bytes = match self.map {
            Some(_) => limits.record_bytes_max,
            None => self.rules.run_record_bytes_max(),
        };
        if size_bytes > limit_bytes {
            return Err(Error::RecordTooLarge {
                map,
                size_bytes,
                limit_bytes: limits.record_bytes_max,
            });
        }
        if header.key_bytes > self.key_bytes_max() {
            let size_bytes = header.key_bytes as u64;
            return Err(Error::KeyTooLarge { map, size_bytes, limit_bytes: limits.key_bytes_max });
        }
        Ok(())
    }

    fn malformed(&self, problem: &str) -> Error {
        let problem = format!("{problem}; check the job's map output codec");
        Error::Malformed { map: self.plain.map, problem }
    }
}
