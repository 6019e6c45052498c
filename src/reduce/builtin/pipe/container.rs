//! Where one partition's reducer runs: its directories, and the checks on what it did in them.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{env, fs, io};

use super::PipeError;
use super::guard::Guard;
use super::workspace::Workspace;
use crate::reduce::builtin::ReducerError;
use crate::reduce::output::OutputDir;

/// The directories of a Streaming reducer. See [`Pipe::run_in`](super::Pipe::run_in).
#[derive(Debug, Clone, Copy, Default)]
pub struct PipeDirs<'a> {
    /// Commits the reducer's side files. Without it, writing one is an error.
    pub output: Option<&'a OutputDir>,
    /// Where to create the reducer's working directory. The default is the system's temporary
    /// directory.
    pub scratch: Option<&'a Path>,
    /// Whether to fail with [`PipeError::SharedDir`] if reducers that run at once write in the
    /// caller's directories.
    pub forbids_sharing: bool,
}

/// State shared by the reducers of one job: whether they ran at once, and whether one has warned.
#[derive(Debug, Default)]
pub struct Peers {
    started: AtomicU64,
    ended: AtomicU64,
    has_warned: AtomicBool,
}

pub struct Container<'a> {
    // Declared before `guard`, so that the workspace is removed while it is still guarded.
    workspace: Workspace,
    pub guard: Guard,
    side_dir: PathBuf,
    /// `None` if side files have nowhere to go.
    output_dir: Option<PathBuf>,
    forbids_sharing: bool,
    peers: &'a Peers,
    /// How many reducers had ended when this one started.
    ended_before: u64,
}

impl<'a> Container<'a> {
    pub fn new(dirs: PipeDirs<'_>, partition: u32, peers: &'a Peers) -> Result<Self, ReducerError> {
        let scratch = dirs.scratch.map_or_else(env::temp_dir, Path::to_owned);
        let side_dir = dirs.output.map(|output| output.side_dir(partition)).transpose()?;
        let prepare = || -> io::Result<_> {
            let mut workspace = Workspace::create(&scratch)?;
            let guard = Guard::start(workspace.path())?;
            workspace.fill()?;
            let side_dir =
                path::absolute(side_dir.unwrap_or_else(|| workspace.path().join("side")))?;
            fs::create_dir_all(&side_dir)?;
            let output_dir = dirs.output.map(|output| path::absolute(output.path())).transpose()?;
            let ended_before = peers.ended.load(SeqCst);
            peers.started.fetch_add(1, SeqCst);
            Ok(Self {
                workspace,
                guard,
                side_dir,
                output_dir,
                forbids_sharing: dirs.forbids_sharing,
                peers,
                ended_before,
            })
        };
        Ok(prepare().map_err(|error| PipeError::Workspace { dir: scratch.clone(), error })?)
    }

    /// Sets `command`'s working directory, and Hadoop's directory variables in its environment.
    pub fn host(&self, command: &mut Command) {
        let working_dir = self.workspace.working_dir();
        command.current_dir(working_dir).env("PWD", working_dir);
        if !command.get_envs().any(|(name, _)| name == "TMPDIR") {
            command.env("TMPDIR", self.workspace.temp_dir());
        }
        let output_names = ["mapreduce_output_fileoutputformat_outputdir", "mapred_output_dir"];
        for (names, dir) in [
            (["mapreduce_task_output_dir", "mapred_work_output_dir"], &self.side_dir),
            (output_names, self.output_dir.as_ref().unwrap_or(&self.side_dir)),
        ] {
            let mut uri = std::ffi::OsString::from("file:");
            uri.push(dir);
            command.envs(names.map(|name| (name, &uri)));
        }
    }

    pub fn has_side_files(&self) -> bool {
        fs::read_dir(&self.side_dir).is_ok_and(|mut entries| entries.next().is_some())
    }

    /// Fails if the reducer's files show that its result may be incomplete or wrong. Otherwise
    /// copies back the caller's files that it replaced, and may return a warning.
    pub fn check(&self) -> Result<Option<String>, PipeError> {
        if self.output_dir.is_none() && self.has_side_files() {
            return Err(PipeError::SideFiles);
        }
        if let Some(link) = self.workspace.link_into(&self.side_dir) {
            return Err(PipeError::SideLink(
                link.strip_prefix(&self.side_dir).unwrap_or(&link).into(),
            ));
        }
        let had_company = self.peers.started.load(SeqCst) - self.ended_before > 1;
        if had_company && let Some(path) = self.workspace.changed_shared_file() {
            return Err(PipeError::SharedFile(path));
        }
        if had_company
            && self.forbids_sharing
            && let Some(path) = self.workspace.changed_in_shared_dir(self.output_dir.as_deref())
        {
            return Err(PipeError::SharedDir(path));
        }
        self.workspace.write_back().map_err(PipeError::WriteBack)?;
        let leftover = self.workspace.leftover();
        Ok(leftover.filter(|_| !self.peers.has_warned.swap(true, SeqCst)).map(|name| {
            format!(
                "ringmerge: removing the files that reducers left in their working directories, such as {name:?}; \
                 files to keep belong in $mapreduce_task_output_dir"
            )
        }))
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        self.peers.ended.fetch_add(1, SeqCst);
    }
}
