//! `ringmerge sort` and `ringmerge merge`: lines of text, with the flags of GNU sort.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::Resources;
use ringmerge::lines::{self, SortPlan, Verb, Work};

use crate::reporting::Reporting;
use crate::{descriptors, stdio, trace};

const EXAMPLES: &str = "\
The output is that of `LC_ALL=C sort -s` with the same flags. Other flags of GNU sort are refused.

Examples:
  ringmerge sort big.log.gz -o sorted.log
  ringmerge sort -t, -k2,2nr --header sales.csv
  ringmerge sort -t, -k1,1 --reducer sum --value 3 sales.csv
  ringmerge merge -u day-*.txt";

// In GNU sort, `-h` means --human-numeric-sort, so it must not print help and succeed.
#[derive(clap::Args)]
#[command(args_override_self = true, disable_help_flag = true, after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    reporting: Reporting,
}

// The flags that `bench sort` shares with `sort` and `merge`.
#[derive(Clone, clap::Args)]
pub struct Flags {
    #[command(flatten)]
    work: Work,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    resources: Resources,
    /// Like --memory, but a bare number is KiB, 25% is a share of the RAM, and a size under 16m is raised to 16m
    #[arg(short = 'S', long, value_name = "SIZE", value_parser = lines::buffer_size, conflicts_with = "memory")]
    buffer_size: Vec<u64>,
    /// The same as --scratch
    #[arg(short = 'T', long, value_name = "DIR")]
    temporary_directory: Vec<PathBuf>,
}

impl Flags {
    pub fn files(&self) -> &[PathBuf] {
        &self.work.reading.files
    }

    pub fn resolve(self) -> (Work, Resources) {
        let Self { work, mut resources, buffer_size, temporary_directory, .. } = self;
        resources.memory = resources.memory.or(buffer_size.into_iter().max());
        resources.scratch.extend(temporary_directory);
        (work, resources)
    }
}

pub fn run(verb: Verb, args: Args, interrupt: &Interrupt) -> Result<()> {
    let ((work, resources), reporting) = (args.flags.resolve(), args.reporting);
    reporting.refuse_to_overwrite(work.reading.files.iter().chain(&work.output))?;
    let plan = SortPlan::new(verb, &work, resources)?;
    if work.pipe.is_none() {
        descriptors::raise_limit();
    }
    let uses_terminal = plan.reads_terminal() || plan.prints() && io::stdout().is_terminal();
    reporting.run(uses_terminal, |console, trace| {
        let node = plan.start_node()?;
        trace::record(trace, &node, || {
            lines::run_plan(&plan, &node, Box::new(stdio::stdout()), console, interrupt)
        })
    })
}

/// If `error` is about an unsupported flag of GNU sort, returns a message that says so.
pub fn explain(error: &clap::Error) -> Option<String> {
    let flag = error
        .get(ContextKind::InvalidArg)
        .filter(|_| error.kind() == ErrorKind::UnknownArgument)?;
    lines::unsupported_flag(&flag.to_string())
}
