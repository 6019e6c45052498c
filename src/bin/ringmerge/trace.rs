//! `--trace`: the engine's spans and counters as a timeline, in Chrome's JSON trace format.
//!
//! A span is an async task, so many spans share a thread. Each appears twice: as one bar from its start to its end, and
//! on a thread's track for every stretch that it ran there. A span whose target is `thread` has no bar. A `wait` span
//! has only a bar, under the bar of the task that waits.
//!
//! Invariant: events are written as they happen, so memory does not grow with the run, and a failed run leaves a
//! complete trace. Without the flag no subscriber exists, and a span costs the engine one atomic load.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use ringmerge::Node;
use ringmerge::job::error::usage;
use ringmerge::job::parallel;
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

pub const HELP: &str = "Write a timeline here, for ui.perfetto.dev";

const COUNTER_PERIOD: Duration = Duration::from_millis(5);

/// The process's one trace.
pub struct Trace(Arc<Timeline>);

struct Timeline {
    started: Instant,
    is_recording: AtomicBool,
    /// The next bar's id. The registry's span ids will not do, since it reuses them.
    spans: AtomicU64,
    /// The trace file, or the first error in writing it. `None` once it is closed.
    out: Mutex<Option<io::Result<BufWriter<File>>>>,
}

impl Trace {
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            let mut out = BufWriter::with_capacity(64 << 10, File::create(path)?);
            let name = json!({"ph": "M", "name": "process_name", "pid": process::id(), "args": {"name": "ringmerge"}});
            write!(out, "[{name}").map(|()| out)
        };
        let out = create().map_err(|error| usage!("--trace {}: {error}", path.display()))?;
        let timeline = Arc::new(Timeline {
            started: Instant::now(),
            is_recording: AtomicBool::new(false),
            spans: AtomicU64::new(0),
            out: Mutex::new(Some(Ok(out))),
        });
        tracing::subscriber::set_global_default(
            Registry::default().with(Spans(Arc::clone(&timeline))),
        )?;
        Ok(Self(timeline))
    }

    /// Closes the file. Unlike dropping the trace, this reports a failed write.
    pub fn finish(self) -> Result<()> {
        self.0.close().context("--trace")
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = self.0.close();
    }
}

/// Runs `work`. If there is a trace, records in it the spans that start meanwhile, and samples of `node`'s counters.
pub fn record<T>(
    trace: Option<&Trace>,
    node: &Node,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(Trace(timeline)) = trace else {
        return work();
    };
    timeline.is_recording.store(true, Relaxed);
    let outcome = parallel::sampling(COUNTER_PERIOD, || timeline.count(node), work);
    timeline.is_recording.store(false, Relaxed);
    outcome
}

impl Timeline {
    fn now_us(&self) -> f64 {
        self.started.elapsed().as_nanos() as f64 / 1e3
    }

    /// Adds an event of the calling thread. `members` is JSON without its braces.
    fn write(&self, phase: char, at_us: f64, members: fmt::Arguments) {
        thread_local!(static THREAD_ID: OnceCell<i32> = const { OnceCell::new() });
        let mut name = None;
        let tid = THREAD_ID.with(|id| {
            *id.get_or_init(|| {
                name = Some(json!(thread::current().name()));
                nix::unistd::gettid().as_raw()
            })
        });
        if let Some(name) = name {
            self.write(
                'M',
                at_us,
                format_args!(r#""name":"thread_name","args":{{"name":{name}}}"#),
            );
        }
        let pid = process::id();
        let event = format!(
            ",\n{{\"ph\":\"{phase}\",\"ts\":{at_us},\"pid\":{pid},\"tid\":{tid},{members}}}"
        );
        let mut out = self.out.lock();
        if let Some(Ok(file)) = &mut *out
            && let Err(error) = file.write_all(event.as_bytes())
        {
            *out = Some(Err(error));
        }
    }

    fn count(&self, node: &Node) {
        let (at_us, figures) = (self.now_us(), node.snapshot());
        for (name, unit, value) in [
            ("free", "pages", figures.memory.pages_free),
            ("I/O queue", "depth", figures.io.queue_depth),
            ("memory", "bytes", figures.memory.used_bytes),
            ("scratch", "bytes", figures.scratch.used_bytes),
        ] {
            self.write('C', at_us, format_args!(r#""name":"{name}","args":{{"{unit}":{value}}}"#));
        }
    }

    fn close(&self) -> io::Result<()> {
        let Some(mut file) = self.out.lock().take().transpose()? else {
            return Ok(());
        };
        file.write_all(b"]\n")?;
        file.flush()
    }
}

struct Spans(Arc<Timeline>);

/// The state of one recorded span.
struct Bar {
    /// `None` if the span is shown only on threads' tracks.
    id: Option<u64>,
    /// The span's name and fields, as JSON members.
    label: String,
    entered_us: f64,
}

impl Spans {
    fn with_bar(id: &Id, context: &Context<'_, Registry>, action: impl FnOnce(&mut Bar)) {
        let span = context.span(id).expect("the span is open");
        if let Some(bar) = span.extensions_mut().get_mut() {
            action(bar);
        }
    }

    fn edge(&self, phase: char, Bar { id, label, .. }: &Bar) {
        let Some(id) = id else { return };
        self.0.write(
            phase,
            self.0.now_us(),
            format_args!(r#""cat":"task","id2":{{"local":"{id:#x}"}},{label}"#),
        );
    }
}

/// The name under which a span is displayed.
fn title(name: &str, fields: &Fields) -> String {
    let field = |name| fields.0.get(name).and_then(Value::as_str);
    match (field("kind"), field("cause")) {
        (Some("MemoryToDisk"), _) => "spill".into(),
        (Some("MemoryToMemory"), _) => "merge in memory".into(),
        (Some("DiskToDisk"), _) => "merge on disk".into(),
        (Some("Final"), _) => "final merge".into(),
        (_, Some(cause)) => format!("wait for {cause}"),
        _ => name.into(),
    }
}

impl Layer<Registry> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        if !self.0.is_recording.load(Relaxed) {
            return;
        }
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        let (metadata, span) = (attributes.metadata(), context.span(id).expect("the span is open"));
        let new_id = || self.0.spans.fetch_add(1, Relaxed);
        // Bars with one id share a track, and nest.
        let task_id = || span.parent()?.extensions().get::<Bar>()?.id;
        let bar = Bar {
            id: match (metadata.target(), metadata.name()) {
                ("thread", _) => None,
                (_, "wait") => Some(task_id().unwrap_or_else(new_id)),
                _ => Some(new_id()),
            },
            label: format!(
                r#""name":{},"args":{}"#,
                json!(title(metadata.name(), &fields)),
                json!(fields.0)
            ),
            entered_us: 0.0,
        };
        self.edge('b', &bar);
        span.extensions_mut().insert(bar);
    }

    fn on_enter(&self, id: &Id, context: Context<'_, Registry>) {
        Self::with_bar(id, &context, |bar| bar.entered_us = self.0.now_us());
    }

    fn on_exit(&self, id: &Id, context: Context<'_, Registry>) {
        Self::with_bar(id, &context, |Bar { label, entered_us, .. }| {
            let ran_us = self.0.now_us() - *entered_us;
            self.0.write('X', *entered_us, format_args!(r#""dur":{ran_us:.3},{label}"#));
        });
    }

    fn on_close(&self, id: Id, context: Context<'_, Registry>) {
        Self::with_bar(&id, &context, |bar| self.edge('e', bar));
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
