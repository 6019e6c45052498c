//! `ringmerge pack`: turns lines into a job directory.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringmerge::format::Codec;
use ringmerge::job::error::Stdout;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::Resources;
use ringmerge::job::{self, units};
use ringmerge::lines::{self, Reading};

use crate::console::Console;
use crate::exit::AfterCommit;
use crate::stdio;

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Without -k, the key ends at the first tab, or at -t. Without --value, the value is the other fields."
)]
pub struct Args {
    /// The job directory to write; it must be empty or absent
    #[arg(long, alias = "output", value_name = "DIR", value_parser = units::local_dir())]
    out: PathBuf,
    /// The number of partitions; a key's hash decides its partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = job::partition_count())]
    partitions: u32,
    /// The map output's codec: none, zlib, gzip, bzip2, snappy, lz4 or zstd
    #[arg(long, default_value = "none")]
    codec: Codec,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    resources: Resources,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let Args { out, partitions, codec, reading, resources } = args;
    let console = Console::new(io::stderr().is_terminal());
    let packed =
        lines::pack(&reading, (&out, codec, partitions), resources, console.clone(), interrupt);
    console.clear();
    let summary = job::summary(1, partitions, packed?);
    writeln!(stdio::stdout(), "{}: {summary}", out.display()).context(Stdout).context(AfterCommit)
}
