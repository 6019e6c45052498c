//! The simulation's single-threaded executor, with its random numbers and its clock.
//!
//! Invariant: nothing here reads a real clock or real randomness, so a seed determines the run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::RangeBounds;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use async_task::Runnable;
use fastrand::Rng;
use parking_lot::Mutex;

use super::census::Census;

/// The simulated time that one poll takes, so that timers also fire while tasks are ready.
const TICK: Duration = Duration::from_micros(1);

/// The owner of a task. A seed makes some owners much slower than others.
#[derive(Clone, Copy)]
pub enum Actor {
    Caller,
    Fetcher,
    Disk,
    Stage(usize),
}

impl Actor {
    fn index(self) -> usize {
        match self {
            Self::Caller => 0,
            Self::Fetcher => 1,
            Self::Disk => 2,
            Self::Stage(stage) => 3 + stage,
        }
    }
}

pub struct World {
    pub census: Census,
    rng: RefCell<Rng>,
    now: Cell<Duration>,
    /// Ordered by due time, and then by creation.
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    timers_set: Cell<u64>,
    /// Each actor's tasks that are ready, and its odds of running next.
    ready: Vec<(Arc<Mutex<Vec<Runnable>>>, u32)>,
}

impl World {
    pub fn new(seed: u64, stages: usize, census: Census) -> Rc<Self> {
        let mut rng = Rng::with_seed(seed);
        let ready = (0..Actor::Stage(stages).index())
            .map(|_| (Arc::default(), [1, 30, 30, 1000][rng.usize(..4)]))
            .collect();
        Rc::new(Self {
            census,
            rng: rng.into(),
            now: Cell::default(),
            timers: RefCell::default(),
            timers_set: Cell::default(),
            ready,
        })
    }

    pub fn one_in(&self, times: u32) -> bool {
        self.rng.borrow_mut().u32(..times) == 0
    }

    pub fn pick(&self, range: impl RangeBounds<usize>) -> usize {
        self.rng.borrow_mut().usize(range)
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub async fn sleep(&self, duration: Duration) {
        struct Timer<'a>(&'a World, (Duration, u64));
        impl Drop for Timer<'_> {
            fn drop(&mut self) {
                self.0.timers.borrow_mut().remove(&self.1);
            }
        }
        let due = self.now() + duration;
        let timer = Timer(self, (due, self.timers_set.replace(self.timers_set.get() + 1)));
        poll_fn(|cx| {
            if self.now() >= due {
                return Poll::Ready(());
            }
            self.timers.borrow_mut().insert(timer.1, cx.waker().clone());
            Poll::Pending
        })
        .await;
    }

    pub async fn sleep_up_to(&self, micros: usize) {
        self.sleep(Duration::from_micros(self.pick(..=micros) as u64)).await;
    }

    pub fn spawn(&self, actor: Actor, task: impl Future<Output = ()> + 'static) {
        let ready = Arc::clone(&self.ready[actor.index()].0);
        let (runnable, handle) =
            async_task::spawn_local(task, move |runnable| ready.lock().push(runnable));
        handle.detach();
        runnable.schedule();
    }

    /// Schedules a ready task from one of the engine's stages.
    pub fn adopt(&self, actor: Actor, runnable: Runnable) {
        self.ready[actor.index()].0.lock().push(runnable);
    }

    /// Runs one task, or jumps to the next timer. Returns false if there is neither.
    pub fn step(&self) -> bool {
        let now = match self.next_task() {
            Some(task) => {
                task.run();
                self.now() + TICK
            }
            None => match self.timers.borrow().first_key_value() {
                Some((&(due, _), _)) => due,
                None => return false,
            },
        };
        self.now.set(now);
        let mut timers = self.timers.borrow_mut();
        while let Some(timer) = timers.first_entry().filter(|timer| timer.key().0 <= now) {
            timer.remove().wake();
        }
        true
    }

    /// The random generator's state and the time. They differ between two runs that have made different choices.
    pub fn fingerprint(&self) -> (u64, Duration) {
        (self.rng.borrow().get_seed(), self.now())
    }

    fn next_task(&self) -> Option<Runnable> {
        let (mut chosen, mut odds_so_far) = (None, 0);
        for (tasks, odds) in self.ready.iter().filter(|(tasks, _)| !tasks.lock().is_empty()) {
            odds_so_far += odds;
            if self.rng.borrow_mut().u32(..odds_so_far) < *odds {
                chosen = Some(tasks);
            }
        }
        let mut tasks = chosen?.lock();
        let index = self.pick(..tasks.len());
        Some(tasks.swap_remove(index))
    }
}
