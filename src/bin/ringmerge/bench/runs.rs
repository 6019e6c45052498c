//! Does the timed runs of each point, with the tracing, logging and profiling that the flags ask for.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use ringmerge::bench::measure::{Point, Trial};
use ringmerge::bench::noise::Enough;
use ringmerge::bench::report::Measurement;
use ringmerge::bench::sweep::{Swept, label};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::parallel;

use super::flags::Runs;
use super::perf::PerfControl;
use super::series::{HistogramLog, Intervals, Reading, TrafficLog};
use crate::progress;
use crate::trace::{self, Trace};

pub struct TimedRuns<'a> {
    enough: Enough,
    interval: Option<Duration>,
    samples_traffic: bool,
    pub trace: Option<Trace>,
    histograms: Option<HistogramLog>,
    perf: Option<PerfControl>,
    pub status: ProgressBar,
    interrupt: &'a Interrupt,
}

impl<'a> TimedRuns<'a> {
    pub fn new(flags: &Runs, interrupt: &'a Interrupt) -> Result<Self> {
        Ok(Self {
            enough: match (flags.repeat, flags.duration) {
                (Some(runs), _) => Enough::Runs(runs.get()),
                (_, Some(time)) => Enough::Time(time),
                _ => Enough::Steady,
            },
            interval: flags.interval,
            samples_traffic: flags.html.is_some(),
            status: progress::bar("{msg}", None),
            interrupt,
            trace: flags.trace.as_deref().map(Trace::create).transpose()?,
            histograms: flags.histogram_log.as_deref().map(HistogramLog::create).transpose()?,
            perf: PerfControl::open(&flags.perf_control)?,
        })
    }

    /// Returns `None` if a signal came before a timed run had finished.
    pub fn measure(&mut self, point: Point) -> Result<Option<Measurement>> {
        let swept = point.swept.clone();
        self.status.set_message(format!("{} warm-up", label(&swept)).trim().to_owned());
        let mut trial = point.warm_up()?;
        let (node, mut log) = (trial.node(), TrafficLog::start());
        match self.samples_traffic {
            true => parallel::sampling(
                TrafficLog::PERIOD,
                || log.sample(&node),
                || self.take(&mut trial, &swept),
            )?,
            false => self.take(&mut trial, &swept)?,
        }
        Ok(trial.finish()?.map(|result| Measurement { traffic: log.samples, ..result }))
    }

    /// Runs until there are enough runs, or a signal comes.
    fn take(&mut self, trial: &mut Trial, swept: &Swept) -> Result<()> {
        let node = &*trial.node();
        let (started, runs_done) = (Instant::now(), AtomicUsize::new(0));
        // Set if an `--interval` line cannot be written, so that a closed stdout ends a long `--duration` early.
        let stdout_error = Mutex::new(None);
        let timed_runs = || loop {
            let name =
                format!("{} run {}", label(swept), runs_done.load(Relaxed) + 1).trim().to_owned();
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
            if self.enough.is_reached(runs, started.elapsed(), || trial.times().noise()) {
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
