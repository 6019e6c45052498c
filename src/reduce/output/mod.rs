//! Where a reducer's records go: a [`Sink`] formats them, and an [`OutputDir`] commits the files.
//!
//! ```
//! use ringmerge::format::{Codec, Writable};
//! use ringmerge::reduce::output::{Format, OutputDir, Partitions, Sink};
//!
//! # let temp = tempfile::tempdir()?;
//! # let path = temp.path().join("out");
//! let format = Format::text(Writable::Text, Writable::Int, Codec::None);
//! let dir = OutputDir::create(&path, Partitions::All(1), "part-r", format.suffix())?;
//! let mut sink = Sink::new(dir.part(0)?, &format)?;
//! sink.write(b"\x05apple", &7i32.to_be_bytes())?;
//! sink.finish()?.finish()?;
//! dir.commit()?;
//! assert_eq!(std::fs::read(path.join("part-r-00000"))?, b"apple\t7\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod attempt;
mod commit;
mod compressed;
mod formatter;
mod options;
mod pipeline;
mod sequence;
mod sink;
pub(super) mod text;

use std::io;
use std::path::{Path, PathBuf};

pub use commit::{OutputDir, PartFile, Partitions};
pub use formatter::Formatter;
pub use options::SinkOptions;
pub use pipeline::Executor;
pub(super) use sink::Writer;
pub use sink::{Format, Sink};

use crate::format::FormatError;

/// Why output could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutputError {
    /// The directory holds output already.
    #[error("{} already exists; remove it or choose another output directory", .0.display())]
    Exists(PathBuf),
    /// Two of a run's files have the same name.
    #[error("{} was written twice; put the partition's number in the names of a reducer's files", .0.display())]
    WrittenTwice(PathBuf),
    /// The file system refused an operation.
    #[error("cannot {action} {}: {error}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// The path that it was tried on.
        path: PathBuf,
        /// The system's answer.
        error: io::Error,
    },
    /// A sink's writer failed. A closed stdout is [`io::ErrorKind::BrokenPipe`].
    #[error("cannot write the output: {0}")]
    Write(io::Error),
    /// A key or value is not of the type that it is to be printed as, or the codec cannot be used.
    #[error(transparent)]
    Format(#[from] FormatError),
}

impl From<io::Error> for OutputError {
    /// Unwraps the error of a [`PartFile`], so that its path is kept.
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Write)
    }
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> OutputError {
    move |error| OutputError::File { action, path: path.to_owned(), error }
}
