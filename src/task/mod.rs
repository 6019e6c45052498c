//! Runs work as short, resumable tasks on the node's threads, and stops it.

mod caller;
pub mod queue;
mod signal;
mod stage;
mod threads;

pub(crate) use caller::{ReaderTasks, block_for};
pub(crate) use signal::Signal;
pub(crate) use stage::{RunQueue, Stage};
pub(crate) use threads::{StartHook, Threads};
