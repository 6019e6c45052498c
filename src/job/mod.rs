//! Hadoop jobs: their settings, their map outputs, and a run over all their partitions.
//!
//! This is the product behind the `ringmerge` command, and no part of the library's stable API.

mod allowance;
pub mod certificates;
mod create;
pub mod digest;
mod dir;
mod discover;
pub mod error;
mod history;
pub mod interrupt;
mod job_xml;
mod manifest;
mod maps;
pub mod parallel;
mod partition;
pub mod properties;
pub mod runner;
pub mod scan;
mod settings;
pub(crate) mod text_file;
pub mod units;

pub use create::{NewJob, summary};
pub use dir::{Evidence, JobDir, SECRET_FILE};
pub use manifest::MANIFEST_FILE;
pub use maps::{Map, Maps, read_index};
pub use partition::{partition_count, text_partition};
pub use properties::Properties;
pub use settings::{Comparator, Overrides, RecordFormat, definition};

/// Applies a builder's `setter` if the flag was given, so that defaults stay the library's.
pub fn set<B, T>(builder: B, flag: Option<T>, setter: impl FnOnce(B, T) -> B) -> B {
    match flag {
        Some(value) => setter(builder, value),
        None => builder,
    }
}
