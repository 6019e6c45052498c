//! Hadoop's shuffle protocol, client side.
//!
//! The `scheduler` decides which maps to ask of which host, without I/O. Each `fetcher` task asks
//! it for a request and reads the `reply`, through a `network` that is io_uring, epoll or a
//! simulation. A map output that is read in one pass keeps its connection, as a `stream`. Other
//! connections wait in the node's `pool` for the next request. `names` caches the node's DNS
//! lookups.

mod descriptor;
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
