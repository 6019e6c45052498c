//! An order and a combiner in another language, played here by plain Rust.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use ringmerge::foreign::{ForeignCombiner, ForeignOrder, Tournament};
use ringmerge::format::{Codec, KeyFields, ifile};
use ringmerge::{Error, Groups, Job, Node, Order, Source};

use crate::support::{Keys, Pair, drain, segment, temp_dir, write_segment};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type RankedKey = (Vec<u8>, u32);

/// Counts the calls into the other language, all of which must come from one thread.
struct Calls(ThreadId, AtomicU64);

impl Calls {
    fn new() -> Arc<Self> {
        Arc::new(Self(thread::current().id(), 0.into()))
    }

    fn count(&self) {
        assert_eq!(thread::current().id(), self.0);
        self.1.fetch_add(1, Relaxed);
    }
}

struct Caseless(Arc<Calls>);

impl ForeignOrder for Caseless {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        self.0.count();
        Keys::Caseless.compare(a, b)
    }

    fn tournament(&self, inputs: usize, keys_max: usize) -> Box<dyn Tournament> {
        let calls = Arc::clone(&self.0);
        Box::new(Scan { calls, inputs: vec![None; inputs], keys_max, last: Vec::new() })
    }
}

/// Finds each winner by looking at every input.
struct Scan {
    calls: Arc<Calls>,
    inputs: Vec<Option<VecDeque<RankedKey>>>,
    keys_max: usize,
    last: Vec<u8>,
}

impl Tournament for Scan {
    fn play(&mut self, input: usize, mut keys: &[u8], winners: &mut Vec<i32>) {
        self.calls.count();
        let mut given = VecDeque::new();
        while let Some([len, rank]) = numbers(&mut keys) {
            given.push_back((keys.split_off(..len).unwrap().to_ascii_lowercase(), rank as u32));
        }
        assert!(self.inputs[input].replace(given).is_none_or(|before| before.is_empty()));
        let Some(mut inputs) =
            self.inputs.iter_mut().map(Option::as_mut).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        assert!(inputs.iter().map(|keys| keys.len()).sum::<usize>() <= self.keys_max);
        while let Some((_, input)) =
            (0..inputs.len()).filter_map(|input| Some((inputs[input].front()?, input))).min()
        {
            let (key, _) = inputs[input].pop_front().unwrap();
            winners.push(if key < self.last { !(input as i32) } else { input as i32 });
            self.last = key;
            if inputs[input].is_empty() {
                break;
            }
        }
    }
}

fn numbers(bytes: &mut &[u8]) -> Option<[usize; 2]> {
    let both = bytes.split_off(..8)?;
    Some([&both[..4], &both[4..]].map(|one| u32::from_le_bytes(one.try_into().unwrap()) as usize))
}

fn small_node(threads: usize) -> Node {
    let builder = Node::builder().memory(4 << 20).page_bytes(16 << 10).max_key_bytes(1024);
    builder
        .concurrent_reduces(1)
        .threads(threads)
        .scratch_dir(env!("CARGO_TARGET_TMPDIR"))
        .start()
        .unwrap()
}

/// The maps are pushed by another thread, since their spills run only while this one reads.
fn reduce(node: &Node, job: &Job, runs: &[Vec<Pair>]) -> (ringmerge::Result<Vec<Pair>>, Groups) {
    let (inputs, mut groups) = node.reduce(job, runs.len() as u32).unwrap();
    let records = thread::scope(|scope| {
        scope.spawn(move || {
            (0..).zip(runs).try_for_each(|(map, run)| {
                let (bytes, entry) = segment(run, Codec::None);
                inputs.read_from(map, &bytes[..], entry.into())
            })
        });
        drain(&mut groups)
    });
    (records.map(|records| records.into_iter().map(|(pair, _)| pair).collect()), groups)
}

#[test]
fn a_foreign_order_merges_stably_in_every_pass_on_the_readers_thread() {
    let mut passes = 0;
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (maps, key_bytes) = ([1, 2, 7, 90][seed as usize % 4], random.usize(12..40));
        let mut run = |map: usize| {
            let mut run = Vec::from_iter((0..random.usize(..120_000 / maps)).map(|number| {
                let padding = if random.u16(..20_000) == 0 { 100_000 } else { 100 };
                let value = format!("{map}/{number}{}", " ".repeat(padding));
                (Keys::Caseless.random(&mut random, key_bytes), value.into_bytes())
            }));
            run.sort_by_cached_key(|(key, _)| key.to_ascii_lowercase());
            run
        };
        let runs = Vec::from_iter((0..maps).map(&mut run));
        let job = Job::in_foreign_order(Arc::new(Caseless(Calls::new()))).merge_factor(3);
        let (records, groups) = reduce(&small_node(1 + seed as usize % 3), &job, &runs);
        let expected = Keys::Caseless.merge(&runs).into_iter().map(|(pair, _)| pair);
        assert!(records.unwrap().into_iter().eq(expected), "seed {seed}");
        passes += groups.control().progress().merges.disk_to_disk;
    }
    assert!(passes > 0);
}

#[test]
fn a_call_carries_many_records() {
    let run =
        |map| (0..50_000).map(move |key| (format!("{key:08}{map}").into_bytes(), vec![0; 20]));
    let source = |map| {
        let (bytes, entry) = segment(&Vec::from_iter(run(map)), Codec::None);
        Source::bytes(bytes, entry.raw_bytes)
    };
    let (calls, node) = (Calls::new(), Node::builder().memory(256 << 20).start().unwrap());
    let job = Job::in_foreign_order(Arc::new(Caseless(Arc::clone(&calls))));
    assert_eq!(drain(&mut node.merge(&job, (0..8).map(source)).unwrap()).unwrap().len(), 400_000);
    assert!(calls.1.load(Relaxed) < 400_000 / 40, "{:?} calls", calls.1);
}

#[test]
fn an_input_that_breaks_a_foreign_order_is_named() {
    let run =
        |keys: &[&str]| Vec::from_iter(keys.iter().map(|key| (key.as_bytes().into(), vec![])));
    let job = Job::in_foreign_order(Arc::new(Caseless(Calls::new())));
    let runs = [run(&["a", "Z"]), run(&["b", "D", "c", "e"])];
    let error = reduce(&small_node(2), &job, &runs).0.unwrap_err();
    assert!(matches!(error, Error::Unsorted { map: 1, .. }), "{error}");
}

/// Adds up values of eight bytes.
struct Sums {
    calls: Arc<Calls>,
    input: Vec<u8>,
    output: VecDeque<u8>,
}

impl ForeignCombiner for Sums {
    fn write(&mut self, records: &[u8]) -> Result<bool, BoxError> {
        self.input.extend(records);
        Ok(self.input.len() > 200_000)
    }

    fn combine(&mut self) -> Result<(), BoxError> {
        self.calls.count();
        let (input, mut sums) = (std::mem::take(&mut self.input), Vec::<(&[u8], u64)>::new());
        let mut records = &input[..];
        while let Some(lengths) = numbers(&mut records) {
            let [key, value] = lengths.map(|len| records.split_off(..len).unwrap());
            let value = u64::from_le_bytes(value.try_into()?);
            match sums.last_mut() {
                Some((last, sum)) if *last == key => *sum += value,
                _ => sums.push((key, value)),
            }
        }
        for (key, sum) in sums {
            let mut header = Vec::new();
            ifile::encode_header(key.len(), 8, &mut header);
            self.output.extend([&header, key, &sum.to_le_bytes()].concat());
        }
        Ok(())
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, BoxError> {
        Ok(std::io::Read::read(&mut self.output, into)?)
    }
}

fn totals(records: impl IntoIterator<Item = Pair>) -> BTreeMap<Vec<u8>, (u64, usize)> {
    records.into_iter().fold(BTreeMap::new(), |mut totals, (key, value)| {
        let total: &mut (u64, usize) = totals.entry(key).or_default();
        *total = (
            total.0 + u64::from_le_bytes(value[..8].try_into().unwrap()),
            total.1 + value.len() - 8,
        );
        totals
    })
}

#[test]
fn a_foreign_combiner_shrinks_spills_in_any_order_and_large_records_pass_it_by() {
    let run = |map: u64| {
        Vec::from_iter((0..3000).map(|number: u64| {
            let mut value = (map * number).to_le_bytes().to_vec();
            value.resize(
                if number == 1500 && map % 50 == 7 { 20_000 * (1 + map as usize / 50) } else { 8 },
                0,
            );
            (format!("\x06{:06}", number / 3).into_bytes(), value)
        }))
    };
    let (runs, dir) = (Vec::from_iter((0..200).map(run)), temp_dir());
    let sources = || {
        runs.iter().enumerate().map(|(map, run)| {
            let path = dir.path().join(map.to_string());
            Source::file_range(&path, write_segment(&path, run, Codec::None))
        })
    };
    let fields = Order::key_fields(KeyFields::parse("-k1,1n", b"\t").unwrap());
    let foreign = Job::in_foreign_order(Arc::new(Caseless(Calls::new())));
    for job in [Job::new(Order::raw()), Job::new(fields), foreign] {
        let sums = Sums { calls: Calls::new(), input: Vec::new(), output: VecDeque::new() };
        let node = small_node(2);
        let records =
            drain(&mut node.merge(&job.foreign_combiner(sums), sources()).unwrap()).unwrap();
        assert!(records.is_sorted_by_key(|((key, _), _)| key));
        assert!(records.len() < 300_000);
        assert_eq!(totals(records.into_iter().map(|(pair, _)| pair)), totals(runs.concat()));
        assert!((1..2 << 20).contains(&node.snapshot().scratch.written_bytes));
    }
}

#[test]
fn a_sort_refuses_a_foreign_order() {
    let job = Job::in_foreign_order(Arc::new(Caseless(Calls::new())));
    assert!(matches!(small_node(1).sort(&job), Err(Error::Invalid(_))));
}
