//! How many slabs a merge has in flight and how large they are, given the memory that it can spare.

use super::{Policy, Shape, Weight};

/// Some 64 reads in flight keep a drive busy, and more only cost memory.
const READS_AHEAD: u64 = 64;
const READ_AHEAD_PAGES_MAX: u64 = 7;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Width {
    /// How many slabs are being merged, or are waiting for the consumer.
    pub slots: usize,
    pub slab_bytes_min: u64,
    pub slab_bytes_max: u64,
    /// How many finished chunks of its worker's output a slab may hold.
    pub chunks: usize,
    pub chunk_bytes: u64,
    /// The pages to read ahead for each input on disk.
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
        if self.slots == 1 {
            self.slab_bytes_max
        } else {
            self.slab_bytes_min.max(self.slab_bytes_max / 4)
        }
    }

    /// The size for the next slabs, after one of `size_bytes` has made `chunks`. A slab whose
    /// chunks outnumber its queue would wait for the consumer, and leave its core idle.
    pub fn next_slab_bytes(&self, before_bytes: u64, size_bytes: u64, chunks: u64) -> u64 {
        let fitting_bytes = match chunks {
            0 | 1 => u64::MAX,
            _ if self.slots == 1 => u64::MAX,
            _ => size_bytes * self.chunks as u64 / chunks,
        };
        fitting_bytes.min(2 * before_bytes).clamp(self.slab_bytes_min, self.slab_bytes_max)
    }
}

/// The sums over a merge's inputs that its width depends on.
#[derive(Default)]
pub(super) struct Demand {
    inputs: u64,
    readers: u64,
    pub raw_bytes: u64,
    socket_bytes: u64,
    own: Weight,
    /// One more block of each input.
    second: Weight,
    /// For each input that may hold more than two blocks: its length in blocks, and the memory of
    /// one block.
    blocks: Vec<(f32, Weight)>,
    is_any_costly: bool,
    pub is_any_supplied: bool,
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
            let blocks = shape.raw_bytes as f32 / shape.block_bytes as f32;
            demand.blocks.extend((blocks > 0.5).then_some((blocks, shape.block)));
            demand.is_any_costly |= shape.is_costly;
            demand.is_any_supplied |= shape.is_supplied;
        }
        demand
    }

    /// The best width that costs at most `spare_bytes` more than the narrowest.
    pub(super) fn width(&self, demand: &Demand, spare_bytes: u64) -> Width {
        let Demand { inputs, readers, raw_bytes, .. } = *demand;
        let (page_bytes, threads) = (self.page_bytes, self.threads as u64);
        // A slab starts with a search and cache misses in each input, so each should give it a good
        // part of a page.
        let wanted_bytes = (inputs * page_bytes / 4).clamp(8 * page_bytes, 192 * page_bytes);
        let wanted_bytes = self.slab_bytes.unwrap_or(wanted_bytes);
        let narrowest = self.width_of(demand, 1, wanted_bytes, 1, 0);
        if raw_bytes <= 2 * page_bytes && readers == 0 && !demand.is_any_costly {
            let chunk_bytes =
                (4 * raw_bytes).next_power_of_two().clamp(page_bytes.min(4096), page_bytes);
            // This merge's three chunks need less than a page each, and its three saved keys cannot
            // be longer than its inputs.
            let saved_bytes = 3
                * (page_bytes - chunk_bytes
                    + (self.merge_heap_bytes / 2).saturating_sub(raw_bytes));
            let total =
                Weight { heap_bytes: narrowest.total.heap_bytes - saved_bytes, ..narrowest.total };
            return Width { is_inline: true, chunk_bytes, total, ..narrowest };
        }

        if spare_bytes < self.slot_bytes(1) {
            return narrowest;
        }
        let cost =
            |width: &Width| width.total.bytes(page_bytes) - narrowest.total.bytes(page_bytes);
        // The operating system already reads ahead on a connection.
        let least_ahead = u64::from(demand.socket_bytes == 0);
        let read_ahead_pages = (READS_AHEAD / readers.max(1))
            .clamp(least_ahead, READ_AHEAD_PAGES_MAX)
            .min(spare_bytes / 3 / page_bytes / readers.max(1));
        let least_bytes = self.slab_bytes_min(inputs).min(wanted_bytes);
        let full_bytes =
            self.slab_bytes.unwrap_or(wanted_bytes.min(raw_bytes / (4 * threads)).max(least_bytes));
        // With two slabs for each thread, none idles while the oldest slab is being consumed.
        let all_slots = (2 * threads).min(raw_bytes.div_ceil(full_bytes).max(2));
        // Give up output chunks first, since slabs shrink by themselves if a worker runs short of
        // them. Then shrink slabs to a quarter, and then reduce their number.
        let smaller = [(1, 1), (1, 2), (1, 4), (2, 4), (4, 4)].map(|parts| (all_slots, parts));
        let fewer = std::iter::successors(Some(all_slots), |slots| {
            Some(slots * 3 / 4).filter(|&slots| slots > 1)
        });
        (smaller.into_iter().chain(fewer.map(|slots| (slots, (4, 4)))))
            .chain([(2, (8, 8)), (2, (16, 16))])
            .map(|(slots, (slab_part, output_part))| {
                let (slab_bytes, chunks) =
                    (full_bytes / slab_part, full_bytes / output_part / page_bytes + 1);
                // The caller sets the slab size for a fold, which makes no chunks, so few are
                // needed.
                let chunks = if self.slab_bytes.is_some() { chunks.min(4) } else { chunks };
                self.width_of(demand, slots, slab_bytes.max(least_bytes), chunks, read_ahead_pages)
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

    /// The smallest slab. Below this size, starting a slab costs more than another core gains.
    fn slab_bytes_min(&self, inputs: u64) -> u64 {
        (inputs * self.page_bytes / 16).clamp(self.page_bytes, 32 * self.page_bytes)
    }

    fn width_of(
        &self,
        demand: &Demand,
        slots: u64,
        slab_bytes: u64,
        chunks: u64,
        read_ahead_pages: u64,
    ) -> Width {
        // Blocks are held by the slabs in flight, and loaded for two more. Each input's second
        // block covers some of that, and is all that a merge of one slab at a time has.
        let held_bytes = if slots == 1 { 0 } else { (slots + 2) * slab_bytes };
        let held_share = (held_bytes as f32 / demand.raw_bytes as f32).min(1.0);
        let blocks = if slots == 1 { &[][..] } else { &demand.blocks };
        let [pages, heap_bytes] =
            blocks.iter().fold([0.0; 2], |[pages, heap_bytes], (blocks, weight)| {
                let more = (blocks * held_share - 0.5).max(0.0);
                [pages + more * weight.pages as f32, heap_bytes + more * weight.heap_bytes as f32]
            });
        let mut shared = demand.second;
        shared += Weight { pages: pages.ceil() as u64, heap_bytes: heap_bytes as u64 };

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
            slab_bytes_min: self
                .slab_bytes
                .unwrap_or(self.slab_bytes_min(demand.inputs))
                .min(slab_bytes),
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
