//! Gets each point of a sweep ready: its data, its server, and the machine's limits.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use ringmerge::bench::limits::Limits;
use ringmerge::bench::measure::Point;
use ringmerge::bench::offer::Offer;
use ringmerge::bench::room;
use ringmerge::bench::subject::Subject;
use ringmerge::bench::sweep::Swept;
use ringmerge::job::error::usage;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::runner::{Selection, Work};
use ringmerge::job::{JobDir, Overrides};

use super::call::Variant;
use super::flags::{Args, Verb};
use super::server::LocalServer;
use crate::console::Console;
use crate::descriptors;

/// The default of `--retry-for`. A real reduce waits for a server to restart, but a benchmark should fail quickly.
const RETRY_FOR: Duration = Duration::from_secs(5);

/// Prepares points, and caches the server and the probed limits for the next point.
pub struct Points<'a> {
    /// The running server, and the swept flags that shaped its workload.
    server: Option<(Swept, LocalServer)>,
    /// The probed limits, and the swept workload flags and scratch directories that they were measured for.
    limits: Option<((Swept, Vec<PathBuf>), Limits)>,
    status: ProgressBar,
    interrupt: &'a Interrupt,
}

impl<'a> Points<'a> {
    pub fn new(status: ProgressBar, interrupt: &'a Interrupt) -> Self {
        Self { server: None, limits: None, status, interrupt }
    }

    pub fn prepare(&mut self, mut variant: Variant) -> Result<Point<'a>> {
        variant.args.tuning.retry_for.get_or_insert(RETRY_FOR);
        let scratch_dirs = room::scratch_dirs(&variant.args.tuning)?;
        let subject = self.subject(&variant, &scratch_dirs)?;
        room::check(None, &scratch_dirs, &subject.shape)?;

        let probed = (variant.reshaping, scratch_dirs);
        let limits = match self.limits.take().filter(|(before, _)| *before == probed) {
            Some((_, limits)) => limits,
            None => {
                self.status.set_message("measuring this machine's limits");
                Limits::measure(&subject, &probed.1, self.interrupt)?
            }
        };
        self.limits = Some((probed, limits.clone()));
        Ok(Point {
            swept: variant.swept,
            tuning: variant.args.tuning,
            subject,
            limits,
            server: self.server.as_ref().map(|(_, server)| server.cpu_clock()).transpose()?,
            observer: Console::new(false),
            interrupt: self.interrupt,
        })
    }

    fn subject(&mut self, variant: &Variant, scratch_dirs: &[PathBuf]) -> Result<Subject> {
        let Args { own, runs, ends, tuning, verb, .. } = &variant.args;
        if let Some(Verb::Sort(flags)) = verb {
            let (work, _) = flags.clone().resolve();
            raise_limit_unless(work.pipe.is_some());
            return Subject::sort(work, variant.line.sort_call());
        }
        raise_limit_unless(runs.pipe.is_some());
        let mut work = Work {
            partition: own.partition.map(Selection::One),
            from: ends.from.clone(),
            reducer: runs.reducer,
            pipe: runs.pipe.clone(),
            certificates: own.certificates.clone(),
            ..Work::default()
        };
        if let Some(dir) = &own.job {
            let overrides = Overrides {
                define: own.define.clone(),
                conf: own.conf.clone(),
                history: own.history.clone(),
                trust_tree: own.trust_tree,
                memory_bytes: tuning.resources.memory,
                ..Overrides::default()
            };
            return Subject::job(JobDir::open(dir, &overrides)?, &work);
        }
        if work.certificates.client()?.is_some() {
            return Err(usage!("TLS is only for the servers of --job"));
        }
        let token = match &ends.token {
            Some(token) => token,
            None => {
                let server = self.server_of(variant, scratch_dirs)?;
                work.from.push(server.address.clone());
                &server.token
            }
        };
        let offers = work.from.iter().map(|address| Offer::fetch(address, token, tuning));
        Subject::generated(offers.collect::<Result<_>>()?, token, work)
    }

    fn server_of(&mut self, variant: &Variant, scratch_dirs: &[PathBuf]) -> Result<&LocalServer> {
        // Remove the previous workload before the next one takes disk space.
        self.server.take_if(|(reshaping, _)| *reshaping != variant.reshaping);
        if self.server.is_none() {
            let Args { workload, tuning, .. } = &variant.args;
            room::check(Some(&workload.data_dir()), scratch_dirs, &workload.resolve(tuning).0)?;
            let server =
                self.status.suspend(|| LocalServer::start(&variant.line.own, self.interrupt))?;
            self.server = Some((variant.reshaping.clone(), server));
        }
        Ok(&self.server.as_ref().expect("it has been started").1)
    }
}

/// Raises the limit on open files, unless a Streaming reducer would inherit it.
fn raise_limit_unless(has_pipe: bool) {
    if !has_pipe {
        descriptors::raise_limit();
    }
}
