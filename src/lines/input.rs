//! One input file of lines: its kind and codec, and how it is read and decompressed.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::format::{Codec, DecodeReader, FormatError};
use crate::job::error::usage;

const COMPRESSED_BUFFER_BYTES: usize = 32 << 10;

/// Compressed formats that are refused, since their raw bytes would otherwise be sorted as lines.
/// Our LZ4 codec has Hadoop's framing, not that of the `lz4` tool.
const OTHER_SUFFIXES: [&str; 6] = [".xz", ".lz4", ".zip", ".7z", ".br", ".lzo"];

pub(super) struct InputFile {
    /// `None` is standard input.
    path: Option<PathBuf>,
    pub name: String,
    pub codec: Codec,
    /// `None` for a stream, such as a pipe.
    pub file: Option<RegularFile>,
    /// The size of the decoder state that the file's first bytes call for.
    first_state_bytes: usize,
    /// Bytes read so far, before decompression.
    pub read_bytes: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct RegularFile {
    pub size_bytes: u64,
    /// The device and the inode.
    id: (u64, u64),
}

/// How a command's inputs are opened.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    /// If false, each read reopens its file, so that any number of files can be read side by side.
    pub keeps_files_open: bool,
    /// Whether a decoder may have more state than the first of a file's streams needs.
    pub has_ample_memory: bool,
}

impl InputFile {
    /// Standard input counts only the first time that it is named.
    pub fn all(paths: &[PathBuf]) -> Result<Vec<Arc<Self>>> {
        let mut has_stdin = false;
        let is_new =
            |path: &&PathBuf| *path != Path::new("-") || !std::mem::replace(&mut has_stdin, true);
        paths.iter().filter(is_new).map(|path| Self::new(path).map(Arc::new)).collect()
    }

    fn new(path: &Path) -> Result<Self> {
        let mut input = Self {
            path: None,
            name: "standard input".into(),
            codec: Codec::None,
            file: None,
            first_state_bytes: 0,
            read_bytes: 0.into(),
        };
        if path == Path::new("-") {
            return Ok(input);
        }
        let name = path.display().to_string();
        let refused = |error: io::Error| usage!("{name}: {error}");
        let metadata = path.metadata().map_err(refused)?;
        if metadata.is_dir() {
            return Err(usage!("{name} is a directory; name the files in it"));
        }
        input.codec = codec_of(path)?;
        if metadata.is_file()
            && metadata.len() == 0
            && matches!(input.codec, Codec::Gzip | Codec::Zstd | Codec::Bzip2)
        {
            anyhow::bail!(
                "{name} is empty, so it is not a valid {} file; it has been cut short",
                input.codec
            );
        }
        let mut head = Vec::new();
        if metadata.is_file() {
            let head_bytes = if input.codec == Codec::None { 0 } else { 32 };
            File::open(path)
                .and_then(|file| file.take(head_bytes).read_to_end(&mut head))
                .map_err(refused)?;
            input.file = Some(RegularFile {
                size_bytes: metadata.len(),
                id: (metadata.dev(), metadata.ino()),
            });
        }
        Ok(Self {
            path: Some(path.into()),
            first_state_bytes: input.codec.state_bytes(&head),
            name,
            ..input
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.path.is_none() && io::stdin().is_terminal()
    }

    /// Whether the input can be read from any offset.
    pub fn is_seekable(&self) -> bool {
        self.file.is_some() && self.codec == Codec::None
    }

    /// The input's estimated size after decompression. `None` for a stream.
    pub fn expected_bytes(&self) -> Option<u64> {
        self.file.map(|file| file.size_bytes * if self.codec == Codec::None { 1 } else { 4 })
    }

    /// The memory needed to decompress the input: decoder state and buffers.
    pub fn decoder_bytes(&self, has_ample_memory: bool) -> u64 {
        let (codec, buffer_bytes) = (self.codec, Codec::BUFFER_BYTES);
        let buffers_bytes = codec.output_bytes(buffer_bytes) + codec.staging_bytes(buffer_bytes);
        let bytes = self.state_bytes(has_ample_memory) + buffers_bytes + COMPRESSED_BUFFER_BYTES;
        if codec == Codec::None { 0 } else { bytes as u64 }
    }

    fn state_bytes(&self, has_ample_memory: bool) -> usize {
        self.first_state_bytes.max(if has_ample_memory { self.codec.state_bytes(&[]) } else { 0 })
    }

    /// Reads the decompressed bytes from `offset` on. `offset` must be zero unless the input is
    /// seekable.
    pub fn open(
        self: &Arc<Self>,
        offset: u64,
        opening: Opening,
    ) -> io::Result<Box<dyn Read + Send + Sync>> {
        let stored = Stored {
            input: Arc::clone(self),
            file: None,
            offset,
            keeps_open: opening.keeps_files_open,
        };
        if self.codec == Codec::None {
            return Ok(Box::new(stored));
        }
        let stored = BufReader::with_capacity(COMPRESSED_BUFFER_BYTES, stored);
        let state_bytes = self.state_bytes(opening.has_ample_memory);
        Ok(Box::new(DecodeReader::new(stored, self.codec, Codec::BUFFER_BYTES, state_bytes)?))
    }

    fn open_file(&self) -> io::Result<File> {
        let Some(path) = &self.path else {
            return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
        };
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        match self.file {
            Some(before) if before.id != (metadata.dev(), metadata.ino()) => {
                Err(io::Error::other("it was replaced while it was being read"))
            }
            _ => Ok(file),
        }
    }
}

/// Rewords a read error in terms of files, and not of a Hadoop job.
pub(super) fn explain(error: io::Error) -> anyhow::Error {
    match error.downcast() {
        Ok(FormatError::Corrupt { codec, reason }) => {
            anyhow!("it is damaged, or not a {codec} file ({reason})")
        }
        Ok(FormatError::Truncated(codec)) => {
            anyhow!("its {codec} data ends early, so it has been cut short")
        }
        Ok(FormatError::StateTooLarge { codec, .. }) => {
            anyhow!(
                "a later {codec} stream in it needs more memory than its first; decompress it into a pipe"
            )
        }
        Ok(error) => error.into(),
        Err(error) => error.into(),
    }
}

/// The codec that a file's suffix names.
pub(super) fn codec_of(path: &Path) -> Result<Codec> {
    let name = path.to_string_lossy().to_ascii_lowercase();
    if let Some(suffix) = OTHER_SUFFIXES.iter().find(|&suffix| name.ends_with(suffix)) {
        return Err(usage!(
            "{}: {suffix} files are not supported; use a pipe, or .gz, .zst or .bz2",
            path.display()
        ));
    }
    let is_named = |codec: &Codec| *codec != Codec::None && name.ends_with(codec.suffix());
    Ok(Codec::ALL.into_iter().find(is_named).unwrap_or_default())
}

/// An input's bytes as they are stored.
struct Stored {
    input: Arc<InputFile>,
    file: Option<File>,
    offset: u64,
    keeps_open: bool,
}

impl Read for Stored {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.take().map_or_else(|| self.input.open_file(), Ok)?;
        let is_stream = self.input.file.is_none();
        let len = loop {
            match if is_stream { file.read(buffer) } else { file.read_at(buffer, self.offset) } {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // The parent process may have made a pipe non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    _ = poll(
                        &mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)],
                        PollTimeout::NONE,
                    );
                }
                result => break result?,
            }
        };
        self.file = (is_stream || self.keeps_open).then_some(file);
        self.offset += len as u64;
        self.input.read_bytes.fetch_add(len as u64, Relaxed);
        Ok(len)
    }
}
