//! Decodes zlib, gzip, bzip2 and Zstandard streams, any number of them back to back.
//!
//! Invariant: a codec library sees the whole of a stream's header only after we have checked the
//! memory that the header asks for. The library's state is freed at the end of each stream, and its
//! large allocations go back to the kernel.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use super::{Codec, FormatError, Step, bzip2, grow};

pub(super) const OUTPUT_BYTES: usize = 64 << 10;

/// The longest header that declares a stream's memory: Zstandard's.
const HEAD_BYTES_MAX: usize = 18;
/// The 32 KiB window and the Huffman tables.
const INFLATE_BYTES: usize = 64 << 10;
/// A gzip header may carry a name, a comment and an extra field of 64 KiB each.
const GZIP_HEADER_BYTES: usize = 3 * (64 << 10);
const GZIP_FEED_BYTES: usize = 16 << 10;
/// Zstandard's memory besides the window: the context and three blocks of 128 KiB.
const ZSTD_BYTES: usize = 640 << 10;
/// The largest window that RFC 8878 asks decoders to support.
const ZSTD_WINDOW_BYTES_USUAL: usize = 8 << 20;

pub(super) fn state_bytes(codec: Codec, head: &[u8]) -> usize {
    let is_skippable_frame = matches!(head, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]);
    match declared_state_bytes(codec, head) {
        Some(state_bytes) if !is_skippable_frame => state_bytes,
        _ if codec == Codec::Zstd => ZSTD_BYTES + ZSTD_WINDOW_BYTES_USUAL,
        declared => declared.unwrap_or(bzip2_state_bytes(9)),
    }
}

/// `None` if `head` is too short to tell. A wrong magic number is left for the library to refuse.
fn declared_state_bytes(codec: Codec, head: &[u8]) -> Option<usize> {
    match codec {
        Codec::Bzip2 => match head.first_chunk()? {
            [b'B', b'Z', b'h', level @ b'1'..=b'9'] => Some(bzip2_state_bytes(level - b'0')),
            _ => Some(bzip2_state_bytes(0)),
        },
        Codec::Zstd => Some(ZSTD_BYTES.saturating_add(zstd_window_bytes(head)?)),
        Codec::Gzip => Some(INFLATE_BYTES + GZIP_HEADER_BYTES + GZIP_FEED_BYTES),
        _ => Some(INFLATE_BYTES),
    }
}

/// The figure in bzip2's manual: four bytes for each byte of a block, and the tables.
fn bzip2_state_bytes(level: u8) -> usize {
    100_000 + 4 * 100_000 * usize::from(level)
}

/// RFC 8878, section 3.1.1.1.
fn zstd_window_bytes(head: &[u8]) -> Option<usize> {
    let ([0x28, 0xb5, 0x2f, 0xfd, descriptor], rest) = head.split_first_chunk()? else {
        return Some(0);
    };
    let is_single_segment = descriptor & 0x20 != 0;
    let window_bytes = if is_single_segment {
        // The window is the content, whose size follows the dictionary id.
        let id_bytes = [0, 1, 2, 4][usize::from(descriptor & 3)];
        let size = rest.get(id_bytes..id_bytes + (1 << (descriptor >> 6)))?;
        let bias = if size.len() == 2 { 256 } else { 0 };
        size.iter().rfold(0, |size, &byte| size << 8 | u64::from(byte)) + bias
    } else {
        let window = rest.first()?;
        let base = 1u64 << (10 + (window >> 3));
        base + base / 8 * u64::from(window & 7)
    };
    Some(window_bytes.try_into().unwrap_or(usize::MAX))
}

pub(super) struct StreamDecoder {
    codec: Codec,
    state_bytes: usize,
    /// `None` between streams.
    library: Option<Library>,
    /// The start of the stream, until it has told us how much memory it needs.
    unchecked_head: Option<Vec<u8>>,
}

impl StreamDecoder {
    pub fn new(codec: Codec, state_bytes: usize) -> Self {
        Self { codec, state_bytes, library: None, unchecked_head: Some(Vec::new()) }
    }

    pub fn decode(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
    ) -> Result<usize, FormatError> {
        let codec = self.codec;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::OutOfMemory => FormatError::OutOfMemory(codec),
            _ => codec.corrupt(error),
        };
        while self.library.is_some() || !input.is_empty() {
            self.check_head(input)?;
            let library = match &mut self.library {
                Some(library) => library,
                none => none.insert(Library::new(codec).map_err(failed)?),
            };
            grow(output, OUTPUT_BYTES, OUTPUT_BYTES);
            let step = library.step(input, &mut output[..OUTPUT_BYTES]).map_err(failed)?;
            *input = &input[step.read_bytes..];
            if step.is_end {
                *self = Self::new(codec, self.state_bytes);
            }
            if step.written_bytes > 0 || input.is_empty() {
                return Ok(step.written_bytes);
            }
            if step.read_bytes == 0 && !step.is_end {
                return Err(codec.corrupt("the decoder makes no progress"));
            }
        }
        Ok(0)
    }

    pub fn finish(&self) -> Result<(), FormatError> {
        match self.library {
            Some(_) => Err(FormatError::Truncated(self.codec)),
            None => Ok(()),
        }
    }

    /// Fails if the stream's header asks for too much memory. While the header is incomplete, all
    /// of `input` belongs to it and the library consumes it all, so no byte is added to `head`
    /// twice.
    fn check_head(&mut self, input: &[u8]) -> Result<(), FormatError> {
        let Self { codec, state_bytes, .. } = *self;
        let Some(head) = &mut self.unchecked_head else {
            return Ok(());
        };
        head.extend(input.iter().take(HEAD_BYTES_MAX));
        match declared_state_bytes(codec, head) {
            Some(needed_bytes) if needed_bytes > state_bytes => {
                return Err(FormatError::StateTooLarge { codec, needed_bytes, state_bytes });
            }
            Some(_) => self.unchecked_head = None,
            None => {}
        }
        Ok(())
    }
}

/// The state of one stream, in the crate that decodes it.
enum Library {
    Zlib(Box<flate2::Decompress>),
    Gzip(Box<flate2::bufread::GzDecoder<GzipInput>>),
    Bzip2(bzip2::Decoder),
    #[cfg(feature = "zstd")]
    Zstd(super::zstd::Decoder),
}

impl Library {
    fn new(codec: Codec) -> io::Result<Self> {
        Ok(match codec {
            Codec::Zlib => Self::Zlib(Box::new(flate2::Decompress::new(true))),
            Codec::Gzip => {
                Self::Gzip(Box::new(flate2::bufread::GzDecoder::new(GzipInput::default())))
            }
            Codec::Bzip2 => Self::Bzip2(bzip2::Decoder::default()),
            #[cfg(feature = "zstd")]
            Codec::Zstd => Self::Zstd(super::zstd::Decoder::new()?),
            _ => unreachable!("Decoder::new admits only the stream codecs of this build"),
        })
    }

    fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        match self {
            Self::Zlib(zlib) => {
                let (read, written) = (zlib.total_in(), zlib.total_out());
                let status = zlib.decompress(input, output, flate2::FlushDecompress::None)?;
                Ok(Step {
                    read_bytes: (zlib.total_in() - read) as usize,
                    written_bytes: (zlib.total_out() - written) as usize,
                    is_end: status == flate2::Status::StreamEnd,
                })
            }
            Self::Gzip(gzip) => {
                let offered = &input[..input.len().min(GZIP_FEED_BYTES)];
                let GzipInput(feed) = gzip.get_mut();
                feed.clear();
                feed.reserve_exact(offered.len());
                feed.extend(offered);
                let written = match gzip.read(output) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                    result => Some(result?),
                };
                Ok(Step {
                    read_bytes: offered.len() - gzip.get_ref().0.len(),
                    written_bytes: written.unwrap_or(0),
                    is_end: written == Some(0),
                })
            }
            Self::Bzip2(bzip2) => bzip2.step(input, output),
            #[cfg(feature = "zstd")]
            Self::Zstd(zstd) => zstd.step(input, output),
        }
    }
}

/// The input of flate2's gzip decoder, which must own its reader. When empty, it returns
/// `WouldBlock` instead of end of file.
#[derive(Default)]
struct GzipInput(VecDeque<u8>);

impl Read for GzipInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.0.read(buffer)
    }
}

impl BufRead for GzipInput {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.0.is_empty() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.0.fill_buf()
    }

    fn consume(&mut self, bytes: usize) {
        self.0.consume(bytes);
    }
}
