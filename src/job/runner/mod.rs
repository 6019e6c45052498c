//! Reduces a job's partitions: settings become a [`Plan`], which runs on a node and gives a [`Report`].

mod audit;
mod explain;
mod partition_log;
mod partition_report;
mod plan;
mod report;
mod rerun;
mod run;
mod sources;
mod surplus;
mod tuning;
mod turns;
mod watch;

pub use partition_log::PartitionLog;
pub use partition_report::{PartitionReport, Sums};
pub use plan::{Plan, ReducerName, Work, host};
pub use report::Report;
pub use rerun::with_reruns;
pub use run::run_plan;
pub use tuning::{Io, Passes, Tuning};
pub use watch::Observer;
