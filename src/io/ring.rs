//! Serves file operations with io_uring, many for each system call.
//!
//! The thread sleeps in the ring only while an operation is in flight, and otherwise on its queue.
//! So an idle node shows no iowait, and what is requested during one wait is the next batch.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Instant;

use io_uring::squeue::Flags;
use io_uring::{IoUring, Probe, opcode, types};

use super::DiskQueue;
use super::operation::{Closing, Operation, Transfer};

const DEPTH: usize = 128;
const POLL_IDLE_MS: u32 = 2;

/// Owns the file and the buffer of a transfer. The buffer's bytes do not move with their owner.
pub(crate) trait InFlight {
    fn transfer(&mut self) -> Transfer<'_>;

    /// Leaks what the kernel may still be using.
    fn abandon(self);
}

impl InFlight for Operation {
    fn transfer(&mut self) -> Transfer<'_> {
        self.transfer()
    }

    fn abandon(self) {
        self.abandon();
    }
}

pub(crate) struct Ring<O: InFlight = Operation> {
    ring: IoUring,
    flags: Flags,
    /// Indexed by `user_data`.
    in_flight: Vec<Option<O>>,
    free: Vec<usize>,
    /// The entries pushed since the ring was last entered.
    started: u64,
}

impl<O: InFlight> Ring<O> {
    /// A ring for a thread that has other work: it may move between threads, and the kernel's
    /// workers do the submitting. If a thread ends, what it has pushed may fail as cancelled.
    pub(super) fn for_any_thread(depth: usize) -> io::Result<Self> {
        Self::checked(IoUring::new(depth as u32)?, depth, Flags::ASYNC)
    }

    fn checked(ring: IoUring, depth: usize, flags: Flags) -> io::Result<Self> {
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if ![opcode::Read::CODE, opcode::Write::CODE, opcode::Close::CODE]
            .iter()
            .all(|&code| probe.is_supported(code))
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // A filter may allow a ring to be made and not to be entered.
        ring.submit()?;
        let in_flight = (0..depth).map(|_| None).collect();
        Ok(Self { ring, flags, in_flight, free: (0..depth).collect(), started: 0 })
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.len() - self.free.len()
    }

    pub(super) fn push(&mut self, operation: O) {
        self.started += 1;
        let index = self.free.pop().expect("a slot is free");
        let Transfer { file, offset, buffer, is_write } =
            self.in_flight[index].insert(operation).transfer();
        let (fd, start, len) =
            (types::Fd(file.file.as_raw_fd()), buffer.as_mut_ptr(), buffer.len() as u32);
        let entry = match is_write {
            true => opcode::Write::new(fd, start, len).offset(offset).build(),
            false => opcode::Read::new(fd, start, len).offset(offset).build(),
        };
        // SAFETY: the slot owns the file and the buffer, whose bytes never move. Only `pop` empties
        // it, on this entry's own completion, and `drop` leaks what it finds there.
        unsafe { self.ring.submission().push(&entry.flags(self.flags).user_data(index as u64)) }
            .expect("there is an entry for each slot");
    }

    /// It may return before that many operations have completed.
    pub(super) fn submit_and_wait(&mut self, completions: usize) -> io::Result<()> {
        match self.ring.submit_and_wait(completions) {
            // These pass, and the entries stay queued.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
                ) =>
            {
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// An operation that has completed, and how many bytes it moved.
    pub(super) fn pop(&mut self) -> Option<(O, io::Result<usize>)> {
        let completion = self.ring.completion().next()?;
        let index = completion.user_data() as usize;
        let operation = self.in_flight[index].take().expect("each completion has its operation");
        self.free.push(index);
        let code = completion.result();
        Some((operation, usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code))))
    }
}

impl Ring {
    /// Must be called on the thread that will use the ring. With `polled`, a kernel thread takes
    /// the submissions, and spins for them until it has seen none for a while.
    pub fn new(polled: bool) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        let ring = if polled {
            builder.setup_sqpoll(POLL_IDLE_MS).build(DEPTH as u32)?
        } else {
            // From Linux 6.1, completions can wait until this thread asks, instead of interrupting it.
            let deferred = builder.setup_single_issuer().setup_defer_taskrun().build(DEPTH as u32);
            deferred.or_else(|_| IoUring::new(DEPTH as u32))?
        };
        Self::checked(ring, DEPTH, Flags::empty())
    }

    /// The body of an I/O thread.
    pub fn serve(mut self, queue: &DiskQueue) {
        let _closed_at_the_end = Closing(queue);
        while let Ok(first) = queue.operations.recv_blocking() {
            self.start(first.prepare(&queue.metrics));
            while self.free.len() < DEPTH {
                let start = Instant::now();
                while !self.free.is_empty()
                    && let Ok(next) = queue.operations.try_recv()
                {
                    self.start(next.prepare(&queue.metrics));
                }
                self.enter(queue);
                self.reap(queue);
                queue.metrics.io_busy.add_time(start.elapsed());
            }
        }
    }

    fn start(&mut self, operation: Option<Operation>) {
        if let Some(operation) = operation {
            self.push(operation);
        }
    }

    /// Submits what is new, and waits for a part of what is in flight: enough to make a batch of
    /// their successors, and little enough to keep the device busy meanwhile.
    fn enter(&mut self, queue: &DiskQueue) {
        let started = std::mem::take(&mut self.started);
        queue.metrics.io_operations.add(started);
        queue.metrics.io_system_calls.add(started.min(1));
        if let Err(error) = self.submit_and_wait(self.in_flight().div_ceil(3)) {
            panic!("io_uring_enter refused a ring that it had accepted: {error}");
        }
    }

    fn reap(&mut self, queue: &DiskQueue) {
        while let Some((operation, result)) = self.pop() {
            self.start(operation.handle_result(result, &queue.metrics));
        }
    }
}

impl<O: InFlight> Drop for Ring<O> {
    /// Only a panic, or a ring that can no longer be entered, leaves anything in flight.
    fn drop(&mut self) {
        self.in_flight.drain(..).flatten().for_each(O::abandon);
    }
}
