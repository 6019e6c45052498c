//! Runs futures on the caller's own thread: with a timeout, or whenever the caller reads.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use async_task::Runnable;
use atomic_waker::AtomicWaker;
use crossbeam_queue::SegQueue;

/// Blocks on `future`, and drops it if it is still pending after `timeout`.
pub(crate) fn block_for<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, start) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}

/// Tasks that run inside the reader's calls, and so inside the reader's async runtime.
#[derive(Default)]
pub(crate) struct ReaderTasks {
    ready: SegQueue<Runnable>,
    reader: AtomicWaker,
}

impl ReaderTasks {
    /// The task is dropped when it is next woken after the reader has gone.
    pub fn spawn(tasks: &Weak<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = Weak::clone(tasks);
        let wake = move |runnable| {
            if let Some(tasks) = tasks.upgrade() {
                tasks.ready.push(runnable);
                tasks.reader.wake();
            }
        };
        let (runnable, handle) = async_task::spawn(task, wake);
        handle.detach();
        runnable.schedule();
    }

    /// Runs the tasks that are ready. `cx` is woken when another task becomes ready.
    pub fn run(&self, cx: &Context<'_>) {
        self.reader.register(cx.waker());
        std::iter::from_fn(|| self.ready.pop())
            .take(self.ready.len())
            .for_each(|task| _ = task.run());
    }
}
