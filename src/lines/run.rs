//! Runs a [`SortPlan`] on a node and gives its [`Report`].
//!
//! Invariant: a file is replaced only after every line has been read, checked and written.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::encoder::LineEncoder;
use super::fields::FieldCheck;
use super::output::Output;
use super::plan::{SortPlan, Verb};
use super::print::{LinePrint, TotalPrint};
use super::reader::Lines;
use super::{merging, sorting};
use crate::job::error::{Stdout, usage};
use crate::job::interrupt::{Hook, Interrupt};
use crate::job::parallel;
use crate::job::runner::{Io, Observer, PartitionLog, PartitionReport, Report, Stopwatch};
use crate::job::units::show_bytes;
use crate::reduce::builtin::{self, PipeEvent, ReducerError};
use crate::reduce::output::{OutputError, Sink, SinkOptions};
use crate::report::Phase;
use crate::{Control, Error, Groups, Node, Order};

const REDRAW: Duration = Duration::from_millis(100);

/// Without an output file, lines go to `stdout`.
pub fn run_plan(
    plan: &SortPlan,
    node: &Node,
    stdout: Box<dyn Write + Send>,
    observer: Arc<dyn Observer>,
    interrupt: &Interrupt,
) -> Result<Report> {
    let (stopwatch, started) = (Stopwatch::start(), Instant::now());
    let output = match &plan.output {
        Some(path) => Output::open(path, plan.resources.io != Io::Sync)
            .map_err(|error| usage!("-o {}: {error}", path.display()))?,
        None => Output::Stream(stdout),
    };
    let run = LinesRun::new(plan, node, observer, interrupt);
    let mut report = PartitionReport::default();
    let write = || -> Result<_> {
        let options =
            SinkOptions::default().executor(node.executor(), plan.compressing_bytes() as usize);
        let mut sink = Sink::with_options(output, &plan.format, &options)?;
        let mut groups = run.read(|header| Ok(run.write_header(header, &mut sink)?))?;
        groups.wait_ready(Duration::MAX)?;
        report.shuffle_s = started.elapsed().as_secs_f64();
        run.write(groups, &mut sink)?;
        Ok(sink.finish()?)
    };
    let output = run.watched(write)?;
    interrupt.check()?;
    output.commit().map_err(|error| run.explain(OutputError::Write(error).into()))?;

    let progress = run.control.get().expect("the lines have been read").0.progress();
    report.reduce_s = started.elapsed().as_secs_f64() - report.shuffle_s;
    report.records =
        progress.records + progress.combine_input_records - progress.combine_output_records;
    (report.groups, report.routes) = (progress.groups, progress.routes);
    (report.bytes, report.shuffle_bytes) = (run.read_bytes(), run.read_bytes());
    let log = PartitionLog::new(0..1, true, &std::env::temp_dir());
    log.add(&report)?;
    Ok(stopwatch.report("", plan.inputs.len(), node.snapshot(), log))
}

pub(super) struct LinesRun<'a> {
    plan: &'a SortPlan,
    node: &'a Node,
    observer: Arc<dyn Observer>,
    interrupt: &'a Interrupt,
    encoder: LineEncoder,
    /// Set once the engine has started. The hook cancels the engine on a signal.
    control: std::sync::OnceLock<(Control, Hook)>,
}

impl<'a> LinesRun<'a> {
    pub fn new(
        plan: &'a SortPlan,
        node: &'a Node,
        observer: Arc<dyn Observer>,
        interrupt: &'a Interrupt,
    ) -> Self {
        Self {
            plan,
            node,
            observer,
            interrupt,
            encoder: plan.encoder(node),
            control: Default::default(),
        }
    }

    /// Shows the progress of `work`, and puts its error in the command's terms.
    pub fn watched<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = match self.observer.wants_progress() {
            true => parallel::sampling(REDRAW, || self.redraw(), work),
            false => work(),
        };
        self.encoder.stash.check()?;
        if outcome.is_ok() {
            let warnings = self.encoder.field_check.iter().flat_map(FieldCheck::warnings);
            warnings.for_each(|warning| self.observer.warn(&warning));
        }
        outcome.map_err(|error| self.explain(error))
    }

    /// Gives the engine every line but the headers, the first of which goes to `keep_header`.
    pub fn read(&self, keep_header: impl FnMut(&[u8]) -> Result<()>) -> Result<Groups> {
        let Self { plan, node, encoder, .. } = self;
        let readers = plan.readers(node, Arc::clone(&self.observer));
        let whole = |input| vec![Lines::new(input, 0..u64::MAX, &readers)];
        let mut lines = match plan.verb {
            Verb::Sort => sorting::deal(plan, &readers),
            Verb::Merge => plan.inputs.iter().map(whole).collect(),
        };
        if plan.has_header {
            Lines::take_headers(lines.iter_mut().flatten(), keep_header)?;
        }
        let stash = Arc::clone(&encoder.stash);
        let order = Order::with_tails(move |a, b| stash.compare(a, b));
        let job = plan.job(order.clone());
        if plan.verb == Verb::Sort {
            let sorter = node.sort(&job)?;
            self.watch(sorter.control());
            sorting::push_all(lines, encoder, &sorter)?;
            return Ok(sorter.finish()?);
        }
        let (inputs, groups) = node.reduce(&job, lines.len() as u32)?;
        self.watch(groups.control());
        for (map, lines) in (0..).zip(lines.into_iter().flatten()) {
            inputs
                .add(map, merging::source(map, lines, encoder.clone(), order.clone(), &readers)?)?;
        }
        Ok(groups)
    }

    fn watch(&self, control: Control) {
        let cancelled = control.clone();
        _ = self.control.set((control, self.interrupt.on_signal(move || cancelled.cancel())));
    }

    fn total_print(&self) -> Option<TotalPrint> {
        let (form, stash) = (Arc::clone(&self.plan.form), Arc::clone(&self.encoder.stash));
        self.plan.sum().map(|(_, total)| TotalPrint {
            form,
            stash,
            total,
            terminator: self.plan.dialect.terminator,
        })
    }

    fn write_header(&self, header: &[u8], sink: &mut Sink<Output>) -> Result<(), OutputError> {
        match self.total_print() {
            Some(print) => print.write_header(header, sink),
            None => [header, &[self.plan.dialect.terminator]]
                .into_iter()
                .try_for_each(|bytes| sink.write_formatted(bytes)),
        }
    }

    fn write(&self, groups: Groups, sink: &mut Sink<Output>) -> Result<(), ReducerError> {
        let SortPlan { form, dialect, is_unique, pipe, .. } = self.plan;
        if let Some(((sum, _), print)) = self.plan.sum().zip(self.total_print()) {
            return builtin::sum_with(groups, sum, print, sink, None);
        }
        let print = LinePrint {
            is_plain: form.is_plain(),
            is_unique: *is_unique,
            terminator: dialect.terminator,
        };
        let Some(pipe) = pipe else {
            return print.write_all(groups, |lines| sink.write_formatted(lines));
        };
        let observer = &*self.observer;
        pipe.filter(
            &|| self.interrupt.check().is_err(),
            |stdin| {
                print.write_all(groups, |lines| stdin.write_all(lines).map_err(OutputError::Write))
            },
            |bytes| sink.write_formatted(bytes),
            |event| {
                if let PipeEvent::Log(line) = event {
                    observer.log(line);
                }
            },
        )
    }

    fn read_bytes(&self) -> u64 {
        self.plan.inputs.iter().map(|input| input.read_bytes.load(Relaxed)).sum()
    }

    /// Shows progress. In a sort, reading counts for one half and the final merge for the other.
    fn redraw(&self) {
        let Some((control, _)) = self.control.get() else { return };
        let total_bytes: Option<u64> =
            self.plan.inputs.iter().map(|input| Some(input.file?.size_bytes)).sum();
        let (progress, read_bytes) = (control.progress(), self.read_bytes());
        let read =
            total_bytes.map_or(0.0, |total_bytes| read_bytes as f64 / total_bytes.max(1) as f64);
        let (share, activity) = match (self.plan.verb, progress.phase) {
            (Verb::Merge, _) => (read, "merging"),
            (_, Phase::Queued | Phase::Fetching) => (read / 2.0, "reading"),
            (_, Phase::Merging) => (0.5, "merging"),
            (_, Phase::Reducing | Phase::Done) => (0.5 + progress.reduced / 2.0, "writing"),
        };
        self.observer.progress(share, &format!("{activity} {}", show_bytes(read_bytes)));
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let error = match error.downcast::<ReducerError>() {
            Ok(ReducerError::Input(error)) => error.into(),
            Ok(ReducerError::Output(error)) => error.into(),
            Ok(error) => error.into(),
            Err(error) => error,
        };
        match error.downcast::<OutputError>() {
            Ok(OutputError::Write(cause)) => match &self.plan.output {
                Some(path) => anyhow!(cause).context(format!("writing {}", path.display())),
                None => anyhow!(cause).context(Stdout),
            },
            Ok(error) => error.into(),
            Err(error) => match error.downcast_ref() {
                // The reader has named the file.
                Some(Error::Unreadable { cause, .. }) => anyhow!("{cause}"),
                Some(Error::CodecTooLarge { .. }) => anyhow!(self.plan.decoder_too_large()),
                Some(Error::Scratch { .. }) => anyhow!("{error} (see --scratch)"),
                Some(Error::ScratchLimit { .. }) => {
                    anyhow!("{error} (see --memory, --scratch-limit)")
                }
                _ => error,
            },
        }
    }
}
