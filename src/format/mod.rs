//! Hadoop's formats: bytes only, no file or socket I/O.
//!
//! Every parser here takes bytes from the outside world. None panics on them, and none allocates
//! what a length field claims before checking it against a limit.

mod cipher;
mod codec;
mod error;
#[doc(hidden)]
pub mod ifile;
#[doc(hidden)]
pub mod index;
mod key_fields;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod line_keys;
mod map_output;
pub(crate) mod sequence;
#[cfg(feature = "net")]
#[doc(hidden)]
pub mod shuffle;
#[cfg(feature = "net")]
mod signature;
#[doc(hidden)]
pub mod vint;
mod writable;

pub(crate) use cipher::{CIPHER_PREFIX_BYTES, CipherKey, KeyStream};
pub use codec::Codec;
pub(crate) use codec::{Compression, Compressor, Encoder, Joiner, StreamCompressor};
#[doc(hidden)]
pub use codec::{DecodeReader, Decoder};
pub use error::FormatError;
#[doc(hidden)]
pub use error::quote;
#[doc(inline)]
pub use index::IndexEntry;
pub use key_fields::KeyFields;
pub(crate) use key_fields::SortKeys;
pub use map_output::MapOutputWriter;
pub use writable::Writable;
pub(crate) use writable::print_hex;

/// Whether `name` is the Java `class`, with or without its package.
fn names_class(name: &str, class: &str) -> bool {
    name == class || class.rsplit('.').next() == Some(name)
}
