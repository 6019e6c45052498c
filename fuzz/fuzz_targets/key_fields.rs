//! The options of `KeyFieldBasedComparator`, and keys that are sorted by them. The Java class is no
//! total order, so this checks only that the sort keeps every record.
#![no_main]

use std::sync::LazyLock;

use ringmerge::format::{KeyFields, Writable};
use ringmerge::{IoMode, Job, Node, Order};

static NODE: LazyLock<Node> = LazyLock::new(|| {
    Node::builder().memory(16 << 20).threads(1).scratch_limit(0).io(IoMode::Sync).start().unwrap()
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut lines = data.split(|&byte| byte == b'\n');
    let Some(Ok(options)) = lines.next().map(str::from_utf8) else { return };
    let Ok(fields) = KeyFields::parse(options, b",") else { return };
    let mut sorter = NODE.sort(&Job::new(Order::key_fields(fields))).unwrap();
    let mut pushed = Vec::new();
    for line in lines {
        let mut key = Vec::new();
        Writable::Text.serialize(line, &mut key);
        sorter.push(&key, line).unwrap();
        pushed.push((key, line.to_vec()));
    }
    let (mut groups, mut read) = (sorter.finish().unwrap(), Vec::new());
    while let Some(record) = groups.next_record().unwrap() {
        read.push((record.key.to_vec(), record.value.to_vec()));
    }
    pushed.sort();
    read.sort();
    assert_eq!(read, pushed);
});
