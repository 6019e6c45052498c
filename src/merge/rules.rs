//! The settings that all merges of one reduce share, and the memory costs that follow from them.

use std::sync::Arc;

use super::Combiner;
use super::foreign::{ForeignCombiner, ForeignOrder};
use super::record::{Entry, HEADER_BYTES_MAX, Keying, OWN_KEY_HEADER_BYTES, PARTITION_BYTES};
use super::scan::Scanned;
use crate::format::{CipherKey, Codec, KeyFields};
use crate::kernel::Order;
use crate::memory::Limits;
use crate::plan::{MergeKind, Policy, Shape, Weight};

/// The memory for an input's task and queue, and for the bookkeeping of two blocks.
const INPUT_BYTES: u64 = 2048;

/// What a slab holds for each of its inputs: scanned records, a part of the tree, a slice.
const SLAB_INPUT_BYTES: u64 = size_of::<Scanned>() as u64 + 256;

/// Whether a key belongs to the group of the key before it.
pub(crate) type Grouping = Arc<dyn Fn(&[u8], &[u8]) -> bool + Send + Sync>;

pub(crate) type SharedCombiner = Arc<async_lock::Mutex<dyn ForeignCombiner>>;

pub(crate) struct Rules {
    /// The order of the keys in blocks, and of the records' own keys. They differ if records are
    /// rekeyed.
    pub order: Order,
    pub own_order: Order,
    pub keying: Keying,
    /// If this is set, map outputs are [rekeyed](super::rekey) as they are read.
    pub key_fields: Option<Arc<KeyFields>>,
    pub grouping: Option<Grouping>,
    pub combiner: Option<Combiner>,
    /// If set, the foreign order merges each slab, and `order` calls its `compare`.
    pub foreign_order: Option<Arc<dyn ForeignOrder>>,
    pub foreign_combiner: Option<SharedCombiner>,
    /// What the map outputs are encrypted with.
    pub cipher_key: Option<CipherKey>,
    pub codec: Codec,
    pub codec_buffer_bytes: usize,
    /// The size of slabs, if the caller has chosen one.
    pub slab_bytes: Option<u64>,
    pub limits: Limits,
}

/// How an input's bytes become blocks.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReadMode {
    pub on_disk: bool,
    /// The size of a decoder's output or of a supply's buffer, or zero.
    pub decoded_bytes: u64,
    pub is_rekeyed: bool,
}

impl ReadMode {
    /// An upper bound on an input's length. The `raw_bytes` of a compressed input is only its
    /// sender's claim, and that of a supply is a guess.
    fn bound(self, raw_bytes: u64) -> u64 {
        if self.decoded_bytes == 0 { raw_bytes } else { u64::MAX }
    }
}

impl Rules {
    pub fn new(order: &Order, limits: Limits) -> Self {
        let key_fields = order.fields().cloned();
        Self {
            order: if key_fields.is_some() { Order::raw() } else { order.clone() },
            own_order: order.clone(),
            keying: if key_fields.is_some() { Keying::Rekeyed } else { Keying::Own },
            key_fields,
            grouping: None,
            combiner: None,
            foreign_order: None,
            foreign_combiner: None,
            cipher_key: None,
            codec: Codec::None,
            codec_buffer_bytes: Codec::BUFFER_BYTES,
            slab_bytes: None,
            limits,
        }
    }

    /// The rules of a sort in which a partition comes before the key.
    pub fn partitioned(self) -> Self {
        let order = self.own_order.of_sort_keys(PARTITION_BYTES);
        Self { order, keying: Keying::Partitioned, ..self }
    }

    /// As in Hadoop, the foreign combiner runs only in merges from memory to disk.
    pub(super) fn foreign_combiner_of(&self, kind: MergeKind) -> Option<&SharedCombiner> {
        self.foreign_combiner.as_ref().filter(|_| kind == MergeKind::MemoryToDisk)
    }

    /// Whether a plan of this kind calls foreign code, and so must run inside the reader's calls.
    pub fn runs_on_reader(&self, kind: MergeKind) -> bool {
        let compares = !matches!(kind, MergeKind::Evict | MergeKind::Stage);
        compares && self.foreign_order.is_some() || self.foreign_combiner_of(kind).is_some()
    }

    /// The longest record in a run. The merge's memory holds the record's start, and the reserve
    /// for long records holds the rest.
    pub fn run_record_bytes_max(&self) -> u64 {
        self.limits.record_bytes_max + (self.stitch_bytes() - HEADER_BYTES_MAX) as u64
    }

    /// The longest key in a block. A sort key can be longer than its key, by a few bytes a field.
    pub fn sort_key_bytes_max(&self) -> usize {
        let key_bytes = self.limits.key_bytes_max as usize;
        if self.keying.is_rekeyed() { key_bytes * 3 / 2 } else { key_bytes }
    }

    /// The size of a supply's buffers.
    pub fn supply_bytes(&self) -> u64 {
        self.limits.page_bytes.min(128 << 10)
    }

    /// The most that is copied to stitch a record that straddles two pages. Always covers the key.
    pub(super) fn stitch_bytes(&self) -> usize {
        let own_key_bytes = OWN_KEY_HEADER_BYTES + self.limits.key_bytes_max as usize;
        HEADER_BYTES_MAX
            + self.sort_key_bytes_max()
            + if self.keying.is_rekeyed() { own_key_bytes } else { 0 }
    }

    /// A stitched record up to this size is an ordinary allocation. Larger ones use the window's
    /// buffers.
    pub(super) fn small_stitch_bytes(&self) -> usize {
        self.limits.page_bytes as usize / 64
    }

    /// The most that one record of a plain input of `raw_bytes` takes, with its sort key.
    fn rekeyed_record_bytes(&self, raw_bytes: u64) -> u64 {
        let specs = self.key_fields.as_ref().map_or(0, |fields| fields.specs() as u64);
        raw_bytes.saturating_add(32).saturating_mul(1 + 2 * specs)
    }

    /// Log2 of the length of a stretch. A block marks one record start for each stretch.
    pub(super) fn mark_shift(&self) -> u32 {
        (self.limits.page_bytes.ilog2() - 4).min(8)
    }

    /// Entries in a batch: enough to amortize the cost of a batch, few enough for the L1 cache.
    pub fn batch_len(&self) -> usize {
        (self.limits.page_bytes as usize / 128).min(384)
    }

    /// The most bytes of records in a block that is not one long record.
    pub(super) fn block_bytes(&self, reading: ReadMode, raw_bytes: u64) -> u64 {
        match reading {
            ReadMode { is_rekeyed: true, .. } => (self.limits.page_bytes)
                .max(self.stitch_bytes() as u64)
                .min(self.rekeyed_record_bytes(reading.bound(raw_bytes))),
            ReadMode { decoded_bytes: 0, .. } => self.limits.page_bytes,
            ReadMode { decoded_bytes, .. } => decoded_bytes,
        }
    }

    /// The memory that a block keeps allocated, apart from a large stitched record.
    pub(super) fn block_weight(&self, reading: ReadMode, raw_bytes: u64) -> Weight {
        let (block_bytes, raw_bytes) =
            (self.block_bytes(reading, raw_bytes), reading.bound(raw_bytes));
        let marked_bytes =
            if reading.is_rekeyed { block_bytes } else { block_bytes.min(raw_bytes) };
        let marks_bytes = (marked_bytes >> self.mark_shift()) * 4;
        let has_buffer = reading.is_rekeyed || reading.decoded_bytes > 0;
        Weight {
            pages: u64::from(reading.on_disk && !has_buffer),
            heap_bytes: u64::from(has_buffer) * block_bytes
                + marks_bytes
                + raw_bytes.min(self.small_stitch_bytes() as u64),
        }
    }

    /// The shape of a segment of many pages, none of them resident, apart from a codec's state.
    pub fn shape(&self, reading: ReadMode, raw_bytes: u64) -> Shape {
        let block = self.block_weight(reading, raw_bytes);
        let stitch_bytes = reading.bound(raw_bytes).min(self.stitch_bytes() as u64);
        // Rekeying holds the block that it reads, a key and two sort keys.
        let rekeying_bytes = u64::from(reading.is_rekeyed) * {
            let keys_bytes =
                self.rekeyed_record_bytes(reading.bound(raw_bytes)).min(self.stitch_bytes() as u64);
            self.block_weight(ReadMode { is_rekeyed: false, ..reading }, raw_bytes).heap_bytes
                + 2 * keys_bytes
        };
        Shape {
            raw_bytes,
            on_disk: reading.on_disk,
            own: Weight {
                pages: reading.on_disk.into(),
                heap_bytes: INPUT_BYTES + block.heap_bytes + stitch_bytes + rekeying_bytes,
            },
            block,
            block_bytes: self.block_bytes(reading, raw_bytes),
            ..Shape::default()
        }
    }

    /// How this job's map outputs are read.
    pub fn map_reading(&self, on_disk: bool, is_compressed: bool) -> ReadMode {
        let decoded_bytes = self.codec.output_bytes(self.codec_buffer_bytes) as u64;
        let is_rekeyed = self.key_fields.is_some();
        ReadMode { on_disk, decoded_bytes: u64::from(is_compressed) * decoded_bytes, is_rekeyed }
    }

    pub fn supply_reading(&self) -> ReadMode {
        ReadMode { decoded_bytes: self.supply_bytes(), ..self.map_reading(false, false) }
    }

    pub(super) fn run_reading(&self, on_disk: bool, is_compressed: bool) -> ReadMode {
        let decoded_bytes = u64::from(is_compressed) * self.limits.page_bytes;
        ReadMode { on_disk, decoded_bytes, is_rekeyed: false }
    }

    pub fn policy(&self, maps: u32, merge_factor: usize) -> Policy {
        let (page_bytes, stitch_bytes) = (self.limits.page_bytes, self.stitch_bytes() as u64);
        let has_combiner = self.combiner.is_some() || self.foreign_combiner.is_some();
        let policy = |compresses_runs: bool| {
            let staging_bytes = self.codec.staging_bytes(self.codec_buffer_bytes) as u64;
            Policy {
                maps,
                page_bytes,
                merge_factor,
                memory_fan_in: (page_bytes as usize / 256).clamp(4, 1024),
                tiny_bytes: page_bytes / 16,
                threads: self.limits.threads,
                has_combiner,
                compresses_runs,
                slab_bytes: self.slab_bytes,
                // The horizon, and the start of a long record or the key of the caller's group.
                merge_heap_bytes: 2 * stitch_bytes,
                // A batch, a horizon, and the second buffer of a decoder that gathers a chunk.
                slot_heap_bytes: (self.batch_len() * size_of::<Entry>()) as u64
                    + stitch_bytes
                    + staging_bytes.max(u64::from(compresses_runs) * page_bytes),
                slab_input_bytes: SLAB_INPUT_BYTES,
                run_writer_bytes: (u64::from(compresses_runs) + 2 * u64::from(has_combiner))
                    * page_bytes,
                map_shape: self.shape(self.map_reading(true, self.codec != Codec::None), u64::MAX),
                run_shape: self.shape(self.run_reading(true, compresses_runs), u64::MAX),
            }
        };
        // A job that compresses its map outputs has chosen to spend CPU time on less I/O.
        let compressing = policy(self.codec != Codec::None);
        let has_room = compressing.smallest_merge_bytes() <= self.limits.merge_floor_bytes;
        if has_room { compressing } else { policy(false) }
    }
}
