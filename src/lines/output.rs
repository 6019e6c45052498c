//! Where sorted lines go: stdout, a device or a pipe, or a file that is replaced as a whole.
//!
//! Invariant: until the commit, a file's old contents stay, and the new ones have no name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use nix::unistd::{AccessFlags, access};

use crate::io::Appender;

pub(super) enum Output {
    Stream(Box<dyn Write + Send>),
    File { new: AtomicWriteFile, writer: Appender },
}

impl Output {
    /// A file that exists keeps its mode, and a symbolic link to it stays one.
    pub fn open(path: &Path, may_use_ring: bool) -> io::Result<Self> {
        match path.metadata() {
            Ok(metadata) if !metadata.is_file() => {
                return Ok(Self::Stream(Box::new(File::options().write(true).open(path)?)));
            }
            // Check explicitly, because a rename would replace even a read-only file.
            Ok(_) => access(path, AccessFlags::W_OK)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
        let target =
            std::iter::successors(Some(path.to_owned()), follow).last().expect("there is a first");
        let new = AtomicWriteFile::open(&target)?;
        Ok(Self::File {
            writer: Appender::new(new.as_file().try_clone()?, target, may_use_ring),
            new,
        })
    }

    pub fn commit(self) -> io::Result<()> {
        match self {
            Self::Stream(mut stream) => stream.flush(),
            Self::File { new, writer } => writer.finish().and_then(|()| new.commit()),
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Stream(stream) => stream.write(bytes),
            Self::File { writer, .. } => writer.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
