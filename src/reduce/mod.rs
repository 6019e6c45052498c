//! The reducer's side: the final iterator, the built-in reducers, and their output.

pub mod builtin;
pub(crate) mod control;
mod feed;
pub(crate) mod folds;
pub(crate) mod groups;
pub mod output;

pub(crate) use feed::FinalMerge;
