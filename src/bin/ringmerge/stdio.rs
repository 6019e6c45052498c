//! Unbuffered stdout and stderr that block, even if the parent process has made them non-blocking.
//!
//! `O_NONBLOCK` is shared with the parent, which may depend on it. So it stays set, and writes wait in `poll`.

use std::io::{self, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct Blocking<F>(F);

pub fn stdout() -> Blocking<io::Stdout> {
    Blocking(io::stdout())
}

pub fn stderr() -> Blocking<io::Stderr> {
    Blocking(io::stderr())
}

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match nix::unistd::write(&self.0, bytes) {
                Err(Errno::EAGAIN) => {
                    poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?
                }
                result => return Ok(result?),
            };
        }
    }

    /// One write for the whole text, so that a reader never sees a part of a line.
    fn write_fmt(&mut self, text: std::fmt::Arguments<'_>) -> io::Result<()> {
        self.write_all(text.to_string().as_bytes())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
