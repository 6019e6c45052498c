//! Compares the library's sorter with grenad's: the same records, memory and disk, and a stable sort on both sides.
//!
//! Both spill to `$TMPDIR`. The CPU time is the median of three runs, and the wall time is their minimum.

mod support;

use std::borrow::Cow;
use std::convert::Infallible;
use std::time::Instant;

use ringmerge::{Job, Node, Order};
use support::cpu_s;

const MEMORY_BYTES: usize = 256 << 20;

/// Records of one size. `number` gives the last eight bytes of each key.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    records: u64,
    key_bytes: usize,
    value_bytes: usize,
    number: fn(u64) -> u64,
}

fn scattered(index: u64) -> u64 {
    let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

impl Case {
    fn for_each(self, mut push: impl FnMut(&[u8], &[u8])) {
        let (mut key, value) = (vec![b'k'; self.key_bytes], vec![b'v'; self.value_bytes]);
        for index in 0..self.records {
            *key.last_chunk_mut().unwrap() = (self.number)(index).to_be_bytes();
            push(&key, &value);
        }
    }

    /// Sorts with this library. Like `grenads`, it returns the total bytes of the values that it read back.
    fn ours(self) -> u64 {
        let node = Node::builder().memory(MEMORY_BYTES as u64);
        let node = node.scratch_dir(std::env::temp_dir()).start().unwrap();
        let (mut sorter, mut bytes) = (node.sort(&Job::new(Order::raw())).unwrap(), 0);
        self.for_each(|key, value| sorter.push(key, value).unwrap());
        let mut groups = sorter.finish().unwrap();
        while let Some(record) = groups.next_record().unwrap() {
            bytes += record.value.len() as u64 * u64::from(record.value[0] == b'v');
        }
        bytes
    }

    fn grenads(self) -> u64 {
        let mut builder = grenad::Sorter::builder(Concatenate);
        builder.dump_threshold(MEMORY_BYTES).allow_realloc(false);
        let (mut sorter, mut bytes) = (builder.build(), 0);
        self.for_each(|key, value| sorter.insert(key, value).unwrap());
        let mut records = sorter.into_stream_merger_iter().unwrap();
        while let Some((_, values)) = records.next().unwrap() {
            bytes += values.len() as u64 * u64::from(values[0] == b'v');
        }
        bytes
    }
}

/// Concatenates the values of equal keys, since grenad keeps only one value for each key.
struct Concatenate;

impl grenad::MergeFunction for Concatenate {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        Ok(if let [only] = values { only.clone() } else { values.concat().into() })
    }
}

fn main() {
    let random = Case {
        name: "random",
        records: 10_000_000,
        key_bytes: 8,
        value_bytes: 92,
        number: scattered,
    };
    let cases = [
        random,
        Case { name: "short", records: 30_000_000, value_bytes: 8, ..random },
        Case { name: "in-memory", records: 1_000_000, ..random },
        Case { name: "presorted", number: |index| index, ..random },
        Case { name: "reversed", number: |index| !index, ..random },
        Case { name: "all-equal", number: |_| 0, ..random },
        Case { name: "shared-prefix", key_bytes: 92, value_bytes: 8, ..random },
        Case { name: "huge-values", records: 1000, value_bytes: 1_000_000, ..random },
    ];
    println!("seconds           grenad CPU   wall    ours CPU   wall   less CPU");
    for case in cases.into_iter().filter(|case| support::is_selected(case.name)) {
        let mut walls_s = [f64::MAX; 2];
        let [their_wall_s, our_wall_s] = &mut walls_s;
        let time = |sort: fn(Case) -> u64, wall_s: &mut f64| {
            let (start, cpu_before_s) = (Instant::now(), cpu_s());
            assert_eq!(sort(case), case.records * case.value_bytes as u64);
            *wall_s = wall_s.min(start.elapsed().as_secs_f64());
            cpu_s() - cpu_before_s
        };
        let [theirs, ours] = support::medians(
            3,
            [&mut || time(Case::grenads, their_wall_s), &mut || time(Case::ours, our_wall_s)],
        );
        let (name, [their_wall_s, our_wall_s]) = (case.name, walls_s);
        println!(
            "{name:<18}{theirs:10.2} {their_wall_s:6.2} {ours:11.2} {our_wall_s:6.2} {:9.1}x",
            theirs / ours
        );
    }
}
