//! Merges inputs by key range, on every core.
//!
//! ```text
//!  any core, one input at a time       one thread     any core, one slab at a time     in order
//!  segment ─► decode ─► split ─► BLOCKS ─► CUT ─► SLABS ─► tree ─► worker ─────────────► consumer
//! ```
//!
//! Each input's `source` task makes `block`s of whole records, inside the merge's `window`. The
//! `cut` picks a *horizon*: the record at which a slab ends. Every input is loaded up to there.
//! All records between two horizons are a `slab`, which one task merges and hands to a worker. The
//! `pipeline` gives the workers' results to the consumer in the order of the slabs.

mod block;
mod combine;
mod cursors;
mod cut;
mod decode;
pub mod foreign;
mod foreign_slab;
mod foreign_spill;
mod horizon;
mod inlet;
mod milestone;
mod pipeline;
mod record;
mod rekey;
mod relief;
mod rules;
mod run;
mod scan;
mod segment;
mod slab;
mod source;
mod split;
mod tasks;
mod window;
mod worker;

pub(crate) use block::header;
pub use combine::Emitter;
pub(crate) use combine::{Combiner, Combining};
pub(crate) use pipeline::{Opened, Pipeline};
pub use record::Record;
pub(crate) use record::{
    HEADER_BYTES_MAX, Keying, RANK_BYTES, REPEATS_MAX, RUN_END, append_rekeyed_head,
};
pub(crate) use relief::Relief;
pub(crate) use rules::{Grouping, Rules, SharedCombiner};
pub(crate) use run::append_to_run;
pub(crate) use segment::{Layout, Segment};
pub(crate) use tasks::Merger;
pub(crate) use worker::{Batch, Chunks, Collect, LongRecord, Part, Records, Worker};
