//! What a reduce does with its records.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::fetch::OnePass;
#[cfg(feature = "net")]
use crate::fetch::shuffle::Shuffle;
use crate::format::{CipherKey, Codec};
use crate::kernel::Order;
use crate::merge::foreign::{ForeignCombiner, ForeignOrder};
use crate::merge::{Combiner, Emitter, Grouping, Record, SharedCombiner};

/// The order, codec and combiner of a reduce. One job can start any number of reduces.
#[derive(Clone)]
pub struct Job {
    pub(super) order: Order,
    pub(super) codec: Codec,
    pub(super) codec_buffer_bytes: usize,
    pub(super) grouping: Option<Grouping>,
    pub(super) combiner: Option<Combiner>,
    pub(super) foreign_order: Option<Arc<dyn ForeignOrder>>,
    pub(super) foreign_combiner: Option<SharedCombiner>,
    pub(super) cipher_key: Option<CipherKey>,
    pub(super) merge_factor: usize,
    pub(super) one_pass: OnePass,
    pub(super) range_bytes: Option<u64>,
    #[cfg(feature = "net")]
    pub(super) shuffle: Option<Shuffle>,
}

impl Job {
    /// A job whose map outputs are sorted in `order` and not compressed.
    pub fn new(order: Order) -> Self {
        Self {
            order,
            codec: Codec::None,
            codec_buffer_bytes: Codec::BUFFER_BYTES,
            grouping: None,
            combiner: None,
            foreign_order: None,
            foreign_combiner: None,
            cipher_key: None,
            merge_factor: u32::MAX as usize,
            one_pass: OnePass::Never,
            range_bytes: None,
            #[cfg(feature = "net")]
            shuffle: None,
        }
    }

    /// A job whose comparator is foreign: it runs in the Hadoop job's JVM. It cannot be used to
    /// sort.
    #[doc(hidden)]
    pub fn in_foreign_order(order: Arc<dyn ForeignOrder>) -> Self {
        let foreign_order = Some(Arc::clone(&order));
        Self { foreign_order, ..Self::new(Order::custom(move |a, b| order.compare(a, b))) }
    }

    /// Sets a foreign combiner, which runs in the Hadoop job's JVM. It can serve only one reduce.
    #[doc(hidden)]
    #[must_use]
    pub fn foreign_combiner(mut self, combiner: impl ForeignCombiner + 'static) -> Self {
        self.foreign_combiner = Some(Arc::new(async_lock::Mutex::new(combiner)));
        self
    }

    /// Says that the map outputs are encrypted with this AES key, as under Hadoop's
    /// `mapreduce.job.encrypted-intermediate-data`. They are then always staged, and the node must
    /// [encrypt its scratch](crate::NodeBuilder::encrypt_scratch). A wrong key shows as a wrong
    /// checksum.
    ///
    /// # Errors
    /// If the key is not of 16, 24 or 32 bytes.
    pub fn encrypted(mut self, key: &[u8]) -> Result<Self> {
        let problem = || format!("an AES key has 16, 24 or 32 bytes, and not {}", key.len());
        self.cipher_key = Some(CipherKey::new(key).ok_or_else(|| Error::Invalid(problem()))?);
        Ok(self)
    }

    /// The codec of the map outputs. Records pushed to a [`MapWriter`](crate::MapWriter) have none.
    #[must_use]
    pub fn codec(mut self, codec: Codec) -> Self {
        self.codec = codec;
        self
    }

    /// The `io.compression.codec.*.buffersize` with which snappy or LZ4 map outputs were written.
    #[must_use]
    pub fn codec_buffer_bytes(mut self, bytes: usize) -> Self {
        self.codec_buffer_bytes = bytes;
        self
    }

    /// Makes one group of neighbouring keys for which `same_group(previous, key)` holds, as a
    /// secondary sort needs. Without it, a group is the keys that are equal in the order.
    #[must_use]
    pub fn grouping(
        mut self,
        same_group: impl Fn(&[u8], &[u8]) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.grouping = Some(Arc::new(same_group));
        self
    }

    /// Shrinks what is spilled: `combine` is given one or more records with equal keys, and emits
    /// what should stand for them.
    ///
    /// As in Hadoop, it may see any subset of a key's records, its own output among them, any
    /// number of times or never. So the reducer's result must not depend on it. It runs on the
    /// node's threads, and its error ends the reduce as
    /// [`Error::Combiner`](crate::Error::Combiner). Under [`Order::key_fields`] it never runs,
    /// since a reducer may distinguish keys that are equal in that order.
    ///
    /// ```
    /// # use ringmerge::{Job, Order};
    /// let job = Job::new(Order::raw()).combiner(|records, out| {
    ///     let mut sum = 0;
    ///     for record in records {
    ///         sum += u64::from_be_bytes(record.value.try_into()?);
    ///     }
    ///     out.emit(records[0].key, &sum.to_be_bytes());
    ///     Ok::<(), std::array::TryFromSliceError>(())
    /// });
    /// ```
    #[must_use]
    pub fn combiner<E>(
        mut self,
        combine: impl Fn(&[Record<'_>], &mut Emitter<'_>) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.combiner =
            Some(Arc::new(move |records, out| combine(records, out).map_err(Into::into)));
        self
    }

    /// The most runs on disk that one merge reads, 2 or more. By default only the memory limits it.
    #[must_use]
    pub fn merge_factor(mut self, runs: usize) -> Self {
        self.merge_factor = runs.min(u32::MAX as usize);
        self
    }

    /// Merges map outputs from files and servers as they are read. By default they are staged.
    #[must_use]
    pub fn one_pass(mut self, mode: OnePass) -> Self {
        self.one_pass = mode;
        self
    }

    /// Sets the target size of the ranges of [`fold_ranges`](crate::Groups::fold_ranges): each
    /// state gets between `bytes / 2` and `bytes` of records. The target is clamped to between one
    /// page and 1 GiB. Ranges are smaller unless half of the node's memory holds two ranges for
    /// each thread, plus two. No record is delivered before its whole range is ready.
    #[must_use]
    pub fn range_bytes(mut self, bytes: u64) -> Self {
        self.range_bytes = Some(bytes);
        self
    }

    /// Allows [`Source::shuffle`](crate::Source::shuffle).
    #[cfg(feature = "net")]
    #[must_use]
    pub fn shuffle(mut self, shuffle: Shuffle) -> Self {
        self.shuffle = Some(shuffle);
        self
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("order", &self.order)
            .field("codec", &self.codec)
            .finish_non_exhaustive()
    }
}
