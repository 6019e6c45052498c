//! Takes the timed runs of each point, under the instruments that the flags ask for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use ringmerge::bench::measure::{Bench, Trial};
use ringmerge::bench::report::Measurement;
use ringmerge::bench::sweep::Point;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::parallel;

use super::perf::PerfControl;
use super::series::{HistogramLog, Intervals, Reading};
use crate::trace::{self, Trace};

pub struct TimedRuns<'a> {
    pub repeat: usize,
    /// Replaces `repeat`.
    pub duration: Option<Duration>,
    pub interval: Option<Duration>,
    pub trace: Option<Trace>,
    pub histograms: Option<HistogramLog>,
    pub perf: Option<PerfControl>,
    pub status: ProgressBar,
    pub interrupt: &'a Interrupt,
}

impl TimedRuns<'_> {
    /// After a signal, gives the points that have at least one finished run, if there are any.
    pub fn measure(&mut self, mut bench: Bench, points: Vec<Point>) -> Result<Vec<Measurement>> {
        let mut results = Vec::new();
        for point in points {
            let swept = point.swept.clone();
            let label: String =
                swept.iter().map(|(name, value)| format!("{name}={value} ")).collect();
            self.status.set_message(format!("{label}warm-up"));
            let mut trial = match self.interrupt.check().and_then(|()| bench.warm_up(point)) {
                Err(_) if self.interrupt.check().is_err() => break,
                trial => trial?,
            };
            self.take(&mut trial, &swept, &label)?;
            results.extend(trial.finish()?);
        }
        if results.is_empty() {
            self.interrupt.check()?;
        }
        Ok(results)
    }

    /// Runs until there are enough runs, or a signal comes.
    fn take(
        &mut self,
        trial: &mut Trial,
        swept: &BTreeMap<String, String>,
        label: &str,
    ) -> Result<()> {
        let node = &*trial.node();
        let (started, runs_done) = (Instant::now(), AtomicUsize::new(0));
        // Set if the reader of the lines has gone, which ends a `--duration` of hours.
        let stdout_error = Mutex::new(None);
        let timed_runs = || loop {
            let name = format!("{label}run {}", runs_done.load(Relaxed) + 1);
            self.status.set_message(name.clone());
            let before = Reading::of(node);
            self.perf.as_mut().map(|perf| perf.send("enable")).transpose()?;
            let report = match trial.run() {
                Err(_) if self.interrupt.check().is_err() => return Ok(()),
                report => report?,
            };
            self.perf.as_mut().map(|perf| perf.send("disable")).transpose()?;
            let runs = trial.record(report)?;
            if let Some(log) = &mut self.histograms {
                log.append(&name, &before, &Reading::of(node))?;
            }
            runs_done.store(runs, Relaxed);
            stdout_error.lock().take().map_or(Ok(()), Err)?;
            if self.duration.map_or(runs == self.repeat, |duration| started.elapsed() >= duration) {
                return Ok(());
            }
        };
        let traced_runs = || trace::record(self.trace.as_ref(), node, timed_runs);
        let Some(period) = self.interval else {
            return traced_runs();
        };
        let mut intervals = Intervals::start(swept, Reading::of(node));
        let print = || {
            let printed =
                self.status.suspend(|| intervals.print(Reading::of(node), runs_done.load(Relaxed)));
            *stdout_error.lock() = printed.err();
        };
        parallel::sampling(period, print, traced_runs)
    }
}
