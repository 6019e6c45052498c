//! Runs of records with one key, which the final merge carries as one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ringmerge::format::Codec;
use ringmerge::{Error, Groups, Job, Node, Record, Source};

use crate::series::{MIB, small_node};
use crate::support::{Keys, Pair, drain, segment};

/// Runs of every length up to a hundred. Mostly their values are of one size, some too long to fold.
fn maps(keys: Keys, random: &mut fastrand::Rng) -> Vec<Vec<Pair>> {
    let map = |_| {
        let mut records = Vec::new();
        for _ in 0..40 {
            let (key, len) = (keys.random(random, 40), [0, 4, 4, 230, 260][random.usize(..5)]);
            for _ in 0..=random.usize(..100) >> random.u32(..6) {
                let mut value = vec![0; len + usize::from(random.u8(..20) == 0)];
                random.fill(&mut value);
                records.push((key.clone(), value));
            }
        }
        records.sort_by(|a, b| keys.compare(&a.0, &b.0));
        records
    };
    (0..12).map(map).collect()
}

/// Small pages cut the runs anywhere. A node of several threads merges several slabs at once.
fn nodes() -> [Node; 2] {
    [1, 3].map(|threads| {
        let node = small_node().memory(64 * MIB).concurrent_reduces(1).page_bytes(4096);
        node.threads(threads).start().unwrap()
    })
}

fn start(node: &Node, job: &Job, maps: &[Vec<Pair>]) -> Groups {
    let (inputs, groups) = node.reduce(job, maps.len() as u32).unwrap();
    for (map, records) in (0..).zip(maps) {
        let (bytes, entry) = segment(records, Codec::None);
        match map % 2 {
            0 => inputs.add(map, Source::bytes(bytes, entry.raw_bytes)),
            _ => inputs.read_from(map, &bytes[..], entry.into()),
        }
        .unwrap();
    }
    groups
}

fn owned(record: Record<'_>) -> (Pair, bool) {
    ((record.key.to_vec(), record.value.to_vec()), record.starts_group)
}

#[test]
fn every_way_of_reading_gives_each_record_once() {
    let random = &mut fastrand::Rng::with_seed(1);
    for (node, keys) in nodes().iter().flat_map(|node| Keys::ALL.map(|keys| (node, keys))) {
        let (job, maps) = (Job::new(keys.order()), maps(keys, random));
        let expected = keys.merge(&maps);
        assert!(drain(&mut start(node, &job, &maps)).unwrap() == expected, "{keys:?}");

        for switch_at in [0, 1, 2, 3, 500, 501, expected.len()] {
            let mut groups = start(node, &job, &maps);
            let control = groups.control();
            let first = |_| owned(groups.next_record().unwrap().unwrap());
            let mut records: Vec<_> = (0..switch_at).map(first).collect();
            let rest = groups.try_for_each(|record| {
                records.push(owned(record));
                Ok::<_, Error>(())
            });
            assert!(rest.is_ok() && records == expected, "{keys:?} from {switch_at}");

            let progress = control.progress();
            let starts = expected.iter().filter(|(_, starts_group)| *starts_group).count();
            let bytes = expected.iter().map(|((key, value), _)| key.len() + value.len()).sum();
            assert_eq!(
                [progress.records, progress.groups, progress.record_bytes],
                [expected.len(), starts, bytes].map(|count| count as u64)
            );
        }

        let mut groups = start(node, &job, &maps);
        for expected in expected.chunk_by(|_, (_, starts_group)| !starts_group) {
            let mut group = groups.next_group().unwrap().unwrap();
            for index in 0..random.usize(..expected.len() + 2) {
                assert_eq!(group.next_record().unwrap().map(owned).as_ref(), expected.get(index));
            }
            assert_eq!(group.key(), expected[0].0.0);
        }
        assert!(groups.next_group().unwrap().is_none());
    }
}

#[test]
fn a_grouping_is_asked_about_equal_keys_too() {
    let maps = maps(Keys::Int, &mut fastrand::Rng::with_seed(2));
    for node in nodes() {
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&calls);
        let job = Job::new(Keys::Int.order()).grouping(move |_, _| {
            counted.fetch_add(1, Relaxed);
            false
        });
        let records = drain(&mut start(&node, &job, &maps)).unwrap();
        assert!(records.iter().all(|(_, starts_group)| *starts_group));
        assert_eq!(calls.load(Relaxed) + 1, maps.concat().len());
    }
}

#[test]
fn the_reducers_own_error_ends_the_reduce() {
    let (node, maps) = (&nodes()[1], maps(Keys::Int, &mut fastrand::Rng::with_seed(3)));
    let groups = start(node, &Job::new(Keys::Int.order()), &maps);
    let (control, mut calls) = (groups.control(), 0);
    let outcome = groups.try_for_each(|_| {
        calls += 1;
        Err(Box::<dyn std::error::Error>::from("enough"))
    });
    assert_eq!((outcome.unwrap_err().to_string(), calls), ("enough".into(), 1));
    assert!(control.is_cancelled());
}
