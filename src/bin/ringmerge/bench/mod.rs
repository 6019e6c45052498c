//! `ringmerge bench`: how fast a reduce goes on this machine, what stops it and what to change.

mod perf;
mod runs;
mod series;
mod server;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ringmerge::bench::limits::Limits;
use ringmerge::bench::machine::Machine;
use ringmerge::bench::measure::Bench;
use ringmerge::bench::offer::{Offer, Ticket};
use ringmerge::bench::report::{Format, Report};
use ringmerge::bench::room;
use ringmerge::bench::sweep::{self, Axis};
use ringmerge::bench::workload::{self, WorkloadFlags};
use ringmerge::job::error::Stdout;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::{self, ReducerName, Tuning, Work};
use ringmerge::job::units;

use crate::console::Console;
use crate::report_file::ReportFile;
use crate::trace::{self, Trace};
use crate::{progress, stdio};
use perf::PerfControl;
use runs::TimedRuns;
use series::HistogramLog;
use server::LocalServer;

/// A reduce outlasts a node's restart, but a benchmark whose server has gone is over.
const RETRY_FOR: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    mut_arg("memory", |flag| flag.help("The hard cap, 16m or more [default: the workload's]")),
    mut_arg("cores", |flag| flag.help("Pin the stages and the reducer to these cores, such as 0,2,4-7")),
    mut_arg("retry_for", |flag| flag.help("End the run when a map has kept failing for this long [default: 5s]"))
)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    runs: Runs,
    #[command(flatten)]
    ends: Ends,
    #[command(flatten)]
    tuning: Tuning,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Runs")]
struct Runs {
    /// What to do with each key's values; the output is discarded [default: the workload's]
    #[arg(long)]
    reducer: Option<ReducerName>,
    /// Run this Hadoop Streaming reducer, and discard its output
    #[arg(long, value_name = "COMMAND", conflicts_with = "reducer")]
    pipe: Option<String>,
    /// Timed runs, after one warm-up
    #[arg(long, value_name = "N", default_value = "5")]
    repeat: NonZeroUsize,
    /// Keep starting runs for this long
    #[arg(long, value_parser = units::positive_duration, conflicts_with = "repeat")]
    duration: Option<Duration>,
    /// Try each value of memory, cores, merge-factor or io, as in memory=64m,1g; repeat to cross them
    #[arg(long, value_name = "NAME=LIST", value_parser = Axis::parse)]
    sweep: Vec<Axis>,
    /// How to print the report
    #[arg(long, default_value = "text", help_heading = "Report")]
    format: Format,
    /// Also write the report here as JSON
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    report: Option<PathBuf>,
    /// Print a line of JSON this often, and the report on stderr
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration, help_heading = "Report")]
    interval: Option<Duration>,
    /// Write each run's latencies here, in HdrHistogram's log format
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    histogram_log: Option<PathBuf>,
    #[arg(long, value_name = "FILE", help = trace::HELP, help_heading = "Report")]
    trace: Option<PathBuf>,
    /// The two FIFOs of perf's --control, to turn its events on for the timed runs alone
    #[arg(long, value_names = ["CTL", "ACK"], num_args = 2, action = clap::ArgAction::Set, help_heading = "Report")]
    perf_control: Vec<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Two machines")]
struct Ends {
    /// Only generate and serve, and print the command for the other machine; 0.0.0.0 lets it in
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = [
        "Runs", "from", "scratch", "scratch_limit", "merge_factor", "max_key_size",
        "concurrent_reduces", "threads", "cores", "io", "sqpoll", "read_timeout", "retry_for",
    ])]
    serve: Option<String>,
    /// Run against the workload of that `bench --serve`
    #[arg(long, value_name = "HOST:PORT", value_parser = runner::host, requires = "token", conflicts_with = "WorkloadFlags")]
    from: Option<String>,
    /// The token that it printed
    #[arg(long, requires = "from", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    token: Option<String>,
    /// Serve the workload of this call to the process that made it
    #[arg(long, hide = true)]
    serve_parent: bool,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let Args { workload, runs, ends, mut tuning } = args;
    if ends.serve_parent {
        return server::serve_parent(&workload, &tuning, interrupt);
    }
    if let Some(address) = &ends.serve {
        return server::serve(address, &workload, &tuning, interrupt);
    }

    tuning.retry_for.get_or_insert(RETRY_FOR);
    let points = sweep::points(&runs.sweep, &tuning)?;
    let scratch_dirs = room::scratch_dirs(&tuning)?;
    let report_file = runs.report.as_deref().map(ReportFile::prepare).transpose()?;
    let mut timed_runs = TimedRuns {
        repeat: runs.repeat.get(),
        duration: runs.duration,
        interval: runs.interval,
        status: progress::bar("{msg}", None),
        interrupt,
        trace: runs.trace.as_deref().map(Trace::create).transpose()?,
        histograms: runs.histogram_log.as_deref().map(HistogramLog::create).transpose()?,
        perf: PerfControl::open(&runs.perf_control)?,
    };

    let (ticket, server) = match ends.from.zip(ends.token) {
        Some((address, token)) => (Ticket { address, token }, None),
        None => {
            let (shape, _) = workload.resolve(&tuning);
            room::check(Some(&workload.data_dir()), &scratch_dirs, &shape)?;
            let (ticket, server) = LocalServer::start(interrupt)?;
            (ticket, Some(server))
        }
    };
    let offer = Offer::fetch(&ticket, &tuning)?;
    room::check(None, &scratch_dirs, &offer.shape)?;
    let work = Work {
        from: vec![ticket.address.clone()],
        reducer: runs.reducer.or(Some(offer.shape.reducer()?)),
        pipe: runs.pipe.clone(),
        discard: true,
        lists_partitions: true,
        servers_gave_settings: true,
        ..Work::default()
    };
    let plan = offer.plan(&ticket, &work)?;

    timed_runs.status.set_message("measuring this machine's limits");
    let limits = Limits::measure(&plan, &offer, &scratch_dirs, interrupt)?;
    let bench = Bench {
        plan,
        offer: &offer,
        limits: &limits,
        server: server.as_ref().map(LocalServer::cpu_clock).transpose()?,
        observer: Console::new(false),
        interrupt,
    };
    let results = timed_runs.measure(bench, points);
    timed_runs.status.finish_and_clear();
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        machine: Machine::this()?,
        server: server.is_none().then_some(ticket.address),
        reducer: runs
            .pipe
            .clone()
            .unwrap_or_else(|| work.reducer.map(workload::name_of).unwrap_or_default()),
        workload: offer.shape,
        limits,
        interrupted: interrupt.check().is_err(),
        results: results?,
    };

    timed_runs.trace.map(Trace::finish).transpose()?;
    report_file.map(|file| file.write(&report)).transpose()?;
    let text = report.render(runs.format)?;
    match runs.interval {
        Some(_) => stdio::stderr().write_all(&text)?,
        None => stdio::stdout().write_all(&text).context(Stdout)?,
    }
    interrupt.check()
}
