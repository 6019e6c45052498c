//! How many partitions a new job may have, and which of them a key goes to.

use clap::builder::RangedI64ValueParser;

use crate::format::index::PARTITIONS_MAX;

/// Parses `--partitions`.
pub fn partition_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(PARTITIONS_MAX))
}

/// Hadoop's `HashPartitioner` on a `Text` with these bytes, which it takes as signed.
pub fn text_partition(text: &[u8], partitions: u32) -> u32 {
    let step = |hash: i32, &byte: &u8| hash.wrapping_mul(31).wrapping_add((byte as i8).into());
    (text.iter().fold(1, step) & i32::MAX) as u32 % partitions
}
