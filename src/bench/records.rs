//! Generates synthetic records. The same settings and seed give the same records.

use fastrand::Rng;

use crate::format::Writable;
use crate::job::text_partition;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// Random 10-byte Text keys, partitioned by range; 90-byte Text values that compress 2:1
    Terasort,
    /// Zipf-distributed Text words; small IntWritable counts
    Wordcount,
    /// Text keys of 60 to 120 bytes with long shared prefixes; LongWritable values
    Urls,
    /// LongWritable keys and values of both signs
    Longs,
    /// Random Text keys and values, shaped by --key-size, --value-size and --duplicates
    Custom,
}

/// The shape of [`Workload::Custom`].
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub key_bytes: usize,
    pub value_bytes: usize,
    /// The share of records whose key is one of [`COMMON_KEYS`].
    pub duplicates: f64,
}

const COMMON_KEYS: u64 = 1024;
const HEX: &[u8; 16] = b"0123456789ABCDEF";

impl Workload {
    /// The types of the key and the value.
    pub fn types(self) -> (Writable, Writable) {
        match self {
            Self::Terasort | Self::Custom => (Writable::Text, Writable::Text),
            Self::Wordcount => (Writable::Text, Writable::Int),
            Self::Urls => (Writable::Text, Writable::Long),
            Self::Longs => (Writable::Long, Writable::Long),
        }
    }

    /// A little under the mean size of a serialized record.
    pub fn record_bytes(self, shape: Shape) -> u64 {
        match self {
            Self::Terasort => 102,
            Self::Wordcount => 10,
            Self::Urls => 90,
            Self::Longs => 16,
            Self::Custom => (shape.key_bytes + shape.value_bytes + 2) as u64,
        }
    }
}

/// A generator of records, which reuses its buffers.
pub struct Records {
    workload: Workload,
    shape: Shape,
    partitions: u32,
    random: Rng,
    /// The serialized key and value of the latest record.
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    text: Vec<u8>,
}

impl Records {
    pub fn new(workload: Workload, shape: Shape, partitions: u32, seed: u64) -> Self {
        let [key, value, text] = Default::default();
        Self { workload, shape, partitions, random: Rng::with_seed(seed), key, value, text }
    }

    /// Makes the next record and returns its partition.
    pub fn advance(&mut self) -> u32 {
        self.key.clear();
        self.value.clear();
        self.text.clear();
        match self.workload {
            Workload::Terasort => self.terasort(),
            Workload::Wordcount => self.wordcount(),
            Workload::Urls => self.url(),
            Workload::Longs => self.longs(),
            Workload::Custom => self.custom(),
        }
    }

    /// The value is a hexadecimal row id and runs of filler, as TeraGen's is.
    fn terasort(&mut self) -> u32 {
        let mut key = [0; 10];
        self.random.fill(&mut key);
        Writable::Text.serialize(&key, &mut self.key);

        let mut row = [b'0'; 90];
        row[..2].fill(b'<');
        let id = self.random.u64(..);
        for (place, digit) in row[26..34].iter_mut().enumerate() {
            *digit = HEX[(id >> (4 * place)) as usize & 15];
        }
        row[34..38].fill(b':');
        fill_with_runs(&mut self.random, &mut row[38..86]);
        row[86..].fill(b'>');
        Writable::Text.serialize(&row, &mut self.value);

        let prefix = u64::from(u32::from_be_bytes([0, key[0], key[1], key[2]]));
        ((prefix * u64::from(self.partitions)) >> 24) as u32
    }

    /// A word from a vocabulary of a million. Half of the counts are 1, a quarter are 2, and so on.
    fn wordcount(&mut self) -> u32 {
        push_word(&mut self.text, zipf(&mut self.random, 20));
        self.value.extend((1 + self.random.u64(..).trailing_zeros()).to_be_bytes());
        self.text_key()
    }

    /// A URL on one of a few hosts. A quarter of the URLs are popular pages, which repeat.
    fn url(&mut self) -> u32 {
        let popular = self.random.u32(..4) == 0;
        let page = if popular { zipf(&mut self.random, 17).into() } else { self.random.u64(..) };
        let (page, url) = (&mut Rng::with_seed(page), &mut self.text);
        url.extend(b"https://www.");
        push_word(url, 1000 + zipf(page, 4));
        url.extend(b".example.org/catalog/products/");
        push_word(url, 2000 + zipf(page, 5));
        url.push(b'/');
        let length = page.u32(60..=120) as usize;
        while url.len() < length {
            push_word(url, 3000 + zipf(page, 8));
            url.push(b'/');
        }
        url.truncate(length - 7);
        url.extend(itoa::Buffer::new().format(page.u32(1_000_000..10_000_000)).as_bytes());
        self.value.extend(self.random.i64(0..1_000_000).to_be_bytes());
        self.text_key()
    }

    /// Keys from the whole signed range, one in four from a narrow band around zero.
    fn longs(&mut self) -> u32 {
        let random = &mut self.random;
        let key = if random.u32(..4) == 0 { random.i64(-100_000..100_000) } else { random.i64(..) };
        self.key.extend(key.to_be_bytes());
        self.value.extend(random.i64(-1_000_000..1_000_000).to_be_bytes());
        // `LongWritable.hashCode` is the low 32 bits.
        (key as u32 & i32::MAX as u32) % self.partitions
    }

    fn custom(&mut self) -> u32 {
        self.text.resize(self.shape.value_bytes, 0);
        fill_with_runs(&mut self.random, &mut self.text);
        Writable::Text.serialize(&self.text, &mut self.value);

        let common = self.random.f64() < self.shape.duplicates;
        let seed = if common { self.random.u64(..COMMON_KEYS) } else { self.random.u64(..) };
        let mut letters = Rng::with_seed(seed);
        self.text.clear();
        self.text.extend((0..self.shape.key_bytes).map(|_| letters.alphanumeric() as u8));
        self.text_key()
    }

    fn text_key(&mut self) -> u32 {
        Writable::Text.serialize(&self.text, &mut self.key);
        text_partition(&self.text, self.partitions)
    }
}

/// Fills `bytes` with runs of four equal hexadecimal digits.
fn fill_with_runs(random: &mut Rng, bytes: &mut [u8]) {
    for line in bytes.chunks_mut(64) {
        let digits = random.u64(..);
        for (place, run) in line.chunks_mut(4).enumerate() {
            run.fill(HEX[(digits >> (4 * place)) as usize & 15]);
        }
    }
}

/// A rank below `2^bits - 1` whose probability falls as `1 / (rank + 1)`.
fn zipf(random: &mut Rng, bits: u32) -> u32 {
    loop {
        // Each range between two powers of two is equally likely. Rejection sampling gives the slope within it.
        let low = 1 << random.u32(..bits);
        let rank = low + random.u32(..low);
        if random.u32(..rank) < low {
            return rank - 1;
        }
    }
}

/// Appends the lower-case word with this frequency rank. Frequent words are short.
fn push_word(text: &mut Vec<u8>, rank: u32) {
    let mut random = Rng::with_seed(rank.into());
    let length = 2 + (32 - rank.leading_zeros()) / 4 + random.u32(..5);
    text.extend((0..length).map(|_| random.u8(b'a'..=b'z')));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zipf_rank_is_as_rare_as_it_is_high() {
        let mut random = Rng::with_seed(1);
        let mut counts = [0.0_f64; 15];
        (0..200_000).for_each(|_| counts[zipf(&mut random, 4) as usize] += 1.0);
        for (rank, count) in (1..).zip(counts) {
            assert!((count * f64::from(rank) / counts[0] - 1.0).abs() < 0.06, "{counts:?}");
        }
    }
}
