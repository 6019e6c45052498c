//! Holds what the engine has no room for in a record: the tails of very long keys, and a long line
//! that waits for its turn in a merge.
//!
//! The stash only grows. Its start is in memory, and the rest is in an unnamed file.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use parking_lot::{RwLock, RwLockWriteGuard};

use crate::io::Scratch;

const PIECE_BYTES: usize = 16 << 10;

pub(super) struct Stash {
    log: RwLock<Log>,
    /// The first error of a comparison or a print, which have no way to return one.
    failure: OnceLock<String>,
}

struct Log {
    memory: Vec<u8>,
    memory_bytes_max: usize,
    file: Option<BufWriter<File>>,
    /// `None` if there is no scratch space.
    dir: Option<PathBuf>,
    /// The file counts against this scratch space's limit.
    scratch: Arc<Scratch>,
    len: u64,
}

/// Appends one key tail or value to a stash, and holds its write lock meanwhile.
pub(super) struct Entry<'a> {
    log: RwLockWriteGuard<'a, Log>,
    start: u64,
    outcome: io::Result<()>,
}

impl Stash {
    pub fn new(memory_bytes: u64, dir: Option<PathBuf>, scratch: Arc<Scratch>) -> Self {
        let log = Log {
            memory: Vec::new(),
            memory_bytes_max: memory_bytes as usize,
            file: None,
            dir,
            scratch,
            len: 0,
        };
        Self { log: log.into(), failure: OnceLock::new() }
    }

    pub fn entry(&self) -> Entry<'_> {
        let log = self.log.write();
        Entry { start: log.len, log, outcome: Ok(()) }
    }

    /// Reads the start of `range` into `buffer`, advances `range`, and returns the bytes read.
    pub fn read<'a>(&self, range: &mut Range<u64>, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let len = (range.end - range.start).min(buffer.len() as u64) as usize;
        let (log, buffer) = (self.log.read(), &mut buffer[..len]);
        let in_memory = log.memory.get(range.start as usize..).unwrap_or_default();
        let (first, rest) = buffer.split_at_mut(len.min(in_memory.len()));
        first.copy_from_slice(&in_memory[..first.len()]);
        if let Some(file) = log.file.as_ref().filter(|_| !rest.is_empty()) {
            let offset = range.start + first.len() as u64 - log.memory.len() as u64;
            file.get_ref().read_exact_at(rest, offset)?;
        }
        range.start += len as u64;
        Ok(buffer)
    }

    /// The order of the bytes that two references stand for.
    pub fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        let (mut ranges, mut buffers) = ([a, b].map(range_of), [[0; PIECE_BYTES]; 2]);
        loop {
            let [a, b] = &mut buffers;
            let (a, b) =
                (self.read_or_note(&mut ranges[0], a), self.read_or_note(&mut ranges[1], b));
            if a != b || a.is_empty() {
                return a.cmp(b);
            }
        }
    }

    /// The bytes that a reference stands for.
    pub fn bytes(&self, reference: &[u8]) -> impl Iterator<Item = u8> {
        let mut range = range_of(reference);
        let piece = move || {
            let piece = self.read_or_note(&mut range, &mut [0; PIECE_BYTES]).to_vec();
            Some(piece).filter(|piece| !piece.is_empty())
        };
        std::iter::from_fn(piece).flatten()
    }

    /// Fails if a read failed during an earlier comparison or print.
    pub fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |cause| Err(anyhow!("reading a long line back from scratch: {cause}")))
    }

    fn read_or_note<'a>(&self, range: &mut Range<u64>, buffer: &'a mut [u8]) -> &'a [u8] {
        self.read(range, buffer)
            .inspect_err(|error| _ = self.failure.set(error.to_string()))
            .unwrap_or_default()
    }
}

/// Encodes a range of the stash as the reference that ends a long key.
pub(super) fn reference(range: Range<u64>) -> [u8; 16] {
    (u128::from(range.start) << 64 | u128::from(range.end)).to_le_bytes()
}

fn range_of(reference: &[u8]) -> Range<u64> {
    let both =
        u128::from_le_bytes(reference.try_into().expect("a long key ends with its reference"));
    (both >> 64) as u64..both as u64
}

impl Entry<'_> {
    /// Adds `bytes`, each XORed with `mask`.
    pub fn put(&mut self, bytes: &[u8], mask: u8) {
        for piece in bytes.chunks(PIECE_BYTES) {
            if self.outcome.is_ok() {
                self.outcome =
                    self.log.append(&Vec::from_iter(piece.iter().map(|byte| byte ^ mask)));
            }
        }
    }

    pub fn finish(mut self) -> Result<Range<u64>> {
        let outcome =
            self.outcome.and_then(|()| self.log.file.as_mut().map_or(Ok(()), Write::flush));
        outcome.map_err(|error| {
            anyhow!(
                "keeping a long line on scratch: {error} (see --memory, --scratch, --scratch-limit)"
            )
        })?;
        Ok(self.start..self.log.len)
    }
}

impl Log {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.len += bytes.len() as u64;
        let (first, rest) =
            bytes.split_at(bytes.len().min(self.memory_bytes_max - self.memory.len()));
        self.memory.extend_from_slice(first);
        if rest.is_empty() {
            return Ok(());
        }
        let dir = self.dir.as_ref().filter(|_| self.scratch.count_outside(rest.len() as u64));
        let dir = dir.ok_or_else(|| io::Error::other("no scratch space is left"))?;
        let file = match &mut self.file {
            Some(file) => file,
            None => self
                .file
                .insert(BufWriter::with_capacity(4 * PIECE_BYTES, tempfile::tempfile_in(dir)?)),
        };
        file.write_all(rest)
    }
}
