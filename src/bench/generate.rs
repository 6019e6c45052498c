//! Writes a job directory of synthetic map outputs.
//!
//! Invariant: the map outputs depend on the [`Spec`] alone, not on the threads or the memory.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use fastrand::Rng;

use super::records::{Records, Shape, Workload};
use crate::format::Codec;
use crate::job::digest::Totals;
use crate::job::error::usage;
use crate::job::interrupt::Interrupt;
use crate::job::parallel;
use crate::job::units::{self, MEMORY_BYTES_MIN};
use crate::job::{self, NewJob};
use crate::{Job, Node, Order};

/// The memory that a record takes while it is sorted, besides its key and value.
const RECORD_OVERHEAD_BYTES: u64 = 36;

/// A synthetic job.
#[derive(Clone, Debug, clap::Args)]
pub struct Spec {
    /// The kind of records [default: terasort; custom with --key-size, --value-size or --duplicates]
    #[arg(long)]
    pub workload: Option<Workload>,
    /// Total size of the job's serialized keys and values, before compression
    #[arg(long, value_name = "SIZE", default_value = "64m", value_parser = units::size)]
    pub bytes: u64,
    /// The number of map outputs
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub maps: u32,
    /// The number of partitions
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = job::partition_count())]
    pub partitions: u32,
    /// The map outputs' codec: none, zlib, gzip, bzip2, snappy, lz4 or zstd
    #[arg(long, default_value = "none")]
    pub codec: Codec,
    /// The same flags and seed give the same map outputs
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// Make a tenth of the maps empty, and a tenth 300 times as large as the rest
    #[arg(long)]
    pub skew: bool,
    /// Custom workload: the size of a key, up to 1g [default: 16]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub key_size: Option<u64>,
    /// Custom workload: the size of a value, up to 1g [default: 100]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub value_size: Option<u64>,
    /// Custom workload: the share of records, 0 to 1, that have one of 1024 common keys [default: 0]
    #[arg(long, value_name = "SHARE")]
    pub duplicates: Option<f64>,
}

/// Writes the job to `out` on all cores, and returns what a reduce must find in each partition.
/// `on_progress` is given the bytes of each map as it is done.
pub fn generate(
    spec: &Spec,
    out: &Path,
    memory_bytes: u64,
    interrupt: &Interrupt,
    on_progress: impl Fn(u64) + Sync,
) -> Result<Vec<Totals>> {
    let (workload, shape) = spec.records()?;
    let mut seeds = Rng::with_seed(spec.seed);
    let maps: Vec<_> = spec.map_bytes(&mut seeds).into_iter().map(|n| (n, seeds.u64(..))).collect();

    // Refuse a map that does not fit in memory: it would spill, and could fill a disk that the user has not named.
    let (largest, record_bytes) =
        (maps.iter().map(|map| map.0).fold(0, u64::max), workload.record_bytes(shape));
    let needed = largest.saturating_add(largest / record_bytes * RECORD_OVERHEAD_BYTES);
    if needed > memory_bytes {
        let [needed, memory] = [needed, memory_bytes].map(units::show_bytes);
        return Err(usage!(
            "sorting the largest map takes {needed}, and --memory is {memory}; raise --maps or --memory"
        ));
    }
    // A merge holds a few keys for each run, and a record may take an eighth of the memory.
    let key_bytes = (shape.key_bytes as u64 + 8).clamp(64 << 10, 1 << 30);
    let least_bytes = (64 * key_bytes).max(9 * record_bytes).max(MEMORY_BYTES_MIN);
    let threads = units::available_cores().min(maps.len());
    let threads = threads.min((memory_bytes / least_bytes.max(needed) / 2).max(1) as usize);
    let node = Node::builder().memory(memory_bytes.max(least_bytes)).max_key_bytes(key_bytes);
    let node = node.partitions_at_once(threads).without_fetchers().start()?;
    let sort = Job::new(Order::of(workload.types().0));

    let job = NewJob::create(out, workload.types(), spec.codec, spec.partitions, interrupt)?;
    let next_map = AtomicUsize::new(0);
    let write_maps = || {
        let mut totals = vec![Totals::default(); spec.partitions as usize];
        loop {
            let map = next_map.fetch_add(1, Ordering::Relaxed);
            let Some(&(bytes, seed)) = maps.get(map) else {
                return Ok(totals);
            };
            let mut records = Records::new(workload, shape, spec.partitions, seed);
            let mut write = || {
                let is_partitioned = spec.partitions > 1;
                let mut sorter =
                    if is_partitioned { node.sort_partitioned(&sort) } else { node.sort(&sort) }?;
                let mut made_bytes = 0;
                while made_bytes < bytes {
                    let partition = records.advance();
                    sorter.push_to(partition, &records.key, &records.value)?;
                    totals[partition as usize].add(&[&records.key, &records.value]);
                    made_bytes += (records.key.len() + records.value.len()) as u64;
                }
                job.write_map(map, sorter.finish()?, |record| {
                    (record.partition, record.key, record.value)
                })
            };
            // On a failure, skip the remaining maps, so that the other threads stop too.
            write().inspect_err(|_| next_map.store(maps.len(), Ordering::Relaxed))?;
            on_progress(bytes);
        }
    };
    let by_thread = parallel::run("generate", threads, write_maps)?;
    let sum = |partition| by_thread.iter().map(|totals: &Vec<Totals>| totals[partition]).sum();
    let totals: Vec<Totals> = (0..spec.partitions as usize).map(sum).collect();
    job.finish(maps.len(), totals.iter().copied().sum())?;
    Ok(totals)
}

impl Spec {
    fn records(&self) -> Result<(Workload, Shape)> {
        let shaped = self.key_size.or(self.value_size).is_some() || self.duplicates.is_some();
        let workload = match (self.workload, shaped) {
            (None | Some(Workload::Custom), true) => Workload::Custom,
            (Some(_), true) => {
                return Err(usage!(
                    "--key-size, --value-size and --duplicates need --workload custom"
                ));
            }
            (workload, false) => workload.unwrap_or(Workload::Terasort),
        };
        let (key_bytes, value_bytes) =
            (self.key_size.unwrap_or(16), self.value_size.unwrap_or(100));
        if key_bytes.max(value_bytes) > 1 << 30 {
            return Err(usage!("--key-size and --value-size are at most 1g"));
        }
        let duplicates = self.duplicates.unwrap_or(0.0);
        if !(0.0..=1.0).contains(&duplicates) {
            return Err(usage!("--duplicates is a share from 0 to 1, such as 0.25"));
        }
        Ok((
            workload,
            Shape { key_bytes: key_bytes as usize, value_bytes: value_bytes as usize, duplicates },
        ))
    }

    fn map_bytes(&self, random: &mut Rng) -> Vec<u64> {
        let weight = |map| match map % 10 {
            0 if self.skew => 300,
            2 if self.skew => 0,
            _ => 1,
        };
        let mut weights: Vec<u64> = (0..self.maps).map(weight).collect();
        random.shuffle(&mut weights);
        let unit = self.bytes as f64 / weights.iter().sum::<u64>() as f64;
        weights.into_iter().map(|weight| (weight as f64 * unit).ceil() as u64).collect()
    }
}
