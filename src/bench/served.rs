//! The benchmark's server: generates a workload, and serves it together with its [`Offer`].
//!
//! Invariant: the workload's directory is removed when its server stops.

use std::fs::{self, File};
use std::io;
use std::num::NonZeroU64;

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::generate::generate;
use super::limits::Drain;
use super::offer::{self, JOB_ID, Offer};
use super::room;
use super::workload::WorkloadFlags;
use crate::NodeBuilder;
use crate::job::error::usage;
use crate::job::interrupt::{Hook, Interrupt};
use crate::job::runner::Tuning;
use crate::job::{JobDir, MANIFEST_FILE, Overrides, set};
use crate::serve::{Server, ServerBuilder};

pub struct Served {
    pub server: Server,
    /// The shuffle's secret.
    pub token: String,
    _dir: TempDir,
    /// Dropped last, so that the hook stays registered while `_dir` is removed, which can take seconds.
    _clean_up: Hook,
}

impl Served {
    /// `on_progress` is passed to [`generate`]. `cannot_listen` turns a failure to listen into the caller's error.
    pub fn start(
        address: &str,
        token: Option<String>,
        flags: &WorkloadFlags,
        tuning: &Tuning,
        interrupt: &Interrupt,
        on_progress: impl Fn(u64) + Sync,
        cannot_listen: impl FnOnce(io::Error) -> anyhow::Error,
    ) -> Result<Self> {
        let ((shape, spec), parent) = (flags.resolve(tuning), flags.data_dir());
        room::check(Some(&parent), &[], &shape)?;
        // Declared before `dir`, so that it is dropped after `dir` on an error too.
        let clean_up;
        let dir = tempfile::Builder::new()
            .prefix("ringmerge-bench-")
            .tempdir_in(&parent)
            .map_err(|error| usage!("--data {}: {error}", parent.display()))?;
        let abandoned = dir.path().to_owned();
        clean_up = interrupt.on_abandon(move || drop(fs::remove_dir_all(abandoned)));

        let sort_bytes = NodeBuilder::default_memory().max(shape.default_memory_bytes);
        let totals = generate(&spec, dir.path(), sort_bytes, interrupt, on_progress)?;
        // Otherwise the kernel would write the workload back while the runs are timed.
        nix::unistd::syncfs(File::open(dir.path())?)?;

        let job = JobDir::open(dir.path(), &Overrides::default())?;
        let token = token.map_or_else(random_token, Ok)?;
        let mut builder = server_of(JobDir::open(dir.path(), &Overrides::default())?, &token);
        builder = set(builder, flags.rate.and_then(NonZeroU64::new), ServerBuilder::rate);
        let server = builder.start(address).map_err(cannot_listen)?;

        // This also works for a server on 0.0.0.0, since Linux connects that address to loopback.
        let (hosts, secret) = (&[server.address().to_string()], token.as_bytes().into());
        let drain = Drain { hosts, secret, job_id: JOB_ID, job: &job };
        let offer = Offer {
            shape,
            manifest: fs::read_to_string(dir.path().join(MANIFEST_FILE))?,
            totals,
            loopback_bytes_per_s: drain.bytes_per_s(interrupt)?,
            rate_limit_bytes_per_s: flags.rate,
        };
        offer.write(dir.path())?;
        Ok(Self { server, token, _dir: dir, _clean_up: clean_up })
    }
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("cannot generate a random token: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn server_of(job: JobDir, token: &str) -> ServerBuilder {
    let own_prefix = job.id.replacen("job_", "attempt_", 1);
    let (dir, files_of) = (job.dir, job.maps.into_lookup());
    Server::builder(JOB_ID, token, move |id| match id {
        offer::MAP_ID => Some(Offer::files(&dir)),
        // A client of several servers uses the first server's attempt ids, so replace their prefix with ours.
        _ => files_of(&format!("{own_prefix}_m_{}", id.rsplit_once("_m_")?.1)),
    })
}
