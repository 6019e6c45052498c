//! One run's directory under `_temporary`, and the move of its files into the output directory.
//!
//! ```text
//! _temporary/ringmerge-XXXXXX/files/...     what will be moved, laid out as it will appear
//!                             side/N/...    partition N's other files, until the commit
//!                             moving        during the commit, the paths that it moves, in order
//! ```
//!
//! A run holds an `flock` on its attempt directory while it lives. So an attempt that can be locked
//! is dead, however its owner died. Callers hold the lock on the output directory.
//!
//! Invariant: a commit is complete once its last file has moved. Until then, `moving` lists every
//! move that must be undone, by this run after an error or by the next run after a kill.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use tempfile::{TempDir, TempPath};

use super::{OutputError, failed};

pub const TEMPORARY: &str = "_temporary";
pub const SUCCESS: &str = "_SUCCESS";
/// Tells our directories under `_temporary` from Hadoop's, which we leave alone.
const PREFIX: &str = "ringmerge-";
const FILES: &str = "files";
const SIDE: &str = "side";
const MOVING: &str = "moving";

/// One run's locked directory under `_temporary`, which is removed on drop.
#[derive(Debug)]
pub struct PendingDir {
    // Dropped first, since removing the directory may need the file descriptor that this frees.
    _alive: Flock<File>,
    dir: TempDir,
}

impl PendingDir {
    pub fn start(output: &Path) -> Result<Self, OutputError> {
        let temporary = output.join(TEMPORARY);
        let start = || {
            fs::create_dir_all(&temporary)?;
            let dir = TempDir::with_prefix_in(PREFIX, &temporary)?;
            let _alive = lock(dir.path(), FlockArg::LockExclusiveNonblock)?;
            fs::create_dir(dir.path().join(FILES))?;
            Ok(Self { _alive, dir })
        };
        start().map_err(failed("prepare", &temporary))
    }

    /// Where to write the file that will be `name` in the output directory. The caller must sync
    /// it.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(FILES).join(name)
    }

    pub fn side_dir(&self, partition: u32) -> Result<PathBuf, OutputError> {
        let path = self.dir.path().join(SIDE).join(partition.to_string());
        fs::create_dir_all(&path).map_err(failed("create", &path))?;
        Ok(path)
    }

    /// Moves every file into `output`, durably, and then `_SUCCESS` if the job `is_whole`. After an
    /// error, none of the files is in `output`.
    pub fn commit(&self, output: &Path, is_whole: bool) -> Result<(), OutputError> {
        let (attempt, files) = (self.dir.path(), &self.dir.path().join(FILES));
        for side in list(&attempt.join(SIDE))? {
            sync_tree(&side)?;
            let moves = plan_moves(&side, files, Path::new("")).map_err(|error| match error {
                OutputError::Exists(path) => {
                    OutputError::WrittenTwice(path.strip_prefix(files).unwrap_or(&path).into())
                }
                error => error,
            });
            for path in moves? {
                rename_new(&side.join(&path), &files.join(&path))?;
            }
        }
        // Only we write `_SUCCESS`, and nothing may be moved into `_temporary`.
        if let Some(name) = [SUCCESS, TEMPORARY].iter().find(|name| exists(&files.join(name))) {
            let error = io::Error::other(
                "that name is reserved; give the reducer's side file another name",
            );
            return Err(failed("commit", &output.join(name))(error));
        }
        let mut moves = plan_moves(files, output, Path::new(""))?;
        if is_whole {
            File::create_new(files.join(SUCCESS))
                .map_err(failed("create", &files.join(SUCCESS)))?;
            moves.push(SUCCESS.into());
        }
        let names = Vec::from_iter(moves.iter().map(|path| path.as_os_str().as_bytes()));
        // Write the list under another name first, so that `moving` is never partial.
        let (draft, moving) = (attempt.join("draft"), attempt.join(MOVING));
        fs::write(&draft, names.join(&0))
            .and_then(|()| fs::rename(&draft, &moving))
            .map_err(failed("write", &moving))?;

        let result = move_all(files, output, &moves);
        if result.is_err() {
            take_back(files, output, &moves);
        }
        _ = fs::remove_file(moving);
        result
    }
}

/// Removes the attempts of dead runs, and rolls back any commit that they left half done.
pub fn clear_dead(output: &Path) -> Result<(), OutputError> {
    let is_ours = |name: &OsStr| name.as_bytes().starts_with(PREFIX.as_bytes());
    for attempt in list(&output.join(TEMPORARY))? {
        if !attempt.file_name().is_some_and(is_ours)
            || lock(&attempt, FlockArg::LockExclusiveNonblock).is_err()
        {
            continue;
        }
        let (files, moving) = (attempt.join(FILES), attempt.join(MOVING));
        if let Ok(names) = fs::read(&moving) {
            let names = names.split(|&byte| byte == 0).map(OsStr::from_bytes);
            let moves = Vec::from_iter(names.map(PathBuf::from).filter(|path| is_inside(path)));
            let is_half_done = moves.last().is_some_and(|last| exists(&files.join(last)));
            // If `_SUCCESS` exists, another run has completed the output since.
            if is_half_done && !exists(&output.join(SUCCESS)) {
                take_back(&files, output, &moves);
            }
            fs::remove_file(&moving).map_err(failed("remove", &moving))?;
        }
        fs::remove_dir_all(&attempt).map_err(failed("remove", &attempt))?;
    }
    Ok(())
}

pub fn lock(dir: &Path, how: FlockArg) -> io::Result<Flock<File>> {
    loop {
        match Flock::lock(File::open(dir)?, how) {
            Err((_, Errno::EINTR)) => {}
            result => return result.map_err(|(_, errno)| errno.into()),
        }
    }
}

/// The paths under `within` whose moves merge the tree `from` into `to`, replacing nothing.
fn plan_moves(from: &Path, to: &Path, within: &Path) -> Result<Vec<PathBuf>, OutputError> {
    let is_dir = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    let mut moves = Vec::new();
    for source in list(&from.join(within))? {
        let path = within.join(source.file_name().expect("an entry has a name"));
        let target = to.join(&path);
        if is_dir(&source) && is_dir(&target) {
            moves.extend(plan_moves(from, to, &path)?);
        } else if !exists(&target) {
            moves.push(path);
        } else {
            return Err(OutputError::Exists(target));
        }
    }
    Ok(moves)
}

fn move_all(files: &Path, output: &Path, moves: &[PathBuf]) -> Result<(), OutputError> {
    // Make the files durable before `_SUCCESS` appears.
    let (moves, marker) = moves.split_at(moves.len() - usize::from(exists(&files.join(SUCCESS))));
    for group in [moves, marker] {
        for path in group {
            rename_new(&files.join(path), &output.join(path))?;
        }
        let mut dirs = Vec::from_iter(group.iter().filter_map(|path| path.parent()));
        dirs.dedup();
        dirs.into_iter().try_for_each(|dir| sync(&output.join(dir)))?;
    }
    Ok(())
}

/// Moves the files that have reached `output` back into the attempt. Doing this twice is harmless.
fn take_back(files: &Path, output: &Path, moves: &[PathBuf]) {
    for path in moves.iter().rev().filter(|path| !exists(&files.join(path))) {
        if fs::rename(output.join(path), files.join(path)).is_err() {
            _ = fs::remove_file(output.join(path));
        }
    }
}

/// Renames, and replaces nothing.
fn rename_new(from: &Path, to: &Path) -> Result<(), OutputError> {
    let mut source = TempPath::try_from_path(from).map_err(failed("commit", to))?;
    source.disable_cleanup(true);
    match source.persist_noclobber(to) {
        Ok(()) => Ok(()),
        Err(_) if exists(to) => Err(OutputError::Exists(to.to_owned())),
        // exFAT and FUSE-mounted buckets have neither `RENAME_NOREPLACE` nor hard links. There,
        // only the output directory's lock keeps `to` from being created after the check above.
        Err(_) => fs::rename(from, to).map_err(failed("commit", to)),
    }
}

fn sync_tree(path: &Path) -> Result<(), OutputError> {
    let kind = path.symlink_metadata().map_err(failed("sync", path))?.file_type();
    if kind.is_dir() {
        list(path)?.iter().try_for_each(|entry| sync_tree(entry))?;
    }
    if kind.is_dir() || kind.is_file() { sync(path) } else { Ok(()) }
}

fn sync(path: &Path) -> Result<(), OutputError> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // Some file systems cannot sync a directory, and say so with `EINVAL`.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result.map_err(failed("sync", path)),
    }
}

/// A directory's entries, sorted. Empty if the directory does not exist.
fn list(dir: &Path) -> Result<Vec<PathBuf>, OutputError> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(failed("list", dir))?,
    };
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(failed("list", dir))?;
    paths.sort();
    Ok(paths)
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn is_inside(path: &Path) -> bool {
    let is_name = |part| matches!(part, std::path::Component::Normal(_));
    path.file_name().is_some() && path.components().all(is_name)
}
