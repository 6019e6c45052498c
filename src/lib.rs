//! Merges many sorted inputs into one stream of groups, inside a hard memory cap.
//!
//! A long-lived [`Node`] runs many merges and sorts at once, on all cores. Each takes sorted inputs
//! from your own code, from files or from shuffle servers, spills what it must through io_uring,
//! and gives you each key's values in order. This is the reduce side of Hadoop MapReduce, and needs
//! no Hadoop.
//!
//! ```
//! use ringmerge::{Job, Node, Order, Source};
//!
//! let node = Node::builder().memory(64 << 20).start()?;
//! let runs = [[("fig", [1]), ("pear", [2])], [("apple", [4]), ("pear", [8])]];
//! let mut groups = node.merge(&Job::new(Order::raw()), runs.map(Source::records))?;
//!
//! let mut totals = Vec::new();
//! while let Some(mut group) = groups.next_group()? {
//!     let mut total = 0;
//!     while let Some(record) = group.next_record()? {
//!         total += record.value[0];
//!     }
//!     totals.push(format!("{} {total}", group.key().escape_ascii()));
//! }
//! assert_eq!(totals, ["apple 4", "fig 1", "pear 10"]);
//! # Ok::<(), ringmerge::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Set memory, scratch space, threads and cores | [`NodeBuilder`] |
//! | Choose a key order, a grouping or a combiner | [`Job`], [`Order`] |
//! | Sort records that come in any order | [`Sorter`] |
//! | Merge your own tables, iterators or streams | [`Node::merge`], [`Source`] |
//! | Give a reduce its inputs as they come | [`Node::reduce`], [`Inputs`] |
//! | Reduce on all cores | [`Groups::fold_ranges`] |
//! | Read (blocking or async), cancel or watch a reduce | [`Groups`], [`Control`], [`report`] |
//! | Merge cursors or iterators on your own thread, with no node | [`Merge`] |
//! | Write map outputs, or read and write Hadoop's types | [`mod@format`] |
//!
//! The library prints nothing, handles no signal, keeps no global state and needs no async runtime.
//!
//! # Features
//!
//! All are on by default. Without them the crate is pure Rust and has no networking.
//!
//! | Feature | Adds |
//! |---|---|
//! | `net` | The shuffle protocol: `Source::shuffle` and the `serve` module. |
//! | `tls` | TLS for that protocol, with `rustls`. Your program enables a `rustls` provider. |
//! | `zstd` | The Zstandard codec, which needs a C compiler. |
//! | `cli` | The `ringmerge` command, which needs a C compiler too. |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!(
    "ringmerge runs only on 64-bit Linux: it is built on io_uring, O_DIRECT and huge pages"
);

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod bench;
mod error;
mod fetch;
pub mod format;
mod io;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod job;
mod kernel;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod lines;
mod memory;
mod merge;
mod node;
mod plan;
#[doc(hidden)]
pub mod reduce;
pub mod report;
#[cfg(feature = "net")]
pub mod serve;
#[cfg(all(test, feature = "net"))]
mod simulation;
mod sort;
mod supply;
mod task;

#[doc(no_inline)]
pub use bytes::Bytes;
pub use error::{Damage, Error, Result};
#[cfg(feature = "net")]
pub use fetch::shuffle::{FailureKind, FetchFailure, Shuffle};
pub use fetch::{Lengths, MapWriter, OnePass};
#[cfg(feature = "net")]
pub use format::shuffle::HmacAlgorithm;
pub use kernel::{Cursor, Items, Merge, MergeError, Merged, Order};
#[doc(hidden)]
pub use merge::foreign;
pub use merge::{Emitter, Record};
pub use node::{Inputs, IoMode, Job, Node, NodeBuilder, Sorter, Source};
pub use reduce::control::Control;
pub use reduce::folds::Folds;
pub use reduce::groups::{Group, Groups};
pub use report::{Progress, Snapshot};
#[cfg(feature = "tls")]
#[doc(no_inline)]
pub use rustls;
pub use sort::SortWriter;
pub use supply::Outlet;
