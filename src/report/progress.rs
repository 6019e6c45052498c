//! How far one reduce has come.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Merges;

/// Where a reduce is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Waiting for its turn on the node.
    #[default]
    Queued,
    /// Taking in map outputs.
    Fetching,
    /// Every map has arrived. Once the result is asked for, the segments are merged down to as many
    /// as one merge can read.
    Merging,
    /// The final merge is feeding the reducer.
    Reducing,
    /// The last record has been read.
    Done,
}

/// One reduce's counters.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Where the reduce is, or was when it stopped.
    pub phase: Phase,
    /// How many maps the reduce has or, until that is known, how many are done. A sort's maps are
    /// its chunks.
    pub maps: u32,
    /// Maps delivered or skipped. A second copy of a map is not counted.
    pub maps_done: u32,
    /// Maps skipped.
    pub maps_skipped: u32,
    /// The delivered maps' sizes as stored: Hadoop's `partLength`.
    pub stored_bytes: u64,
    /// The delivered maps' sizes without compression: Hadoop's `rawLength`.
    pub raw_bytes: u64,
    /// Which maps from files and servers were read in one pass, and why the others were staged.
    pub routes: Routes,
    /// Fetch failures, counted once for each map that a failed fetch is blamed on.
    pub fetch_failures: u64,
    /// The merges that this reduce has finished before its final one.
    pub merges: Merges,
    /// Records that merges have read from staged segments and runs that were at least partly on
    /// disk.
    pub spilled_records: u64,
    /// Records given to the combiner.
    pub combine_input_records: u64,
    /// Records that the combiner emitted.
    pub combine_output_records: u64,
    /// Keys that followed a greater one, under an order that is known not to be total.
    pub order_violations: u64,
    /// Records that the final merge has produced. It runs some slabs ahead of the reducer.
    pub records: u64,
    /// The groups that begin among those records.
    pub groups: u64,
    /// The bytes of those records' keys and values.
    pub record_bytes: u64,
    /// The share of the final merge that is done, from 0 to 1.
    pub reduced: f64,
}

/// How map outputs from files and servers have reached the merge. See [`OnePass`](crate::OnePass).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Routes {
    /// Maps that are merged as they are read.
    pub one_pass: u32,
    /// The stored size of the one-pass maps.
    pub one_pass_bytes: u64,
    /// How often a one-pass map was requested again because its connection had ended.
    pub resumed: u64,
    /// Maps that were staged because the job does not ask for one pass.
    pub staged_by_choice: u32,
    /// Maps staged because they are small, and take less memory that way.
    pub staged_as_small: u32,
    /// Maps staged because the final merge's memory or merge factor allows no more inputs.
    pub staged_for_memory: u32,
    /// Maps staged because the node may not keep more files and connections open.
    pub staged_for_descriptors: u32,
    /// Maps staged because a server refused a connection while others were being held.
    pub staged_for_server: u32,
}

/// Why a map output is not read in one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Staged {
    NotAsked,
    Small,
    Memory,
    Descriptors,
    ServerLimit,
}

impl Routes {
    /// The maps that are read in one pass, and then those staged for each reason, in the order
    /// above.
    pub fn counts(&self) -> [u32; 6] {
        [
            self.one_pass,
            self.staged_by_choice,
            self.staged_as_small,
            self.staged_for_memory,
            self.staged_for_descriptors,
            self.staged_for_server,
        ]
    }

    pub(crate) fn count(&mut self, route: Result<(), Staged>, stored_bytes: u64) {
        self.one_pass_bytes += if route.is_ok() { stored_bytes } else { 0 };
        *match route {
            Ok(()) => &mut self.one_pass,
            Err(Staged::NotAsked) => &mut self.staged_by_choice,
            Err(Staged::Small) => &mut self.staged_as_small,
            Err(Staged::Memory) => &mut self.staged_for_memory,
            Err(Staged::Descriptors) => &mut self.staged_for_descriptors,
            Err(Staged::ServerLimit) => &mut self.staged_for_server,
        } += 1;
    }

    /// Recounts a one-pass map as staged, after it was staged to free its connection.
    pub(crate) fn restage(&mut self, stored_bytes: u64) {
        (self.one_pass, self.one_pass_bytes) =
            (self.one_pass - 1, self.one_pass_bytes - stored_bytes);
        self.count(Err(Staged::ServerLimit), stored_bytes);
    }
}

/// The live [`Progress`] of a reduce. It is updated once for each map, merge or slab.
#[derive(Default)]
pub(crate) struct Tally(Mutex<Progress>);

impl Tally {
    pub fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.0.lock());
    }

    pub fn get(&self) -> Progress {
        *self.0.lock()
    }
}
