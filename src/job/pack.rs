//! Turns `key<TAB>value` lines into a job directory.
//!
//! Invariant: maps are numbered in input order and sorted stably, so a reduce sees each key's
//! values in the order of their lines. Bytes are kept as they are, as in Hadoop's `Text`.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, bail};
use encoding_rs::{Encoding, UTF_8};

use super::create::NewJob;
use super::digest::Totals;
use super::sort::{SortBuffer, text_partition};
use super::units;
use crate::format::Writable;

pub struct Packer<'a> {
    job: &'a NewJob,
    partitions: u32,
    buffer: SortBuffer,
    buffer_bytes_max: u64,
    line_bytes_max: usize,
    record: Vec<u8>,
    maps: usize,
    totals: Totals,
    /// Lines without a tab.
    keys_alone: u64,
}

/// What a packer has written.
pub struct Packed {
    pub maps: usize,
    pub totals: Totals,
    /// Lines without a tab.
    pub keys_alone: u64,
}

impl<'a> Packer<'a> {
    /// `job` has `Text` keys and values. A line may take an eighth of the memory.
    pub fn new(job: &'a NewJob, partitions: u32, memory_bytes: u64) -> Self {
        let line_bytes_max = (memory_bytes / 8).min(1 << 30);
        Self {
            job,
            partitions,
            buffer: job.sort_buffer(),
            // The line, its serialized copy and its place in the buffer take the rest.
            buffer_bytes_max: memory_bytes - 3 * line_bytes_max,
            line_bytes_max: line_bytes_max as usize,
            record: Vec::new(),
            maps: 0,
            totals: Totals::default(),
            keys_alone: 0,
        }
    }

    pub fn add_lines(&mut self, input: impl Read) -> Result<()> {
        for_each_line(input, self.line_bytes_max, |line| self.add(line))
    }

    /// Writes the last map.
    pub fn finish(mut self) -> Result<Packed> {
        self.spill()?;
        Ok(Packed { maps: self.maps, totals: self.totals, keys_alone: self.keys_alone })
    }

    fn add(&mut self, line: &[u8]) -> Result<()> {
        let (key, value) = match memchr::memchr(b'\t', line) {
            Some(tab) => (&line[..tab], &line[tab + 1..]),
            None => {
                self.keys_alone += 1;
                (line, &[][..])
            }
        };
        self.record.clear();
        Writable::Text.serialize(key, &mut self.record);
        let key_bytes = self.record.len();
        Writable::Text.serialize(value, &mut self.record);
        let partition = text_partition(key, self.partitions);
        let (key, value) = self.record.split_at(key_bytes);
        self.totals.add(&[self.buffer.push(partition, key, value)]);
        if self.buffer.held_bytes() >= self.buffer_bytes_max {
            self.spill()?;
        }
        Ok(())
    }

    /// Writes the buffer as the next map. Even an empty input makes one map.
    fn spill(&mut self) -> Result<()> {
        if self.buffer.record_bytes() > 0 || self.maps == 0 {
            self.job.write_map(self.maps, &mut self.buffer)?;
            self.maps += 1;
            // A used buffer would keep the peak of its records beside the peak of its entries.
            self.buffer = self.job.sort_buffer();
        }
        Ok(())
    }
}

/// Calls `each` with every line that is not blank. Lines end at LF, CR or both, as in Hadoop.
fn for_each_line(
    mut input: impl Read,
    line_bytes_max: usize,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut start = Vec::new();
    input.by_ref().take(3).read_to_end(&mut start)?;
    let start = match Encoding::for_bom(&start) {
        Some((encoding, _)) if encoding != UTF_8 => {
            bail!(
                "it is {}; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`",
                encoding.name()
            )
        }
        Some((_, mark_bytes)) => &start[mark_bytes..],
        None => &start,
    };
    let mut input = BufReader::with_capacity(256 << 10, start.chain(input).chain(&b"\n"[..]));
    let mut line = Vec::new();
    let mut offset = 0;
    loop {
        let block = input.fill_buf()?;
        if block.is_empty() {
            return Ok(());
        }
        let end = memchr::memchr2(b'\n', b'\r', block);
        let piece = &block[..end.unwrap_or(block.len())];
        if line.len() + piece.len() > line_bytes_max {
            let limit = units::show_bytes(line_bytes_max as u64);
            bail!(
                "the line at byte {} is longer than {limit}; raise --memory",
                offset - line.len()
            );
        }
        line.extend_from_slice(piece);
        let consumed = piece.len() + usize::from(end.is_some());
        input.consume(consumed);
        offset += consumed;
        if end.is_some() {
            if !line.trim_ascii().is_empty() {
                each(&line)?;
            }
            line.clear();
        }
    }
}
