//! Decides which maps to ask of which host, and when to try again. Has no sockets and is told the
//! time.
//!
//! Call [`Scheduler::poll_request`] for a request, [`Scheduler::handle_delivered`] for each map
//! that arrives, and [`Scheduler::handle_end`] with what is left of the request.
//!
//! Invariant: an attempt is in one place, its host's queues or one request, until its map is done,
//! it is withdrawn, or it has failed for good. A map fails only when its last attempt does.

mod attempts;
mod host;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::attempts::{Attempt, Failures, Wanted};
use self::host::{Host, Offer};
use super::FailureKind;
use crate::error::{Error, Result};

pub(super) const STAYS_BUSY: &str =
    "it keeps answering 429 (too many requests); raise its limit on connections";

/// Hadoop's server serves a connection on one thread, so each host gets a few requests at once.
const REQUESTS_PER_HOST_MAX: usize = 4;

/// Replaces `REQUESTS_PER_HOST_MAX` while requests only open one-pass connections. Such a request
/// ends as soon as its first bytes arrive.
const OPENINGS_PER_HOST_MAX: usize = 16;

const BACKOFF_FIRST: Duration = Duration::from_millis(5);
const BACKOFF_MAX: Duration = Duration::from_secs(5);

/// The pause before a retry. It doubles with each earlier retry.
pub(super) fn backoff(retries: u32) -> Duration {
    (BACKOFF_FIRST * (1 << retries.min(16))).min(BACKOFF_MAX)
}

/// A 429 that asks for no pause is still not retried in a tight loop.
const BUSY_PAUSE_MIN: Duration = Duration::from_millis(20);

/// After a 429, a host's concurrent requests are capped for this long at the number that it had.
const CROWDED_FOR: Duration = Duration::from_secs(10);

/// The most strikes for one attempt, and in a row for one host. A strike is a failure that waiting
/// does not fix, such as a wrong secret or damaged data.
const ATTEMPT_STRIKES_MAX: u32 = 4;
const HOST_STRIKES_MAX: u32 = 16;

/// Maps to ask one host for.
#[derive(Debug)]
pub(super) struct FetchBatch {
    pub host: Arc<str>,
    /// The attempts that have not been delivered yet.
    pub attempts: VecDeque<Attempt>,
    host_index: usize,
}

#[derive(Debug)]
pub(super) enum Next {
    Fetch(FetchBatch),
    /// Wait until the scheduler's state changes, or at most until this time.
    Wait(Option<Duration>),
    /// There is nothing to fetch, and never will be.
    Done,
}

/// Why a request did not bring all of its maps.
#[derive(Debug)]
pub(super) enum Fault {
    Busy {
        retry_after: Duration,
    },
    /// The server answered in another order. No failure is counted, and each map is asked for
    /// again, alone.
    OutOfOrder,
    /// The first map is to be read in one pass, so it is asked for again, alone.
    NeedsOwnConnection,
    /// `first_only` blames the request's first undelivered map, and not all of them.
    Failed {
        kind: FailureKind,
        problem: String,
        first_only: bool,
    },
}

/// A failed attempt's map, its id, and how often it has failed.
pub(super) type Blame = (u32, Box<str>, u32);

pub(super) struct SchedulerSettings {
    pub connections: usize,
    /// The room for ids and commas in a request.
    pub ids_bytes_max: usize,
    pub retry_for: Duration,
    pub maps_can_rerun: bool,
}

impl SchedulerSettings {
    /// The pause after `failures` in a row. It is capped so that several tries fit in `retry_for`.
    fn backoff(&self, failures: Failures) -> Duration {
        backoff(failures.count - 1).min(self.retry_for / 8)
    }

    fn is_strike(&self, kind: FailureKind) -> bool {
        matches!(kind, FailureKind::Handshake | FailureKind::Data) && !self.maps_can_rerun
    }
}

pub(super) struct Scheduler {
    rules: SchedulerSettings,
    wanted: Wanted,
    hosts: Vec<Host>,
    by_name: HashMap<Arc<str>, usize>,
    /// The hosts that have attempts queued, in the order of their turns.
    turns: VecDeque<usize>,
    requests: usize,
    is_closed: bool,
    asks_singly: bool,
    is_opening: bool,
}

impl Scheduler {
    pub fn new(rules: SchedulerSettings, maps: u32) -> Self {
        Self {
            rules,
            wanted: Wanted::new(maps),
            hosts: Vec::new(),
            by_name: HashMap::new(),
            turns: VecDeque::new(),
            requests: 0,
            is_closed: false,
            asks_singly: false,
            is_opening: false,
        }
    }

    pub fn handle_announce(&mut self, map: u32, name: &str, id: Box<str>) {
        let index = self.by_name.get(name).copied().unwrap_or_else(|| {
            self.hosts.push(Host::new(name.into()));
            self.by_name.insert(name.into(), self.hosts.len() - 1);
            self.hosts.len() - 1
        });
        let host = &mut self.hosts[index];
        if !host.has_queue() && host.requests == 0 {
            // The host has been idle since its last failure, which may be long ago.
            host.failures = Failures::default();
        }
        host.fresh.push_back(self.wanted.add(map, id));
        self.list(index);
    }

    /// The attempt is never asked for again. A fetch of it that is under way may still succeed.
    pub fn handle_withdraw(&mut self, id: &str) {
        for (index, attempt) in self.wanted.withdraw(id) {
            self.hosts[index].fresh.push_back(attempt);
            self.list(index);
        }
    }

    /// The map comes from elsewhere, or is not needed.
    pub fn handle_done(&mut self, map: u32) {
        self.wanted.finish(map);
    }

    /// Nothing more will be announced.
    pub fn handle_close(&mut self) {
        self.is_closed = true;
    }

    /// `asks_singly` limits each request to one map, which may then keep its connection. `has_held`
    /// says that some map has already been admitted to one pass.
    pub fn ask_singly(&mut self, asks_singly: bool, has_held: bool) {
        (self.asks_singly, self.is_opening) = (asks_singly, asks_singly && has_held);
    }

    pub fn poll_request(&mut self, now: Duration) -> Next {
        let share = match self.is_opening {
            true => OPENINGS_PER_HOST_MAX,
            false => {
                self.rules.connections.div_ceil(self.turns.len().max(1)).min(REQUESTS_PER_HOST_MAX)
            }
        };
        // A request always has room for one id.
        let ids_bytes_max = if self.asks_singly { 0 } else { self.rules.ids_bytes_max };
        let mut wake_at = None;
        for _ in 0..self.turns.len() {
            let index = self.turns.pop_front().expect("each listed host has one turn");
            let host = &mut self.hosts[index];
            let offer = host.offer(&mut self.wanted, share, ids_bytes_max, now);
            host.is_listed = false;
            self.list(index);
            match offer {
                Offer::Attempts(attempts) => return Next::Fetch(self.start(index, attempts)),
                Offer::NotBefore(due) => wake_at = Some(due.min(wake_at.unwrap_or(due))),
                Offer::Nothing => {}
            }
        }
        if self.is_closed && self.turns.is_empty() && self.requests == 0 {
            Next::Done
        } else {
            Next::Wait(wake_at)
        }
    }

    /// The request's first attempt has arrived whole. Returns false if its map already had.
    pub fn handle_delivered(&mut self, request: &mut FetchBatch) -> bool {
        let attempt = request.attempts.pop_front().expect("it was asked for");
        self.hosts[request.host_index].failures = Failures::default();
        self.wanted.finish(attempt.map)
    }

    /// Queues what the request did not bring. Adds those at fault to `blamed`.
    pub fn handle_end(
        &mut self,
        request: FetchBatch,
        fault: Option<&Fault>,
        now: Duration,
        blamed: &mut Vec<Blame>,
    ) -> Result<()> {
        let (index, mut left) = (request.host_index, request.attempts);
        self.requests -= 1;
        self.hosts[index].requests -= 1;
        match fault {
            // The host is healthy and has just freed a connection, so its pause ends.
            None => self.hosts[index].rests_until = now,
            Some(Fault::OutOfOrder) => {
                left.drain(..).for_each(|attempt| self.hosts[index].retry_at(now, attempt))
            }
            Some(Fault::NeedsOwnConnection) => {
                self.hosts[index].retry_at(now, left.pop_front().expect("its header has come"));
            }
            Some(Fault::Busy { retry_after }) => self.rest(index, *retry_after, &mut left, now)?,
            Some(Fault::Failed { kind, problem, first_only }) => {
                let at_fault = left.drain(..if *first_only { 1 } else { left.len() });
                self.blame(index, at_fault, *kind, problem, now, blamed)?;
            }
        }
        for attempt in left.into_iter().rev() {
            self.hosts[index].fresh.push_front(attempt);
        }
        self.list(index);
        Ok(())
    }

    fn start(&mut self, host_index: usize, attempts: VecDeque<Attempt>) -> FetchBatch {
        let host = &mut self.hosts[host_index];
        host.requests += 1;
        self.requests += 1;
        FetchBatch { host: Arc::clone(&host.name), attempts, host_index }
    }

    /// Pauses a host after a 429. No map is blamed, but a host that answers only 429 for longer
    /// than `retry_for` is treated as down.
    fn rest(
        &mut self,
        index: usize,
        retry_after: Duration,
        refused: &mut VecDeque<Attempt>,
        now: Duration,
    ) -> Result<()> {
        let host = &mut self.hosts[index];
        let busy_for = host.failures.add(false, now);
        let pause = retry_after.max(BUSY_PAUSE_MIN);
        host.rests_until = now.saturating_add(pause.min(self.rules.retry_for / 2));
        host.note_crowding(now + CROWDED_FOR);
        host.is_surveyed = false;
        if busy_for > self.rules.retry_for {
            for attempt in refused.drain(..) {
                if self.wanted.keep(&attempt) && !self.wanted.give_up(&attempt, index) {
                    return Err(gave_up(&attempt, host, STAYS_BUSY));
                }
            }
        }
        Ok(())
    }

    fn blame(
        &mut self,
        index: usize,
        attempts: impl Iterator<Item = Attempt>,
        kind: FailureKind,
        problem: &str,
        now: Duration,
        blamed: &mut Vec<Blame>,
    ) -> Result<()> {
        let (rules, host) = (&self.rules, &mut self.hosts[index]);
        let is_strike = rules.is_strike(kind);
        let host_failing_for = host.failures.add(is_strike, now);
        // The caller can have a lost map rerun only after it has heard of that map's failure.
        host.is_surveyed = rules.maps_can_rerun && host.failures.count > 1;
        if !is_strike {
            host.rests_until = host.rests_until.max(now + rules.backoff(host.failures));
        }
        for mut attempt in attempts {
            if !self.wanted.keep(&attempt) {
                continue;
            }
            let failing_for = attempt.failures.add(is_strike, now);
            let failures = attempt.failures;
            blamed.push((attempt.map, attempt.id.clone(), failures.count));
            // The host's failures count against an attempt only once the attempt has been retried
            // alone.
            let is_hopeless = failing_for >= rules.retry_for
                || (host_failing_for >= rules.retry_for && failures.count > 1)
                || failures.strikes >= ATTEMPT_STRIKES_MAX
                || host.failures.strikes >= HOST_STRIKES_MAX;
            if !is_hopeless {
                host.retry_at(now + rules.backoff(failures), attempt);
            } else if !self.wanted.give_up(&attempt, index) {
                return Err(gave_up(&attempt, host, problem));
            }
        }
        Ok(())
    }

    /// Adds the host to `turns`, if it has attempts queued and is not there yet.
    fn list(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if host.has_queue() && !host.is_listed {
            host.is_listed = true;
            self.turns.push_back(index);
        }
    }
}

fn gave_up(attempt: &Attempt, host: &Host, problem: &str) -> Error {
    Error::Fetch {
        map: attempt.map,
        attempt: attempt.id.to_string(),
        host: host.name.to_string(),
        tries: attempt.failures.count.max(host.failures.count),
        problem: problem.to_owned(),
    }
}
