//! Sizes, durations, directories and core lists as flags spell them, and amounts as reports show
//! them.
//!
//! Every size suffix is binary, as in Hadoop and the JVM: `1k`, `1KB` and `1KiB` are 1024 bytes.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use indicatif::{HumanBytes, HumanCount};

pub const MIB: u64 = 1 << 20;

/// The smallest budget with which the engine promises to finish.
pub const MEMORY_BYTES_MIN: u64 = 16 * MIB;
const BARE_BULK_BYTES_MIN: u64 = 64 << 10;

pub fn size(text: &str) -> Result<u64, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text);
    parsed.map_err(|_| "expected a size such as 4096, 64k, 512m or 2GiB".into())
}

/// Parses a size or a rate. Refuses a bare number under 65536, because its unit was probably
/// forgotten.
pub fn bulk_size(text: &str) -> Result<u64, String> {
    match size(text)? {
        0 => Err("must be above zero".into()),
        bytes if bytes < BARE_BULK_BYTES_MIN && has_no_unit(text) => {
            Err(format!("without a unit this is {bytes} bytes; did you mean {bytes}m or {bytes}g?"))
        }
        bytes => Ok(bytes),
    }
}

fn has_no_unit(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A memory budget. Hadoop's `*.mb` settings have taught people to leave the unit out.
pub fn memory(text: &str) -> Result<u64, String> {
    match size(text)? {
        bytes if bytes >= MEMORY_BYTES_MIN => Ok(bytes),
        bytes if bytes > 0 && has_no_unit(text) => {
            let unit = if bytes < 16 { 'g' } else { 'm' };
            Err(format!(
                "without a unit this is {bytes} bytes, and the least is 16m; did you mean {bytes}{unit}?"
            ))
        }
        _ => Err("the least is 16m".into()),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "expected a duration with its unit, such as 500ms, 30s or 3m".into())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err("must be above zero".into()),
        duration => Ok(duration),
    }
}

/// A directory to create. Hadoop's users write `hdfs://...`, which as a path would make `./hdfs:`.
pub fn local_dir() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.to_string_lossy().contains("://") {
        true => Err("expected a local path, not a URL; `hdfs dfs -put` can copy it afterwards"),
        false => Ok(path),
    })
}

/// Core numbers, in the order given.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores(pub Vec<usize>);

/// A list as `taskset -c` takes it: `0,2,4-7`.
pub fn cores(text: &str) -> Result<Cores, String> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last).then_some(usize::from(first)..=usize::from(last))
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let ranges = ranges.ok_or("expected core numbers and ranges, such as 0,2,4-7")?;
    Ok(Cores(ranges.into_iter().flatten().collect()))
}

/// The number of cores that this process may use.
pub fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn show_bytes(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// `1 map`, `1,200 maps`.
pub fn show_count(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", HumanCount(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_suffix_is_binary() {
        for text in ["512m", "512M", "512MB", "512MiB", "512 mib", "0.5g", "524288k"] {
            assert_eq!(size(text), Ok(512 * MIB), "{text}");
        }
        for text in ["", "m", "-1", "12x", "99999999999999999999g"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_budget_without_a_unit_gets_a_suggestion() {
        assert!(memory("512").unwrap_err().ends_with("did you mean 512m?"));
        assert!(memory("4").unwrap_err().ends_with("did you mean 4g?"));
        assert_eq!(memory("1m"), Err("the least is 16m".into()));
        assert_eq!(memory("16777216"), Ok(16 * MIB));
    }

    #[test]
    fn a_small_bulk_size_needs_its_unit() {
        assert!(bulk_size("200").unwrap_err().ends_with("did you mean 200m or 200g?"));
        assert_eq!(["200b", "1k", "1000000"].map(bulk_size), [Ok(200), Ok(1024), Ok(1_000_000)]);
    }

    #[test]
    fn a_duration_needs_its_unit() {
        assert_eq!(duration("3m"), Ok(Duration::from_secs(180)));
        assert!(duration("30").is_err());
    }

    #[test]
    fn core_lists_take_ranges() {
        assert_eq!(cores("6,0-2"), Ok(Cores(vec![6, 0, 1, 2])));
        for text in ["", "3-1", "1,", "a", "0-99999999"] {
            assert!(cores(text).is_err(), "{text}");
        }
    }
}
