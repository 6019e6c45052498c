//! Counts words: maps on the caller's threads, a combiner, and a reducer that sums.
//!
//! The node is given far less memory than the maps emit, so it spills, and the combiner shrinks
//! what it spills.

use std::array::TryFromSliceError;
use std::collections::BTreeMap;
use std::error::Error;

use ringmerge::{Inputs, Job, Node, Order};

const MAPS: u32 = 600;
const WORDS_PER_MAP: usize = 1500;

/// One map's input: random words, of which a few are common and most are rare.
fn split(map: u32) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(map.into());
    let word = |_| {
        let vocabulary = 1 << random.u32(..12);
        format!("word{}", random.u32(..vocabulary))
    };
    (0..WORDS_PER_MAP).map(word).collect()
}

/// Emits a count of one for each word, in key order.
fn run_map(inputs: &Inputs, map: u32) -> ringmerge::Result<()> {
    let mut words = split(map);
    words.sort_unstable();
    let mut writer = inputs.writer(map)?;
    for word in words {
        writer.push(word.as_bytes(), &1u64.to_be_bytes())?;
    }
    writer.finish()
}

fn count(value: &[u8]) -> Result<u64, TryFromSliceError> {
    value.try_into().map(u64::from_be_bytes)
}

fn main() -> Result<(), Box<dyn Error>> {
    let node = Node::builder().memory(16 << 20).start()?;
    let job = Job::new(Order::raw()).combiner(|records, out| {
        let counts = records.iter().map(|record| count(record.value));
        let sum: u64 = counts.sum::<Result<_, _>>()?;
        out.emit(records[0].key, &sum.to_be_bytes());
        Ok::<(), TryFromSliceError>(())
    });

    let (inputs, mut groups) = node.reduce(&job, MAPS)?;
    std::thread::scope(|scope| {
        let run_from = |first| (first..MAPS).step_by(2).try_for_each(|map| run_map(&inputs, map));
        let odd = scope.spawn(move || run_from(1));
        run_from(0).and(odd.join().expect("a map does not panic"))
    })?;

    let mut counts = Vec::new();
    while let Some(mut group) = groups.next_group()? {
        let mut sum = 0;
        while let Some(record) = group.next_record()? {
            sum += count(record.value)?;
        }
        counts.push((String::from_utf8(group.key().to_vec())?, sum));
    }

    let mut expected = BTreeMap::new();
    for word in (0..MAPS).flat_map(split) {
        *expected.entry(word).or_default() += 1;
    }
    assert_eq!(counts, Vec::from_iter(expected));

    let progress = groups.control().progress();
    assert!(progress.combine_output_records < progress.combine_input_records);
    println!(
        "{} distinct words; the combiner turned {} records into {}",
        counts.len(),
        progress.combine_input_records,
        progress.combine_output_records
    );
    Ok(())
}
