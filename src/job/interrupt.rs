//! Tells running work that a signal has come. The command handles the signal itself.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

/// Whether a signal has come, and what to do when one does.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<State>);

#[derive(Default)]
struct State {
    /// 128 plus the signal's number, or zero.
    exit_status: AtomicU8,
    next_hook: AtomicU64,
    hooks: Mutex<BTreeMap<(Trigger, u64), Action>>,
}

type Action = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trigger {
    Signalled,
    Abandoned,
}

/// Keeps an action registered until it is dropped.
#[must_use]
pub struct Hook(Interrupt, (Trigger, u64));

impl Interrupt {
    /// Records that a signal has come, and asks the work to stop.
    pub fn raise(&self, exit_status: u8) {
        self.0.exit_status.store(exit_status, Ordering::SeqCst);
        self.run(Trigger::Signalled);
    }

    /// Cleans up in place of work that has not stopped, just before the process exits.
    pub fn abandon(&self) {
        self.run(Trigger::Abandoned);
    }

    /// The status to exit with, once a signal has come.
    pub fn exit_status(&self) -> Option<u8> {
        Some(self.0.exit_status.load(Ordering::SeqCst)).filter(|&status| status != 0)
    }

    /// Fails once a signal has come.
    pub fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.exit_status().is_none(), "interrupted");
        Ok(())
    }

    /// Blocks until a signal has come.
    pub fn wait(&self) {
        let (stop, stopped) = mpsc::channel::<()>();
        let _hook = self.on_signal(move || drop(stop));
        let _ = stopped.recv();
    }

    /// Runs `stop` when a signal comes, or at once if one has.
    pub fn on_signal(&self, stop: impl FnOnce() + Send + 'static) -> Hook {
        let hook = self.register(Trigger::Signalled, Box::new(stop));
        if self.exit_status().is_some() {
            self.run(Trigger::Signalled);
        }
        hook
    }

    /// Runs `clean_up` if the process has to exit without unwinding.
    pub fn on_abandon(&self, clean_up: impl FnOnce() + Send + 'static) -> Hook {
        self.register(Trigger::Abandoned, Box::new(clean_up))
    }

    fn register(&self, phase: Trigger, action: Action) -> Hook {
        let key = (phase, self.0.next_hook.fetch_add(1, Ordering::Relaxed));
        self.0.hooks.lock().insert(key, action);
        Hook(self.clone(), key)
    }

    fn run(&self, phase: Trigger) {
        let mut hooks = self.0.hooks.lock();
        let due: Vec<_> = hooks.keys().filter(|key| key.0 == phase).copied().collect();
        due.iter().filter_map(|key| hooks.remove(key)).for_each(|action| action());
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        self.0.0.hooks.lock().remove(&self.1);
    }
}
