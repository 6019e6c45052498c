//! The `ringmerge` command: parses the command line, runs the subcommand and picks the exit status.

mod bench;
mod console;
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
mod report_text;
mod reporting;
mod serve;
mod sort;
mod stdio;
mod trace;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::lines;

const EXAMPLES: &str = "\
Examples:
  ringmerge sort -t, -k1,1 --reducer sum --value 3 sales.csv
  ringmerge bench
  ringmerge reduce /hadoop/nm-local-dir --conf job.xml --history job.jhist --output out

Sizes are binary: 64k, 512m, 2GiB. Durations look like 500ms, 30s, 3m.
Exit status: 0 done, 1 the run failed, 2 the command line or settings are wrong, 3 done but the
report could not be written, 4 slower than the baseline, 128 + n on signal n.";

/// Sort, merge and reduce inside a hard memory cap: text files, and Hadoop's map outputs
#[derive(Parser)]
#[command(name = "ringmerge", version, after_help = EXAMPLES, max_term_width = 100)]
enum Verb {
    /// Sort lines of text, or count or sum them by key
    Sort(Box<sort::Args>),
    /// Merge text files whose lines are already sorted
    Merge(Box<sort::Args>),
    /// Measure a reduce on this machine, and say what limits it
    Bench(Box<bench::Args>),
    /// Fetch or read a job's map outputs, merge them and run a reducer
    Reduce(Box<reduce::Args>),
    /// Serve a job's map outputs as Hadoop's ShuffleHandler does
    Serve(serve::Args),
    /// Write a job directory of synthetic map outputs
    Gen(generate::Args),
    /// Write a job directory from text files
    Pack(Box<pack::Args>),
    /// Show and verify map outputs
    Inspect(inspect::Args),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    // In GNU sort, `-t=` makes `=` the separator. Clap would drop that `=`, so double it.
    let arguments = Vec::from_iter(
        std::env::args_os().map(|word| if word == "-t=" { "-t==".into() } else { word }),
    );
    let reads_lines = arguments
        .get(1)
        .is_some_and(|verb| ["sort", "merge", "pack"].iter().any(|name| verb == name));
    let verb = match Verb::try_parse_from(arguments) {
        Ok(verb) => verb,
        // Clap's own printing fails on a full non-blocking pipe, so write the help through `stdio`.
        Err(help) if !help.use_stderr() && !std::io::stdout().is_terminal() => {
            let written = write!(stdio::stdout(), "{help}").context(Stdout);
            return written.map_or_else(|error| exit::fail(&error), |()| ExitCode::SUCCESS);
        }
        Err(error) => match sort::explain(&error).filter(|_| reads_lines) {
            Some(refusal) => return exit::fail(&usage!("{refusal}")),
            None => error.exit(),
        },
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
        Verb::Sort(args) => sort::run(lines::Verb::Sort, *args, interrupt),
        Verb::Merge(args) => sort::run(lines::Verb::Merge, *args, interrupt),
        Verb::Bench(args) => bench::run(*args, interrupt),
        Verb::Reduce(args) => reduce::run(*args, interrupt),
        Verb::Serve(args) => serve::run(args, interrupt),
        Verb::Gen(args) => generate::run(args, interrupt),
        Verb::Pack(args) => pack::run(*args, interrupt),
        Verb::Inspect(args) => inspect::run(args, interrupt),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Verb::command(), "ringmerge", &mut script);
            stdio::stdout().write_all(&script).context(Stdout)
        }
    }
}
