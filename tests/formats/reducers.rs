//! The built-in reducers against the text that Hadoop's own wrote for the fixtures.

use std::fs;

use ringmerge::format::{Codec, KeyFields, Writable};
use ringmerge::reduce::builtin::{self, ReducerError, Sum};
use ringmerge::reduce::output::{Format, Sink};
use ringmerge::{Groups, Job, Node, Order, Source};
use serde_json::Value;

use crate::support::{Fixture, decoded};

/// One partition of a fixture.
struct Case {
    fixture: Fixture,
    expected: Value,
    key: Writable,
    value: Writable,
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for fixture in Fixture::all() {
        let [key, value] =
            ["key_class", "value_class"].map(|name| fixture.field(name).parse().unwrap());
        for expected in fixture.expected() {
            cases.push(Case { fixture: fixture.clone(), expected, key, value });
        }
    }
    cases
}

impl Case {
    /// The text that `reducer` writes, with values of type `value`.
    fn reduce(
        &self,
        node: &Node,
        value: Writable,
        reducer: impl FnOnce(Groups, &mut Sink<Vec<u8>>) -> Result<(), ReducerError>,
    ) -> Vec<u8> {
        let fixture = &self.fixture;
        let options = &fixture.job["conf"]["mapreduce.partition.keycomparator.options"];
        let order = match options.as_str() {
            Some(options) => Order::key_fields(KeyFields::parse(options, b"\t").unwrap()),
            None if fixture.field("comparator").ends_with("DecreasingComparator") => {
                Order::long_decreasing()
            }
            None => Order::of(self.key),
        };
        let job = Job::new(order).codec(fixture.field("codec").parse().unwrap());
        let maps = fixture.maps();
        let (inputs, groups) = node.reduce(&job, maps.len() as u32).unwrap();
        let partition = self.expected["partition"].as_u64().unwrap() as u32;
        for (map, dir) in (0..).zip(maps) {
            let file = dir.join("file.out");
            inputs.add(map, Source::map_output(file, partition)).unwrap();
        }
        let mut sink = Sink::new(Vec::new(), &Format::text(self.key, value, Codec::None)).unwrap();
        reducer(groups, &mut sink).unwrap();
        sink.finish().unwrap()
    }

    fn hadoops(&self, reducer: &str) -> Option<Vec<u8>> {
        let name = self.expected["text"][reducer].as_str()?;
        let stored = fs::read(self.fixture.dir.join(name)).unwrap();
        let codec = if name.ends_with(".gz") { Codec::Gzip } else { Codec::None };
        Some(decoded(&stored, codec))
    }

    /// Java 17 may print more digits than a float needs, so those keys are compared by value.
    fn lines(&self, text: &[u8]) -> Vec<Vec<u8>> {
        let by_value = |line: &[u8]| {
            let (key, value) = str::from_utf8(line).unwrap().split_once('\t').unwrap();
            match self.key {
                Writable::Float => format!("{:?}\t{value}", key.parse::<f32>().unwrap()),
                _ => format!("{:?}\t{value}", key.parse::<f64>().unwrap()),
            }
        };
        let line = |line: &[u8]| match self.key {
            Writable::Float | Writable::Double => by_value(line).into_bytes(),
            _ => line.to_vec(),
        };
        text.split_inclusive(|&byte| byte == b'\n').map(line).collect()
    }
}

fn node() -> Node {
    Node::builder().memory(64 << 20).start().unwrap()
}

#[test]
fn identity_writes_hadoops_lines() {
    let (node, mut compared) = (node(), 0);
    for case in cases() {
        let Some(hadoops) = case.hadoops("identity") else {
            continue;
        };
        let ours =
            case.reduce(&node, case.value, |groups, sink| builtin::identity(groups, sink, None));
        // Hadoop leaves the order of one key's values open.
        let [mut ours, mut hadoops] = [ours, hadoops].map(|text| case.lines(&text));
        ours.sort();
        hadoops.sort();
        assert!(ours == hadoops, "{:?}", case.fixture.dir);
        compared += 1;
    }
    assert!(compared >= 30);
}

#[test]
fn sum_writes_hadoops_text() {
    let (node, mut compared) = (node(), 0);
    for case in cases() {
        let Some(hadoops) = case.hadoops("sum") else {
            continue;
        };
        let sum = Sum::new(Some(case.key), case.value).unwrap();
        let ours =
            case.reduce(&node, case.value, |groups, sink| builtin::sum(groups, sum, sink, None));
        assert_eq!(case.lines(&ours), case.lines(&hadoops), "{:?}", case.fixture.dir);
        compared += 1;
    }
    assert!(compared >= 20);
}

#[test]
fn count_and_null_see_every_record() {
    let node = node();
    for case in cases() {
        let mut bytes = 0;
        case.reduce(&node, Writable::Null, |groups, _| {
            builtin::null(
                groups,
                Some(&mut |record| bytes += record.key.len() + record.value.len()),
            )
        });
        assert_eq!(case.expected["bytes"], bytes);

        let text =
            case.reduce(&node, Writable::Long, |groups, sink| builtin::count(groups, sink, None));
        let text = String::from_utf8_lossy(&text);
        // A key may hold a line break, and `Null` keys leave only the count.
        let counts = text.lines().filter(|line| line.contains('\t') || case.key == Writable::Null);
        let counts =
            Vec::from_iter(counts.filter_map(|line| line.rsplit('\t').next()?.parse::<u64>().ok()));
        assert_eq!(case.expected["groups"], counts.len(), "{:?}", case.fixture.dir);
        assert_eq!(case.expected["records"], counts.iter().sum::<u64>());
    }
}

#[test]
fn the_sum_combiner_changes_no_sum() {
    const MAPS: u32 = 40;
    let node = Node::builder().memory(16 << 20).start().unwrap();
    let sum = Sum::new(Some(Writable::Text), Writable::Text).unwrap();
    let job =
        Job::new(Order::of(Writable::Text)).combiner(move |records, out| sum.combine(records, out));
    let (inputs, groups) = node.reduce(&job, MAPS).unwrap();
    let control = groups.control();
    for map in 0..MAPS {
        let mut writer = inputs.writer(map).unwrap();
        for (key, value) in [(b"\x01a", b"\x040.25"), (b"\x01b", b"\x04-001")] {
            (0..30_000).for_each(|_| writer.push(key, value).unwrap());
        }
        writer.finish().unwrap();
    }
    let format = Format::text(Writable::Text, Writable::Text, Codec::None);
    let mut sink = Sink::new(Vec::new(), &format).unwrap();
    builtin::sum(groups, sum, &mut sink, None).unwrap();
    assert_eq!(sink.finish().unwrap(), b"a\t300000.00\nb\t-1200000\n");
    assert!(control.progress().combine_input_records > 0);
}
