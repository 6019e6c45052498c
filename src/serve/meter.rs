//! Counts what the server does.

use std::cell::Cell;
use std::time::Duration;

use nix::time::ClockId;
use parking_lot::Mutex;

/// A server's totals since it started.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Connections that were served.
    pub connections: u64,
    /// Connections that were over the limit and got status 429.
    pub connections_refused: u64,
    /// Requests that were answered in full.
    pub requests: u64,
    /// Requests that got an error status, or whose reply was cut short.
    pub requests_failed: u64,
    /// Map outputs in the requests that were answered in full.
    pub maps: u64,
    /// Bytes sent in answer to valid requests, headers included.
    pub sent_bytes: u64,
    /// System calls that sent them.
    pub send_calls: u64,
    /// CPU seconds of the server's threads, in user and kernel mode.
    pub cpu_s: f64,
}

#[derive(Default)]
pub struct Counters(Mutex<Stats>);

impl Counters {
    pub fn read(&self) -> Stats {
        *self.0.lock()
    }

    pub fn count(&self, update: impl FnOnce(&mut Stats)) {
        update(&mut self.0.lock());
    }

    /// Adds the CPU time that the calling server thread has used since it last called.
    pub fn charge_cpu(&self) {
        thread_local!(static CHARGED: Cell<Duration> = const { Cell::new(Duration::ZERO) });
        if let Ok(used) = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from) {
            self.count(|stats| stats.cpu_s += (used - CHARGED.replace(used)).as_secs_f64());
        }
    }
}
