//! The native methods of the plugin: [`shuffle`] for a reduce task, and [`collector`] for a map task.

mod call;
mod collector;
mod combiner;
mod comparator;
mod exception;
mod hosts;
mod java;
mod key_form;
mod pump;
mod reader;
mod reduce;
mod settings;
mod shuffle;
mod sorts;
mod tls;
