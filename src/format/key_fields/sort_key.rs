//! Parses a key's fields once, into bytes whose plain order is that of [`KeyFields`].
//!
//! The Java class is no total order, so no bytes can match it everywhere. These match it on every
//! pair of *regular* keys: those that have all of their fields, and whose numbers are plain.
//!
//! ```text
//! missing field   00, and nothing after it: Java stops comparing there
//! text            the bytes, with 02 before each of 00 to 02; then 01
//! the last text   the bytes, with 02 before the first if that is one of 00 to 02; unless under `r`
//! number          80 + the count of digits, the digits, then 00 and a tie-breaker or 01, a fraction, 00
//! ```
//!
//! A negative number, and a field under `r`, have their bytes inverted.

use std::sync::Arc;

use super::{KeyFields, Range, skip_zeros, text};

/// Makes sort keys, and keeps its buffer from one to the next.
pub(crate) struct SortKeys {
    order: Arc<KeyFields>,
    fields_needed: usize,
    fields: Vec<(usize, usize)>,
}

impl SortKeys {
    pub fn new(order: Arc<KeyFields>) -> Self {
        let last_fields = order.specs.iter().map(|spec| spec.start.field.max(spec.end.field));
        Self { fields_needed: last_fields.fold(1, usize::max), order, fields: Vec::new() }
    }

    /// Appends the sort key of a serialized `Text`, and returns whether the key is regular. Gives
    /// up once `out` is longer than `len_max`.
    #[inline(always)]
    pub fn append(&mut self, key: &[u8], out: &mut Vec<u8>, len_max: usize) -> bool {
        if let Some(rules) = &self.order.own_rules {
            rules.append_sort_key(text(key), out);
            return true;
        }
        self.fields.clear();
        for field in self.order.fields(text(key)).take(self.fields_needed) {
            self.fields.push(field);
        }
        let mut is_regular = true;
        for (number, spec) in (1..).zip(&self.order.specs) {
            let start = out.len();
            let range = spec.range(key, |number| self.fields.get(number.max(1) - 1).copied());
            match range {
                None => out.push(0),
                Some(range) if spec.numeric => is_regular &= append_number(range, out),
                Some(Range { bytes: bytes @ [first, ..], .. })
                    if number == self.order.specs.len() && !spec.reverse =>
                {
                    if *first <= 2 {
                        out.push(2);
                    }
                    out.extend_from_slice(bytes);
                }
                Some(range) => append_text(range, out),
            }
            if spec.reverse {
                invert(&mut out[start..]);
            }
            if range.is_none() || out.len() > len_max {
                return false;
            }
        }
        is_regular
    }
}

#[inline(always)]
fn append_text(range: Range<'_>, out: &mut Vec<u8>) {
    if memchr::memchr3(0, 1, 2, range.bytes).is_none() {
        out.extend_from_slice(range.bytes);
    } else {
        for &byte in range.bytes {
            out.extend((byte <= 2).then_some(2));
            out.push(byte);
        }
    }
    out.push(1);
    if range.bytes.is_empty() {
        // Java orders empty ranges by how far before their start they end.
        out.extend((range.len as i32 ^ i32::MIN).to_be_bytes());
    }
}

/// What Java makes of a range under the `n` flag.
struct Number<'a> {
    is_negative: bool,
    /// Without leading zeros.
    digits: &'a [u8],
    /// Without trailing zeros.
    fraction: &'a [u8],
    /// What follows the digits, the fraction included.
    rest: &'a [u8],
}

impl<'a> Number<'a> {
    #[inline(always)]
    fn parse(range: Range<'a>) -> Self {
        let leading_digits = |bytes: &[u8]| bytes.iter().take_while(|b| b.is_ascii_digit()).count();
        let unsigned = skip_zeros(range.bytes.strip_prefix(b"-").unwrap_or(range.bytes));
        let (digits, rest) = unsigned.split_at(leading_digits(unsigned));
        let fraction = rest.strip_prefix(b".").unwrap_or_default();
        let fraction = &fraction[..leading_digits(fraction)];
        let fraction =
            &fraction[..fraction.iter().rposition(|&b| b != b'0').map_or(0, |at| at + 1)];
        let is_zero = digits.is_empty() && fraction.is_empty();
        Self { is_negative: range.first == b'-' && !is_zero, digits, fraction, rest }
    }
}

/// Whether two ranges are different ways to write one number.
pub(super) fn are_spellings(a: Range<'_>, b: Range<'_>) -> bool {
    let value = |range| {
        let Number { is_negative, digits, fraction, .. } = Number::parse(range);
        (is_negative, digits, fraction)
    };
    (a.bytes, a.first) != (b.bytes, b.first) && value(a) == value(b)
}

/// Returns whether the number is plain: digits, and perhaps a sign and a fraction that are not
/// zero.
fn append_number(range: Range<'_>, out: &mut Vec<u8>) -> bool {
    let (start, number) = (out.len(), Number::parse(range));
    let Number { is_negative, digits, fraction, rest } = number;
    match u8::try_from(digits.len()) {
        Ok(count @ ..0x7e) => out.push(0x80 + count),
        _ => out.extend([0xfe].into_iter().chain((digits.len() as u32).to_be_bytes())),
    }
    out.extend_from_slice(digits);

    let is_negative_zero = range.first == b'-' && !is_negative;
    let compound = compound_fraction(rest);
    let is_plain = if let Some(compound) = compound {
        out.push(1);
        out.extend(compound.iter().map(|&byte| if byte.is_ascii_digit() { byte } else { 1 }));
        out.push(0);
        false
    } else if fraction.is_empty() {
        // Java breaks a tie by the next byte or, at the end of the range, by the range's first
        // byte. It finds a fraction of zero equal to anything, so such a number gets the byte that
        // it would have without the fraction.
        let tie_breaker = match rest.first() {
            _ if is_negative_zero => b'0',
            None => range.first,
            Some(b'.') if is_negative => b'-',
            Some(b'.') => *digits.first().unwrap_or(&b'0'),
            Some(&next) => next,
        };
        out.extend([0, tie_breaker ^ 0x80]);
        rest.is_empty() && !range.bytes.is_empty() && !is_negative_zero
    } else {
        out.push(1);
        out.extend_from_slice(fraction);
        out.push(0);
        rest[1..].iter().all(u8::is_ascii_digit)
    };
    if is_negative || (is_negative_zero && compound.is_some()) {
        invert(&mut out[start..]);
    }
    is_plain
}

/// The fraction of a number such as `10.1.2` or `1.5E-4`, whose digits resume after another byte.
/// Java compares on past such bytes if both numbers have them, and ranks them below any digit.
fn compound_fraction(rest: &[u8]) -> Option<&[u8]> {
    let fraction = rest.strip_prefix(b".")?;
    let first_other = fraction.iter().position(|byte| !byte.is_ascii_digit())?;
    let last_digit =
        fraction.iter().rposition(u8::is_ascii_digit).filter(|&at| at > first_other)?;
    let zeros = fraction.iter().rev().take_while(|&&byte| byte == b'0').count();
    Some(&fraction[..last_digit + 1 - zeros])
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Writable;

    #[test]
    fn numbers_of_several_parts_have_the_comparators_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let order = Arc::new(KeyFields::parse("-k1,1n -k2,2", b",").unwrap());
        let mut sort_keys = SortKeys::new(Arc::clone(&order));
        for pattern in ["#.#.#.#,#", "#.#E-#,#", "-1#.#.#,#", "#.# #kg,#", "-0.#.#,#"] {
            let entries = Vec::from_iter((0..200).map(|_| {
                let mut text = pattern.to_owned();
                while text.contains('#') {
                    text = text.replacen('#', ["0", "1", "10", "12"][rng.usize(..4)], 1);
                }
                let (mut key, mut sort_key) = (Vec::new(), Vec::new());
                Writable::Text.serialize(text.as_bytes(), &mut key);
                sort_keys.append(&key, &mut sort_key, usize::MAX);
                (text, key, sort_key)
            }));
            for (a, b) in entries.iter().flat_map(|a| entries.iter().map(move |b| (a, b))) {
                assert_eq!(a.2.cmp(&b.2), order.compare(&a.1, &b.1), "{} {}", a.0, b.0);
            }
        }
    }

    #[test]
    fn sort_keys_agree_with_the_comparator_wherever_it_is_sure() {
        let (mut rng, mut regular_pairs) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let spec = |_| {
                let [start, end] = [(); 2].map(|()| rng.usize(1..4));
                let byte = ["", "", ".2"][rng.usize(..3)];
                format!("-k{start}{byte},{end}{} ", ["", "n", "r", "nr"][rng.usize(..4)])
            };
            let options: String = (0..2).map(spec).collect();
            let separator: &[u8] = if rng.u8(..8) == 0 { b",," } else { b"," };
            let order = Arc::new(KeyFields::parse(&options, separator).unwrap());
            let mut sort_keys = SortKeys::new(Arc::clone(&order));
            let letters: &[u8] =
                [&b"0015,,"[..], b"0015,,.-", b"015,,.-x\0\x02\xff"][rng.usize(..3)];
            let mut entry = |_| {
                let text =
                    Vec::from_iter((0..rng.usize(..10)).map(|_| *rng.choice(letters).unwrap()));
                let (mut key, mut sort_key) = (Vec::new(), Vec::new());
                Writable::Text.serialize(&text, &mut key);
                let is_regular = sort_keys.append(&key, &mut sort_key, usize::MAX);
                (key, sort_key, is_regular)
            };
            let entries: Vec<_> = (0..20).map(&mut entry).collect();
            for (a, b) in entries.iter().flat_map(|a| entries.iter().map(move |b| (a, b))) {
                let keys = || format!("{options}: {} {}", a.0.escape_ascii(), b.0.escape_ascii());
                if a.2 && b.2 {
                    regular_pairs += 1;
                    assert_eq!(a.1.cmp(&b.1), order.compare(&a.0, &b.0), "{}", keys());
                }
                if order.is_disorder(&a.0, &b.0) {
                    assert!(a.1 > b.1, "{}", keys());
                }
            }
        }
        assert!(regular_pairs > 30_000, "{regular_pairs}");
    }
}
