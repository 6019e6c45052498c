//! `ringmerge gen`: writes a job directory of synthetic map outputs.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringmerge::bench::generate::{Spec, generate};
use ringmerge::job::error::Stdout;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::{self, units};

use crate::exit::AfterCommit;
use crate::{progress, stdio};

#[derive(clap::Args)]
pub struct Args {
    /// The job directory to write; it must be empty or absent
    #[arg(long, alias = "output", value_name = "DIR", value_parser = units::local_dir())]
    out: PathBuf,
    #[command(flatten)]
    spec: Spec,
    /// Memory for sorting; the largest map must fit
    #[arg(long, value_name = "SIZE", default_value = "2g", value_parser = units::memory)]
    memory: u64,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let bar = progress::bytes_bar("generating", Some(args.spec.bytes));
    let totals =
        generate(&args.spec, &args.out, args.memory, interrupt, move |bytes| bar.inc(bytes));
    let totals = totals?.into_iter().sum();
    let summary = job::summary(args.spec.maps as usize, args.spec.partitions, totals);
    writeln!(stdio::stdout(), "{}: {summary}", args.out.display())
        .context(Stdout)
        .context(AfterCommit)
}
