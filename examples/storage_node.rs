//! A storage node that compacts its tables on all cores while it serves range scans.
//!
//! The tables are files of the `grenad` crate. One [`Node`] merges them as they are read, with no
//! scratch. Equal keys come in the order of their sources, so with the newest table first, the first
//! record of each group is the live one. An empty value is a tombstone.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use ringmerge::{Job, Node, Order, Source};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Key = [u8; 4];
type Memtable = BTreeMap<Key, Vec<u8>>;

const KEYS: u32 = 100_000;
const GENERATIONS: u32 = 8;

/// The records of a table within `keys`.
fn table_source(path: PathBuf, keys: Range<Key>) -> Source {
    Source::from_fn(async move |mut out| {
        let mut records = grenad::Reader::new(File::open(path)?)?.into_range_iter(keys)?;
        while let Some((key, value)) = records.next()? {
            out.push(key, value).await;
        }
        Ok::<_, grenad::Error>(())
    })
}

fn memtable_source(memtable: Arc<Memtable>, keys: Range<Key>) -> Source {
    Source::from_fn(async move |mut out| {
        for (key, value) in memtable.range(keys) {
            out.push(key, value).await;
        }
        Result::Ok(())
    })
}

/// The live records within `keys`. `tables` are newest first, and older than the memtable.
fn scan(
    node: &Node,
    memtable: &Arc<Memtable>,
    tables: &[PathBuf],
    keys: Range<u32>,
) -> Result<Memtable> {
    let keys = keys.start.to_be_bytes()..keys.end.to_be_bytes();
    let mut sources = vec![memtable_source(Arc::clone(memtable), keys.clone())];
    sources.extend(tables.iter().map(|path| table_source(path.clone(), keys.clone())));

    let (mut groups, mut found) = (node.merge(&Job::new(Order::raw()), sources)?, Memtable::new());
    while let Some(record) = groups.next_record()? {
        if record.starts_group && !record.value.is_empty() {
            found.insert(record.key.try_into()?, record.value.to_vec());
        }
    }
    Ok(found)
}

/// Rewrites `tables` as new tables whose key ranges do not overlap. Each is built on the core that merges its keys.
fn compact(node: &Node, tables: &[PathBuf], dir: &Path) -> Result<Vec<PathBuf>> {
    let sources = tables.iter().map(|path| table_source(path.clone(), [0; 4]..[0xff; 4]));
    let groups = node.merge(&Job::new(Order::raw()).range_bytes(2 << 20), sources)?;
    let outputs = groups.fold_ranges(grenad::Writer::memory, |table, record| {
        if record.starts_group && !record.value.is_empty() {
            table.insert(record.key, record.value)?;
        }
        Result::Ok(())
    });
    let store = |(number, table): (usize, Result<grenad::Writer<Vec<u8>>>)| {
        let path = dir.join(format!("compacted-{number}"));
        std::fs::write(&path, table?.into_inner()?)?;
        Ok(path)
    };
    outputs.enumerate().map(store).collect()
}

/// The entries that clients wrote in one generation. A higher generation is newer.
fn written(generation: u32) -> Memtable {
    let value = |key: u32| {
        vec![generation as u8; if (key + generation).is_multiple_of(11) { 0 } else { 200 }]
    };
    (0..KEYS).step_by(generation as usize + 1).map(|key| (key.to_be_bytes(), value(key))).collect()
}

fn flush(memtable: &Memtable, path: PathBuf) -> Result<PathBuf> {
    let mut table = grenad::Writer::new(File::create(&path)?);
    memtable.iter().try_for_each(|(key, value)| table.insert(key, value))?;
    table.finish()?;
    Ok(path)
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let node = Node::builder().memory(64 << 20).scratch_limit(0).start()?;
    let flushed = (0..GENERATIONS)
        .rev()
        .map(|age| flush(&written(age), dir.path().join(format!("table-{age}"))));
    let (tables, memtable) = (flushed.collect::<Result<Vec<_>>>()?, Arc::new(written(GENERATIONS)));

    // What a reader must see, worked out without a merge.
    let mut live = Memtable::new();
    (0..=GENERATIONS).for_each(|generation| live.extend(written(generation)));
    live.retain(|_, value| !value.is_empty());

    let (compacted, scans) = thread::scope(|scope| {
        let (compaction, mut scans) = (scope.spawn(|| compact(&node, &tables, dir.path())), 0);
        while scans == 0 || !compaction.is_finished() {
            let start = scans * 997 % KEYS;
            let found = scan(&node, &memtable, &tables, start..start + 50)?;
            assert!(found.iter().eq(live.range(start.to_be_bytes()..(start + 50).to_be_bytes())));
            scans += 1;
        }
        Result::Ok((compaction.join().expect("the compaction does not panic")?, scans))
    })?;
    assert!(scan(&node, &memtable, &compacted, 0..KEYS)? == live);

    let peak_mib = node.snapshot().memory.peak_bytes >> 20;
    println!(
        "compacted {} tables into {}, in {peak_mib} MiB, and served {scans} scans meanwhile",
        tables.len(),
        compacted.len()
    );
    Ok(())
}
