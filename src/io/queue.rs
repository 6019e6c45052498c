//! Hands operations to a disk's I/O threads. It takes a lock only to wake a thread that is idle.
//!
//! A thread that has operations in flight sleeps in its ring, where the channel cannot wake it. It
//! leaves a [`Doorbell`] with the queue instead, which the next sender rings.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};

use crossbeam_channel::{Receiver, Sender};
use crossbeam_queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};

/// An operation, or `None` to end a thread.
type Message<T> = Option<T>;

pub(super) struct Producer<T> {
    messages: Sender<Message<T>>,
    doorbells: Arc<SegQueue<Arc<Doorbell>>>,
}

/// Queued items are dropped with the last clone, so that after a panic no task waits for a reply.
pub(super) struct Consumer<T> {
    messages: Receiver<Message<T>>,
    producer: Producer<T>,
}

pub(super) fn unbounded<T>() -> (Producer<T>, Consumer<T>) {
    let (sender, messages) = crossbeam_channel::unbounded();
    let producer = Producer { messages: sender, doorbells: Arc::default() };
    (producer.clone(), Consumer { messages, producer })
}

impl<T> Producer<T> {
    /// Drops `item` if every consumer has ended.
    pub fn send(&self, item: T) {
        let _ = self.messages.send(Some(item));
        // Pairs with the fence in `try_recv_or_ring`: either the consumer sees the item, or this
        // call sees the doorbell.
        fence(SeqCst);
        while let Some(doorbell) = self.doorbells.pop() {
            doorbell.is_listed.store(false, SeqCst);
            if doorbell.is_wanted.swap(false, SeqCst) {
                // The write fails only if the counter is full, and then the eventfd is readable.
                let _ = doorbell.event.write(1);
            }
        }
    }

    /// Lets the consumers end once they have taken what is in the queue.
    pub fn close(&self) {
        let _ = self.messages.send(None);
    }
}

impl<T> Consumer<T> {
    /// Returns `None` once the queue is closed.
    pub fn recv(&self) -> Option<T> {
        self.open(self.messages.recv().ok()?)
    }

    pub fn try_recv(&self) -> Option<T> {
        self.open(self.messages.try_recv().ok()?)
    }

    /// Takes an item. If there is none, the next `send` rings `doorbell`.
    pub fn try_recv_or_ring(&self, doorbell: &Arc<Doorbell>) -> Option<T> {
        doorbell.is_wanted.store(true, SeqCst);
        if !doorbell.is_listed.swap(true, SeqCst) {
            self.producer.doorbells.push(Arc::clone(doorbell));
        }
        fence(SeqCst);
        self.try_recv()
    }

    /// Unwraps a message. The end marker is put back for the other consumers.
    fn open(&self, message: Message<T>) -> Option<T> {
        if message.is_none() {
            self.producer.close();
        }
        message
    }
}

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), doorbells: Arc::clone(&self.doorbells) }
    }
}

impl<T> Clone for Consumer<T> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), producer: self.producer.clone() }
    }
}

/// An eventfd that becomes readable when it is rung.
pub(super) struct Doorbell {
    event: EventFd,
    is_wanted: AtomicBool,
    /// Whether the doorbell is in the queue's list. This prevents duplicates there.
    is_listed: AtomicBool,
}

impl Doorbell {
    pub fn new() -> io::Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { event, is_wanted: false.into(), is_listed: false.into() }))
    }

    pub fn fd(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    /// Makes the eventfd unreadable again.
    pub fn reset(&self) {
        let _ = self.event.read();
    }

    /// Stops senders from ringing while the thread is awake, which saves them a system call.
    pub fn mute(&self) {
        self.is_wanted.store(false, SeqCst);
    }
}
