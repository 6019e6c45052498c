//! The sorter, and reduces whose maps are counted late.

use std::convert::Infallible;

use fastrand::Rng;
use ringmerge::{Error, Groups, Job, Node, Order};

use crate::support::{Keys, Pair, drain, temp_dir};

const MIB: u64 = 1 << 20;

fn small_node(threads: usize) -> Node {
    let builder =
        Node::builder().memory(MIB).page_bytes(4096).max_key_bytes(512).concurrent_reduces(1);
    builder.threads(threads).scratch_dir(temp_dir().path().parent().unwrap()).start().unwrap()
}

fn random_pairs(keys: Keys, random: &mut Rng, count: usize) -> Vec<Pair> {
    let pair = |number: usize| {
        let padding =
            if random.u16(..500) == 0 { random.usize(..100_000) } else { random.usize(..9) };
        (keys.random(random, 200), [&number.to_be_bytes()[..], &vec![7; padding]].concat())
    };
    (0..count).map(pair).collect()
}

fn sort(node: &Node, job: &Job, pairs: &[Pair]) -> Groups {
    let mut sorter = node.sort(job).unwrap();
    pairs.iter().for_each(|(key, value)| sorter.push(key, value).unwrap());
    sorter.finish().unwrap()
}

#[test]
fn every_order_gives_a_stable_sort_in_memory_and_beyond_it() {
    let (random, nodes) = (
        &mut Rng::with_seed(1),
        [small_node(3), Node::builder().memory(256 * MIB).start().unwrap()],
    );
    for keys in Keys::ALL {
        for count in [0, 1, 2, 300, 20_000] {
            let pairs = random_pairs(keys, random, count);
            let expected = keys.merge(std::slice::from_ref(&pairs));
            for node in &nodes {
                let found = drain(&mut sort(node, &Job::new(keys.order()), &pairs)).unwrap();
                assert!(found == expected, "{keys:?}, {count}");
            }
        }
    }
    let spilled = nodes.each_ref().map(|node| node.snapshot().scratch.written_bytes > 0);
    assert_eq!(spilled, [true, false]);
}

#[test]
fn equal_keys_come_writer_by_writer_however_the_threads_run() {
    let (random, node) = (&mut Rng::with_seed(2), small_node(4));
    let runs = Vec::from_iter((0..40).map(|_| random_pairs(Keys::Text, random, 1000)));
    let mut sorter = node.sort(&Job::new(Keys::Text.order())).unwrap();
    std::thread::scope(|scope| {
        for run in &runs[1..] {
            let mut writer = sorter.writer().unwrap();
            scope.spawn(move || {
                run.iter().for_each(|(key, value)| writer.push(key, value).unwrap());
                writer.finish().unwrap();
            });
        }
    });
    runs[0].iter().for_each(|(key, value)| sorter.push(key, value).unwrap());
    assert!(drain(&mut sorter.finish().unwrap()).unwrap() == Keys::Text.merge(&runs));
}

#[test]
fn one_thread_can_take_turns_on_more_writers_than_there_are_pages() {
    let node = small_node(2);
    let sorter = node.sort(&Job::new(Order::raw())).unwrap();
    let mut writers = Vec::from_iter((0..1023).map(|_| sorter.writer().unwrap()));
    assert!(matches!(sorter.writer(), Err(Error::Invalid(_))));
    for number in (0..30_000u32).rev() {
        writers[number as usize % 1023].push(&number.to_be_bytes(), &[0; 40]).unwrap();
    }
    writers.into_iter().for_each(|writer| writer.finish().unwrap());
    let keys = drain(&mut sorter.finish().unwrap()).unwrap().into_iter().map(|((key, _), _)| key);
    assert!(keys.eq((0..30_000u32).map(u32::to_be_bytes)));
}

#[test]
fn a_partition_sorts_first_and_ends_groups() {
    let (random, node) = (&mut Rng::with_seed(3), small_node(2));
    for keys in Keys::ALL {
        let partitions =
            [0, 1, 256, u32::MAX].map(|number| (number, random_pairs(keys, random, 3000)));
        let mut sorter =
            node.sort_partitioned(&Job::new(keys.order()).grouping(|_, _| true)).unwrap();
        for at in 0..3000 {
            for (partition, pairs) in partitions.iter().rev() {
                let (key, value) = &pairs[at];
                match at % 2 {
                    0 => sorter.push_to(*partition, key, value),
                    _ => {
                        futures_lite::future::block_on(sorter.push_to_async(*partition, key, value))
                    }
                }
                .unwrap();
            }
        }
        let mut groups = sorter.finish().unwrap();
        for (partition, pairs) in partitions {
            let mut group = groups.next_group().unwrap().unwrap();
            for ((key, value), _) in keys.merge(&[pairs]) {
                let record = group.next_record().unwrap().unwrap();
                assert!(
                    (record.partition, record.key, record.value)
                        == (partition, &key[..], &value[..])
                );
            }
            assert_eq!(group.next_record().unwrap(), None);
        }
        assert!(groups.next_group().unwrap().is_none());
    }
}

#[test]
fn a_combiner_keeps_many_repeats_in_memory() {
    let node = Node::builder().memory(16 * MIB).scratch_limit(0).start().unwrap();
    let number = |bytes: &[u8]| u64::from_be_bytes(bytes.try_into().unwrap());
    let job = Job::new(Order::raw()).combiner(move |records, out| {
        let sum: u64 = records.iter().map(|record| number(record.value)).sum();
        out.emit(records[0].key, &sum.to_be_bytes());
        Ok::<_, Infallible>(())
    });
    let mut sorter = node.sort_partitioned(&job).unwrap();
    (0..1_200_000u32)
        .for_each(|n| sorter.push_to(n % 2, &[(n % 3) as u8; 9], &1u64.to_be_bytes()).unwrap());
    let mut sums = [[0; 3]; 2];
    let add = |record: ringmerge::Record<'_>| {
        sums[record.partition as usize][usize::from(record.key[8])] += number(record.value);
        Ok::<_, Error>(())
    };
    sorter.finish().unwrap().try_for_each(add).unwrap();
    assert_eq!(sums, [[200_000; 3]; 2]);
}

#[test]
fn what_takes_two_thirds_of_the_budget_never_touches_the_disk() {
    let node =
        Node::builder().memory(96 * MIB).concurrent_reduces(1).scratch_limit(0).start().unwrap();
    let mut sorter = node.sort(&Job::new(Order::raw())).unwrap();
    let records = (60 * MIB / 106) as u32;
    (0..records)
        .for_each(|n| sorter.push(&n.wrapping_mul(2_654_435_761).to_be_bytes(), &[0; 96]).unwrap());
    assert_eq!(drain(&mut sorter.finish().unwrap()).unwrap().len(), records as usize);
}

#[test]
fn a_writer_that_is_not_finished_fails_the_sort() {
    let node = small_node(2);
    for is_dropped in [false, true] {
        let sorter = node.sort(&Job::new(Order::raw())).unwrap();
        let mut writer = sorter.writer().unwrap();
        writer.push(b"key", b"value").unwrap();
        let _open = (!is_dropped).then_some(writer);
        assert!(matches!(sorter.finish(), Err(Error::Unfinished { writer: 1 })));
    }
}

#[test]
fn a_record_that_is_refused_leaves_the_sort_running() {
    let node = small_node(2);
    let mut sorter = node.sort(&Job::new(Order::raw())).unwrap();
    assert!(matches!(sorter.push(&[0; 513], b""), Err(Error::KeyTooLarge { .. })));
    assert!(matches!(sorter.push(b"k", &[0; 128 << 10]), Err(Error::RecordTooLarge { .. })));
    assert!(matches!(sorter.push_to(1, b"k", b""), Err(Error::Invalid(_))));
    sorter.push(b"", &[0; 128 << 10]).unwrap();
    assert_eq!(drain(&mut sorter.finish().unwrap()).unwrap().len(), 1);
}

#[test]
fn a_push_returns_the_error_that_has_ended_the_sort() {
    let node = Node::builder().memory(16 * MIB).scratch_limit(0).start().unwrap();
    let mut sorter = node.sort(&Job::new(Order::raw())).unwrap();
    let outcome = (0..1_000_000u32).try_for_each(|n| sorter.push(&n.to_be_bytes(), &[0; 100]));
    assert!(matches!(outcome, Err(Error::ScratchLimit { .. })), "{outcome:?}");

    let mut sorter = node.sort(&Job::new(Keys::Int.order())).unwrap();
    sorter.push(b"five!", b"").unwrap();
    let outcome = sorter.finish().and_then(|mut groups| drain(&mut groups));
    assert!(matches!(outcome, Err(Error::WrongKeyType { .. })), "{outcome:?}");
}

#[test]
fn an_uncounted_reduce_ends_only_with_its_count() {
    let node = small_node(2);
    for count in [Some(3), Some(4), None] {
        let (inputs, mut groups) = node.reduce_uncounted(&Job::new(Order::raw())).unwrap();
        for map in [2, 0, 1] {
            let mut writer = inputs.writer(map).unwrap();
            writer.push(b"key", &[map as u8]).unwrap();
            writer.finish().unwrap();
        }
        assert!(matches!(inputs.set_count(2), Err(Error::Invalid(_))));
        count.into_iter().for_each(|count| inputs.set_count(count).unwrap());
        drop(inputs);
        match (count, drain(&mut groups)) {
            (Some(3), Ok(records)) => {
                assert!(records.iter().map(|((_, value), _)| value[0]).eq(0..3))
            }
            (Some(4), Err(Error::MissingMap { map: 3, missing: 1 }))
            | (None, Err(Error::Uncounted)) => {}
            outcome => panic!("{outcome:?}"),
        }
    }
}
