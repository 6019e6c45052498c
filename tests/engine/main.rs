//! The engine, through its public API alone.

mod budget;
mod callers;
mod cancel;
mod encryption;
mod foreign;
mod guest;
mod inputs;
mod pipeline;
mod process;
mod repeats;
#[path = "../common/io_uring.rs"]
mod ring;
mod series;
mod sharing;
mod sorter;
mod sources;
mod standalone;
mod support;
