//! What merges cost in memory, and when a segment is better written out than merged.

use super::Shape;
use crate::memory::Room;

pub(super) const WRITE_PAGES_MIN: u64 = 4;
pub(super) const WRITE_PAGES_MAX: u64 = 32;

/// The numbers that the planner and the fetcher decide by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub maps: u32,
    pub page_bytes: u64,
    /// The most runs on disk that one merge reads.
    pub merge_factor: usize,
    /// The most segments in memory that a merge is planned for. Past that, cursors miss the cache.
    pub memory_fan_in: usize,
    /// A segment in memory is tiny if it is smaller than this.
    pub tiny_bytes: u64,
    /// How many merges of each kind run at once.
    pub threads: usize,
    pub has_combiner: bool,
    /// Whether runs on scratch may be compressed.
    pub compresses_runs: bool,
    /// The size of slabs, if the caller has chosen one.
    pub slab_bytes: Option<u64>,
    /// The heap that a merge needs besides its inputs, its slabs and their chunks.
    pub merge_heap_bytes: u64,
    /// The heap that a slab in flight needs besides its chunks: a fixed part, and a part per input.
    pub slot_heap_bytes: u64,
    pub slab_input_bytes: u64,
    /// What a slab needs to combine and compress its part of a run.
    pub run_writer_bytes: u64,
    /// The shapes of a large map output on disk, and of a large run.
    pub map_shape: Shape,
    pub run_shape: Shape,
}

impl Policy {
    pub(super) fn is_tiny(&self, shape: &Shape) -> bool {
        !shape.on_disk && shape.raw_bytes < self.tiny_bytes
    }

    /// The memory for the final merge's cursors, if all data is on disk.
    fn cursors_bytes(room: &Room) -> u64 {
        room.cursors.min(room.data_capacity + room.work_floor)
    }

    /// How many inputs on disk the final merge can take, if each has this shape.
    pub fn final_fan_in(&self, room: &Room, shape: &Shape) -> usize {
        (Self::cursors_bytes(room) * 2 / 3 / self.cursor_bytes(shape))
            .clamp(2, self.merge_factor as u64) as usize
    }

    /// Whether a segment of `pages` pages that memory has no room for should go to scratch as it
    /// is.
    ///
    /// A merge pass costs some twenty times the CPU of a direct write and read, so it is avoided
    /// whenever the final merge could read every map at once. A segment that would take a large
    /// part of the memory never waits for room, so any fetch that does wait can be served.
    pub fn spills_as_it_is(&self, pages: u64, room: &Room) -> bool {
        let final_merge_takes_all = self.maps as usize <= self.final_fan_in(room, &self.map_shape);
        pages > room.data_capacity / 4 / self.page_bytes
            || (pages > 4 && final_merge_takes_all && !self.has_combiner)
    }

    /// How many map outputs of this shape a reduce can read in one pass. If not all maps fit, the
    /// number is halved to leave room for the staged ones.
    pub fn one_pass_inputs(&self, room: &Room, shape: &Shape) -> usize {
        let all_bytes = Self::cursors_bytes(room).saturating_sub(self.run_merge_bytes());
        let most = (all_bytes * 7 / 8 / self.cursor_bytes(shape)) as usize;
        let most = most.min(self.final_fan_in(room, &self.run_shape));
        if self.maps as usize <= most { most } else { most / 2 }
    }

    /// The least memory with which a reduce can make progress: a merge of two runs into one.
    pub fn smallest_merge_bytes(&self) -> u64 {
        2 * self.cursor_bytes(&self.run_shape) + self.run_merge_bytes()
    }

    /// What the narrowest merge needs for an input: two blocks, so that it loads one while it
    /// merges another.
    pub fn cursor_bytes(&self, shape: &Shape) -> u64 {
        shape.own.bytes(self.page_bytes)
            + shape.block.bytes(self.page_bytes)
            + shape.socket_bytes
            + self.slab_input_bytes
    }

    /// The least that a merge costs besides its cursors.
    pub(super) fn merge_bytes(&self) -> u64 {
        self.consumer_bytes() + self.slot_bytes(1)
    }

    /// The least that a merge into a run costs besides its cursors.
    pub(super) fn run_merge_bytes(&self) -> u64 {
        self.merge_bytes() + self.run_writer_bytes + WRITE_PAGES_MIN * self.page_bytes
    }

    /// The merge's own heap, and the chunk that is being consumed.
    pub(super) fn consumer_bytes(&self) -> u64 {
        self.merge_heap_bytes + self.page_bytes
    }

    /// The memory of a slab with `chunks` finished chunks and one that is being filled.
    pub(super) fn slot_bytes(&self, chunks: u64) -> u64 {
        self.slot_heap_bytes + (chunks + 1) * self.page_bytes
    }
}
