//! Bad networks, data and machines, on the real paths. Every server listens on loopback only.
//!
//! A run either [finishes](run::Ended::finishes) or [fails](run::Ended::fails). A hang, a panic or
//! a short result is neither. The ignored tests are large, and want `--release`.
#![cfg(feature = "cli")]

mod data;
mod disk;
mod job;
mod limits;
mod network;
mod one_pass;
mod refetch;
mod reuse;
#[path = "../common/io_uring.rs"]
mod ring;
mod run;
mod server;
mod signals;
