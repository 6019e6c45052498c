//! From an outcome to a message and an exit status.
//!
//! | Status | Meaning |
//! |---|---|
//! | 0 | Done. |
//! | 1 | The run failed. |
//! | 2 | The call or its settings are wrong. |
//! | 128 + n | Signal n. A closed stdout counts as SIGPIPE, and is as quiet. |

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Error;
use ringmerge::job::error::{Stdout, Usage};

pub fn is_closed_stdout(error: &Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    error.is::<Stdout>() && causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a line to stderr. If that is closed there is nobody left to tell.
pub fn warn(message: impl fmt::Display) {
    let _ = io::stderr().write_all(format!("ringmerge: {message}\n").as_bytes());
}

/// Reports a failure, and returns the status to exit with.
pub fn fail(error: &Error) -> ExitCode {
    if is_closed_stdout(error) {
        return ExitCode::from(128 + libc::SIGPIPE as u8);
    }
    warn(format_args!("{error:#}"));
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}
