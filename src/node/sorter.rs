//! The public handle of a sort.

use std::fmt;
use std::sync::Arc;

use futures_lite::future::block_on;

use crate::error::Result;
use crate::reduce::control::Control;
use crate::reduce::groups::Groups;
use crate::sort::{ChunkSet, SortWriter};

/// Takes records in any order, and gives them back sorted. Made by
/// [`Node::sort`](crate::Node::sort).
///
/// The node's threads sort what has been pushed while you push more, and spill what does not fit.
/// The sort is stable: equal keys come in the order in which they were pushed. Dropping this
/// cancels it.
///
/// ```
/// use ringmerge::{Job, Node, Order};
///
/// let node = Node::builder().memory(64 << 20).start()?;
/// let mut sorter = node.sort(&Job::new(Order::raw()))?;
/// for (key, value) in [("pear", "green"), ("apple", "red"), ("pear", "yellow")] {
///     sorter.push(key.as_bytes(), value.as_bytes())?;
/// }
///
/// let (mut groups, mut values) = (sorter.finish()?, Vec::new());
/// while let Some(record) = groups.next_record()? {
///     values.push(record.value.escape_ascii().to_string());
/// }
/// assert_eq!(values, ["red", "green", "yellow"]);
/// # Ok::<(), ringmerge::Error>(())
/// ```
pub struct Sorter {
    // Dropped first, so that the sort ends as cancelled and not as unfinished.
    groups: Groups,
    writer: SortWriter,
    staging: Arc<ChunkSet>,
}

impl Sorter {
    pub(super) fn new(staging: Arc<ChunkSet>, groups: Groups) -> Result<Self> {
        Ok(Self { groups, writer: SortWriter::new(&staging)?, staging })
    }

    /// Adds a record. Blocks while the sort waits for its turn on the node, for cores or for the
    /// disk.
    ///
    /// # Errors
    /// If the key or the record is too large, the record is not added, and the sort goes on. Any
    /// other error has ended the sort, and may have been caused by an earlier record.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.writer.push(key, value)
    }

    /// Adds a record to a partition of a [partitioned sort](crate::Node::sort_partitioned).
    ///
    /// # Errors
    /// As [`push`](Self::push).
    #[inline]
    pub fn push_to(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        self.writer.push_to(partition, key, value)
    }

    /// As [`push`](Self::push), for any async runtime. It yields to other tasks every few KiB. If
    /// the future is dropped while it is pending, the record has not been added.
    ///
    /// # Errors
    /// As `push`.
    #[inline]
    pub async fn push_async(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.writer.push_async(key, value).await
    }

    /// As [`push_to`](Self::push_to), for any async runtime.
    ///
    /// # Errors
    /// As `push`.
    #[inline]
    pub async fn push_to_async(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        self.writer.push_to_async(partition, key, value).await
    }

    /// A writer for another thread or task. Among equal keys, the sorter's own records come first,
    /// then each writer's in the order in which the writers were made. So the result does not
    /// depend on thread scheduling.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) after 1,023 writers.
    pub fn writer(&self) -> Result<SortWriter> {
        SortWriter::new(&self.staging)
    }

    /// A handle to cancel this sort or watch its progress from another thread.
    pub fn control(&self) -> Control {
        self.groups.control()
    }

    /// Ends the input, and returns the sorted records.
    ///
    /// # Errors
    /// [`Error::Unfinished`](crate::Error::Unfinished) unless every writer has been finished, or
    /// whatever has ended the sort.
    pub fn finish(self) -> Result<Groups> {
        block_on(self.finish_async())
    }

    /// As [`finish`](Self::finish), for any async runtime.
    ///
    /// # Errors
    /// As `finish`.
    pub async fn finish_async(self) -> Result<Groups> {
        self.writer.finish_async().await?;
        self.staging.close().map(|()| self.groups)
    }
}

impl fmt::Debug for Sorter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sorter").field(&self.control().progress()).finish()
    }
}
