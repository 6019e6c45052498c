//! The host changes a running node's memory and its rate of scratch I/O.

use std::time::{Duration, Instant};

use ringmerge::{Error, IoMode, Job, Order};

use crate::series::{MIB, Series, assert_emptied, small_node};

#[test]
fn a_lowered_budget_is_taken_from_an_idle_reduce_in_any_phase() {
    let (node, series) = (small_node().memory(128 * MIB).start().unwrap(), Series::of(2, 35_000));
    let lower_and_raise = || {
        assert!(node.snapshot().memory.used_bytes > 64 * MIB);
        node.set_memory(48 * MIB).unwrap();
        assert!(node.wait_shrunk(Duration::from_secs(60)));
        let now = node.snapshot();
        assert!(now.memory.used_bytes <= 48 * MIB && now.settings.memory_bytes == 48 * MIB);
        node.set_memory(128 * MIB).unwrap();
    };
    for phase in ["writing", "written", "reading", "sorting"] {
        let mut groups;
        if phase == "sorting" {
            let mut sorter = node.sort(&Job::new(Order::raw())).unwrap();
            (0..series.records())
                .rev()
                .map(Series::record)
                .for_each(|(key, value)| sorter.push(&key, &value).unwrap());
            lower_and_raise();
            groups = sorter.finish().unwrap();
        } else {
            let inputs;
            (inputs, groups) = series.start(&node);
            let mut writers = [0, 1].map(|map| inputs.writer(map).unwrap());
            for (number, (key, value)) in (0..series.records()).map(Series::record).enumerate() {
                writers[number % 2].push(&key, &value).unwrap();
            }
            (phase == "writing").then(lower_and_raise);
            writers.into_iter().for_each(|writer| writer.finish().unwrap());
            (phase == "written").then(lower_and_raise);
            assert!(groups.wait_ready(Duration::MAX).unwrap());
            (phase == "reading").then(lower_and_raise);
        }
        series.check(&mut groups).unwrap();
        assert_emptied(&node);
    }
}

#[test]
fn a_budget_can_be_raised_beyond_the_start_and_not_lowered_below_a_floor() {
    let (node, series) = (small_node().scratch_limit(0).start().unwrap(), Series::SPILLING);
    assert!(matches!(series.run(&node), Err(Error::ScratchLimit { .. })));
    node.set_memory(64 * MIB).unwrap();
    series.run(&node).unwrap();
    for bytes in [0, MIB, u64::MAX] {
        assert!(matches!(node.set_memory(bytes), Err(Error::Invalid(_))));
    }
    series.run(&node).unwrap();
}

#[test]
fn records_that_were_accepted_outlast_a_lowered_budget_that_can_hold_one() {
    let (node, value) =
        (small_node().memory(256 * MIB).start().unwrap(), vec![1; 20 * MIB as usize]);
    for (lowered_mib, fits) in [(48, true), (16, false)] {
        node.set_memory(256 * MIB).unwrap();
        let mut sorter = node.sort(&Job::new(Order::raw())).unwrap();
        (0..4).for_each(|key| sorter.push(&[key], &value).unwrap());
        node.set_memory(lowered_mib * MIB).unwrap();
        assert!(node.wait_shrunk(Duration::from_secs(60)));
        let read =
            crate::support::drain(&mut sorter.finish().unwrap()).map(|records| records.len());
        assert!(if fits {
            read.unwrap() == 4
        } else {
            matches!(read, Err(Error::RecordTooLarge { .. }))
        });
    }
}

/// A slow machine only makes it slower, so this cannot fail by chance.
#[test]
fn scratch_io_keeps_to_its_rate() {
    for io in [IoMode::Auto, IoMode::Sync] {
        let (node, start) =
            (small_node().io(io).scratch_rate(50 * MIB).start().unwrap(), Instant::now());
        Series::SPILLING.run(&node).unwrap();
        let scratch = node.snapshot().scratch;
        let moved_mib = (scratch.written_bytes + scratch.read_bytes) as f64 / MIB as f64;
        assert!(moved_mib > 40.0 && moved_mib / start.elapsed().as_secs_f64() < 51.0);

        // At this rate a page takes a day, and dropping the node must not wait for it.
        node.set_scratch_rate(1);
        let (inputs, _groups) = Series::of(1, 0).start(&node);
        let writer = std::thread::spawn(move || Series::of(1, u64::MAX).push(&inputs, [0]));
        crate::series::eventually(|| node.snapshot().io.queue_depth > 0);
        drop(node);
        assert!(matches!(writer.join().unwrap(), Err(Error::Cancelled)));
    }
}
