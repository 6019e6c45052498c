//! Turns records into the bytes of one output file, on any writer.

use std::io::Write;

use super::compressed::CompressedWriter;
use super::sequence::{self, SequenceWriter};
use super::text::{self, Dialect, LineFormat, TextWriter};
use super::{Formatter, OutputError, SinkOptions};
use crate::format::sequence::{BlockCompressor, header};
use crate::format::{Codec, Compression, Writable};

/// The format of the output, and the types of the records that the reducer emits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Format {
    /// Hadoop's `TextOutputFormat`: a line for each record, with nothing escaped.
    Text {
        /// How to print keys.
        key: Writable,
        /// How to print values.
        value: Writable,
        /// What stands between the two, unless one is [`Writable::Null`].
        separator: Vec<u8>,
        /// Compresses the whole file.
        codec: Codec,
    },
    /// A SequenceFile. Keys and values pass through unread, so they may be of any class.
    Sequence {
        /// The Java class of the keys.
        key_class: String,
        /// The Java class of the values.
        value_class: String,
        /// The codec that compresses each block.
        codec: Codec,
    },
}

impl Format {
    /// Text with a tab between key and value.
    pub fn text(key: Writable, value: Writable, codec: Codec) -> Self {
        Self::Text { key, value, separator: b"\t".to_vec(), codec }
    }

    /// The ending that Hadoop gives such a file's name.
    pub fn suffix(&self) -> &'static str {
        match self {
            Self::Text { codec, .. } => codec.suffix(),
            Self::Sequence { .. } => "",
        }
    }

    /// How the output is compressed.
    pub fn codec(&self) -> Codec {
        match *self {
            Self::Text { codec, .. } | Self::Sequence { codec, .. } => codec,
        }
    }

    /// A formatter whose output suits [`Sink::write_formatted`] for this format.
    pub fn formatter(&self) -> Formatter {
        Formatter(match self {
            Self::Text { key, value, separator, .. } => {
                Some(LineFormat::new(Dialect::File, *key, *value, separator))
            }
            Self::Sequence { .. } => None,
        })
    }

    /// The most memory that one [`Sink`] touches, codec included, whatever the records' size. A
    /// file adds [`PartFile::MEMORY_BYTES`](super::PartFile::MEMORY_BYTES), and an
    /// [executor](SinkOptions::executor) adds its `in_flight_bytes`.
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Text { .. } => text::MEMORY_BYTES + self.task_bytes(),
            Self::Sequence { .. } => sequence::BUFFER_BYTES + self.task_bytes(),
        }
    }

    /// The memory that compressing on one more thread takes. Zero if nothing is compressed.
    pub fn task_bytes(&self) -> usize {
        let compression = Compression::of(self.codec());
        match self {
            Self::Sequence { codec, .. } if *codec != Codec::None => {
                BlockCompressor::memory_bytes(compression)
            }
            _ => compression.memory_bytes(),
        }
    }
}

/// Writes one partition's records in large pieces, so `W` needs no buffer of its own.
///
/// The bytes depend only on the records, the format and the codec's buffer: not on which method
/// adds a record, on the size of chunks or on the threads that compress.
pub struct Sink<W: Write>(pub(in crate::reduce) Writer<W>);

pub(in crate::reduce) enum Writer<W: Write> {
    Text(Box<TextWriter<CompressedWriter<W>>>),
    Sequence(SequenceWriter<W>),
}

impl<W: Write> Sink<W> {
    /// Starts a file on `out`, with the default options.
    pub fn new(out: W, format: &Format) -> Result<Self, OutputError> {
        Self::with_options(out, format, &SinkOptions::default())
    }

    /// Starts a file on `out`.
    pub fn with_options(
        out: W,
        format: &Format,
        options: &SinkOptions,
    ) -> Result<Self, OutputError> {
        format.codec().check_built()?;
        let compression = Compression::with_buffer(format.codec(), options.codec_buffer_bytes)?;
        Ok(Self(match format {
            Format::Text { key, value, separator, .. } => {
                let out = CompressedWriter::new(out, compression, options)?;
                let line = LineFormat::new(Dialect::File, *key, *value, separator);
                Writer::Text(Box::new(TextWriter::new(out, line)))
            }
            Format::Sequence { key_class, value_class, codec } => {
                let header = header(key_class, value_class, *codec);
                Writer::Sequence(SequenceWriter::new(out, header, compression, options)?)
            }
        }))
    }

    /// Adds a serialized key and value. After an error the output is unusable.
    #[inline(always)]
    pub fn write(&mut self, key: &[u8], value: &[u8]) -> Result<(), OutputError> {
        match &mut self.0 {
            Writer::Text(text) => text.write(key, value),
            Writer::Sequence(sequence) => Ok(sequence.append(key, value)?),
        }
    }

    /// The same as [`Format::formatter`].
    pub fn formatter(&self) -> Formatter {
        Formatter(match &self.0 {
            Writer::Text(text) => Some(text.line.clone()),
            Writer::Sequence(_) => None,
        })
    }

    /// Adds any number of whole records that this format's [`Formatter`] has made.
    /// After an error the output is unusable.
    ///
    /// # Panics
    /// May panic if `records` is anything else.
    pub fn write_formatted(&mut self, records: &[u8]) -> Result<(), OutputError> {
        Ok(match &mut self.0 {
            Writer::Text(text) => text.write_lines(records),
            Writer::Sequence(sequence) => sequence.append_framed(records),
        }?)
    }

    /// Ends the file, flushes the writer and returns it.
    pub fn finish(self) -> Result<W, OutputError> {
        let mut out = match self.0 {
            Writer::Text(mut text) => {
                text.write_batch()?;
                text.out.finish()?
            }
            Writer::Sequence(sequence) => sequence.finish()?,
        };
        out.flush()?;
        Ok(out)
    }
}
