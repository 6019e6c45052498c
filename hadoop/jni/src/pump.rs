//! Runs the final merge on a thread of its own, a few batches ahead of the Java reducer.
//!
//! Invariant: [`Read::End`] is returned only after the last record. If the thread stops for any
//! other reason, the read returns an error.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, bail};
use ringmerge::{Control, Error, Groups};

use crate::reader::{BATCH_BYTES, Read, lengths};

const BATCHES: usize = 8;

/// A batch, the end of the stream, or the reduce's error.
type Message = Result<Option<Vec<u8>>, Error>;

pub struct Pump {
    control: Control,
    full: Receiver<Message>,
    /// Returns used buffers to the thread. Dropping it wakes the thread if it is waiting for one.
    empty: Option<Sender<Vec<u8>>>,
    lent: Option<Vec<u8>>,
    thread: Option<JoinHandle<()>>,
}

impl Pump {
    pub fn start(groups: Groups) -> Result<Self> {
        let control = groups.control();
        let ((to_reader, full), (empty, from_reader)) = (mpsc::channel(), mpsc::channel());
        for _ in 1..BATCHES {
            empty.send(Vec::with_capacity(BATCH_BYTES))?;
        }
        let mut batches = Batches {
            filling: Vec::with_capacity(BATCH_BYTES),
            full: to_reader,
            empty: from_reader,
        };
        let thread = thread::Builder::new().name("rm-pump".into()).spawn(move || {
            let last = batches.fill(groups).map(|()| None);
            // The send fails only if the reader has been dropped.
            let _ = batches.full.send(last);
        })?;
        Ok(Self { control, full, empty: Some(empty), lent: None, thread: Some(thread) })
    }

    /// Waits up to `timeout` for the next batch, which is never empty.
    pub fn read(&mut self, timeout: Duration) -> Result<Read<'_>> {
        if let (Some(buffer), Some(empty)) = (self.lent.take(), &self.empty) {
            // The send fails if the thread has ended, and then the buffer is not needed.
            let _ = empty.send(buffer);
        }
        match self.full.recv_timeout(timeout) {
            Ok(message) => {
                Ok(message?.map_or(Read::End, |batch| Read::Batch(self.lent.insert(batch))))
            }
            Err(RecvTimeoutError::Timeout) => Ok(Read::NotYet),
            Err(RecvTimeoutError::Disconnected) => {
                bail!("the final merge has stopped; see the task's stderr")
            }
        }
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.control.cancel();
        self.empty = None;
        // Ignore a panic of the thread: `read` reports it if the caller reads that far.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Batches {
    filling: Vec<u8>,
    full: Sender<Message>,
    empty: Receiver<Vec<u8>>,
}

impl Batches {
    fn fill(&mut self, groups: Groups) -> Result<(), Error> {
        groups.try_for_each(|record| {
            self.write(&lengths(record))?;
            self.write(record.key)?;
            self.write(record.value)
        })?;
        if self.filling.is_empty() { Ok(()) } else { self.send() }
    }

    #[inline(always)]
    fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while bytes.len() > BATCH_BYTES - self.filling.len() {
            let (head, rest) = bytes.split_at(BATCH_BYTES - self.filling.len());
            self.filling.extend_from_slice(head);
            self.send()?;
            bytes = rest;
        }
        self.filling.extend_from_slice(bytes);
        Ok(())
    }

    #[cold]
    fn send(&mut self) -> Result<(), Error> {
        let batch = std::mem::take(&mut self.filling);
        self.full.send(Ok(Some(batch))).map_err(|_| Error::Cancelled)?;
        self.filling = self.empty.recv().map_err(|_| Error::Cancelled)?;
        self.filling.clear();
        Ok(())
    }
}
