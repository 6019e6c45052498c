//! IFile records, through a node and its merge cursor, against a parser that is obviously right.
#![no_main]

use std::sync::LazyLock;

use ringmerge::format::Writable;
use ringmerge::format::ifile::{self, Parsed};
use ringmerge::{Error, IoMode, Job, Node, Order, Source};

const KEY_BYTES_MAX: usize = 128;

/// Its pages are small, so that short inputs straddle them.
static NODE: LazyLock<Node> = LazyLock::new(|| {
    let node = Node::builder().memory(16 << 20).page_bytes(4 << 10).threads(1);
    let node = node.max_key_bytes(KEY_BYTES_MAX as u64).scratch_limit(0);
    node.io(IoMode::Sync).start().unwrap()
});

type Records = Vec<(Vec<u8>, Vec<u8>)>;

fn parse(mut bytes: &[u8], order: &Order) -> Option<Records> {
    let mut records = Records::new();
    loop {
        let header = match ifile::parse_header(bytes).ok()? {
            Parsed::Record(header) => header,
            Parsed::End { header_bytes } => {
                return (bytes.len() == header_bytes).then_some(records);
            }
            Parsed::Incomplete => return None,
        };
        bytes.split_off(..header.header_bytes)?;
        let key = bytes.split_off(..header.key_bytes)?;
        let value = bytes.split_off(..header.value_bytes)?;
        let previous = records.last().map_or(key, |(key, _)| key);
        if key.len() > KEY_BYTES_MAX || order.compare(previous, key)?.is_gt() {
            return None;
        }
        records.push((key.into(), value.into()));
    }
}

/// Merges two copies of a segment: one in pages, and one where it is.
fn merge(body: &[u8], raw_bytes: u64, job: &Job) -> Result<Records, Error> {
    let segment = [body, &crc32fast::hash(body).to_be_bytes()].concat();
    let (inputs, mut groups) = NODE.reduce(job, 2)?;
    inputs.read_from(
        0,
        &segment[..],
        ringmerge::Lengths { stored_bytes: segment.len() as u64, raw_bytes },
    )?;
    inputs.add(1, Source::bytes(segment, raw_bytes))?;
    let mut records = Records::new();
    while let Some(record) = groups.next_record()? {
        records.push((record.key.into(), record.value.into()));
    }
    Ok(records)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [order, padding, rest @ ..] = data else {
        return;
    };
    let writable = Writable::ALL.get(usize::from(order % 16));
    let order = writable.map_or_else(Order::raw, |&writable| Order::of(writable));

    // A first value of nearly a page puts the page's end anywhere in the input's first bytes.
    let mut body = Vec::new();
    if *padding > 0 && writable.is_none() {
        let value_bytes = (4 << 10) - usize::from(*padding);
        ifile::encode_header(0, value_bytes, &mut body);
        body.resize(body.len() + value_bytes, 0);
    }
    body.extend(rest);

    let expected = parse(&body, &order).map(|records| {
        let mut both = [records.clone(), records].concat();
        both.sort_by(|a, b| order.compare(&a.0, &b.0).unwrap());
        both
    });
    match merge(&body, body.len() as u64, &Job::new(order)) {
        Ok(records) => assert_eq!(Some(records), expected),
        Err(Error::Panicked(message)) => panic!("{message}"),
        Err(error) => assert_eq!(expected, None, "{error}"),
    }
});
