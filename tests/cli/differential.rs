//! `reduce` beside a stable sort in memory, on seeded jobs and flags.
//!
//! `RINGMERGE_SEEDS=0..1000` runs other seeds than the default few.

use std::cmp::Ordering;
use std::io::Write;

use fastrand::Rng;
use ringmerge::format::{Codec, MapOutputWriter, vint};
use serde_json::json;

use crate::support::Sandbox;

#[derive(Clone, Copy, Debug)]
enum Order {
    Text,
    Long,
    LongDecreasing,
    /// `KeyFieldBasedComparator`: by the number, greatest first, and then by the word.
    Fields,
}

/// An order uses the word, the number or both. What it does not use is the same in every record.
struct Record {
    word: String,
    number: i64,
    value: String,
}

impl Order {
    fn compare(self, a: &Record, b: &Record) -> Ordering {
        match self {
            Self::Text => a.word.cmp(&b.word),
            Self::Long => a.number.cmp(&b.number),
            Self::LongDecreasing | Self::Fields => (b.number, &a.word).cmp(&(a.number, &b.word)),
        }
    }

    fn record(self, key: u64, prefix: &str, value: String) -> Record {
        let (word, number) = match self {
            Self::Text => (format!("{prefix}{key:x}"), 0),
            Self::Long | Self::LongDecreasing => {
                (String::new(), key.wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64)
            }
            Self::Fields => (format!("{prefix}{key:x}"), key as i64 % 201 - 100),
        };
        Record { word, number, value }
    }

    fn printed_key(self, record: &Record) -> String {
        match self {
            Self::Text => record.word.clone(),
            Self::Long | Self::LongDecreasing => record.number.to_string(),
            Self::Fields => format!("{}\t{}", record.word, record.number),
        }
    }

    fn serialized_key(self, record: &Record) -> Vec<u8> {
        match self {
            Self::Text | Self::Fields => text(&self.printed_key(record)),
            Self::Long | Self::LongDecreasing => record.number.to_be_bytes().into(),
        }
    }

    fn key_and_comparator(self) -> (&'static str, Option<&'static str>) {
        let fields = "org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator";
        let decreasing = "org.apache.hadoop.io.LongWritable$DecreasingComparator";
        match self {
            Self::Text => ("Text", None),
            Self::Long => ("LongWritable", None),
            Self::LongDecreasing => ("LongWritable", Some(decreasing)),
            Self::Fields => ("Text", Some(fields)),
        }
    }
}

fn text(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    vint::encode(text.len() as i64, &mut bytes);
    [&bytes, text.as_bytes()].concat()
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).unwrap()
}

/// Writes a job, and returns each partition's records in map order.
fn write_job(sandbox: &Sandbox, random: &mut Rng, order: Order) -> Vec<Vec<Record>> {
    let codec = *random.choice(Codec::ALL.iter()).unwrap();
    let job_bytes = pick(random, [1 << 10, 1 << 20, 8 << 20, 24 << 20]);
    // These two codecs would take most of the test's time.
    let is_slow = matches!(codec, Codec::Bzip2 | Codec::Gzip);
    let job_bytes: usize = if is_slow { job_bytes / 8 } else { job_bytes };
    let (maps, keys) = (pick(random, [1, 3, 17, 120]), pick(random, [1, 300, 1 << 40]));
    let (prefix, padding) = ("p".repeat(pick(random, [0, 7, 90])), pick(random, [30, 200, 9000]));
    let mut partitions = Vec::from_iter((0..random.usize(1..4)).map(|_| Vec::new()));
    let mean_records =
        1 + job_bytes / (maps * partitions.len() * (24 + prefix.len() + padding / 2));

    let attempts = Vec::from_iter((0..maps).map(|map| format!("attempt_1_0001_m_{map:06}_0")));
    for (map, attempt) in attempts.iter().enumerate() {
        let mut writer = MapOutputWriter::new(Vec::new(), codec);
        for partition in &mut partitions {
            let mut records = Vec::from_iter((0..random.usize(..2 * mean_records)).map(|serial| {
                let value = format!("{map}.{serial}{}", "v".repeat(random.usize(..padding)));
                order.record(random.u64(..keys), &prefix, value)
            }));
            records.sort_by(|a, b| order.compare(a, b));
            for record in &records {
                writer.append(&order.serialized_key(record), &text(&record.value)).unwrap();
            }
            writer.end_partition().unwrap();
            partition.append(&mut records);
        }
        let (data, index) = writer.finish().unwrap();
        let path = format!("job/usercache/u/appcache/application_1_0001/output/{attempt}/file.out");
        sandbox.write(&path, data);
        sandbox.write(path + ".index", index);
    }
    let (key_class, comparator) = order.key_and_comparator();
    let manifest = json!({
        "job_id": "job_1_0001", "user": "u", "key_class": key_class, "value_class": "Text",
        "comparator": comparator, "codec": codec.to_string(), "partitions": partitions.len(),
        "maps": attempts, "conf": {"mapreduce.partition.keycomparator.options": "-k2,2nr -k1,1"},
    });
    sandbox.write("job/job.json", manifest.to_string());
    sandbox.write("job/secret", "test");
    partitions
}

fn reference(mut records: Vec<Record>, order: Order, reducer: &str) -> Vec<u8> {
    records.sort_by(|a, b| order.compare(a, b));
    let mut out = Vec::new();
    for group in records.chunk_by(|a, b| order.compare(a, b).is_eq()) {
        let key = order.printed_key(&group[0]);
        match reducer {
            "count" => writeln!(out, "{key}\t{}", group.len()),
            _ => group.iter().try_for_each(|record| writeln!(out, "{key}\t{}", record.value)),
        }
        .unwrap();
    }
    out
}

fn check(seed: u64) {
    let (sandbox, random) = (Sandbox::new(), &mut Rng::with_seed(seed));
    let order = pick(random, [Order::Text, Order::Long, Order::LongDecreasing, Order::Fields]);
    let partitions = write_job(&sandbox, random, order);
    let server = random.bool().then(|| sandbox.serve("job"));
    let reducer = pick(random, ["identity", "identity", "count"]);
    let line = format!(
        "reduce job --output out --reducer {reducer} --memory {} --threads {} --one-pass {} {} {}",
        pick(random, ["16m", "16m", "40m", "1g"]),
        pick(random, [1, 2, 5, 64]),
        pick(random, ["auto", "always", "never"]),
        pick(random, ["", "", "--merge-factor 3", "--io sync"]),
        server.as_ref().map_or(String::new(), |(_, address)| format!("--from {address}")),
    );
    sandbox.ok(&line);
    for (partition, records) in partitions.into_iter().enumerate() {
        let ours = sandbox.read(format!("out/part-r-{partition:05}"));
        assert!(ours == reference(records, order, reducer), "seed {seed}, {order:?}: {line}");
    }
}

#[test]
fn reduce_gives_the_bytes_of_a_stable_sort() {
    let seeds = std::env::var("RINGMERGE_SEEDS").unwrap_or("0..24".into());
    let (first, end) = seeds.split_once("..").expect("a range, such as 0..1000");
    (first.parse().unwrap()..end.parse().unwrap()).for_each(check);
}
