//! Counts events over all seeds, so that the test notices if the simulation no longer reaches some case.
//!
//! The planner's decisions are read from the engine's own `tracing` spans, and a merge's rare paths from its events.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Subscriber};

#[derive(Clone, Default)]
pub struct Census(Arc<Mutex<BTreeMap<String, u64>>>);

impl Census {
    pub fn note(&self, event: impl Debug) {
        let name = format!("{event:?}").replace('"', "");
        *self.0.lock().entry(name).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.0.lock().clone()
    }

    /// Notes the spills and merges that `work` starts on this thread.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        // With only one subscriber, `tracing` disables a span for all threads if another test's
        // thread reaches it first. A second subscriber prevents that.
        let _second = Dispatch::new(self.clone());
        tracing::subscriber::with_default(self.clone(), work)
    }
}

impl Subscriber for Census {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.fields().field("reason").is_some()
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut words = span.metadata().name().to_owned();
        span.record(&mut |field: &Field, value: &dyn Debug| {
            if matches!(field.name(), "kind" | "reason") {
                words += &format!(": {value:?}");
            }
        });
        self.note(format_args!("{words}"));
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, reason: &dyn Debug| self.note(reason));
    }

    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
