//! The scenario that a seed generates: a node, its disks, and reduces with their data, sources and faults.

use std::time::Duration;

use fastrand::Rng;

use super::data::{Data, KeyType, Segment, one_of, skewed};
use super::disk::{Defect, VolumeSpec};
use super::network::{Host, Mishap};
use crate::error::Error;
use crate::fetch::OnePass;
use crate::format::Codec;
use crate::memory::Limits;

#[derive(Debug)]
pub struct NodeSpec {
    pub limits: Limits,
    pub volumes: Vec<VolumeSpec>,
    pub scratch_limit_bytes: Option<u64>,
    pub descriptors: usize,
    pub dropped_at: Option<Duration>,
    /// Changes of the budget: how long to wait, and then the new budget in bytes.
    pub budgets: Vec<(Duration, u64)>,
}

impl NodeSpec {
    pub fn new(rng: &mut Rng) -> Self {
        let (shares, threads) = (one_of(rng, &[1, 1, 2, 2, 3]), one_of(rng, &[1, 2, 4, 64]));
        let (page_bytes, key_bytes_max) =
            (one_of(rng, &[512, 512, 1024, 2048]), one_of(rng, &[128, 128, 700]));
        let limits = |memory_bytes| {
            Limits::new(memory_bytes, shares, threads, Some(page_bytes), key_bytes_max).ok()
        };
        let least_bytes =
            (1..).map(|pages| pages * page_bytes).find(|&bytes| limits(bytes).is_some()).unwrap();
        let memory_bytes =
            least_bytes + one_of(rng, &[0, 1, 3, 3, 12, 30]) * rng.u64(..least_bytes);

        let volume = |_| VolumeSpec {
            alignment: one_of(rng, &[1, 64, 512]),
            latency_us: one_of(rng, &[0, 0, 20, 2000]),
            defect: (rng.u8(..8) == 0).then(|| one_of(rng, &Defect::ALL)),
        };
        let volumes = (0..2).map(volume).collect::<Vec<_>>().split_off(rng.usize(..2));
        let limits = limits(memory_bytes).expect("more memory is never refused");
        let limits = match rng.u8(..4) {
            0 => limits,
            1 | 2 if shares > 1 => limits.admitting(None),
            _ => limits.admitting(Some(shares)),
        };
        let scratch_limit_bytes =
            (rng.u8(..20) == 0).then(|| rng.u64(..2) * rng.u64(..memory_bytes));
        let (changes, lowest_bytes) = (one_of(rng, &[0, 0, 0, 1, 6]), limits.least_memory_bytes());
        let budget =
            |_| (moment(rng), lowest_bytes + skewed(rng, 2 * memory_bytes as usize) as u64);
        Self {
            budgets: (0..changes).map(budget).collect(),
            limits: Limits { can_spill: scratch_limit_bytes != Some(0), ..limits },
            volumes,
            scratch_limit_bytes,
            descriptors: one_of(rng, &[0, 3, 256, 256, 256]),
            dropped_at: (rng.u8(..40) == 0).then(|| moment(rng)),
        }
    }

    /// Whether this node's faults and limits explain `error` in a reduce that has no fault of its own.
    pub fn excuses(&self, error: &Error) -> bool {
        let defects = || self.volumes.iter().map(|volume| volume.defect);
        match error {
            Error::Scratch { .. } => {
                defects().all(|defect| defect.is_some())
                    || defects().flatten().any(|defect| !defect.is_seen_on_writing())
            }
            Error::ScratchLimit { .. } => self.scratch_limit_bytes.is_some(),
            Error::Cancelled => self.dropped_at.is_some(),
            // A codec's state may be a quarter of the memory. Zlib's is 192 KiB with its two blocks.
            Error::CodecTooLarge { .. } => self.lowest_bytes() < 4 * (192 << 10),
            Error::RecordTooLarge { size_bytes, .. } => *size_bytes > self.lowest_bytes() / 8,
            _ => false,
        }
    }

    pub fn lowest_bytes(&self) -> u64 {
        self.budgets.iter().map(|(_, bytes)| *bytes).fold(self.limits.memory_bytes, u64::min)
    }

    /// The memory that each of `reduces` concurrent reduces can have, beyond its floors.
    pub fn share_bytes(&self, reduces: usize) -> u64 {
        let limits = &self.limits;
        let shared_bytes = limits.shared_bytes(self.lowest_bytes()) as u64 * 15 / 16;
        let shared_bytes = shared_bytes.saturating_sub(
            limits.shares.saturating_sub(reduces) as u64 * limits.smallest_merge_bytes,
        );
        (shared_bytes / reduces.min(limits.reduces_max) as u64)
            .saturating_sub(limits.work_floor_bytes() + limits.data_floor_bytes())
    }
}

/// A random time, at which a reduce may be in any phase.
fn moment(rng: &mut Rng) -> Duration {
    Duration::from_micros(skewed(rng, 50_000) as u64)
}

/// How one map's output reaches the reduce.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Buffer,
    File,
    Fetched,
    /// Two good attempts.
    Twice,
    /// A good attempt, and later a buffer.
    FetchedAndBuffer,
    /// An attempt that is withdrawn at any time, and later another.
    Withdrawn,
    /// A bad attempt, and a good one beside it.
    BadTwin,
    /// A bad attempt, and a buffer beside it.
    BadTwinOfBuffer,
    /// A bad attempt, and a good one only once the failure has been reported.
    Rerun,
    Skipped,
    /// A bad attempt, and then the caller skips the map.
    BadThenSkipped,
    Written,
    ReadFrom,
    /// A supply that runs on the node's threads.
    Supplied,
    /// An async supply, which runs inside the reader's calls.
    Streamed,
}

impl Route {
    pub const ALL: [Self; 15] = [
        Self::Buffer,
        Self::File,
        Self::Fetched,
        Self::Twice,
        Self::FetchedAndBuffer,
        Self::Withdrawn,
        Self::BadTwin,
        Self::BadTwinOfBuffer,
        Self::Rerun,
        Self::Skipped,
        Self::BadThenSkipped,
        Self::Written,
        Self::ReadFrom,
        Self::Supplied,
        Self::Streamed,
    ];
}

/// What is wrong with one map, so that its reduce must fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    NeverAnnounced,
    OnlyBadAttempt,
    DamagedBuffer,
    Unsorted,
    KeyTooLarge,
    AbandonedWriter,
    FailingSource,
}

impl Flaw {
    pub const ALL: [Self; 7] = [
        Self::NeverAnnounced,
        Self::OnlyBadAttempt,
        Self::DamagedBuffer,
        Self::Unsorted,
        Self::KeyTooLarge,
        Self::AbandonedWriter,
        Self::FailingSource,
    ];

    /// The map that `error` names, if it is the error for this flaw.
    pub fn blamed_by(self, error: &Error) -> Option<u32> {
        match (self, error) {
            (Self::NeverAnnounced, Error::MissingMap { map, .. })
            | (Self::OnlyBadAttempt, Error::Fetch { map, .. })
            | (Self::DamagedBuffer, Error::Damaged { map, .. })
            | (Self::AbandonedWriter, Error::Abandoned { map } | Error::MissingMap { map, .. })
            | (Self::FailingSource, Error::Source { map, .. })
            | (Self::Unsorted, Error::Unsorted { map, .. })
            | (Self::KeyTooLarge, Error::KeyTooLarge { map, .. }) => Some(*map),
            _ => None,
        }
    }
}

/// What the caller does besides reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    Reads,
    CancelsAt(Duration),
    DropsAt(Duration),
    /// Stops reading after this many records, until everything else on the node is idle.
    ParksAfter(usize),
    /// The caller's writers stop partway, until everything else on the node is idle.
    ParksWriters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combiner {
    Sums,
    Fails,
    Panics,
}

/// How a caller runs its reduce: with the number of maps known at the start or set later, or as a sort.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Counted,
    Uncounted,
    /// Each map is a writer of a sort, and its rows are shuffled.
    Sorted,
    Partitioned,
}

impl Way {
    pub const ALL: [Self; 4] = [Self::Counted, Self::Uncounted, Self::Sorted, Self::Partitioned];

    pub fn is_sort(self) -> bool {
        matches!(self, Self::Sorted | Self::Partitioned)
    }
}

#[derive(Debug)]
pub struct ReduceSpec {
    pub way: Way,
    pub key_type: KeyType,
    pub codec: Codec,
    pub codec_buffer_bytes: usize,
    pub combiner: Option<Combiner>,
    /// Whether adjacent keys of the same length form one group.
    pub groups_by_length: bool,
    pub merge_factor: usize,
    pub maps_can_rerun: bool,
    pub one_pass: OnePass,
    pub hosts: Vec<Host>,
    /// The permanent mishap of the host that serves bad attempts. With `None`, healthy hosts have lost them instead.
    pub sickness: Option<Mishap>,
    pub routes: Vec<Route>,
    pub flaw: Option<(u32, Flaw)>,
    pub starts_at: Duration,
    /// The longest pause between announcements.
    pub pause_us: usize,
    pub habit: Habit,
}

pub struct Reduce {
    pub spec: ReduceSpec,
    pub data: Data,
    pub segments: Vec<Segment>,
}

impl Reduce {
    pub fn new(rng: &mut Rng, limits: &Limits) -> Self {
        let mut spec = ReduceSpec::new(rng, limits);
        let maps = spec.routes.len();
        let slot_bytes = limits.memory_bytes as usize / limits.shares;
        let total_bytes = match rng.u8(..8) {
            0..4 => skewed(rng, slot_bytes),
            4..7 => rng.usize(..slot_bytes.min(100_000)),
            _ => rng.usize(..(4 * slot_bytes).min(400_000)),
        };
        let mut data = Data::new(rng, spec.key_type, maps, total_bytes, limits);
        for (rows, route) in data.maps.iter_mut().zip(&spec.routes) {
            if matches!(route, Route::Skipped | Route::BadThenSkipped) {
                rows.clear();
            }
        }
        if let Some((map, flaw)) = spec.flaw {
            let (rows, keys) = (&mut data.maps[map as usize], &mut data.keys);
            match flaw {
                Flaw::Unsorted if keys.len() == 1 => spec.flaw = None,
                // This would deadlock. One pass finds a bad attempt only in the merge, which waits for the missing map.
                // That map counts as missing only once the caller has stopped waiting to rerun the attempt.
                Flaw::NeverAnnounced
                    if spec.one_pass != OnePass::Never && spec.routes.contains(&Route::Rerun) =>
                {
                    spec.flaw = None;
                }
                // The comparator is inconsistent for keys that lack a field, so disorder is not always an error.
                Flaw::Unsorted if spec.key_type == KeyType::Fields => spec.flaw = None,
                Flaw::Unsorted
                    if rng.bool() && rows.len() > 1 && rows[0].0 != rows[rows.len() - 1].0 =>
                {
                    // Move one record far from its place, where a search for a horizon may land on it.
                    let (from, to) = (rng.usize(..rows.len()), rng.usize(..rows.len()));
                    let row = rows.remove(from);
                    rows.insert(to, row);
                    if rows.is_sorted_by_key(|row| row.0) {
                        rows.reverse();
                    }
                }
                Flaw::Unsorted => rows.extend([(keys.len() - 1, &[][..]), (0, &[])]),
                Flaw::KeyTooLarge => {
                    rows.push((keys.len(), &[]));
                    keys.push(vec![0; limits.key_bytes_max as usize + 1]);
                }
                _ => {}
            }
        }
        let segments =
            (0..maps).map(|map| data.segment(map, spec.codec, spec.codec_buffer_bytes)).collect();
        Self { spec, data, segments }
    }

    /// Far more than it takes to hold two copies of every map in memory, and a cursor on each.
    pub fn generous_bytes(&self, limits: &Limits) -> u64 {
        let ReduceSpec { codec, codec_buffer_bytes, .. } = self.spec;
        let decoder_bytes =
            (codec.output_bytes(codec_buffer_bytes) + codec.state_bytes(&[])) as u64;
        let sort_keys_bytes = u64::from(self.spec.key_type == KeyType::Fields)
            * (2 * limits.page_bytes + 14 * limits.key_bytes_max);
        let map_bytes = |segment: &Segment| {
            2 * segment.raw_bytes.max(segment.stored.len() as u64)
                + limits.key_bytes_max
                + 2 * decoder_bytes
                + sort_keys_bytes
                + limits.page_bytes / 2
                + 3000
        };
        let is_pulled = |route: &&Route| {
            matches!(route, Route::Supplied | Route::Streamed | Route::Written | Route::ReadFrom)
        };
        let buffers_bytes =
            self.spec.routes.iter().filter(is_pulled).count() as u64 * 4 * limits.page_bytes;
        // A sort's records gain a rank and perhaps a sort key, and its last chunk needs room too.
        (if self.spec.way.is_sort() { 6 } else { 1 })
            * self.segments.iter().map(map_bytes).sum::<u64>()
            + buffers_bytes
            + 2 * limits.transit_pages * limits.page_bytes
    }
}

impl ReduceSpec {
    /// The partition of the key with this index. It rises with the keys, so they keep their order.
    pub fn partition_of(&self, key: usize) -> u32 {
        if self.way == Way::Partitioned { key as u32 / 3 } else { 0 }
    }

    fn new(rng: &mut Rng, limits: &Limits) -> Self {
        let codec = match rng.u8(..30) {
            0..18 => Codec::None,
            18..23 => Codec::Snappy,
            23..28 => Codec::Lz4,
            _ => Codec::Zlib,
        };
        let maps_max = if codec == Codec::Zlib { 5 } else { one_of(rng, &[10, 40, 40, 300]) };
        let maps = skewed(rng, maps_max).max(rng.usize(..4));
        let maps_can_rerun = rng.bool();
        let one_pass =
            one_of(rng, &[OnePass::Never, OnePass::Never, OnePass::Auto, OnePass::Always]);

        let usual = one_of(
            rng,
            &[
                Route::Fetched,
                Route::Fetched,
                Route::Fetched,
                Route::Buffer,
                Route::File,
                Route::Written,
                Route::Supplied,
                Route::Streamed,
            ],
        );
        let odd_one_in = one_of(rng, &[u32::MAX, 10, 2]);
        let route = |_| match (rng.u32(..odd_one_in), one_of(rng, &Route::ALL)) {
            (0, route) if route != Route::Rerun || maps_can_rerun => route,
            _ => usual,
        };
        let mut routes: Vec<_> = (0..maps).map(route).collect();
        let flaw = (maps > 0 && rng.u8(..10) == 0)
            .then(|| (rng.u32(..maps as u32), one_of(rng, &Flaw::ALL)));
        if let Some((map, flaw)) = flaw {
            routes[map as usize] = match flaw {
                Flaw::AbandonedWriter => Route::Written,
                Flaw::FailingSource => one_of(rng, &[Route::Supplied, Route::Streamed]),
                _ => usual,
            };
        }

        let host_count = 1 + skewed(rng, 6);
        let mishaps_max = if rng.u8(..200) == 0 { 1000 } else { one_of(rng, &[0, 0, 3, 12]) };
        let host = |_| Host {
            latency_us: one_of(rng, &[0, 0, 10, 1000]),
            down_for: Duration::from_millis(if rng.u8(..20) == 0 { rng.u64(..10_000) } else { 0 }),
            connections_max: (rng.u8(..8) == 0).then(|| rng.usize(1..6)),
            idle_for_max: (rng.u8(..4) == 0).then(|| moment(rng) + Duration::from_micros(5000)),
            loses_packets: rng.u8(..3) == 0,
            ..Host::with_mishaps(skewed(rng, mishaps_max) as u32, maps_can_rerun)
        };
        let hosts = (0..host_count).map(host).collect();
        // Exclude mishaps that can let an output through. A 429 is never reported, so it cannot trigger a rerun.
        let sickness = Some(one_of(rng, &Mishap::ALL)).filter(|&mishap| match mishap {
            Mishap::FlippedBit
            | Mishap::SplicedError
            | Mishap::Reordered
            | Mishap::NeighboursId => false,
            Mishap::Busy => !routes.contains(&Route::Rerun),
            _ => true,
        });

        // Sort keys make every cursor larger, and the smallest nodes have no room for that.
        let has_room =
            limits.merge_floor_bytes > 24 * limits.page_bytes + 14 * limits.key_bytes_max + 8192;
        let key_type = Some(one_of(rng, &KeyType::ALL))
            .filter(|&key_type| key_type != KeyType::Fields || has_room);

        let way = match rng.u8(..12) {
            0 | 1 => Way::Uncounted,
            2 | 3 if flaw.is_none() => Way::Sorted,
            4 if flaw.is_none() && has_room => Way::Partitioned,
            _ => Way::Counted,
        };

        Self {
            way,
            key_type: key_type.unwrap_or(KeyType::Text),
            codec,
            codec_buffer_bytes: one_of(rng, &[256, 1024, 2 * limits.page_bytes as usize]),
            combiner: match rng.u8(..50) {
                0 => Some(Combiner::Fails),
                1 => Some(Combiner::Panics),
                2..12 => Some(Combiner::Sums),
                _ => None,
            },
            groups_by_length: rng.u8(..8) == 0 && way != Way::Partitioned,
            merge_factor: one_of(rng, &[2, 3, 10, usize::MAX, usize::MAX]),
            maps_can_rerun,
            one_pass,
            hosts,
            sickness,
            flaw,
            starts_at: rng.u32(..2) * moment(rng),
            pause_us: one_of(rng, &[0, 0, 30, 3000]),
            habit: match rng.u8(..20) {
                0 => Habit::CancelsAt(moment(rng)),
                1 => Habit::DropsAt(moment(rng)),
                2 | 3 => Habit::ParksAfter(rng.usize(..2) * skewed(rng, 200)),
                4..8 if routes.contains(&Route::Written) => Habit::ParksWriters,
                _ => Habit::Reads,
            },
            routes,
        }
    }
}
