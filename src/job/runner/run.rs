//! Runs a [`JobPlan`] on a node and gives its [`Report`].
//!
//! Invariant: output is committed only after every partition has been read to its end. The first
//! error, or a signal, cancels all running partitions.

use std::io::{self, Write};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;

use super::audit::Audit;
use super::partition_log::PartitionLog;
use super::partition_report::PartitionReport;
use super::plan::{OutputFiles, Reducer, Servers};
use super::report::{Report, Stopwatch};
use super::sources::Sources;
use super::tuning::Concurrency;
use super::turns::Turns;
use super::watch::{Observer, Watch};
use super::{Io, JobPlan, Tuning, explain, surplus};
use crate::job::interrupt::Interrupt;
use crate::job::{parallel, set};
use crate::reduce::builtin::{self, PipeDirs, PipeEvent, ReducerError};
use crate::reduce::output::{OutputDir, OutputError, Sink};
use crate::report::{Routes, Settings};
use crate::{Error, Groups, Inputs, Job, Node, OnePass, Record, Shuffle};

/// Runs as many partitions at once as `node` admits. Without output files, records go to `stdout`.
///
/// The node's counters in the report cover its whole life, so give a run that is to be measured a
/// node of its own.
pub fn run_plan(
    plan: &JobPlan,
    tuning: &Tuning,
    node: &Node,
    stdout: Box<dyn Write + Send>,
    observer: Arc<dyn Observer>,
    interrupt: &Interrupt,
) -> Result<Report> {
    let stopwatch = Stopwatch::start();
    let numbers = plan.partitions.numbers();
    let create = |files: &OutputFiles| {
        OutputDir::create(&files.dir, plan.partitions, &files.stem, plan.format.suffix())
            .map(|dir| dir.io_uring(tuning.resources.io != Io::Sync))
            .map_err(explain::output_dir_error)
    };
    let settings = node.snapshot().settings;
    let scratch_dir = settings.scratch_dirs.first().cloned().unwrap_or_else(std::env::temp_dir);
    let run = JobRun {
        sources: Sources::new(plan),
        log: PartitionLog::new(numbers.clone(), plan.lists_partitions, &scratch_dir),
        plan,
        tuning,
        node,
        settings,
        files: plan.files.as_ref().map(create).transpose()?,
        stdout: Arc::new(Turns::new(stdout, numbers.start)),
        watch: Arc::new(Watch::new(numbers.len(), observer)),
        is_congested: false.into(),
    };
    let stop = run.stopper();
    let _hook = interrupt.on_signal(move || stop(anyhow!("interrupted")));
    let _clean_up = run.files.as_ref().map(|files| interrupt.on_abandon(files.abandoner()));

    let workers = run.settings.concurrent_reduces.min(numbers.len());
    let waiting = Mutex::new(numbers);
    let work = || {
        parallel::run("reducer", workers, || {
            run.work(&waiting);
            Ok(())
        })
    };
    let worked = match run.watch.observer.wants_progress() {
        true => parallel::sampling(Watch::REDRAW, || run.watch.redraw(), work),
        false => work(),
    };
    run.watch.finish()?;
    worked?;

    interrupt.check()?;
    run.files.map(OutputDir::commit).transpose()?;
    Ok(stopwatch.report(&plan.job.id, plan.job.maps.list.len(), node.snapshot(), run.log))
}

type Started = Result<(Inputs, Groups), Error>;

struct JobRun<'a> {
    plan: &'a JobPlan,
    tuning: &'a Tuning,
    node: &'a Node,
    sources: Sources<'a>,
    log: PartitionLog,
    settings: Settings,
    files: Option<OutputDir>,
    stdout: Arc<Turns<Box<dyn Write + Send>>>,
    watch: Arc<Watch>,
    /// Set once a partition finds the network congested. Later partitions are then staged from the
    /// start.
    is_congested: AtomicBool,
}

impl JobRun<'_> {
    /// A function that ends the run with an error, from any thread.
    fn stopper(&self) -> impl Fn(anyhow::Error) + Send + use<> {
        let (watch, stdout) = (Arc::clone(&self.watch), Arc::clone(&self.stdout));
        move |error| {
            watch.stop(error);
            stdout.stop();
        }
    }

    /// Reduces one partition after another, until there are none or the run has stopped.
    fn work(&self, waiting: &Mutex<Range<u32>>) {
        while let Some((partition, reduce)) = self.start_next(waiting) {
            // Catch a panic, since other partitions may be waiting for this one's turn on stdout.
            let reduce = AssertUnwindSafe(|| self.partition(partition, reduce));
            let report =
                catch_unwind(reduce).unwrap_or_else(|_| Err(anyhow!("the reducer panicked")));
            let kept = report.and_then(|report| {
                self.log.add(&report).context("cannot store its report (see --scratch)")
            });
            if let Err(error) = kept {
                self.stopper()(error.context(format!("partition {partition}")));
            }
        }
    }

    /// Starts the next partition's reduce under the lock, so that reduces start in the order of
    /// their turns on stdout. The node lets a reduce wait for an older one, so an older reduce must
    /// never wait for a newer one's turn.
    fn start_next(&self, waiting: &Mutex<Range<u32>>) -> Option<(u32, Started)> {
        let mut waiting = waiting.lock();
        let partition = waiting.next().filter(|_| !self.watch.has_stopped())?;
        let is_congested = self.is_congested.load(Relaxed);
        let one_pass = if is_congested { OnePass::Never } else { self.tuning.one_pass(self.plan) };
        Some((partition, self.start(partition, one_pass)))
    }

    fn start(&self, partition: u32, one_pass: OnePass) -> Started {
        self.node
            .reduce(&self.job(partition).one_pass(one_pass), self.plan.job.maps.list.len() as u32)
    }

    /// Reduces one partition. If a try in one pass fails on the network, or on what may be damage
    /// in transit, tries again with every map staged.
    fn partition(&self, partition: u32, reduce: Started) -> Result<PartitionReport> {
        let mut report = PartitionReport { partition, ..PartitionReport::default() };
        let (started, mut outcome) = (Instant::now(), Ok(()));
        for reduce in [reduce]
            .into_iter()
            .chain(std::iter::once_with(|| self.start(partition, OnePass::Never)))
        {
            outcome = self.attempt(reduce, started, &mut report)?;
            let Routes { one_pass, staged_for_server, .. } = report.routes;
            match &outcome {
                Err(error)
                    if one_pass + staged_for_server > 0
                        && self.plan.can_redo()
                        && may_be_transient(error) =>
                {
                    report.redone_after = Some(error.to_string());
                    let is_congested =
                        matches!(error, ReducerError::Input(Error::Congested { .. }));
                    self.is_congested.fetch_or(is_congested, Relaxed);
                }
                _ => break,
            }
        }
        outcome.map(|()| report).map_err(|error| explain::reducer_error(self.plan, error))
    }

    /// Fills `report` in, also if the reduce or the reducer fails.
    fn attempt(
        &self,
        reduce: Started,
        started: Instant,
        report: &mut PartitionReport,
    ) -> Result<Result<(), ReducerError>> {
        let partition = report.partition;
        let (inputs, mut groups) =
            reduce.map_err(|error| explain::reducer_error(self.plan, error.into()))?;
        let control = groups.control();
        self.watch.join(partition, control.clone());
        self.announce(inputs, partition)?;
        let ready = groups.wait_ready(Duration::MAX).map_err(ReducerError::from);
        report.shuffle_s = started.elapsed().as_secs_f64();
        // By now the engine has reached every server. The surplus check needs a connection to each,
        // so it is put off until the end if a merge in one pass may hold all of a server's
        // connections.
        let is_first = partition == self.plan.partitions.numbers().start;
        let holds_connections = control.progress().routes.one_pass > 0;
        if is_first && ready.is_ok() && !holds_connections {
            self.check_surplus()?;
        }
        let span = tracing::info_span!("reduce", partition);
        let outcome = ready.and_then(|_| span.in_scope(|| self.write(groups, report)));
        if outcome.is_ok() {
            self.watch.leave(partition);
            if is_first && holds_connections {
                self.check_surplus()?;
            }
        }
        let progress = control.progress();
        report.reduce_s = started.elapsed().as_secs_f64() - report.shuffle_s;
        (report.records, report.groups) = (progress.records, progress.groups);
        report.bytes = progress.record_bytes;
        report.shuffle_bytes = progress.stored_bytes;
        report.fetch_failures += progress.fetch_failures;
        report.routes = progress.routes;
        report.order_violations = progress.order_violations;
        Ok(outcome)
    }

    fn job(&self, partition: u32) -> Job {
        let Self { plan, tuning, .. } = *self;
        let job = tuning.resources.tune(plan.engine_job());
        set(job, plan.servers.as_ref(), |job, servers| {
            let watch = Arc::clone(&self.watch);
            job.shuffle(
                self.shuffle(servers, partition)
                    .on_failure(move |failure| watch.fetch_failed(failure)),
            )
        })
    }

    fn shuffle(&self, servers: &Servers, partition: u32) -> Shuffle {
        let shuffle =
            Shuffle::new(&self.plan.job.id, partition, servers.secret.clone()).hmac(servers.hmac);
        let shuffle = set(shuffle, servers.tls.clone(), Shuffle::tls);
        let shuffle = set(shuffle, self.tuning.read_timeout, Shuffle::read_timeout);
        set(shuffle, self.tuning.retry_for, Shuffle::retry_for)
    }

    /// Fails if a server has more partitions than the job. Each is asked about its first map.
    fn check_surplus(&self) -> Result<()> {
        let Some(servers) = self.plan.servers.as_ref().filter(|servers| servers.checks_surplus)
        else {
            return Ok(());
        };
        let pairs = servers.hosts.iter().zip(&self.plan.job.maps.list);
        let pairs = pairs.map(|(host, map)| (host.as_str(), &*map.id));
        let shuffle = self.shuffle(servers, self.plan.job_partitions);
        surplus::check(&shuffle, pairs, || self.watch.has_stopped())
    }

    /// Tells the engine where every map is.
    fn announce(&self, inputs: Inputs, partition: u32) -> Result<()> {
        for (position, map) in self.plan.job.maps.list.iter().enumerate() {
            match inputs.add(map.number, self.sources.of(position, partition)?) {
                Ok(()) => {}
                // The reduce has stopped, and reading `Groups` will report why.
                Err(Error::Stopped(_)) => break,
                Err(error) => return Err(explain::reducer_error(self.plan, error.into())),
            }
        }
        Ok(())
    }

    /// Reduces into the partition's file, or onto stdout.
    fn write(&self, groups: Groups, report: &mut PartitionReport) -> Result<(), ReducerError> {
        match &self.files {
            Some(files) => self.reduce(groups, files.part(report.partition)?, report)?.finish()?,
            None if self.plan.prints() => {
                let turn = self.reduce(groups, self.stdout.of(report.partition), report)?;
                turn.finish().map_err(OutputError::Write)?;
            }
            None => _ = self.reduce(groups, io::sink(), report)?,
        }
        Ok(())
    }

    fn reduce<W: Write + Send>(
        &self,
        mut groups: Groups,
        out: W,
        report: &mut PartitionReport,
    ) -> Result<W, ReducerError> {
        let Settings { concurrent_reduces: reduces, threads, .. } = self.settings;
        let compressing_bytes =
            self.tuning.compressing_bytes(self.plan, Concurrency { reduces, threads });
        let options = self
            .plan
            .sink_options
            .clone()
            .executor(self.node.executor(), compressing_bytes as usize);
        let mut sink = Sink::with_options(out, &self.plan.format, &options)?;
        let mut audit = self.plan.digest.then(|| Audit::new(self.plan.records.sort.order.clone()));
        let mut observer = audit.as_mut().map(|audit| {
            |record: Record<'_>| audit.add(record.key, record.value, record.starts_group)
        });
        let mut observe = observer.as_mut().map(|observer| observer as builtin::Observer<'_>);
        match &self.plan.reducer {
            Reducer::Identity => builtin::identity(groups, &mut sink, observe)?,
            Reducer::Null => builtin::null(groups, observe)?,
            Reducer::Count => builtin::count(groups, &mut sink, observe)?,
            Reducer::Sum(sum) => builtin::sum(groups, *sum, &mut sink, observe)?,
            Reducer::Pipe(pipe) => {
                let (partition, watch) = (report.partition, &*self.watch);
                let on_event = |event: PipeEvent| match event {
                    PipeEvent::Counter { group, name, amount } => {
                        if !report.count(group, name, amount) {
                            let counter = format!("{group},{name},{amount}");
                            watch
                                .observer
                                .log(&format!("no room in the report for counter {counter}"));
                        }
                    }
                    PipeEvent::Status(status) => report.set_status(status),
                    PipeEvent::Log(line) => watch.observer.log(line),
                };
                let observe =
                    |record: Record<'_>| observe.iter_mut().for_each(|observe| observe(record));
                let scratch_dirs = &self.settings.scratch_dirs;
                let scratch = scratch_dirs.iter().cycle().nth(partition as usize);
                let dirs = PipeDirs {
                    output: self.files.as_ref(),
                    scratch: scratch.map(|dir| &**dir),
                    forbids_sharing: self.tuning.concurrent_reduces.is_none(),
                };
                pipe.run_in(dirs, &mut groups, partition, &mut sink, observe, on_event)?;
            }
        }
        if let Some(audit) = audit {
            audit.record_in(report);
        }
        Ok(sink.finish()?)
    }
}

/// Whether an error from a try in one pass may go away if the map outputs are staged. Until the
/// checksum is reached, damaged bytes can look like any other fault in the data.
fn may_be_transient(error: &ReducerError) -> bool {
    matches!(
        error,
        ReducerError::Sum(_)
            | ReducerError::Output(OutputError::Format(_))
            | ReducerError::Input(
                Error::Damaged { .. }
                    | Error::Malformed { .. }
                    | Error::WrongKeyType { .. }
                    | Error::Unsorted { .. }
                    | Error::KeyTooLarge { .. }
                    | Error::RecordTooLarge { .. }
                    | Error::CodecTooLarge { .. }
                    | Error::Combiner(_)
                    | Error::ServerFull { .. }
                    | Error::Congested { .. }
            )
    )
}
