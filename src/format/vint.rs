//! Hadoop's variable-length integers (`WritableUtils`). VInt and VLong share the encoding.
//!
//! | First byte, signed | Bytes that follow | Value |
//! |---|---|---|
//! | -112 to 127 | none | that byte |
//! | -113 to -120 | 1 to 8 | those bytes, big-endian |
//! | -121 to -128 | 1 to 8 | their bitwise complement |

const SINGLE_MIN: i8 = -112;
const POSITIVE_MIN: i8 = -120;

/// The length of the whole encoding that starts with `first`: 1 to 9 bytes.
#[inline]
pub(super) fn len_from_first(first: u8) -> usize {
    match first as i8 {
        SINGLE_MIN.. => 1,
        first @ POSITIVE_MIN.. => 1 + (SINGLE_MIN - first) as usize,
        first => 1 + (POSITIVE_MIN - first) as usize,
    }
}

/// The integer at the front of `bytes` and its length, or `None` if it is cut short.
/// As in Hadoop, over-long forms are accepted.
#[inline]
pub fn decode(bytes: &[u8]) -> Option<(i64, usize)> {
    let first = *bytes.first()? as i8;
    if first >= SINGLE_MIN {
        return Some((first.into(), 1));
    }
    let len = len_from_first(first as u8);
    let digits = bytes.get(1..len)?.iter();
    let value = digits.fold(0, |value, &byte| value << 8 | i64::from(byte));
    Some((if first < POSITIVE_MIN { !value } else { value }, len))
}

/// The length of the shortest encoding of `value`.
#[inline]
pub fn encoded_len(value: i64) -> usize {
    if (SINGLE_MIN.into()..=i8::MAX.into()).contains(&value) {
        return 1;
    }
    9 - value.max(!value).leading_zeros() as usize / 8
}

/// Appends the shortest encoding of `value`.
#[inline]
pub fn encode(value: i64, out: &mut Vec<u8>) {
    let following = encoded_len(value) - 1;
    if following == 0 {
        return out.push(value as u8);
    }
    let base = if value < 0 { POSITIVE_MIN } else { SINGLE_MIN };
    out.push((base - following as i8) as u8);
    out.extend_from_slice(&value.max(!value).to_be_bytes()[8 - following..]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_hadoop() {
        let cases: [(i64, &[u8]); 9] = [
            (127, b"\x7f"),
            (128, b"\x8f\x80"),
            (256, b"\x8e\x01\x00"),
            (-1, b"\xff"),
            (-112, b"\x90"),
            (-113, b"\x87\x70"),
            (-257, b"\x86\x01\x00"),
            (i32::MAX.into(), b"\x8c\x7f\xff\xff\xff"),
            (i64::MIN, b"\x80\x7f\xff\xff\xff\xff\xff\xff\xff"),
        ];
        for (value, bytes) in cases {
            let mut out = Vec::new();
            encode(value, &mut out);
            assert_eq!(out, bytes);
            assert_eq!(decode(bytes), Some((value, bytes.len())));
            assert_eq!(decode(&bytes[..bytes.len() - 1]), None);
        }
        assert_eq!(decode(b"\x8e\x00\x05"), Some((5, 3)));
    }

    #[test]
    fn round_trips_around_every_power_of_two() {
        let powers = (0..63).map(|shift| 1i64 << shift);
        for value in powers.flat_map(|power| [power - 1, power, -power, -power - 1]) {
            let mut out = Vec::new();
            encode(value, &mut out);
            assert_eq!(decode(&out), Some((value, encoded_len(value))));
            assert_eq!(len_from_first(out[0]), out.len());
        }
    }
}
