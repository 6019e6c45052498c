//! The benchmark: its workloads, the probes of the machine, the timed runs and the verdict.
//!
//! This module implements `ringmerge bench`, and is not part of the library's stable API.
//!
//! Invariant: during a timed run this process runs the engine and nothing else. Another process generates and serves
//! the workload. The machine's limits are probed, and the result is checked in full, before the timed runs.
//!
//! ```text
//!  bench --serve, or a child          bench
//!  generate, serve ───── offer ─────► limits: memory, network, scratch
//!                  ◄──── shuffle ───► for each point of the sweep: warm-up, timed runs ─► verdict
//! ```

pub mod baseline;
mod chart;
pub mod generate;
mod html;
pub mod limits;
pub mod machine;
pub mod measure;
mod mount;
pub mod noise;
pub mod offer;
mod output;
mod records;
pub mod report;
pub mod room;
pub mod served;
pub mod subject;
pub mod sweep;
mod text;
mod verdict;
mod wording;
pub mod workload;

pub use output::Format;
pub use wording::quote;
