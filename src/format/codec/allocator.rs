//! The allocator for bzip2 and Zstandard. Each large allocation gets its own `mmap`.
//!
//! glibc keeps freed blocks of up to 32 MiB in the arena of the thread that allocated them. As
//! streams start on each core in turn, it would keep a codec's state per core, outside the budget.

use std::ffi::c_void;
use std::ptr;

/// Smaller allocations use `malloc`: that is cheaper, and glibc keeping them costs little.
const MAPPED_BYTES_MIN: usize = 128 << 10;
/// The header before each block, which holds the block's size and preserves its alignment.
const HEADER_BYTES: usize = 64;

/// Returns null if there is no memory. With `will_fill`, the pages are faulted in with one call.
pub fn allocate(size_bytes: usize, will_fill: bool) -> *mut c_void {
    let total_bytes = size_bytes.saturating_add(HEADER_BYTES);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let populate = if will_fill { libc::MAP_POPULATE } else { 0 };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | populate;
    // SAFETY: the kernel picks the address. The header is written only to a block that exists, and
    // which is aligned and longer than the header.
    unsafe {
        let start = match total_bytes {
            ..MAPPED_BYTES_MIN => libc::malloc(total_bytes),
            _ => libc::mmap(ptr::null_mut(), total_bytes, access, flags, -1, 0),
        };
        if start.is_null() || start == libc::MAP_FAILED {
            return ptr::null_mut();
        }
        start.cast::<usize>().write(total_bytes);
        start.byte_add(HEADER_BYTES)
    }
}

/// # Safety
/// `block` is null, or came from [`allocate`] and is not used again.
pub unsafe extern "C" fn free(_opaque: *mut c_void, block: *mut c_void) {
    if block.is_null() {
        return;
    }
    // SAFETY: `allocate` put the size before the block, and the size tells where it came from.
    unsafe {
        let start = block.byte_sub(HEADER_BYTES);
        match start.cast::<usize>().read() {
            ..MAPPED_BYTES_MIN => libc::free(start),
            total_bytes => _ = libc::munmap(start, total_bytes),
        }
    }
}
