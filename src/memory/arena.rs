//! One anonymous mapping, advised for huge pages and cut into aligned frames.
//!
//! Invariant: a frame has one owner, and keeps the mapping alive. Frames that are already resident
//! are handed out first, so a small job touches little of a large arena.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// The only size of huge page that is asked for.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// What an idle node keeps, so that a stream of small reduces does not fault it in each time.
const IDLE_BYTES: usize = 2 * HUGE_PAGE_BYTES;

const REST_STEP_BYTES: usize = 256 << 20;

pub(super) struct Arena {
    mapping: NonNull<u8>,
    mapping_bytes: usize,
    /// From the mapping's start to the first frame, which is on a huge page boundary.
    skip_bytes: usize,
    frame_bytes: usize,
    frames: usize,
    free: Mutex<Free>,
}

#[derive(Default)]
struct Free {
    resident: Vec<usize>,
    returned: Vec<usize>,
    /// No frame from here on has been touched.
    untouched: usize,
}

// SAFETY: the arena never reads or writes the mapping, and `free` gives each frame one owner.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    pub fn new(frame_bytes: usize, frames: usize) -> Result<Arc<Self>> {
        let mapping_bytes =
            (frame_bytes * frames).next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES;
        let length = NonZeroUsize::new(mapping_bytes).expect("it is at least a huge page");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so the mapping overlaps nothing.
        let mapping = unsafe {
            mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)
        }
        .map_err(|errno| Error::system(format!("map {mapping_bytes} bytes of memory"), errno))?
        .cast::<u8>();
        let skip_bytes =
            mapping.addr().get().next_multiple_of(HUGE_PAGE_BYTES) - mapping.addr().get();
        let arena = Self {
            mapping,
            mapping_bytes,
            skip_bytes,
            frame_bytes,
            frames,
            free: Mutex::default(),
        };
        arena.use_huge_pages(true);
        Ok(Arc::new(arena))
    }

    /// The caller has charged the ledger for a frame, so one is free.
    pub fn take(self: &Arc<Self>) -> Frame {
        let mut free = self.free.lock();
        let index = free.resident.pop().or_else(|| free.returned.pop()).unwrap_or_else(|| {
            free.untouched += 1;
            free.untouched - 1
        });
        assert!(index < self.frames, "the ledger admitted more pages than the arena has");
        Frame { arena: Arc::clone(self), index, start: self.start_of(index) }
    }

    /// Returns free frames to the kernel until at most `bytes` are resident, to make way for heap.
    pub fn shrink_to(&self, bytes: usize) {
        let mut free = self.free.lock();
        while (free.untouched - free.returned.len()) * self.frame_bytes > bytes
            && let Some(index) = free.resident.pop()
        {
            if free.returned.is_empty() {
                // khugepaged would fill the holes in again, behind the ledger's back.
                self.use_huge_pages(false);
            }
            // SAFETY: the frame is free, and the lock keeps it so.
            unsafe { self.discard(index..index + 1) };
            free.returned.push(index);
        }
    }

    /// If no frame is in use, returns some to the kernel and says whether there are more to return.
    /// It takes milliseconds, so a new reduce never waits long for the lock.
    pub fn rest(&self) -> bool {
        let mut free = self.free.lock();
        let kept = IDLE_BYTES / self.frame_bytes;
        if free.untouched <= kept || free.resident.len() + free.returned.len() < free.untouched {
            return false;
        }
        let per_step = REST_STEP_BYTES / self.frame_bytes;
        let first = ((free.untouched - 1) / per_step * per_step).max(kept);
        // SAFETY: every frame is free, and the lock keeps it so.
        unsafe { self.discard(first..self.frames) };
        free.resident.retain(|&index| index < first);
        free.returned.retain(|&index| index < first);
        free.untouched = first;
        if first == kept {
            *free =
                Free { resident: (0..kept).rev().collect(), returned: Vec::new(), untouched: kept };
            self.use_huge_pages(true);
        }
        first > kept
    }

    pub fn frames_in_use(&self) -> usize {
        let free = self.free.lock();
        free.untouched - free.resident.len() - free.returned.len()
    }

    fn start_of(&self, index: usize) -> NonNull<u8> {
        assert!(index <= self.frames);
        // SAFETY: the mapping holds the skip and all frames.
        unsafe { self.mapping.add(self.skip_bytes + index * self.frame_bytes) }
    }

    fn use_huge_pages(&self, wanted: bool) {
        let wanted = wanted && has_small_huge_pages(kernel_page_bytes());
        let advice = if wanted { MmapAdvise::MADV_HUGEPAGE } else { MmapAdvise::MADV_NOHUGEPAGE };
        if !cfg!(miri) {
            // SAFETY: this advice changes no contents. A kernel without huge pages refuses it, harmlessly.
            let _ = unsafe { madvise(self.mapping.cast(), self.mapping_bytes, advice) };
        }
    }

    /// # Safety
    /// Nobody may own these frames, since their contents become zero.
    unsafe fn discard(&self, frames: Range<usize>) {
        // The kernel refuses an unaligned start but rounds the length up, which would reach into a
        // neighbour. So only whole kernel pages go.
        if self.frame_bytes.is_multiple_of(kernel_page_bytes()) && !cfg!(miri) {
            let start = self.start_of(frames.start).cast();
            // SAFETY: the range is inside the mapping, and the caller vouches that it is unused.
            let _ = unsafe {
                madvise(start, frames.len() * self.frame_bytes, MmapAdvise::MADV_DONTNEED)
            };
        }
    }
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
        // SAFETY: every frame holds the arena, so none is left.
        let _ = unsafe { munmap(self.mapping.cast(), self.mapping_bytes) };
    }
}

/// Sole ownership of one frame's bytes, which are initialized and never move.
pub(super) struct Frame {
    arena: Arc<Arena>,
    index: usize,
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
        self.arena.free.lock().resident.push(self.index);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn huge_pages_are_refused_where_one_could_break_the_cap() {
        let sizes = [4 << 10, 16 << 10, 64 << 10];
        assert_eq!(sizes.map(super::has_small_huge_pages), [true, false, false]);
    }
}
