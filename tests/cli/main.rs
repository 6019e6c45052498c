//! Runs the `ringmerge` command as its users do. Servers listen on loopback only.
#![cfg(feature = "cli")]

mod bounds;
mod combiner;
mod cores;
mod differential;
mod discovery;
mod failures;
mod fixtures;
mod generate;
mod gnu_sort;
mod history;
mod inspect;
mod job_xml;
mod lines;
mod output;
mod pack;
#[path = "../common/io_uring.rs"]
mod ring;
mod serve;
mod settings;
mod signals;
mod streaming;
mod support;
mod tls;
