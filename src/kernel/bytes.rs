//! Offset-value codes for keys in unsigned byte order.

use std::cmp::Ordering;
use std::marker::PhantomData;
use std::ops::Range;

use super::coder::codes_of;
use super::order::Compare;
use super::radix;
use super::vectors::{VECTOR_BYTES, Vectors};
use super::{Code, Coder, DIFFERS, INDEX_SHIFT, Lead, cold_path};
use crate::format::Writable;

const WORD_BYTES: usize = 6;

/// The index field of the code for a difference in the first word. It counts down for each later
/// word, and words beyond some 48 KiB share the code [`DIFFERS`].
const FIRST: usize = (1 << (64 - INDEX_SHIFT)) - 2;

/// Under an order [with tails](super::Order::with_tails), the bytes of a key that sort as they are.
pub(crate) const HEAD_BYTES: usize = 49 << 10;
const _: () =
    assert!(HEAD_BYTES >= FIRST * WORD_BYTES + WINDOW_BYTES, "only `compare_far` may reach a tail");

/// A key, and the bytes that follow it in its buffer. Wide loads may read those and mask them off.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    padded: &'a [u8],
    len: usize,
}

impl<'a> Key<'a> {
    #[inline(always)]
    pub fn new(padded: &'a [u8], len: usize) -> Self {
        debug_assert!(len <= padded.len());
        Self { padded, len }
    }

    #[inline(always)]
    pub fn exact(bytes: &'a [u8]) -> Self {
        Self::new(bytes, bytes.len())
    }

    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.padded[..self.len]
    }

    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self::new(&self.padded[bytes..], self.len - bytes)
    }

    /// The `N` bytes from `start` on, filled up with zeros, for a buffer that ends too soon.
    fn copy_window<const N: usize>(self, start: usize) -> [u8; N] {
        let (bytes, mut window) = (&self.bytes()[start..], [0; N]);
        let len = bytes.len().min(N);
        window[..len].copy_from_slice(&bytes[..len]);
        window
    }
}

/// Keys are compared a window at a time: some whole vectors, plus room for the last word's load. A
/// key that is followed by this many bytes of its buffer never has to be copied and padded.
pub(crate) const WINDOW_BYTES: usize = 3 * VECTOR_BYTES + 8;

const NARROW_WINDOW_BYTES: usize = VECTOR_BYTES + 8;

/// The word that starts at `at`, of a key that has `len` bytes from the window's start: six bytes,
/// then how many of them are real, so that a prefix sorts before a longer key.
#[inline(always)]
fn word(window: &[u8], len: usize, at: usize) -> u64 {
    let real = (len - at).min(WORD_BYTES);
    load(window, at) & MASKS[real] | real as u64
}

/// For each number of real bytes, their bits in a word.
const MASKS: [u64; WORD_BYTES + 1] = {
    let (mut masks, mut real) = ([0; WORD_BYTES + 1], 1);
    while real <= WORD_BYTES {
        masks[real] = !(u64::MAX >> (8 * real)) >> (64 - INDEX_SHIFT);
        real += 1;
    }
    masks
};

/// The bytes from `at` on, shifted to a word's place in a code and not yet masked.
#[inline(always)]
fn load(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(*bytes[at..].first_chunk().expect("the window holds the word"))
        >> (64 - INDEX_SHIFT)
}

#[inline(always)]
fn load_lead(bytes: &[u8]) -> (u64, u64) {
    (load(bytes, 0), load(bytes, WORD_BYTES))
}

#[cold]
fn load_lead_copy(key: Key<'_>) -> (u64, u64) {
    load_lead(&key.copy_window::<16>(0))
}

#[inline(always)]
const fn code(index: usize, word: u64) -> Code {
    ((FIRST - index) as u64) << INDEX_SHIFT | word
}

/// Compares keys whose words before `index` are equal, in windows of `N` bytes.
#[inline(always)]
fn compare_from<const N: usize>(
    vectors: Vectors,
    tails: Option<&Compare>,
    a: Key<'_>,
    b: Key<'_>,
    index: usize,
) -> [Code; 2] {
    let start = index * WORD_BYTES;
    if let (Some(a_window), Some(b_window)) =
        (a.padded[start..].first_chunk::<N>(), b.padded[start..].first_chunk())
        && let Some(verdict) =
            compare_windows(vectors, a_window, b_window, [a.len - start, b.len - start], index)
    {
        return verdict;
    }
    compare_far(vectors, tails, a, b, index)
}

/// The slow path, for keys that agree for more than a window or lie at the end of their buffers.
#[inline(never)]
fn compare_far(
    vectors: Vectors,
    tails: Option<&Compare>,
    a: Key<'_>,
    b: Key<'_>,
    mut index: usize,
) -> [Code; 2] {
    if let Some(order) = compare_tails(tails, a, b) {
        return codes_of(order);
    }
    vectors.run(
        #[inline(always)]
        move |vectors| loop {
            let (start, lens) =
                (index * WORD_BYTES, [a, b].map(|key| key.len - index * WORD_BYTES));
            let verdict = match [a, b].map(|key| key.padded[start..].first_chunk::<WINDOW_BYTES>())
            {
                [Some(a), Some(b)] => compare_windows(vectors, a, b, lens, index),
                _ => compare_windows::<WINDOW_BYTES>(
                    vectors,
                    &a.copy_window(start),
                    &b.copy_window(start),
                    lens,
                    index,
                ),
            };
            if let Some(verdict) = verdict {
                return verdict;
            }
            index += words_in(WINDOW_BYTES);
        },
    )
}

/// The order of the tails, if both keys have one and their heads are equal.
#[inline(always)]
fn compare_tails(tails: Option<&Compare>, a: Key<'_>, b: Key<'_>) -> Option<Ordering> {
    let tails = tails.filter(|_| a.len.min(b.len) > HEAD_BYTES)?;
    let [(a_head, a), (b_head, b)] = [a, b].map(|key| key.bytes().split_at(HEAD_BYTES));
    (a_head == b_head).then(|| tails(a, b))
}

/// How many whole words one window compares.
const fn words_in(window_bytes: usize) -> usize {
    (window_bytes - 8) / WORD_BYTES
}

/// Compares keys from word `index` on, where they have `lens` bytes left, without a branch on where
/// they differ. `None` if they are equal throughout the window.
#[inline(always)]
fn compare_windows<const N: usize>(
    vectors: Vectors,
    a: &[u8; N],
    b: &[u8; N],
    lens: [usize; 2],
    index: usize,
) -> Option<[Code; 2]> {
    let mut equal = 0u128;
    for (n, (a, b)) in a.as_chunks().0.iter().zip(b.as_chunks().0).enumerate() {
        equal |= u128::from(vectors.equal_bytes(a, b)) << (VECTOR_BYTES * n);
    }
    let shared = lens[0].min(lens[1]).min(equal.trailing_ones() as usize);
    if shared >= words_in(N) * WORD_BYTES {
        return None;
    }
    let words = usize::from(shared as u8 / WORD_BYTES as u8);
    let (a, b) = (word(a, lens[0], words * WORD_BYTES), word(b, lens[1], words * WORD_BYTES));
    let index = index + words;
    if index >= FIRST - 1 {
        cold_path();
        return Some(codes_of(a.cmp(&b)));
    }
    Some([code(index, a), code(index, b)])
}

/// How a serialized key states its own length.
pub(crate) trait Prefix {
    fn len(key: Key<'_>) -> Option<usize>;
}

/// Raw bytes.
pub(crate) struct NoPrefix;
/// `Text`.
pub(crate) struct VIntPrefix;
/// `BytesWritable`.
pub(crate) struct IntPrefix;

impl Prefix for NoPrefix {
    #[inline(always)]
    fn len(_: Key<'_>) -> Option<usize> {
        Some(0)
    }
}

impl Prefix for VIntPrefix {
    #[inline(always)]
    fn len(key: Key<'_>) -> Option<usize> {
        match key.padded.first() {
            Some(&len @ ..0x80) if usize::from(len) + 1 == key.len => Some(1),
            _ => long_text_prefix(key.bytes()),
        }
    }
}

#[cold]
fn long_text_prefix(key: &[u8]) -> Option<usize> {
    Writable::Text.payload(key).map(|payload| key.len() - payload.len())
}

impl Prefix for IntPrefix {
    #[inline(always)]
    fn len(key: Key<'_>) -> Option<usize> {
        Writable::Bytes.payload(key.bytes()).map(|_| 4)
    }
}

/// Unsigned lexicographic order of what follows the prefix.
pub(crate) struct ByteOrder<'a, P>(pub PhantomData<P>, pub Vectors, pub Option<&'a Compare>);

impl<P: Prefix> Coder for ByteOrder<'_, P> {
    #[inline(always)]
    fn run<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        self.1.run(
            #[inline(always)]
            |vectors| work(&Self(PhantomData, vectors, self.2)),
        )
    }

    #[inline(always)]
    fn vectors(&self) -> Vectors {
        self.1
    }

    #[inline(always)]
    fn prefix_bytes(&self, key: Key<'_>) -> Option<usize> {
        P::len(key)
    }

    #[inline(always)]
    fn lead(&self, key: Key<'_>) -> Lead {
        // For each length, each word's mask, and the bits of its code that are not the key's.
        const LEADS: [[(u64, Code); 2]; 2 * WORD_BYTES + 1] = {
            let (mut leads, mut len) = ([[(0, 0); 2]; 2 * WORD_BYTES + 1], 0);
            while len < leads.len() {
                let second = len.saturating_sub(WORD_BYTES);
                let first = len - second;
                leads[len] = [
                    (MASKS[first], code(0, first as u64)),
                    (MASKS[second], code(1, second as u64)),
                ];
                len += 1;
            }
            leads
        };
        let loads = match key.padded.first_chunk::<16>() {
            Some(bytes) => load_lead(bytes),
            None => load_lead_copy(key),
        };
        let [first, second] = LEADS[key.len.min(2 * WORD_BYTES)];
        Lead {
            codes: [loads.0 & first.0 | first.1, loads.1 & second.0 | second.1],
            is_whole: key.len < 2 * WORD_BYTES,
        }
    }

    #[inline(always)]
    fn compare(&self, a: Key<'_>, b: Key<'_>) -> [Code; 2] {
        // Whether keys are short or long hardly changes within a job, so this branch is predicted.
        if a.len.min(b.len) < (2 + words_in(NARROW_WINDOW_BYTES)) * WORD_BYTES {
            compare_from::<NARROW_WINDOW_BYTES>(self.1, self.2, a, b, 2)
        } else {
            compare_from::<WINDOW_BYTES>(self.1, self.2, a, b, 2)
        }
    }

    #[inline(always)]
    fn order(&self, a: Key<'_>, b: Key<'_>) -> Ordering {
        compare_tails(self.2, a, b).unwrap_or_else(|| a.bytes().cmp(b.bytes()))
    }

    #[inline(always)]
    fn shared_bytes(&self, a: Key<'_>, b: Key<'_>, within: Range<usize>) -> Option<usize> {
        let end = within.end.min(a.len).min(b.len);
        let (a, b) = (&a.padded[within.start..end], &b.padded[within.start..end]);
        let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
        let whole_bytes = 8 * words.take_while(|(a, b)| a == b).count();
        let rest = a[whole_bytes..].iter().zip(&b[whole_bytes..]);
        Some(within.start + whole_bytes + rest.take_while(|(a, b)| a == b).count())
    }

    #[inline(always)]
    fn digit(&self, key: Key<'_>, depth: usize) -> u64 {
        let bytes = key.padded[depth..].first_chunk().copied();
        let bytes = bytes.unwrap_or_else(|| key.copy_window(depth));
        radix::digit(u64::from_be_bytes(bytes), key.len - depth)
    }

    #[inline(always)]
    fn break_tie<'k>(&self, code: Code, keys: impl FnOnce() -> [Key<'k>; 2]) -> [Code; 2] {
        let mut index = FIRST + 1 - (code >> INDEX_SHIFT) as usize;
        if code & 7 < WORD_BYTES as Code {
            if code != DIFFERS {
                // Both keys end inside the word that they share.
                return [code; 2];
            }
            index -= 1;
        }
        let [a, b] = keys();
        // For short keys, comparing the second words is faster than a vector comparison.
        if a.len < 2 * WORD_BYTES {
            return [self.lead(a).codes[1], self.lead(b).codes[1]];
        }
        compare_from::<NARROW_WINDOW_BYTES>(self.1, self.2, a, b, index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees_with_slices(vectors: Vectors) {
        let coder = ByteOrder::<NoPrefix>(PhantomData, vectors, None);
        let lengths = if cfg!(miri) {
            vec![0, 7, 17, 70, 120]
        } else {
            (0..240).chain(49_120..49_150).collect()
        };
        let tails: [[&[u8]; 2]; 5] =
            [[&[], &[]], [&[], &[0]], [&[0], &[0, 0]], [&[1, 9], &[0xff]], [&[0; 40], &[1; 50]]];
        for (shared, tails) in
            lengths.into_iter().flat_map(|shared| tails.map(|tails| (shared, tails)))
        {
            let [a, b] = tails.map(|tail| [&vec![7; shared][..], tail].concat());
            let index = a.iter().zip(&b).take_while(|(a, b)| a == b).count() / WORD_BYTES;
            let rest = Key::exact(&b).skip(index * WORD_BYTES);
            let word = word(&rest.copy_window::<8>(0), rest.len, 0);
            let expected = if index < FIRST - 1 { code(index, word) } else { DIFFERS };

            for padding in [0, 5, WINDOW_BYTES] {
                let padded = [(&a, 0xff), (&b, 0)]
                    .map(|(key, pad)| [&key[..], &vec![pad; padding]].concat());
                let (key_a, key_b) = (Key::new(&padded[0], a.len()), Key::new(&padded[1], b.len()));
                let code_after =
                    |a, b| coder.lead(b).code_after(coder.lead(a), 3, &coder, || [a, b]);
                let codes = if a == b { [Some(3); 2] } else { [Some(expected), None] };
                assert_eq!(
                    [code_after(key_a, key_b), code_after(key_b, key_a)],
                    codes,
                    "{shared} shared"
                );
                let [first, second] = coder.break_tie(expected, || [key_b, key_b]);
                assert_eq!(first, second);
                if index > 0 {
                    let [of_b, of_a] =
                        coder.break_tie(coder.lead(key_a).first_code(), || [key_b, key_a]);
                    assert_eq!(of_b.cmp(&of_a), b.cmp(&a), "{shared} shared");
                    assert!(a == b || of_b == expected, "{shared} shared");
                }
            }
        }
    }

    #[test]
    fn agrees_with_slices_at_every_length_difference_and_padding() {
        agrees_with_slices(Vectors::BASELINE);
        agrees_with_slices(Vectors::detect());
    }
}
