//! Lets partitions that are reduced at once share stdout, in partition order.
//!
//! Invariant: only the lowest unfinished partition writes. A later one may run ahead by
//! [`AHEAD_BYTES_MAX`] and then waits, so nothing is buffered without bound.

use std::io::{self, Write};

use parking_lot::{Condvar, Mutex};

pub const AHEAD_BYTES_MAX: usize = 4 << 20;

pub struct Turns<W> {
    out: Mutex<W>,
    /// Whose turn it is. `None` once the run has stopped.
    current: Mutex<Option<u32>>,
    changed: Condvar,
}

/// One partition's writer.
pub struct Turn<'a, W> {
    turns: &'a Turns<W>,
    partition: u32,
    ahead: Vec<u8>,
}

impl<W: Write> Turns<W> {
    pub fn new(out: W, first_partition: u32) -> Self {
        Self {
            out: Mutex::new(out),
            current: Mutex::new(Some(first_partition)),
            changed: Condvar::new(),
        }
    }

    pub fn of(&self, partition: u32) -> Turn<'_, W> {
        Turn { turns: self, partition, ahead: Vec::new() }
    }

    /// Fails all later writes, and the writes that are waiting for their turn.
    pub fn stop(&self) {
        *self.current.lock() = None;
        self.changed.notify_all();
    }
}

impl<W: Write> Turn<'_, W> {
    /// Waits for the turn, and writes what was held back and then `bytes`.
    fn write_in_turn(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut current = self.turns.current.lock();
        self.turns
            .changed
            .wait_while(&mut current, |current| current.is_some_and(|turn| turn != self.partition));
        current.ok_or_else(|| io::Error::other("the run has stopped"))?;
        drop(current);
        let mut out = self.turns.out.lock();
        out.write_all(&std::mem::take(&mut self.ahead))?;
        out.write_all(bytes)
    }

    /// Writes the rest, and passes the turn on.
    pub fn finish(mut self) -> io::Result<()> {
        self.write_in_turn(&[])?;
        self.turns.current.lock().iter_mut().for_each(|turn| *turn += 1);
        self.turns.changed.notify_all();
        Ok(())
    }
}

impl<W: Write> Write for Turn<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_early = self.turns.current.lock().is_some_and(|turn| turn != self.partition);
        if is_early && self.ahead.len() + bytes.len() <= AHEAD_BYTES_MAX {
            self.ahead.extend_from_slice(bytes);
        } else {
            self.write_in_turn(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_in_partition_order_whoever_writes_first_and_however_much() {
        let turns = Turns::new(Vec::new(), 0);
        let bytes =
            |partition: u32| vec![partition as u8; AHEAD_BYTES_MAX * partition as usize / 2 + 1];
        std::thread::scope(|scope| {
            for partition in (0..4).rev() {
                let mut turn = turns.of(partition);
                scope.spawn(move || {
                    for piece in bytes(partition).chunks(100_000) {
                        turn.write_all(piece).unwrap();
                        assert!(turn.ahead.len() <= AHEAD_BYTES_MAX);
                    }
                    turn.finish().unwrap();
                });
            }
        });
        assert!(turns.out.into_inner() == Vec::from_iter((0..4).flat_map(bytes)));
    }

    #[test]
    fn a_stop_frees_those_who_wait() {
        let turns = Turns::new(Vec::new(), 0);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| turns.of(1).finish());
            turns.stop();
            assert!(waiting.join().unwrap().is_err());
        });
    }
}
