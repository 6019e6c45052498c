//! The segment queue: bounded, lock-free, from any number of tasks to one.
//!
//! Sending and receiving are a few atomic operations. Only a sender that finds the queue full takes
//! a lock, in order to sleep, and only then does the receiver take it, in order to wake that
//! sender.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::task::{Context, Poll};

use atomic_waker::AtomicWaker;
use crossbeam_queue::ArrayQueue;
use event_listener::Event;

struct Queue<T> {
    items: ArrayQueue<T>,
    receiver: AtomicWaker,
    /// Set by the receiver before it sleeps. While it is busy, senders only read this.
    is_item_wanted: AtomicBool,
    senders: AtomicUsize,
    is_closed: AtomicBool,
    /// Set by a sender before it sleeps on `has_room`.
    is_room_wanted: AtomicBool,
    has_room: Event,
    closed: Event,
}

/// Makes a queue of up to `capacity` items.
pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let queue = Arc::new(Queue {
        items: ArrayQueue::new(capacity),
        receiver: AtomicWaker::new(),
        is_item_wanted: AtomicBool::new(false),
        senders: AtomicUsize::new(1),
        is_closed: AtomicBool::new(false),
        is_room_wanted: AtomicBool::new(false),
        has_room: Event::new(),
        closed: Event::new(),
    });
    (Sender(Arc::clone(&queue)), Receiver(queue))
}

/// The sending end. The receiver sees the end of the queue once every clone is dropped.
pub struct Sender<T>(Arc<Queue<T>>);

impl<T> Sender<T> {
    /// Waits for room. If the queue is closed, the item is dropped.
    pub async fn send(&self, mut item: T) {
        let mut listener = None;
        while let Err(refused) = self.try_send(item) {
            item = refused;
            match listener.take() {
                Some(has_room) => has_room.await,
                None => {
                    listener = Some(self.0.has_room.listen());
                    self.0.is_room_wanted.store(true, SeqCst);
                }
            }
        }
    }

    /// Gives the item back if the queue is full. If the queue is closed, the item is dropped.
    pub fn try_send(&self, item: T) -> Result<(), T> {
        let pushed = self.0.items.push(item);
        fence(SeqCst);
        if self.0.is_closed.load(Relaxed) {
            while self.0.items.pop().is_some() {}
            return Ok(());
        }
        if pushed.is_ok()
            && self.0.is_item_wanted.load(Relaxed)
            && self.0.is_item_wanted.swap(false, SeqCst)
        {
            self.0.receiver.wake();
        }
        pushed
    }

    /// Completes once the receiver has closed the queue.
    pub async fn closed(&self) {
        let closed = self.0.closed.listen();
        if !self.0.is_closed.load(SeqCst) {
            closed.await;
        }
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, Relaxed);
        Self(Arc::clone(&self.0))
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, SeqCst) == 1 {
            self.0.receiver.wake();
        }
    }
}

/// The receiving end. Dropping it closes the queue.
pub struct Receiver<T>(Arc<Queue<T>>);

impl<T> Receiver<T> {
    /// The next item, or `None` once the queue is empty and has no senders.
    pub async fn recv(&self) -> Option<T> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// As [`recv`](Self::recv).
    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        if let Some(item) = self.pop() {
            return Poll::Ready(Some(item));
        }
        self.0.receiver.register(cx.waker());
        self.0.is_item_wanted.store(true, SeqCst);
        // Pairs with the fence in `try_send`: either this call sees the item, or the sender sees
        // the flag.
        fence(SeqCst);
        let has_senders = self.0.senders.load(SeqCst) > 0;
        match self.pop() {
            None if has_senders => Poll::Pending,
            item => Poll::Ready(item),
        }
    }

    /// Drops what is queued, and whatever is sent from now on.
    pub fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        while self.pop().is_some() {}
        self.0.closed.notify(usize::MAX);
        self.0.has_room.notify(usize::MAX);
    }

    /// Senders are woken when the queue is half empty, so that each wake-up moves many items.
    fn pop(&self) -> Option<T> {
        let Queue { items, is_room_wanted, has_room, .. } = &*self.0;
        let item = items.pop();
        if is_room_wanted.load(SeqCst) && items.len() <= items.capacity() / 2 {
            is_room_wanted.store(false, SeqCst);
            has_room.notify(usize::MAX);
        }
        item
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;

    #[test]
    fn every_item_arrives_once_and_in_its_senders_order() {
        for capacity in [1, 2, 7] {
            let (sender, receiver) = bounded(capacity);
            let mut next = [0; 4];
            std::thread::scope(|scope| {
                for (number, sender) in std::iter::repeat_n(sender, 4).enumerate() {
                    scope.spawn(move || (0..2000).for_each(|n| block_on(sender.send((number, n)))));
                }
                while let Some((number, n)) = block_on(receiver.recv()) {
                    assert_eq!(std::mem::replace(&mut next[number], n + 1), n);
                }
            });
            assert_eq!(next, [2000; 4]);
        }
    }

    #[test]
    fn closing_frees_the_items_and_the_senders() {
        let ((sender, receiver), item) = (bounded(1), Arc::new(()));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..3).for_each(|_| block_on(sender.send(Arc::clone(&item)))));
            block_on(receiver.recv());
            receiver.close();
        });
        block_on(sender.closed());
        assert_eq!(Arc::strong_count(&item), 1);
    }
}
