//! Makes room for the many files and connections that a merge in one pass keeps open.

use std::os::fd::{FromRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const TABLE_LEN: u64 = 4096;

/// Grows the descriptor table while the process has one thread. Once it has more, the kernel makes each doubling of the
/// table wait for every core, which takes some 15 ms. A failure is ignored, since it only costs that time.
pub fn grow_table() {
    let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let last = limit.clamp(1, TABLE_LEN) as i32 - 1;
    if let Ok(copy) = fcntl(std::io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(last)) {
        // SAFETY: the call has just made this descriptor, and nothing else knows of it.
        drop(unsafe { OwnedFd::from_raw_fd(copy) });
    }
}

/// Raises the soft limit on open files to the hard limit. The soft limit is often 1024 for the sake
/// of `select`, and child processes inherit it, so do not call this in a run that starts any.
pub fn raise_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}
