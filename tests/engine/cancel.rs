//! A reduce can be ended from any thread in any phase, and everything that it held comes back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ringmerge::report::Phase;
use ringmerge::{Error, Groups, IoMode, Job, Node, Order};

use crate::series::{Series, assert_emptied, eventually, small_node};

const SERIES: Series = Series::SPILLING;

fn on_each_back_end(test: impl Fn(&Node)) {
    for io in [IoMode::Auto, IoMode::Sync] {
        let node = small_node().io(io).concurrent_reduces(1).start().unwrap();
        test(&node);
        assert_emptied(&node);
        Series::TINY.run(&node).unwrap();
    }
}

/// Reads on this thread, while another waits for `phase` and cancels.
fn cancel_in(phase: Phase, groups: &mut Groups) {
    let control = groups.control();
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| control.progress().phase == phase);
            control.cancel();
        });
        assert!(matches!(SERIES.check(groups), Err(Error::Cancelled)));
    });
    assert!(groups.next_record().is_err(), "an error is never an end");
}

#[test]
fn while_queued_with_a_writer_waiting() {
    on_each_back_end(|node| {
        let _ahead = SERIES.start(node);
        let (inputs, mut groups) = SERIES.start(node);
        thread::scope(|scope| {
            scope.spawn(|| assert!(matches!(SERIES.push(&inputs, [0]), Err(Error::Cancelled))));
            cancel_in(Phase::Queued, &mut groups);
        });
    });
}

#[test]
fn while_a_writer_is_spilling() {
    on_each_back_end(|node| {
        let endless = Series::of(1, u64::MAX);
        let (inputs, mut groups) = endless.start(node);
        thread::scope(|scope| {
            scope.spawn(|| assert!(matches!(endless.push(&inputs, [0]), Err(Error::Cancelled))));
            eventually(|| node.snapshot().scratch.written_bytes > 0);
            cancel_in(Phase::Fetching, &mut groups);
        });
    });
}

#[test]
fn while_runs_are_merged_on_disk() {
    on_each_back_end(|node| {
        // The comparator holds the disk merger still until the reduce has been cancelled.
        let (gate, reached) = (Arc::new(Mutex::new(())), Arc::new(AtomicBool::new(false)));
        let order = Order::custom({
            let (gate, reached) = (Arc::clone(&gate), Arc::clone(&reached));
            move |a, b| {
                if thread::current().name().unwrap().contains("disk") {
                    reached.store(true, SeqCst);
                    drop(gate.lock());
                }
                a.cmp(b)
            }
        });
        let closed = gate.lock().unwrap();
        let series = Series::of(3, 14_000);
        let job = Job::new(order).merge_factor(2);
        let (inputs, mut groups) = node.reduce(&job, series.maps).unwrap();
        series.push(&inputs, 0..series.maps).unwrap();
        eventually(|| !groups.wait_ready(Duration::ZERO).unwrap() && reached.load(SeqCst));
        cancel_in(Phase::Merging, &mut groups);
        drop(closed);
    });
}

#[test]
fn while_the_reducer_reads() {
    on_each_back_end(|node| {
        let (inputs, mut groups) = SERIES.start(node);
        SERIES.push(&inputs, 0..SERIES.maps).unwrap();
        groups.next_record().unwrap().unwrap();
        let control = groups.control();
        thread::spawn(move || control.cancel()).join().unwrap();
        let mut records = 1;
        let error = loop {
            match groups.next_record() {
                Ok(record) => records += record.map(|_| 1).expect("a cancel is no end"),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, Error::Cancelled) && records < SERIES.records() / 4);
    });
}

#[test]
fn by_dropping_the_groups_at_any_point() {
    on_each_back_end(|node| {
        for maps in [0, 1, 30, SERIES.maps] {
            let (inputs, mut groups) = SERIES.start(node);
            SERIES.push(&inputs, 0..maps).unwrap();
            if maps == SERIES.maps {
                groups.next_record().unwrap().unwrap();
            }
            drop(groups);
            assert_emptied(node);
            assert!(matches!(inputs.writer(0), Err(Error::Cancelled)));
        }
    });
}

#[test]
fn by_dropping_the_node_under_its_handles() {
    for io in [IoMode::Auto, IoMode::Sync] {
        let node = small_node().io(io).start().unwrap();
        let (inputs, mut reading) = SERIES.start(&node);
        SERIES.push(&inputs, 0..SERIES.maps).unwrap();
        assert!(reading.wait_ready(Duration::MAX).unwrap());
        let (inputs, mut fetching) = SERIES.start(&node);
        let writer = inputs.writer(0).unwrap();

        drop(node);
        assert!(matches!(writer.finish(), Err(Error::Cancelled)));
        assert!(matches!(SERIES.check(&mut reading), Err(Error::Cancelled)));
        assert!(matches!(SERIES.check(&mut fetching), Err(Error::Cancelled)));
    }
}

#[test]
fn while_its_writer_is_idle() {
    on_each_back_end(|node| {
        for records in [1, 5000] {
            let (inputs, groups) = node.reduce(&Job::new(Order::raw()), 1).unwrap();
            let mut writer = inputs.writer(0).unwrap();
            (0..records)
                .map(Series::record)
                .for_each(|(key, value)| writer.push(&key, &value).unwrap());
            drop((inputs, groups));
            Series::TINY.run(node).unwrap();
            assert_emptied(node);
            assert!(matches!(writer.finish(), Err(Error::Cancelled)));
        }
    });
}
