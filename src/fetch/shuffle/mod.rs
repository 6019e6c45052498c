//! Hadoop's shuffle protocol, client side.
//!
//! The `scheduler` decides what to ask of whom, without I/O. Each `fetcher` task asks it for a
//! request and reads the `reply`, through a `network` that is io_uring, epoll or a simulation.
//! A map output that is read in one pass keeps its connection, as a `stream`. Other connections wait in
//! the node's `pool` for the next request, and the node looks `names` up once.

mod fetcher;
mod names;
pub(crate) mod network;
pub(crate) mod pool;
mod reply;
mod request;
mod runtime;
mod scheduler;
mod session;
mod settings;
mod stream;

pub(crate) use fetcher::{FetchThreads, Fetcher};
pub(crate) use runtime::{FetchRuntime, Hosts};
pub(crate) use session::Session;
pub use settings::{FailureKind, FetchFailure, Shuffle};
