//! Random map outputs, and what a reduce of them must give: their concatenation, stably sorted.

use std::io::Write;
use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;

use crate::format::{Codec, KeyFields, Writable, ifile};
use crate::kernel::Order;
use crate::memory::Limits;

/// Keys and values are slices of this. It has only four distinct bytes, so that keys collide and the data compresses.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..1 << 19).map(|_| [0, b'a', b'b', 0xff][rng.usize(..4)]).collect()
});

fn noise(rng: &mut Rng, len: usize) -> &'static [u8] {
    &NOISE[rng.usize(..NOISE.len() - len)..][..len]
}

/// A random number up to `max`, log-uniform: each number of digits is equally likely.
pub fn skewed(rng: &mut Rng, max: usize) -> usize {
    (max as f64 + 1.5).powf(rng.f64()) as usize - 1
}

pub fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyType {
    Raw,
    Text,
    Bytes,
    Long,
    LongDecreasing,
    RawDecreasing,
    /// `Text`, ordered by its second field as a descending number, and then by its first. One key has no second field.
    Fields,
}

impl KeyType {
    pub const ALL: [Self; 7] = [
        Self::Raw,
        Self::Text,
        Self::Bytes,
        Self::Long,
        Self::LongDecreasing,
        Self::RawDecreasing,
        Self::Fields,
    ];

    pub fn order(self) -> Order {
        match self {
            Self::Raw => Order::raw(),
            Self::Text => Order::of(Writable::Text),
            Self::Bytes => Order::of(Writable::Bytes),
            Self::Long => Order::of(Writable::Long),
            Self::LongDecreasing => Order::long_decreasing(),
            Self::RawDecreasing => Order::custom(|a, b| b.cmp(a)),
            Self::Fields => Order::key_fields(KeyFields::parse("-k2,2nr -k1,1", b",").unwrap()),
        }
    }

    /// Distinct serialized keys in this order, sorted without the engine's comparators.
    fn sorted_keys(self, rng: &mut Rng, count: usize, bytes_max: usize) -> Vec<Vec<u8>> {
        if self == Self::Fields {
            return sorted_field_keys(rng, count, bytes_max);
        }
        let is_long = matches!(self, Self::Long | Self::LongDecreasing);
        let mut payload = |_| {
            let len = if is_long { 8 } else { rng.usize(..=bytes_max - 4) };
            noise(rng, len)
        };
        let mut payloads: Vec<_> = (0..count).map(&mut payload).collect();
        if is_long {
            payloads.sort_by_key(|&payload| i64::from_be_bytes(payload.try_into().unwrap()));
        } else {
            payloads.sort();
        }
        payloads.dedup();
        if matches!(self, Self::LongDecreasing | Self::RawDecreasing) {
            payloads.reverse();
        }
        let serialize = |payload| {
            let mut key = Vec::new();
            match self {
                Self::Text => Writable::Text.serialize(payload, &mut key),
                Self::Bytes => Writable::Bytes.serialize(payload, &mut key),
                _ => key.extend(payload),
            }
            key
        };
        payloads.into_iter().map(serialize).collect()
    }
}

/// The only key without a second field. It sorts last, and the comparator finds it unequal to itself.
pub const LONE_FIELD: &[u8] = b"\x01z";

fn sorted_field_keys(rng: &mut Rng, count: usize, bytes_max: usize) -> Vec<Vec<u8>> {
    let mut fields = |_| {
        // A sort key doubles each zero byte, and may be at most 1.5 times the key limit.
        let len = rng.usize(..=(bytes_max - 7) / 2);
        (std::cmp::Reverse(rng.i32(-12..12)), noise(rng, len))
    };
    let mut fields: Vec<_> = (1..count).map(&mut fields).collect();
    fields.sort();
    fields.dedup();
    let serialize = |(number, text): (std::cmp::Reverse<i32>, &[u8])| {
        let mut key = Vec::new();
        Writable::Text.serialize(&[text, format!(",{}", number.0).as_bytes()].concat(), &mut key);
        key
    };
    fields.into_iter().map(serialize).chain([LONE_FIELD.to_vec()]).collect()
}

/// A key's index in [`Data::keys`], and a value.
pub type Row = (usize, &'static [u8]);

pub struct Data {
    pub keys: Vec<Vec<u8>>,
    pub maps: Vec<Vec<Row>>,
}

impl Data {
    /// The maps hold about `total_bytes`, in very unequal or in equal shares.
    pub fn new(
        rng: &mut Rng,
        key_type: KeyType,
        maps: usize,
        total_bytes: usize,
        limits: &Limits,
    ) -> Self {
        let key_bytes_max = one_of(rng, &[8, 16, 16, limits.key_bytes_max as usize]);
        let key_count = 1 + skewed(rng, 300);
        let keys = key_type.sorted_keys(rng, key_count, key_bytes_max);
        let value_bytes_max = (limits.record_bytes_max as usize - key_bytes_max).min(100_000);
        // Large inputs have large records, to keep a seed cheap.
        let usual_bytes = (skewed(rng, 200) + total_bytes / 500).min(value_bytes_max);
        let long_one_in = one_of(rng, &[u32::MAX, u32::MAX, 100, 5]);
        // Values of equal size let records with the same key share one entry in the loser tree.
        let (is_even, least_bytes) = (rng.bool(), one_of(rng, &[0, 0, usual_bytes]));

        let map = |_| {
            let share = total_bytes / maps;
            let mut left_bytes = if is_even { share } else { skewed(rng, 5 * share) };
            let mut rows = Vec::new();
            while left_bytes > 0 {
                let len = match rng.u32(..long_one_in) {
                    0 => value_bytes_max >> rng.usize(..6),
                    _ => rng.usize(least_bytes..=usual_bytes),
                };
                let key = rng.usize(..keys.len());
                left_bytes = left_bytes.saturating_sub(2 + keys[key].len() + len);
                rows.push((key, noise(rng, len)));
            }
            rows.sort_by_key(|&(key, _)| key);
            rows
        };
        Self { maps: (0..maps).map(map).collect(), keys }
    }

    pub fn expected(&self) -> Vec<Row> {
        let mut rows = self.maps.concat();
        rows.sort_by_key(|&(key, _)| key);
        rows
    }

    pub fn segment(&self, map: usize, codec: Codec, buffer_bytes: usize) -> Segment {
        let mut plain = Vec::new();
        for &(key, value) in &self.maps[map] {
            ifile::encode_header(self.keys[key].len(), value.len(), &mut plain);
            plain.extend_from_slice(&self.keys[key]);
            plain.extend_from_slice(value);
        }
        plain.extend(ifile::END);
        let raw_bytes = plain.len() as u64;
        let mut stored = compress(plain, codec, buffer_bytes);
        stored.extend(crc32fast::hash(&stored).to_be_bytes());
        Segment { stored: stored.into(), raw_bytes }
    }
}

#[derive(Clone)]
pub struct Segment {
    pub stored: Bytes,
    pub raw_bytes: u64,
}

/// Compresses with a small buffer. The library's encoder uses Hadoop's buffer size, which exceeds a simulated budget.
fn compress(plain: Vec<u8>, codec: Codec, buffer_bytes: usize) -> Vec<u8> {
    let block = |plain: &[u8]| {
        let chunk = match codec {
            Codec::Snappy => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
            _ => lz4_flex::block::compress(plain),
        };
        let [plain_bytes, chunk_bytes] =
            [plain.len(), chunk.len()].map(|len| (len as u32).to_be_bytes());
        [&plain_bytes[..], &chunk_bytes, &chunk].concat()
    };
    match codec {
        Codec::None => plain,
        Codec::Snappy | Codec::Lz4 => {
            plain.chunks(buffer_bytes * 2 / 3).map(block).collect::<Vec<_>>().concat()
        }
        Codec::Zlib => {
            let mut encoder =
                flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&plain).unwrap();
            encoder.finish().unwrap()
        }
        _ => unreachable!("{codec} costs a seed too much, and is planned for as zlib is"),
    }
}

/// A value's contribution to a sum: its first eight bytes, little-endian. So a written sum's weight is that sum.
pub fn weight(value: &[u8]) -> u64 {
    value.iter().take(8).rfold(0, |weight, &byte| weight << 8 | u64::from(byte))
}
