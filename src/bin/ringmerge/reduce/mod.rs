//! `ringmerge reduce`: runs a [`Plan`], and shows its progress and its report.

mod console;
mod text;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::{Plan, Tuning, Work, run_plan, with_reruns};
use ringmerge::job::{JobDir, Overrides};

use crate::exit::AfterCommit;
use crate::report_file::ReportFile;
use crate::stdio;
use crate::trace::{self, Trace};
pub use console::Console;
use text::Text;

#[derive(clap::Args)]
pub struct Args {
    /// A job directory, or any tree of file.out and file.out.index that Hadoop left behind
    dir: PathBuf,
    #[command(flatten)]
    work: Work,
    /// Write the report here as JSON
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    report: Option<PathBuf>,
    #[arg(long, value_name = "FILE", help = trace::HELP, help_heading = "Report")]
    trace: Option<PathBuf>,
    /// Print the report on stderr even if that is no terminal
    #[arg(long, short, help_heading = "Report")]
    verbose: bool,
    /// Show neither progress nor the report on a terminal
    #[arg(long, short, conflicts_with = "verbose", help_heading = "Report")]
    quiet: bool,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    overrides: Overrides,
}

pub fn run(mut args: Args, interrupt: &Interrupt) -> Result<()> {
    let report_file = args.report.as_deref().map(ReportFile::prepare).transpose()?;
    args.overrides.memory_bytes = args.tuning.memory;
    let may_show_report = args.verbose || args.work.digest || io::stderr().is_terminal();
    args.work.lists_partitions = report_file.is_some() || may_show_report;
    let plan = Plan::new(JobDir::open(&args.dir, &args.overrides)?, &args.work)?;
    // Records on the terminal would be torn by the bar, and scrolled away by the report.
    let has_terminal = io::stderr().is_terminal() && !(plan.prints() && io::stdout().is_terminal());
    let is_watched = has_terminal && !args.quiet;

    if args.work.pipe.is_none() {
        crate::descriptors::raise_limit();
    }
    let trace = args.trace.as_deref().map(Trace::create).transpose()?;
    let console = Console::new(is_watched);
    let report = with_reruns(&plan, &args.tuning, stdio::stdout(), &*console, |node, stdout| {
        trace::record(trace.as_ref(), node, || {
            run_plan(&plan, &args.tuning, node, stdout, console.clone(), interrupt)
        })
    });
    console.clear();
    let report = report?;
    let traced = trace.map_or(Ok(()), Trace::finish);
    // Digests that were asked for have to be shown somewhere.
    if args.verbose || is_watched || (args.work.digest && report_file.is_none() && !args.quiet) {
        let _ = write!(BufWriter::new(stdio::stderr()), "{}", Text(&report));
    }
    report_file.map_or(Ok(()), |file| file.write(&report)).and(traced).context(AfterCommit)
}
