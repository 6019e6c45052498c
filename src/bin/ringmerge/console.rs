//! Shows a run's progress and warnings on stderr.

use std::io::Write;
use std::sync::Arc;

use indicatif::ProgressBar;
use ringmerge::job::runner::Observer;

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

    fn progress(&self, share: f64, activity: &str) {
        self.0.set_position((share * STEPS as f64) as u64);
        self.0.set_message(activity.to_owned());
    }
}
