//! Reduces a job's partitions: settings become a [`JobPlan`], which runs on a node and gives a
//! [`Report`].

mod audit;
mod explain;
mod partition_log;
mod partition_report;
mod plan;
mod report;
mod rerun;
mod resources;
mod run;
mod sources;
mod surplus;
mod tuning;
mod turns;
mod watch;

pub use partition_log::PartitionLog;
pub use partition_report::{PartitionReport, Sums};
pub use plan::{JobPlan, ReducerName, Selection, Servers, Work, host};
pub use report::Report;
pub(crate) use report::Stopwatch;
pub use rerun::with_reruns;
pub(crate) use resources::start as start_node;
pub use resources::{Io, Resources};
pub use run::run_plan;
pub(crate) use tuning::OUTPUT_BYTES_FREE;
pub use tuning::{Passes, Tuning};
pub use watch::Observer;
