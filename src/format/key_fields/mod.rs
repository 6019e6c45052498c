//! The order of Hadoop's `KeyFieldBasedComparator`, quirks included.
//!
//! It resembles `sort -k` but is not a total order: a missing field is less than another missing
//! field, and `5 > 05` although `-5 = -05`. Maps sort by the Java class, so to merge their output
//! we must give its answer for every pair of keys, not a better one.

mod sort_key;

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::sync::Arc;

use memchr::memmem::Finder;

pub(crate) use self::sort_key::SortKeys;
use super::{FormatError, vint};

/// Compares `Text` keys field by field, as `KeyFieldBasedComparator` does.
#[derive(Debug, Clone)]
pub struct KeyFields {
    specs: Vec<Spec>,
    separator: Box<Finder<'static>>,
    /// If set, these rules make the sort keys, and none of Java's rules apply.
    own_rules: Option<Arc<dyn OwnRules>>,
}

/// A total order of `Text` keys by their fields.
pub(crate) trait OwnRules: std::fmt::Debug + Send + Sync {
    /// Appends the sort key of `text`: for each `-k` option, at most twice the text plus eight
    /// bytes.
    fn append_sort_key(&self, text: &[u8], out: &mut Vec<u8>);
}

/// One `-k` option.
#[derive(Debug, Clone, Copy)]
struct Spec {
    start: Position,
    /// Inclusive. Field 0 is the end of the key, and byte 0 the end of the field.
    end: Position,
    numeric: bool,
    reverse: bool,
}

/// A field and a byte in it, both counted from 1.
#[derive(Debug, Clone, Copy)]
struct Position {
    field: usize,
    byte: usize,
}

/// The part of a key that a [`Spec`] selects.
#[derive(Clone, Copy)]
struct Range<'a> {
    bytes: &'a [u8],
    /// The byte at the start, which Java reads even when the range is empty.
    first: u8,
    /// Negative if the range ends before it starts.
    len: isize,
}

impl KeyFields {
    /// Takes `mapreduce.partition.keycomparator.options`, such as `-k2,2nr -k1,1`, and
    /// `mapreduce.map.output.key.field.separator`. As in Hadoop, unknown options are ignored.
    pub fn parse(options: &str, separator: &[u8]) -> Result<Self, FormatError> {
        let mut global = Spec::WHOLE_KEY;
        let mut specs = Vec::new();
        let mut tokens = options.split_ascii_whitespace();
        while let Some(token) = tokens.next() {
            global.numeric |= matches!(token, "-n" | "-nr");
            global.reverse |= matches!(token, "-r" | "-nr");
            let text = match token.strip_prefix("-k") {
                Some("") => tokens.next(),
                text => text,
            };
            if let Some(text) = text {
                let malformed = || FormatError::KeyFieldOption(format!("-k{text}"));
                specs.push(Spec::parse(text).ok_or_else(malformed)?);
            }
        }
        if separator.is_empty() && !specs.is_empty() {
            return Err(FormatError::KeyFieldSeparator);
        }
        for spec in specs.iter_mut().filter(|spec| !spec.numeric && !spec.reverse) {
            (spec.numeric, spec.reverse) = (global.numeric, global.reverse);
        }
        if specs.is_empty() && !options.is_empty() {
            specs.push(global);
        }
        let separator = Box::new(Finder::new(separator).into_owned());
        Ok(Self { specs, separator, own_rules: None })
    }

    /// An order with `keys` `-k` options that follows `rules` instead of the Java class.
    #[cfg(feature = "cli")]
    pub(crate) fn with_rules(keys: usize, rules: impl OwnRules + 'static) -> Self {
        let separator = Box::new(Finder::new(b"").into_owned());
        Self { specs: vec![Spec::WHOLE_KEY; keys], separator, own_rules: Some(Arc::new(rules)) }
    }

    /// Compares two serialized `Text` keys. Any other bytes get some order, never a panic.
    pub fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        if let Some(rules) = &self.own_rules {
            let mut sort_keys = Vec::new();
            rules.append_sort_key(text(a), &mut sort_keys);
            let a_bytes = sort_keys.len();
            rules.append_sort_key(text(b), &mut sort_keys);
            return sort_keys[..a_bytes].cmp(&sort_keys[a_bytes..]);
        }
        if self.specs.is_empty() {
            return text(a).cmp(text(b));
        }
        let mut orders = self.specs.iter().map(|spec| spec.compare(self.ranges([a, b], spec)));
        orders.find(|order| order.is_ne()).unwrap_or(Equal)
    }

    /// Whether there are no options, so that keys have the order of `Text`.
    pub(crate) fn is_text_order(&self) -> bool {
        self.specs.is_empty()
    }

    /// How many `-k` options there are.
    pub(crate) fn specs(&self) -> usize {
        self.specs.len()
    }

    /// Whether a sort by the Java class can never put `previous` before `key`. False where that is
    /// uncertain: both keys lack a field, or they spell one number differently, as in `1`, `1.0`
    /// and `01`.
    pub(crate) fn is_disorder(&self, previous: &[u8], key: &[u8]) -> bool {
        if self.own_rules.is_some() {
            return self.compare(previous, key).is_gt();
        }
        for spec in &self.specs {
            let ranges = self.ranges([previous, key], spec);
            match ranges {
                [None, None] => return false,
                [Some(a), Some(b)] if spec.numeric && sort_key::are_spellings(a, b) => {
                    return false;
                }
                _ => {}
            }
            if let order @ (Less | Greater) = spec.compare(ranges) {
                return order == Greater;
            }
        }
        false
    }

    fn ranges<'a>(&self, keys: [&'a [u8]; 2], spec: &Spec) -> [Option<Range<'a>>; 2] {
        keys.map(|key| spec.range(key, |number| self.fields(text(key)).nth(number.max(1) - 1)))
    }

    /// The offset and length that Java computes for each field. Its scan resumes one byte into a
    /// separator, yet it adds the whole separator to the offset, so a long one shifts the fields.
    #[inline(always)]
    fn fields(&self, text: &[u8]) -> impl Iterator<Item = (usize, usize)> {
        let (mut offset, mut rest) = (0, Some(text));
        std::iter::from_fn(move || {
            let text = rest?;
            let found = match *self.separator.needle() {
                [byte] => memchr::memchr(byte, text),
                _ => self.separator.find(text),
            };
            let field = (offset, found.unwrap_or(text.len()));
            offset += field.1 + self.separator.needle().len();
            rest = found.and_then(|len| text.get(len + 1..));
            Some(field)
        })
    }
}

impl Spec {
    fn compare(&self, ranges: [Option<Range<'_>>; 2]) -> Ordering {
        let order = match ranges {
            [None, _] => Less,
            [_, None] => Greater,
            [Some(a), Some(b)] if self.numeric => compare_numbers(a, b),
            [Some(a), Some(b)] => a.bytes.cmp(b.bytes).then(a.len.cmp(&b.len)),
        };
        if self.reverse { order.reverse() } else { order }
    }

    /// `field` gives the offset and length of a field by its number. `None` if the range starts
    /// beyond the key.
    #[inline(always)]
    fn range<'a>(
        &self,
        key: &'a [u8],
        field: impl Fn(usize) -> Option<(usize, usize)>,
    ) -> Option<Range<'a>> {
        let text = text(key);
        let prefix_bytes = key.len() - text.len();
        // Byte 0 of a field is the byte before the field. For the first field, that is in the
        // length prefix.
        let (offset, _) = field(self.start.field)?;
        let start = (prefix_bytes + offset + self.start.byte).checked_sub(1)?;
        let first = *key.get(start)?;

        let end_field = (self.end.field > 0).then(|| field(self.end.field));
        let end = match (end_field.flatten(), self.end.byte) {
            (None, _) => text.len(),
            (Some((offset, len)), 0) => offset + len,
            (Some((offset, _)), byte) => offset + byte,
        };
        let end = prefix_bytes + end.min(text.len());
        Some(Range {
            bytes: key.get(start..end).unwrap_or_default(),
            first,
            len: end as isize - start as isize,
        })
    }

    const WHOLE_KEY: Self = Self {
        start: Position { field: 1, byte: 1 },
        end: Position { field: 0, byte: 0 },
        numeric: false,
        reverse: false,
    };

    fn parse(text: &str) -> Option<Self> {
        let position = |text: &str, default_byte| {
            let number = |text: &str| usize::try_from(text.parse::<i32>().ok()?).ok();
            let text = text.trim_end_matches(['n', 'r']);
            let (field, byte) = match text.split_once('.') {
                Some((field, byte)) => (number(field)?, number(byte)?),
                None => (number(text)?, default_byte),
            };
            Some(Position { field, byte })
        };
        let (start, end) = text.split_once(',').unwrap_or((text, "0"));
        Some(Self {
            start: position(start, 1)?,
            end: position(end, 0)?,
            numeric: text.contains('n'),
            reverse: text.contains('r'),
        })
    }
}

fn text(key: &[u8]) -> &[u8] {
    let prefix_bytes = key.first().map_or(0, |&first| vint::len_from_first(first));
    key.get(prefix_bytes..).unwrap_or_default()
}

/// The `n` flag. It works on bytes and parses no number: no `+`, blanks or exponent.
fn compare_numbers(a: Range<'_>, b: Range<'_>) -> Ordering {
    fn unsigned(range: Range<'_>) -> Range<'_> {
        let bytes = range.bytes.strip_prefix(b"-").unwrap_or(range.bytes);
        Range { bytes, ..range }
    }
    let (a, b) = (unsigned(a), unsigned(b));
    match (a.first == b'-', b.first == b'-') {
        (false, false) => compare_magnitudes(a, b),
        (true, true) => compare_magnitudes(a, b).reverse(),
        _ if is_zero(a.bytes) && is_zero(b.bytes) => Equal,
        (true, false) => Less,
        (false, true) => Greater,
    }
}

fn compare_magnitudes(a: Range<'_>, b: Range<'_>) -> Ordering {
    let (left, right) = (skip_zeros(a.bytes), skip_zeros(b.bytes));
    let pairs = left.iter().zip(right);
    let common = pairs.take_while(|(x, y)| x == y && x.is_ascii_digit()).count();
    let (left, right) = (&left[common..], &right[common..]);

    // For a number that has no bytes left, Java uses the first byte of its range.
    let x = left.first().copied().unwrap_or(a.first);
    let y = right.first().copied().unwrap_or(b.first);
    let digits = |bytes: &[u8]| bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (left_digits, right_digits) = (digits(left), digits(right));
    if (x == b'.' && right_digits == 0) || (y == b'.' && left_digits == 0) {
        return compare_fractions(left, right);
    }
    left_digits.cmp(&right_digits).then((x as i8).cmp(&(y as i8)))
}

fn compare_fractions(a: &[u8], b: &[u8]) -> Ordering {
    match (a, b) {
        ([b'.', a @ ..], [b'.', b @ ..]) => {
            let common = a.iter().zip(b).take_while(|(x, y)| x == y).count();
            let digit = |byte: &u8| byte.is_ascii_digit().then_some(*byte);
            match (&a[common..], &b[common..]) {
                ([x, ..], [y, ..]) => digit(x).cmp(&digit(y)),
                (a, b) => has_value(a).cmp(&has_value(b)),
            }
        }
        ([_, a @ ..], []) | ([b'.', a @ ..], _) => has_value(a).cmp(&false),
        ([], [_, b @ ..]) | (_, [b'.', b @ ..]) => false.cmp(&has_value(b)),
        _ => Equal,
    }
}

fn is_zero(number: &[u8]) -> bool {
    let rest = skip_zeros(number);
    !has_value(rest.strip_prefix(b".").unwrap_or(rest))
}

/// Whether the first byte other than `0` is a digit.
fn has_value(digits: &[u8]) -> bool {
    skip_zeros(digits).first().is_some_and(u8::is_ascii_digit)
}

fn skip_zeros(digits: &[u8]) -> &[u8] {
    &digits[digits.iter().take_while(|&&byte| byte == b'0').count()..]
}
