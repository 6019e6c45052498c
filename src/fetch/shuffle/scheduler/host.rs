//! One host's queues, and what it is asked for next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::attempts::{Attempt, Failures, Wanted};

#[derive(Default)]
pub(super) struct Host {
    pub name: Arc<str>,
    pub fresh: VecDeque<Attempt>,
    /// Failed attempts, ordered by due time and then by order of failure. Each is requested alone,
    /// so that one lost output cannot keep failing the others in its request.
    retries: BTreeMap<(Duration, u64), Attempt>,
    retries_made: u64,
    /// Retries and fresh maps take turns, so that neither starves the other.
    fresh_goes_next: bool,
    /// How many requests to this host are under way.
    pub requests: usize,
    pub failures: Failures,
    pub rests_until: Duration,
    /// Whether to skip the back-off for fresh maps while the host is failing, and ask for as many
    /// as fit in a request, so that the caller soon hears of each lost map.
    pub is_surveyed: bool,
    /// How many requests the host was serving at its last 429, and until when that limit applies.
    crowded: Option<(usize, Duration)>,
    /// Whether the host is in `Scheduler::turns`.
    pub is_listed: bool,
}

pub(super) enum Offer {
    Attempts(VecDeque<Attempt>),
    NotBefore(Duration),
    /// Nothing to ask for until an attempt is announced or a request ends.
    Nothing,
}

impl Host {
    pub fn new(name: Arc<str>) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn has_queue(&self) -> bool {
        !self.fresh.is_empty() || !self.retries.is_empty()
    }

    pub fn retry_at(&mut self, due: Duration, attempt: Attempt) {
        self.retries_made += 1;
        self.retries.insert((due, self.retries_made), attempt);
    }

    /// After a 429, limits the host to the number of requests now under way, until `until`.
    pub fn note_crowding(&mut self, until: Duration) {
        self.crowded = Some((self.requests.max(1), until));
    }

    /// What to ask for now, if the host may have `share` requests at once.
    pub fn offer(
        &mut self,
        wanted: &mut Wanted,
        share: usize,
        ids_bytes_max: usize,
        now: Duration,
    ) -> Offer {
        self.drop_unwanted_fronts(wanted);
        let share = match self.crowded {
            Some((requests, until)) if now < until => share.min(requests),
            _ => share,
        };
        let requests_max = if self.failures.count > 0 { 1 } else { share };
        if self.requests >= requests_max || !self.has_queue() {
            return Offer::Nothing;
        }
        let has_fresh = !self.fresh.is_empty();
        if has_fresh && self.is_surveyed && self.failures.count > 0 {
            return Offer::Attempts(self.take_fresh(wanted, usize::MAX, ids_bytes_max));
        }
        if now < self.rests_until {
            return Offer::NotBefore(self.rests_until);
        }
        match self.retries.first_entry() {
            Some(retry) if retry.key().0 <= now && !(has_fresh && self.fresh_goes_next) => {
                self.fresh_goes_next = true;
                Offer::Attempts([retry.remove()].into())
            }
            Some(retry) if !has_fresh => Offer::NotBefore(retry.key().0),
            _ => {
                self.fresh_goes_next = false;
                // Requests shrink as the queue does, so that a host's connections end together.
                let count = self.fresh.len().div_ceil(2 * share);
                Offer::Attempts(self.take_fresh(wanted, count, ids_bytes_max))
            }
        }
    }

    fn drop_unwanted_fronts(&mut self, wanted: &mut Wanted) {
        while let Some(retry) = self.retries.first_entry()
            && !wanted.keep(retry.get())
        {
            retry.remove();
        }
        while self.fresh.front().is_some_and(|attempt| !wanted.keep(attempt)) {
            self.fresh.pop_front();
        }
    }

    fn take_fresh(
        &mut self,
        wanted: &mut Wanted,
        count: usize,
        ids_bytes_max: usize,
    ) -> VecDeque<Attempt> {
        let (mut attempts, mut ids_bytes) = (VecDeque::new(), 0);
        while attempts.len() < count
            && let Some(attempt) = self.fresh.pop_front()
        {
            if !wanted.keep(&attempt) {
                continue;
            }
            ids_bytes += attempt.id.len() + 1;
            if ids_bytes > ids_bytes_max && !attempts.is_empty() {
                self.fresh.push_front(attempt);
                break;
            }
            attempts.push_back(attempt);
        }
        attempts
    }
}
