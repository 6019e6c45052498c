//! Where a merge is cut never shows: the built-in reducers and key fields, in any budget on any threads.

use std::cmp::Ordering::Equal;

use ringmerge::format::{Codec, KeyFields, Writable};
use ringmerge::reduce::builtin::{self, Sum};
use ringmerge::reduce::output::{Format, Sink};
use ringmerge::{Error, Groups, Job, Node, Order};

use crate::support::text;

type Maps = Vec<Vec<(String, String)>>;

/// From one slab at a time with passes on disk, to far more threads than cores.
fn nodes() -> [Node; 3] {
    [(1 << 20, 1), (16 << 20, 3), (1 << 30, 64)].map(|(memory_bytes, threads)| {
        let node = Node::builder().memory(memory_bytes).threads(threads).concurrent_reduces(1);
        node.page_bytes(4096)
            .max_key_bytes(8192)
            .scratch_dir(env!("CARGO_TARGET_TMPDIR"))
            .start()
            .unwrap()
    })
}

fn start(node: &Node, job: &Job, maps: &Maps) -> Groups {
    let (inputs, groups) = node.reduce(job, maps.len() as u32).unwrap();
    for (map, records) in (0..).zip(maps) {
        // An error of the reduce is given by its groups.
        let _ = inputs.writer(map).and_then(|mut writer| {
            records.iter().try_for_each(|(key, value)| writer.push(&text(key), &text(value)))?;
            writer.finish()
        });
    }
    groups
}

fn printed(value: Writable, reduce: impl FnOnce(&mut Sink<Vec<u8>>)) -> String {
    let mut sink =
        Sink::new(Vec::new(), &Format::text(Writable::Text, value, Codec::None)).unwrap();
    reduce(&mut sink);
    String::from_utf8(sink.finish().unwrap()).unwrap()
}

/// Each group's keys, as the iterator gives them.
fn keys_by_group(groups: Groups) -> Result<Vec<Vec<String>>, Error> {
    let mut keys: Vec<Vec<_>> = Vec::new();
    groups.try_for_each(|record| {
        keys.extend(record.starts_group.then(Vec::new));
        let key = Writable::Text.payload(record.key).unwrap();
        keys.last_mut().unwrap().push(String::from_utf8_lossy(key).into_owned());
        Ok::<_, Error>(())
    })?;
    Ok(keys)
}

fn by_fields(options: &str) -> Order {
    Order::key_fields(KeyFields::parse(options, b".").unwrap())
}

#[test]
fn groups_and_long_records_that_cross_cuts_are_reduced_as_one_thread_would() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut record = |_| {
        // One key has a third of the records. Some keys and values are longer than a page or a chunk.
        let key = match rng.u32(..3000) {
            0 => "k".repeat(rng.usize(3000..8000)),
            1..1000 => "hot".into(),
            _ => format!("{:x}", rng.u32(..20_000)),
        };
        let padding = if rng.u32(..2000) == 0 { rng.usize(..40_000) } else { 0 };
        (key, format!("{}{}", " ".repeat(padding), rng.i32(-9..100)))
    };
    let mut maps: Maps = (0..40).map(|_| (0..2500).map(&mut record).collect()).collect();
    maps.iter_mut().for_each(|records| records.sort_by(|a, b| a.0.cmp(&b.0)));
    let mut all = maps.concat();
    all.sort_by(|a, b| a.0.cmp(&b.0));

    let lines: String = all.iter().map(|(key, value)| format!("{key}\t{value}\n")).collect();
    let totals = |prefix_len: usize, weigh: fn(&str) -> i64| -> String {
        let prefix = |key: &str| key[..key.len().min(prefix_len)].to_owned();
        let groups = all.chunk_by(|a, b| prefix(&a.0) == prefix(&b.0));
        groups
            .map(|group| {
                format!(
                    "{}\t{}\n",
                    group[0].0,
                    group.iter().map(|record| weigh(&record.1)).sum::<i64>()
                )
            })
            .collect()
    };
    let (job, sum) = (Job::new(Order::of(Writable::Text)), Sum::new(None, Writable::Text).unwrap());
    let by_initial = job.clone().grouping(|a, b| {
        Writable::Text.payload(a).unwrap()[0] == Writable::Text.payload(b).unwrap()[0]
    });
    for node in &nodes() {
        assert!(
            lines
                == printed(Writable::Text, |sink| builtin::identity(
                    start(node, &job, &maps),
                    sink,
                    None
                )
                .unwrap())
        );
        for (job, prefix_len) in [(&job, usize::MAX), (&by_initial, 1)] {
            let counts = printed(Writable::Long, |sink| {
                builtin::count(start(node, job, &maps), sink, None).unwrap()
            });
            assert!(counts == totals(prefix_len, |_| 1));
            let combining = job.clone().combiner(move |records, out| sum.combine(records, out));
            for job in [job, &combining] {
                let sums = printed(Writable::Text, |sink| {
                    builtin::sum(start(node, job, &maps), sum, sink, None).unwrap()
                });
                assert!(sums == totals(prefix_len, |value| value.trim().parse().unwrap()));
            }
        }
    }
}

#[test]
fn keys_that_contradict_the_comparator_give_the_same_groups_on_every_node() {
    let mut rng = fastrand::Rng::with_seed(2);
    let order = by_fields("-k1,1n -k2,2");
    // Java finds 1.0 equal to both 1 and 01, which differ. A key without a second field is less than itself.
    let mut map = |_| {
        let mut keys: Vec<String> = Vec::new();
        for _ in 0..300 {
            let (number, second) = (rng.u32(1..40), [".a", ".b", ".c", ""][rng.usize(..4)]);
            let key = format!("{}{number}{second}", ["", "0"][rng.usize(..2)]);
            let at = keys
                .partition_point(|other| order.compare(&text(other), &text(&key)).unwrap().is_le());
            keys.insert(at, key);
        }
        // Both orders of two spellings are accepted.
        let spelling = keys.iter().position(|key| key == "7.a").unwrap_or(0);
        keys.insert(
            spelling + usize::from(spelling > 0),
            if spelling > 0 { "07.c".into() } else { keys[0].clone() },
        );
        keys.into_iter().map(|key| (key, "x".repeat(100))).collect()
    };
    let maps: Maps = (0..60).map(&mut map).collect();
    let results = nodes().map(|node| {
        let groups = start(&node, &Job::new(order.clone()), &maps);
        let control = groups.control();
        (keys_by_group(groups).unwrap(), control.progress().order_violations)
    });
    assert!(results[0].1 > 0 && results[0] == results[1] && results[0] == results[2]);
    assert_eq!(results[0].0.concat().len(), 60 * 301);
    for pair in results[0].0.iter().flat_map(|keys| keys.windows(2)) {
        assert_eq!(order.compare(&text(&pair[0]), &text(&pair[1])), Some(Equal), "{pair:?}");
    }
}

#[test]
fn keys_that_are_out_of_order_where_the_comparator_is_sure_fail() {
    let [.., node] = nodes();
    for (options, keys) in
        [("-k1,1nr", ["100", "25", "8", "9"]), ("-k2,2", ["z", "z.a", "a.b", "a"])]
    {
        let maps = vec![keys.map(|key| (key.to_owned(), String::new())).into()];
        let error = keys_by_group(start(&node, &Job::new(by_fields(options)), &maps)).unwrap_err();
        let expected = format!("{:?} comes before {:?}", keys[2], keys[3]);
        assert!(
            matches!(error, Error::Unsorted { map: 0, .. })
                && error.to_string().contains(&expected),
            "{error}"
        );
    }
}

#[test]
fn a_combiner_never_joins_what_the_grouping_keeps_apart() {
    let map = |map: usize| {
        (0..3000).map(|n| (format!("{n:05}.{}", ["x", "y"][map / 30]), "1".into())).collect()
    };
    let (maps, sum): (Maps, _) =
        ((0..60).map(map).collect(), Sum::new(None, Writable::Text).unwrap());
    let expected: String = (0..3000).map(|n| format!("{n:05}.x\t30\n{n:05}.y\t30\n")).collect();
    let [node, ..] = nodes();
    for order in [by_fields("-k1,1"), Order::custom(|a, b| a[..6].cmp(&b[..6]))] {
        let job = Job::new(order)
            .grouping(|a, b| a == b)
            .combiner(move |records, out| sum.combine(records, out));
        let written_bytes = node.snapshot().scratch.written_bytes;
        assert!(
            expected
                == printed(Writable::Text, |sink| builtin::sum(
                    start(&node, &job, &maps),
                    sum,
                    sink,
                    None
                )
                .unwrap())
        );
        assert!(node.snapshot().scratch.written_bytes > written_bytes);
    }
}
