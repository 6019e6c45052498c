//! The records of an IFile, the format of one partition of one map's output.
//!
//! ```text
//! plain   = { VInt key length, VInt value length, key, value }*  ff ff
//! stored  = plain, or codec(plain)
//! segment = stored, CRC-32 of stored (4 bytes, big-endian)
//! ```

use super::{FormatError, vint};

/// The marker after the last record: both lengths are -1.
pub const END: [u8; 2] = [0xff, 0xff];

/// The lengths that open a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// The length of the serialized key.
    pub key_bytes: usize,
    /// The length of the serialized value.
    pub value_bytes: usize,
    /// The length of the header itself: 2 to 18 bytes.
    pub header_bytes: usize,
}

/// What [`parse_header`] found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parsed {
    /// A record, whose key and value follow the header.
    Record(Header),
    /// The end marker.
    End {
        /// The marker's length.
        header_bytes: usize,
    },
    /// The bytes end inside the header.
    Incomplete,
}

/// Reads the header at the front of `bytes`. Lengths up to 2 GiB pass: the caller sets the limit.
#[inline]
pub fn parse_header(bytes: &[u8]) -> Result<Parsed, FormatError> {
    const LENGTH_MAX: i64 = i32::MAX as i64;
    let Some((key_bytes, first)) = vint::decode(bytes) else {
        return Ok(Parsed::Incomplete);
    };
    let Some((value_bytes, second)) = vint::decode(&bytes[first..]) else {
        return Ok(Parsed::Incomplete);
    };
    let header_bytes = first + second;
    match (key_bytes, value_bytes) {
        (0..=LENGTH_MAX, 0..=LENGTH_MAX) => Ok(Parsed::Record(Header {
            key_bytes: key_bytes as usize,
            value_bytes: value_bytes as usize,
            header_bytes,
        })),
        (-1, -1) => Ok(Parsed::End { header_bytes }),
        _ => Err(FormatError::RecordLengths { key_bytes, value_bytes }),
    }
}

/// Appends the header of a record.
#[inline(always)]
pub fn encode_header(key_bytes: usize, value_bytes: usize, out: &mut Vec<u8>) {
    if key_bytes | value_bytes < 0x80 {
        return out.extend_from_slice(&[key_bytes as u8, value_bytes as u8]);
    }
    encode_long_header(key_bytes, value_bytes, out);
}

fn encode_long_header(key_bytes: usize, value_bytes: usize, out: &mut Vec<u8>) {
    vint::encode(key_bytes as i64, out);
    vint::encode(value_bytes as i64, out);
}
