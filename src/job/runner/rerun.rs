//! Reruns a plan with fewer partitions or threads at once, if it fails for lack of a resource.
//!
//! Invariant: a job that succeeds on one core also succeeds on more. The memory for a map output's
//! decoder and the scratch for a partition are known only during the run. A failed run has
//! committed nothing, and what it has printed is not printed again.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use crc32fast::Hasher;
use parking_lot::Mutex;

use super::explain::Shortage;
use super::{JobPlan, Observer, Report, Tuning};
use crate::Node;

const DIFFERS: &str = "the run was restarted, and its output differs from what it had printed; \
                       run it with --concurrent-reduces 1 --threads 1";

/// Starts a node for `plan` and calls `run` with it. After a shortage, retries with less
/// concurrency.
pub fn with_reruns(
    plan: &JobPlan,
    tuning: &Tuning,
    stdout: impl Write + Send + 'static,
    observer: &dyn Observer,
    run: impl Fn(&Node, Box<dyn Write + Send>) -> Result<Report>,
) -> Result<Report> {
    let (stdout, mut spread) = (Resumable::new(stdout), tuning.spread(plan));
    loop {
        let node = tuning.start_spread(plan, spread);
        let error = match node.and_then(|node| run(&node, Box::new(stdout.clone()))) {
            Ok(report) => {
                ensure!(stdout.has_caught_up(), DIFFERS);
                return Ok(report);
            }
            Err(error) => error,
        };
        match tuning.narrower(spread, 1).filter(|_| error.is::<Shortage>()) {
            Some(narrower) => spread = narrower,
            None => return Err(error),
        }
        observer.warn(&format!("{error:#}; starting again with {spread}"));
        stdout.rewind();
    }
}

/// A writer that can be given its bytes again from the start, and passes on only the new ones.
struct Resumable<W>(Arc<Mutex<State<W>>>);

struct State<W> {
    out: W,
    written: Prefix,
    /// The bytes received since the last rewind. `None` once they have caught up with `written`.
    repeated: Option<Prefix>,
}

#[derive(Default)]
struct Prefix {
    bytes: u64,
    checksum: Hasher,
}

impl Prefix {
    fn extend(&mut self, bytes: &[u8]) -> usize {
        self.bytes += bytes.len() as u64;
        self.checksum.update(bytes);
        bytes.len()
    }
}

impl<W> Resumable<W> {
    fn new(out: W) -> Self {
        Self(Arc::new(Mutex::new(State { out, written: Prefix::default(), repeated: None })))
    }

    fn rewind(&self) {
        let mut state = self.0.lock();
        state.repeated = (state.written.bytes > 0).then(Prefix::default);
    }

    fn has_caught_up(&self) -> bool {
        self.0.lock().repeated.is_none()
    }
}

impl<W> Clone for Resumable<W> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<W: Write> Write for Resumable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let State { out, written, repeated } = &mut *self.0.lock();
        let Some(prefix) = repeated else {
            return out.write(bytes).map(|len| written.extend(&bytes[..len]));
        };
        let len = (written.bytes - prefix.bytes).min(bytes.len() as u64) as usize;
        prefix.extend(&bytes[..len]);
        if prefix.bytes == written.bytes {
            // A Streaming reducer's output may differ from one try to the next.
            if prefix.checksum.clone().finalize() != written.checksum.clone().finalize() {
                return Err(io::Error::other(DIFFERS));
            }
            *repeated = None;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.lock().out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_printed_is_skipped_and_must_be_the_same() {
        let mut out = Resumable::new(Vec::new());
        for text in ["abc", "a", "abcde"] {
            out.rewind();
            out.write_all(text.as_bytes()).unwrap();
            assert_eq!(out.has_caught_up(), text != "a");
        }
        out.rewind();
        assert!(out.write_all(b"abXdefg").is_err());
        assert_eq!(out.0.lock().out, b"abcde");
    }
}
