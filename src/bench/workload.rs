//! The five named workloads, and the flags that scale or reshape them. Performs no I/O.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::generate::Spec;
use super::records::Workload as Records;
use crate::format::Codec;
use crate::job;
use crate::job::runner::{ReducerName, Tuning};
use crate::job::units::{self, MEMORY_BYTES_MIN, MIB};

/// The workload's size without `--workload` and `--bytes`. It takes only seconds, even on a laptop.
const QUICK_BYTES: u64 = 512 * MIB;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Preset {
    /// 1g of TeraSort records in 128 maps, with 2g of memory
    Fits,
    /// 4g of TeraSort records in 128 maps, with 512m of memory
    Spills,
    /// 512m of word counts to sum, in 128 snappy maps, with 256m of memory
    Words,
    /// 2g of keys with long shared prefixes in 128 lz4 maps, with 512m of memory
    Urls,
    /// 500m of TeraSort records in 10,000 skewed maps, with 256m of memory
    Many,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadFlags {
    /// The workload; the flags below modify it [default: spills, with --bytes 512m]
    #[arg(long, value_name = "NAME")]
    workload: Option<Preset>,
    /// Total size of the keys and values before compression; the default --memory scales with it
    #[arg(long, value_name = "SIZE", value_parser = units::bulk_size)]
    bytes: Option<u64>,
    /// The number of map outputs [default: the workload's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    maps: Option<u32>,
    /// The number of partitions [default: 1]
    #[arg(long, value_name = "N", value_parser = job::partition_count())]
    partitions: Option<u32>,
    /// The map outputs' codec: none, zlib, gzip, bzip2, snappy, lz4 or zstd [default: the workload's]
    #[arg(long)]
    codec: Option<Codec>,
    /// Make a tenth of the maps empty, and a tenth 300 times as large as the rest
    #[arg(long)]
    skew: bool,
    /// Use custom Text records, with keys of this size [default: 16]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    key_size: Option<u64>,
    /// Use custom Text records, with values of this size [default: 100]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    value_size: Option<u64>,
    /// Use custom Text records, and give this share of them, 0 to 1, one of 1024 common keys [default: 0]
    #[arg(long, value_name = "SHARE")]
    duplicates: Option<f64>,
    /// The same flags and seed give the same records [default: 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Keep the map outputs under this directory while they are served [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Limit the server to this many bytes per second, to imitate a slower link
    #[arg(long, value_name = "SIZE", value_parser = units::bulk_size)]
    pub rate: Option<u64>,
}

/// A workload's description, for the report and for the server's offer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shape {
    /// The preset's name, or `job` or `sort` for the user's own data.
    pub name: String,
    /// For the user's own data: the job's directory, or the sort's command line.
    #[serde(default)]
    pub source: Option<String>,
    pub records: String,
    pub bytes: u64,
    pub maps: u32,
    pub partitions: u32,
    pub codec: String,
    pub skew: bool,
    pub key_bytes: Option<u64>,
    pub value_bytes: Option<u64>,
    pub duplicates: Option<f64>,
    pub seed: u64,
    /// The memory and the reducer to use unless flags set them.
    pub default_memory_bytes: u64,
    pub default_reducer: String,
}

impl WorkloadFlags {
    /// Returns the workload's description and the generator's settings.
    pub fn resolve(&self, tuning: &Tuning) -> (Shape, Spec) {
        let preset = self.workload.unwrap_or(Preset::Spills);
        let (records, full_mib, maps, codec, memory_mib) = match preset {
            Preset::Fits => (Records::Terasort, 1024, 128, Codec::None, 2048),
            Preset::Spills => (Records::Terasort, 4096, 128, Codec::None, 512),
            Preset::Words => (Records::Wordcount, 512, 128, Codec::Snappy, 256),
            Preset::Urls => (Records::Urls, 2048, 128, Codec::Lz4, 512),
            Preset::Many => (Records::Terasort, 500, 10_000, Codec::None, 256),
        };
        let is_custom = self.key_size.or(self.value_size).is_some() || self.duplicates.is_some();
        let records = if is_custom { Records::Custom } else { records };
        let reducer = match records {
            Records::Wordcount => ReducerName::Sum,
            _ => ReducerName::Null,
        };
        let spec = Spec {
            workload: Some(records),
            bytes: self.bytes.unwrap_or(self.workload.map_or(QUICK_BYTES, |_| full_mib * MIB)),
            maps: self.maps.unwrap_or(maps),
            partitions: self.partitions.unwrap_or(1),
            codec: self.codec.unwrap_or(codec),
            seed: self.seed.unwrap_or(1),
            skew: self.skew || matches!(preset, Preset::Many),
            key_size: self.key_size,
            value_size: self.value_size,
            duplicates: self.duplicates,
        };
        let scaled_bytes = (spec.bytes.saturating_mul(memory_mib) / full_mib).max(MEMORY_BYTES_MIN);
        let shape = Shape {
            name: name_of(preset),
            source: None,
            records: name_of(records),
            bytes: spec.bytes,
            maps: spec.maps,
            partitions: spec.partitions,
            codec: spec.codec.to_string(),
            skew: spec.skew,
            key_bytes: spec.key_size,
            value_bytes: spec.value_size,
            duplicates: spec.duplicates,
            seed: spec.seed,
            default_memory_bytes: tuning.resources.memory.unwrap_or(scaled_bytes),
            default_reducer: name_of(reducer),
        };
        (shape, spec)
    }

    /// The directory to generate the workload under. The default avoids `/tmp`, which is often in RAM.
    pub fn data_dir(&self) -> PathBuf {
        let named = self.data.clone().or_else(|| std::env::var_os("TMPDIR").map(PathBuf::from));
        named.unwrap_or_else(|| "/var/tmp".into())
    }
}

impl Shape {
    pub fn reducer(&self) -> Result<ReducerName> {
        ReducerName::from_str(&self.default_reducer, false).map_err(|error| anyhow!(error))
    }
}

/// The name of an enum's value on the command line.
pub fn name_of(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is skipped");
    value.get_name().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mib(workload: Option<Preset>, bytes: Option<u64>, memory: Option<u64>) -> [u64; 2] {
        let flags = WorkloadFlags { workload, bytes, ..WorkloadFlags::default() };
        let (shape, _) = flags.resolve(&Tuning {
            resources: crate::job::runner::Resources { memory, ..Default::default() },
            ..Tuning::default()
        });
        [shape.bytes / MIB, shape.default_memory_bytes / MIB]
    }

    #[test]
    fn memory_keeps_its_ratio_to_the_bytes_unless_it_is_given() {
        assert_eq!(mib(None, None, None), [512, 64]);
        assert_eq!(mib(Some(Preset::Spills), None, None), [4096, 512]);
        assert_eq!(mib(Some(Preset::Fits), Some(100 * MIB), None), [100, 200]);
        assert_eq!(mib(Some(Preset::Urls), Some(MIB), None), [1, 16]);
        assert_eq!(mib(Some(Preset::Many), None, Some(32 * MIB)), [500, 32]);
    }
}
