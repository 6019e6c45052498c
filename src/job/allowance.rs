//! Bounds what a job's settings, `job.json` and history take in memory.
//!
//! Invariant: bytes are charged before they are kept, so input past the limit is refused while
//! the process is still inside its cap.

use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::units::show_bytes;
use crate::NodeBuilder;

/// What a table entry and its two strings take, besides their text.
const ENTRY_BYTES: usize = 128;

/// The bytes that one file, or one table of properties, may still take.
pub struct Allowance {
    bytes_max: u64,
    used_bytes: AtomicU64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self::of_budget(None)
    }
}

impl Allowance {
    /// An eighth of the budget, the same as the limit for one record.
    pub fn of_budget(memory_bytes: Option<u64>) -> Self {
        let bytes_max = memory_bytes.unwrap_or_else(NodeBuilder::default_memory) / 8;
        Self { bytes_max, used_bytes: AtomicU64::new(0) }
    }

    /// Another allowance of the same size, with nothing used.
    pub fn fresh(&self) -> Self {
        Self { bytes_max: self.bytes_max, used_bytes: AtomicU64::new(0) }
    }

    pub fn bytes_max(&self) -> u64 {
        self.bytes_max
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    pub fn charge(&self, bytes: u64) -> io::Result<()> {
        self.used_bytes.store(self.used_bytes().saturating_add(bytes), Relaxed);
        if self.used_bytes() <= self.bytes_max {
            return Ok(());
        }
        Err(self.exceeded())
    }

    pub fn charge_entry(&self, name: &str, value: &str) -> io::Result<()> {
        self.charge((name.len() + value.len() + ENTRY_BYTES) as u64)
    }

    pub fn refund(&self, bytes: u64) {
        self.used_bytes.store(self.used_bytes().saturating_sub(bytes), Relaxed);
    }

    pub fn exceeded(&self) -> io::Error {
        let limit = show_bytes(self.bytes_max);
        io::Error::other(format!(
            "it takes more than {limit}, an eighth of the memory; raise --memory"
        ))
    }

    /// Wraps `input` to charge for each byte read. Buffer `input`, not the result, so that
    /// read-ahead is not charged.
    pub fn meter<R: Read>(&self, input: R) -> Metered<'_, R> {
        Metered { input, allowance: self }
    }
}

pub struct Metered<'a, R> {
    input: R,
    allowance: &'a Allowance,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.input.read(buffer)?;
        self.allowance.charge(bytes as u64).map(|()| bytes)
    }
}
