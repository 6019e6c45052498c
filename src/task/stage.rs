//! A stage is a queue of tasks that are ready to run, served by one or more threads.
//!
//! Invariant: a task waits by returning `Pending`, so no thread is ever stuck on one reduce. A task
//! is in the queue at most once, so the number of live tasks bounds the queue, and waking a task
//! never blocks. The queue takes a lock only to wake a thread that sleeps.

use std::sync::Arc;
use std::time::Instant;

use async_task::Runnable;
use crossbeam_channel::{Receiver, Sender};

use crate::report::{Meter, Metrics, QueueWaits, StageName};

/// A task and when it became ready, or `None` to end a thread.
type Message = Option<(Runnable, Instant)>;

/// Where tasks are sent.
#[derive(Clone)]
pub(crate) struct Stage {
    queue: Sender<Message>,
    pub meter: Meter,
}

/// The queue from which threads take tasks. Leftover tasks are dropped with the last clone.
#[derive(Clone)]
pub(crate) struct RunQueue {
    queue: Receiver<Message>,
    stage: Stage,
}

impl Stage {
    pub fn new(name: StageName, metrics: &Arc<Metrics>) -> (Self, RunQueue) {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let stage = Self { queue: sender, meter: Meter::new(metrics, name) };
        (stage.clone(), RunQueue { queue: receiver, stage })
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let queue = self.queue.clone();
        // The send fails only after every reduce has stopped, and then the task should be dropped.
        let wake = move |runnable| drop(queue.send(Some((runnable, Instant::now()))));
        let (runnable, handle) = async_task::spawn(task, wake);
        handle.detach();
        runnable.schedule();
    }

    /// Lets the stage's threads end once they have run what is in the queue.
    pub fn close(&self) {
        let _ = self.queue.send(None);
    }
}

impl RunQueue {
    /// The body of a stage's thread. It sleeps while there is nothing to run.
    pub fn serve(&self) {
        let mut waits = QueueWaits::new(self.stage.meter.metrics());
        while let Ok(Some((runnable, since))) = self.queue.recv() {
            waits.record(since);
            runnable.run();
        }
        self.stage.close();
    }

    /// The next ready task, for a simulation that picks the order itself.
    #[cfg(all(test, feature = "net"))]
    pub fn take(&self) -> Option<Runnable> {
        self.queue.try_iter().flatten().next().map(|(runnable, _)| runnable)
    }
}
