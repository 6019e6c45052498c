//! What one partition's reduce did, and what all of them add up to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::digest::Digests;
use crate::report::Routes;

// Hadoop's default limits. They keep a reducer that makes a counter for each key inside the cap.
const COUNTERS_MAX: usize = 120;
const GROUP_CHARS_MAX: usize = 128;
const NAME_CHARS_MAX: usize = 64;
const STATUS_CHARS_MAX: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PartitionReport {
    pub partition: u32,
    /// What the reducer was given. `bytes` is serialized keys and values.
    pub records: u64,
    pub groups: u64,
    pub bytes: u64,
    #[serde(flatten)]
    pub digests: Option<Digests>,
    /// Counted only with digests: records whose position or group disagrees with the sort order.
    #[serde(skip)]
    pub misplaced: u64,
    /// The stored size of the map outputs.
    pub shuffle_bytes: u64,
    /// The seconds before the final merge began; `reduce_s` is the seconds after.
    pub shuffle_s: f64,
    pub reduce_s: f64,
    pub fetch_failures: u64,
    /// Which maps were read in one pass, and why the others were staged.
    pub routes: Routes,
    /// The error that ended a first try in one pass, if the partition was redone with every map
    /// staged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redone_after: Option<String>,
    /// Keys on which `KeyFieldBasedComparator` contradicted the order of a map output.
    pub order_violations: u64,
    /// A Streaming reducer's counters, by group and name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, BTreeMap<String, i64>>,
    /// A Streaming reducer's last status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
}

impl PartitionReport {
    /// The most memory that the counters and the status take.
    pub const COUNTER_BYTES_MAX: usize =
        COUNTERS_MAX * (4 * (GROUP_CHARS_MAX + NAME_CHARS_MAX) + 512);

    /// Adds to a Streaming counter. Returns false if the counter is new and the limit has been
    /// reached.
    pub fn count(&mut self, group: &str, name: &str, amount: i64) -> bool {
        let (group, name) = (shorten(group, GROUP_CHARS_MAX), shorten(name, NAME_CHARS_MAX));
        if let Some(total) = self.counters.get_mut(group).and_then(|group| group.get_mut(name)) {
            *total = total.wrapping_add(amount);
        } else if self.counters.values().map(BTreeMap::len).sum::<usize>() < COUNTERS_MAX {
            self.counters.entry(group.into()).or_default().insert(name.into(), amount);
        } else {
            return false;
        }
        true
    }

    pub fn set_status(&mut self, status: &str) {
        self.status = Some(shorten(status, STATUS_CHARS_MAX).into());
    }
}

fn shorten(text: &str, chars_max: usize) -> &str {
    text.char_indices().nth(chars_max).map_or(text, |(end, _)| &text[..end])
}

/// The fields of [`PartitionReport`], summed over the partitions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sums {
    pub partitions: u64,
    pub records: u64,
    pub groups: u64,
    pub bytes: u64,
    pub shuffle_s: f64,
    pub reduce_s: f64,
    pub fetch_failures: u64,
    pub order_violations: u64,
    /// How many maps took each route, over all partitions, in the order of [`Routes::counts`].
    pub routes: [u64; 6],
    pub resumed: u64,
    pub redone: u64,
}

impl Sums {
    pub(super) fn add(&mut self, report: &PartitionReport) {
        self.partitions += 1;
        self.records += report.records;
        self.groups += report.groups;
        self.bytes += report.bytes;
        self.shuffle_s += report.shuffle_s;
        self.reduce_s += report.reduce_s;
        self.fetch_failures += report.fetch_failures;
        self.order_violations += report.order_violations;
        self.routes =
            std::array::from_fn(|way| self.routes[way] + u64::from(report.routes.counts()[way]));
        self.resumed += report.routes.resumed;
        self.redone += u64::from(report.redone_after.is_some());
    }
}
