//! The sizes that follow from the budget with which a node starts. Performs no I/O.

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
    /// Memory that the ledger does not count: extra threads, and what the caller has reserved.
    pub outside_bytes: u64,
    /// How many reduces may run at once.
    pub reduces_max: usize,
    /// Pages and floors are sized for this many large reduces at once.
    pub shares: usize,
    /// Whether the reduces are known to be alike, so that each plans for an equal share from its
    /// start.
    pub divides_evenly: bool,
    pub can_spill: bool,
    pub threads: usize,
    pub page_bytes: u64,
    pub key_bytes_max: u64,
    pub record_bytes_max: u64,
    /// How many records of the maximum size have memory reserved: 1 or 2. The second reserve is
    /// only for the oldest reduce.
    pub record_reserves: u64,
    /// The pages through which one reduce's map outputs arrive.
    pub transit_pages: u64,
    /// The memory that the oldest reduce can always get. A job is refused unless its smallest merge
    /// fits in this.
    pub merge_floor_bytes: u64,
    /// Enough memory for a two-way merge in most jobs.
    pub smallest_merge_bytes: u64,
}

impl Limits {
    pub const KEY_BYTES_DEFAULT: u64 = 64 * KIB;
    pub const MEMORY_BYTES_MAX: u64 = 1 << 46;
    pub const SPILL_RESERVE_PAGES: u64 = 8;
    const TRANSIT_RESERVE_PAGES: u64 = 4;
    const DATA_FLOOR_PAGES: u64 = 8;

    /// How many large reduces the budget is sized for: as many as get 5 MiB each, from one to
    /// eight.
    pub fn default_shares(memory_bytes: u64) -> usize {
        (memory_bytes / (5 * MIB)).clamp(1, 8) as usize
    }

    /// Returns how many threads each stage may have, and their cost in bytes. The first few fit in
    /// what a process may use beyond its budget. The others take at most a twentieth of the budget.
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
        shares: usize,
        threads: usize,
        page_bytes: Option<u64>,
        key_bytes_max: u64,
    ) -> Result<Self> {
        Self::beside(0, memory_bytes, shares, threads, page_bytes, key_bytes_max)
    }

    /// The limits for a budget of which `outside_bytes` are spent elsewhere. Those bytes do not
    /// lower the record limit, so that limit does not depend on the number of cores.
    pub fn beside(
        outside_bytes: u64,
        memory_bytes: u64,
        shares: usize,
        threads: usize,
        page_bytes: Option<u64>,
        key_bytes_max: u64,
    ) -> Result<Self> {
        let record_bytes_max = (memory_bytes / 8).min(i32::MAX as u64);
        let shared_bytes = memory_bytes - record_bytes_max * shares.min(2) as u64;
        let share_bytes = shared_bytes.saturating_sub(outside_bytes) / shares as u64;
        // Past 256 KiB a page gains little for each I/O, and every cursor on scratch holds two.
        let page_bytes_max = if share_bytes < 1024 * MIB { 256 * KIB } else { 512 * KIB };
        let page_bytes = page_bytes
            .unwrap_or((share_bytes / 256).next_power_of_two().clamp(64 * KIB, page_bytes_max));
        let transit_pages = (share_bytes / 16 / page_bytes).clamp(6, 128.max(8 * threads as u64));

        // Enough to merge two runs into one, with a codec's and a combiner's buffers. So merge
        // passes can always make progress.
        let smallest_merge_bytes = 18 * page_bytes + 6 * key_bytes_max + 8 * KIB;
        // An eighth of a share, or more under a small budget, where this floor sets the fan-in.
        let merge_floor_bytes = (share_bytes / 8)
            .clamp((share_bytes / 4).min(14 * MIB), 64 * MIB)
            .max((share_bytes / 2).min(8 * MIB))
            .max(smallest_merge_bytes);

        let limits = Self {
            memory_bytes,
            outside_bytes,
            reduces_max: shares,
            shares,
            divides_evenly: true,
            can_spill: true,
            record_reserves: shares.min(2) as u64,
            threads,
            page_bytes,
            key_bytes_max,
            record_bytes_max,
            transit_pages,
            merge_floor_bytes,
            smallest_merge_bytes,
        };
        if limits.work_floor_bytes() + limits.data_floor_bytes() > share_bytes {
            return Err(Error::Invalid(format!(
                "{memory_bytes} bytes of memory are too few for {shares} reduce(s) at once with keys of up to \
                 {key_bytes_max} bytes; 16 MiB for each reduce is enough for the default key size"
            )));
        }
        Ok(limits)
    }

    /// Adapts these limits to a node that hands out memory by need instead of in equal shares. It
    /// runs up to `reduces_max` reduces, or any number.
    pub fn admitting(self, reduces_max: Option<usize>) -> Self {
        Self {
            reduces_max: reduces_max.unwrap_or(usize::MAX),
            divides_evenly: false,
            record_reserves: reduces_max.map_or(1, |_| self.record_reserves),
            ..self
        }
    }

    /// The most data and pinned memory that a reduce can hold and count as small.
    pub fn small_reduce_bytes(&self) -> u64 {
        2 * self.data_floor_bytes()
    }

    /// The largest record that a budget has a reserve for.
    pub fn record_bytes_in(&self, memory_bytes: u64) -> u64 {
        self.record_bytes_max.min(memory_bytes / 8)
    }

    /// The bytes that a budget reserves for long records, for a spill, and for transit pages.
    pub fn reserves(&self, memory_bytes: u64) -> [i64; 3] {
        let [pass, transit] = [Self::SPILL_RESERVE_PAGES, Self::TRANSIT_RESERVE_PAGES]
            .map(|pages| pages * self.page_bytes);
        [self.record_reserves * self.record_bytes_in(memory_bytes), pass, transit]
            .map(|bytes| bytes as i64)
    }

    /// The part of a budget that the reduces share: all but the reserves and `outside_bytes`.
    pub fn shared_bytes(&self, memory_bytes: u64) -> i64 {
        memory_bytes as i64
            - self.outside_bytes as i64
            - self.reserves(memory_bytes).iter().sum::<i64>()
    }

    /// The least budget in which a reduce can finish with these sizes.
    pub fn least_memory_bytes(&self) -> u64 {
        let bytes = self.outside_bytes + self.work_floor_bytes() + self.data_floor_bytes();
        (bytes * 8).div_ceil(8 - self.record_reserves).min(self.memory_bytes)
    }

    pub fn check_memory(&self, memory_bytes: u64) -> Result<()> {
        let least_bytes = self.least_memory_bytes();
        (least_bytes..=Self::MEMORY_BYTES_MAX).contains(&memory_bytes).then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "cannot set this node's memory to {memory_bytes} bytes: it must be from {least_bytes} \
                 bytes to 64 TiB; for a lower minimum, start the node with less memory"
            ))
        })
    }

    pub fn work_floor_bytes(&self) -> u64 {
        self.merge_floor_bytes + self.transit_pages * self.page_bytes
    }

    pub fn data_floor_bytes(&self) -> u64 {
        Self::DATA_FLOOR_PAGES * self.page_bytes
    }

    /// How many connections one reduce opens at a time while it finds map outputs to read in one
    /// pass. With many more, Hadoop's server overflows its listen queue and a connection stalls for
    /// a second.
    #[cfg(feature = "net")]
    pub fn openings_max(&self) -> usize {
        (self.transit_pages as usize / 3).min(16).max(self.streams_max())
    }

    /// The most connections through which one reduce stages map outputs. Each can hold two transit
    /// pages for a long time, so a third of those pages is left to circulate.
    pub fn streams_max(&self) -> usize {
        (self.transit_pages as usize / 3).min(STREAMS_MIN.max(2 * self.threads))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_budget_from_16_mib_has_room_for_its_default_shares() {
        for memory_bytes in (16..4096).chain([1 << 20]).map(|mib| mib * MIB) {
            for (shares, cores) in [(1, 1), (Limits::default_shares(memory_bytes), 256)] {
                let (threads, threads_bytes) = Limits::affordable_threads(memory_bytes, cores);
                let key_bytes = Limits::KEY_BYTES_DEFAULT;
                let limits =
                    Limits::beside(threads_bytes, memory_bytes, shares, threads, None, key_bytes)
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
