//! The merge kernel: a loser tree with offset-value codes. Performs no I/O.
//!
//! A key's code says where it first differs from a smaller key, its *base*, and what it has there.
//! Two codes with one base order their keys, so most matches are one integer comparison (Do and
//! Graefe, arXiv 2209.08420). The input's *rank* counts as the key's last word: equal keys then
//! leave in rank order at the same price, and a winner's code tells whether it starts a new key.
//!
//! ```text
//!  63         51 50                                  3 2    0
//! │ FIRST - index │ the six bytes of that word          │ real │   differs at word `index`
//! │       1       │ 0                                          │   differs, who knows where
//! │       0       │ rank                                       │   the same key as its base
//! ```

mod bytes;
mod coder;
mod items;
mod order;
pub(crate) mod radix;
mod standalone;
mod tree;
mod vectors;

pub(crate) use bytes::{ByteOrder, HEAD_BYTES, IntPrefix, Key, NoPrefix, VIntPrefix, WINDOW_BYTES};
pub(crate) use coder::{Coder, Lead, Numbers, Opaque};
pub use items::Items;
pub use order::Order;
pub(crate) use order::{Kind, with_coder};
pub use standalone::{Cursor, Merge, MergeError, Merged};
pub(crate) use tree::{Contender, Heads, Tree};
pub(crate) use vectors::Vectors;

pub(crate) type Code = u64;

/// The code of an input that has ended. It loses to every key.
pub(crate) const EXHAUSTED: Code = Code::MAX;

const INDEX_SHIFT: u32 = 51;

/// The code of a key that differs from its base in a way that only a comparison can tell.
pub(crate) const DIFFERS: Code = 1 << INDEX_SHIFT;

/// Prefetches `items[index]` into the L2 cache, even if there is no such item. The hardware
/// prefetcher cannot follow hundreds of inputs, and an input's next turn is far enough away to hide
/// the latency.
#[inline(always)]
pub(crate) fn prefetch<T>(items: &[T], index: usize) {
    const SECOND_CACHE: i32 = 2;
    prefetch_into::<SECOND_CACHE, T>(items, index);
}

/// As [`prefetch`], for a line that is about to be used.
#[inline(always)]
pub(crate) fn prefetch_near<T>(items: &[T], index: usize) {
    const FIRST_CACHE: i32 = 3;
    prefetch_into::<FIRST_CACHE, T>(items, index);
}

#[inline(always)]
fn prefetch_into<const CACHE: i32, T>(items: &[T], index: usize) {
    let line = items.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch of any address accesses nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<CACHE>(line.cast());
    }
    let _ = line;
}

/// Marks the calling branch as unlikely, so that the compiler optimizes for the other.
#[cold]
#[inline(always)]
fn cold_path() {}

/// Whether the key is not equal to its base.
#[inline(always)]
pub(crate) fn starts_key(code: Code) -> bool {
    code >= DIFFERS
}
