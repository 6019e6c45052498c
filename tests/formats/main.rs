//! What the library reads and writes: Hadoop's formats, the built-in reducers and their output.

mod commit;
mod key_fields;
mod map_output;
mod pipe;
mod reducers;
#[cfg(feature = "net")]
mod shuffle;
mod sink;
mod slabs;
mod support;
