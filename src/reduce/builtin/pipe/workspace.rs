//! A Streaming reducer's own working directory, as a YARN container has.
//!
//! ```text
//! ringmerge-reducer-XXXXXX/root/home/ann/job/    the working directory of a caller in /home/ann/job
//!                          tmp/                  TMPDIR
//! ```
//!
//! Each directory from `root` down has a link to every entry of the real one. So relative paths
//! find what they would for the caller, also through `..`, and a new file is the reducer's own.

use std::ffi::OsString;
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

/// Dropping it removes it.
pub struct Workspace {
    dir: TempDir,
    working_dir: PathBuf,
    callers_dir: PathBuf,
    /// The regular files of the caller's directory, as they were.
    files: Vec<(OsString, Version)>,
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
    /// Makes an empty one.
    pub fn create(parent: &Path) -> io::Result<Self> {
        let dir = TempDir::with_prefix_in(PREFIX, path::absolute(parent)?)?;
        let callers_dir = env::current_dir()?;
        let working_dir = mirror_of(dir.path(), &callers_dir);
        Ok(Self { dir, working_dir, callers_dir, files: Vec::new() })
    }

    /// Makes the directories and their links.
    pub fn fill(&mut self) -> io::Result<()> {
        fs::create_dir_all(&self.working_dir)?;
        fs::create_dir(self.temp_dir())?;
        // Hadoop names its output directories `file:/path`. With this, that is a path as well.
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
                if name.as_bytes().starts_with(PREFIX.as_bytes()) || link.is_dir() {
                    continue;
                }
                symlink(&target, &link)?;
                if real == self.callers_dir
                    && let Some(metadata) = fs::metadata(target).ok().filter(Metadata::is_file)
                {
                    // Following a link sets its access time, which tells what the reducer has used.
                    let (never, kept) = (TimeSpec::new(0, 0), TimeSpec::UTIME_OMIT);
                    utimensat(AT_FDCWD, &link, &never, &kept, UtimensatFlags::NoFollowSymlink)?;
                    self.files.push((name, metadata.into()));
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

    /// A file of the caller's that the reducer has used, and that has changed since it started.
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

    /// The name of something that the reducer has left in its working directory.
    pub fn leftover(&self) -> Option<OsString> {
        let mut entries = fs::read_dir(&self.working_dir).ok()?.flatten();
        let leftover = entries.find(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        leftover.map(|entry| entry.file_name())
    }
}

fn mirror_of(workspace: &Path, real: &Path) -> PathBuf {
    workspace.join("root").join(real.strip_prefix("/").unwrap_or(real))
}
