//! Prints records as lines, for `TextOutputFormat` and for a Streaming reducer's stdin.
//!
//! Invariant: between calls the batch is shorter than [`BATCH_BYTES`]. A long field passes through
//! in pieces, so memory does not depend on the size of a record.

use std::io::{self, Write};

use super::OutputError;
use crate::format::{FormatError, Writable, print_hex};

/// The size of a batch: small enough to stay in cache, and that of Hadoop Streaming's own buffer.
pub const BATCH_BYTES: usize = 128 << 10;
/// Room for a full batch and one more piece, which hex makes three times as long.
pub const MEMORY_BYTES: usize = BATCH_BYTES + 4 * PIECE_BYTES;
const PIECE_BYTES: usize = 16 << 10;

/// Hadoop has two ways to print a record.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    /// `BytesWritable` is hex. A `NullWritable` is left out, with the separator.
    File,
    /// `BytesWritable` is raw. A `NullWritable` is `(null)`.
    Streaming,
}

/// How a record becomes a line.
#[derive(Debug, Clone)]
pub struct LineFormat {
    dialect: Dialect,
    key: Writable,
    value: Writable,
    separator: Vec<u8>,
    has_newline: bool,
}

impl LineFormat {
    pub fn new(dialect: Dialect, key: Writable, value: Writable, separator: &[u8]) -> Self {
        let omitted = [key, value].map(|kind| dialect == Dialect::File && kind == Writable::Null);
        Self {
            dialect,
            key,
            value,
            separator: if omitted.contains(&true) { Vec::new() } else { separator.to_vec() },
            has_newline: omitted.contains(&false),
        }
    }

    /// Appends the line of a serialized key and value.
    #[inline(always)]
    pub fn append(&self, key: &[u8], value: &[u8], out: &mut Vec<u8>) -> Result<(), FormatError> {
        self.print(self.key, key, out)?;
        self.end_key(out);
        self.print(self.value, value, out)?;
        self.end_line(out);
        Ok(())
    }

    /// See [`Formatter::bytes_max`](super::Formatter::bytes_max).
    pub fn bytes_max(&self, records: usize, bytes: usize) -> usize {
        // The longest printed number is a double such as -1.7976931348623157E308.
        let printed = |kind| if matches!(kind, Writable::Text | Writable::Bytes) { 0 } else { 24 };
        let growth = if [self.key, self.value].contains(&Writable::Bytes) { 3 } else { 1 };
        growth * bytes
            + records * (printed(self.key) + self.separator.len() + printed(self.value) + 1)
    }

    #[inline(always)]
    fn print(&self, kind: Writable, field: &[u8], out: &mut Vec<u8>) -> Result<(), FormatError> {
        match (kind, self.dialect) {
            (Writable::Text, _) => out.extend_from_slice(payload(Writable::Text, field)?),
            (Writable::Bytes, Dialect::Streaming) => {
                out.extend_from_slice(payload(Writable::Bytes, field)?)
            }
            (Writable::Null, Dialect::Streaming) => {
                out.extend_from_slice(payload(Writable::Null, field).map(|_| b"(null)")?)
            }
            _ => kind.print(field, out)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn end_key(&self, out: &mut Vec<u8>) {
        match self.separator[..] {
            [byte] => out.push(byte),
            _ => out.extend_from_slice(&self.separator),
        }
    }

    #[inline(always)]
    fn end_line(&self, out: &mut Vec<u8>) {
        if self.has_newline {
            out.push(b'\n');
        }
    }
}

#[inline(always)]
fn payload(kind: Writable, field: &[u8]) -> Result<&[u8], FormatError> {
    kind.payload(field).ok_or_else(|| kind.malformed(field))
}

/// Gathers lines into large writes.
pub struct TextWriter<W> {
    pub out: W,
    pub line: LineFormat,
    batch: Vec<u8>,
}

impl<W: Write> TextWriter<W> {
    pub fn new(out: W, line: LineFormat) -> Self {
        Self { out, line, batch: Vec::new() }
    }

    pub fn separator(&self) -> &[u8] {
        &self.line.separator
    }

    /// Prints a serialized key and value.
    #[inline(always)]
    pub fn write(&mut self, key: &[u8], value: &[u8]) -> Result<(), OutputError> {
        if key.len() + value.len() > PIECE_BYTES {
            return self.write_long(key, value);
        }
        self.line.append(key, value, &mut self.batch)?;
        Ok(self.write_if_full()?)
    }

    /// Adds whole lines. More than a piece of them bypasses the batch.
    pub fn write_lines(&mut self, lines: &[u8]) -> io::Result<()> {
        if lines.len() <= PIECE_BYTES {
            return self.push(lines);
        }
        self.write_batch()?;
        self.out.write_all(lines)
    }

    /// Adds bytes to the open line as they are.
    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > PIECE_BYTES {
            return self.push_long(bytes);
        }
        self.batch.extend_from_slice(bytes);
        self.write_if_full()
    }

    #[inline(always)]
    pub fn end_key(&mut self) {
        self.line.end_key(&mut self.batch);
    }

    #[inline(always)]
    pub fn end_line(&mut self) -> io::Result<()> {
        self.line.end_line(&mut self.batch);
        self.write_if_full()
    }

    /// Hands the batch to the writer.
    #[cold]
    pub fn write_batch(&mut self) -> io::Result<()> {
        self.out.write_all(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    #[cold]
    fn write_long(&mut self, key: &[u8], value: &[u8]) -> Result<(), OutputError> {
        self.print_in_pieces(self.line.key, key)?;
        self.end_key();
        self.print_in_pieces(self.line.value, value)?;
        Ok(self.end_line()?)
    }

    fn print_in_pieces(&mut self, kind: Writable, field: &[u8]) -> Result<(), OutputError> {
        match (kind, self.line.dialect) {
            (Writable::Bytes, Dialect::File) => self.push_hex(payload(kind, field)?)?,
            (Writable::Text | Writable::Bytes, _) => self.push(payload(kind, field)?)?,
            _ => self.line.print(kind, field, &mut self.batch)?,
        }
        Ok(())
    }

    #[cold]
    fn push_long(&mut self, bytes: &[u8]) -> io::Result<()> {
        bytes.chunks(PIECE_BYTES).try_for_each(|piece| self.push(piece))
    }

    fn push_hex(&mut self, bytes: &[u8]) -> io::Result<()> {
        for (number, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            if number > 0 {
                self.batch.push(b' ');
            }
            print_hex(piece, &mut self.batch);
            self.write_if_full()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn write_if_full(&mut self) -> io::Result<()> {
        if self.batch.len() < BATCH_BYTES {
            return Ok(());
        }
        self.write_batch()
    }
}
