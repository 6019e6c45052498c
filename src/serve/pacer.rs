//! Limits the rate at which the server sends.

use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Shares one byte rate among connections: each send reserves the next time slot on a simulated
/// link.
pub struct Pacer {
    bytes_per_second: NonZeroU64,
    free_at: Mutex<Instant>,
}

impl Pacer {
    /// The longest time slot for one send, and the most idle time that later sends may catch up on.
    const SLICE: Duration = Duration::from_millis(10);

    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, free_at: Mutex::new(Instant::now()) }
    }

    /// The most that one send may carry.
    pub fn slice_bytes(&self) -> u64 {
        ((self.bytes_per_second.get() as f64 * Self::SLICE.as_secs_f64()) as u64).max(1)
    }

    /// Books `bytes`, and returns when they will have crossed the link.
    pub fn book(&self, bytes: u64, now: Instant) -> Instant {
        let stretch = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let mut free_at = self.free_at.lock();
        *free_at = (*free_at).max(now.checked_sub(Self::SLICE).unwrap_or(now)) + stretch;
        *free_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sends_queue_up_and_idle_time_earns_one_slice() {
        let pacer = Pacer::new(NonZeroU64::new(1000).unwrap());
        let now = Instant::now() + Duration::from_secs(60);
        assert_eq!(pacer.book(500, now), now + Duration::from_millis(490));
        assert_eq!(pacer.book(250, now), now + Duration::from_millis(740));
    }
}
