//! How many slabs a merge has in flight and how large they are, given the memory that it can spare.

use super::{Policy, Shape, Weight};

/// Some 64 reads in flight keep a drive busy, and more only cost memory.
const READS_AHEAD: u64 = 64;
const READ_AHEAD_PAGES_MAX: u64 = 7;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Width {
    /// How many slabs are being merged, or are waiting for the consumer.
    pub slots: usize,
    pub slab_bytes_max: u64,
    /// How many finished chunks of its worker's output a slab may hold.
    pub chunks: usize,
    pub chunk_bytes: u64,
    /// For each input on disk.
    pub read_ahead_pages: u64,
    /// The room for blocks that the inputs share.
    pub shared: Weight,
    /// The most that the buffers of all blocks take.
    pub buffers_bytes: u64,
    /// Whether the merge is so small that its consumer's thread does all of it.
    pub is_inline: bool,
    /// What to charge for the whole merge.
    pub total: Weight,
}

impl Width {
    /// The first slabs are small, so that the first records come soon.
    pub fn first_slab_bytes(&self) -> u64 {
        if self.slots == 1 { self.slab_bytes_max } else { self.slab_bytes_max / 4 }
    }

    /// The size for the next slabs, after one of `size_bytes` has made `chunks`. A slab whose chunks
    /// outnumber its queue would wait for the consumer, and leave its core idle.
    pub fn next_slab_bytes(&self, before_bytes: u64, size_bytes: u64, chunks: u64) -> u64 {
        let fitting_bytes = match chunks {
            0 | 1 => u64::MAX,
            _ if self.slots == 1 => u64::MAX,
            _ => size_bytes * self.chunks as u64 / chunks,
        };
        fitting_bytes.min(2 * before_bytes).clamp(self.slab_bytes_max / 8, self.slab_bytes_max)
    }
}

/// The sums over a merge's inputs that its width depends on.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    inputs: u64,
    readers: u64,
    raw_bytes: u64,
    socket_bytes: u64,
    own: Weight,
    /// One more block of each input, and the records in those.
    second: Weight,
    second_bytes: u64,
    /// What the most costly input holds on to for a page's worth of records.
    heaviest: Weight,
    is_any_costly: bool,
    /// What each slab's worker needs besides its chunks.
    worker_bytes: u64,
}

impl Policy {
    pub(super) fn demand<'a>(
        &self,
        shapes: impl Iterator<Item = &'a Shape>,
        worker_bytes: u64,
    ) -> Demand {
        let mut demand = Demand { worker_bytes, ..Demand::default() };
        for shape in shapes {
            demand.inputs += 1;
            demand.readers += u64::from(shape.on_disk);
            demand.raw_bytes += shape.raw_bytes;
            demand.socket_bytes += shape.socket_bytes;
            demand.own += shape.own;
            demand.second += shape.block;
            demand.second_bytes += shape.block_bytes.min(shape.raw_bytes);
            let heap_bytes = shape.block.heap_bytes * self.page_bytes / shape.block_bytes;
            demand.heaviest.pages = demand.heaviest.pages.max(shape.block.pages);
            demand.heaviest.heap_bytes = demand.heaviest.heap_bytes.max(heap_bytes);
            demand.is_any_costly |= shape.is_costly;
        }
        demand
    }

    /// The best width that costs at most `spare_bytes` more than the narrowest.
    pub(super) fn width(&self, demand: &Demand, spare_bytes: u64) -> Width {
        let Demand { inputs, readers, raw_bytes, .. } = *demand;
        let (page_bytes, threads) = (self.page_bytes, self.threads as u64);
        // A cut costs a search in each input, so each should give a slab a good part of a page.
        let wanted_bytes = (inputs * page_bytes / 4).clamp(8 * page_bytes, 32 * page_bytes);
        let narrowest = self.width_of(demand, 1, wanted_bytes, 1, 0);
        if raw_bytes <= 2 * page_bytes && readers == 0 && !demand.is_any_costly {
            let chunk_bytes =
                (4 * raw_bytes).next_power_of_two().clamp(page_bytes.min(4096), page_bytes);
            return Width { is_inline: true, chunk_bytes, ..narrowest };
        }

        let cost =
            |width: &Width| width.total.bytes(page_bytes) - narrowest.total.bytes(page_bytes);
        // The kernel already reads ahead on a connection.
        let least_ahead = u64::from(demand.socket_bytes == 0);
        let read_ahead_pages = (READS_AHEAD / readers.max(1))
            .clamp(least_ahead, READ_AHEAD_PAGES_MAX)
            .min(spare_bytes / 3 / page_bytes / readers.max(1));
        let full_bytes = wanted_bytes.min(raw_bytes / (4 * threads)).max(page_bytes);
        // With two slabs for each thread, none idles while the oldest slab is being consumed.
        let all_slots = (2 * threads).min(raw_bytes.div_ceil(full_bytes).max(2));
        // Slabs shrink to a quarter before their number does.
        let smaller = [1, 2, 4].map(|part| (all_slots, full_bytes / part));
        let fewer = std::iter::successors(Some(all_slots), |slots| {
            Some(slots * 3 / 4).filter(|&slots| slots > 1)
        });
        let candidates = smaller.into_iter().chain(fewer.map(|slots| (slots, full_bytes / 4)));
        candidates
            .chain([(2, full_bytes / 8), (2, full_bytes / 16)])
            .map(|(slots, slab_bytes)| {
                let slab_bytes = slab_bytes.max(page_bytes);
                self.width_of(
                    demand,
                    slots,
                    slab_bytes,
                    slab_bytes / page_bytes + 1,
                    read_ahead_pages,
                )
            })
            .find(|width| cost(width) <= spare_bytes)
            .unwrap_or(narrowest)
    }

    /// How much more than the narrowest width the best one costs.
    pub(super) fn widening_bytes(&self, demand: &Demand) -> u64 {
        let [narrowest, widest] =
            [0, u64::MAX].map(|spare_bytes| self.width(demand, spare_bytes).total);
        widest.bytes(self.page_bytes) - narrowest.bytes(self.page_bytes)
    }

    fn width_of(
        &self,
        demand: &Demand,
        slots: u64,
        slab_bytes: u64,
        chunks: u64,
        read_ahead_pages: u64,
    ) -> Width {
        // Blocks are held by the slabs in flight, and loaded for three more. Each input's second block
        // covers some of that, and is all that a merge of one slab at a time has.
        let held_bytes = if slots == 1 { 0 } else { (slots + 3) * slab_bytes };
        let more_pages = held_bytes
            .min(demand.raw_bytes)
            .saturating_sub(demand.second_bytes / 4)
            .div_ceil(self.page_bytes);
        let mut shared = demand.second;
        shared += Weight {
            pages: more_pages * demand.heaviest.pages,
            heap_bytes: more_pages * demand.heaviest.heap_bytes,
        };

        let slot_bytes =
            self.slot_bytes(chunks) + demand.worker_bytes + demand.inputs * self.slab_input_bytes;
        let mut total = Weight {
            pages: demand.readers * read_ahead_pages,
            heap_bytes: self.consumer_bytes() + slots * slot_bytes + demand.socket_bytes,
        };
        total += demand.own;
        total += shared;
        Width {
            slots: slots as usize,
            slab_bytes_max: slab_bytes,
            chunks: chunks as usize,
            chunk_bytes: self.page_bytes,
            read_ahead_pages,
            shared,
            buffers_bytes: demand.own.heap_bytes + shared.heap_bytes + slots * self.slot_heap_bytes,
            is_inline: false,
            total,
        }
    }
}
