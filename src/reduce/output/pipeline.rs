//! Runs tasks on an executor's threads, and hands them back in order.
//!
//! Invariant: we wait only for a task that is running. A task that has not started is run by the
//! thread that needs it, so an executor that is busy, has shut down or drops its jobs cannot stall
//! us.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

/// Runs a job on some thread, soon. It may also run it at once, or never.
pub type Executor = Arc<dyn Fn(Box<dyn FnOnce() + Send>) + Send + Sync>;

/// A unit of work that owns all its buffers. Tasks are reused, so few are ever created.
pub trait Task: Send + 'static {
    /// Doing this twice gives the same result.
    fn run(&mut self) -> io::Result<()>;
}

struct Submitted<T> {
    task: T,
    result: Option<io::Result<()>>,
}

/// Empty once the task has been taken back.
type Slot<T> = Arc<Mutex<Option<Submitted<T>>>>;

pub struct TaskQueue<T> {
    /// The task that is being filled.
    pub open: T,
    new_task: Box<dyn Fn() -> io::Result<T> + Send + Sync>,
    executor: Option<Executor>,
    in_flight: VecDeque<Slot<T>>,
    in_flight_max: usize,
    idle: Vec<T>,
}

impl<T: Task> TaskQueue<T> {
    /// There are never more tasks than the open one and `in_flight_max` others.
    pub fn new(
        executor: Option<Executor>,
        in_flight_max: usize,
        new_task: impl Fn() -> io::Result<T> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Ok(Self {
            open: new_task()?,
            new_task: Box::new(new_task),
            executor: executor.filter(|_| in_flight_max > 0),
            in_flight: VecDeque::new(),
            in_flight_max,
            idle: Vec::new(),
        })
    }

    /// Starts the open task and opens another. Passes each task that is done to `deliver`, which
    /// must leave it ready to be filled again.
    pub fn submit(&mut self, mut deliver: impl FnMut(&mut T) -> io::Result<()>) -> io::Result<()> {
        let Some(executor) = self.executor.clone() else {
            return self.flush(deliver);
        };
        let is_done = |slot: &Slot<T>| {
            slot.try_lock().is_some_and(|slot| slot.as_ref().is_some_and(|it| it.result.is_some()))
        };
        while self.in_flight.len() == self.in_flight_max
            || self.in_flight.front().is_some_and(is_done)
        {
            self.deliver_oldest(&mut deliver)?;
        }
        let next = self.idle.pop().map_or_else(&self.new_task, Ok)?;
        let task = std::mem::replace(&mut self.open, next);
        let slot = Arc::new(Mutex::new(Some(Submitted { task, result: None })));
        self.in_flight.push_back(Arc::clone(&slot));
        executor(Box::new(move || {
            if let Some(Submitted { task, result }) = &mut *slot.lock() {
                *result = Some(task.run());
            }
        }));
        Ok(())
    }

    /// Runs the open task on this thread, and delivers every task.
    pub fn flush(&mut self, mut deliver: impl FnMut(&mut T) -> io::Result<()>) -> io::Result<()> {
        self.open.run()?;
        self.drain(&mut deliver)?;
        deliver(&mut self.open)
    }

    /// Delivers every task but the open one.
    pub fn drain(&mut self, mut deliver: impl FnMut(&mut T) -> io::Result<()>) -> io::Result<()> {
        while !self.in_flight.is_empty() {
            self.deliver_oldest(&mut deliver)?;
        }
        Ok(())
    }

    fn deliver_oldest(&mut self, deliver: impl FnOnce(&mut T) -> io::Result<()>) -> io::Result<()> {
        let slot = self.in_flight.pop_front().expect("a task is in flight");
        let Submitted { mut task, result } = slot.lock().take().expect("only we take tasks back");
        result.unwrap_or_else(|| task.run())?;
        deliver(&mut task)?;
        self.idle.push(task);
        Ok(())
    }
}

impl<T> Drop for TaskQueue<T> {
    /// Frees the tasks now, however long the executor keeps its jobs. Frees the newest first, so
    /// that no task starts while we wait for a running one.
    fn drop(&mut self) {
        self.in_flight.drain(..).rev().for_each(|slot| drop(slot.lock().take()));
    }
}
