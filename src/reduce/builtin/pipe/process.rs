//! A child process whose pipes never block for long, and which cannot outlive its handle.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::guard::Guard;

/// The largest pipe buffer that an unprivileged process may ask for by default.
const PIPE_BYTES: i32 = 1 << 20;
/// The longest that a thread waits on a pipe before it checks whether to stop.
const PATIENCE_MS: u8 = 50;

pub struct Process<'a> {
    guard: &'a Guard,
    child: Child,
    is_reaped: bool,
    /// `None` after end of file.
    pub stdout: Option<File>,
    /// `None` after end of file.
    pub stderr: Option<File>,
}

impl<'a> Process<'a> {
    /// Starts `command` in a process group of its own, so that its children can be killed too.
    pub fn spawn(mut command: Command, guard: &'a Guard) -> io::Result<(Self, ChildStdin)> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn()?;
        guard.watch(Some(Pid::from_raw(child.id() as i32)));
        let stdin = child.stdin.take().expect("stdin is piped");
        let stdout = child.stdout.take().expect("stdout is piped");
        let stderr = child.stderr.take().expect("stderr is piped");
        for pipe in [stdin.as_fd(), stdout.as_fd()] {
            // This fails for a user over the pipe quota. The default buffer is only slower.
            _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
        }
        let process = Self {
            guard,
            child,
            is_reaped: false,
            stdout: Some(OwnedFd::from(stdout).into()),
            stderr: Some(OwnedFd::from(stderr).into()),
        };
        fcntl(&stdin, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((process, stdin))
    }

    /// Waits briefly, and says whether stdout and stderr can be read without blocking.
    pub fn wait_readable(&self) -> io::Result<[bool; 2]> {
        let pipes = [&self.stdout, &self.stderr];
        let open = pipes.into_iter().flatten();
        let mut polled: Vec<_> =
            open.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        // Once stdout has ended the exit is usually imminent, and no pipe will announce it.
        wait(&mut polled, if self.stdout.is_some() { PATIENCE_MS } else { 1 })?;
        let mut ready = polled.iter().map(|pipe| pipe.any() == Some(true));
        Ok(pipes.map(|pipe| pipe.is_some() && ready.next() == Some(true)))
    }

    /// `None` while the process runs. Does not reap it, so its pid cannot be reused.
    pub fn has_succeeded(&self) -> Option<bool> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.pid()), flags) {
            Ok(WaitStatus::StillAlive) => None,
            status => Some(matches!(status, Ok(WaitStatus::Exited(_, 0)))),
        }
    }

    /// Kills whatever is left of the group, and returns how the process itself ended.
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.is_reaped, true) {
            // A descendant can lead its own process group, as `timeout` does. For a process that
            // leads none, `killpg` just fails.
            for leader in with_descendants(self.pid()) {
                _ = killpg(leader, Signal::SIGKILL);
            }
            // The process itself may have left its group.
            _ = self.child.kill();
            self.guard.watch(None);
        }
        self.child.wait()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        _ = self.end();
    }
}

fn with_descendants(root: Pid) -> Vec<Pid> {
    let mut family = vec![root];
    let mut visited = 0;
    while let Some(pid) = family.get(visited) {
        visited += 1;
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            family.extend(children.split_whitespace().flat_map(str::parse).map(Pid::from_raw));
        }
    }
    family
}

/// The process's stdin. It counts as closed once `ended` is set, whoever may still hold it open.
pub struct Stdin<'a> {
    pub pipe: ChildStdin,
    pub ended: &'a AtomicBool,
}

impl Write for Stdin<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while !self.ended.load(Relaxed) {
            match self.pipe.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLOUT)], PATIENCE_MS)?;
                }
                result => return result,
            }
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wait(pipes: &mut [PollFd<'_>], timeout_ms: u8) -> io::Result<()> {
    match poll(pipes, timeout_ms) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
