//! The live counters behind a snapshot. Nothing here is touched for each record.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_lite::future::poll_once;
use hdrhistogram::Histogram;
use parking_lot::Mutex;

use super::{Latencies, Merges, StageName, StageUse, ThreadUse, Waits};

/// What a task waits for. See [`Waits`].
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Input,
    Pages,
    Output,
    Disk,
    Network,
}

impl Wait {
    fn name(self) -> &'static str {
        ["input", "memory", "output", "disk", "network"][self as usize]
    }
}

/// See [`Latencies`].
#[derive(Clone, Copy)]
pub(crate) enum Latency {
    Fetch,
    Read,
    Write,
    QueueWait,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_nanos() as u64);
    }

    pub fn seconds(&self) -> f64 {
        Duration::from_nanos(self.get()).as_secs_f64()
    }
}

#[derive(Default)]
struct StageTimes {
    tasks: Counter,
    busy: Counter,
    activity: Mutex<Activity>,
    waits: [Counter; 5],
}

/// For how long a stage has had at least one task.
#[derive(Default)]
struct Activity {
    tasks: usize,
    since: Option<Instant>,
    before: Duration,
}

impl Activity {
    fn total(&self) -> Duration {
        self.before + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

/// Counts a task as alive until it is dropped, so its time is recorded however the task ends.
struct Alive<'a>(&'a StageTimes, Instant);

impl<'a> Alive<'a> {
    fn new(times: &'a StageTimes) -> Self {
        let (mut activity, now) = (times.activity.lock(), Instant::now());
        activity.tasks += 1;
        activity.since.get_or_insert(now);
        Self(times, now)
    }
}

impl Drop for Alive<'_> {
    fn drop(&mut self) {
        self.0.tasks.add_time(self.1.elapsed());
        let mut activity = self.0.activity.lock();
        activity.tasks -= 1;
        if activity.tasks == 0 {
            *activity = Activity { before: activity.total(), ..Activity::default() };
        }
    }
}

struct Distribution(Mutex<Histogram<u64>>);

impl Default for Distribution {
    fn default() -> Self {
        let hour_us = 3_600_000_000;
        Self(Mutex::new(Histogram::new_with_max(hour_us, 2).expect("the bounds are valid")))
    }
}

#[derive(Default)]
pub(crate) struct Metrics {
    pub io_operations: Counter,
    pub io_system_calls: Counter,
    pub io_queue_depth: Counter,
    pub io_busy: Counter,
    pub network_bytes: Counter,
    pub scratch_written_bytes: Counter,
    pub scratch_read_bytes: Counter,
    pub merges: Mutex<Merges>,
    stages: [StageTimes; StageName::ALL.len()],
    latencies: [Distribution; 4],
}

impl Metrics {
    pub fn record(&self, latency: Latency, time: Duration) {
        self.latencies[latency as usize].0.lock().saturating_record(time.as_micros() as u64);
    }

    pub fn latencies(&self) -> Latencies {
        let [fetch, read, write, queue_wait] =
            self.latencies.each_ref().map(|times| times.0.lock().clone().into());
        Latencies { fetch, read, write, queue_wait }
    }

    pub fn stages(&self, threads: &[ThreadUse]) -> Vec<StageUse> {
        let stage_use = |(stage, times): (StageName, &StageTimes)| {
            let own = threads.iter().filter(|thread| thread.stage == stage);
            let [input_s, pages_s, output_s, disk_s, network_s] =
                times.waits.each_ref().map(Counter::seconds);
            StageUse {
                stage,
                threads: own.clone().count(),
                cpu_s: times.busy.seconds() + own.map(|thread| thread.cpu_s).sum::<f64>(),
                active_s: times.activity.lock().total().as_secs_f64(),
                task_s: times.tasks.seconds(),
                waits: Waits { input_s, pages_s, output_s, disk_s, network_s },
            }
        };
        StageName::ALL.into_iter().zip(&self.stages).map(stage_use).collect()
    }
}

/// One thread's measurements of how long tasks waited in a run queue. They are recorded in batches,
/// so that the threads of a large node do not contend for the histogram's lock.
pub(crate) struct QueueWaits<'a> {
    metrics: &'a Metrics,
    unbooked: Vec<Duration>,
    booked_at: Option<Instant>,
}

impl<'a> QueueWaits<'a> {
    const DELAY: Duration = Duration::from_millis(5);

    pub fn new(metrics: &'a Metrics) -> Self {
        Self { metrics, unbooked: Vec::new(), booked_at: None }
    }

    /// Records the wait of a task that became ready at `since` and is about to run.
    pub fn record(&mut self, since: Instant) {
        let now = Instant::now();
        self.unbooked.push(now - since);
        if self.booked_at.is_none_or(|booked_at| now - booked_at > Self::DELAY) {
            let mut histogram = self.metrics.latencies[Latency::QueueWait as usize].0.lock();
            self.unbooked
                .drain(..)
                .for_each(|time| histogram.saturating_record(time.as_micros() as u64));
            self.booked_at = Some(now);
        }
    }
}

/// Attributes time to one stage.
#[derive(Clone)]
pub(crate) struct Meter {
    metrics: Arc<Metrics>,
    stage: StageName,
}

impl Meter {
    pub fn new(metrics: &Arc<Metrics>, stage: StageName) -> Self {
        Self { metrics: Arc::clone(metrics), stage }
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        &self.metrics
    }

    /// Runs `task`, and records its whole lifetime.
    pub async fn task<T>(&self, task: impl Future<Output = T>) -> T {
        let _alive = Alive::new(self.times());
        task.await
    }

    /// Awaits `future`, and records the time for which it is pending.
    pub async fn wait<T>(&self, cause: Wait, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        if let Some(output) = poll_once(&mut future).await {
            return output;
        }
        let (start, _span) = (Instant::now(), tracing::info_span!("wait", cause = cause.name()));
        let output = future.await;
        self.times().waits[cause as usize].add_time(start.elapsed());
        output
    }

    /// Records time spent on the caller's thread, whose CPU clock cannot tell the stages apart.
    pub fn on_caller(&self, waiting_for: Option<Wait>, time: Duration) {
        let times = self.times();
        times.tasks.add_time(time);
        waiting_for.map_or(&times.busy, |cause| &times.waits[cause as usize]).add_time(time);
    }

    fn times(&self) -> &StageTimes {
        &self.metrics.stages[self.stage as usize]
    }
}
