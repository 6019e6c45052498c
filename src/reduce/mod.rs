//! The reducer's side: the final iterator, the built-in reducers, and their output.

pub mod builtin;
pub(crate) mod control;
pub(crate) mod folds;
pub(crate) mod groups;
pub mod output;
mod slab_stream;

pub(crate) use slab_stream::FinalMerge;
