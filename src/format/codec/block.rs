//! Hadoop's framing for snappy and LZ4 (`BlockCompressorStream`).
//!
//! ```text
//! stream = block* [ i32 0 ]    block = i32 plain length, chunk+    chunk = i32 length, bytes
//! ```
//!
//! A block has no size limit; a chunk fits the codec's buffer both compressed and plain. So the
//! unit of decoding is the chunk, and a decoder between chunks holds no memory.

use super::{Codec, FormatError, grow};

pub(super) struct BlockDecoder {
    codec: Codec,
    buffer_bytes: usize,
    /// Plain bytes of the open block that are still to be decoded. Zero between blocks.
    block_left_bytes: usize,
    /// The length of the chunk being gathered in `staging`.
    staged_chunk_bytes: Option<usize>,
    /// The part of a length field read so far.
    field: u32,
    field_bytes: usize,
}

impl BlockDecoder {
    pub fn new(codec: Codec, buffer_bytes: usize) -> Self {
        Self {
            codec,
            buffer_bytes,
            block_left_bytes: 0,
            staged_chunk_bytes: None,
            field: 0,
            field_bytes: 0,
        }
    }

    pub fn decode(
        &mut self,
        input: &mut &[u8],
        staging: &mut Vec<u8>,
        output: &mut Vec<u8>,
    ) -> Result<usize, FormatError> {
        loop {
            if let Some(chunk_bytes) = self.staged_chunk_bytes {
                let (piece, rest) = input.split_at(input.len().min(chunk_bytes - staging.len()));
                *input = rest;
                staging.extend_from_slice(piece);
                if staging.len() < chunk_bytes {
                    return Ok(0);
                }
                self.staged_chunk_bytes = None;
                let plain_bytes = self.decompress(staging, output);
                staging.clear();
                return plain_bytes;
            }
            let Some(len) = self.read_length(input) else {
                return Ok(0);
            };
            if self.block_left_bytes == 0 {
                // Zero ends a stream, and another may follow.
                self.block_left_bytes = len;
                continue;
            }
            self.check_fits(len)?;
            if let Some(chunk) = input.split_off(..len) {
                return self.decompress(chunk, output);
            }
            // Another decoder may have been dropped in mid-chunk.
            staging.clear();
            staging.reserve_exact(len.next_power_of_two().min(self.buffer_bytes));
            self.staged_chunk_bytes = Some(len);
        }
    }

    pub fn finish(&self) -> Result<(), FormatError> {
        if self.block_left_bytes > 0 || self.field_bytes > 0 {
            return Err(FormatError::Truncated(self.codec));
        }
        Ok(())
    }

    fn read_length(&mut self, input: &mut &[u8]) -> Option<usize> {
        while self.field_bytes < size_of::<u32>() {
            self.field = self.field << 8 | u32::from(*input.split_off_first()?);
            self.field_bytes += 1;
        }
        self.field_bytes = 0;
        Some(self.field as usize)
    }

    fn check_fits(&self, chunk_bytes: usize) -> Result<(), FormatError> {
        let Self { codec, buffer_bytes, .. } = *self;
        if chunk_bytes > buffer_bytes {
            return Err(FormatError::ChunkTooLarge { codec, chunk_bytes, buffer_bytes });
        }
        Ok(())
    }

    fn decompress(&mut self, chunk: &[u8], output: &mut Vec<u8>) -> Result<usize, FormatError> {
        let codec = self.codec;
        let room_bytes = self.block_left_bytes.min(self.buffer_bytes);
        let plain_bytes = if codec == Codec::Snappy {
            self.check_fits(
                snap::raw::decompress_len(chunk).map_err(|error| codec.corrupt(error))?,
            )?;
            grow(output, room_bytes, self.buffer_bytes);
            let result = snap::raw::Decoder::new().decompress(chunk, &mut output[..room_bytes]);
            result.map_err(|error| codec.corrupt(error))?
        } else {
            grow(output, room_bytes, self.buffer_bytes);
            let result = lz4_flex::block::decompress_into(chunk, &mut output[..room_bytes]);
            // An LZ4 chunk does not record its plain size, so it can only be seen to overflow.
            if let Err(lz4_flex::block::DecompressError::OutputTooSmall { expected, .. }) = result {
                self.check_fits(expected.min(self.block_left_bytes))?;
            }
            result.map_err(|error| codec.corrupt(error))?
        };
        if plain_bytes == 0 {
            return Err(codec.corrupt("an empty chunk"));
        }
        self.block_left_bytes -= plain_bytes;
        Ok(plain_bytes)
    }
}

/// Makes blocks of one chunk each, which fit the buffer of the Hadoop that will read them.
pub(super) struct BlockEncoder {
    /// `None` for LZ4.
    snappy: Option<Box<snap::raw::Encoder>>,
    chunk_bytes: usize,
}

/// The most plain bytes in a chunk: the buffer, less the overhead that Hadoop's codec allows for.
pub(super) fn plain_chunk_bytes(codec: Codec, buffer_bytes: usize) -> usize {
    match codec {
        Codec::Snappy => buffer_bytes - (buffer_bytes / 6 + 32),
        _ => buffer_bytes - (buffer_bytes / 255 + 16),
    }
}

impl BlockEncoder {
    pub fn new(codec: Codec, buffer_bytes: usize) -> Self {
        Self {
            snappy: (codec == Codec::Snappy).then(|| Box::new(snap::raw::Encoder::new())),
            chunk_bytes: plain_chunk_bytes(codec, buffer_bytes),
        }
    }

    /// Returns how much of `out` it has filled.
    pub fn compress(&mut self, plain: &[u8], out: &mut [u8]) -> usize {
        plain.chunks(self.chunk_bytes).fold(0, |filled, plain| {
            let (lengths, chunk) = out[filled..].split_at_mut(8);
            let chunk_bytes = match &mut self.snappy {
                Some(snappy) => snappy.compress(plain, chunk).ok(),
                None => lz4_flex::block::compress_into(plain, chunk).ok(),
            };
            let chunk_bytes = chunk_bytes.expect("there is room for the worst case");
            lengths[..4].copy_from_slice(&(plain.len() as u32).to_be_bytes());
            lengths[4..].copy_from_slice(&(chunk_bytes as u32).to_be_bytes());
            filled + 8 + chunk_bytes
        })
    }
}
