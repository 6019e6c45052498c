//! Digests of records, by which two reduces of one input can be compared.
//!
//! Keys and values count in their serialized form. No digest depends on the order of the values
//! of one key, which Hadoop leaves open.

use std::iter::Sum;

use sha2::{Digest, Sha256};

/// What a set of records adds up to, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Totals {
    pub records: u64,
    /// The total length of the keys and values.
    pub bytes: u64,
    /// The sum, modulo 2^64, of the CRC-32 of each record's key and value.
    pub records_crc_sum: u64,
}

impl Totals {
    /// Adds one record, whose key and value are `parts` end to end.
    pub fn add(&mut self, parts: &[&[u8]]) {
        let mut crc = crc32fast::Hasher::new();
        for part in parts {
            crc.update(part);
            self.bytes += part.len() as u64;
        }
        self.records += 1;
        self.records_crc_sum = self.records_crc_sum.wrapping_add(crc.finalize().into());
    }
}

impl Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            records: a.records + b.records,
            bytes: a.bytes + b.bytes,
            records_crc_sum: a.records_crc_sum.wrapping_add(b.records_crc_sum),
        })
    }
}

/// The digests of records that come in order.
#[derive(Default)]
pub struct Digester {
    totals: Totals,
    keys: Sha256,
}

/// The finished digests, in hexadecimal.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Digests {
    /// SHA-256 over each record's key, prefixed with its length as four big-endian bytes.
    pub keys_sha256: String,
    /// See [`Totals::records_crc_sum`].
    pub records_crc_sum: String,
}

impl Digester {
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        self.totals.add(&[key, value]);
        self.keys.update((key.len() as u32).to_be_bytes());
        self.keys.update(key);
    }

    pub fn finish(self) -> Digests {
        Digests {
            keys_sha256: self.keys.finalize().iter().map(|byte| format!("{byte:02x}")).collect(),
            records_crc_sum: format!("{:016x}", self.totals.records_crc_sum),
        }
    }
}
