//! What the planner decides, and how a merge is fitted into the memory that there is.

use super::policy::{WRITE_PAGES_MAX, WRITE_PAGES_MIN};
use super::{Planner, Weight, Width};

/// Segments are numbered as they come, so a lower number is older.
pub(crate) type SegmentId = u64;

#[derive(Debug)]
pub(crate) enum Step {
    Run(Plan),
    Final(FinalPlan),
    /// Nothing to do until a map arrives, a merge ends or the budget changes.
    Wait,
    /// Nothing to do until another reduce's final merge ends.
    Crowded,
    /// This segment's cursor alone would need `size_bytes`, which no merge can ever have.
    TooLarge {
        segment: SegmentId,
        size_bytes: u64,
    },
}

/// Work that turns some segments into one.
#[derive(Debug)]
pub(crate) struct Plan {
    pub kind: MergeKind,
    pub reason: &'static str,
    pub inputs: Vec<SegmentId>,
    pub width: Width,
    pub write_pages: u64,
    /// Whether the output run is compressed.
    pub compresses: bool,
    /// The memory to charge for the plan.
    pub total: Weight,
    /// The resident bytes that the plan will free.
    pub freed_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MergeKind {
    MemoryToMemory,
    MemoryToDisk,
    DiskToDisk,
    /// Writes the last `freed_bytes` of one segment's resident pages as they are.
    Evict,
    /// Reads one segment from its connection to the end, into memory or scratch.
    Stage,
}

#[derive(Debug)]
pub(crate) struct FinalPlan {
    pub inputs: Vec<SegmentId>,
    pub width: Width,
}

impl Planner {
    /// How many runs one pass reads. A quarter of its memory is left for slabs.
    pub(super) fn pass_fan_in(&self, work_bytes: u64) -> usize {
        let policy = &self.policy;
        let cursors_bytes = work_bytes.saturating_sub(policy.run_merge_bytes()) * 3 / 4;
        (cursors_bytes / policy.cursor_bytes(&policy.run_shape))
            .clamp(2, policy.merge_factor as u64) as usize
    }

    /// Plans a merge of as many of `candidates` as `work_bytes` has cursors for.
    pub(super) fn merge(
        &self,
        kind: MergeKind,
        reason: &'static str,
        candidates: impl Iterator<Item = SegmentId>,
        work_bytes: u64,
    ) -> Option<Plan> {
        let policy = &self.policy;
        let mut spare_bytes = work_bytes.checked_sub(policy.run_merge_bytes())?;
        let fits = |id: &SegmentId| {
            spare_bytes
                .checked_sub(policy.cursor_bytes(&self.idle[id]))
                .map(|left| spare_bytes = left)
                .is_some()
        };
        let inputs: Vec<_> = candidates.take_while(fits).collect();
        let shapes = || inputs.iter().map(|id| &self.idle[id]);

        // While maps are arriving, half of what is spare stays for the fetcher and for other
        // merges.
        let spare_bytes = if self.maps_left > 0 { spare_bytes / 2 } else { spare_bytes };
        let is_to_disk = kind != MergeKind::MemoryToMemory;
        let more_writes =
            (spare_bytes / 4 / policy.page_bytes).min(WRITE_PAGES_MAX - WRITE_PAGES_MIN);
        let more_writes = u64::from(is_to_disk) * more_writes;
        let demand = policy.demand(shapes(), policy.run_writer_bytes);
        let width = policy.width(&demand, spare_bytes - more_writes * policy.page_bytes);
        let write_pages = WRITE_PAGES_MIN + more_writes;
        (!inputs.is_empty()).then(|| Plan {
            kind,
            reason,
            width,
            write_pages,
            compresses: is_to_disk && self.compression_pays(),
            total: Weight { pages: width.total.pages + write_pages, ..width.total },
            freed_bytes: u64::from(is_to_disk)
                * shapes().map(|shape| shape.resident_bytes).sum::<u64>(),
            inputs: inputs.clone(),
        })
    }

    /// Plans to move one segment's bytes as they are, through `read_pages` and `write_pages`.
    pub(super) fn copy(
        kind: MergeKind,
        reason: &'static str,
        id: SegmentId,
        [read_pages, write_pages]: [u64; 2],
    ) -> Plan {
        Plan {
            kind,
            reason,
            inputs: vec![id],
            width: Width::default(),
            write_pages,
            compresses: false,
            total: Weight { pages: read_pages + write_pages, heap_bytes: 0 },
            freed_bytes: 0,
        }
    }

    /// Whether runs may be compressed, and the map outputs have compressed by 3 to 2 or better.
    fn compression_pays(&self) -> bool {
        self.policy.compresses_runs && self.raw_bytes / 3 >= self.stored_bytes / 2
    }
}
