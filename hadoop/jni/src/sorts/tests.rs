//! Uses both slots as a map with a combiner does, in far less memory than its records take.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use ringmerge::Order;
use ringmerge::foreign::{ForeignOrder, Tournament};
use ringmerge::format::ifile::{self, Parsed};

use super::*;

/// Stands in for a job's comparator.
struct ByteOrder;

impl ForeignOrder for ByteOrder {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        a.cmp(b)
    }

    fn tournament(&self, inputs: usize, _: usize) -> Box<dyn Tournament> {
        Box::new(Pending(vec![None; inputs]))
    }
}

/// Each input's pending keys and their ranks, once it has been given any.
struct Pending(Vec<Option<VecDeque<(u64, u32)>>>);

impl Tournament for Pending {
    fn play(&mut self, input: usize, keys: &[u8], winners: &mut Vec<i32>) {
        let parse = |key: &[u8; 16]| {
            let rank = u32::from_le_bytes(key[4..8].try_into().unwrap());
            (u64::from_be_bytes(key[8..].try_into().unwrap()), rank)
        };
        self.0[input] = Some(keys.as_chunks().0.iter().map(parse).collect());
        let inputs = self.0.iter_mut().map(Option::as_mut).collect::<Option<Vec<_>>>();
        let mut inputs = inputs.unwrap_or_default();
        while let Some((_, input)) =
            (0..inputs.len()).filter_map(|input| Some((inputs[input].front()?, input))).min()
        {
            inputs[input].pop_front();
            winners.push(input as i32);
            if inputs[input].is_empty() {
                break;
            }
        }
    }
}

/// Pushes a batch of sorted keys, each with the partition 0 in its upper half.
fn push(sorts: &mut Sorts, slot: usize, keys: &[u32]) {
    let mut batch = Vec::new();
    for &key in keys {
        let value_bytes = key % 2000;
        batch.extend([8, value_bytes].map(u32::to_le_bytes).as_flattened());
        batch.extend(u64::from(key).to_be_bytes());
        batch.resize(batch.len() + value_bytes as usize, 0);
    }
    let fill = |bytes: &mut [u8]| {
        bytes.copy_from_slice(&batch);
        Ok(())
    };
    sorts.push(slot, batch.len(), fill).unwrap();
}

/// Reads `slot` to its end. Unless `is_last`, pushes what it reads to the other slot.
fn combine(sorts: &mut Sorts, slot: usize, is_last: bool) -> Vec<u32> {
    let (mut keys, mut pushed) = (Vec::new(), 0);
    loop {
        let mut bytes = match sorts.read(slot, Duration::from_secs(1)).unwrap() {
            Read::Batch { bytes, .. } => bytes,
            Read::NotYet => continue,
            Read::End => &[],
        };
        let has_ended = bytes.is_empty();
        while let Parsed::Record(header) = ifile::parse_header(bytes).unwrap() {
            let (key, rest) = bytes[header.header_bytes..].split_first_chunk().unwrap();
            keys.push(u32::from_be_bytes(*key));
            bytes = &rest[header.value_bytes..];
        }
        if !is_last && keys.len() - pushed > if has_ended { 0 } else { 1000 } {
            push(sorts, 1 - slot, &keys[pushed..]);
            pushed = keys.len();
        }
        if has_ended {
            return keys;
        }
    }
}

fn sort_a_map(seed: u64, is_order_foreign: bool) {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let node = Node::builder().memory(16 << 20).threads(rng.usize(1..4)).concurrent_reduces(2);
    let job = match is_order_foreign {
        true => Job::in_foreign_order(Arc::new(ByteOrder)),
        false => Job::new(Order::raw()),
    };
    let keys = KeyForm::FOREIGN;
    let sorts = &mut Sorts::start(SortSettings { node, job, keys, is_order_foreign }).unwrap();
    let mut expected = Vec::new();
    for _ in 0..3 {
        for _ in 0..rng.usize(1..20) {
            let mut keys = Vec::from_iter((0..1000).map(|_| rng.u32(..)));
            keys.sort_unstable();
            push(sorts, 0, &keys);
            expected.extend(keys);
        }
        combine(sorts, 0, false);
    }
    combine(sorts, 1, false);
    expected.sort_unstable();
    assert!(combine(sorts, 0, true) == expected, "seed {seed}");
}

#[test]
fn neither_slot_waits_for_ever_for_memory_that_the_other_holds() {
    let seeds = std::env::var("RINGMERGE_SEEDS").unwrap_or("0..24".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let (done, outcome) = mpsc::channel();
        std::thread::spawn(move || {
            sort_a_map(seed, seed % 3 > 0);
            done.send(())
        });
        assert_eq!(outcome.recv_timeout(Duration::from_secs(60)), Ok(()), "seed {seed}");
    }
}
