//! `ringmerge reduce`: reduces a job's partitions.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::{JobPlan, Tuning, Work, run_plan, with_reruns};
use ringmerge::job::{JobDir, Overrides};

use crate::reporting::Reporting;
use crate::{descriptors, stdio, trace};

#[derive(clap::Args)]
pub struct Args {
    /// A job directory, or any directory tree with Hadoop's file.out and file.out.index files
    dir: PathBuf,
    #[command(flatten)]
    work: Work,
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    overrides: Overrides,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let Args { dir, mut work, mut reporting, tuning, mut overrides } = args;
    overrides.memory_bytes = tuning.resources.memory;
    // Digests are shown only in the report, so `--digest` prints it unless `--report` or `--quiet` is given.
    reporting.verbose |= work.digest && reporting.report.is_none() && !reporting.quiet;
    work.lists_partitions =
        reporting.report.is_some() || reporting.verbose || io::stderr().is_terminal();
    let plan = JobPlan::new(JobDir::open(&dir, &overrides)?, &work)?;
    if work.pipe.is_none() {
        descriptors::raise_limit();
    }
    reporting.run(plan.prints() && io::stdout().is_terminal(), |console, trace| {
        with_reruns(&plan, &tuning, stdio::stdout(), &*console, |node, stdout| {
            trace::record(trace, node, || {
                run_plan(&plan, &tuning, node, stdout, console.clone(), interrupt)
            })
        })
    })
}
