//! Hadoop's SequenceFile, plain or block-compressed.
//!
//! ```text
//! header = "SEQ" 6, key class, value class, compressed, by block, [codec class], i32 0, marker
//! plain  = { [sync] record }*      record = i32 key and value length, i32 key length, key, value
//! block  = { sync, VInt records, part(key lengths), part(keys), part(value lengths), part(values) }*
//! part   = VInt length, one codec stream          sync = i32 -1, marker
//! ```
//!
//! For both kinds of file, the writer takes records framed as in a plain file.

use std::io::{self, Write};

use super::{Codec, Compression, StreamCompressor, Writable, vint};

/// Hadoop's distance between the syncs of a plain file.
pub const SYNC_INTERVAL_BYTES: usize = 100 << 10;
/// The most framed bytes in a block of several records: Hadoop's `io.seqfile.compress.blocksize`.
pub const BLOCK_BYTES: usize = 1_000_000;
pub const LENGTHS_BYTES: usize = 8;

/// A sync: the `i32` -1, then the file's 16-byte marker.
pub type Sync = [u8; 20];

/// All of the header but the marker.
pub fn header(key_class: &str, value_class: &str, codec: Codec) -> Vec<u8> {
    let mut header = b"SEQ\x06".to_vec();
    Writable::Text.serialize(key_class.as_bytes(), &mut header);
    Writable::Text.serialize(value_class.as_bytes(), &mut header);
    header.extend([u8::from(codec != Codec::None); 2]);
    if let Some(class) = codec.class_name() {
        Writable::Text.serialize(class.as_bytes(), &mut header);
    }
    let metadata_pairs = 0i32;
    header.extend(metadata_pairs.to_be_bytes());
    header
}

/// Makes the file's sync. Hadoop's marker is random. Ours is derived from the first record, so the
/// same input gives the same bytes, yet a file stored in another file's values has a different
/// marker.
pub fn sync(header: &[u8], first_key: &[u8], first_value: &[u8]) -> Sync {
    let mut sync = [0xff; 20];
    let mut checksum = crc32fast::Hasher::new();
    for word in sync[4..].as_chunks_mut().0 {
        for bytes in [header, first_key, first_value] {
            checksum.update(bytes);
        }
        *word = checksum.clone().finalize().to_be_bytes();
    }
    sync
}

/// The frame that goes before a key and its value.
#[inline(always)]
pub fn lengths(key: &[u8], value: &[u8]) -> io::Result<[u8; LENGTHS_BYTES]> {
    let Ok(record_bytes) = i32::try_from(key.len() + value.len()) else {
        let message = "a SequenceFile cannot hold a record of 2 GiB or more";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    };
    Ok(((record_bytes as u64) << 32 | key.len() as u64).to_be_bytes())
}

/// The length of the first of some framed records, with its frame.
#[inline(always)]
pub fn framed_bytes(records: &[u8]) -> usize {
    LENGTHS_BYTES + u32::from_be_bytes(*records.first_chunk().expect("a whole record")) as usize
}

/// Takes the first of some framed records, and returns its key and value.
#[inline(always)]
pub fn take_record<'a>(records: &mut &'a [u8]) -> Option<[&'a [u8]; 2]> {
    let key_bytes = u32::from_be_bytes(*records.get(4..)?.first_chunk()?) as usize;
    let record = records.split_off(..framed_bytes(records)).expect("a whole record");
    Some(record[LENGTHS_BYTES..].split_at(key_bytes).into())
}

/// Compresses blocks, each without its sync, reusing the same buffers.
pub struct BlockCompressor {
    streams: StreamCompressor,
    column: Vec<u8>,
    block: Vec<u8>,
}

impl BlockCompressor {
    /// The most memory that a compressor takes, including one block's framed records.
    pub fn memory_bytes(compression: Compression) -> usize {
        // The streams are compressed straight from `column`, so no buffer for a plain piece is
        // needed.
        let streams_bytes = compression.memory_bytes() - compression.piece_bytes();
        2 * BLOCK_BYTES + Compression::bound_bytes(BLOCK_BYTES) + streams_bytes
    }

    pub fn new(compression: Compression) -> io::Result<Self> {
        Ok(Self {
            streams: StreamCompressor::new(compression)?,
            column: Vec::with_capacity(BLOCK_BYTES),
            block: Vec::with_capacity(Compression::bound_bytes(BLOCK_BYTES)),
        })
    }

    /// Makes a block of framed records, up to [`BLOCK_BYTES`] of them.
    pub fn compress(&mut self, framed: &[u8]) -> io::Result<()> {
        let records = || {
            let mut rest = framed;
            std::iter::from_fn(move || take_record(&mut rest))
        };
        self.block.clear();
        vint::encode(records().count() as i64, &mut self.block);
        for side in 0..2 {
            records().for_each(|record| vint::encode(record[side].len() as i64, &mut self.column));
            self.end_part()?;
            records().for_each(|record| self.column.extend_from_slice(record[side]));
            self.end_part()?;
        }
        Ok(())
    }

    /// What [`compress`](Self::compress) last made.
    pub fn block(&self) -> &[u8] {
        &self.block
    }

    /// Writes a block of one record of any size. Nothing is held: each part is compressed twice,
    /// first only to learn its length.
    pub fn write_alone(&mut self, record: [&[u8]; 2], out: &mut impl Write) -> io::Result<()> {
        out.write_all(&encoded(1))?;
        for field in record {
            for part in [&encoded(field.len()), field] {
                let mut length = Length(0);
                self.streams.compress(part, &mut length)?;
                out.write_all(&encoded(length.0))?;
                self.streams.compress(part, out)?;
            }
        }
        Ok(())
    }

    fn end_part(&mut self) -> io::Result<()> {
        let start = self.block.len();
        self.streams.compress(&self.column, &mut self.block)?;
        self.column.clear();
        self.block.splice(start..start, encoded(self.block.len() - start));
        Ok(())
    }
}

fn encoded(number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    vint::encode(number as i64, &mut bytes);
    bytes
}

/// Counts bytes and drops them.
struct Length(usize);

impl Write for Length {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
