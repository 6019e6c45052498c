//! Writes `file.out` and its index as a map task does. Sorting is left to the caller.

use std::io::{self, Write};

use super::{Codec, Encoder, IndexEntry, ifile, index};

/// Small records are gathered to this size, at which checksums and codecs run at full speed.
const BATCH_BYTES: usize = 64 << 10;

/// Writes the partitions of one map output, in order.
///
/// With [`Codec::None`] the bytes are exactly Hadoop's. After an error the output is unusable.
pub struct MapOutputWriter<W: Write> {
    out: W,
    codec: Codec,
    entries: Vec<IndexEntry>,
    /// The open partition's index entry, not counting the bytes still in `batch`.
    entry: IndexEntry,
    batch: Vec<u8>,
    encoder: Option<Encoder<Vec<u8>>>,
    checksum: crc32fast::Hasher,
}

impl<W: Write> MapOutputWriter<W> {
    /// Starts partition 0 of a `file.out`.
    pub fn new(out: W, codec: Codec) -> Self {
        Self {
            out,
            codec,
            entries: Vec::new(),
            entry: IndexEntry { offset: 0, raw_bytes: 0, stored_bytes: 0 },
            batch: Vec::new(),
            encoder: None,
            checksum: crc32fast::Hasher::new(),
        }
    }

    /// Adds a serialized key and value to the open partition.
    pub fn append(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        if i32::try_from(key.len().max(value.len())).is_err() {
            let message = "a map output cannot hold a key or value of 2 GiB or more";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        ifile::encode_header(key.len(), value.len(), &mut self.batch);
        for piece in key.chunks(BATCH_BYTES).chain(value.chunks(BATCH_BYTES)) {
            self.batch.extend_from_slice(piece);
            self.write_if_full()?;
        }
        self.write_if_full()
    }

    /// Closes the open partition, which may be empty, and starts the next.
    pub fn end_partition(&mut self) -> io::Result<IndexEntry> {
        self.batch.extend(ifile::END);
        self.write_batch(true)?;
        let checksum = std::mem::take(&mut self.checksum).finalize().to_be_bytes();
        self.out.write_all(&checksum)?;
        self.entry.stored_bytes += checksum.len() as u64;

        let entry = self.entry;
        self.entries.push(entry);
        let offset = entry.offset + entry.stored_bytes;
        self.entry = IndexEntry { offset, raw_bytes: 0, stored_bytes: 0 };
        Ok(entry)
    }

    /// Flushes the writer and returns it, with the contents of `file.out.index`.
    ///
    /// # Panics
    /// If records were appended after the last [`end_partition`](Self::end_partition).
    pub fn finish(mut self) -> io::Result<(W, Vec<u8>)> {
        assert!(
            self.batch.is_empty() && self.entry.raw_bytes == 0,
            "the last partition was not ended"
        );
        self.out.flush()?;
        Ok((self.out, index::encode(&self.entries)))
    }

    fn write_if_full(&mut self) -> io::Result<()> {
        if self.batch.len() < BATCH_BYTES {
            return Ok(());
        }
        self.write_batch(false)
    }

    fn write_batch(&mut self, is_last: bool) -> io::Result<()> {
        self.entry.raw_bytes += self.batch.len() as u64;
        if self.codec != Codec::None {
            self.compress_batch(is_last)?;
        }
        self.entry.stored_bytes += self.batch.len() as u64;
        self.checksum.update(&self.batch);
        self.out.write_all(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    /// Passes the batch to the encoder, and replaces it with the compressed bytes that are ready.
    fn compress_batch(&mut self, is_last: bool) -> io::Result<()> {
        let mut encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None => Encoder::new(Vec::new(), self.codec)?,
        };
        encoder.write_all(&self.batch)?;
        self.batch.clear();
        if is_last {
            self.batch.append(&mut encoder.finish()?);
        } else {
            self.batch.append(encoder.get_mut());
            self.encoder = Some(encoder);
        }
        Ok(())
    }
}
