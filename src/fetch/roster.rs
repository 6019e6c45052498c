//! Counts the copies of each map that the caller has given, to notice one that will never come.

use std::collections::{BTreeSet, HashMap};

use event_listener::Event;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Roster {
    state: Mutex<State>,
    changed: Event,
}

#[derive(Default)]
struct State {
    /// For each map, how many copies have arrived or may still arrive.
    copies: HashMap<u32, u32>,
    abandoned: BTreeSet<u32>,
}

impl Roster {
    pub fn add(&self, map: u32) {
        let mut state = self.state.lock();
        *state.copies.entry(map).or_default() += 1;
        state.abandoned.remove(&map);
    }

    /// Notes that a copy of `map` will not come. `is_abandoned` means that the caller may be
    /// unaware.
    pub fn remove(&self, map: u32, is_abandoned: bool) {
        let mut state = self.state.lock();
        let copies = state.copies.get_mut(&map).expect("the copy was added");
        *copies -= 1;
        if *copies == 0 && is_abandoned {
            state.abandoned.insert(map);
            drop(state);
            self.changed.notify(usize::MAX);
        }
    }

    /// How many different maps have been given.
    pub fn maps(&self) -> usize {
        self.state.lock().copies.len()
    }

    /// Waits for a map whose last copy has been abandoned.
    pub async fn abandoned(&self) -> u32 {
        loop {
            let changed = self.changed.listen();
            if let Some(&map) = self.state.lock().abandoned.first() {
                return map;
            }
            changed.await;
        }
    }
}
