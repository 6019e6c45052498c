//! Compares a node that merges the caller's own sources with a binary heap and with grenad's merger.
//!
//! Each contender merges the same 256 MB in memory, and copies each value out, as a compaction
//! would. Figures are medians of five interleaved runs. The CPU time is that of all threads.

mod support;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::convert::Infallible;
use std::io::Cursor;
use std::time::Instant;

use ringmerge::{Bytes, Error, Job, Node, Order, Source};

const KEY_BYTES: usize = 16;
const TOTAL_BYTES: usize = 256_000_000;

/// The same records in two forms: concatenated, and as grenad's tables.
struct Data {
    record_bytes: usize,
    flat: Vec<Bytes>,
    tables: Vec<Bytes>,
}

impl Data {
    fn new(inputs: usize, record_bytes: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut flat, mut tables, value) =
            (Vec::new(), Vec::new(), vec![1; record_bytes - KEY_BYTES]);
        for _ in 0..inputs {
            let mut keys =
                Vec::from_iter((0..TOTAL_BYTES / record_bytes / inputs).map(|_| rng.u128(..)));
            keys.sort_unstable();
            let (mut records, mut table) = (Vec::new(), grenad::Writer::memory());
            for key in keys.into_iter().map(u128::to_be_bytes) {
                records.extend(key.iter().chain(&value));
                table.insert(key, &value).unwrap();
            }
            flat.push(records.into());
            tables.push(table.into_inner().unwrap().into());
        }
        Self { record_bytes, flat, tables }
    }

    fn cursors(&self) -> impl Iterator<Item = grenad::ReaderCursor<Cursor<Bytes>>> {
        self.tables.iter().map(|table| {
            grenad::Reader::new(Cursor::new(table.clone())).unwrap().into_cursor().unwrap()
        })
    }

    fn table_sources(&self) -> Vec<Source> {
        let source = |mut cursor: grenad::ReaderCursor<_>| {
            Source::from_fn(async move |mut out| {
                while let Some((key, value)) = cursor.move_on_next()? {
                    out.push(key, value).await;
                }
                Ok::<_, grenad::Error>(())
            })
        };
        self.cursors().map(source).collect()
    }

    fn flat_sources(&self, is_shared: bool) -> Vec<Source> {
        let record_bytes = self.record_bytes;
        let source = |block: Bytes| {
            Source::from_fn(async move |mut out| {
                for (key, value) in
                    block.chunks(record_bytes).map(|record| record.split_at(KEY_BYTES))
                {
                    if is_shared {
                        out.push_shared(key, value, &block).await
                    } else {
                        out.push(key, value).await
                    }
                }
                Ok::<_, Infallible>(())
            })
        };
        self.flat.iter().cloned().map(source).collect()
    }
}

/// A contender's output block, its count of records, and when the first record arrived.
#[derive(Default)]
struct Reading {
    block: Vec<u8>,
    records: u64,
    first: Option<Instant>,
}

impl Reading {
    #[inline(always)]
    fn add(&mut self, value: &[u8]) {
        if self.block.len() > 4096 {
            std::hint::black_box(&self.block);
            self.block.clear();
        }
        self.block.extend_from_slice(value);
        self.records += 1;
        self.first.get_or_insert_with(Instant::now);
    }
}

fn heap_over_flat(data: &Data) -> Reading {
    let (mut reading, record_bytes) = (Reading::default(), data.record_bytes);
    let entry = |(input, rest)| Reverse((&<[u8]>::as_ref(rest)[..KEY_BYTES], input, rest));
    let mut heap =
        BinaryHeap::from_iter(data.flat.iter().map(|block| &block[..]).enumerate().map(entry));
    while let Some(mut top) = heap.peek_mut() {
        let Reverse((_, input, rest)) = *top;
        reading.add(&rest[KEY_BYTES..record_bytes]);
        match &rest[record_bytes..] {
            [] => drop(PeekMut::pop(top)),
            rest => *top = entry((input, rest)),
        }
    }
    reading
}

/// Each key is copied into a buffer that is used again, so that no comparison parses a record.
fn heap_over_tables(data: &Data) -> Reading {
    let (mut reading, mut cursors) = (Reading::default(), Vec::from_iter(data.cursors()));
    let first_keys =
        cursors.iter_mut().map(|cursor| cursor.move_on_next().unwrap().unwrap().0.to_vec());
    let mut heap = BinaryHeap::from_iter(first_keys.zip(0..).map(Reverse));
    while let Some(mut top) = heap.peek_mut() {
        let cursor: &mut grenad::ReaderCursor<_> = &mut cursors[top.0.1];
        reading.add(cursor.current().unwrap().1);
        match cursor.move_on_next().unwrap() {
            Some((key, _)) => key.clone_into(&mut top.0.0),
            None => drop(PeekMut::pop(top)),
        }
    }
    reading
}

fn grenads_merger(data: &Data) -> Reading {
    struct Newest;
    impl grenad::MergeFunction for Newest {
        type Error = Infallible;

        fn merge<'a>(
            &self,
            _: &[u8],
            values: &[Cow<'a, [u8]>],
        ) -> Result<Cow<'a, [u8]>, Infallible> {
            Ok(values[0].clone())
        }
    }
    let (mut reading, mut merger) = (Reading::default(), grenad::Merger::builder(Newest));
    merger.extend(data.cursors());
    let mut records = merger.build().into_stream_merger_iter().unwrap();
    while let Some((_, value)) = records.next().unwrap() {
        reading.add(value);
    }
    reading
}

fn by_record(node: &Node, sources: Vec<Source>) -> Reading {
    let (mut reading, mut groups) =
        (Reading::default(), node.merge(&Job::new(Order::raw()), sources).unwrap());
    while let Some(record) = groups.next_record().unwrap() {
        reading.add(record.value);
    }
    reading
}

fn by_range(node: &Node, sources: Vec<Source>) -> Reading {
    let groups = node.merge(&Job::new(Order::raw()), sources).unwrap();
    let folds = groups.fold_ranges(Reading::default, |reading, record| {
        reading.add(record.value);
        Ok::<_, Error>(())
    });
    let mut all = Reading::default();
    for reading in folds {
        all.records += reading.unwrap().records;
        all.first.get_or_insert_with(Instant::now);
    }
    all
}

type Contender<'a> = &'a dyn Fn(&Data) -> Reading;

fn main() {
    let node = Node::builder().memory(256 << 20).scratch_limit(0).start().unwrap();
    let contenders: [(&str, Contender<'_>); 8] = [
        ("tables: heap", &heap_over_tables),
        ("tables: grenad", &grenads_merger),
        ("tables: node", &|data| by_record(&node, data.table_sources())),
        ("tables: node, fold_ranges", &|data| by_range(&node, data.table_sources())),
        ("memory: heap", &heap_over_flat),
        ("memory: node", &|data| by_record(&node, data.flat_sources(false))),
        ("memory: node, shared", &|data| by_record(&node, data.flat_sources(true))),
        ("memory: node, shared, fold_ranges", &|data| by_range(&node, data.flat_sources(true))),
    ];
    for (inputs, record_bytes) in [(16, 100), (128, 100), (16, 1000), (128, 1000)] {
        let case = format!("{inputs}-inputs-of-{record_bytes}-bytes");
        if !support::is_selected(&case) {
            continue;
        }
        let (data, records) = (
            Data::new(inputs, record_bytes),
            (TOTAL_BYTES / record_bytes / inputs * inputs) as u64,
        );
        let time = |merge: Contender<'_>| {
            let (start, cpu_before_s) = (Instant::now(), support::cpu_s());
            let Reading { records: read, first, .. } = merge(&data);
            assert_eq!(read, records);
            let each_ns = |seconds: f64| seconds * 1e9 / records as f64;
            let first_ms = (first.unwrap() - start).as_secs_f64() * 1e3;
            [
                each_ns(support::cpu_s() - cpu_before_s),
                each_ns(start.elapsed().as_secs_f64()),
                first_ms,
            ]
        };
        let rounds = Vec::from_iter((0..5).map(|_| contenders.map(|(_, merge)| time(merge))));
        println!("{case:<36}CPU ns  wall ns  first record, ms");
        for (index, (name, _)) in contenders.iter().enumerate() {
            let [cpu, wall, first] = [0, 1, 2]
                .map(|figure| support::median(rounds.iter().map(|round| round[index][figure])));
            println!("  {name:<34}{cpu:6.0} {wall:8.0} {first:17.2}");
        }
    }
}
