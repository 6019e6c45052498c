//! One map task's sorts, on a node of their own. Dropping them ends every thread and frees all memory.
//!
//! There are two *slots*, so that a combiner can read one sort while it fills the other. A sort
//! starts with its first push, accepts no pushes after its first read, and is dropped at its end.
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
    /// The records spilled by the sorts that have ended.
    pub spilled_records: u64,
    /// Declared after `slots`, so that it is dropped after the sorts.
    pub node: Node,
    /// Declared last, so that the job outlives the node's threads and its JNI references are
    /// released on a Java thread.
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
    /// `holds_record` means that the last record read starts a new partition and was not returned.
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

    /// Adds a batch to a slot's sort. `fill` writes the batch into a buffer of `len` bytes.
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
        let [sort, other] = self.slots.get_disjoint_mut([slot, 1 - slot])?;
        match sort.as_mut().expect("the sort has started") {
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
                // Poll the merges first: if the sort fails, their error has the root cause.
                block_on(run_merges(groups).or(run_merges_of(other)).or(write))?;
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

    /// Waits for the next batch. The wait is limited to `timeout`, except while the other slot is
    /// being filled under the job's comparator.
    pub fn read(&mut self, slot: usize, timeout: Duration) -> Result<Read<'_>> {
        let [sort, other] = self.slots.get_disjoint_mut([slot, 1 - slot])?;
        *sort = sort.take().map(Sort::end_input).transpose()?;
        let Some(Sort::Reading { groups, holds_record }) = sort else { return Ok(Read::End) };
        let has_record = match other {
            _ if *holds_record => true,
            Some(Sort::Merging { .. }) => {
                let next = async { Ok(groups.next_record_async().await?.is_some()) };
                block_on(next.or(run_merges_of(other)))?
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

/// Drives the merges of a sort that is still being filled, and returns only if it fails. Under the
/// job's comparator, merges run only while the sort's `Groups` is polled.
async fn run_merges<T>(groups: &mut Groups) -> Result<T, Error> {
    groups.next_record_async().await?;
    pending().await
}

/// As [`run_merges`], for the slot that Java is not calling. Its merges hold and free memory that
/// the called slot may be waiting for.
async fn run_merges_of<T>(other: &mut Option<Sort>) -> Result<T, Error> {
    match other {
        Some(Sort::Merging { groups, .. }) => run_merges(groups).await,
        _ => pending().await,
    }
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

#[cfg(test)]
mod tests;
