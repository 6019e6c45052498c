//! Makes output visible only when it is whole, and never in place of other output.
//!
//! Each run writes in a [`PendingDir`] of its own under `_temporary`. Runs that share the output
//! directory take a brief `flock` on it to start, to commit and to clean up.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{Flock, FlockArg};
use parking_lot::Mutex;

use super::attempt::{self, PendingDir, SUCCESS, lock};
use super::{OutputError, failed};
use crate::io::Appender;

/// The partitions that one run writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Partitions {
    /// All of the job's partitions, of which there are this many. The commit writes `_SUCCESS`.
    All(u32),
    /// Only this one. Runs of other partitions may share the directory, also at the same time.
    One(u32),
}

impl Partitions {
    /// The partitions' numbers.
    pub fn numbers(self) -> Range<u32> {
        match self {
            Self::All(count) => 0..count,
            Self::One(partition) => partition..partition + 1,
        }
    }
}

/// One run's claim on an output directory. Dropped before [`commit`](Self::commit), it leaves
/// nothing behind. Threads may share it, each writing its own partitions.
#[derive(Debug)]
pub struct OutputDir {
    claim: Arc<Claim>,
    partitions: Partitions,
    stem: String,
    suffix: String,
    may_use_ring: bool,
    finished: Mutex<BTreeSet<u32>>,
}

/// What must be undone however the run ends.
#[derive(Debug)]
struct Claim {
    dir: PathBuf,
    is_dir_ours: bool,
    /// `None` once the attempt has been removed. A commit holds this mutex throughout.
    attempt: Mutex<Option<PendingDir>>,
}

impl Claim {
    fn with_attempt<T>(
        &self,
        work: impl FnOnce(&PendingDir) -> Result<T, OutputError>,
    ) -> Result<T, OutputError> {
        let abandoned = || failed("write", &self.dir)(io::Error::other("the run has been stopped"));
        work(self.attempt.lock().as_ref().ok_or_else(abandoned)?)
    }

    fn release(&self) {
        let mut attempt = self.attempt.lock();
        let _turn = lock(&self.dir, FlockArg::LockExclusive);
        drop(attempt.take());
        // Both removals fail, as they should, if the directories hold output or another run's
        // attempt.
        _ = fs::remove_dir(self.dir.join(attempt::TEMPORARY));
        if self.is_dir_ours {
            _ = fs::remove_dir(&self.dir);
        }
    }
}

impl OutputDir {
    /// Creates `dir` if need be and clears what killed runs left in it. Fails if it holds
    /// `_SUCCESS` or output for `partitions`.
    ///
    /// Files are named `<stem>-00000<suffix>`. Hadoop's stem is `part-r`, or `part` in its old API.
    pub fn create(
        dir: impl Into<PathBuf>,
        partitions: Partitions,
        stem: &str,
        suffix: &str,
    ) -> Result<Self, OutputError> {
        let dir = dir.into();
        if stem.contains('/') || suffix.contains('/') {
            let name = dir.join(format!("{stem}-*{suffix}"));
            return Err(failed("create", &name)(io::ErrorKind::InvalidFilename.into()));
        }
        let claim = Claim { is_dir_ours: !dir.exists(), dir, attempt: Mutex::new(None) };
        let output = Self {
            claim: Arc::new(claim),
            partitions,
            stem: stem.to_owned(),
            suffix: suffix.to_owned(),
            may_use_ring: true,
            finished: Mutex::default(),
        };
        let dir = output.path();
        let _turn = create_and_lock(dir).map_err(failed("create", dir))?;
        attempt::clear_dead(dir)?;
        output.refuse_existing()?;
        *output.claim.attempt.lock() = Some(PendingDir::start(dir)?);
        Ok(output)
    }

    /// With `false`, files are written with plain calls through the page cache. The default is
    /// io_uring and direct I/O, each wherever it is not refused.
    pub fn io_uring(mut self, is_allowed: bool) -> Self {
        self.may_use_ring = is_allowed;
        self
    }

    /// The directory, as it was given.
    pub fn path(&self) -> &Path {
        &self.claim.dir
    }

    /// Makes a directory for a partition's other files, as Hadoop's `mapreduce.task.output.dir` is.
    /// Whatever is in it at the commit appears beside the parts, under the same relative path.
    pub fn side_dir(&self, partition: u32) -> Result<PathBuf, OutputError> {
        self.claim.with_attempt(|attempt| attempt.side_dir(partition))
    }

    /// Returns a function that cleans up as a drop does, for a process that has to exit without
    /// unwinding. The function waits for any commit in progress.
    pub fn abandoner(&self) -> impl FnOnce() + Send + 'static + use<> {
        let claim = Arc::clone(&self.claim);
        move || claim.release()
    }

    /// Starts the file of one partition. Even an empty partition needs its file.
    ///
    /// # Panics
    /// If the partition is not one of this run's.
    pub fn part(&self, partition: u32) -> Result<PartFile<'_>, OutputError> {
        assert!(self.partitions.numbers().contains(&partition));
        self.claim.with_attempt(|attempt| {
            let path = attempt.file(&self.name(partition));
            // A partition that is done again starts afresh.
            _ = fs::remove_file(&path);
            let file = File::create_new(&path).map_err(failed("create", &path))?;
            let writer = Appender::new(file, path.clone(), self.may_use_ring);
            Ok(PartFile { dir: self, partition, path, writer, has_failed: false })
        })
    }

    /// Moves every file into place, durably. After an error, none of them is there.
    ///
    /// # Panics
    /// Unless every partition's [`PartFile::finish`] has succeeded.
    pub fn commit(self) -> Result<(), OutputError> {
        let finished = self.finished.lock().len();
        assert_eq!(finished, self.partitions.numbers().len(), "unfinished partitions");
        let dir = self.path();
        self.claim.with_attempt(|attempt| {
            let _turn = lock(dir, FlockArg::LockExclusive).map_err(failed("lock", dir))?;
            attempt::clear_dead(dir)?;
            self.refuse_existing()?;
            attempt.commit(dir, matches!(self.partitions, Partitions::All(_)))
        })
    }

    fn name(&self, partition: u32) -> String {
        format!("{}-{partition:05}{}", self.stem, self.suffix)
    }

    /// Fails if earlier output is in the way. A part with another suffix counts too, because
    /// readers take every part in a directory.
    fn refuse_existing(&self) -> Result<(), OutputError> {
        let dir = self.path();
        for entry in fs::read_dir(dir).map_err(failed("list", dir))? {
            let entry = entry.map_err(failed("list", dir))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_in_the_way = match (self.partition_of(&name), self.partitions) {
                (None, _) => name == SUCCESS,
                (Some(_), Partitions::All(_)) => true,
                (Some(theirs), Partitions::One(ours)) => theirs == ours,
            };
            if is_in_the_way {
                return Err(OutputError::Exists(entry.path()));
            }
        }
        Ok(())
    }

    fn partition_of(&self, name: &str) -> Option<u32> {
        let mut stems = [&self.stem, "part", "part-r", "part-m"].into_iter();
        stems.find_map(|stem| {
            let rest = name.strip_prefix(stem)?.strip_prefix('-')?;
            rest.split('.').next()?.parse().ok()
        })
    }
}

impl Drop for OutputDir {
    fn drop(&mut self) {
        self.claim.release();
    }
}

/// One partition's file, still under `_temporary`. Writes complete in the background, and only
/// [`finish`](Self::finish) waits for them; `flush` does nothing.
pub struct PartFile<'a> {
    dir: &'a OutputDir,
    partition: u32,
    path: PathBuf,
    writer: Appender,
    has_failed: bool,
}

impl PartFile<'_> {
    /// The most memory that one file's buffers take.
    pub const MEMORY_BYTES: usize = Appender::MEMORY_BYTES;

    /// Syncs the file and counts its partition as done.
    pub fn finish(self) -> Result<(), OutputError> {
        if self.has_failed {
            return Err(failed("write", &self.path)(io::Error::other("an earlier write failed")));
        }
        self.writer.finish().map_err(failed("write", &self.path))?;
        self.dir.finished.lock().insert(self.partition);
        Ok(())
    }
}

impl Write for PartFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.has_failed {
            return Err(io::Error::other("an earlier write failed"));
        }
        self.writer.write(bytes).map_err(|error| {
            self.has_failed = true;
            io::Error::new(error.kind(), failed("write", &self.path)(error))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Creates and locks `dir`. Retries if a failed run removes it while we wait for the lock.
fn create_and_lock(dir: &Path) -> io::Result<Flock<File>> {
    const TRIES: usize = 100;
    for _ in 0..TRIES {
        fs::create_dir_all(dir)?;
        match lock(dir, FlockArg::LockExclusive) {
            Ok(turn) if turn.metadata()?.nlink() > 0 => return Ok(turn),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Err(io::ErrorKind::NotFound.into())
}
