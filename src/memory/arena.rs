//! Anonymous mappings, advised for huge pages and cut into aligned frames.
//!
//! Invariant: a frame has one owner, and keeps the mappings alive. Frames that are already resident
//! are handed out first, so a small job touches little of a large arena.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use parking_lot::{Mutex, MutexGuard};
use rangemap::RangeSet;

use crate::error::{Error, Result};

/// The only size of huge page that is asked for.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Free memory that an idle node keeps, so that a series of small reduces does not fault it in each
/// time.
const IDLE_BYTES: usize = 2 * HUGE_PAGE_BYTES;

/// The most memory that is returned to the kernel while the lock is held once.
const TRIM_STEP_BYTES: usize = 16 << 20;

pub(crate) struct Arena {
    frame_bytes: usize,
    /// A huge page, or a frame if that is larger. Memory is taken from the kernel and returned to
    /// it in whole granules where possible.
    granule_bytes: usize,
    state: Mutex<State>,
    on_unused: Box<dyn Fn() + Send + Sync>,
}

/// Frames are identified by their addresses.
#[derive(Default)]
struct State {
    mappings: Vec<Range<usize>>,
    /// A free frame is in `warm` (recently freed, newest last), in `resident` (the other resident
    /// frames) or in `returned` (not resident).
    warm: Vec<usize>,
    resident: RangeSet<usize>,
    returned: RangeSet<usize>,
    capacity_bytes: usize,
    used_bytes: usize,
    /// The bytes in `warm` and `resident`, and their minimum since the last [`Arena::take_stock`].
    unused_bytes: usize,
    unused_bytes_min: usize,
    /// Whether part of a granule has been returned. Huge pages are then off, since khugepaged would
    /// make the hole resident again without the ledger knowing.
    has_holes: bool,
    /// Whether `on_unused` has been called since the last [`Arena::take_stock`].
    has_told: bool,
}

impl Arena {
    /// `on_unused` is called when the free resident memory exceeds `IDLE_BYTES`.
    pub(super) fn new(
        frame_bytes: usize,
        on_unused: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let granule_bytes = frame_bytes.max(HUGE_PAGE_BYTES);
        Arc::new(Self {
            frame_bytes,
            granule_bytes,
            state: Mutex::default(),
            on_unused: Box::new(on_unused),
        })
    }

    /// Maps more address space if the arena has fewer than `bytes` of frames.
    pub(super) fn grow_to(&self, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        let more_bytes =
            bytes.saturating_sub(state.capacity_bytes).next_multiple_of(self.granule_bytes);
        let Some(length) =
            NonZeroUsize::new(more_bytes).map(|more| more.saturating_add(self.granule_bytes))
        else {
            return Ok(());
        };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so the mapping overlaps nothing.
        let start = unsafe {
            mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)
        }
        .map_err(|errno| Error::system(format!("map {length} bytes of memory"), errno))?
        .as_ptr()
        .expose_provenance();
        let first = start.next_multiple_of(self.granule_bytes);
        state.mappings.push(start..start + length.get());
        state.returned.insert(first..first + more_bytes);
        state.capacity_bytes += more_bytes;
        state.advise_huge_pages();
        Ok(())
    }

    /// The caller has charged the ledger for a frame, so one is free.
    pub(super) fn take(self: &Arc<Self>) -> Frame {
        let state = &mut *self.state.lock();
        if state.unused_bytes == 0 {
            let bytes = if state.has_holes { self.frame_bytes } else { self.granule_bytes };
            state.resident.insert(take_lowest(&mut state.returned, bytes));
            state.unused_bytes = bytes;
        }
        let start = state
            .warm
            .pop()
            .unwrap_or_else(|| take_lowest(&mut state.resident, self.frame_bytes).start);
        state.used_bytes += self.frame_bytes;
        state.unused_bytes -= self.frame_bytes;
        state.unused_bytes_min = state.unused_bytes_min.min(state.unused_bytes);
        Frame { arena: Arc::clone(self), start: pointer(start).cast() }
    }

    /// Returns free frames to the kernel until at most `bytes` are resident, to make way for heap.
    pub(super) fn shrink_to(&self, bytes: usize) {
        let mut state = self.state.lock();
        let excess = |state: &State| (state.used_bytes + state.unused_bytes).saturating_sub(bytes);
        while excess(&state) > 0 && state.unused_bytes > 0 {
            let excess_bytes = excess(&state);
            if self.return_highest(&mut state, excess_bytes) == 0 {
                state.has_holes = true;
                state.advise_huge_pages();
            }
        }
    }

    /// Starts a new observation period. Returns the resident bytes that stayed free throughout the
    /// last period, and the resident bytes that are free now, each less `IDLE_BYTES`.
    pub fn take_stock(&self) -> [usize; 2] {
        let mut state = self.state.lock();
        let stock = [state.unused_bytes_min.min(state.unused_bytes), state.unused_bytes];
        (state.unused_bytes_min, state.has_told) = (state.unused_bytes, false);
        // The lowest frames are used next, so that whole granules become free at the top.
        state.cool(self.frame_bytes);
        stock.map(|bytes| bytes.saturating_sub(IDLE_BYTES))
    }

    /// Returns up to about `bytes` to the kernel in one short step, and says how many bytes went.
    pub fn trim(&self, bytes: usize) -> usize {
        let mut state = self.state.lock();
        let returned_bytes = self.return_highest(&mut state, bytes.min(TRIM_STEP_BYTES));
        if state.has_holes && state.used_bytes == 0 && state.unused_bytes <= IDLE_BYTES {
            while self.return_highest(&mut state, IDLE_BYTES) > 0 {}
            state.has_holes = false;
            state.advise_huge_pages();
        }
        // Threads that wait for the lock get it before the next step.
        MutexGuard::unlock_fair(state);
        returned_bytes
    }

    pub(super) fn note_unused(&self) {
        (self.on_unused)();
    }

    pub(super) fn frames_in_use(&self) -> usize {
        self.state.lock().used_bytes / self.frame_bytes
    }

    /// Gives the kernel the highest range of free frames, of up to `bytes` rounded up, and returns
    /// its length. Only whole granules go, unless `has_holes` is already set.
    fn return_highest(&self, state: &mut State, bytes: usize) -> usize {
        state.cool(self.frame_bytes);
        let unit = if state.has_holes { self.frame_bytes } else { self.granule_bytes };
        let whole_units =
            |range: &Range<usize>| range.start.next_multiple_of(unit)..range.end / unit * unit;
        let Some(range) = state
            .resident
            .iter()
            .rev()
            .map(whole_units)
            .find(|range| !range.is_empty() && bytes > 0)
        else {
            return 0;
        };
        let range = range.end - range.len().min(bytes.next_multiple_of(unit))..range.end;
        // The kernel refuses an unaligned start but rounds the length up, which would reach into a
        // neighbour. So only whole kernel pages go.
        if unit.is_multiple_of(kernel_page_bytes()) && !cfg!(miri) {
            // SAFETY: these frames are free, and the lock keeps them so.
            _ = unsafe { madvise(pointer(range.start), range.len(), MmapAdvise::MADV_DONTNEED) };
        }
        state.resident.remove(range.clone());
        state.returned.insert(range.clone());
        state.unused_bytes -= range.len();
        range.len()
    }
}

impl State {
    fn cool(&mut self, frame_bytes: usize) {
        self.resident.extend(self.warm.drain(..).map(|start| start..start + frame_bytes));
    }

    fn advise_huge_pages(&self) {
        let is_wanted = !self.has_holes && has_small_huge_pages(kernel_page_bytes());
        let advice =
            if is_wanted { MmapAdvise::MADV_HUGEPAGE } else { MmapAdvise::MADV_NOHUGEPAGE };
        for mapping in self.mappings.iter().filter(|_| !cfg!(miri)) {
            // SAFETY: this advice changes no contents. A kernel without huge pages refuses it,
            // harmlessly.
            _ = unsafe { madvise(pointer(mapping.start), mapping.len(), advice) };
        }
    }
}

fn take_lowest(ranges: &mut RangeSet<usize>, bytes: usize) -> Range<usize> {
    let lowest = ranges.first().filter(|lowest| lowest.len() >= bytes);
    let start = lowest.expect("the ledger admits no more pages than the arena has").start;
    ranges.remove(start..start + bytes);
    start..start + bytes
}

fn pointer(address: usize) -> NonNull<c_void> {
    NonNull::new(std::ptr::with_exposed_provenance_mut(address)).expect("nothing is mapped at zero")
}

fn kernel_page_bytes() -> usize {
    let bytes = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten();
    bytes.expect("Linux has a page size") as usize
}

/// A huge page is what one page of 8-byte table entries maps. With pages of 16 or 64 KiB that is 32
/// or 512 MiB, and touching one byte of it would make more resident than the ledger has lent.
fn has_small_huge_pages(kernel_page_bytes: usize) -> bool {
    kernel_page_bytes / 8 * kernel_page_bytes <= HUGE_PAGE_BYTES
}

impl Drop for Arena {
    fn drop(&mut self) {
        for mapping in &self.state.get_mut().mappings {
            // SAFETY: every frame keeps the arena alive, so no frame is left.
            _ = unsafe { munmap(pointer(mapping.start), mapping.len()) };
        }
    }
}

/// Sole ownership of one frame's bytes, which are initialized and never move.
pub(super) struct Frame {
    arena: Arc<Arena>,
    start: NonNull<u8>,
}

// SAFETY: a frame owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Frame {}
// SAFETY: a shared frame gives out only an address.
unsafe impl Sync for Frame {}

impl Frame {
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.arena.frame_bytes
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let mut state = self.arena.state.lock();
        state.warm.push(self.start.addr().get());
        state.used_bytes -= self.arena.frame_bytes;
        state.unused_bytes += self.arena.frame_bytes;
        if state.unused_bytes > IDLE_BYTES && !std::mem::replace(&mut state.has_told, true) {
            drop(state);
            self.arena.note_unused();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_period_has_not_needed_goes_back_while_other_frames_are_in_use() {
        let arena = Arena::new(1 << 16, || ());
        [8 << 20, 32 << 20].into_iter().for_each(|bytes| arena.grow_to(bytes).unwrap());
        let mut frames = Vec::from_iter((0..512).map(|_| arena.take()));
        frames.truncate(1);
        arena.take_stock();
        drop(Vec::from_iter((0..95).map(|_| arena.take())));
        let [mut unneeded_bytes, _] = arena.take_stock();
        assert_eq!(unneeded_bytes, (26 << 20) - IDLE_BYTES);
        while unneeded_bytes > 0 {
            unneeded_bytes -= arena.trim(unneeded_bytes);
        }
        let state = arena.state.lock();
        assert_eq!((state.used_bytes + state.unused_bytes, state.has_holes), (10 << 20, false));
    }

    #[test]
    fn huge_pages_are_refused_where_one_could_break_the_cap() {
        let sizes = [4 << 10, 16 << 10, 64 << 10];
        assert_eq!(sizes.map(has_small_huge_pages), [true, false, false]);
    }
}
