//! Which map attempts are still wanted, and how long each has been failing.
//!
//! An attempt that is no longer wanted is not searched for: it is dropped when its turn comes.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

/// One copy of a map's output. [`Wanted`] creates and counts attempts, so it must also be told when
/// one is no longer queued or being fetched.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub map: u32,
    pub id: Box<str>,
    pub(super) failures: Failures,
}

/// Failures with no success between them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Failures {
    pub count: u32,
    /// How many of the failures were of a kind that waiting does not fix.
    pub strikes: u32,
    since: Duration,
}

impl Failures {
    /// Returns for how long the failures have gone on.
    pub fn add(&mut self, is_strike: bool, now: Duration) -> Duration {
        if self.count == 0 {
            self.since = now;
        }
        self.count = self.count.saturating_add(1);
        self.strikes = self.strikes.saturating_add(is_strike.into());
        now.saturating_sub(self.since)
    }
}

pub(super) struct Wanted {
    is_done: Vec<bool>,
    /// How many copies of each attempt of each map are queued or being fetched.
    pending: BTreeMap<(u32, IdHash), u32>,
    withdrawn: HashSet<IdHash>,
    /// Attempts that failed for good while their map had another, each with its host.
    set_aside: Vec<(usize, Attempt)>,
}

/// The hash of an attempt's id, used as a key so that the id need not be copied.
type IdHash = u64;

fn hash(id: &str) -> IdHash {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
}

impl Wanted {
    pub fn new(maps: u32) -> Self {
        Self {
            is_done: vec![false; maps as usize],
            pending: BTreeMap::new(),
            withdrawn: HashSet::new(),
            set_aside: Vec::new(),
        }
    }

    pub fn add(&mut self, map: u32, id: Box<str>) -> Attempt {
        *self.pending.entry((map, hash(&id))).or_default() += 1;
        Attempt { map, id, failures: Failures::default() }
    }

    /// Withdraws the attempt `id`. Returns the set-aside attempts whose map now has no other, each
    /// with its host. The caller queues them again, so that the map arrives or fails with their
    /// error.
    pub fn withdraw(&mut self, id: &str) -> Vec<(usize, Attempt)> {
        self.withdrawn.insert(hash(id));
        let mut revived = Vec::new();
        for (host, attempt) in std::mem::take(&mut self.set_aside) {
            if !self.is_wanted(&attempt) {
                continue;
            }
            if self.has_live_attempt(attempt.map) {
                self.set_aside.push((host, attempt));
            } else {
                revived.push((
                    host,
                    Attempt { failures: attempt.failures, ..self.add(attempt.map, attempt.id) },
                ));
            }
        }
        revived
    }

    /// Marks `map` as done. Returns false if it was done already.
    pub fn finish(&mut self, map: u32) -> bool {
        self.is_done.resize(self.is_done.len().max(map as usize + 1), false);
        !std::mem::replace(&mut self.is_done[map as usize], true)
    }

    /// Whether `attempt` is still wanted. If not, it is no longer counted and the caller drops it.
    pub fn keep(&mut self, attempt: &Attempt) -> bool {
        let is_wanted = self.is_wanted(attempt);
        if !is_wanted {
            self.uncount(attempt);
        }
        is_wanted
    }

    /// Stops counting an attempt that has failed for good on `host`. Returns whether its map has
    /// another that has not been withdrawn.
    pub fn give_up(&mut self, attempt: &Attempt, host: usize) -> bool {
        self.uncount(attempt);
        let has_another = self.has_live_attempt(attempt.map);
        if has_another {
            self.set_aside.push((host, Attempt { id: attempt.id.clone(), ..*attempt }));
        }
        has_another
    }

    fn is_wanted(&self, attempt: &Attempt) -> bool {
        self.is_done.get(attempt.map as usize) != Some(&true)
            && !self.withdrawn.contains(&hash(&attempt.id))
    }

    fn has_live_attempt(&self, map: u32) -> bool {
        let mut pending = self.pending.range((map, IdHash::MIN)..=(map, IdHash::MAX));
        pending.any(|((_, id), &copies)| copies > 0 && !self.withdrawn.contains(id))
    }

    fn uncount(&mut self, attempt: &Attempt) {
        *self.pending.get_mut(&(attempt.map, hash(&attempt.id))).expect("it was added") -= 1;
    }
}
