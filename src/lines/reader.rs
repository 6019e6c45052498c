//! Splits a part of an input into lines.
//!
//! Invariant: a line that outgrows the buffer is gathered under one lock, so all readers together
//! hold at most one such line.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Error, Result, anyhow};
use encoding_rs::{Encoding, UTF_8};
use parking_lot::Mutex;

use super::input::{InputFile, Opening, explain};
use crate::job::runner::Observer;
use crate::job::units::show_bytes;
use crate::memory::release;

/// What is wrong with one line. The reader adds which line that is.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct BadLine(pub String);

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub terminator: u8,
    /// Whether lines are read for their fields, and not passed on. They then also end at CR or
    /// CRLF, and blank lines and a byte-order mark are dropped.
    pub is_lenient: bool,
}

/// What the readers of one command share.
pub(super) struct Readers {
    pub dialect: Dialect,
    pub opening: Opening,
    pub buffer_bytes: usize,
    pub line_bytes_max: usize,
    pub long_line: Mutex<()>,
    pub observer: Arc<dyn Observer>,
}

pub(super) struct Lines {
    pub input: Arc<InputFile>,
    readers: Arc<Readers>,
    start: u64,
    /// `None` before the first read, and after the last.
    source: Option<Box<dyn Read + Send + Sync>>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    place: Place,
}

/// Where a reader is, and which lines it passes on.
struct Place {
    /// The offset of the next line.
    offset: u64,
    /// No line that starts here or later is this reader's.
    end: u64,
    /// How many lines the reader has passed.
    lines: u64,
    /// Whether the reader is inside a line that started in the previous part, and must skip it.
    is_in_line: bool,
    /// If the next line is a header to drop: the fingerprint that it should have.
    header: Option<u32>,
    has_other_header: bool,
    is_after_cr: bool,
    is_lenient: bool,
}

impl Place {
    /// Moves past a line and its `terminator`, and returns whether it is data.
    #[inline(always)]
    fn pass(&mut self, line: &[u8], terminator: u8) -> bool {
        self.offset += line.len() as u64 + 1;
        if self.is_lenient {
            let completes_crlf = self.is_after_cr && line.is_empty() && terminator == b'\n';
            self.is_after_cr = terminator == b'\r';
            if completes_crlf {
                return false;
            }
        }
        if std::mem::take(&mut self.is_in_line) {
            return false;
        }
        self.lines += 1;
        let is_blank = self.is_lenient && line.iter().all(u8::is_ascii_whitespace);
        if let Some(expected) = self.header.take_if(|_| !is_blank) {
            self.has_other_header = fingerprint(line) != expected;
            return false;
        }
        !is_blank
    }
}

/// A header's hash. It ignores a byte-order mark and surrounding whitespace, which depend on how
/// the file was saved.
#[cold]
fn fingerprint(header: &[u8]) -> u32 {
    crc32fast::hash(header.strip_prefix("\u{feff}".as_bytes()).unwrap_or(header).trim_ascii())
}

impl Lines {
    /// The lines of `input` that start in `range`. Nothing is opened yet.
    pub fn new(input: &Arc<InputFile>, range: Range<u64>, readers: &Arc<Readers>) -> Self {
        let place = Place {
            // The byte before tells whether a line starts here.
            offset: range.start.saturating_sub(1),
            end: range.end,
            lines: 0,
            is_in_line: range.start > 0,
            header: None,
            has_other_header: false,
            is_after_cr: false,
            is_lenient: readers.dialect.is_lenient,
        };
        let (input, readers) = (Arc::clone(input), Arc::clone(readers));
        Self {
            input,
            readers,
            start: range.start,
            source: None,
            buffer: Vec::new(),
            unread: 0..0,
            place,
        }
    }

    /// Removes the header line from each input. The first header is given to `keep`.
    pub fn take_headers<'a>(
        all: impl Iterator<Item = &'a mut Self>,
        mut keep: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut header = None;
        for lines in all.filter(|lines| lines.start == 0) {
            lines.place.header = header;
            while header.is_none() {
                let take = |line: &[u8]| {
                    header = Some(fingerprint(line));
                    keep(line).map(|()| false)
                };
                if !lines.read_some(take)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Gives `each` the next lines, as many as one read brings or until it returns false. Returns
    /// false if there were none left.
    #[inline]
    pub fn read_some(&mut self, mut each: impl FnMut(&[u8]) -> Result<bool>) -> Result<bool> {
        if self.place.offset >= self.place.end {
            if std::mem::take(&mut self.place.has_other_header) {
                let name = &self.input.name;
                self.readers.observer.warn(&format!("the first line of {name} is dropped as a header, but differs from the first file's"));
            }
            (self.source, self.buffer) = (None, Vec::new());
            return Ok(false);
        }
        self.split(&mut each).map(|()| true).map_err(|error| self.locate(error))
    }

    #[inline(always)]
    fn split(&mut self, each: &mut impl FnMut(&[u8]) -> Result<bool>) -> Result<()> {
        let (bytes, [first, second]) = (&self.buffer[self.unread.clone()], self.terminators());
        let mut start = 0;
        for end in memchr::memchr2_iter(first, second, bytes) {
            let line = &bytes[std::mem::replace(&mut start, end + 1)..end];
            if self.place.pass(line, bytes[end]) && !each(line)?
                || self.place.offset >= self.place.end
            {
                break;
            }
        }
        self.unread.start += start;
        if start > 0 { Ok(()) } else { self.refill(each) }
    }

    fn terminators(&self) -> [u8; 2] {
        match self.readers.dialect {
            Dialect { terminator: b'\n', is_lenient: true } => [b'\n', b'\r'],
            Dialect { terminator, .. } => [terminator; 2],
        }
    }

    /// Reads on, when the buffer has no whole line.
    #[inline(never)]
    fn refill(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<bool>) -> Result<()> {
        if self.source.is_none() {
            return self.open();
        }
        if self.place.is_in_line {
            self.place.offset += std::mem::take(&mut self.unread).len() as u64;
        }
        if self.unread.len() == self.buffer.len() {
            return self.long_line(each);
        }
        if self.read()? == 0 {
            let line = &self.buffer[self.unread.clone()];
            self.place.end = 0;
            if !line.is_empty() && self.place.pass(line, 0) {
                each(line)?;
            }
        }
        Ok(())
    }

    fn read(&mut self) -> Result<usize> {
        self.buffer.copy_within(self.unread.clone(), 0);
        let kept_bytes = self.unread.len();
        let len = self.source.as_mut().expect("it is open").read(&mut self.buffer[kept_bytes..]);
        let len = len.map_err(explain).with_context(|| self.input.name.clone())?;
        self.unread = 0..kept_bytes + len;
        Ok(len)
    }

    fn open(&mut self) -> Result<()> {
        let name = self.input.name.clone();
        self.source =
            Some(self.input.open(self.place.offset, self.readers.opening).context(name.clone())?);
        self.buffer = vec![0; self.readers.buffer_bytes];
        if self.start > 0 {
            return Ok(());
        }
        while self.unread.len() < 4
            && !self.buffer[self.unread.clone()].contains(&b'\n')
            && self.read()? > 0
        {}
        let head = &self.buffer[self.unread.clone()];
        let problem = match (Encoding::for_bom(head), head) {
            (Some((encoding, mark_bytes)), _) if encoding == UTF_8 && self.place.is_lenient => {
                (self.unread.start, self.place.offset) = (mark_bytes, mark_bytes as u64);
                return Ok(());
            }
            (Some((encoding, _)), _) if encoding != UTF_8 => {
                let problem = format!(
                    "{name} is {}; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`",
                    encoding.name()
                );
                if self.place.is_lenient {
                    return Err(anyhow!(problem));
                }
                problem
            }
            (Some(_), _) => format!(
                "{name} starts with a byte-order mark, which stays a part of its first line"
            ),
            (
                _,
                [0x1f, 0x8b, 8, ..]
                | [0x28, 0xb5, 0x2f, 0xfd, ..]
                | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..],
            ) => {
                format!(
                    "{name} looks compressed, but only a name that ends in .gz, .zst or .bz2 is decompressed"
                )
            }
            _ => return Ok(()),
        };
        self.readers.observer.warn(&problem);
        Ok(())
    }

    #[cold]
    fn long_line(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<bool>) -> Result<()> {
        let (readers, [first, second]) = (Arc::clone(&self.readers), self.terminators());
        let (_turn, mut line) = (readers.long_line.lock(), Vec::new());
        let terminator = loop {
            let bytes = &self.buffer[self.unread.clone()];
            let end = memchr::memchr2(first, second, bytes);
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            if line.len() + piece.len() > readers.line_bytes_max {
                self.place.lines += 1;
                let limit = show_bytes(readers.line_bytes_max as u64);
                return Err(BadLine(format!(
                    "it is longer than {limit}, an eighth of the memory; raise --memory"
                ))
                .into());
            }
            line.extend_from_slice(piece);
            self.unread.start += piece.len();
            if let Some(end) = end {
                self.unread.start += 1;
                break bytes[end];
            }
            if self.read()? == 0 {
                self.place.end = 0;
                break 0;
            }
        };
        if self.place.pass(&line, terminator) {
            each(&line)?;
        }
        release(line);
        Ok(())
    }

    /// Adds the file name and line number to a [`BadLine`]. The lines of earlier parts are counted
    /// only now, by reading them again.
    #[cold]
    fn locate(&self, error: Error) -> Error {
        if !error.is::<BadLine>() {
            return error;
        }
        let mut before = Self::new(&self.input, 0..self.start, &self.readers);
        loop {
            match before.read_some(|_| Ok(true)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(earlier) => return earlier,
            }
        }
        error.context(format!(
            "{}, line {}",
            self.input.name,
            before.place.lines + self.place.lines
        ))
    }
}
