//! Starts a node's threads, named and pinned, and reads their clocks.

use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::{Pid, gettid};

use crate::error::{Error, Result};
use crate::report::{StageName, ThreadUse};

/// Called on each new thread with its name.
pub(crate) type StartHook = Arc<dyn Fn(&str) + Send + Sync>;

/// Dropping this waits for the threads, so their queues must be closed first.
pub(crate) struct Threads {
    cores: Vec<usize>,
    hook: Option<StartHook>,
    running: Vec<Running>,
}

struct Running {
    stage: StageName,
    id: Pid,
    handle: JoinHandle<()>,
}

impl Threads {
    pub fn new(cores: Vec<usize>, hook: Option<StartHook>) -> Self {
        Self { cores, hook, running: Vec::new() }
    }

    /// Starts a thread for each of `prepares`. The thread calls the closure, then runs the body
    /// that the closure returns.
    pub fn start<Body: FnOnce()>(
        &mut self,
        stage: StageName,
        prepares: impl ExactSizeIterator<Item = impl FnOnce() -> Result<Body> + Send + 'static>,
    ) -> Result<()> {
        // With a thread for each core, pin each to one core. Fewer threads may use all of `cores`.
        let has_one_each = !self.cores.is_empty() && prepares.len() >= self.cores.len();
        for prepare in prepares {
            let number = self.running.iter().filter(|thread| thread.stage == stage).count();
            let cores = if has_one_each {
                vec![self.cores[number % self.cores.len()]]
            } else {
                self.cores.clone()
            };
            let (name, hook) = (format!("rm-{}-{number}", stage.thread_name()), self.hook.clone());
            let (report, outcome) = mpsc::sync_channel(1);
            let thread = std::thread::Builder::new().name(name.clone()).spawn(move || {
                let prepared = pin(&cores).and_then(|()| {
                    hook.inspect(|hook| hook(&name));
                    prepare()
                });
                match prepared {
                    Ok(body) => {
                        let _ = report.send(Ok(gettid()));
                        body();
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            });
            let handle = thread.map_err(|cause| Error::system("start a thread", cause))?;
            let id =
                outcome.recv().map_err(|_| Error::Panicked("the thread-start hook".into()))??;
            self.running.push(Running { stage, id, handle });
        }
        Ok(())
    }

    pub fn usage(&self) -> Vec<ThreadUse> {
        self.running.iter().map(Running::usage).collect()
    }
}

impl Running {
    fn usage(&self) -> ThreadUse {
        let mut clock = 0;
        // SAFETY: the handle has not been joined, so the thread's id is valid.
        let found =
            unsafe { libc::pthread_getcpuclockid(self.handle.as_pthread_t() as _, &raw mut clock) }
                == 0;
        let cpu = found.then(|| ClockId::from_raw(clock).now().ok()).flatten();
        ThreadUse {
            name: self.handle.thread().name().unwrap_or_default().to_owned(),
            stage: self.stage,
            id: self.id.as_raw(),
            cpu_s: cpu.map_or(0.0, |time| Duration::from(time).as_secs_f64()),
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A caller's closure can hold the last reference to the node and drop it on one of these
        // threads, which must not join itself.
        let current = gettid();
        for thread in self.running.drain(..).filter(|thread| thread.id != current) {
            let _ = thread.handle.join();
        }
    }
}

fn pin(cores: &[usize]) -> Result<()> {
    if cores.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cores
        .iter()
        .try_for_each(|&core| set.set(core))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .map_err(|_| {
            Error::Invalid(format!(
                "cannot run on core(s) {cores:?}; name cores that this process may use"
            ))
        })
}
