//! A stable radix sort of keys in memory, by five bytes at a time. Performs no I/O.
//!
//! An *item* packs a *digit* of a key above the key's index, so most of the work is sorting an
//! array of integers. Only keys that tie on a digit are read again, and a long prefix that they all
//! share is skipped.
//!
//! ```text
//!  63                        24 23    21 20       0
//! │ five bytes of the key      │ length │ index    │   the length is 6 if the key goes on
//! ```

use std::ops::Range;

use super::{Coder, HEAD_BYTES, Key};

const INDEX_BITS: u32 = 21;
pub(crate) const ITEMS_MAX: usize = 1 << INDEX_BITS;
const DIGIT_BYTES: usize = 5;
const GOES_ON: u64 = DIGIT_BYTES as u64 + 1;

/// Keys that agree this far are sorted by comparison, since a digit must not reach into a tail.
const DEPTH_MAX: usize = HEAD_BYTES - 2 * DIGIT_BYTES;

/// With fewer items, counting them into buckets costs more than it saves.
const COUNTED_ITEMS_MIN: usize = 1024;

/// Keys by their indices.
pub(crate) trait Keys<'a>: Copy {
    fn get(self, index: usize) -> Key<'a>;
}

/// The digit made from a key's next `bytes`, big-endian. The key has `len` bytes left.
#[inline(always)]
pub(super) fn digit(bytes: u64, len: usize) -> u64 {
    let own = bytes & !(u64::MAX >> (8 * len.min(DIGIT_BYTES)));
    own | (len as u64).min(GOES_ON) << INDEX_BITS
}

/// Which key a sorted item stands for.
#[inline(always)]
pub(crate) fn index(item: u64) -> usize {
    item as usize % ITEMS_MAX
}

/// Whether a sorted item's key equals the one before.
#[inline(always)]
pub(crate) fn is_repeat(item: u64) -> bool {
    item >= ITEMS_MAX as u64
}

/// Sorts the keys `0..items.len()` and fills `items` with the result. `spare` is equally long.
pub(crate) fn sort<'a>(
    items: &mut [u64],
    spare: &mut [u64],
    coder: &impl Coder,
    keys: impl Keys<'a>,
) {
    assert!(items.len() <= ITEMS_MAX);
    items.iter_mut().zip(0..).for_each(|(item, index)| *item = index);
    // Items that are sorted by a digit and not yet searched for ties, and where their next digit
    // starts.
    let mut levels: Vec<(Range<usize>, usize)> = Vec::new();
    let (mut tied, mut len_before) =
        (Some((0..items.len(), 0)).filter(|_| items.len() > 1), items.len());
    while let Some((range, depth)) = tied.take().or_else(|| next_tie(items, &mut levels)) {
        let items = &mut items[range.clone()];
        // Finding a common prefix costs a pass. It pays only if the last digit split no keys.
        let is_stalled = std::mem::replace(&mut len_before, items.len()) == items.len();
        let depth = if is_stalled { shared_bytes(items, depth, coder, keys) } else { Some(depth) };
        let Some(depth @ ..DEPTH_MAX) = depth else {
            sort_by_comparing(items, coder, keys);
            continue;
        };
        for item in &mut *items {
            *item = coder.digit(keys.get(index(*item)), depth) | index(*item) as u64;
        }
        sort_integers(items, &mut spare[..range.len()]);
        levels.push((range, depth + DIGIT_BYTES));
    }
}

/// Puts sorted items in their final form, up to the first range that ties on its digit. Returns
/// that range and the depth of its next digit.
#[inline(never)]
fn next_tie(
    items: &mut [u64],
    levels: &mut Vec<(Range<usize>, usize)>,
) -> Option<(Range<usize>, usize)> {
    while let Some((rest, depth)) = levels.last_mut() {
        for equal in items[rest.clone()].chunk_by_mut(|a, b| (a ^ b) >> INDEX_BITS == 0) {
            rest.start += equal.len();
            if equal.len() > 1 && equal[0] >> INDEX_BITS & 7 == GOES_ON {
                return Some((rest.start - equal.len()..rest.start, *depth));
            }
            equal[0] = index(equal[0]) as u64;
            equal[1..].iter_mut().for_each(|item| *item = (index(*item) + ITEMS_MAX) as u64);
        }
        levels.pop();
    }
    None
}

/// How many bytes all keys share, given that they share `depth`. `None` if the order has no digits.
#[inline(always)]
fn shared_bytes<'a>(
    items: &[u64],
    depth: usize,
    coder: &impl Coder,
    keys: impl Keys<'a>,
) -> Option<usize> {
    let (first, mut shared) = (keys.get(index(items[0])), DEPTH_MAX.max(depth));
    // The last key is the likeliest to differ from the first.
    for &item in items[1..].iter().rev() {
        shared = coder.shared_bytes(first, keys.get(index(item)), depth..shared)?;
        if shared == depth {
            break;
        }
    }
    Some(shared)
}

#[inline(never)]
fn sort_by_comparing<'a>(items: &mut [u64], coder: &impl Coder, keys: impl Keys<'a>) {
    let order = |a, b| coder.order(keys.get(index(a)), keys.get(index(b)));
    items.iter_mut().for_each(|item| *item = index(*item) as u64);
    items.sort_unstable_by(|&a, &b| order(a, b).then(a.cmp(&b)));
    for at in 1..items.len() {
        if order(items[at - 1], items[at]).is_eq() {
            items[at] += ITEMS_MAX as u64;
        }
    }
}

/// The items' indices rise already, so a stable sort can leave those bits out.
#[inline(never)]
fn sort_integers(items: &mut [u64], spare: &mut [u64]) {
    const BITS: u32 = 11;
    const PASSES: usize = (u64::BITS - INDEX_BITS).div_ceil(BITS) as usize;
    if items.len() < COUNTED_ITEMS_MIN || items.is_sorted() {
        return items.sort_unstable();
    }
    let bucket =
        |item: u64, pass: usize| (item >> (INDEX_BITS + pass as u32 * BITS)) as usize % (1 << BITS);
    let mut counts = [[0u32; 1 << BITS]; PASSES];
    for &item in &*items {
        (0..PASSES).for_each(|pass| counts[pass][bucket(item, pass)] += 1);
    }
    let (mut from, mut to, mut is_in_spare) = (items, spare, false);
    for (pass, starts) in counts.iter_mut().enumerate() {
        if starts[bucket(from[0], pass)] as usize == from.len() {
            continue;
        }
        starts.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for &item in &*from {
            let start = &mut starts[bucket(item, pass)];
            to[*start as usize] = item;
            *start += 1;
        }
        (from, to, is_in_spare) = (to, from, !is_in_spare);
    }
    if is_in_spare {
        to.copy_from_slice(from);
    }
}
