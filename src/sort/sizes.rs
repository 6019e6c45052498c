//! How much of a sort's memory its chunks may take, and what a chunk costs. Performs no I/O.

use crate::kernel::radix::ITEMS_MAX;
use crate::memory::{Limits, Page, Room};
use crate::merge::{RANK_BYTES, RUN_END};

/// Workspace for each record: two 8-byte sort items and a 4-byte position.
pub(super) const WORKSPACE_RECORD_BYTES: usize = 20;

/// Larger chunks outgrow the caches, and are slower to sort.
const CHUNK_BYTES_MAX: u64 = 24 << 20;
/// Smaller chunks make too many runs, so it is better to leave some cores idle.
const CHUNK_BYTES_MIN: u64 = 3 << 20;
const _: () =
    assert!(2 * CHUNK_BYTES_MAX as usize / (WORKSPACE_RECORD_BYTES + RANK_BYTES) <= ITEMS_MAX);

/// A sort's memory limits in pages. A chunk's size includes its workspace and its run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// The size at which a chunk is full.
    pub chunk_pages: u64,
    /// The limit for all chunks that are being filled or sorted.
    pub all_chunks_pages: u64,
    /// The limit for the whole sort.
    pub capacity_pages: u64,
}

impl Sizes {
    /// Allows one chunk for each writer to fill and one for each thread to sort. Together the
    /// chunks take a third of the memory.
    pub fn new(room: &Room, limits: &Limits, writers: usize) -> Self {
        let pages = |bytes| bytes / limits.page_bytes;
        // One page of the sort's guaranteed memory may be taken by the packed ends of runs.
        let floor_pages = pages(limits.data_floor_bytes()) - 1;
        let (capacity_pages, chunks) =
            (pages(room.data_capacity), (limits.threads + writers) as u64);
        let all_chunks_pages =
            (capacity_pages / 3).min(chunks * pages(CHUNK_BYTES_MAX)).max(floor_pages);
        let chunk_pages =
            (all_chunks_pages / chunks).max(pages(CHUNK_BYTES_MIN).min(all_chunks_pages / 2));
        Self {
            chunk_pages: chunk_pages.min(pages(CHUNK_BYTES_MAX)),
            all_chunks_pages,
            capacity_pages,
        }
    }
}

/// The pages needed for a run of `records` records that total `bytes`.
pub(super) fn run_pages(records: usize, bytes: usize, limits: &Limits) -> u64 {
    let run_bytes = bytes + records * RANK_BYTES + RUN_END.len();
    (run_bytes as u64).div_ceil(limits.page_bytes - Page::TRAILER_BYTES as u64)
}

/// The memory that it takes to sort so many records, and to gather and combine them, in pages.
pub(super) fn workspace_pages(records: usize, limits: &Limits) -> u64 {
    ((records * WORKSPACE_RECORD_BYTES) as u64).div_ceil(limits.page_bytes) + 2
}
