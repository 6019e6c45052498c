//! Each map is counted exactly once, however it is given, and a wrong call loses nothing.

use std::time::Duration;

use ringmerge::format::{Codec, IndexEntry, MapOutputWriter};
use ringmerge::{Error, Job, Order, Source};

use crate::series::{MIB, Series, eventually, small_node};
use crate::support::{drain, segment, temp_dir};

fn segment_of(series: Series, map: u32) -> (Vec<u8>, IndexEntry) {
    let records = series.numbers(map).map(Series::record);
    let pairs: Vec<_> = records.map(|(key, value)| (key.into(), value.into())).collect();
    segment(&pairs, Codec::None)
}

#[test]
fn a_written_map_output_is_read_by_partition() {
    let (node, dir) = (small_node().start().unwrap(), temp_dir());
    let mut writer = MapOutputWriter::new(Vec::new(), Codec::Lz4);
    let partitions: [&[&[u8]]; 3] = [&[b"a", b"b"], &[], &[b"c"]];
    for keys in partitions {
        keys.iter().for_each(|key| writer.append(key, b"").unwrap());
        writer.end_partition().unwrap();
    }
    let (data, index) = writer.finish().unwrap();
    let path = dir.path().join("file.out");
    std::fs::write(&path, data).unwrap();
    std::fs::write(path.with_extension("out.index"), index).unwrap();

    let read = |partition| {
        let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()).codec(Codec::Lz4), 1)?;
        inputs.add(0, Source::map_output(&path, partition))?;
        drain(&mut groups)
    };
    for (partition, keys) in (0..).zip(partitions) {
        let records = read(partition).unwrap();
        assert!(records.iter().map(|((key, _), _)| key).eq(keys));
    }
    assert!(matches!(read(3), Err(Error::Damaged { map: 0, .. })));
}

#[test]
fn a_delivery_that_breaks_off_can_be_made_again() {
    let node = small_node().start().unwrap();
    let series = Series::of(2, 300);
    let (inputs, mut groups) = series.start(&node);

    inputs.writer(0).unwrap().push(b"never", b"finished").unwrap();
    series.push(&inputs, [0]).unwrap();

    let (mut bytes, entry) = segment_of(series, 1);
    let read = |bytes: &[u8]| inputs.read_from(1, bytes, entry.into());
    assert!(matches!(read(&bytes[..200_000]), Err(Error::Unreadable { map: 1, .. })));
    bytes[1234] ^= 1;
    assert!(matches!(read(&bytes), Err(Error::Damaged { map: 1, .. })));
    assert!(!groups.wait_ready(Duration::ZERO).unwrap());
    bytes[1234] ^= 1;
    read(&bytes).unwrap();
    series.check(&mut groups).unwrap();
}

#[test]
fn the_first_copy_of_a_map_wins_and_a_skipped_map_is_empty() {
    let node = small_node().start().unwrap();
    let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), 4).unwrap();
    Series::TINY.push(&inputs, 0..3).unwrap();
    let control = groups.control();
    eventually(|| control.progress().maps_done == 3);

    Series::of(3, 50).push(&inputs, [1]).unwrap();
    inputs.skip(2).unwrap();
    inputs.skip(3).unwrap();
    Series::TINY.check(&mut groups).unwrap();
    let progress = control.progress();
    assert_eq!((progress.maps_done, progress.maps_skipped), (4, 1));
}

#[test]
fn a_map_that_never_comes_fails_the_reduce() {
    let node = small_node().start().unwrap();
    let (inputs, mut groups) = Series::TINY.start(&node);
    Series::TINY.push(&inputs, [0, 2]).unwrap();
    drop(inputs);
    assert!(matches!(groups.next_record(), Err(Error::MissingMap { map: 1, missing: 1 })));
    assert!(matches!(groups.next_record(), Err(Error::Stopped(_))));
}

#[test]
fn a_writer_that_is_dropped_unfinished_is_an_error_for_the_reader_unless_it_is_discarded() {
    let node = small_node().start().unwrap();
    let (inputs, mut groups) = Series::TINY.start(&node);
    inputs.writer(1).unwrap().discard();
    let [first, second] = [(); 2].map(|()| inputs.writer(2).unwrap());
    drop(first);
    assert!(!groups.wait_ready(Duration::from_millis(50)).unwrap());
    drop(second);
    assert!(matches!(groups.next_record(), Err(Error::Abandoned { map: 2 })));
}

#[test]
fn any_number_of_writers_can_be_open_and_take_turns() {
    for series in [Series::of(16, 2000), Series::of(1000, 20)] {
        let node = small_node().start().unwrap();
        let (inputs, mut groups) = series.start(&node);
        let mut writers = Vec::from_iter((0..series.maps).map(|map| inputs.writer(map).unwrap()));
        for (number, (key, value)) in (0..series.records()).map(Series::record).enumerate() {
            writers[number % series.maps as usize].push(&key, &value).unwrap();
        }
        writers.into_iter().for_each(|writer| writer.finish().unwrap());
        series.check(&mut groups).unwrap();
    }
}

#[test]
fn pushed_records_are_held_to_the_order_and_the_limits() {
    let node = small_node().start().unwrap();
    let reduce = |records: &[(&[u8], &[u8])]| {
        let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), 1)?;
        let mut writer = inputs.writer(0)?;
        records.iter().try_for_each(|(key, value)| writer.push(key, value))?;
        writer.finish()?;
        drain(&mut groups).map(|records| records.len())
    };
    let (zeros, key_max, record_max) = (vec![0; 3 * MIB as usize], 64 << 10, 2 << 20);
    let largest = (&zeros[..key_max], &zeros[..record_max - key_max - 18]);
    assert_eq!(reduce(&[largest, largest]).unwrap(), 2);
    assert!(matches!(reduce(&[(&zeros[..=key_max], b"")]), Err(Error::KeyTooLarge { .. })));
    assert!(matches!(reduce(&[(b"", &zeros[..=record_max])]), Err(Error::RecordTooLarge { .. })));
    assert!(matches!(reduce(&[(b"b", b""), (b"a", b"")]), Err(Error::Unsorted { map: 0, .. })));
}

#[test]
fn wrong_calls_are_refused_and_the_reduce_goes_on() {
    let node = small_node().start().unwrap();
    let job = Job::new(Order::raw());
    assert!(matches!(node.reduce(&job, (1 << 24) + 1), Err(Error::Invalid(_))));
    assert!(matches!(node.reduce(&job.merge_factor(1), 1), Err(Error::Invalid(_))));

    let (inputs, mut groups) = Series::TINY.start(&node);
    assert!(matches!(inputs.skip(3), Err(Error::Invalid(_))));
    Series::TINY.push(&inputs, 0..3).unwrap();
    Series::TINY.check(&mut groups).unwrap();
}

#[test]
fn settings_out_of_range_are_refused() {
    for builder in [
        small_node().memory(MIB),
        small_node().memory(u64::MAX),
        small_node().threads(0),
        small_node().concurrent_reduces(0),
        small_node().max_key_bytes(4 * MIB),
        small_node().page_bytes(5000),
        small_node().cores([100_000]),
    ] {
        assert!(matches!(builder.start(), Err(Error::Invalid(_))));
    }
    let nowhere = small_node().scratch_dir(temp_dir().path().join("missing"));
    assert!(matches!(nowhere.start(), Err(Error::Scratch { .. })));
}
