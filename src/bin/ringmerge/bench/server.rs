//! The serving end: generates a workload and serves it, to another machine or to its parent.
//!
//! Invariant: the workload's directory goes when its server does, and a child server goes when its
//! parent does, even if that is killed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroU64;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;
use ringmerge::NodeBuilder;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::{Hook, Interrupt};
use ringmerge::job::runner::Tuning;
use ringmerge::job::set;
use ringmerge::job::{JobDir, MANIFEST_FILE, Overrides};
use ringmerge::serve::{Server, ServerBuilder};

use super::limits::Drain;
use super::offer::{self, JOB_ID, Offer};
use super::workload::WorkloadFlags;
use super::{Ticket, room};
use crate::generate::generate;
use crate::serve::listen_error;

/// Serves until a signal comes. Prints the other end's command once it can be run.
pub fn serve(
    address: &str,
    flags: &WorkloadFlags,
    tuning: &Tuning,
    interrupt: &Interrupt,
) -> Result<()> {
    let cannot_listen = |error| listen_error("--serve", address, error);
    // A bad address should not wait for the generator.
    TcpListener::bind(address).map_err(cannot_listen)?;
    let ((shape, spec), parent) = (flags.resolve(tuning), flags.data_dir());
    room::check(Some(&parent), &[], &shape)?;
    // Declared first, so that it outlives the removal of the directory, which can take seconds.
    let _clean_up;
    let dir = tempfile::Builder::new()
        .prefix("ringmerge-bench-")
        .tempdir_in(&parent)
        .map_err(|error| usage!("--data {}: {error}", parent.display()))?;
    let abandoned = dir.path().to_owned();
    _clean_up = interrupt.on_abandon(move || drop(fs::remove_dir_all(abandoned)));

    let sort_bytes = NodeBuilder::default_memory().max(shape.default_memory_bytes);
    let totals = generate(&spec, dir.path(), sort_bytes, interrupt)?;
    // Otherwise the kernel would write the workload back while the runs are timed.
    nix::unistd::syncfs(File::open(dir.path())?)?;

    let job = JobDir::open(dir.path(), &Overrides::default())?;
    let token = format!("{:032x}", u128::from_le_bytes(random()?));
    let mut builder = server_of(JobDir::open(dir.path(), &Overrides::default())?, &token);
    builder = set(builder, flags.rate.and_then(NonZeroU64::new), ServerBuilder::rate);
    let server = builder.start(address).map_err(cannot_listen)?;

    // Linux takes the unspecified address for loopback.
    let drain =
        Drain { address: &server.address().to_string(), secret: token.as_bytes(), job: &job };
    let offer = Offer {
        shape,
        manifest: fs::read_to_string(dir.path().join(MANIFEST_FILE))?,
        totals,
        loopback_bytes_per_s: drain.bytes_per_s(interrupt)?,
        rate_limit_bytes_per_s: flags.rate,
    };
    offer.write(dir.path())?;

    let address = public_address(server.address())?;
    writeln!(io::stdout(), "ringmerge bench --from {address} --token {token}").context(Stdout)?;
    interrupt.wait();
    interrupt.check()
}

/// The child's side of a [`LocalServer`].
pub fn serve_parent(flags: &WorkloadFlags, tuning: &Tuning, interrupt: &Interrupt) -> Result<()> {
    // A parent that died before this has closed the pipe, and then printing the command fails.
    nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?;
    serve("127.0.0.1:0", flags, tuning, interrupt)
}

fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no random token: {error}"))?;
    Ok(bytes)
}

fn server_of(job: JobDir, token: &str) -> ServerBuilder {
    let (dir, files_of) = (job.dir, job.maps.into_lookup());
    Server::builder(JOB_ID, token, move |id| match id {
        offer::MAP_ID => Some(Offer::files(&dir)),
        _ => files_of(id),
    })
}

fn public_address(address: SocketAddr) -> Result<String> {
    if !address.ip().is_unspecified() {
        return Ok(address.to_string());
    }
    let machine = nix::sys::utsname::uname()?;
    Ok(format!("{}:{}", machine.nodename().display(), address.port()))
}

/// This executable again, with the same flags, serving on loopback.
pub struct LocalServer {
    child: Child,
    /// Dropped before the child is reaped, so that it never signals an id that was reused.
    hook: Option<Hook>,
}

impl LocalServer {
    /// Returns once the workload is generated.
    pub fn start(interrupt: &Interrupt) -> Result<(Ticket, Self)> {
        let mut arguments = std::env::args_os().skip(1);
        let mut child = Command::new(std::env::current_exe()?)
            .args(arguments.next())
            .arg("--serve-parent")
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the server's process")?;
        let (stdout, pid) = (child.stdout.take().expect("it is piped"), pid_of(&child));
        let hook = Some(interrupt.on_signal(move || _ = kill(pid, Signal::SIGTERM)));
        let mut server = Self { child, hook };

        let mut command = String::new();
        BufReader::new(stdout).read_line(&mut command)?;
        if let [.., "--from", address, "--token", token] =
            command.split_whitespace().collect::<Vec<_>>()[..]
        {
            let (address, token) = (address.into(), token.into());
            return Ok((Ticket { address, token }, server));
        }
        // The child has said why.
        server.hook = None;
        Err(match server.child.wait()? {
            status if status.code() == Some(2) => usage!("no workload was generated"),
            status => anyhow!("no workload was generated ({status})"),
        })
    }

    pub fn cpu_s(&self) -> Result<f64> {
        let clock = ClockId::pid_cpu_clock_id(pid_of(&self.child))?;
        Ok(Duration::from(clock.now()?).as_secs_f64())
    }
}

impl Drop for LocalServer {
    fn drop(&mut self) {
        if self.hook.take().is_some() {
            let _ = kill(pid_of(&self.child), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}
