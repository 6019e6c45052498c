//! One node, many reduces: none starves or stops another.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use ringmerge::report::Phase;
use ringmerge::{Error, IoMode, Job, Node, Order, Source};

use crate::series::{MIB, Series, assert_emptied, eventually, small_node};

#[test]
fn a_reduce_finishes_while_one_has_failed_and_another_is_never_read() {
    for io in [IoMode::Auto, IoMode::Sync] {
        let node = small_node().io(io).concurrent_reduces(3).start().unwrap();
        let series = Series::SPILLING;

        let (inputs, mut unread) = series.start(&node);
        series.push(&inputs, 0..series.maps).unwrap();
        assert!(unread.wait_ready(Duration::MAX).unwrap());

        let (inputs, mut failed) = series.start(&node);
        series.push(&inputs, 1..20).unwrap();
        inputs.add(0, Source::bytes(*b"\xff\xffnope", 2)).unwrap();
        let error = series.check(&mut failed).unwrap_err();
        assert!(matches!(error, Error::Damaged { map: 0, .. }), "{error}");

        series.run(&node).unwrap();
        series.check(&mut unread).unwrap();
        assert!(node.snapshot().memory.peak_bytes <= 16 * MIB);
        assert_emptied(&node);
    }
}

#[test]
fn a_writer_that_stalls_with_all_the_spare_memory_stops_nobody() {
    let node = small_node().start().unwrap();
    let slow = Series::of(1, 20_000);
    let (inputs, mut groups) = slow.start(&node);
    let mut writer = inputs.writer(0).unwrap();
    for (key, value) in slow.numbers(0).map(Series::record) {
        writer.push(&key, &value).unwrap();
    }
    Series::SPILLING.run(&node).unwrap();
    writer.finish().unwrap();
    slow.check(&mut groups).unwrap();
}

#[test]
fn a_lone_reduce_can_use_most_of_the_budget() {
    let node = Node::builder().memory(64 * MIB).scratch_limit(0).start().unwrap();
    Series::of(1, 48 * MIB / 1012).run(&node).unwrap();
}

#[test]
fn the_largest_reduce_spills_for_a_newcomer() {
    let node = small_node().memory(128 * MIB).start().unwrap();
    let (large, modest) = (Series::of(90, 1000), Series::of(25, 1000));
    let (large_inputs, mut large_groups) = large.start(&node);
    large.push(&large_inputs, 0..large.maps).unwrap();
    assert_eq!(node.snapshot().scratch.written_bytes, 0);

    let (inputs, mut groups) = modest.start(&node);
    for map in 0..modest.maps {
        modest.push(&inputs, [map]).unwrap();
        // A newcomer that outruns the other's spill would spill too.
        eventually(|| node.snapshot().memory.used_bytes < 104 * MIB);
    }
    modest.check(&mut groups).unwrap();
    large.check(&mut large_groups).unwrap();
    let spilled =
        [groups, large_groups].map(|groups| groups.control().progress().spilled_records > 0);
    assert_eq!(spilled, [false, true]);
}

#[test]
fn one_thread_can_fill_many_large_reduces_and_read_the_last_first() {
    let (node, series) = (small_node().start().unwrap(), Series::of(4, 2000));
    let filled = |_| {
        let (inputs, groups) = series.start(&node);
        series.push(&inputs, 0..series.maps).map(|()| groups).unwrap()
    };
    for mut groups in Vec::from_iter((0..12).map(filled)).into_iter().rev() {
        series.check(&mut groups).unwrap();
    }
}

#[test]
fn thousands_of_slow_readers_of_small_results_hold_up_nobody() {
    let node = Node::builder().memory(256 * MIB).scratch_limit(0).start().unwrap();
    let begun = |_| {
        let (inputs, mut groups) = node.try_reduce(&Job::new(Order::raw()), 1).unwrap();
        Series::of(1, 2).push(&inputs, [0]).unwrap();
        groups.next_record().unwrap().unwrap();
        groups
    };
    let _unread = Vec::from_iter((0..2000).map(begun));
    Series::SPILLING.run(&node).unwrap();
}

#[test]
fn thousands_of_small_async_requests_finish() {
    async fn request(node: Arc<Node>, number: u32) {
        let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), 2).unwrap();
        let inputs = Arc::new(inputs);
        for map in 0..2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let mut writer = inputs.writer(map).unwrap();
            if number.is_multiple_of(2) {
                writer.push_async(b"key", b"value").await.unwrap();
                writer.finish_async().await.unwrap();
            } else {
                let write = move || writer.push(b"key", b"value").and_then(|()| writer.finish());
                tokio::task::spawn_blocking(write).await.unwrap().unwrap();
            }
        }
        for is_due in [true, true, false] {
            assert_eq!(groups.next_record_async().await.unwrap().is_some(), is_due);
        }
    }
    for memory_mib in [16, 1024] {
        let node =
            Arc::new(Node::builder().memory(memory_mib * MIB).scratch_limit(0).start().unwrap());
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let all: tokio::task::JoinSet<_> =
                (0..4000).map(|number| request(Arc::clone(&node), number)).collect();
            all.join_all().await
        });
    }
}

#[test]
fn a_full_node_says_so_and_tells_when_it_has_room() {
    let job = Job::new(Order::raw());
    for node in [small_node(), small_node().concurrent_reduces(3)].map(|node| node.start().unwrap())
    {
        let mut begun = Vec::new();
        let error = loop {
            match node.try_merge(&job, [Source::records((0..2).map(Series::record))]) {
                Ok(mut groups) => {
                    groups.next_record().map(drop).map(|()| begun.push(groups)).unwrap()
                }
                Err(error) => break error,
            }
        };
        assert!(matches!((error, node.try_sort(&job)), (Error::Full, Err(Error::Full))));
        let mut room = std::pin::pin!(node.room());
        assert!(block_on(poll_once(&mut room)).is_none());
        begun.truncate(1);
        block_on(room);
        node.try_sort(&job).unwrap();
    }
}

#[test]
fn reduces_are_admitted_in_order_and_a_dropped_one_gives_up_its_turn() {
    let node = small_node().concurrent_reduces(1).start().unwrap();
    let mut waiting: Vec<_> = (0..6).map(|_| Series::TINY.start(&node)).collect();
    waiting.remove(2);
    while !waiting.is_empty() {
        let (inputs, mut groups) = waiting.remove(0);
        Series::TINY.push(&inputs, 0..3).unwrap();
        eventually(|| node.snapshot().memory.reduces_queued == waiting.len());
        for (_, later) in &waiting {
            assert_eq!(later.control().progress().phase, Phase::Queued);
        }
        Series::TINY.check(&mut groups).unwrap();
    }
    assert_emptied(&node);
}

#[test]
fn many_large_reduces_all_finish_inside_one_budget() {
    let node = small_node().start().unwrap();
    thread::scope(|scope| {
        for maps in 1..=12 {
            let node = &node;
            scope.spawn(move || Series::of(maps * 2, 500).run(node).unwrap());
        }
    });
    let snapshot = node.snapshot();
    assert!(snapshot.memory.peak_bytes <= 16 * MIB && snapshot.scratch.written_bytes > 0);
    assert_emptied(&node);
}
