//! Maps of any size whose merged result can be checked as it streams, and nodes to run them on.

use std::time::Duration;

use ringmerge::{Groups, Inputs, Job, Node, NodeBuilder, Order, Result};

pub const MIB: u64 = 1 << 20;

/// Record `n` of the result has the key `n` and is in map `n % maps`. A record has about 1 KB.
#[derive(Clone, Copy)]
pub struct Series {
    pub maps: u32,
    pub records_each: u64,
}

impl Series {
    pub const TINY: Self = Self::of(3, 2);
    /// Twice the memory of a [`small_node`].
    pub const SPILLING: Self = Self::of(64, 512);

    pub const fn of(maps: u32, records_each: u64) -> Self {
        Self { maps, records_each }
    }

    pub fn records(self) -> u64 {
        u64::from(self.maps) * self.records_each
    }

    pub fn record(number: u64) -> ([u8; 8], [u8; 1000]) {
        (number.to_be_bytes(), [(number % 251) as u8; 1000])
    }

    pub fn numbers(self, map: u32) -> impl Iterator<Item = u64> + use<> {
        (u64::from(map)..self.records()).step_by(self.maps as usize)
    }

    pub fn push(self, inputs: &Inputs, maps: impl IntoIterator<Item = u32>) -> Result<()> {
        for map in maps {
            let mut writer = inputs.writer(map)?;
            for (key, value) in self.numbers(map).map(Self::record) {
                writer.push(&key, &value)?;
            }
            writer.finish()?;
        }
        Ok(())
    }

    /// Reads to the end, and panics at a wrong record.
    pub fn check(self, groups: &mut Groups) -> Result<()> {
        let mut number = 0;
        while let Some(record) = groups.next_record()? {
            let (key, value) = Self::record(number);
            assert!(record.key == key && record.value == value, "record {number}");
            number += 1;
        }
        assert_eq!(number, self.records());
        Ok(())
    }

    /// A reduce that has no map yet.
    pub fn start(self, node: &Node) -> (Inputs, Groups) {
        node.reduce(&Job::new(Order::raw()), self.maps).unwrap()
    }

    /// A whole reduce. Its error is the one that the groups give.
    pub fn run_job(self, node: &Node, job: &Job) -> Result<()> {
        let (inputs, mut groups) = node.reduce(job, self.maps)?;
        let pushed = self.push(&inputs, 0..self.maps);
        drop(inputs);
        self.check(&mut groups).and(pushed)
    }

    pub fn run(self, node: &Node) -> Result<()> {
        self.run_job(node, &Job::new(Order::raw()))
    }
}

/// The least memory that is promised to finish any job.
pub fn small_node() -> NodeBuilder {
    Node::builder().memory(16 * MIB).threads(2).scratch_dir(env!("CARGO_TARGET_TMPDIR"))
}

/// Polls for something that is sure to happen.
#[track_caller]
pub fn eventually(mut happened: impl FnMut() -> bool) {
    let mut pauses = std::iter::repeat_n(Duration::from_millis(2), 30_000);
    while !happened() {
        std::thread::sleep(pauses.next().expect("it never happened"));
    }
}

/// Waits until every reduce, page and byte of scratch has come back.
#[track_caller]
pub fn assert_emptied(node: &Node) {
    eventually(|| {
        let now = node.snapshot();
        let reduces = now.memory.reduces_running + now.memory.reduces_queued;
        reduces == 0
            && now.memory.used_bytes + now.memory.pages_in_use + now.scratch.used_bytes == 0
    });
}
