//! What a node and its reduces have done so far.
//!
//! [`Node::snapshot`](crate::Node::snapshot) and [`Control::progress`](crate::Control::progress)
//! can be called at any time, from any thread. Names end in their units.

mod metrics;
mod progress;
mod snapshot;

pub(crate) use metrics::{Latency, Meter, Metrics, QueueWaits, Wait};
pub use progress::{Phase, Progress, Routes};
pub(crate) use progress::{Staged, Tally};
pub use snapshot::{
    Backend, IoUse, Latencies, MemoryUse, Merges, Percentiles, ScratchUse, Settings, Snapshot,
    StageName, StageUse, ThreadUse, Waits,
};
