//! Turns an error into a message and an exit status.
//!
//! | Status | Meaning |
//! |---|---|
//! | 0 | Done. |
//! | 1 | The run failed. Nothing was committed. |
//! | 2 | The command line or the settings are wrong. |
//! | 3 | The result is complete, but its report, trace or summary could not be written. |
//! | 4 | `bench --fail-if-slower` has found a result slower than its baseline. |
//! | 128 + n | Signal n. A closed stdout counts as SIGPIPE, and prints no message. |

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Error;
use ringmerge::job::error::{Stdout, Usage};

use crate::stdio;

/// The context of an error that came after the result was committed.
#[derive(Debug, thiserror::Error)]
#[error("the result is complete, but reporting on it failed")]
pub struct AfterCommit;

#[derive(Debug, thiserror::Error)]
#[error("a result is slower than its baseline")]
pub struct Slower;

pub fn is_closed_stdout(error: &Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    error.is::<Stdout>() && causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a line to stderr. A failure is ignored, since there is nowhere left to report it.
pub fn warn(message: impl fmt::Display) {
    let _ = stdio::stderr().write_all(format!("ringmerge: {message}\n").as_bytes());
}

/// Reports a failure, and returns the status to exit with.
pub fn fail(error: &Error) -> ExitCode {
    if is_closed_stdout(error) {
        return ExitCode::from(128 + libc::SIGPIPE as u8);
    }
    warn(format_args!("{error:#}"));
    ExitCode::from(match error {
        _ if error.is::<Slower>() => 4,
        _ if error.is::<AfterCommit>() => 3,
        _ if error.is::<Usage>() => 2,
        _ => 1,
    })
}
