//! One read or write of a page, from its request to its reply, on either back end.
//!
//! Checksums are verified here, and computed if a page has none yet, so they cost the merges
//! nothing. Scratch is encrypted here too.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use futures_channel::oneshot;

use super::DiskFile;
use super::queue::{self, Consumer, Producer};
use super::scratch::ScratchSlot;
use crate::error::Error;
use crate::memory::Page;
use crate::report::{Latency, Metrics};

/// What an operation does.
pub(super) enum Action {
    /// Writes the page to scratch, followed by its checksum, which may be known already.
    Write(ScratchSlot, Option<u32>),
    /// Reads `page.len()` bytes back, and verifies them.
    Read(ScratchSlot),
    /// Reads `page.len()` bytes at an offset of an input file.
    ReadInput(Arc<DiskFile>, u64),
}

/// How an operation ended.
pub(super) enum Outcome {
    /// The page has been freed, without waiting for the writer to notice.
    Written,
    Read(Page),
    Failed(io::Error, Page),
    /// The connection failed before it filled the page.
    Broken(Box<Error>),
}

pub(super) type Completion = oneshot::Receiver<Outcome>;

/// Where operations are sent. Each holds a page, so the arena bounds the queue.
#[derive(Clone)]
pub(crate) struct Disk {
    queue: Producer<Operation>,
    metrics: Arc<Metrics>,
}

/// The queue from which I/O threads take operations.
#[derive(Clone)]
pub(crate) struct DiskQueue {
    pub(super) operations: Consumer<Operation>,
    pub metrics: Arc<Metrics>,
}

impl Disk {
    pub fn new(metrics: &Arc<Metrics>) -> (Self, DiskQueue) {
        let (queue, operations) = queue::unbounded();
        (
            Self { queue, metrics: Arc::clone(metrics) },
            DiskQueue { operations, metrics: Arc::clone(metrics) },
        )
    }

    /// The reply is cancelled if the node has shut down.
    pub(super) fn submit(&self, action: Action, page: Page) -> Completion {
        let (reply, receiver) = oneshot::channel();
        self.metrics.io_queue_depth.add(1);
        self.queue.send(Operation { action, page, done_bytes: 0, since: Instant::now(), reply });
        receiver
    }

    /// Lets the I/O threads end once the queue is empty.
    pub fn close(&self) {
        self.queue.close();
    }
}

/// The error for a reply that never comes. It means a panic, since a node that shuts down cancels
/// its reduces first.
pub(super) fn no_reply() -> Error {
    Error::Panicked("the I/O thread has ended; start a new node".into())
}

impl DiskQueue {
    /// The next operation, for a simulation that serves it itself.
    #[cfg(all(test, feature = "net"))]
    pub fn take(&self) -> Option<Operation> {
        self.operations.try_recv()
    }

    /// The body of a fallback thread: one blocking call at a time.
    pub fn serve(&self) {
        while let Some(operation) = self.operations.recv() {
            let mut next = operation.prepare(&self.metrics).inspect(|next| next.await_turn(|| ()));
            while let Some(mut operation) = next {
                let start = Instant::now();
                let _span = tracing::info_span!(target: "thread", "I/O", in_flight = 1).entered();
                let Transfer { file, offset, buffer, is_write } = operation.transfer();
                let result = if is_write {
                    file.file.write_at(buffer, offset)
                } else {
                    file.file.read_at(buffer, offset)
                };
                self.metrics.io_busy.add_time(start.elapsed());
                self.metrics.io_operations.add(1);
                self.metrics.io_system_calls.add(1);
                next = operation.handle_result(result, &self.metrics);
            }
        }
    }
}

/// Call [`prepare`](Self::prepare), then do each [`transfer`](Self::transfer) and pass its result
/// to [`handle_result`](Self::handle_result), until that returns `None`.
pub(crate) struct Operation {
    action: Action,
    page: Page,
    done_bytes: usize,
    since: Instant,
    reply: oneshot::Sender<Outcome>,
}

/// The part of a read or write that is still to be done.
pub(crate) struct Transfer<'a> {
    pub file: &'a DiskFile,
    pub offset: u64,
    pub buffer: &'a mut [u8],
    pub is_write: bool,
}

impl Operation {
    /// Checksums and encrypts a page that is to be written. Returns `None` if the requester has
    /// gone.
    pub fn prepare(mut self, metrics: &Metrics) -> Option<Self> {
        if self.reply.is_canceled() {
            metrics.io_queue_depth.subtract(1);
            return None;
        }
        if let Action::Write(slot, checksum) = &self.action {
            let checksum = checksum.unwrap_or_else(|| crc32fast::hash(self.page.as_ref()));
            *self.page.trailer() = slot.seal(checksum);
            slot.allocate_blocks();
            self.apply_cipher();
        }
        Some(self)
    }

    /// Sleeps while scratch I/O exceeds its rate limit. Calls `on_wait` before it sleeps.
    pub fn await_turn(&self, on_wait: impl FnOnce()) {
        if let Action::Write(slot, _) | Action::Read(slot) = &self.action {
            slot.throttle().pass(slot.file().sealed_bytes(self.page.len()), on_wait);
        }
    }

    pub fn transfer(&mut self) -> Transfer<'_> {
        let (file, offset, total_bytes) = match &self.action {
            Action::Write(slot, _) | Action::Read(slot) => {
                (slot.file(), slot.offset(), slot.file().sealed_bytes(self.page.len()))
            }
            Action::ReadInput(file, offset) => (&**file, *offset, self.page.len()),
        };
        Transfer {
            file,
            offset: offset + self.done_bytes as u64,
            buffer: &mut self.page.whole()[self.done_bytes..total_bytes],
            is_write: matches!(self.action, Action::Write(..)),
        }
    }

    /// Replies, or returns the operation if there is more to transfer.
    pub fn handle_result(mut self, result: io::Result<usize>, metrics: &Metrics) -> Option<Self> {
        let Transfer { file, buffer, is_write, .. } = self.transfer();
        let (asked_bytes, alignment) = (buffer.len(), file.alignment);
        let result = match result {
            Ok(bytes) if bytes == asked_bytes => self.verify(),
            // A direct transfer can only resume at an aligned offset.
            Ok(bytes) if bytes >= alignment => {
                self.done_bytes += bytes - bytes % alignment;
                return Some(self);
            }
            Ok(_) if is_write => Err(io::ErrorKind::WriteZero.into()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            // XFS can give EAGAIN even on a blocking file.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) =>
            {
                return Some(self);
            }
            Err(error) => Err(error),
        };

        if is_write && result.is_err() {
            // Decrypt the page, since it may be written again to another slot.
            self.apply_cipher();
        }
        let Self { action, page, done_bytes, since, reply } = self;
        metrics.io_queue_depth.subtract(1);
        metrics.record(if is_write { Latency::Write } else { Latency::Read }, since.elapsed());
        match action {
            Action::Write(..) if result.is_ok() => {
                metrics.scratch_written_bytes.add((done_bytes + asked_bytes) as u64)
            }
            Action::Read(_) if result.is_ok() => {
                metrics.scratch_read_bytes.add((done_bytes + asked_bytes) as u64)
            }
            _ => {}
        }
        drop(action);
        let _ = reply.send(match result {
            Ok(()) if is_write => {
                drop(page);
                Outcome::Written
            }
            Ok(()) => Outcome::Read(page),
            Err(error) => Outcome::Failed(error, page),
        });
        None
    }

    /// Gives up on the operation, and leaks what the kernel may still be using.
    pub fn abandon(self) {
        std::mem::forget(self.action);
        self.page.leak();
    }

    /// Encrypts or decrypts the page. That includes the padding, which holds the page's old
    /// contents.
    fn apply_cipher(&mut self) {
        if let Action::Write(slot, _) | Action::Read(slot) = &self.action {
            let stored_bytes = slot.file().sealed_bytes(self.page.len());
            slot.apply_cipher(&mut self.page.whole()[..stored_bytes]);
        }
    }

    fn verify(&mut self) -> io::Result<()> {
        if matches!(self.action, Action::Read(_)) {
            self.apply_cipher();
        }
        let Action::Read(slot) = &self.action else {
            return Ok(());
        };
        if slot.seal(crc32fast::hash(self.page.as_ref())) == *self.page.trailer() {
            return Ok(());
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("the data at byte {} differs from what was written there", slot.offset()),
        ))
    }
}
