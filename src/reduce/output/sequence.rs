//! Writes a SequenceFile, and compresses its blocks on all cores.
//!
//! Invariant: the positions of sync markers and blocks depend only on the records' lengths, not on
//! how the records are passed in. A record that is larger than a block is never copied.

use std::io::{self, BufWriter, Write};

use super::SinkOptions;
use super::pipeline::{Task, TaskQueue};
use crate::format::sequence::{
    self, BLOCK_BYTES, BlockCompressor, LENGTHS_BYTES, SYNC_INTERVAL_BYTES, Sync,
};
use crate::format::{Codec, Compression};

/// The write buffer for single records. It is smaller than the distance between sync markers, so
/// the large writes between two markers bypass it.
pub const BUFFER_BYTES: usize = 64 << 10;

pub struct SequenceWriter<W: Write> {
    out: BufWriter<W>,
    /// `None` once the header has been written.
    header: Option<Vec<u8>>,
    sync: Sync,
    body: Body,
}

enum Body {
    Plain { since_sync_bytes: usize },
    Blocks(Box<TaskQueue<SequenceBlock>>),
}

struct SequenceBlock {
    framed: Vec<u8>,
    compressor: BlockCompressor,
}

impl Task for SequenceBlock {
    fn run(&mut self) -> io::Result<()> {
        self.compressor.compress(&self.framed)
    }
}

/// Writes each block that it is given, and empties it.
fn deliver<'a>(
    sync: &'a Sync,
    out: &'a mut impl Write,
) -> impl FnMut(&mut SequenceBlock) -> io::Result<()> + 'a {
    move |block| {
        block.framed.clear();
        out.write_all(sync)?;
        out.write_all(block.compressor.block())
    }
}

impl<W: Write> SequenceWriter<W> {
    /// `header` is from [`sequence::header`].
    pub fn new(
        out: W,
        header: Vec<u8>,
        compression: Compression,
        options: &SinkOptions,
    ) -> io::Result<Self> {
        let new_block = move || {
            let compressor = BlockCompressor::new(compression)?;
            Ok(SequenceBlock { framed: Vec::with_capacity(BLOCK_BYTES), compressor })
        };
        let body = match compression.codec() {
            Codec::None => Body::Plain { since_sync_bytes: header.len() + size_of::<Sync>() - 4 },
            _ => {
                let block_bytes = BlockCompressor::memory_bytes(compression);
                Body::Blocks(Box::new(options.pipeline(block_bytes, new_block)?))
            }
        };
        let out = BufWriter::with_capacity(BUFFER_BYTES, out);
        Ok(Self { out, header: Some(header), sync: Sync::default(), body })
    }

    /// Adds a serialized key and value.
    pub fn append(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let parts = [&sequence::lengths(key, value)?, key, value];
        let framed_bytes = LENGTHS_BYTES + key.len() + value.len();
        self.write_header(key, value)?;
        let Self { out, sync, body, .. } = self;
        match body {
            Body::Plain { since_sync_bytes } => {
                if *since_sync_bytes >= SYNC_INTERVAL_BYTES {
                    *since_sync_bytes = 0;
                    out.write_all(sync)?;
                }
                *since_sync_bytes += framed_bytes;
                parts.iter().try_for_each(|part| out.write_all(part))
            }
            Body::Blocks(blocks) => {
                let held_bytes = blocks.open.framed.len();
                if held_bytes > 0 && held_bytes + framed_bytes > BLOCK_BYTES {
                    blocks.submit(deliver(sync, out))?;
                }
                if framed_bytes > BLOCK_BYTES {
                    blocks.drain(deliver(sync, out))?;
                    out.write_all(sync)?;
                    return blocks.open.compressor.write_alone([key, value], out);
                }
                parts.iter().for_each(|part| blocks.open.framed.extend_from_slice(part));
                Ok(())
            }
        }
    }

    /// Adds whole framed records. A record that may start the file, follow a sync marker or open a
    /// block goes through [`append`](Self::append); the others are copied in bulk.
    pub fn append_framed(&mut self, mut records: &[u8]) -> io::Result<()> {
        while let Some([key, value]) = sequence::take_record(&mut records) {
            self.append(key, value)?;
            let mut run_bytes = 0;
            match &mut self.body {
                Body::Plain { since_sync_bytes } => {
                    let room_bytes = SYNC_INTERVAL_BYTES.saturating_sub(*since_sync_bytes);
                    while run_bytes < room_bytes.min(records.len()) {
                        run_bytes += sequence::framed_bytes(&records[run_bytes..]);
                    }
                    *since_sync_bytes += run_bytes;
                    self.out.write_all(&records[..run_bytes])?;
                }
                Body::Blocks(blocks) => {
                    let room_bytes = BLOCK_BYTES - blocks.open.framed.len();
                    if records.len() <= room_bytes {
                        run_bytes = records.len();
                    }
                    while run_bytes < records.len() {
                        match run_bytes + sequence::framed_bytes(&records[run_bytes..]) {
                            end if end <= room_bytes => run_bytes = end,
                            _ => break,
                        }
                    }
                    blocks.open.framed.extend_from_slice(&records[..run_bytes]);
                }
            }
            records = &records[run_bytes..];
        }
        assert!(records.is_empty(), "a chunk holds whole records");
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.write_header(&[], &[])?;
        if let Body::Blocks(blocks) = &mut self.body {
            let deliver = deliver(&self.sync, &mut self.out);
            match blocks.open.framed.is_empty() {
                true => blocks.drain(deliver)?,
                false => blocks.flush(deliver)?,
            }
        }
        Ok(self.out.into_inner()?)
    }

    /// Does nothing after the first call.
    #[inline]
    fn write_header(&mut self, first_key: &[u8], first_value: &[u8]) -> io::Result<()> {
        let Some(header) = self.header.take() else { return Ok(()) };
        self.sync = sequence::sync(&header, first_key, first_value);
        self.out.write_all(&header)?;
        self.out.write_all(&self.sync[4..])
    }
}
