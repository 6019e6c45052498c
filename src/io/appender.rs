//! Writes a new file sequentially and asynchronously, with no thread of its own.
//!
//! Output must be synced before it is committed. Through the page cache that is a copy in the
//! kernel and then one long wait; direct writes on a ring cost almost no CPU and overlap with the
//! reducer. A file smaller than one buffer makes no ring.
//!
//! Invariant: only full buffers are written directly, so each direct write is aligned. A short or
//! failed write is repeated through the page cache, which gives the real error if there is one.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit};

use super::DiskFile;
use super::operation::Transfer;
use super::ring::{InFlight, Ring};

const BUFFER_BYTES: usize = 512 << 10;
const BUFFERS: usize = 8;
/// Enough for common devices. If a device needs more, the write fails and is repeated buffered.
const ALIGN_BYTES: usize = 4096;
/// How far the file's length is set ahead of the writes, since the kernel serializes direct writes
/// that extend a file. The extra part is a hole, so it uses no disk space.
const AHEAD_BYTES: u64 = 64 << 20;

pub(crate) struct Appender {
    file: Arc<DiskFile>,
    filling: Buffer,
    /// The file offset at which `filling` will be written.
    offset: u64,
    /// The length that was set ahead of the writes, or 0 if none was.
    length_bytes: u64,
    mode: Mode,
}

enum Mode {
    /// Direct I/O and a ring will be tried once a buffer is full.
    Untried,
    Ring(Box<Ring<Write>>),
    /// The ring is refused, as in a default container. One blocking direct write at a time still
    /// beats the page cache.
    Direct,
    Plain,
}

struct Write {
    file: Arc<DiskFile>,
    offset: u64,
    buffer: Buffer,
}

impl InFlight for Write {
    fn transfer(&mut self) -> Transfer<'_> {
        let Self { file, offset, buffer } = self;
        Transfer { file, offset: *offset, buffer: buffer.filled(), is_write: true }
    }

    fn abandon(self) {
        std::mem::forget(self);
    }
}

impl Appender {
    /// The most memory that the buffers take.
    pub const MEMORY_BYTES: usize = BUFFERS * (BUFFER_BYTES + ALIGN_BYTES);

    /// `file` is empty. Without `may_use_ring`, it is written with plain calls through the page
    /// cache.
    pub fn new(file: File, path: PathBuf, may_use_ring: bool) -> Self {
        Self {
            file: Arc::new(DiskFile::buffered(file, path)),
            filling: Buffer::new(),
            offset: 0,
            length_bytes: 0,
            mode: if may_use_ring { Mode::Untried } else { Mode::Plain },
        }
    }

    /// Takes a prefix of `bytes` and returns its length. An error may come from an earlier write,
    /// and leaves the file unusable.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.filling.filled().len() == BUFFER_BYTES {
            self.write_buffer()?;
        }
        Ok(self.filling.fill(bytes))
    }

    /// Returns once every byte is on the disk.
    pub fn finish(mut self) -> io::Result<()> {
        self.become_plain()?;
        let (file, tail) = (&self.file.file, self.filling.filled());
        if self.length_bytes > 0 {
            file.set_len(self.offset + tail.len() as u64)?;
        }
        file.write_all_at(tail, self.offset)?;
        file.sync_all()
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        if let Mode::Untried = self.mode {
            let file = Arc::get_mut(&mut self.file).expect("nothing is in flight");
            self.mode = match file.make_direct(BUFFER_BYTES).map(|()| Ring::for_any_thread(BUFFERS))
            {
                Ok(Ok(ring)) => Mode::Ring(Box::new(ring)),
                Ok(Err(_)) => Mode::Direct,
                Err(_) => Mode::Plain,
            };
        }
        let (file, offset) = (Arc::clone(&self.file), self.offset);
        self.offset += BUFFER_BYTES as u64;
        if let Mode::Direct = self.mode {
            if file.file.write_all_at(self.filling.filled(), offset).is_ok() {
                self.filling.clear();
                return Ok(());
            }
            self.become_plain()?;
        }
        let Mode::Ring(ring) = &mut self.mode else {
            file.file.write_all_at(self.filling.filled(), offset)?;
            self.filling.clear();
            let (fd, flags) = (file.file.as_raw_fd(), libc::SYNC_FILE_RANGE_WRITE);
            // SAFETY: the call takes no pointer. It only starts the writeback that `finish` awaits.
            unsafe { libc::sync_file_range(fd, offset as _, BUFFER_BYTES as _, flags) };
            return Ok(());
        };
        if self.offset > self.length_bytes {
            // Exceeding `RLIMIT_FSIZE` raises a signal. If `set_len` fails, writes are just slower.
            let (limit_bytes, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
            self.length_bytes = (self.offset + AHEAD_BYTES).min(limit_bytes);
            _ = file.file.set_len(self.length_bytes);
        }
        ring.push(Write { file, offset, buffer: std::mem::take(&mut self.filling) });
        let mut wanted = 0;
        let (mut write, result) = loop {
            ring.submit_and_wait(wanted)?;
            match ring.pop() {
                Some(completed) => break completed,
                None if ring.in_flight() < BUFFERS => {
                    self.filling = Buffer::new();
                    return Ok(());
                }
                None => wanted = 1,
            }
        };
        if result.ok() != Some(BUFFER_BYTES) {
            self.become_plain()?;
            self.file.file.write_all_at(write.buffer.filled(), write.offset)?;
        }
        write.buffer.clear();
        self.filling = write.buffer;
        Ok(())
    }

    /// Completes the writes in flight. All later writes go through the page cache.
    fn become_plain(&mut self) -> io::Result<()> {
        let mut mode = std::mem::replace(&mut self.mode, Mode::Plain);
        if let Mode::Untried | Mode::Plain = mode {
            return Ok(());
        }
        let mut incomplete = Vec::new();
        while let Mode::Ring(ring) = &mut mode
            && ring.in_flight() > 0
        {
            ring.submit_and_wait(1)?;
            let completed = ring.pop().filter(|(_, result)| !matches!(result, Ok(BUFFER_BYTES)));
            incomplete.extend(completed.map(|(write, _)| write));
        }
        let file = &self.file.file;
        fcntl(file, FcntlArg::F_SETFL(OFlag::empty()))?;
        incomplete.iter_mut().try_for_each(|it| file.write_all_at(it.buffer.filled(), it.offset))
    }
}

impl Drop for Appender {
    /// Waits for the kernel to be done with the buffers, which would otherwise be leaked.
    fn drop(&mut self) {
        if let Mode::Ring(ring) = &mut self.mode {
            while ring.in_flight() > 0 && ring.submit_and_wait(1).is_ok() {
                ring.pop();
            }
        }
    }
}

/// [`BUFFER_BYTES`] at an aligned address, touched only as far as they are filled.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    padding_bytes: usize,
}

impl Buffer {
    fn new() -> Self {
        let mut bytes = Vec::<u8>::with_capacity(BUFFER_BYTES + ALIGN_BYTES);
        let padding_bytes = bytes.as_ptr().align_offset(ALIGN_BYTES);
        bytes.resize(padding_bytes, 0);
        Self { bytes, padding_bytes }
    }

    fn filled(&mut self) -> &mut [u8] {
        &mut self.bytes[self.padding_bytes..]
    }

    fn fill(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(BUFFER_BYTES - self.filled().len());
        self.bytes.extend_from_slice(&bytes[..taken]);
        taken
    }

    fn clear(&mut self) {
        self.bytes.truncate(self.padding_bytes);
    }
}
