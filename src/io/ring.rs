//! Serves file operations with io_uring, many for each system call.
//!
//! The thread sleeps in the ring only while an operation is in flight, and otherwise on its queue.
//! So an idle node shows no iowait, and what is requested during one wait is the next batch.
//!
//! A new operation never depends on an earlier one to complete. The wait for a batch has a short
//! timeout. After a wait in which nothing happened, the next new operation wakes the thread.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::squeue::Flags;
use io_uring::{IoUring, Probe, opcode, types};

use super::DiskQueue;
use super::operation::{Operation, Transfer};
use super::queue::Doorbell;

const ENTRIES: u32 = 128;
const POLL_IDLE_MS: u32 = 2;

/// How long new operations may gather into a batch, for each operation in flight. A disk needs
/// about that long for a page, so it does not go idle meanwhile.
const GATHER_FOR_EACH: Duration = Duration::from_micros(100);
const GATHER_FOR_MAX: Duration = Duration::from_millis(4);

/// The `user_data` of the poll of a doorbell.
const DOORBELL: u64 = u64::MAX;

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
    polls_doorbell: bool,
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
        // A seccomp filter may allow `io_uring_setup` and forbid `io_uring_enter`.
        ring.submit()?;
        let in_flight = (0..depth).map(|_| None).collect();
        Ok(Self {
            ring,
            flags,
            in_flight,
            free: (0..depth).collect(),
            started: 0,
            polls_doorbell: false,
        })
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

    /// May return before `completions` operations have completed.
    pub(super) fn submit_and_wait(&mut self, completions: usize) -> io::Result<()> {
        unless_passing(self.ring.submit_and_wait(completions))
    }

    /// An operation that has completed, and how many bytes it moved.
    pub(super) fn pop(&mut self) -> Option<(O, io::Result<usize>)> {
        let completion = self.ring.completion().next()?;
        if completion.user_data() == DOORBELL {
            self.polls_doorbell = false;
            return self.pop();
        }
        let index = completion.user_data() as usize;
        let operation = self.in_flight[index].take().expect("each completion has its operation");
        self.free.push(index);
        let code = completion.result();
        Some((operation, usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code))))
    }
}

/// The ring of an I/O thread.
pub(crate) struct DiskRing {
    ring: Ring,
    doorbell: Arc<Doorbell>,
}

impl DiskRing {
    /// Must be called on the thread that will use the ring. With `polled`, a kernel thread takes
    /// the submissions, and spins for them until it has seen none for a while.
    pub fn new(polled: bool) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        let ring = if polled {
            builder.setup_sqpoll(POLL_IDLE_MS).build(ENTRIES)?
        } else {
            // From Linux 6.1, completions can wait until this thread asks, instead of interrupting
            // it.
            let deferred = builder.setup_single_issuer().setup_defer_taskrun().build(ENTRIES);
            deferred.or_else(|_| IoUring::new(ENTRIES))?
        };
        // One entry is the doorbell's.
        let ring = Ring::checked(ring, ENTRIES as usize - 1, Flags::empty())?;
        Ok(Self { ring, doorbell: Doorbell::new()? })
    }

    /// The body of an I/O thread.
    pub fn serve(mut self, queue: &DiskQueue) {
        while let Some(first) = queue.operations.recv() {
            self.start_new(first, queue);
            let mut has_reaped = false;
            while self.ring.in_flight() > 0 {
                let start = Instant::now();
                while !self.ring.free.is_empty()
                    && let Some(next) = queue.operations.try_recv()
                    && !self.start_new(next, queue)
                {}
                let span =
                    tracing::info_span!(target: "thread", "I/O", in_flight = self.ring.in_flight());
                if let Err(error) = span.in_scope(|| self.enter(queue, has_reaped)) {
                    panic!("io_uring_enter refused a ring that it had accepted: {error}");
                }
                has_reaped = false;
                while let Some((operation, result)) = self.ring.pop() {
                    has_reaped = true;
                    self.start(operation.handle_result(result, &queue.metrics));
                }
                queue.metrics.io_busy.add_time(start.elapsed());
            }
        }
    }

    /// Starts an operation, and returns whether the rate limit delayed it. If so, the caller should
    /// handle completions before it starts another.
    fn start_new(&mut self, operation: Operation, queue: &DiskQueue) -> bool {
        let Some(operation) = operation.prepare(&queue.metrics) else { return false };
        let mut has_waited = false;
        operation.await_turn(|| {
            // If the error persists, the next call that enters the ring reports it.
            _ = self.ring.submit_and_wait(0);
            has_waited = true;
        });
        self.ring.push(operation);
        has_waited
    }

    fn start(&mut self, operation: Option<Operation>) {
        if let Some(operation) = operation {
            self.ring.push(operation);
        }
    }

    /// Submits the new operations, and waits for a third of those in flight: enough to make a batch
    /// of their successors, and few enough to keep the device busy meanwhile.
    fn enter(&mut self, queue: &DiskQueue, has_reaped: bool) -> io::Result<()> {
        let ring = &mut self.ring;
        let (started, in_flight) = (std::mem::take(&mut ring.started), ring.in_flight());
        queue.metrics.io_operations.add(started);
        queue.metrics.io_system_calls.add(started.min(1));
        let completions = in_flight.div_ceil(3);
        if ring.free.is_empty() {
            return ring.submit_and_wait(completions);
        }
        // Before Linux 5.11, a wait cannot have a time limit.
        if (started == 0 && !has_reaped) || !ring.ring.params().is_feature_ext_arg() {
            return self.wait_for_anything(queue);
        }
        let limit = (GATHER_FOR_EACH * in_flight as u32).min(GATHER_FOR_MAX).into();
        let args = types::SubmitArgs::new().timespec(&limit);
        unless_passing(ring.ring.submitter().submit_with_args(completions, &args))
    }

    /// Waits for one completion, or for one new operation.
    fn wait_for_anything(&mut self, queue: &DiskQueue) -> io::Result<()> {
        if !std::mem::replace(&mut self.ring.polls_doorbell, true) {
            self.doorbell.reset();
            let poll = opcode::PollAdd::new(types::Fd(self.doorbell.fd()), libc::POLLIN as u32);
            // SAFETY: a poll points to no memory.
            unsafe { self.ring.ring.submission().push(&poll.build().user_data(DOORBELL)) }
                .expect("there is an entry for the doorbell");
        }
        let outcome = match queue.operations.try_recv_or_ring(&self.doorbell) {
            Some(next) => {
                self.start_new(next, queue);
                Ok(())
            }
            None => self.ring.submit_and_wait(1),
        };
        self.doorbell.mute();
        outcome
    }
}

/// Ignores transient errors of `io_uring_enter`. The entries are still queued after those.
fn unless_passing(entered: io::Result<usize>) -> io::Result<()> {
    entered.map(drop).or_else(|error| match error.raw_os_error() {
        Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM | libc::ETIME) => Ok(()),
        _ => Err(error),
    })
}

impl<O: InFlight> Drop for Ring<O> {
    /// Only a panic, or a ring that can no longer be entered, leaves anything in flight.
    fn drop(&mut self) {
        self.in_flight.drain(..).flatten().for_each(O::abandon);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;
    use std::os::fd::OwnedFd;

    use futures_lite::future::block_on;

    use super::*;
    use crate::io::operation::{Action, Outcome};
    use crate::io::{Disk, DiskFile};
    use crate::memory::{Budget, Limits, Page};

    #[test]
    fn an_operation_does_not_wait_for_one_that_is_stuck() {
        if let Err(error) = DiskRing::new(false) {
            return assert!(std::env::var_os("CI").is_none(), "io_uring is refused: {error}");
        }
        let budget = Budget::new(Limits::new(16 << 20, 1, 1, None, 128).unwrap(), || ()).unwrap();
        let account = block_on(budget.admit()).unwrap();
        let (disk, queue) = Disk::new(&Arc::default());
        let thread = std::thread::spawn(move || DiskRing::new(false).unwrap().serve(&queue));
        let read = |file: File| {
            let mut page = Page::new(account.try_data(1).unwrap());
            page.set_len(1);
            disk.submit(Action::ReadInput(DiskFile::buffered(file, "".into()).into(), 0), page)
        };

        let (pipe, mut writer) = io::pipe().unwrap();
        let stuck = read(OwnedFd::from(pipe).into());
        // The pauses let operations come both while a batch gathers and after.
        for pause_us in (0..200).map(|step| step * 5) {
            std::thread::sleep(Duration::from_micros(pause_us));
            let (mut reply, start) = (read(File::open("/dev/zero").unwrap()), Instant::now());
            while reply.try_recv().unwrap().is_none() {
                assert!(start.elapsed() < Duration::from_secs(30), "it was never submitted");
                std::thread::yield_now();
            }
        }
        disk.close();
        writer.write_all(b"x").unwrap();
        assert!(matches!(block_on(stuck), Ok(Outcome::Read(page)) if page.as_ref() == b"x"));
        thread.join().unwrap();
    }
}
