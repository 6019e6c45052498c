//! What the planner knows of a segment, and what reading one costs.

use std::ops::AddAssign;

/// Memory of two kinds: pages of the arena, and heap.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Weight {
    pub pages: u64,
    pub heap_bytes: u64,
}

impl Weight {
    /// More than any merge has to share.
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
    /// What spilling it would free.
    pub resident_bytes: u64,
    /// Some of it is in a file or on a server, so a merge needs pages to read it into.
    pub on_disk: bool,
    /// The kernel's buffer, if it is read from a connection.
    pub socket_bytes: u64,
    /// Whether it would take less memory to read as a run.
    pub is_costly: bool,
    /// Whether the caller's code makes it as it is read.
    pub is_supplied: bool,
    /// What a merge needs to load one block of it at a time.
    pub own: Weight,
    /// What each further block holds on to, and how many bytes of records that has.
    pub block: Weight,
    pub block_bytes: u64,
}
