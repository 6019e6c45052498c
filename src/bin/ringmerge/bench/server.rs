//! The benchmark's server process, which serves either another machine or its own parent.
//!
//! Invariant: a child server exits when its parent does, even if the parent is killed.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;
use ringmerge::bench::served::Served;
use ringmerge::bench::workload::WorkloadFlags;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::{Hook, Interrupt};
use ringmerge::job::runner::Tuning;

use crate::serve::listen_error;
use crate::{progress, stdio};

/// Serves until a signal comes. Once it is ready, it prints the command for the client to run.
pub fn serve(
    address: &str,
    token: Option<String>,
    flags: &WorkloadFlags,
    tuning: &Tuning,
    interrupt: &Interrupt,
) -> Result<()> {
    let cannot_listen = |error| listen_error("--serve", address, error);
    // Try the address now, so that a bad one fails before the workload is generated.
    TcpListener::bind(address).map_err(cannot_listen)?;
    let bar = progress::bytes_bar("generating", Some(flags.resolve(tuning).0.bytes));
    let on_progress = move |bytes| bar.inc(bytes);
    let served =
        Served::start(address, token, flags, tuning, interrupt, on_progress, cannot_listen)?;
    let (address, token) = (public_address(served.server.address())?, &served.token);
    writeln!(stdio::stdout(), "ringmerge bench --from {address} --token {token}")
        .context(Stdout)?;
    interrupt.wait();
    interrupt.check()
}

/// The child's side of a [`LocalServer`].
pub fn serve_parent(flags: &WorkloadFlags, tuning: &Tuning, interrupt: &Interrupt) -> Result<()> {
    // If the parent has died already, its pipe is closed, so `serve` fails when it prints the command.
    nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?;
    serve("127.0.0.1:0", None, flags, tuning, interrupt)
}

fn public_address(address: SocketAddr) -> Result<String> {
    if !address.ip().is_unspecified() {
        return Ok(address.to_string());
    }
    let machine = nix::sys::utsname::uname()?;
    Ok(format!("{}:{}", machine.nodename().display(), address.port()))
}

/// A child process of this executable that serves the workload on loopback.
pub struct LocalServer {
    pub address: String,
    pub token: String,
    child: Child,
    /// Forwards a signal to the child. It is dropped before the child is reaped, so that it never signals a reused pid.
    hook: Option<Hook>,
}

impl LocalServer {
    /// Starts the child with these flags of `bench`, and waits until it has generated the workload.
    pub fn start(flags: &[OsString], interrupt: &Interrupt) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["bench", "--serve-parent"])
            .args(flags)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the server's process")?;
        let (stdout, pid) = (child.stdout.take().expect("it is piped"), pid_of(&child));
        let hook = Some(interrupt.on_signal(move || _ = kill(pid, Signal::SIGTERM)));
        let mut server = Self { address: String::new(), token: String::new(), child, hook };

        let mut command = String::new();
        BufReader::new(stdout).read_line(&mut command)?;
        if let [.., "--from", address, "--token", token] =
            command.split_whitespace().collect::<Vec<_>>()[..]
        {
            (server.address, server.token) = (address.into(), token.into());
            return Ok(server);
        }
        // The child has failed, and has printed the reason on stderr.
        server.hook = None;
        Err(match server.child.wait()? {
            status if status.code() == Some(2) => usage!("no workload was generated"),
            status => anyhow!("no workload was generated ({status})"),
        })
    }

    pub fn cpu_clock(&self) -> Result<ClockId> {
        Ok(ClockId::pid_cpu_clock_id(pid_of(&self.child))?)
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
