//! The connections that a node keeps open between requests. Performs no I/O and is told the time.
//!
//! Servers limit their connections, and other clients share that limit. So a connection is kept
//! only briefly, and not at all to a host that has lately been full.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// An idle connection is closed once it is this old. Opening one connection a second costs nothing,
/// and Hadoop's server waits five seconds for the next request.
pub(crate) const KEPT_FOR: Duration = Duration::from_secs(1);

/// How long a host gets a new connection for each request, after it was full or dropped a kept one.
const AVOIDED_FOR: Duration = Duration::from_secs(30);

struct Idle<S> {
    host: String,
    socket: S,
    opened_at: Duration,
}

pub(crate) struct Pool<S> {
    idle_max: usize,
    /// The connection that has been idle longest is first.
    idle: VecDeque<Idle<S>>,
    avoided_until: HashMap<String, Duration>,
    has_timer: bool,
}

impl<S> Pool<S> {
    pub fn new(idle_max: usize) -> Self {
        Self { idle_max, idle: VecDeque::new(), avoided_until: HashMap::new(), has_timer: false }
    }

    /// Whether to ask `host` to keep a connection open.
    pub fn wants(&self, host: &str, now: Duration) -> bool {
        self.idle_max > 0 && self.avoided_until.get(host).is_none_or(|&until| now >= until)
    }

    /// Returns true if the caller must start a timer that calls [`expire`](Self::expire).
    #[must_use]
    pub fn put(&mut self, host: &str, socket: S, opened_at: Duration, now: Duration) -> bool {
        if !self.wants(host, now) || now >= opened_at + KEPT_FOR {
            return false;
        }
        if self.idle.len() == self.idle_max {
            self.idle.pop_front();
        }
        self.idle.push_back(Idle { host: host.into(), socket, opened_at });
        !std::mem::replace(&mut self.has_timer, true)
    }

    /// An idle connection to `host`, and when it was opened.
    pub fn take(&mut self, host: &str) -> Option<(S, Duration)> {
        let idle = self.idle.remove(self.idle.iter().rposition(|idle| idle.host == host)?)?;
        Some((idle.socket, idle.opened_at))
    }

    /// Closes the idle connections to `host`, and keeps none for a while.
    pub fn avoid(&mut self, host: &str, now: Duration) {
        self.idle.retain(|idle| idle.host != host);
        if self.avoided_until.len() == self.avoided_until.capacity() {
            self.avoided_until.retain(|_, until| now < *until);
        }
        self.avoided_until.insert(host.into(), now + AVOIDED_FOR);
    }

    /// Closes every idle connection. Returns whether there was one.
    pub fn clear(&mut self) -> bool {
        self.idle.drain(..).count() > 0
    }

    /// Closes the connections that are too old. Returns how long to wait before the next call, or
    /// `None` to end the timer.
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        self.idle.retain(|idle| now < idle.opened_at + KEPT_FOR);
        let due = self.idle.iter().map(|idle| idle.opened_at + KEPT_FOR).min();
        self.has_timer = due.is_some();
        due.map(|due| due - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;

    #[test]
    fn connections_are_bounded_in_number_and_in_age() {
        let (mut pool, later) = (Pool::new(2), KEPT_FOR / 4);
        let timers = [("a", START), ("b", START), ("c", later)]
            .map(|(host, opened_at)| pool.put(host, host, opened_at, later));
        assert_eq!((timers, pool.take("a")), ([true, false, false], None));
        assert_eq!(pool.expire(KEPT_FOR), Some(later));
        assert_eq!([pool.take("b"), pool.take("c")], [None, Some(("c", later))]);
        assert_eq!(pool.expire(KEPT_FOR), None);

        assert!(!pool.put("a", "old", START, KEPT_FOR));
        assert!(pool.put("a", "new", KEPT_FOR, KEPT_FOR));
    }

    #[test]
    fn an_avoided_host_has_no_connection_kept_for_a_while() {
        let mut pool = Pool::new(4);
        let _ = [pool.put("a", 1, START, START), pool.put("b", 2, START, START)];
        pool.avoid("a", START);
        let _ = pool.put("a", 3, START, START);
        assert_eq!([pool.take("a"), pool.take("b")], [None, Some((2, START))]);
        assert!(!pool.wants("a", AVOIDED_FOR / 2) && pool.wants("a", AVOIDED_FOR));
    }
}
