//! Makes sorted runs of records that come in any order. The merge does the rest.
//!
//! ```text
//!  the caller's threads               any core, one chunk at a time
//!  push ─► writer's buffer ─► CHUNK ─► sort ─► combiner ─► run ─► the planner
//! ```
//!
//! Each chunk has a *rank*: its writer's number, and then its own number among that writer's
//! chunks. The merge gives equal keys in the order of their ranks. So the sort is stable, and its
//! result does not depend on where chunks end.

mod chunk;
mod sizes;
mod staging;
mod workspace;
mod writer;

pub(crate) use staging::ChunkSet;
pub use writer::SortWriter;
