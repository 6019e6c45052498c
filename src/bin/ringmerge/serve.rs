//! `ringmerge serve`: serves a job directory until a signal comes.

use std::io::{self, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringmerge::job::certificates::Certificates;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::set;
use ringmerge::job::units;
use ringmerge::job::{JobDir, Overrides, definition};
use ringmerge::serve::{Server, ServerBuilder};

use crate::report_file::ReportFile;
use crate::stdio;

#[derive(clap::Args)]
pub struct Args {
    /// A job directory, or a directory tree of Hadoop's map outputs; its file `secret` holds the shuffle key
    dir: PathBuf,
    /// The job to serve, when DIR holds several
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// The job's .jhist: serve the attempts that succeeded, instead of the latest of each map
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    /// Accepted for compatibility with `reduce`; it has no effect, since clients name the attempts that they want
    #[arg(long, conflicts_with = "history")]
    trust_tree: bool,
    /// Set a Hadoop property, such as the HMAC algorithm; may be repeated
    #[arg(short = 'D', value_name = "KEY=VALUE", value_parser = definition)]
    define: Vec<(String, String)>,
    /// The job's job.xml
    #[arg(long, value_name = "FILE")]
    conf: Option<PathBuf>,
    /// Where to listen; port 0 picks a free port, and host 0.0.0.0 accepts other machines
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:13562")]
    listen: String,
    /// The number of threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Send at most this many bytes per second, over all connections
    #[arg(long, value_name = "SIZE", value_parser = units::bulk_size)]
    rate: Option<u64>,
    /// Keep connections open even for clients that do not ask for keep-alive, such as Hadoop's
    #[arg(long)]
    keep_alive: bool,
    /// Tell clients beyond this many to retry later [default: 4096, or fewer if the limit on open files is low]
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// Drop a client that takes longer than this to send a request [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    idle_timeout: Option<Duration>,
    /// Drop a client that leaves a reply unread for longer than this [default: 3m]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    stall_timeout: Option<Duration>,
    /// On SIGINT or SIGTERM, write the server's counters and CPU time here as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    certificates: Certificates,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let (_, open_files_max) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // If the limit cannot be raised, the server accepts fewer connections.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, open_files_max, open_files_max);

    let report =
        args.report.as_deref().map(|path| ReportFile::prepare("--report", path)).transpose()?;
    let overrides = Overrides {
        define: args.define,
        conf: args.conf,
        job: args.job,
        history: args.history,
        trust_tree: args.trust_tree,
        ..Overrides::default()
    };
    let job = JobDir::open(&args.dir, &overrides)?;
    let (secret, hmac) = (job.secret()?, job.hmac()?);
    let mut builder = Server::builder(job.id, secret, job.maps.into_lookup());
    builder = builder.hmac(hmac).keep_alive(args.keep_alive);
    builder = set(builder, args.certificates.server()?, ServerBuilder::tls);
    builder = set(builder, args.threads, ServerBuilder::threads);
    builder = set(builder, args.rate.and_then(NonZeroU64::new), ServerBuilder::rate);
    builder = set(builder, args.max_connections, ServerBuilder::max_connections);
    builder = set(builder, args.idle_timeout, ServerBuilder::idle_timeout);
    builder = set(builder, args.stall_timeout, ServerBuilder::stall_timeout);
    let server = builder
        .start(&args.listen)
        .map_err(|error| listen_error("--listen", &args.listen, error))?;

    writeln!(stdio::stdout(), "ready {}", server.address()).context(Stdout)?;
    interrupt.wait();
    report.map_or(Ok(()), |report| report.write_json(&server.stats()))?;
    interrupt.check()
}

/// The error for a server that cannot listen on `address`, which came from `flag`.
pub fn listen_error(flag: &str, address: &str, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::InvalidInput => {
            usage!("{flag} {address}: expected HOST:PORT, such as 127.0.0.1:13562")
        }
        _ => anyhow::Error::new(error).context(format!("cannot listen on {address}")),
    }
}
