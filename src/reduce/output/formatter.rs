//! Turns one record into the bytes that a [`Sink`](super::Sink) takes, on any thread.

use super::OutputError;
use super::text::LineFormat;
use crate::format::sequence;

/// Formats records independently of any file, so that many threads can format at once.
///
/// It comes from [`Format::formatter`](super::Format::formatter), and its bytes are for
/// [`Sink::write_formatted`](super::Sink::write_formatted) of a sink with the same format.
#[derive(Debug, Clone)]
pub struct Formatter(pub(super) Option<LineFormat>);

impl Formatter {
    /// Appends a serialized key and value. After an error, `out` may end with a part of the record.
    #[inline(always)]
    pub fn append(&self, key: &[u8], value: &[u8], out: &mut Vec<u8>) -> Result<(), OutputError> {
        let Some(line) = &self.0 else {
            out.extend_from_slice(&sequence::lengths(key, value)?);
            out.extend_from_slice(key);
            out.extend_from_slice(value);
            return Ok(());
        };
        Ok(line.append(key, value, out)?)
    }

    /// The most bytes that `records` records make, if their keys and values have `bytes` in all.
    pub fn bytes_max(&self, records: usize, bytes: usize) -> usize {
        match &self.0 {
            Some(line) => line.bytes_max(records, bytes),
            None => bytes + records * sequence::LENGTHS_BYTES,
        }
    }
}
