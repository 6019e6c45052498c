//! Limits the rate of a node's scratch I/O. Each operation reserves the next interval of time.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// The most idle time that a later burst may make up for.
const BURST: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Throttle {
    /// The rate in bytes per second, and the end of the last reserved interval. `None` is no limit.
    state: Mutex<Option<(NonZeroU64, Instant)>>,
    changed: Condvar,
}

impl Throttle {
    /// Changes the rate, and releases the threads that are waiting.
    pub fn set_rate(&self, bytes_per_second: Option<NonZeroU64>) {
        *self.state.lock() = bytes_per_second.map(|rate| (rate, Instant::now()));
        self.changed.notify_all();
    }

    /// Waits until `bytes` may be transferred. If that is not at once, calls `on_wait` first.
    pub fn pass(&self, bytes: usize, on_wait: impl FnOnce()) {
        let mut state = self.state.lock();
        let Some((rate, free_at)) = &mut *state else { return };
        let now = Instant::now();
        let start = (*free_at).max(now.checked_sub(BURST).unwrap_or(now));
        *free_at = start + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
        if start > now {
            on_wait();
            self.changed.wait_until(&mut state, start);
        }
    }
}
