//! The flags that ask for a run's report and trace, and what they do.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use ringmerge::job::runner::Report;

use crate::console::Console;
use crate::exit::AfterCommit;
use crate::report_file::{ReportFile, refuse_to_overwrite};
use crate::report_text::Text;
use crate::stdio;
use crate::trace::{self, Trace};

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct Reporting {
    /// Write the report here as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[arg(long, value_name = "FILE", help = trace::HELP)]
    trace: Option<PathBuf>,
    /// Print the report on stderr even if stderr is not a terminal
    #[arg(long, short)]
    pub verbose: bool,
    /// Show neither progress nor the report on a terminal
    #[arg(long, short, conflicts_with = "verbose")]
    pub quiet: bool,
}

impl Reporting {
    /// Fails if the report or the trace would replace one of `files`.
    pub fn refuse_to_overwrite<'a>(&self, files: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
        refuse_to_overwrite(&[("--report", &self.report), ("--trace", &self.trace)], files)
    }

    /// Calls `work`, and then shows and saves its report. If the run reads or prints its records on
    /// the terminal (`uses_terminal`), the progress bar and the report are hidden, since they would
    /// garble or scroll away the records.
    pub fn run(
        &self,
        uses_terminal: bool,
        work: impl FnOnce(Arc<Console>, Option<&Trace>) -> Result<Report>,
    ) -> Result<()> {
        let report_file =
            self.report.as_deref().map(|path| ReportFile::prepare("--report", path)).transpose()?;
        let trace = self.trace.as_deref().map(Trace::create).transpose()?;
        let is_watched = io::stderr().is_terminal() && !uses_terminal && !self.quiet;
        let console = Console::new(is_watched);
        let report = work(Arc::clone(&console), trace.as_ref());
        console.clear();
        let report = report?;
        let traced = trace.map_or(Ok(()), Trace::finish);
        if self.verbose || is_watched {
            let _ = write!(BufWriter::new(stdio::stderr()), "{}", Text(&report));
        }
        report_file.map_or(Ok(()), |file| file.write_json(&report)).and(traced).context(AfterCommit)
    }
}
