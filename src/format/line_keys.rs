//! The keys of a line as GNU sort selects and orders them in the C locale, and their sort keys.
//!
//! A *sort key* is bytes whose plain order is that of all the keys, one after the other:
//!
//! ```text
//! text            the bytes, with 01 01 for 00 and 01 02 for 01; then 00
//! the last text   the bytes as they are, unless it is reversed
//! zero            80
//! other numbers   81 + the count of digits before the point, or ff and that count in four bytes;
//!                 then each digit plus one in half a byte, and a half or a whole byte of zero
//! ```
//!
//! A negative number has its bytes inverted, and so has a reversed key.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::key_fields::OwnRules;

const ZERO: u8 = 0x80;
const MANY_DIGITS: u8 = 0xff;

#[derive(Clone, Debug)]
pub struct LineKeys {
    /// Never empty.
    pub keys: Vec<KeySpec>,
    /// With `None`, a field is some blanks and the other bytes up to the next blank.
    pub separator: Option<u8>,
}

/// One `-k` option.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeySpec {
    pub start: Position,
    /// `None` is the end of the line.
    pub end: Option<Position>,
    pub is_numeric: bool,
    pub is_reversed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    /// Counted from 1.
    pub field: usize,
    /// Counted from 1. In a key's end position, 0 means the field's last byte.
    pub byte: usize,
    pub skips_blanks: bool,
}

impl KeySpec {
    pub const LINE: Self = Self {
        start: Position { field: 1, byte: 1, skips_blanks: false },
        end: None,
        is_numeric: false,
        is_reversed: false,
    };

    /// The key that is one whole field.
    pub fn field(field: usize) -> Self {
        let start = Position { field, ..Self::LINE.start };
        Self { start, end: Some(Position { byte: 0, ..start }), ..Self::LINE }
    }

    /// Whether the key has its own `b`, `n` or `r`, so that the global `-n` and `-r` do not apply.
    pub fn has_letters(&self) -> bool {
        let skips_blanks = self.start.skips_blanks || self.end.is_some_and(|end| end.skips_blanks);
        self.is_numeric || self.is_reversed || skips_blanks
    }

    /// Whether the key starts and ends on field boundaries.
    pub fn has_whole_fields(&self) -> bool {
        self.start.byte == 1 && self.end.is_none_or(|end| end.byte == 0)
    }
}

impl FromStr for KeySpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut spec = Self::LINE;
        let mut position = |text: &str, default_byte| {
            let (numbers, letters) =
                text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let (field, byte) = numbers
                .split_once('.')
                .map_or((numbers, None), |(field, byte)| (field, Some(byte)));
            let mut position = Position {
                field: count(field)?,
                byte: byte.map_or(Ok(default_byte), count)?,
                skips_blanks: false,
            };
            if position.field == 0 || position.byte < default_byte {
                return Err("fields and their bytes are counted from 1".to_owned());
            }
            for letter in letters.chars() {
                *match letter {
                    'b' => &mut position.skips_blanks,
                    'n' => &mut spec.is_numeric,
                    'r' => &mut spec.is_reversed,
                    _ => {
                        return Err(format!(
                            "the ordering `{letter}` is not supported; a key takes b, n and r"
                        ));
                    }
                } = true;
            }
            Ok(position)
        };
        let (start, end) =
            text.split_once(',').map_or((text, None), |(start, end)| (start, Some(end)));
        let (start, end) = (position(start, 1)?, end.map(|end| position(end, 0)).transpose()?);
        Ok(Self { start, end, ..spec })
    }
}

/// Parses a field or byte number, saturating at `u32::MAX`.
fn count(digits: &str) -> Result<usize, String> {
    match !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        true => Ok(digits.parse::<u32>().unwrap_or(u32::MAX) as usize),
        false => Err("expected FIELD[.BYTE][bnr][,FIELD[.BYTE][bnr]], such as 2,2n".into()),
    }
}

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = |is_set: bool, letter| if is_set { letter } else { "" };
        for (before, default_byte, position) in [("", 1, Some(self.start)), (",", 0, self.end)] {
            let Some(Position { field, byte, skips_blanks }) = position else { continue };
            let byte = if byte == default_byte { String::new() } else { format!(".{byte}") };
            write!(f, "{before}{field}{byte}{}", letter(skips_blanks, "b"))?;
        }
        write!(f, "{}{}", letter(self.is_numeric, "n"), letter(self.is_reversed, "r"))
    }
}

/// A newline is a blank too, though a line can contain one only under `-z`.
#[inline(always)]
fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n')
}

/// The first position from `at` on whose byte does not match.
#[inline(always)]
fn skip(line: &[u8], at: usize, matches: impl Fn(u8) -> bool) -> usize {
    at + line[at..].iter().take_while(|&&byte| matches(byte)).count()
}

impl LineKeys {
    /// The inverse of [`options`](Self::options).
    pub fn parse(options: &str, separator: Option<u8>) -> Result<Self, String> {
        let spec = |option: &str| option.strip_prefix("-k").unwrap_or(option).parse();
        let keys: Vec<_> = options.split(' ').map(spec).collect::<Result<_, _>>()?;
        Ok(Self { keys, separator })
    }

    /// The keys as `-k` options.
    pub fn options(&self) -> String {
        Vec::from_iter(self.keys.iter().map(|key| format!("-k{key}"))).join(" ")
    }

    /// Whether a line is its own sort key.
    pub fn is_whole_line(&self) -> bool {
        self.keys == [KeySpec::LINE]
    }

    /// Where the field that starts at `at` ends.
    #[inline(always)]
    fn field_end(&self, line: &[u8], at: usize) -> usize {
        const NEAR_BYTES: usize = 16;
        let Some(separator) = self.separator else {
            return skip(line, skip(line, at, is_blank), |byte| !is_blank(byte));
        };
        // Most fields are short, and a vector search would take longer to start.
        let Some(&near) = line[at..].first_chunk::<NEAR_BYTES>() else {
            return skip(line, at, |byte| byte != separator);
        };
        let [ones, tops] = [1, 0x80].map(|byte| u128::from_ne_bytes([byte; NEAR_BYTES]));
        let differences = u128::from_le_bytes(near) ^ u128::from_ne_bytes([separator; NEAR_BYTES]);
        match differences.wrapping_sub(ones) & !differences & tops {
            0 => memchr::memchr(separator, &line[at..]).map_or(line.len(), |len| at + len),
            equal => at + equal.trailing_zeros() as usize / 8,
        }
    }

    /// Where the field starts that is `fields` after the one at `at`. `None` if the line ends
    /// first.
    #[inline(always)]
    fn field_start(&self, line: &[u8], mut at: usize, fields: usize) -> Option<usize> {
        for _ in 0..fields {
            at = Some(self.field_end(line, at)).filter(|&end| end < line.len())?;
            at += usize::from(self.separator.is_some());
        }
        Some(at)
    }

    /// The field with this number, from 1, if the line has it.
    #[inline(always)]
    pub fn field<'a>(&self, line: &'a [u8], number: usize) -> Option<&'a [u8]> {
        self.field_start(line, 0, number - 1).map(|start| &line[start..self.field_end(line, start)])
    }

    /// The bytes of `line` that `key` selects.
    #[inline(always)]
    pub fn select(&self, key: &KeySpec, line: &[u8]) -> Range<usize> {
        let Some(field) = self.field_start(line, 0, key.start.field - 1) else {
            return line.len()..line.len();
        };
        let within = |at, position: Position, bytes: usize| {
            let at = if position.skips_blanks { skip(line, at, is_blank) } else { at };
            line.len().min(at + bytes)
        };
        let start = within(field, key.start, key.start.byte - 1);
        let end = key.end.and_then(|end| {
            let at = match end.field.checked_sub(key.start.field) {
                Some(fields) => self.field_start(line, field, fields)?,
                None => self.field_start(line, 0, end.field - 1)?,
            };
            Some(if end.byte == 0 { self.field_end(line, at) } else { within(at, end, end.byte) })
        });
        start..end.unwrap_or(line.len()).max(start)
    }

    /// Gives `put` the line's sort key in pieces, each with a mask to XOR its bytes with.
    #[inline(always)]
    pub fn write_sort_key(&self, line: &[u8], mut put: impl FnMut(&[u8], u8)) {
        for (number, key) in (1..).zip(&self.keys) {
            let (text, mask) =
                (&line[self.select(key, line)], if key.is_reversed { !0 } else { 0 });
            if key.is_numeric {
                write_number(text, mask, &mut put);
            } else if number == self.keys.len() && !key.is_reversed {
                put(text, 0);
            } else {
                write_text(text, mask, &mut put);
            }
        }
    }

    /// Gives `put` the keys that a sort key stands for, with `joiner` between them. A number has no
    /// needless zeros.
    pub fn print(
        &self,
        mut sort_key: impl Iterator<Item = u8>,
        joiner: u8,
        mut put: impl FnMut(u8),
    ) {
        for (number, key) in (1..).zip(&self.keys) {
            if number > 1 {
                put(joiner);
            }
            let mut bytes =
                sort_key.by_ref().map(|byte| if key.is_reversed { !byte } else { byte });
            if key.is_numeric {
                print_number(bytes, &mut put);
            } else if number == self.keys.len() && !key.is_reversed {
                bytes.for_each(&mut put);
            } else {
                while let Some(byte @ 1..) = bytes.next() {
                    put(if byte == 1 { bytes.next().unwrap_or(1) - 1 } else { byte });
                }
            }
        }
    }
}

impl OwnRules for LineKeys {
    fn append_sort_key(&self, text: &[u8], out: &mut Vec<u8>) {
        self.write_sort_key(text, |bytes, mask| out.extend(bytes.iter().map(|byte| byte ^ mask)));
    }
}

#[inline(always)]
fn write_text(mut text: &[u8], mask: u8, put: &mut impl FnMut(&[u8], u8)) {
    while let Some(at) = memchr::memchr2(0, 1, text) {
        put(&text[..at], mask);
        put(&[1, text[at] + 1], mask);
        text = &text[at + 1..];
    }
    put(text, mask);
    put(&[0], mask);
}

/// Writes the sort key of the number that starts `text`: blanks, a minus, digits, a point and
/// digits, each of them optional.
#[inline(always)]
fn write_number(text: &[u8], mut mask: u8, put: &mut impl FnMut(&[u8], u8)) {
    let sign = skip(text, 0, is_blank);
    let is_negative = text.get(sign) == Some(&b'-');
    let start = skip(text, sign + usize::from(is_negative), |byte| byte == b'0');
    let point = skip(text, start, |byte| byte.is_ascii_digit());
    let fraction = text[point..].strip_prefix(b".").unwrap_or_default();
    let mut fraction = &fraction[..skip(fraction, 0, |byte| byte.is_ascii_digit())];
    while let [rest @ .., b'0'] = fraction {
        fraction = rest;
    }
    let whole = &text[start..point];
    if whole.is_empty() && fraction.is_empty() {
        return put(&[ZERO], mask);
    }

    mask ^= if is_negative { !0 } else { 0 };
    // Half bytes are gathered in a word, which most numbers fit.
    let (mut word, mut halves) = match u8::try_from(usize::from(ZERO) + 1 + whole.len()) {
        Ok(first) if first < MANY_DIGITS => (u64::from(first), 2),
        _ => (u64::from(MANY_DIGITS) << 32 | whole.len() as u64, 10),
    };
    for digits in [whole, fraction] {
        for digit in digits {
            (word, halves) = (word << 4 | u64::from(digit - b'0' + 1), halves + 1);
            if halves == 16 {
                put(&word.to_be_bytes(), mask);
                (word, halves) = (0, 0);
            }
        }
    }
    put(&word.unbounded_shl(64 - 4 * halves).to_be_bytes()[..halves as usize / 2 + 1], mask);
}

fn print_number(mut bytes: impl Iterator<Item = u8>, put: &mut impl FnMut(u8)) {
    let first = bytes.next().unwrap_or(ZERO);
    if first == ZERO {
        return put(b'0');
    }
    let mask = if first < ZERO { !0 } else { 0 };
    let mut bytes = bytes.map(|byte| byte ^ mask);
    let whole_digits = match first ^ mask {
        MANY_DIGITS => bytes.by_ref().take(4).fold(0, |count, byte| count << 8 | usize::from(byte)),
        first => usize::from(first - ZERO - 1),
    };
    if first < ZERO {
        put(b'-');
    }
    if whole_digits == 0 {
        put(b'0');
    }
    let halves = bytes.flat_map(|byte| [byte >> 4, byte & 15]).take_while(|&half| half > 0);
    for (place, half) in halves.enumerate() {
        if place == whole_digits {
            put(b'.');
        }
        put(b'0' + half - 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(options: &str, line: &str) -> String {
        let (keys, mut sort_key, mut text) =
            (LineKeys::parse(options, Some(b',')).unwrap(), Vec::new(), Vec::new());
        assert_eq!(keys.options(), options);
        keys.append_sort_key(line.as_bytes(), &mut sort_key);
        keys.print(sort_key.into_iter(), b'|', |byte| text.push(byte));
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn a_sort_key_prints_as_its_keys() {
        assert_eq!(printed("-k2,2r -k1.2b,1.3 -k3", " abcd,x\0\x01,y,\0"), "x\0\x01|b|y,\0");
        assert_eq!(
            printed("-k1,1n -k2,2nr -k3,3n -k4,4n -k9n", "-007.50,.05,100,-0x"),
            "-7.5|0.05|100|0|0"
        );
        for digits in [13, 14, 15, 30, 125, 126, 300] {
            let number = format!("-{}.5", "9".repeat(digits));
            assert_eq!(printed("-k1nr -k1,1", &number), format!("{number}|{number}"));
        }
    }
}
