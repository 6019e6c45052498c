//! What the planner knows of a segment, and what reading one costs.

use std::ops::AddAssign;

/// Memory of two kinds: pages of the arena, and heap.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Weight {
    pub pages: u64,
    pub heap_bytes: u64,
}

impl Weight {
    /// More than any merge's shared room, so a block of this weight stays in its input's own room.
    pub const UNSHARED: Self = Self { pages: u64::MAX, heap_bytes: u64::MAX };

    pub fn bytes(self, page_bytes: u64) -> u64 {
        self.pages * page_bytes + self.heap_bytes
    }

    pub fn checked_sub(self, other: Self) -> Option<Self> {
        let pages = self.pages.checked_sub(other.pages)?;
        Some(Self { pages, heap_bytes: self.heap_bytes.checked_sub(other.heap_bytes)? })
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.pages += other.pages;
        self.heap_bytes += other.heap_bytes;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shape {
    pub raw_bytes: u64,
    /// The memory that spilling the segment would free.
    pub resident_bytes: u64,
    /// Whether any of the segment is in a file or on a server, so that reading it takes pages.
    pub on_disk: bool,
    /// The size of the socket buffer, if the segment is read from a connection.
    pub socket_bytes: u64,
    /// Whether the segment would take less memory to read once rewritten as a run.
    pub is_costly: bool,
    /// Whether the segment is a supply.
    pub is_supplied: bool,
    /// The memory that a merge needs to load the segment one block at a time.
    pub own: Weight,
    /// The memory that each further block takes, and the bytes of records in a block.
    pub block: Weight,
    pub block_bytes: u64,
}
