//! The caller's own inputs are merged as they are pulled, and reduced on every core.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use futures_lite::future::{block_on, poll_once};
use futures_lite::{StreamExt, stream};
use ringmerge::{Bytes, Error, Groups, Job, Node, Order, Source};

use crate::series::{MIB, Series, assert_emptied, small_node};
use crate::support::{Keys, Pair, drain};

fn merge(node: &Node, sources: impl IntoIterator<Item = Source>) -> Groups {
    node.merge(&Job::new(Order::raw()), sources).unwrap()
}

fn sources_of(series: Series) -> impl Iterator<Item = Source> {
    (0..series.maps).map(move |map| Source::records(series.numbers(map).map(Series::record)))
}

/// Sorted runs with repeated keys, and some values that are longer than a page.
fn random_runs(random: &mut fastrand::Rng, keys: Keys) -> Vec<Vec<Pair>> {
    let run = |_| {
        let records = [0, 3, 3000][random.usize(..3)];
        let value = |random: &mut fastrand::Rng| {
            vec![random.u8(..); if random.u16(..500) == 0 { 150_000 } else { random.usize(..200) }]
        };
        let mut run =
            Vec::from_iter((0..records).map(|_| (keys.random(random, 100), value(random))));
        run.sort_by(|a, b| keys.compare(&a.0, &b.0));
        run
    };
    (0..7).map(run).collect()
}

fn any_source(kind: usize, run: Vec<Pair>) -> Source {
    match kind % 3 {
        0 => Source::records(run),
        1 => Source::stream(stream::iter(run).map(Ok::<_, Infallible>)),
        _ => Source::from_fn(async move |mut out| {
            for (key, value) in run {
                let block = Bytes::from([b"head", &value[..]].concat());
                out.push_shared(
                    &key,
                    if value.len() % 50 == 0 { &value } else { &block[4..] },
                    &block,
                )
                .await;
            }
            io::Result::Ok(())
        }),
    }
}

#[test]
fn every_kind_of_source_gives_the_stable_merge_and_each_fold_has_whole_groups() {
    let (node, mut random) =
        (small_node().scratch_limit(0).start().unwrap(), fastrand::Rng::with_seed(1));
    for keys in Keys::ALL {
        let runs = random_runs(&mut random, keys);
        let start = || {
            let sources = runs.iter().enumerate().map(|(kind, run)| any_source(kind, run.clone()));
            node.merge(&Job::new(keys.order()), sources).unwrap()
        };
        let expected = keys.merge(&runs);
        assert!(drain(&mut start()).unwrap() == expected, "{keys:?}");

        let folds = start().fold_ranges(Vec::new, |fold, record| {
            fold.push(((record.key.to_vec(), record.value.to_vec()), record.starts_group));
            Ok::<_, Error>(())
        });
        let folds = Vec::from_iter(folds.map(Result::unwrap));
        assert!(folds.iter().all(|fold| fold[0].1) && folds.concat() == expected, "{keys:?}");
    }
    assert_emptied(&node);
}

#[test]
fn sources_far_larger_than_the_memory_need_no_scratch_and_are_folded_on_the_nodes_threads() {
    let node = small_node().scratch_limit(0).start().unwrap();
    let series = Series::of(32, 4000);
    series.check(&mut merge(&node, sources_of(series))).unwrap();

    let first_thread = || (thread::current().id(), 0);
    let folds = merge(&node, sources_of(series)).fold_ranges(first_thread, |(_, records), _| {
        *records += 1;
        Ok::<_, Error>(())
    });
    let (threads, records): (HashSet<_>, Vec<u64>) = folds.map(Result::unwrap).unzip();
    assert!(records.len() > 10 && records.iter().sum::<u64>() == series.records());
    assert!(!threads.contains(&thread::current().id()));
}

#[test]
fn ranges_have_about_the_size_that_is_asked_for() {
    let (node, job) = (
        small_node().memory(256 * MIB).start().unwrap(),
        Job::new(Order::raw()).range_bytes(8 * MIB),
    );
    let groups = node.merge(&job, sources_of(Series::of(8, 10_000))).unwrap();
    let sizes = groups.fold_ranges(
        || 0,
        |bytes, record| {
            *bytes += record.value.len() as u64;
            Ok::<_, Error>(())
        },
    );
    let mut sizes = Vec::from_iter(sizes.map(Result::unwrap));
    sizes.pop();
    assert!(
        sizes.len() > 7 && sizes.iter().all(|bytes| (3 * MIB..9 * MIB).contains(bytes)),
        "{sizes:?}"
    );
}

#[test]
fn more_sources_than_the_memory_has_buffers_for_go_through_scratch() {
    let (node, series) = (small_node().start().unwrap(), Series::of(500, 40));
    series.check(&mut merge(&node, sources_of(series))).unwrap();
    assert!(node.snapshot().scratch.written_bytes > 0);
}

#[test]
fn one_producer_can_feed_more_streams_than_the_memory_has_buffers_for() {
    let (node, series) = (small_node().start().unwrap(), Series::of(100, 300));
    let (senders, receivers): (Vec<_>, Vec<_>) =
        (0..series.maps).map(|_| async_channel::bounded(4)).unzip();
    thread::spawn(move || {
        let deal = |(number, to): (u64, &async_channel::Sender<_>)| {
            to.send_blocking(Series::record(number)).unwrap()
        };
        (0..series.records()).zip(senders.iter().cycle()).for_each(deal);
    });
    let streams = receivers.into_iter().map(|records| Source::stream(records.map(io::Result::Ok)));
    series.check(&mut merge(&node, streams)).unwrap();
}

#[test]
fn reduces_that_feed_another_finish_or_fail_and_never_hang() {
    let node = small_node().memory(64 * MIB).start().unwrap();
    let tree = |branches: u32, blocks: bool| {
        let series = Series::of(2 * branches, 300);
        let mut leaves = sources_of(series);
        let branch = |_| {
            let mut inner = merge(&node, leaves.by_ref().take(2));
            Source::from_fn(async move |mut out| {
                while let Some(record) =
                    if blocks { inner.next_record()? } else { inner.next_record_async().await? }
                {
                    out.push(record.key, record.value).await;
                }
                Ok::<_, Error>(())
            })
        };
        let outcome = series.check(&mut merge(&node, (0..branches).map(branch)));
        assert_emptied(&node);
        outcome.map_err(|error| error.downcast().unwrap_or_else(|own| own))
    };
    tree(20, false).unwrap();
    assert!(matches!(tree(100, false), Err(Error::Full)));
    assert!(matches!(tree(2, true), Err(Error::Invalid(_))));
}

#[test]
fn an_endless_source_is_pulled_only_as_it_is_needed() {
    let (node, pulled) = (small_node().start().unwrap(), Arc::new(AtomicU64::new(0)));
    let counter = Arc::clone(&pulled);
    let endless = std::iter::repeat_with(move || Series::record(counter.fetch_add(1, Relaxed)));
    let mut groups = merge(&node, [Source::records(endless)]);
    thread::sleep(Duration::from_millis(50));
    assert_eq!(pulled.load(Relaxed), 0);
    for number in 0..50_000u64 {
        assert_eq!(groups.next_record().unwrap().unwrap().key, number.to_be_bytes());
        assert!(pulled.load(Relaxed) < number + 16 * MIB / 1000);
    }
    drop(groups);
    assert_emptied(&node);
    crate::series::eventually(|| Arc::strong_count(&pulled) == 1);
}

#[test]
fn a_record_comes_as_soon_as_each_stream_has_one() {
    let node = small_node().start().unwrap();
    let [(odd, odds), (even, evens)] = [(); 2].map(|()| async_channel::unbounded::<[u8; 1]>());
    let source = |keys: async_channel::Receiver<_>| {
        Source::stream(keys.map(|key| io::Result::Ok((key, []))))
    };
    let mut groups = merge(&node, [odds, evens].map(source));
    even.try_send([0]).unwrap();
    assert!(block_on(poll_once(groups.next_record_async())).is_none());
    for key in 1..100 {
        [&even, &odd][usize::from(key % 2)].try_send([key]).unwrap();
        assert_eq!(groups.next_record().unwrap().unwrap().key, [key - 1]);
    }
    drop((odd, even));
    assert_eq!(drain(&mut groups).unwrap().len(), 1);
}

#[tokio::test]
async fn a_stream_can_use_the_readers_runtime() {
    let node = small_node().start().unwrap();
    let ticks = stream::iter(0..5u8).then(|key| async move {
        tokio::time::sleep(Duration::from_millis(1)).await;
        io::Result::Ok(([key / 2], [key]))
    });
    let (mut groups, mut values) = (merge(&node, [Source::stream(ticks)]), Vec::new());
    while let Some(mut group) = groups.next_group_async().await.unwrap() {
        values.push(Vec::new());
        while let Some(record) = group.next_record_async().await.unwrap() {
            values.last_mut().unwrap().push(record.value[0]);
        }
    }
    assert_eq!(values, [vec![0, 1], vec![2, 3], vec![4]]);
}

#[test]
fn shared_values_are_lent_where_they_are_and_few_blocks_are_held() {
    struct Block(Vec<u8>, Arc<()>);
    impl AsRef<[u8]> for Block {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let (node, alive, (made, addresses)) =
        (small_node().start().unwrap(), Arc::new(()), mpsc::channel());
    let token = Arc::downgrade(&alive);
    let source = Source::from_fn(async move |mut out| {
        for number in 0..3000u32 {
            let block = Block(vec![1; 50_000], token.upgrade().unwrap());
            assert!(Arc::strong_count(&block.1) < 16 * MIB as usize / 50_000);
            let block = Bytes::from_owner(block);
            made.send(block[10..].as_ptr().addr()).unwrap();
            out.push_shared(&number.to_be_bytes(), &block[10..], &block).await;
        }
        io::Result::Ok(())
    });
    let (mut groups, mut copied) = (merge(&node, [source]), 0);
    while let Some(record) = groups.next_record().unwrap() {
        assert_eq!(record.value.len(), 49_990);
        copied += u32::from(record.value.as_ptr().addr() != addresses.recv().unwrap());
    }
    assert_eq!((copied, groups.control().progress().record_bytes), (1, 3000 * 49_994));
}

#[test]
fn the_callers_error_comes_back_as_its_own_type() {
    #[derive(Debug, PartialEq, thiserror::Error)]
    enum Ours {
        #[error("bad block {0}")]
        BadBlock(u64),
        #[error("{0}")]
        Engine(String),
    }
    impl From<Error> for Ours {
        fn from(error: Error) -> Self {
            error.downcast().unwrap_or_else(|other| Self::Engine(other.to_string()))
        }
    }
    let node = small_node().start().unwrap();
    for good in [0, 1, 5000] {
        let records = move || {
            (0..)
                .map(move |n| if n < good { Ok(Series::record(n)) } else { Err(Ours::BadBlock(n)) })
        };
        for source in [Source::try_records(records()), Source::stream(stream::iter(records()))] {
            let error =
                drain(&mut merge(&node, [Source::records([([0], [0])]), source])).unwrap_err();
            assert_eq!(error.to_string(), format!("input 1: bad block {good}"));
            assert_eq!(Ours::from(error), Ours::BadBlock(good));
        }
    }
    let mut folds = merge(&node, sources_of(Series::SPILLING))
        .fold_ranges(|| (), |(), _| Err(Ours::BadBlock(7)));
    assert_eq!((folds.next(), folds.next()), (Some(Err(Ours::BadBlock(7))), None));

    let unsorted = merge(&node, [Source::records([("b", ""), ("a", "")])]);
    let message =
        r#"input 0 is not sorted: "b" comes before "a"; check that it is in the job's order"#;
    assert_eq!(unsorted.try_for_each(|_| Ok(())), Err(Ours::Engine(message.into())));
    assert_emptied(&node);
}

#[test]
fn a_push_that_is_dropped_half_done_is_never_a_short_input() {
    let node = small_node().start().unwrap();
    let source = Source::from_fn(async |mut out| {
        out.push(b"a", b"").await;
        assert!(poll_once(out.push(b"b", &[0; 100_000])).await.is_none());
        io::Result::Ok(())
    });
    assert!(matches!(drain(&mut merge(&node, [source])), Err(Error::Abandoned { map: 0 })));
}
