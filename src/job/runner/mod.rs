//! Reduces a job's partitions: settings become a [`Plan`], which runs on a node and gives a [`Report`].

mod audit;
mod explain;
mod plan;
mod report;
mod run;
mod tuning;
mod turns;
mod watch;

pub use plan::{Plan, ReducerName, Work, host};
pub use report::{PartitionReport, Report};
pub use run::run_plan;
pub use tuning::{Io, Tuning};
pub use watch::Observer;
