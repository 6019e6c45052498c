//! A Streaming reducer's own working directory, as a YARN container has.
//!
//! ```text
//! ringmerge-reducer-XXXXXX/root/home/ann/job/    the working directory of a caller in /home/ann/job
//!                          tmp/                  TMPDIR
//! ```
//!
//! Each directory from `root` down has a link to every entry of the real one. So relative paths
//! find what they would for the caller, also through `..`, and a new file is the reducer's own.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::sys::time::TimeSpec;
use tempfile::TempDir;

const PREFIX: &str = "ringmerge-reducer-";

/// The most entries of the caller's directories to search for changes, breadth first.
const ENTRIES_MAX: usize = 10_000;

/// A reducer's temporary directory tree, which is removed on drop.
pub struct Workspace {
    dir: TempDir,
    working_dir: PathBuf,
    callers_dir: PathBuf,
    /// The regular files in the caller's directory, as they were when the links were made.
    files: Vec<(OsString, Version)>,
    /// The subdirectories of the caller's directory.
    dirs: Vec<OsString>,
    /// When the links were made, by the clock that files are stamped with.
    filled_at: (i64, i64),
}

#[derive(PartialEq)]
struct Version {
    bytes: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Version {
    fn from(metadata: Metadata) -> Self {
        Self { bytes: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

impl Workspace {
    /// Creates an empty workspace under `parent`.
    pub fn create(parent: &Path) -> io::Result<Self> {
        let dir = TempDir::with_prefix_in(PREFIX, path::absolute(parent)?)?;
        let callers_dir = env::current_dir()?;
        let working_dir = mirror_of(dir.path(), &callers_dir);
        Ok(Self {
            dir,
            working_dir,
            callers_dir,
            files: Vec::new(),
            dirs: Vec::new(),
            filled_at: (0, 0),
        })
    }

    /// Makes the directories and their links.
    pub fn fill(&mut self) -> io::Result<()> {
        fs::create_dir_all(&self.working_dir)?;
        fs::create_dir(self.temp_dir())?;
        self.filled_at = changed_at(&self.temp_dir().metadata()?);
        // Hadoop names its output directories `file:/path`. This link makes that a valid relative
        // path.
        symlink("/", self.working_dir.join("file:"))?;
        for real in self.callers_dir.ancestors() {
            let mirror = mirror_of(self.dir.path(), real);
            let entries = match fs::read_dir(real) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => continue,
                entries => entries?,
            };
            for entry in entries {
                let name = entry?.file_name();
                let (target, link) = (real.join(&name), mirror.join(&name));
                if is_workspace(&name) || link.is_dir() {
                    continue;
                }
                symlink(&target, &link)?;
                if real == self.callers_dir
                    && let Ok(metadata) = fs::metadata(target)
                {
                    // Zero the link's access time. Following the link sets it, which shows what the
                    // reducer has used.
                    let (never, kept) = (TimeSpec::new(0, 0), TimeSpec::UTIME_OMIT);
                    utimensat(AT_FDCWD, &link, &never, &kept, UtimensatFlags::NoFollowSymlink)?;
                    if metadata.is_dir() {
                        self.dirs.push(name);
                    } else if metadata.is_file() {
                        self.files.push((name, metadata.into()));
                    }
                }
            }
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn working_dir(&self) -> &Path {
        &self.working_dir
    }

    pub fn temp_dir(&self) -> PathBuf {
        self.path().join("tmp")
    }

    /// A file of the caller's that the reducer has used, and that has changed since the reducer
    /// started.
    pub fn changed_shared_file(&self) -> Option<PathBuf> {
        let is_use_unknown =
            statvfs(self.path()).is_ok_and(|disk| disk.flags().contains(FsFlags::ST_NOATIME));
        self.files.iter().find_map(|(name, before)| {
            let link = self.working_dir.join(name).symlink_metadata().ok()?;
            let path = self.callers_dir.join(name);
            let now = Version::from(path.metadata().ok()?);
            // With no access times, a file that grows is taken for another program's output.
            let is_used =
                if is_use_unknown { now.bytes <= before.bytes } else { link.atime() != 0 };
            (link.is_symlink() && is_used && now != *before).then_some(path)
        })
    }

    /// Something that has changed since the reducer started, in a directory of the caller's that it
    /// has used. `ours` is a directory in which changes are expected.
    pub fn changed_in_shared_dir(&self, ours: Option<&Path>) -> Option<PathBuf> {
        let is_used = |name: &&OsString| {
            self.working_dir
                .join(name)
                .symlink_metadata()
                .is_ok_and(|link| link.is_symlink() && link.atime() != 0)
        };
        let is_expected = |path: &Path| {
            Some(path) == ours
                || path.ends_with("__pycache__")
                || is_workspace(path.file_name().unwrap_or_default())
        };
        let mut queue = VecDeque::from_iter(
            self.dirs.iter().filter(is_used).map(|name| self.callers_dir.join(name)),
        );
        let (is_new, mut entries_left) =
            (|metadata: &Metadata| changed_at(metadata) >= self.filled_at, ENTRIES_MAX);
        while let Some(dir) = queue.pop_front().filter(|_| entries_left > 0) {
            // A directory that has changed but has no new entry must have held a temporary file.
            let mut has_lost_entry =
                !is_expected(&dir) && dir.metadata().is_ok_and(|metadata| is_new(&metadata));
            let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
            for entry in entries.take(if is_expected(&dir) { 0 } else { entries_left }) {
                entries_left -= 1;
                let Ok(metadata) = entry.metadata() else { continue };
                has_lost_entry &= !is_new(&metadata);
                if metadata.is_dir() {
                    queue.push_back(entry.path());
                } else if is_new(&metadata) {
                    return Some(entry.path());
                }
            }
            if has_lost_entry {
                return Some(dir);
            }
        }
        None
    }

    /// Where the reducer has replaced a link with a regular file, as `sed -i` and `mv` do, copies
    /// that file over the caller's.
    pub fn write_back(&self) -> io::Result<()> {
        for (name, _) in &self.files {
            let own = self.working_dir.join(name);
            if own.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
                fs::copy(&own, self.callers_dir.join(name))?;
                fs::remove_file(own)?;
            }
        }
        Ok(())
    }

    /// The name of something that the reducer has left in its working directory, or above it.
    pub fn leftover(&self) -> Option<OsString> {
        let mirrors = self.callers_dir.ancestors().map(|real| mirror_of(self.path(), real));
        let mut entries = mirrors.flat_map(fs::read_dir).flatten().flatten();
        let is_own = |entry: &fs::DirEntry| {
            !entry.path().is_symlink() && !self.working_dir.starts_with(entry.path())
        };
        entries.find(is_own).map(|entry| entry.file_name())
    }

    /// Finds a link under `dir` that points into this workspace, and so would dangle after cleanup.
    pub fn link_into(&self, dir: &Path) -> Option<PathBuf> {
        fs::read_dir(dir).ok()?.flatten().find_map(|entry| match fs::read_link(entry.path()) {
            Ok(target) => target.starts_with(self.path()).then(|| entry.path()),
            Err(_) => self.link_into(&entry.path()),
        })
    }
}

fn is_workspace(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

fn changed_at(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

fn mirror_of(workspace: &Path, real: &Path) -> PathBuf {
    workspace.join("root").join(real.strip_prefix("/").unwrap_or(real))
}
