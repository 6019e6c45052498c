//! The `ringmerge` command: parses the call, runs its verb and picks the exit status.

mod bench;
mod descriptors;
mod exit;
mod generate;
mod inspect;
mod interrupt;
mod out_of_memory;
mod pack;
mod progress;
mod reduce;
mod report_file;
mod serve;
mod stdio;
mod trace;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use ringmerge::job::error::Stdout;
use ringmerge::job::interrupt::Interrupt;

const EXAMPLES: &str = "\
Examples:
  ringmerge bench
  ringmerge pack counts.tsv --out job && ringmerge reduce job --reducer sum
  ringmerge reduce /hadoop/nm-local-dir --conf job.xml --history job.jhist --output out

Sizes are binary: 64k, 512m, 2GiB. Durations look like 500ms, 30s, 3m.
Exit status: 0 done, 1 the run failed, 2 the call or its settings are wrong, 3 done but the
report could not be written, 128 + n on signal n.";

/// The reduce side of Hadoop MapReduce: fetch, merge and reduce inside a hard memory cap
#[derive(Parser)]
#[command(name = "ringmerge", version, after_help = EXAMPLES, max_term_width = 100)]
enum Verb {
    /// Measure a reduce on this machine, and say what limits it
    Bench(Box<bench::Args>),
    /// Fetch or read a job's map outputs, merge them and run a reducer
    Reduce(Box<reduce::Args>),
    /// Serve a job's map outputs as Hadoop's ShuffleHandler does
    Serve(serve::Args),
    /// Write a job directory of synthetic map outputs
    Gen(generate::Args),
    /// Write a job directory of your own key<TAB>value lines
    Pack(pack::Args),
    /// Show and verify map outputs
    Inspect(inspect::Args),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let verb = match Verb::try_parse() {
        Ok(verb) => verb,
        // Help that goes to a pipe, which may not block.
        Err(help) if !help.use_stderr() && !std::io::stdout().is_terminal() => {
            let written = write!(stdio::stdout(), "{help}").context(Stdout);
            return written.map_or_else(|error| exit::fail(&error), |()| ExitCode::SUCCESS);
        }
        Err(error) => error.exit(),
    };
    descriptors::grow_table();
    let interrupt = match interrupt::install().context("cannot start a thread to handle signals") {
        Ok(interrupt) => interrupt,
        Err(error) => return exit::fail(&error),
    };
    match run(verb, &interrupt) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => interrupt.exit_status().map_or_else(|| exit::fail(&error), ExitCode::from),
    }
}

fn run(verb: Verb, interrupt: &Interrupt) -> Result<()> {
    match verb {
        Verb::Bench(args) => bench::run(*args, interrupt),
        Verb::Reduce(args) => reduce::run(*args, interrupt),
        Verb::Serve(args) => serve::run(args, interrupt),
        Verb::Gen(args) => generate::run(args, interrupt),
        Verb::Pack(args) => pack::run(args, interrupt),
        Verb::Inspect(args) => inspect::run(args, interrupt),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Verb::command(), "ringmerge", &mut script);
            stdio::stdout().write_all(&script).context(Stdout)
        }
    }
}
