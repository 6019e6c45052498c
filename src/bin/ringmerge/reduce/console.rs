//! Shows a run's progress and warnings on stderr.

use std::io::Write;
use std::sync::Arc;

use indicatif::ProgressBar;
use ringmerge::Progress;
use ringmerge::job::runner::Observer;
use ringmerge::job::units::show_bytes;
use ringmerge::report::Phase;

use crate::{exit, progress, stdio};

const STEPS: u64 = 1000;

pub struct Console(ProgressBar);

impl Console {
    pub fn new(shows_progress: bool) -> Arc<Self> {
        Arc::new(Self(match shows_progress {
            true => progress::bar("{elapsed:>4} [{bar:24}] {percent:>3}% {wide_msg}", Some(STEPS)),
            false => ProgressBar::hidden(),
        }))
    }

    pub fn clear(&self) {
        self.0.finish_and_clear();
    }
}

impl Observer for Console {
    fn warn(&self, message: &str) {
        self.0.suspend(|| exit::warn(message));
    }

    fn log(&self, line: &str) {
        let _ = self.0.suspend(|| stdio::stderr().write_all(format!("{line}\n").as_bytes()));
    }

    fn wants_progress(&self) -> bool {
        !self.0.is_hidden()
    }

    fn progress(&self, share: f64, partition: u32, progress: &Progress) {
        self.0.set_position((share * STEPS as f64) as u64);
        self.0.set_message(format!("partition {partition}: {}", activity(progress)));
    }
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
