//! Heap buffers that one merge reuses, and gives back to the kernel when it ends.
//!
//! An allocator caches freed memory for each thread. With many threads that adds up to more than
//! the budget. So a large buffer's pages go back to the kernel before the buffer is freed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use nix::sys::mman::{MmapAdvise, madvise};
use parking_lot::Mutex;

/// Buffers up to this size are simply freed: the system call would cost more than it saves.
const KEPT_BYTES_MAX: usize = 32 << 10;

/// The largest page size of any Linux port that we build for.
const KERNEL_PAGE_BYTES_MAX: usize = 64 << 10;

/// Lends buffers, the most recently used first. The borrower must have charged the budget.
pub(crate) struct Buffers<T>(Mutex<State<T>>);

struct State<T> {
    idle: Vec<Vec<T>>,
    /// The total capacity of all buffers, lent or idle. Idle buffers are freed to keep the total
    /// under `len_max`.
    len: usize,
    len_max: usize,
}

impl<T> Buffers<T> {
    /// `len_max` is the largest total capacity, in items, that is on loan at one time.
    pub fn new(len_max: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { idle: Vec::new(), len: 0, len_max })))
    }

    pub fn raise_limit(&self, len: usize) {
        self.0.lock().len_max += len;
    }

    /// A buffer of exactly `capacity`. It still has the items of its last use.
    pub fn take(self: &Arc<Self>, capacity: usize) -> Buffer<T> {
        let mut state = self.0.lock();
        let idle = state.idle.iter().rposition(|items| items.capacity() == capacity);
        let items = idle.map(|index| state.idle.remove(index)).unwrap_or_else(|| {
            state.len += capacity;
            while state.len > state.len_max
                && let Some(items) = state.idle.pop()
            {
                state.len -= items.capacity();
                release(items);
            }
            Vec::with_capacity(capacity)
        });
        Buffer { items, capacity, home: Arc::clone(self) }
    }
}

impl<T> Drop for Buffers<T> {
    fn drop(&mut self) {
        self.0.get_mut().idle.drain(..).for_each(release);
    }
}

/// A vector that goes back to its [`Buffers`] when it is dropped.
pub(crate) struct Buffer<T> {
    items: Vec<T>,
    capacity: usize,
    home: Arc<Buffers<T>>,
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let (items, mut state) = (std::mem::take(&mut self.items), self.home.0.lock());
        if items.capacity() == self.capacity {
            return state.idle.push(items);
        }
        state.len -= self.capacity;
        drop(state);
        release(items);
    }
}

impl<T> Deref for Buffer<T> {
    type Target = Vec<T>;

    #[inline(always)]
    fn deref(&self) -> &Vec<T> {
        &self.items
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.items
    }
}

impl AsRef<[u8]> for Buffer<u8> {
    fn as_ref(&self) -> &[u8] {
        &self.items
    }
}

/// Frees a vector, and gives its pages to the kernel whatever the allocator would do with them.
pub(crate) fn release<T>(mut items: Vec<T>) {
    items.clear();
    let spare = items.spare_capacity_mut();
    let (size_bytes, start) = (size_of_val(spare), spare.as_mut_ptr().cast::<u8>());
    if size_bytes <= KEPT_BYTES_MAX || cfg!(miri) {
        return;
    }
    let page_bytes = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten();
    let page_bytes = page_bytes.map_or(KERNEL_PAGE_BYTES_MAX, |bytes| bytes as usize);
    let skip_bytes = start.align_offset(page_bytes);
    let whole_bytes = size_bytes.saturating_sub(skip_bytes) / page_bytes * page_bytes;
    if let Some(first_page) = std::ptr::NonNull::new(start.wrapping_add(skip_bytes)) {
        // SAFETY: these whole pages are inside the vector's spare capacity, which we own and which
        // may hold anything.
        let _ = unsafe { madvise(first_page.cast(), whole_bytes, MmapAdvise::MADV_DONTNEED) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_used_again_and_idle_ones_make_way_for_other_sizes() {
        let buffers = Buffers::new(300);
        buffers.take(100).push(7u8);
        assert_eq!(*buffers.take(100), [7]);
        drop(buffers.take(200));
        assert_eq!(buffers.0.lock().idle.len(), 2);
        drop(buffers.take(250));
        assert_eq!(Vec::from_iter(buffers.0.lock().idle.iter().map(Vec::capacity)), [250]);
    }
}
