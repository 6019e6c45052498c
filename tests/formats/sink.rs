//! Records as text and as SequenceFiles.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io, thread};

use ringmerge::format::{Codec, Writable, vint};
use ringmerge::reduce::output::{Executor, Format, Sink, SinkOptions};

use crate::support::{Records, decoded, decoded_within, fixtures, serialized, text};

fn codecs() -> impl Iterator<Item = Codec> {
    Codec::ALL.into_iter().filter(|codec| codec.check_built().is_ok())
}

fn written(format: &Format, records: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let mut sink = Sink::new(Vec::new(), format).unwrap();
    records.iter().for_each(|(key, value)| sink.write(key, value).unwrap());
    sink.finish().unwrap()
}

#[test]
fn a_null_side_takes_the_separator_with_it() {
    use Writable::{Null, Text};
    for (key, value, expected) in
        [(Text, Text, "k::\n"), (Text, Null, "k\n"), (Null, Text, "\n"), (Null, Null, "")]
    {
        let format = Format::Text { key, value, separator: b"::".to_vec(), codec: Codec::None };
        let record =
            (serialized(key, if key == Text { b"k" } else { b"" }), serialized(value, b""));
        assert_eq!(written(&format, &[record]), expected.as_bytes());
    }
}

#[test]
fn long_fields_survive_every_codec() {
    let (key, value) = (vec![b'k'; 300_000], vec![0xa5; 100_000]);
    let record = (serialized(Writable::Text, &key), serialized(Writable::Bytes, &value));
    let line = [&key[..], b"\t", vec!["a5"; value.len()].join(" ").as_bytes(), b"\n"].concat();
    for codec in codecs() {
        let format = Format::text(Writable::Text, Writable::Bytes, codec);
        assert!(
            decoded(&written(&format, &[record.clone(), record.clone()]), codec) == line.repeat(2)
        );
        assert_eq!(decoded(&written(&format, &[]), codec), b"");
    }
}

#[test]
fn a_value_of_another_type_is_refused() {
    let format = Format::text(Writable::Text, Writable::Long, Codec::None);
    let error = Sink::new(io::sink(), &format).unwrap().write(b"\x01k", &[0; 4]).unwrap_err();
    assert!(error.to_string().contains("not a serialized long"), "{error}");
}

/// A SequenceFile, read as Hadoop reads it.
struct SequenceFile {
    /// Up to the marker.
    header: Vec<u8>,
    syncs: usize,
    records: Records,
}

impl SequenceFile {
    fn read(file: &[u8], codec: Codec) -> Self {
        Self::read_within(file, codec, Codec::BUFFER_BYTES)
    }

    fn read_within(file: &[u8], codec: Codec, buffer_bytes: usize) -> Self {
        fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
            bytes.split_off(..len).unwrap()
        }
        fn int(bytes: &mut &[u8]) -> usize {
            u32::from_be_bytes(take(bytes, 4).try_into().unwrap()) as usize
        }
        fn number(bytes: &mut &[u8]) -> usize {
            let (value, len) = vint::decode(bytes).unwrap();
            take(bytes, len);
            value as usize
        }
        fn counted<'a>(lengths: &mut &'a [u8]) -> &'a [u8] {
            let len = number(lengths);
            take(lengths, len)
        }

        let rest = &mut &file[4..];
        let _classes = [counted(rest), counted(rest)];
        if take(rest, 2) == [1, 1] {
            counted(rest);
        }
        assert_eq!(int(rest), 0);
        let header = file[..file.len() - rest.len()].to_vec();
        let sync = [&[0xff; 4], take(rest, 16)].concat();

        let (mut syncs, mut records) = (0, Vec::new());
        while !rest.is_empty() {
            if codec != Codec::None || rest.starts_with(&sync) {
                assert_eq!(take(rest, sync.len()), sync);
                syncs += 1;
            }
            if codec == Codec::None {
                let (record_bytes, key_bytes) = (int(rest), int(rest));
                let (key, value) = take(rest, record_bytes).split_at(key_bytes);
                records.push((key.to_vec(), value.to_vec()));
                continue;
            }
            let count = number(rest);
            let [keys, values] = [(); 2].map(|()| {
                let [lengths, bytes] =
                    [(); 2].map(|()| decoded_within(counted(rest), codec, buffer_bytes));
                let (mut lengths, mut bytes) = (&lengths[..], &bytes[..]);
                Vec::from_iter((0..count).map(|_| take(&mut bytes, number(&mut lengths)).to_vec()))
            });
            records.extend(keys.into_iter().zip(values));
        }
        Self { header, syncs, records }
    }
}

fn sequence(codec: Codec) -> Format {
    Format::Sequence {
        key_class: Writable::Long.class_name().into(),
        value_class: Writable::Text.class_name().into(),
        codec,
    }
}

#[test]
fn sequence_files_are_laid_out_as_hadoops() {
    let dir = fixtures().join("sequence-files");
    for (name, codec) in [("none.seq", Codec::None), ("block.seq", Codec::Zlib)] {
        let hadoops = SequenceFile::read(&fs::read(dir.join(name)).unwrap(), codec);
        assert_eq!(hadoops.records.len(), 100);
        let ours = SequenceFile::read(&written(&sequence(codec), &hadoops.records), codec);
        assert_eq!(ours.header, hadoops.header);
        assert_eq!(ours.records, hadoops.records);
        assert_eq!(written(&sequence(codec), &[]).len(), hadoops.header.len() + 16);
    }
}

#[test]
fn sequence_files_take_many_blocks_and_huge_values() {
    let mut rng = fastrand::Rng::with_seed(1);
    let sizes = [0, 1_500_000, 0].into_iter().chain([500; 2500]);
    let records: Records =
        sizes.map(|len| (rng.u64(..).to_be_bytes().to_vec(), vec![rng.u8(..); len])).collect();
    for codec in codecs() {
        let file = written(&sequence(codec), &records);
        let read = SequenceFile::read(&file, codec);
        assert!(read.records == records, "{codec}");
        assert_eq!(read.syncs, if codec == Codec::None { 13 } else { 4 });
    }
}

/// Each job gets a thread of its own, so that jobs end in any order.
fn on_threads(jobs: &Arc<AtomicUsize>) -> Executor {
    let jobs = Arc::clone(jobs);
    Arc::new(move |job| {
        jobs.fetch_add(1, Relaxed);
        thread::spawn(job);
    })
}

/// Some 3 MB of `long` keys and `Text` values, with one record that is larger than a block.
fn varied_records() -> Records {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut value = |number| {
        let words = if number == 9000 { 170_000 } else { rng.usize(..20) };
        text(&String::from_iter((0..words).map(|_| format!("w{:05}", rng.u32(..300)))))
    };
    (0..30_000i64).map(|number| (number.to_be_bytes().to_vec(), value(number))).collect()
}

/// Hands the records over in runs of any length, each as a chunk or one by one.
fn written_in_chunks(
    format: &Format,
    options: &SinkOptions,
    records: &Records,
    seed: u64,
) -> Vec<u8> {
    let (mut rng, formatter) = (fastrand::Rng::with_seed(seed), format.formatter());
    let mut sink = Sink::with_options(Vec::new(), format, options).unwrap();
    let mut rest = &records[..];
    while !rest.is_empty() {
        let longest = rng.choice([2, 100, 20_000]).unwrap();
        let run = rest.split_off(..rng.usize(..longest).min(rest.len())).unwrap();
        if rng.u8(..4) == 0 {
            run.iter().for_each(|(key, value)| sink.write(key, value).unwrap());
            continue;
        }
        let mut chunk = Vec::new();
        run.iter().for_each(|(key, value)| formatter.append(key, value, &mut chunk).unwrap());
        let bytes = run.iter().map(|(key, value)| key.len() + value.len()).sum();
        assert!(chunk.len() <= formatter.bytes_max(run.len(), bytes));
        sink.write_formatted(&chunk).unwrap();
    }
    sink.finish().unwrap()
}

#[test]
fn chunks_and_threads_never_show_in_the_bytes() {
    let records = varied_records();
    for codec in codecs() {
        for format in [Format::text(Writable::Long, Writable::Text, codec), sequence(codec)] {
            let expected = written(&format, &records);
            let jobs = Arc::default();
            let executors = [(on_threads(&jobs), 3), (Arc::new(drop), 1)];
            for (seed, (executor, tasks)) in (0..).zip(executors) {
                let options =
                    SinkOptions::default().executor(executor, tasks * format.task_bytes());
                let file = written_in_chunks(&format, &options, &records, seed);
                assert!(file == expected, "{format:?}, seed {seed}");
            }
            assert_eq!(jobs.load(Relaxed) > 0, codec != Codec::None, "{format:?}");
        }
    }
}

#[test]
fn what_is_in_flight_is_bounded() {
    let format = Format::text(Writable::Null, Writable::Text, Codec::Lz4);
    let (out, jobs) = (tempfile::tempfile().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&jobs);
    let never: Executor = Arc::new(move |_| _ = counted.fetch_add(1, Relaxed));
    let options = SinkOptions::default().executor(never, 4 * format.task_bytes() - 1);
    let mut sink = Sink::with_options(&out, &format, &options).unwrap();
    while out.metadata().unwrap().len() == 0 {
        sink.write_formatted(&[b'\n'; 100_000]).unwrap();
    }
    // The fourth could start only once the first had been written.
    assert_eq!(jobs.load(Relaxed), 4);
}

#[test]
fn no_chunk_outgrows_the_readers_buffer() {
    let records = varied_records();
    for codec in [Codec::Snappy, Codec::Lz4] {
        let lines = written(&Format::text(Writable::Long, Writable::Text, Codec::None), &records);
        let text = Format::text(Writable::Long, Writable::Text, codec);
        for buffer_bytes in [Codec::BUFFER_BYTES_MIN, 65_536, 4 << 20] {
            let options = SinkOptions::default().codec_buffer_bytes(buffer_bytes);
            let buffer_bytes = buffer_bytes.min(Codec::BUFFER_BYTES);
            let file = written_in_chunks(&text, &options, &records, 1);
            assert!(decoded_within(&file, codec, buffer_bytes) == lines);
            let file = written_in_chunks(&sequence(codec), &options, &records, 1);
            assert!(SequenceFile::read_within(&file, codec, buffer_bytes).records == records);
        }
        let options = SinkOptions::default().codec_buffer_bytes(40);
        let error = Sink::with_options(io::sink(), &text, &options).err().unwrap();
        assert!(error.to_string().contains("buffersize is 40"), "{error}");
    }
}
