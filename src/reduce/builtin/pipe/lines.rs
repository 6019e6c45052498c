//! Makes records of a Streaming reducer's stdout.
//!
//! Invariant: the result does not depend on where reads happen to end. Lines pass through in
//! pieces, so with text output their length has no limit.

use std::io::{self, Read, Write};

use memchr::memmem::Finder;

use super::{Pipe, PipeError};
use crate::format::vint;
use crate::reduce::builtin::ReducerError;
use crate::reduce::output::{OutputError, Sink, Writer};

const READ_BYTES: usize = 128 << 10;
/// Two read buffers.
pub const MEMORY_BYTES: usize = 2 * READ_BYTES;

/// Takes lines in pieces.
pub trait LineHandler {
    /// Takes part of a line. Returns how many trailing bytes to pass again with the next part.
    fn piece(&mut self, bytes: &[u8]) -> Result<usize, ReducerError>;

    /// Takes the rest of a line, without its ending.
    fn end(&mut self, bytes: &[u8]) -> Result<(), ReducerError>;
}

/// Hadoop's `LineReader`: a line ends at `\n`, `\r` or `\r\n`, or with the stream.
#[derive(Default)]
pub struct LineReader {
    buffer: Vec<u8>,
    /// Bytes at the front of `buffer` that the handler wants again.
    kept_bytes: usize,
    filled_bytes: usize,
    is_in_line: bool,
    is_after_cr: bool,
}

impl LineReader {
    /// Reads once. False at the end of the stream.
    pub fn fill(&mut self, mut source: impl Read) -> io::Result<bool> {
        let room = self.kept_bytes + READ_BYTES;
        if self.buffer.len() < room {
            self.buffer.resize(room, 0);
        }
        let read_bytes = source.read(&mut self.buffer[self.kept_bytes..])?;
        self.filled_bytes = self.kept_bytes + read_bytes;
        Ok(read_bytes > 0)
    }

    /// Hands over what the last [`fill`](Self::fill) read.
    pub fn drain(&mut self, handler: &mut impl LineHandler) -> Result<(), ReducerError> {
        let bytes = &self.buffer[..self.filled_bytes];
        if self.filled_bytes == self.kept_bytes {
            return if self.is_in_line { handler.end(bytes) } else { Ok(()) };
        }
        let mut start = 0;
        for at in memchr::memchr2_iter(b'\n', b'\r', bytes) {
            let completes_crlf = self.is_after_cr && at == start && bytes[at] == b'\n';
            if !completes_crlf {
                handler.end(&bytes[start..at])?;
            }
            self.is_after_cr = bytes[at] == b'\r';
            start = at + 1;
        }
        self.is_in_line = start < bytes.len();
        self.is_after_cr &= !self.is_in_line;
        self.kept_bytes = handler.piece(&bytes[start..])?;
        self.buffer.copy_within(self.filled_bytes - self.kept_bytes..self.filled_bytes, 0);
        Ok(())
    }
}

/// Splits each line into key and value as `TextOutputReader` does, and writes the record.
pub struct LineSplitter<'a, W: Write> {
    /// `None` drops the output.
    writer: Option<&'a mut Writer<W>>,
    separator: Finder<'a>,
    key_fields: usize,
    /// Separators still to come before the value. Zero once the value has begun.
    separators_left: usize,
    /// Whether the output is text with the same separator. If so, a line that has all its key
    /// fields is copied unchanged.
    is_verbatim: bool,
    /// The open line's key and value, for a SequenceFile.
    gathered: [Vec<u8>; 2],
}

impl<'a, W: Write> LineSplitter<'a, W> {
    pub fn new(sink: Option<&'a mut Sink<W>>, separator: &'a [u8], key_fields: usize) -> Self {
        let writer = sink.map(|sink| &mut sink.0);
        Self {
            is_verbatim: matches!(&writer, Some(Writer::Text(text)) if text.separator() == separator),
            writer,
            separator: Finder::new(separator),
            key_fields,
            separators_left: key_fields,
            gathered: Default::default(),
        }
    }

    /// Scans the first bytes directly: most keys are short, and a vector search is slow to start.
    #[inline(always)]
    fn has_separator(&self, bytes: &[u8]) -> bool {
        let is_near = |byte| bytes.iter().take(16).any(|&other| other == byte);
        matches!(*self.separator.needle(), [byte] if is_near(byte))
            || self.separator.find(bytes).is_some()
    }

    fn split_and_end(&mut self, bytes: &[u8]) -> Result<(), ReducerError> {
        let rest = self.take_key_fields(bytes)?;
        self.push(rest)?;
        if self.separators_left > 0 {
            // Too few fields: the whole line is the key, and the value is empty.
            self.end_key();
        }
        Ok(self.end_record().map_err(OutputError::from)?)
    }

    /// Writes `bytes` up to the last separator that belongs to the key, and returns the rest.
    #[inline]
    fn take_key_fields<'b>(&mut self, mut bytes: &'b [u8]) -> Result<&'b [u8], ReducerError> {
        while self.separators_left > 0
            && let Some(at) = self.separator.find(bytes)
        {
            let after = at + self.separator.needle().len();
            if self.separators_left == 1 {
                self.push(&bytes[..at])?;
                self.end_key();
            } else {
                self.push(&bytes[..after])?;
                self.separators_left -= 1;
            }
            bytes = &bytes[after..];
        }
        Ok(bytes)
    }

    #[inline]
    fn push(&mut self, bytes: &[u8]) -> Result<(), ReducerError> {
        match &mut self.writer {
            Some(Writer::Text(text)) => text.push(bytes).map_err(OutputError::from)?,
            Some(Writer::Sequence(_)) => {
                let [key, value] = &mut self.gathered;
                if key.len() + value.len() + bytes.len() > Pipe::SEQUENCE_LINE_BYTES_MAX {
                    return Err(PipeError::LineTooLong.into());
                }
                if self.separators_left > 0 { key } else { value }.extend_from_slice(bytes);
            }
            None => {}
        }
        Ok(())
    }

    #[inline]
    fn end_key(&mut self) {
        self.separators_left = 0;
        if let Some(Writer::Text(text)) = &mut self.writer {
            text.end_key();
        }
    }

    #[inline]
    fn end_record(&mut self) -> io::Result<()> {
        self.separators_left = self.key_fields;
        match &mut self.writer {
            Some(Writer::Text(text)) => text.end_line(),
            Some(Writer::Sequence(sequence)) => {
                for field in &mut self.gathered {
                    // Serialize as a `Text` in place: append the length, then rotate it to the
                    // front.
                    let len = field.len();
                    vint::encode(len as i64, field);
                    field.rotate_left(len);
                }
                sequence.append(&self.gathered[0], &self.gathered[1])?;
                self.gathered.iter_mut().for_each(Vec::clear);
                Ok(())
            }
            None => Ok(()),
        }
    }
}

impl<W: Write> LineHandler for LineSplitter<'_, W> {
    fn piece(&mut self, bytes: &[u8]) -> Result<usize, ReducerError> {
        let rest = self.take_key_fields(bytes)?;
        // The end of the piece may be the start of a separator.
        let kept_bytes = match self.separators_left {
            0 => 0,
            _ => rest.len().min(self.separator.needle().len() - 1),
        };
        self.push(&rest[..rest.len() - kept_bytes])?;
        Ok(kept_bytes)
    }

    #[inline(always)]
    fn end(&mut self, bytes: &[u8]) -> Result<(), ReducerError> {
        if self.is_verbatim
            && self.separators_left == 1
            && self.has_separator(bytes)
            && let Some(Writer::Text(text)) = &mut self.writer
        {
            self.separators_left = self.key_fields;
            text.push(bytes).map_err(OutputError::from)?;
            return Ok(text.end_line().map_err(OutputError::from)?);
        }
        self.split_and_end(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{Codec, Writable};
    use crate::reduce::output::Format;

    fn convert(stdout: &str, read_bytes: usize, format: &Format) -> Vec<u8> {
        let mut sink = Sink::new(Vec::new(), format).unwrap();
        let mut records = LineSplitter::new(Some(&mut sink), b"::", 2);
        let mut reader = LineReader::default();
        for read in stdout.as_bytes().chunks(read_bytes).chain([&[][..]]) {
            reader.fill(read).unwrap();
            reader.drain(&mut records).unwrap();
        }
        sink.finish().unwrap()
    }

    #[test]
    fn records_do_not_depend_on_where_reads_end() {
        let stdout = "a::b::c::d\r\n\n\re:::f::\rg::h\n\r\r\nlast:";
        let records = [
            ("a::b", "c::d"),
            ("", ""),
            ("", ""),
            ("e:::f", ""),
            ("g::h", ""),
            ("", ""),
            ("", ""),
            ("last:", ""),
        ];
        let class = Writable::Text.class_name().to_owned();
        let sequence =
            Format::Sequence { key_class: class.clone(), value_class: class, codec: Codec::None };
        for format in [
            Format::text(Writable::Text, Writable::Text, Codec::None),
            Format::Text {
                key: Writable::Text,
                value: Writable::Text,
                separator: b"::".to_vec(),
                codec: Codec::None,
            },
            sequence,
        ] {
            let mut expected = Sink::new(Vec::new(), &format).unwrap();
            for (key, value) in records {
                let [key, value] =
                    [key, value].map(|text| [&[text.len() as u8], text.as_bytes()].concat());
                expected.write(&key, &value).unwrap();
            }
            let expected = expected.finish().unwrap();
            for read_bytes in 1..=stdout.len() {
                assert_eq!(convert(stdout, read_bytes, &format), expected, "{read_bytes}");
            }
        }
    }
}
