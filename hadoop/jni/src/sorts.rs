//! One map task's sorts, on a node of their own. Dropping them ends every thread and frees all memory.
//!
//! There are two *slots*, so that a combiner can read one sort while it fills the other. A slot's sort
//! starts with its first push, takes no more after its first read, and is gone after its last.
//!
//! ```text
//! pushed = { i32 key length, i32 value length, key, value }*     the lengths are little-endian
//! read   = IFile records, all whole and of one partition
//! ```

use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use futures_lite::FutureExt;
use futures_lite::future::block_on;
use ringmerge::{Error, Groups, Inputs, Job, Node, Sorter};

use crate::key_form::KeyForm;
use crate::reader::BATCH_BYTES;
use crate::settings::SortSettings;

pub enum Read<'a> {
    Batch { partition: u32, bytes: &'a [u8] },
    NotYet,
    End,
}

pub struct Sorts {
    slots: [Option<Sort>; 2],
    keys: KeyForm,
    is_order_foreign: bool,
    pushed: Vec<u8>,
    read: Vec<u8>,
    /// By the sorts that have ended.
    pub spilled_records: u64,
    /// It is dropped after the handles of its sorts.
    pub node: Node,
    /// It outlives the node's threads, so that a thread of Java's releases its Java objects.
    job: Job,
}

enum Sort {
    Filling(Sorter),
    /// Under the job's own comparator, Java sorts each batch and the engine merges them.
    Merging {
        inputs: Inputs,
        batches: u32,
        groups: Groups,
    },
    /// The last record that was read may belong to the next batch.
    Reading {
        groups: Groups,
        holds_record: bool,
    },
}

impl Sorts {
    pub fn start(SortSettings { node, job, keys, is_order_foreign }: SortSettings) -> Result<Self> {
        let (slots, pushed, read, spilled_records) = Default::default();
        let node = node.start()?;
        Ok(Self { slots, keys, is_order_foreign, pushed, read, spilled_records, node, job })
    }

    /// Adds the records that `fill` writes to `len` bytes.
    pub fn push(
        &mut self,
        slot: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.pushed.resize(len, 0);
        fill(&mut self.pushed)?;
        if self.slots[slot].is_none() {
            self.slots[slot] = Some(self.new_sort()?);
        }
        match self.slots[slot].as_mut().expect("the sort has started") {
            Sort::Filling(sorter) => {
                for (key, value) in records(&mut self.pushed) {
                    let (partition, key) = self.keys.encode(key)?;
                    sorter.push_to(partition, key, value)?;
                }
            }
            Sort::Merging { inputs, batches, groups } => {
                let write = async {
                    let mut writer = inputs.writer(*batches)?;
                    for (key, value) in records(&mut self.pushed) {
                        writer.push_async(key, value).await?;
                    }
                    writer.finish_async().await
                };
                // The merges come first, since they have the cause of a failure.
                block_on(run_merges(groups).or(write))?;
                *batches += 1;
            }
            Sort::Reading { .. } => unreachable!("Java reads a sort to its end"),
        }
        Ok(())
    }

    fn new_sort(&self) -> Result<Sort> {
        Ok(if self.is_order_foreign {
            let (inputs, groups) = self.node.reduce_uncounted(&self.job)?;
            Sort::Merging { inputs, batches: 0, groups }
        } else if self.keys == KeyForm::Partitioned {
            Sort::Filling(self.node.sort_partitioned(&self.job)?)
        } else {
            Sort::Filling(self.node.sort(&self.job)?)
        })
    }

    /// Waits for the next batch: in one of the engine's own orders, up to `timeout`.
    pub fn read(&mut self, slot: usize, timeout: Duration) -> Result<Read<'_>> {
        let [sort, other] = self.slots.get_disjoint_mut([slot, 1 - slot])?;
        *sort = sort.take().map(Sort::end_input).transpose()?;
        let Some(Sort::Reading { groups, holds_record }) = sort else { return Ok(Read::End) };
        let has_record = match other {
            _ if *holds_record => true,
            // This sort may be waiting for memory that the other has to spill.
            Some(Sort::Merging { groups: other, .. }) => {
                let next = async { Ok(groups.next_record_async().await?.is_some()) };
                block_on(next.or(run_merges(other)))?
            }
            _ if groups.wait_record(timeout)? => groups.next_record()?.is_some(),
            _ => return Ok(Read::NotYet),
        };
        if !has_record {
            self.spilled_records += groups.control().progress().spilled_records;
            *sort = None;
            return Ok(Read::End);
        }

        let (keys, bytes) = (self.keys, &mut self.read);
        let partition = keys.partition(groups.same_record());
        bytes.clear();
        keys.append(groups.same_record(), bytes);
        *holds_record = false;
        while bytes.len() < BATCH_BYTES
            && groups.wait_record(Duration::ZERO)?
            && let Some(record) = groups.next_record()?
        {
            if keys.partition(record) != partition {
                *holds_record = true;
                break;
            }
            keys.append(record, bytes);
        }
        Ok(Read::Batch { partition, bytes })
    }
}

impl Sort {
    fn end_input(self) -> Result<Self, Error> {
        let groups = match self {
            Self::Filling(sorter) => sorter.finish()?,
            Self::Merging { inputs, batches, groups } => {
                inputs.set_count(batches)?;
                groups
            }
            reading => return Ok(reading),
        };
        Ok(Self::Reading { groups, holds_record: false })
    }
}

/// Runs the merges of a sort that is still being filled, until it fails. In a foreign order they run only
/// while it is being read.
async fn run_merges<T>(groups: &mut Groups) -> Result<T, Error> {
    groups.next_record_async().await?;
    pending().await
}

#[inline(always)]
fn records(mut batch: &mut [u8]) -> impl Iterator<Item = (&mut [u8], &[u8])> {
    std::iter::from_fn(move || {
        let (lengths, rest) = std::mem::take(&mut batch).split_first_chunk_mut()?;
        let lengths = u64::from_le_bytes(*lengths);
        let (key, rest) = rest.split_at_mut(lengths as u32 as usize);
        let value;
        (value, batch) = rest.split_at_mut((lengths >> 32) as usize);
        Some((key, &*value))
    })
}
