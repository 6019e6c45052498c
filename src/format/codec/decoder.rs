//! One push-style decoder for every codec. The caller owns the buffers, so it can count and share
//! them.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use super::block::BlockDecoder;
use super::stream::StreamDecoder;
use super::{Codec, FormatError};

/// Decompresses bytes as they arrive, in pieces of any size. Streams may be concatenated.
pub struct Decoder(Kind);

enum Kind {
    Block(BlockDecoder),
    Stream(StreamDecoder),
}

impl Decoder {
    /// A decoder that refuses chunks larger than `buffer_bytes` (usually [`Codec::BUFFER_BYTES`])
    /// and streams that need more heap than `state_bytes` (see [`Codec::state_bytes`]).
    /// Allocates nothing until input arrives.
    ///
    /// # Panics
    /// On [`Codec::None`].
    pub fn new(codec: Codec, buffer_bytes: usize, state_bytes: usize) -> Result<Self, FormatError> {
        codec.check_built()?;
        Ok(Self(match codec {
            Codec::None => panic!("plain data needs no decoder"),
            Codec::Snappy | Codec::Lz4 => Kind::Block(BlockDecoder::new(codec, buffer_bytes)),
            _ => Kind::Stream(StreamDecoder::new(codec, state_bytes)),
        }))
    }

    /// Consumes from the front of `input`, writes plain bytes to `output[..n]` and returns `n`.
    ///
    /// Zero means that all of `input` is consumed and nothing more can be had without new input.
    /// Call until then, with empty input too: a stream codec may be holding plain bytes.
    ///
    /// `output` grows up to [`Codec::output_bytes`] and is never shrunk or zeroed again. A snappy
    /// or LZ4 chunk that is not whole in `input` is gathered in `staging`. Decoders may share
    /// `staging`, if the caller switches decoders only after a call that returned more than zero,
    /// or never returns to the first.
    pub fn decode(
        &mut self,
        input: &mut &[u8],
        staging: &mut Vec<u8>,
        output: &mut Vec<u8>,
    ) -> Result<usize, FormatError> {
        match &mut self.0 {
            Kind::Block(decoder) => decoder.decode(input, staging, output),
            Kind::Stream(decoder) => decoder.decode(input, output),
        }
    }

    /// Fails if the input so far ends inside a block or stream.
    pub fn finish(&self) -> Result<(), FormatError> {
        match &self.0 {
            Kind::Block(decoder) => decoder.finish(),
            Kind::Stream(decoder) => decoder.finish(),
        }
    }
}

/// Reads the plain bytes of a compressed source. With [`Codec::None`] it passes them through.
///
/// Errors in the data are [`io::ErrorKind::InvalidData`] around a [`FormatError`].
pub struct DecodeReader<R> {
    source: R,
    decoder: Option<Decoder>,
    staging: Vec<u8>,
    output: Vec<u8>,
    unread: Range<usize>,
}

impl<R: BufRead> DecodeReader<R> {
    /// Takes the limits of [`Decoder::new`].
    pub fn new(
        source: R,
        codec: Codec,
        buffer_bytes: usize,
        state_bytes: usize,
    ) -> Result<Self, FormatError> {
        let decoder =
            (codec != Codec::None).then(|| Decoder::new(codec, buffer_bytes, state_bytes));
        Ok(Self {
            source,
            decoder: decoder.transpose()?,
            staging: Vec::new(),
            output: Vec::new(),
            unread: 0..0,
        })
    }
}

impl<R: BufRead> BufRead for DecodeReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Some(decoder) = &mut self.decoder else {
            return self.source.fill_buf();
        };
        while self.unread.is_empty() {
            let mut input = self.source.fill_buf()?;
            let offered_bytes = input.len();
            self.unread = 0..decoder.decode(&mut input, &mut self.staging, &mut self.output)?;
            let read_bytes = offered_bytes - input.len();
            self.source.consume(read_bytes);
            if offered_bytes == 0 && self.unread.is_empty() {
                decoder.finish()?;
                break;
            }
        }
        Ok(&self.output[self.unread.clone()])
    }

    fn consume(&mut self, bytes: usize) {
        match self.decoder {
            Some(_) => self.unread.start += bytes,
            None => self.source.consume(bytes),
        }
    }
}

impl<R: BufRead> Read for DecodeReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(buffer)?;
        self.consume(bytes);
        Ok(bytes)
    }
}
