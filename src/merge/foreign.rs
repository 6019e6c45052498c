//! An order and a combiner that live in another language, such as a Hadoop job's own.
//!
//! A call into that language is slow, so each one carries many records. Its code may not be safe
//! for threads, so it runs only inside the calls that read the reduce's [`Groups`](crate::Groups),
//! on the reader's thread. Numbers in the formats below are 32 bits, little-endian.

use std::cmp::Ordering;

use crate::error::BoxError;

/// A total order. To fail the reduce, it panics.
pub trait ForeignOrder: Send + Sync {
    /// Compares two keys. Only the cut and its searches do this, a few times for each page of
    /// records.
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering;

    /// Starts to merge one slab of `inputs` inputs. At most `keys_max` keys are pending in all.
    fn tournament(&self, inputs: usize, keys_max: usize) -> Box<dyn Tournament>;
}

/// Merges the keys of one slab. Of equal keys, that with the lower rank wins.
pub trait Tournament: Send {
    /// Gives `input` its next keys, each as its length, its rank and its bytes. An empty `keys`
    /// ends that input.
    ///
    /// Once every input has been given keys, this appends each winner's input to `winners`, until a
    /// winner is its input's last pending key. The next call refills that input. A winner that is
    /// less than the previous key of its input is appended as `!input`, and fails the reduce.
    fn play(&mut self, input: usize, keys: &[u8], winners: &mut Vec<i32>);
}

/// Shrinks what is spilled from memory. It serves one spill at a time.
pub trait ForeignCombiner: Send {
    /// Takes sorted records, each as key length, value length, key and value. Returns true once the
    /// combiner holds as many as it wants to combine at once.
    fn write(&mut self, records: &[u8]) -> Result<bool, BoxError>;

    /// Combines the records written since the last call.
    fn combine(&mut self) -> Result<(), BoxError>;

    /// Reads the result: sorted IFile records, without an end marker. Returns zero at the end.
    fn read(&mut self, into: &mut [u8]) -> Result<usize, BoxError>;
}
