//! The whole pipeline against concatenate-and-stable-sort, at sizes that cross every boundary.

use std::convert::Infallible;

use ringmerge::format::Codec;
use ringmerge::report::Backend;
use ringmerge::{Inputs, IoMode, Job, Node, Snapshot, Source};

use crate::support::{Keys, Pair, drain, segment, temp_dir, write_segment};

const KEY_BYTES_MAX: usize = 600;

/// `RINGMERGE_SEEDS=7..8` replays one seed.
fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("RINGMERGE_SEEDS").unwrap_or("0..120".into());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

fn random_runs(random: &mut fastrand::Rng, keys: Keys, memory_bytes: usize) -> Vec<Vec<Pair>> {
    let maps = [0, 1, 3, 20, 90, 400][random.usize(..6)];
    let total_bytes = [memory_bytes / 50, memory_bytes / 2, memory_bytes * 3][random.usize(..3)];
    let long_share = [0.0, 0.002, 0.2][random.usize(..3)];
    let run = |_| {
        let (mut left_bytes, mut run) =
            ((total_bytes / maps * [0, 1, 1, 1, 5][random.usize(..5)] / 2) as isize, Vec::new());
        while left_bytes > 0 {
            let value_bytes = if random.f64() < long_share {
                random.usize(8..memory_bytes / 8 - KEY_BYTES_MAX)
            } else {
                random.usize(8..150)
            };
            let mut value = vec![random.u8(..); value_bytes];
            value[..8].copy_from_slice(&random.u64(..1 << 32).to_be_bytes());
            let key = keys.random(random, KEY_BYTES_MAX);
            left_bytes -= (key.len() + value.len()) as isize;
            run.push((key, value));
        }
        run.sort_by(|a, b| keys.compare(&a.0, &b.0));
        run
    };
    (0..maps).map(run).collect()
}

fn give(
    inputs: &Inputs,
    map: u32,
    run: &[Pair],
    codec: Codec,
    way: usize,
    dir: &std::path::Path,
) -> ringmerge::Result<()> {
    match way {
        0 => {
            let mut writer = inputs.writer(map)?;
            run.iter().try_for_each(|(key, value)| writer.push(key, value))?;
            writer.finish()
        }
        1 => {
            let (bytes, entry) = segment(run, codec);
            inputs.add(map, Source::bytes(bytes, entry.raw_bytes))
        }
        2 => {
            let (bytes, entry) = segment(run, codec);
            inputs.read_from(map, &bytes[..], entry.into())
        }
        _ => {
            let path = dir.join(map.to_string());
            inputs.add(map, Source::file_range(&path, write_segment(&path, run, codec)))
        }
    }
}

fn count(value: &[u8]) -> u64 {
    u64::from_be_bytes(value[..8].try_into().unwrap())
}

fn sums(records: &[(Pair, bool)]) -> Vec<u64> {
    records
        .chunk_by(|_, next| !next.1)
        .map(|group| group.iter().map(|((_, value), _)| count(value)).sum())
        .collect()
}

fn check(seed: u64, io: IoMode) -> Snapshot {
    let random = &mut fastrand::Rng::with_seed(seed);
    let keys = Keys::ALL[random.usize(..Keys::ALL.len())];
    let codec = [Codec::None, Codec::None, Codec::None, Codec::Snappy, Codec::Lz4, Codec::Zlib]
        [random.usize(..6)];
    let (page_bytes, memory_bytes) = if codec == Codec::None {
        (4 << 10, random.usize(200..900) << 10)
    } else {
        (8 << 10, 2 << 20)
    };
    let runs = random_runs(random, keys, memory_bytes);

    let dirs = [temp_dir(), temp_dir()];
    let mut node = Node::builder()
        .memory(memory_bytes as u64)
        .page_bytes(page_bytes)
        .max_key_bytes(KEY_BYTES_MAX as u64);
    for dir in &dirs[..random.usize(1..=2)] {
        node = node.scratch_dir(dir.path());
    }
    let node = node
        .concurrent_reduces(1)
        .threads([1, 2, 3, 16][random.usize(..4)])
        .io(io)
        .sqpoll(seed.is_multiple_of(10))
        .start()
        .unwrap();
    let mut job =
        Job::new(keys.order()).codec(codec).merge_factor([2, 3, 7, 1000][random.usize(..4)]);
    let combines = random.usize(..4) == 0;
    if combines {
        job = job.combiner(|records, out| {
            out.emit(
                records[0].key,
                &records.iter().map(|record| count(record.value)).sum::<u64>().to_be_bytes(),
            );
            Ok::<(), Infallible>(())
        });
    }

    let (inputs, mut groups) = node.reduce(&job, runs.len() as u32).unwrap();
    let mut arrivals: Vec<_> = (0..).zip(&runs).collect();
    random.shuffle(&mut arrivals);
    let one_way = random.bool().then(|| random.usize(..5));
    for (map, run) in arrivals {
        let given =
            give(&inputs, map, run, codec, one_way.unwrap_or(random.usize(..5)), dirs[0].path());
        given.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
    let (actual, expected) = (
        drain(&mut groups).unwrap_or_else(|error| panic!("seed {seed}: {error}")),
        keys.merge(&runs),
    );
    assert!(
        if combines { sums(&actual) == sums(&expected) } else { actual == expected },
        "seed {seed} gives a wrong result"
    );
    node.snapshot()
}

fn check_all(io: IoMode) -> Vec<Snapshot> {
    let snapshots: Vec<_> = seeds().map(|seed| check(seed, io)).collect();
    if snapshots.len() > 100 {
        let ran = |merges: fn(&Snapshot) -> u64| {
            snapshots.iter().filter(|snapshot| merges(snapshot) > 0).count()
        };
        assert!(
            ran(|s| s.merges.memory_to_memory) > 3
                && ran(|s| s.merges.memory_to_disk) > 3
                && ran(|s| s.merges.disk_to_disk) > 3
        );
    }
    snapshots
}

#[test]
fn equals_a_stable_sort_on_the_fast_path() {
    if let Some(snapshot) =
        check_all(IoMode::Auto).iter().find(|snapshot| !snapshot.io.fallbacks.is_empty())
    {
        crate::ring::refused(&snapshot.io.fallbacks[0]);
    }
}

#[test]
fn equals_a_stable_sort_on_the_fallback() {
    assert!(
        check_all(IoMode::Sync)
            .iter()
            .all(|snapshot| snapshot.io.backend == Backend::Sync && !snapshot.io.direct)
    );
}
