//! The benchmark: its workloads, the probes of the machine, the timed runs and the verdict.
//!
//! This is the product behind `ringmerge bench`, and no part of the library's stable API.
//!
//! Invariant: during a timed run this process runs the engine and nothing else. The workload is
//! generated and served by another process, and the full check and the probes of the machine's
//! limits come before.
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
