//! Lines of text: the verbs `sort`, `merge` and `pack`.
//!
//! ```text
//!  input ─► reader ─► encoder ─┬─► sorting: a sorter ───────────┬─► print ─► output
//!                              └─► merging: a run for each file ─┘
//! ```
//!
//! The encoder turns each line into a record whose key sorts by plain byte order. So the engine
//! knows nothing of fields or numbers. This module implements the commands, and is not part of the
//! library's stable API.

mod encoder;
mod fields;
mod flags;
mod input;
mod merging;
mod output;
mod pack;
mod packing;
mod plan;
mod print;
mod reader;
mod run;
mod sorting;
mod stash;
mod stripes;

pub use flags::{Reading, Work, buffer_size, unsupported_flag};
pub use pack::pack;
pub use plan::{SortPlan, Verb};
pub use run::run_plan;
