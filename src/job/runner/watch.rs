//! What the threads of one run share: its progress, its warnings and its first error.
//!
//! Invariant: once the run has stopped, every reduce in it is cancelled, even one that joins later.
//! The errors caused by cancelling are dropped, so the error that is kept is the root cause.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result};
use parking_lot::Mutex;

use crate::job::units::show_bytes;
use crate::report::Phase;
use crate::{Control, FetchFailure, Progress};

/// The most hosts to warn about: a network that is down need not be reported host by host.
const WARNED_HOSTS_MAX: usize = 10;

/// Receives a run's warnings, log lines and progress.
pub trait Observer: Send + Sync {
    /// A problem that does not end the run.
    fn warn(&self, message: &str);
    /// A line of a Streaming reducer's stderr.
    fn log(&self, line: &str);
    /// Whether to call [`Self::progress`], which takes a thread.
    fn wants_progress(&self) -> bool;
    /// The share of the whole run that is done, and what it is doing.
    fn progress(&self, share: f64, activity: &str);
}

pub struct Watch {
    pub observer: Arc<dyn Observer>,
    partitions: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: BTreeMap<u32, Control>,
    done: usize,
    error: Option<Error>,
    warned_hosts: HashSet<String>,
}

impl Watch {
    pub const REDRAW: Duration = Duration::from_millis(100);

    pub fn new(partitions: usize, observer: Arc<dyn Observer>) -> Self {
        Self { observer, partitions, state: Mutex::default() }
    }

    pub fn join(&self, partition: u32, control: Control) {
        let mut state = self.state.lock();
        if state.error.is_some() {
            control.cancel();
        }
        state.running.insert(partition, control);
    }

    pub fn leave(&self, partition: u32) {
        let mut state = self.state.lock();
        state.running.remove(&partition);
        state.done += 1;
    }

    pub fn stop(&self, error: Error) {
        let mut state = self.state.lock();
        state.error.get_or_insert(error);
        state.running.values().for_each(Control::cancel);
    }

    pub fn has_stopped(&self) -> bool {
        self.state.lock().error.is_some()
    }

    /// Gives the first error.
    pub fn finish(&self) -> Result<()> {
        self.state.lock().error.take().map_or(Ok(()), Err)
    }

    /// Warns of each host's first failure, so that the user knows why the run is waiting.
    pub fn fetch_failed(&self, FetchFailure { host, attempt, problem, .. }: &FetchFailure) {
        let is_news = {
            let warned = &mut self.state.lock().warned_hosts;
            warned.len() < WARNED_HOSTS_MAX && warned.insert(host.to_string())
        };
        if is_news {
            self.observer.warn(&format!("{attempt} from {host}: {problem}; retrying"));
        }
    }

    pub fn redraw(&self) {
        let state = self.state.lock();
        let running: Vec<_> =
            state.running.iter().map(|(&number, control)| (number, control.progress())).collect();
        let done = state.done as f64
            + running.iter().map(|(_, progress)| share_done(progress)).sum::<f64>();
        drop(state);
        if let Some((partition, progress)) = running.first() {
            let activity = format!("partition {partition}: {}", activity(progress));
            self.observer.progress(done / self.partitions as f64, &activity);
        }
    }
}

/// The fetch counts for one half, and the final merge for the other.
fn share_done(progress: &Progress) -> f64 {
    (f64::from(progress.maps_done) / f64::from(progress.maps.max(1)) + progress.reduced) / 2.0
}

fn activity(progress: &Progress) -> String {
    let Progress { maps, maps_done, fetch_failures, .. } = progress;
    let bytes = show_bytes(progress.stored_bytes);
    match progress.phase {
        Phase::Queued | Phase::Fetching if *fetch_failures > 0 => {
            format!("{maps_done} of {maps} maps, {bytes}; failed fetches: {fetch_failures}")
        }
        Phase::Queued | Phase::Fetching => format!("{maps_done} of {maps} maps, {bytes}"),
        Phase::Merging => format!("merging {bytes}"),
        Phase::Reducing | Phase::Done => format!("reducing {bytes}"),
    }
}
