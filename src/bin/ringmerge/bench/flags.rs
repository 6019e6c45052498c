//! The flags of `bench`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgGroup;
use ringmerge::bench::Format;
use ringmerge::bench::sweep::Axis;
use ringmerge::bench::workload::WorkloadFlags;
use ringmerge::job::certificates::Certificates;
use ringmerge::job::runner::{self, ReducerName, Tuning};
use ringmerge::job::{self, units};

use crate::{sort, trace};

const EXAMPLES: &str = "\
Examples:
  ringmerge bench --workload spills --sweep memory=256m,1g
  ringmerge bench --job my-job --report before.json
  ringmerge bench --job my-job --baseline before.json --html change.html
  ringmerge bench --sweep threads=1,2,4 sort -t, -k2,2n sales.csv";

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    disable_help_subcommand = true,
    after_help = EXAMPLES,
    group(ArgGroup::new("served").args(["token", "job"])),
    group(ArgGroup::new("two_machines").args(["serve", "from"])),
    mut_arg("memory", |flag| flag.help("The hard memory cap, 16m or more [default: the workload's, or as in reduce]")),
    mut_arg("cores", |flag| flag.help("Pin the stages and the reducer to these cores, such as 0,2,4-7")),
    mut_arg("retry_for", |flag| flag.help("End the run when a map has kept failing for this long [default: 5s]"))
)]
pub struct Args {
    #[command(flatten)]
    pub workload: WorkloadFlags,
    #[command(flatten)]
    pub own: OwnJob,
    #[command(flatten)]
    pub runs: Runs,
    #[command(flatten)]
    pub ends: Ends,
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(subcommand)]
    pub verb: Option<Verb>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Runs")]
pub struct Runs {
    /// What to do with each key's values; the output is discarded [default: the workload's]
    #[arg(long)]
    pub reducer: Option<ReducerName>,
    /// Run this Hadoop Streaming reducer, and discard its output
    #[arg(long, value_name = "COMMAND", conflicts_with = "reducer")]
    pub pipe: Option<String>,
    /// The number of timed runs, after one warm-up [default: 5, then more for up to 30s until the noise is within 2%]
    #[arg(long, value_name = "N")]
    pub repeat: Option<NonZeroUsize>,
    /// Keep starting timed runs for this long
    #[arg(long, value_parser = units::positive_duration, conflicts_with = "repeat")]
    pub duration: Option<Duration>,
    /// Measure each listed value of a tuning or workload flag, or of reducer, as in memory=64m,1g;
    /// repeat it to measure every combination
    #[arg(long, value_name = "NAME=LIST", value_parser = Axis::parse)]
    pub sweep: Vec<Axis>,
    /// Compare with this earlier --report
    #[arg(long, value_name = "REPORT.json", help_heading = "Report")]
    pub baseline: Option<PathBuf>,
    /// Exit with status 4 if a result is slower than its baseline
    #[arg(long, requires = "baseline", help_heading = "Report")]
    pub fail_if_slower: bool,
    /// The smallest change in time that counts as faster or slower, against a baseline or within a sweep
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = percent, help_heading = "Report")]
    pub tolerance: f64,
    /// Also write the report here as an HTML page with charts
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    pub html: Option<PathBuf>,
    /// How to print the report
    #[arg(long, default_value = "text", help_heading = "Report")]
    pub format: Format,
    /// Also write the report here as JSON
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    pub report: Option<PathBuf>,
    /// Print the current rates and latencies as a line of JSON this often; the report then goes to stderr
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration, help_heading = "Report")]
    pub interval: Option<Duration>,
    /// Write each run's latencies here, in HdrHistogram's log format
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    pub histogram_log: Option<PathBuf>,
    #[arg(long, value_name = "FILE", help = trace::HELP, help_heading = "Report")]
    pub trace: Option<PathBuf>,
    /// The two FIFOs of perf's --control, so that perf records only the timed runs
    #[arg(long, value_names = ["CTL", "ACK"], num_args = 2, action = clap::ArgAction::Set, help_heading = "Report")]
    pub perf_control: Vec<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Two machines")]
pub struct Ends {
    /// Only generate and serve the workload, and print the command to run on the other machine;
    /// host 0.0.0.0 accepts other machines
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = [
        "Runs", "from", "scratch", "scratch_limit", "merge_factor", "max_key_size",
        "concurrent_reduces", "threads", "cores", "io", "sqpoll", "read_timeout", "retry_for",
    ])]
    pub serve: Option<String>,
    /// Fetch from these servers: `bench --serve` processes with the same workload, or the shuffle servers of --job
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = runner::host, requires = "served", conflicts_with = "WorkloadFlags")]
    pub from: Vec<String>,
    /// The token that `bench --serve` printed; also pass it to each additional `bench --serve`
    #[arg(long, requires = "two_machines", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub token: Option<String>,
    /// Serve the workload to the parent process, on loopback
    #[arg(long, hide = true)]
    pub serve_parent: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Your own job")]
pub struct OwnJob {
    /// Measure this job directory, or directory tree of Hadoop's map outputs, instead of a generated workload
    #[arg(long, value_name = "DIR", conflicts_with_all = ["WorkloadFlags", "serve", "token"])]
    pub job: Option<PathBuf>,
    /// Reduce only this partition
    #[arg(long, value_name = "N", requires = "job")]
    pub partition: Option<u32>,
    /// Set a Hadoop property; may be repeated
    #[arg(short = 'D', value_name = "KEY=VALUE", value_parser = job::definition, requires = "job")]
    pub define: Vec<(String, String)>,
    /// The job's job.xml
    #[arg(long, value_name = "FILE", requires = "job")]
    pub conf: Option<PathBuf>,
    /// The job's .jhist, used to check that a tree without job.json has every map's output
    #[arg(long, value_name = "FILE", requires = "job")]
    pub history: Option<PathBuf>,
    /// Assume that a tree without job.json has every map's output
    #[arg(long, requires = "job", conflicts_with = "history")]
    pub trust_tree: bool,
    #[command(flatten)]
    pub certificates: Certificates,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Measure a sort of text files; put the flags of bench before `sort`
    #[command(args_override_self = true, disable_help_flag = true)]
    Sort(sort::Flags),
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|&percent| (0.0..=1000.0).contains(&percent));
    percent.map(|percent: f64| percent / 100.0).ok_or("expected a percentage, such as 5")
}
