//! Cuts a budget into its fixed parts. Performs no I/O.
//!
//! ```text
//! │ records │ outside │ floor │ floor │ ... one for each slot │ pool, lent fairly │
//!  1/8 or 2/8           ╰─ transit pages, room for one merge, a few data pages
//! ```

use crate::error::{Error, Result};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Where memory allows, a reduce has this many streams, or two for each thread. With more, a
/// thread's pages leave its cache between their read and their checksum.
const STREAMS_MIN: usize = 8;

/// Sizes that hold for the life of a node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub memory_bytes: u64,
    /// What is spent outside the ledger: on many threads, and on whatever the caller has reserved.
    pub outside_bytes: u64,
    /// How many reduces run at once.
    pub slots: usize,
    pub threads: usize,
    pub page_bytes: u64,
    pub key_bytes_max: u64,
    /// Also the size of a reserve in which long records are put together. A node of several slots has two.
    pub record_bytes_max: u64,
    /// The pages through which one reduce's map outputs arrive.
    pub transit_pages: u64,
    /// What each reduce can always have for merging.
    pub merge_floor_bytes: u64,
}

impl Limits {
    pub const KEY_BYTES_DEFAULT: u64 = 64 * KIB;
    const DATA_FLOOR_PAGES: u64 = 8;

    /// As many reduces as can each have a workable floor, and few enough that the floors of the
    /// absent ones leave a lone reduce most of the memory.
    pub fn default_slots(memory_bytes: u64) -> usize {
        (memory_bytes / (5 * MIB)).clamp(1, 8) as usize
    }

    /// The threads of each stage that a budget allows, and what they cost. A few fit in what a process
    /// may take beyond its budget, and the others take at most a twentieth of it.
    pub fn affordable_threads(memory_bytes: u64, wanted: usize) -> (usize, u64) {
        const FREE_THREADS: usize = 4;
        // The stacks, the allocator's arenas and the rings of one thread in each stage.
        const THREAD_BYTES: u64 = 768 * KIB;
        let threads =
            wanted.min(FREE_THREADS + (memory_bytes / (16 * MIB)).saturating_sub(1) as usize);
        (threads, threads.saturating_sub(FREE_THREADS) as u64 * THREAD_BYTES)
    }

    #[cfg(test)]
    pub fn new(
        memory_bytes: u64,
        slots: usize,
        threads: usize,
        page_bytes: Option<u64>,
        key_bytes_max: u64,
    ) -> Result<Self> {
        Self::beside(0, memory_bytes, slots, threads, page_bytes, key_bytes_max)
    }

    /// The limits of a budget of which `outside_bytes` are spent elsewhere. Those do not lower the
    /// record limit, so a machine with more cores takes the same records.
    pub fn beside(
        outside_bytes: u64,
        memory_bytes: u64,
        slots: usize,
        threads: usize,
        page_bytes: Option<u64>,
        key_bytes_max: u64,
    ) -> Result<Self> {
        let record_bytes_max = (memory_bytes / 8).min(i32::MAX as u64);
        let shared_bytes = memory_bytes - record_bytes_max * slots.min(2) as u64;
        let slot_bytes = shared_bytes.saturating_sub(outside_bytes) / slots as u64;
        // Past 256 KiB a page gains little for each I/O, and every cursor on scratch holds two.
        let page_bytes_max = if slot_bytes < 1024 * MIB { 256 * KIB } else { 512 * KIB };
        let page_bytes = page_bytes
            .unwrap_or((slot_bytes / 256).next_power_of_two().clamp(64 * KIB, page_bytes_max));
        let transit_pages = (slot_bytes / 16 / page_bytes).clamp(6, 128.max(8 * threads as u64));

        // Two runs into one, through a codec's buffers and a combiner's, so that passes always end.
        let smallest_merge_bytes = 18 * page_bytes + 6 * key_bytes_max + 8 * KIB;
        // An eighth, and more of a small budget, where it decides the fan-in.
        let merge_floor_bytes = (slot_bytes / 8)
            .clamp((slot_bytes / 4).min(14 * MIB), 64 * MIB)
            .max((slot_bytes / 2).min(8 * MIB))
            .max(smallest_merge_bytes);

        let limits = Self {
            memory_bytes,
            outside_bytes,
            slots,
            threads,
            page_bytes,
            key_bytes_max,
            record_bytes_max,
            transit_pages,
            merge_floor_bytes,
        };
        if limits.work_floor_bytes() + limits.data_floor_bytes() > slot_bytes {
            return Err(Error::Invalid(format!(
                "{memory_bytes} bytes of memory are too few for {slots} reduce(s) at once with keys of up to \
                 {key_bytes_max} bytes; 16 MiB for each reduce is enough for the default key size"
            )));
        }
        Ok(limits)
    }

    /// What the reduces share: everything but what is spent outside, and the reserves for records.
    pub fn shared_bytes(&self) -> u64 {
        self.memory_bytes - self.outside_bytes - self.record_bytes_max * self.slots.min(2) as u64
    }

    pub fn work_floor_bytes(&self) -> u64 {
        self.merge_floor_bytes + self.transit_pages * self.page_bytes
    }

    pub fn data_floor_bytes(&self) -> u64 {
        Self::DATA_FLOOR_PAGES * self.page_bytes
    }

    /// How many connections one reduce opens at a time while it finds map outputs to read in one pass.
    /// With many more, Hadoop's server overflows its listen queue and a connection stalls for a second.
    #[cfg(feature = "net")]
    pub fn openings_max(&self) -> usize {
        (self.transit_pages as usize / 3).min(16).max(self.streams_max())
    }

    /// How many connections one reduce stages through at most, and also how many writers. Each can sit
    /// on a transit page for long, so a third of those pages is left to circulate.
    pub fn streams_max(&self) -> usize {
        (self.transit_pages as usize / 3).min(STREAMS_MIN.max(2 * self.threads))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_budget_from_16_mib_has_room_for_its_default_slots() {
        for memory_bytes in (16..4096).chain([1 << 20]).map(|mib| mib * MIB) {
            for (slots, cores) in [(1, 1), (Limits::default_slots(memory_bytes), 256)] {
                let (threads, threads_bytes) = Limits::affordable_threads(memory_bytes, cores);
                let key_bytes = Limits::KEY_BYTES_DEFAULT;
                let limits =
                    Limits::beside(threads_bytes, memory_bytes, slots, threads, None, key_bytes)
                        .unwrap();
                assert!(limits.streams_max() >= 2);
            }
        }
    }

    #[test]
    fn a_budget_that_cannot_merge_is_refused() {
        assert!(Limits::new(MIB, 1, 1, None, Limits::KEY_BYTES_DEFAULT).is_err());
        assert!(Limits::new(16 * MIB, 1, 1, None, 4 * MIB).is_err());
    }
}
