//! Scratch space: one nameless file for each directory, handed out in extents of pages.
//!
//! Invariant: an extent is free again when the last run or operation that refers to it is dropped,
//! so a late write can never land in space that has a new owner.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::throttle::Throttle;
use super::{Disk, DiskFile};
use crate::error::{Error, Result};
use crate::format::CipherKey;
use crate::report::{Metrics, ScratchUse};

/// Long enough for sequential I/O and little bookkeeping, short enough to reuse space early.
const EXTENT_PAGES_MAX: u64 = 64;

/// A directory that cannot be spilled to, and why.
pub(crate) type Unusable = (PathBuf, String);

pub(crate) struct Scratch {
    volumes: Vec<(DiskFile, Disk)>,
    /// Why there is no volume. Reported when a reduce first needs to spill.
    unusable: Option<Unusable>,
    page_bytes: u64,
    limit_bytes: u64,
    cipher_key: Option<CipherKey>,
    state: Mutex<State>,
    pub throttle: Throttle,
}

struct State {
    /// Each volume's free pages. The lowest go first, which keeps the files short.
    free: Vec<RangeSet<u64>>,
    /// Volumes that have refused a write. They are the last resort until the node is next idle.
    suspect: Vec<bool>,
    extents_made: u64,
    used_pages: u64,
    /// What the command keeps in files of its own, which counts against the same limit.
    outside_bytes: u64,
    peak_pages: u64,
}

impl Scratch {
    pub fn new(
        volumes: Vec<(DiskFile, Disk)>,
        unusable: Option<Unusable>,
        page_bytes: u64,
        limit_bytes: Option<u64>,
        cipher_key: Option<CipherKey>,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            free: vec![RangeSet::from_iter(Some(0..u64::MAX)); volumes.len()],
            suspect: vec![false; volumes.len()],
            extents_made: 0,
            used_pages: 0,
            outside_bytes: 0,
            peak_pages: 0,
        });
        Arc::new(Self {
            volumes,
            unusable,
            page_bytes,
            limit_bytes: limit_bytes.unwrap_or(u64::MAX),
            cipher_key,
            state,
            throttle: Throttle::default(),
        })
    }

    /// Takes between one and `pages` pages, from each volume in turn. Leaves out the volumes in
    /// `avoid`, which must not be all of them.
    pub(super) fn allocate(self: &Arc<Self>, pages: u64, avoid: &[usize]) -> Result<Arc<Extent>> {
        let mut state = self.state.lock();
        let pages = pages
            .clamp(1, EXTENT_PAGES_MAX)
            .min((self.limit_bytes - state.outside_bytes) / self.page_bytes - state.used_pages);
        if pages == 0 {
            return Err(Error::ScratchLimit { limit_bytes: self.limit_bytes });
        }
        if let Some((dir, cause)) = &self.unusable {
            return Err(Error::Scratch {
                dir: dir.clone(),
                cause: io::Error::other(cause.clone()),
            });
        }
        state.extents_made += 1;
        let volume = (0..self.volumes.len())
            .map(|turn| (turn + state.extents_made as usize) % self.volumes.len())
            .filter(|volume| !avoid.contains(volume))
            .min_by_key(|&volume| state.suspect[volume])
            .expect("a volume is left to try");

        let gap = state.free[volume].iter().next().expect("a file has no end").clone();
        let (first_page, pages) = (gap.start, pages.min(gap.end - gap.start));
        state.free[volume].remove(first_page..first_page + pages);
        state.used_pages += pages;
        state.peak_pages = state.peak_pages.max(state.used_pages);
        Ok(Arc::new(Extent {
            scratch: Arc::clone(self),
            volume,
            serial: state.extents_made,
            first_page,
            pages,
        }))
    }

    /// Counts `bytes` of another temporary file against the limit, for good. Returns whether they fit.
    #[cfg(feature = "cli")]
    pub fn count_outside(&self, bytes: u64) -> bool {
        let mut state = self.state.lock();
        let fits =
            bytes <= self.limit_bytes - state.outside_bytes - state.used_pages * self.page_bytes;
        state.outside_bytes += if fits { bytes } else { 0 };
        fits
    }

    pub fn is_encrypted(&self) -> bool {
        self.cipher_key.is_some()
    }

    pub(super) fn volumes(&self) -> usize {
        self.volumes.len()
    }

    pub(super) fn suspect(&self, volume: usize) {
        self.state.lock().suspect[volume] = true;
    }

    pub fn extents_made(&self) -> u64 {
        self.state.lock().extents_made
    }

    /// Frees some disk blocks if no space is in use and no extent has been made since the count was
    /// `extents_made`. Returns whether it freed any, in which case more may be left.
    pub fn rest(&self, extents_made: u64) -> bool {
        let mut state = self.state.lock();
        if state.used_pages > 0 || state.extents_made != extents_made {
            return false;
        }
        state.suspect.fill(false);
        let has_shrunk = self.volumes.iter().any(|(file, _)| file.shrink());
        // Threads that wait for the lock get it before the next step.
        parking_lot::MutexGuard::unlock_fair(state);
        has_shrunk
    }

    pub fn usage(&self, metrics: &Metrics) -> ScratchUse {
        let state = self.state.lock();
        ScratchUse {
            used_bytes: state.used_pages * self.page_bytes,
            peak_bytes: state.peak_pages * self.page_bytes,
            written_bytes: metrics.scratch_written_bytes.get(),
            read_bytes: metrics.scratch_read_bytes.get(),
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.volumes.drain(..).for_each(|(file, _)| file.close_in_background());
    }
}

/// Consecutive pages of one volume.
pub(super) struct Extent {
    scratch: Arc<Scratch>,
    volume: usize,
    serial: u64,
    first_page: u64,
    pages: u64,
}

impl Drop for Extent {
    fn drop(&mut self) {
        let mut state = self.scratch.state.lock();
        state.free[self.volume].insert(self.first_page..self.first_page + self.pages);
        state.used_pages -= self.pages;
    }
}

/// The location of one page on scratch.
#[derive(Clone)]
pub(crate) struct ScratchSlot {
    extent: Arc<Extent>,
    index: u64,
}

impl ScratchSlot {
    pub(super) fn first(extent: Arc<Extent>) -> Self {
        Self { extent, index: 0 }
    }

    /// The slot `pages` further on, if the extent is that long.
    pub(super) fn after(&self, pages: u64) -> Option<Self> {
        let index = self.index + pages;
        (index < self.extent.pages).then(|| Self { extent: Arc::clone(&self.extent), index })
    }

    /// Whether `other` is `pages` further on in the same extent.
    pub(super) fn precedes(&self, other: &Self, pages: u64) -> bool {
        Arc::ptr_eq(&self.extent, &other.extent) && self.index + pages == other.index
    }

    pub(super) fn volume(&self) -> usize {
        self.extent.volume
    }

    pub(super) fn file(&self) -> &DiskFile {
        &self.extent.scratch.volumes[self.volume()].0
    }

    pub(super) fn disk(&self) -> &Disk {
        &self.extent.scratch.volumes[self.volume()].1
    }

    pub(super) fn throttle(&self) -> &Throttle {
        &self.extent.scratch.throttle
    }

    pub(super) fn offset(&self) -> u64 {
        (self.extent.first_page + self.index) * self.extent.scratch.page_bytes
    }

    pub(super) fn allocate_blocks(&self) {
        let scratch = &self.extent.scratch;
        let limit_bytes = scratch.limit_bytes / scratch.volumes.len() as u64;
        self.file().allocate_through(self.offset() + scratch.page_bytes, limit_bytes);
    }

    /// A page's trailer: the CRC-32 of its data, mixed with the slot's serial number so that a lost
    /// or misplaced write is noticed too.
    pub(super) fn seal(&self, checksum: u32) -> [u8; 4] {
        (checksum ^ self.serial() as u32).to_le_bytes()
    }

    /// Encrypts or decrypts this slot's bytes, if the node encrypts its scratch.
    pub(super) fn apply_cipher(&self, stored: &mut [u8]) {
        if let Some(key) = &self.extent.scratch.cipher_key {
            key.stream(&(u128::from(self.serial()) << 64).to_be_bytes(), 0)(stored);
        }
    }

    /// A number that is unique to each page that the node writes, even where space is reused.
    fn serial(&self) -> u64 {
        self.extent.serial * EXTENT_PAGES_MAX + self.index
    }

    pub(super) fn error(&self, cause: io::Error) -> Error {
        Error::Scratch { dir: self.file().path.clone(), cause }
    }
}
