//! What the kernel needs from a key order, and the orders that are not plain bytes.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::ops::Range;

use super::{Code, DIFFERS, INDEX_SHIFT, Key, Vectors, radix};
use crate::format::Writable;

/// A key order, compiled into the kernel.
pub(crate) trait Coder {
    /// Calls `work` out of line, compiled for the instructions that this coder uses.
    #[inline(never)]
    fn run<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        work(self)
    }

    /// The vector instructions that this coder uses.
    #[inline(always)]
    fn vectors(&self) -> Vectors {
        Vectors::BASELINE
    }

    /// How many bytes of a serialized key the order ignores, or `None` if it is not of this type.
    /// The other methods take what is left.
    fn prefix_bytes(&self, key: Key<'_>) -> Option<usize>;

    /// The key's first two words.
    fn lead(&self, key: Key<'_>) -> Lead;

    /// Two numbers that compare as the keys do. If they differ, the greater number is the code of
    /// the greater key with the lesser key as its base. The keys must have equal leads, and not end
    /// within them.
    fn compare(&self, a: Key<'_>, b: Key<'_>) -> [Code; 2];

    /// The order of any two keys, for a search that has no codes.
    #[inline(always)]
    fn order(&self, a: Key<'_>, b: Key<'_>) -> Ordering {
        let [a, b] = self.compare(a, b);
        a.cmp(&b)
    }

    /// The length of the keys' common prefix, at most `within.end`. The first `within.start` bytes
    /// must be equal. `None` if the order is not a byte order, and so has no digits.
    fn shared_bytes(&self, _a: Key<'_>, _b: Key<'_>, _within: Range<usize>) -> Option<usize> {
        None
    }

    /// The key's [digit](radix::digit) that starts `depth` bytes in.
    fn digit(&self, _key: Key<'_>, _depth: usize) -> u64 {
        unreachable!("this order has no digits")
    }

    /// As [`compare`](Self::compare), for keys that both have `code` against one base.
    #[inline(always)]
    fn break_tie<'k>(&self, _code: Code, keys: impl FnOnce() -> [Key<'k>; 2]) -> [Code; 2] {
        let [a, b] = keys();
        self.compare(a, b)
    }
}

/// What [`Coder::compare`] gives for keys of which only the order is known.
#[inline(always)]
pub(super) fn codes_of(order: Ordering) -> [Code; 2] {
    [Code::from(order.is_gt()) * DIFFERS, Code::from(order.is_lt()) * DIFFERS]
}

/// The codes that a key has if it differs from its base in the first word, and in the second. For
/// most keys they settle the comparison with a neighbour, without a branch or a look at its bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lead {
    pub codes: [Code; 2],
    /// Whether the key ends within these two words.
    pub is_whole: bool,
}

impl Lead {
    /// The key's code against a base that is less than every key.
    pub fn first_code(self) -> Code {
        self.codes[0]
    }

    /// The order of two keys, given their leads. `by_rest` is called if the leads do not decide.
    #[inline(always)]
    pub fn order(self, other: Self, by_rest: impl FnOnce() -> Ordering) -> Ordering {
        self.codes
            .cmp(&other.codes)
            .then_with(|| if self.is_whole { Ordering::Equal } else { by_rest() })
    }

    /// The code of a record against the one before it in its input, or `None` if it is out of
    /// order. `keys` gives the key before and the record's own.
    #[inline(always)]
    pub fn code_after<'k>(
        self,
        previous: Self,
        rank: u32,
        coder: &impl Coder,
        keys: impl FnOnce() -> [Key<'k>; 2],
    ) -> Option<Code> {
        let ([first, second], [first_before, second_before]) = (self.codes, previous.codes);
        let (mut before, mut code) = select_unpredictable(
            first == first_before,
            (second_before, second),
            (first_before, first),
        );
        if (before ^ code) | Code::from(self.is_whole) == 0 {
            let [previous, key] = keys();
            [before, code] = coder.compare(previous, key);
        }
        (before <= code).then_some(select_unpredictable(before == code, rank.into(), code))
    }
}

/// The key types that map to a 64-bit integer of the same order, which is coded as two words.
#[derive(Clone, Copy)]
pub(crate) struct Numbers {
    pub writable: Writable,
    pub decreasing: bool,
}

impl Numbers {
    #[inline(always)]
    pub(super) fn value(&self, key: Key<'_>) -> Option<u64> {
        let bytes = key.bytes();
        let signed = match self.writable {
            Writable::Long => i64::from_be_bytes(bytes.try_into().ok()?),
            Writable::Int => i64::from(i32::from_be_bytes(bytes.try_into().ok()?)) << 32,
            Writable::Float => float_order(f32::from_be_bytes(bytes.try_into().ok()?).into()),
            Writable::Double => float_order(f64::from_be_bytes(bytes.try_into().ok()?)),
            Writable::Boolean => u8::from_be_bytes(bytes.try_into().ok()?).into(),
            Writable::Null => bytes.is_empty().then_some(0)?,
            other => other.integer(bytes)?,
        };
        let unsigned = (signed ^ i64::MIN) as u64;
        Some(if self.decreasing { !unsigned } else { unsigned })
    }

    #[inline(always)]
    fn code(value: u64, in_high_word: bool) -> Code {
        select_unpredictable(
            in_high_word,
            3 << INDEX_SHIFT | value >> 16,
            2 << INDEX_SHIFT | value & 0xffff,
        )
    }
}

/// Java's order: -0.0 before 0.0, and every NaN equal and last.
#[inline(always)]
fn float_order(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    if value.is_nan() { i64::MAX } else { bits ^ (bits >> 63 & i64::MAX) }
}

impl Coder for Numbers {
    #[inline(always)]
    fn prefix_bytes(&self, key: Key<'_>) -> Option<usize> {
        self.value(key).map(|_| 0)
    }

    #[inline(always)]
    fn lead(&self, key: Key<'_>) -> Lead {
        let value = self.value(key).expect("the key was checked");
        Lead { codes: [Self::code(value, true), Self::code(value, false)], is_whole: true }
    }

    #[inline(always)]
    fn compare(&self, a: Key<'_>, b: Key<'_>) -> [Code; 2] {
        let (a, b) = self.value(a).zip(self.value(b)).expect("the keys were checked");
        let in_high_word = (a ^ b) >> 16 != 0;
        [Self::code(a, in_high_word), Self::code(b, in_high_word)]
    }

    #[inline(always)]
    fn shared_bytes(&self, a: Key<'_>, b: Key<'_>, within: Range<usize>) -> Option<usize> {
        let differences = self.value(a)? ^ self.value(b)?;
        Some(within.end.min(differences.leading_zeros() as usize / 8))
    }

    #[inline(always)]
    fn digit(&self, key: Key<'_>, depth: usize) -> u64 {
        let value = self.value(key).expect("the key was checked");
        radix::digit(value.unbounded_shl(8 * depth as u32), size_of::<u64>() - depth)
    }
}

/// An order that can only compare. Its codes still tell equal keys from different ones.
#[derive(Clone, Copy)]
pub(crate) struct Opaque<'a> {
    pub compare: &'a (dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync),
    pub writable: Option<Writable>,
}

impl Coder for Opaque<'_> {
    #[inline(always)]
    fn prefix_bytes(&self, key: Key<'_>) -> Option<usize> {
        self.writable.is_none_or(|writable| writable.payload(key.bytes()).is_some()).then_some(0)
    }

    #[inline(always)]
    fn lead(&self, _: Key<'_>) -> Lead {
        Lead { codes: [DIFFERS; 2], is_whole: false }
    }

    #[inline(always)]
    fn compare(&self, a: Key<'_>, b: Key<'_>) -> [Code; 2] {
        codes_of((self.compare)(a.bytes(), b.bytes()))
    }
}
