//! The one way in which a reduce ends early.
//!
//! Invariant: the first error wins, and every task of the reduce runs under [`Signal::guard`], so
//! that error wakes them all and each drops what it holds.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;

use event_listener::{Event, EventListener};
use futures_lite::FutureExt;
use parking_lot::Mutex;

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Signal {
    /// The first error's message, or `None` for a cancel.
    cause: OnceLock<Option<String>>,
    error: Mutex<Option<Error>>,
    event: Event,
}

impl Signal {
    pub fn stop(&self, error: Error) {
        let mut first = self.error.lock();
        if self.cause.set((!matches!(error, Error::Cancelled)).then(|| error.to_string())).is_ok() {
            *first = Some(error);
        }
        drop(first);
        self.event.notify(usize::MAX);
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.cause.get().is_some()
    }

    /// Completes at the next [`stop`](Self::stop). Check [`is_stopped`](Self::is_stopped)
    /// afterwards.
    pub fn listen(&self) -> EventListener {
        self.event.listen()
    }

    /// The error itself the first time, and its [`echo`](Self::echo) after that.
    pub fn take_error(&self) -> Error {
        let first = self.error.lock().take();
        first.unwrap_or_else(|| self.echo())
    }

    /// An error that repeats why the reduce stopped: `Cancelled`, or `Stopped` with the first
    /// message.
    pub fn echo(&self) -> Error {
        self.cause
            .get()
            .expect("the reduce has stopped")
            .clone()
            .map_or(Error::Cancelled, Error::Stopped)
    }

    /// Runs `work` on the caller's thread. A panic stops the reduce, and then propagates.
    pub fn stop_on_unwind<T>(&self, work: impl FnOnce() -> T) -> T {
        std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            self.stop(panicked(&*panic));
            std::panic::resume_unwind(panic)
        })
    }

    /// Runs `work` until it ends or the reduce stops. Its error or panic stops the reduce.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Option<T> {
        let stopped = async {
            let listener = self.listen();
            if !self.is_stopped() {
                listener.await;
            }
            None
        };
        let work = async {
            // Whatever a panic leaves half done belongs to this reduce, and is only dropped.
            let outcome = AssertUnwindSafe(work)
                .catch_unwind()
                .await
                .unwrap_or_else(|panic| Err(panicked(&*panic)));
            outcome.map_err(|error| self.stop(error)).ok()
        };
        stopped.or(work).await
    }
}

fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    Error::Panicked(text.unwrap_or("no message").to_owned())
}
