//! Turns a failed allocation, as under `ulimit -v`, into a failed run instead of an abort.
//!
//! The thread whose allocation failed can neither continue nor unwind. It prints the reason, raises
//! SIGTERM and sleeps. The signal thread then ends the run, as it does when any thread is stuck.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::stdio;

const MESSAGE: &[u8] =
    b"ringmerge: cannot allocate memory; raise the limit on address space (ulimit -v), or lower --memory\n";
/// Address space that is freed after a failed allocation, so that the clean-up can allocate. It is never touched.
const RESERVE: Layout = Layout::new::<[u8; 4 << 20]>();

/// Freed at once, for stopping the work. Other threads can use it up before they stop.
static FOR_STOPPING: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
/// Freed only just before the signal thread removes the run's files.
static FOR_CLEANING: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static HAS_HAPPENED: AtomicBool = AtomicBool::new(false);

#[global_allocator]
static ALLOCATOR: Checked = Checked;

/// Handles SIGABRT, since glibc and the standard library abort if they cannot allocate a new thread's own state.
pub fn catch_aborts() -> io::Result<()> {
    let on_abort = || {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address. The mapping is only a test of whether there is room.
        let room = unsafe { libc::mmap(ptr::null_mut(), 1 << 20, libc::PROT_NONE, flags, -1, 0) };
        if room == libc::MAP_FAILED || has_happened() {
            give_up();
        }
        signal_hook::low_level::emulate_default_handler(libc::SIGABRT).unwrap_or(());
    };
    // SAFETY: the handler makes only system calls. The reserve is so large that freeing it is just an `munmap`.
    unsafe { signal_hook::low_level::register(libc::SIGABRT, on_abort) }.map(drop)
}

/// Allocates the reserves. Call this only after the SIGTERM handler is installed.
pub fn keep_reserves() -> io::Result<()> {
    for reserve in [&FOR_CLEANING, &FOR_STOPPING] {
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { System.alloc(RESERVE) });
        reserve.store(block.ok_or(io::ErrorKind::OutOfMemory)?.as_ptr(), SeqCst);
    }
    Ok(())
}

pub fn make_room_for_cleaning() {
    free(&FOR_CLEANING);
}

/// Returns whether the reserve was allocated.
fn free(reserve: &AtomicPtr<u8>) -> bool {
    let Some(block) = NonNull::new(reserve.swap(ptr::null_mut(), SeqCst)) else { return false };
    // SAFETY: `keep_reserves` allocated it with this layout, and the swap took the only pointer.
    unsafe { System.dealloc(block.as_ptr(), RESERVE) };
    true
}

pub fn has_happened() -> bool {
    HAS_HAPPENED.load(SeqCst)
}

#[inline]
fn checked(block: *mut u8) -> *mut u8 {
    if block.is_null() { give_up() } else { block }
}

/// Reports the failed allocation and ends the process, without allocating.
#[cold]
fn give_up() -> ! {
    if !HAS_HAPPENED.swap(true, SeqCst) {
        _ = stdio::stderr().write_all(MESSAGE);
        if !free(&FOR_STOPPING) {
            signal_hook::low_level::exit(1);
        }
        _ = signal_hook::low_level::raise(libc::SIGTERM);
    }
    // Exit after a delay, in case the signal thread cannot allocate either, or needs a lock that this thread holds.
    thread::sleep(Duration::from_secs(2));
    signal_hook::low_level::exit(1)
}

struct Checked;

// SAFETY: every call goes to the system's allocator unchanged, and none unwinds.
unsafe impl GlobalAlloc for Checked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size_bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(block, layout, size_bytes) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
