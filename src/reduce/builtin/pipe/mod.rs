//! Runs a Hadoop Streaming text reducer: records go to a process's stdin, and its stdout is the
//! output.
//!
//! The caller's thread writes stdin. A second thread reads stdout and stderr and owns the process.
//!
//! Invariant: neither thread waits on the process for long without looking at the other's state
//! and for a cancel, so no behaviour of the process can deadlock us or outlast a cancel.

mod container;
mod diagnostics;
mod error;
mod guard;
mod lines;
mod process;
mod settings;
mod workspace;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind::BrokenPipe, Write};
use std::panic::resume_unwind;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

pub use self::container::PipeDirs;
use self::container::{Container, Peers};
use self::diagnostics::Diagnostics;
pub use self::error::PipeError;
use self::lines::{LineHandler, LineReader, LineSplitter};
use self::process::{Process, Stdin};
use self::settings::StreamingSettings;
use super::ReducerError;
use crate::format::Writable;
use crate::reduce::output::text::{self, Dialect, LineFormat, TextWriter};
use crate::reduce::output::{OutputError, Sink};
use crate::{Error, Groups, Record};

/// How long to keep reading the pipes once the outcome is known, to get the rest of stderr.
const GRACE: Duration = Duration::from_secs(1);
/// How long an exited reducer's child may be silent before we log that we are waiting for it.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// A Hadoop Streaming reducer. Its output has `Text` keys and `Text` values.
#[derive(Debug, Clone)]
pub struct Pipe {
    settings: StreamingSettings,
    key: Writable,
    value: Writable,
    /// Shared by clones, which belong to the same job.
    peers: Arc<Peers>,
}

/// A line of the reducer's stderr.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PipeEvent<'a> {
    /// `reporter:counter:<group>,<name>,<amount>`
    Counter {
        /// The counter's group.
        group: &'a str,
        /// Its name.
        name: &'a str,
        /// What to add to it.
        amount: i64,
    },
    /// `reporter:status:<text>`
    Status(&'a str),
    /// Any other line, without its ending, or a warning about the reducer.
    Log(&'a str),
}

/// What the two threads tell each other. Each flag is set once.
#[derive(Default)]
struct Signals {
    /// The input failed: kill the process.
    abandoned: AtomicBool,
    /// The process closed its stdin with records still to come.
    unread: AtomicBool,
    /// The process is gone: stop waiting for room in its stdin.
    ended: AtomicBool,
}

/// Where a process runs, and how to tell that its reduce has been cancelled.
struct Host<'a> {
    guard: &'a guard::Guard,
    container: Option<&'a Container<'a>>,
    is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

fn is_broken_pipe(error: &ReducerError) -> bool {
    matches!(error, ReducerError::Output(OutputError::Write(error)) if error.kind() == BrokenPipe)
}

/// Sets a flag when dropped, so also on a panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Pipe {
    /// The most memory that a run takes beside its sink and the process, with text output.
    pub const MEMORY_BYTES: usize =
        text::MEMORY_BYTES + lines::MEMORY_BYTES + diagnostics::MEMORY_BYTES;
    /// With SequenceFile output, a run also holds one line, of at most this length.
    pub const SEQUENCE_LINE_BYTES_MAX: usize = 4 << 20;

    /// Finds the program and checks the settings; starts nothing.
    ///
    /// `command` is split as Hadoop splits it, with no shell. `key` and `value` are the types of
    /// the map output. `conf` holds the job's settings, expanded: those under `stream.` apply,
    /// and all of them become the environment.
    pub fn new(
        command: &str,
        key: Writable,
        value: Writable,
        conf: &BTreeMap<String, String>,
    ) -> Result<Self, PipeError> {
        let settings = StreamingSettings::new(command, conf)?;
        Ok(Self { settings, key, value, peers: Arc::default() })
    }

    /// Calls [`run_in`](Self::run_in) with the default directories.
    pub fn run<W: Write + Send>(
        &self,
        groups: &mut Groups,
        partition: u32,
        sink: &mut Sink<W>,
        observe: impl FnMut(Record<'_>),
        on_event: impl FnMut(PipeEvent<'_>) + Send,
    ) -> Result<(), ReducerError> {
        self.run_in(PipeDirs::default(), groups, partition, sink, observe, on_event)
    }

    /// Runs one process for one partition, in its own working directory, which has links to
    /// everything in the caller's. On any return, the process and its children are killed and that
    /// directory is removed.
    ///
    /// A cancel of the reduce kills the process, also one that neither reads nor exits, and the
    /// result is then [`Error::Cancelled`].
    pub fn run_in<W: Write + Send>(
        &self,
        dirs: PipeDirs<'_>,
        groups: &mut Groups,
        partition: u32,
        sink: &mut Sink<W>,
        mut observe: impl FnMut(Record<'_>),
        mut on_event: impl FnMut(PipeEvent<'_>) + Send,
    ) -> Result<(), ReducerError> {
        let (settings, control) = (&self.settings, groups.control());
        // Waiting for a record also spares us a process that idles through the shuffle.
        // Hadoop runs the process even for no input, but drops what it writes and reports.
        let has_input = groups.has_record()?;
        let container = Container::new(dirs, partition, &self.peers)?;
        let mut command = settings.command(partition);
        container.host(&mut command);

        let (separator, key_fields) = (&settings.output_separator, settings.output_key_fields);
        let mut records = LineSplitter::new(has_input.then_some(sink), separator, key_fields);
        let mut lines = LineReader::default();
        let drain = move |stdout: &File| self.read(stdout, &mut lines, &mut records);
        let on_event = move |event: PipeEvent<'_>| {
            if has_input || matches!(event, PipeEvent::Log(_)) {
                on_event(event);
            }
        };
        let feed = |stdin: &mut Stdin<'_>| {
            let line = LineFormat::new(
                Dialect::Streaming,
                self.key,
                self.value,
                &settings.input_separator,
            );
            let mut stdin = TextWriter::new(stdin, line);
            while let Some(record) = groups.next_record()? {
                observe(record);
                stdin.write(record.key, record.value)?;
            }
            match stdin.write_batch() {
                // Hadoop too lets a reducer leave the last buffer unread.
                Err(error) if error.kind() == BrokenPipe => Ok(()),
                result => Ok(result.map_err(|error| self.system(error))?),
            }
        };
        let is_cancelled = &|| control.is_cancelled();
        let host = Host { guard: &container.guard, container: Some(&container), is_cancelled };
        self.exchange(command, host, feed, drain, on_event)
    }

    /// Runs the command as a shell pipeline would: in the caller's directory, on the bytes that
    /// `feed` writes, with its stdout passed unchanged to `write`. The command may stop reading
    /// early.
    #[cfg(feature = "cli")]
    pub(crate) fn filter(
        &self,
        is_cancelled: &(dyn Fn() -> bool + Sync),
        feed: impl FnOnce(&mut dyn Write) -> Result<(), ReducerError>,
        mut write: impl FnMut(&[u8]) -> Result<(), OutputError> + Send,
        on_event: impl FnMut(PipeEvent<'_>) + Send,
    ) -> Result<(), ReducerError> {
        let guard = &guard::Guard::start("".as_ref()).map_err(|error| self.system(error))?;
        let feed = |stdin: &mut Stdin<'_>| match feed(stdin) {
            Err(error) if is_broken_pipe(&error) => Ok(()),
            result => result,
        };
        let mut buffer = vec![0; text::BATCH_BYTES];
        let drain = move |mut stdout: &File| {
            let len =
                io::Read::read(&mut stdout, &mut buffer).map_err(|error| self.system(error))?;
            write(&buffer[..len])?;
            Ok(len > 0)
        };
        let host = Host { guard, container: None, is_cancelled };
        self.exchange(self.settings.plain_command(), host, feed, drain, on_event)
    }

    /// Starts the process, and has `feed` write its stdin on this thread. A second thread calls
    /// `drain`, which reads stdout once per call and returns false at end of file.
    fn exchange(
        &self,
        command: Command,
        host: Host<'_>,
        feed: impl FnOnce(&mut Stdin<'_>) -> Result<(), ReducerError>,
        drain: impl FnMut(&File) -> Result<bool, ReducerError> + Send,
        on_event: impl FnMut(PipeEvent<'_>) + Send,
    ) -> Result<(), ReducerError> {
        let signals = &Signals::default();
        thread::scope(|scope| {
            let _abandon_on_panic = SetOnDrop(&signals.abandoned);
            let diagnostics = Diagnostics::new(&self.settings.reporter_prefix, on_event);
            let (process, pipe) =
                Process::spawn(command, host.guard).map_err(|error| self.system(error))?;
            let reader =
                thread::Builder::new().name("pipe-reader".into()).spawn_scoped(scope, move || {
                    let _ended = SetOnDrop(&signals.ended);
                    self.supervise(process, host, drain, diagnostics, signals)
                });
            let reader = reader.map_err(|error| self.system(error))?;
            let outcome = || reader.join().unwrap_or_else(|panic| resume_unwind(panic));

            let mut stdin = Stdin { pipe, ended: &signals.ended };
            let fed = feed(&mut stdin);
            match fed {
                Ok(()) => {
                    drop(stdin);
                    outcome().map(drop)
                }
                Err(error) if is_broken_pipe(&error) => {
                    signals.unread.store(true, Relaxed);
                    let stderr = outcome()?;
                    Err(PipeError::StoppedReading { program: self.program(), stderr }.into())
                }
                Err(error) => {
                    // Keep stdin open until the kill, or the process would take its input for
                    // complete.
                    signals.abandoned.store(true, Relaxed);
                    _ = outcome();
                    Err(error)
                }
            }
        })
    }

    /// Reads stdout and stderr until the process has finished, and checks its exit status. Returns
    /// its last lines of stderr.
    fn supervise(
        &self,
        mut process: Process<'_>,
        Host { container, is_cancelled, .. }: Host<'_>,
        mut drain: impl FnMut(&File) -> Result<bool, ReducerError>,
        mut diagnostics: Diagnostics<'_, impl FnMut(PipeEvent<'_>)>,
        signals: &Signals,
    ) -> Result<Vec<String>, ReducerError> {
        let mut stderr = LineReader::default();
        let mut settled_at = None;
        let (mut heard_at, mut has_warned) = (Instant::now(), false);
        let succeeded = loop {
            if signals.abandoned.load(Relaxed) || is_cancelled() {
                return Err(Error::Cancelled.into());
            }
            let succeeded = process.has_succeeded();
            let [has_stdout, has_stderr] =
                process.wait_readable().map_err(|error| self.system(error))?;
            if let Some(pipe) = process.stdout.as_ref().filter(|_| has_stdout)
                && !drain(pipe)?
            {
                process.stdout = None;
            }
            if let Some(pipe) = process.stderr.as_ref().filter(|_| has_stderr)
                && !self.read(pipe, &mut stderr, &mut diagnostics)?
            {
                process.stderr = None;
            }
            // After a success the output ends only with stdout, which a child may have inherited.
            // A child that has only stderr may still be writing a side file.
            let is_done = succeeded.is_some()
                && process.stdout.is_none()
                && (process.stderr.is_none() || !container.is_some_and(Container::has_side_files));
            let has_failed = succeeded == Some(false) && self.settings.is_status_checked;
            if is_done && !has_stderr {
                break succeeded;
            }
            if (is_done || has_failed || signals.unread.load(Relaxed))
                && settled_at.get_or_insert_with(Instant::now).elapsed() > GRACE
            {
                break succeeded;
            }
            if succeeded.is_none() || has_stdout || has_stderr {
                heard_at = Instant::now();
            } else if !has_failed {
                let silence = heard_at.elapsed();
                if let Some(timeout) = self.settings.timeout.filter(|&limit| silence > limit) {
                    return Err(PipeError::ChildLingers { program: self.program(), timeout }.into());
                }
                if silence > QUIET_WAIT && !std::mem::replace(&mut has_warned, true) {
                    (diagnostics.on_event)(PipeEvent::Log(
                        "ringmerge: the reducer has exited; waiting for a child of it that still \
                         has its stdout or stderr",
                    ));
                }
            }
        };
        let status = process.end().map_err(|error| self.system(error))?;
        let stderr = diagnostics.tail.into();
        if succeeded == Some(false) && self.settings.is_status_checked {
            return Err(PipeError::Failed { program: self.program(), status, stderr }.into());
        }
        if let Some(warning) = container.map_or(Ok(None), Container::check)? {
            (diagnostics.on_event)(PipeEvent::Log(&warning));
        }
        Ok(stderr)
    }

    /// Reads `pipe` once and passes the lines to `handler`. Returns false at end of file.
    fn read(
        &self,
        pipe: &File,
        lines: &mut LineReader,
        handler: &mut impl LineHandler,
    ) -> Result<bool, ReducerError> {
        let is_open = lines.fill(pipe).map_err(|error| self.system(error))?;
        lines.drain(handler).map(|()| is_open)
    }

    fn program(&self) -> String {
        self.settings.program.display().to_string()
    }

    fn system(&self, error: io::Error) -> PipeError {
        PipeError::System { program: self.program(), error }
    }
}
