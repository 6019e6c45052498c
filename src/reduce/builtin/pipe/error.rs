//! How a Streaming reducer fails.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

/// Why a Streaming reducer could not start or did not succeed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PipeError {
    /// The command or a `stream.*` setting cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The system could not start the process or talk to it.
    #[error("cannot run the reducer {program}: {error}{}", hint(error))]
    System {
        /// The program's path.
        program: String,
        /// The system's answer.
        error: io::Error,
    },
    /// The reducer exited with a failure status, or was killed by a signal.
    #[error("the reducer {program} failed ({status}){}", tail(stderr))]
    Failed {
        /// The program's path.
        program: String,
        /// How it ended.
        status: ExitStatus,
        /// The last lines that it logged.
        stderr: Vec<String>,
    },
    /// The reducer left records unread, which fails a Hadoop task too.
    #[error("the reducer {program} stopped reading before the end of its input{}", tail(stderr))]
    StoppedReading {
        /// The program's path.
        program: String,
        /// The last lines that it logged.
        stderr: Vec<String>,
    },
    /// An output line was too long for a SequenceFile. That format stores a record's length first,
    /// so the line has to fit in memory.
    #[error(
        "the reducer wrote a line of more than {} bytes, the limit for SequenceFile output; use text output",
        super::Pipe::SEQUENCE_LINE_BYTES_MAX
    )]
    LineTooLong,
    /// The reducer's working directory could not be created.
    #[error("cannot make the reducer's working directory in {}: {error}", dir.display())]
    Workspace {
        /// The directory in which it was to be created.
        dir: PathBuf,
        /// The system's answer.
        error: io::Error,
    },
    /// A file of the caller's that the reducer replaced could not be given its new contents.
    #[error("cannot update a file of yours that the reducer replaced: {0}")]
    WriteBack(io::Error),
    /// The reducer wrote side files, and the run has no output directory.
    #[error(
        "the reducer wrote files in $mapreduce_task_output_dir; give the run an output directory"
    )]
    SideFiles,
    /// A file of the caller's changed under reducers that ran at once, so they may have mixed their
    /// data.
    #[error(
        "{} changed while several reducers were using it; if it is a reducer's temporary file, \
         remove it so that each makes its own, or else run one reducer at a time",
        .0.display()
    )]
    SharedFile(PathBuf),
    /// Something changed in a directory of the caller's that reducers were using at once.
    #[error("{} changed while several reducers were using its directory, so they may have shared a temporary file", .0.display())]
    SharedDir(PathBuf),
    /// A side file is a symbolic link to a file that is removed with the reducer's directory.
    #[error("the side file {} is a link into the reducer's working directory, which is removed; copy the file", .0.display())]
    SideLink(PathBuf),
    /// The reducer exited, and one of its children neither wrote to its output nor closed it.
    #[error(
        "the reducer {program} has exited, but a child of it kept its output open and was silent \
         for {timeout:?} (mapreduce.task.timeout); wait for that child, or redirect its output"
    )]
    ChildLingers {
        /// The program's path.
        program: String,
        /// How long the run waited.
        timeout: Duration,
    },
}

/// Advice for a failed spawn. The program is known to exist, so "not found" means its interpreter.
fn hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENOEXEC) => {
            "; a script must begin with a #! line that names an installed interpreter, \
             with no byte-order mark before it and no carriage return after it"
        }
        Some(libc::E2BIG) => "; shorten the job's settings with stream.jobconf.truncate.limit",
        _ => "",
    }
}

fn tail(stderr: &[String]) -> String {
    match stderr {
        [] => String::new(),
        lines => format!("; its last lines on stderr:\n  {}", lines.join("\n  ")),
    }
}
