//! Runs functions side by side, on named threads that end before the call returns.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result};

/// Calls `work` once on each of `threads` threads and waits for them all.
pub fn run<T: Send>(
    name: &str,
    threads: usize,
    work: impl Fn() -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let spawn =
            |n| thread::Builder::new().name(format!("{name}-{n}")).spawn_scoped(scope, &work);
        let handles: Result<Vec<_>, _> = (0..threads).map(spawn).collect();
        let joined =
            handles.context("cannot start a thread")?.into_iter().map(|handle| handle.join());
        joined.map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic))).collect()
    })
}

/// Calls `work`, and on another thread `sample`: every `period`, and once more at the end.
pub fn sampling<T>(
    period: Duration,
    mut sample: impl FnMut() + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        let sampler = move || {
            while ended.recv_timeout(period) == Err(Timeout) {
                sample();
            }
            sample();
        };
        thread::Builder::new()
            .name("sampler".into())
            .spawn_scoped(scope, sampler)
            .context("cannot start a thread")?;
        work()
    })
}
