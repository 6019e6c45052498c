//! One reduce's task on the planner's thread, from its admission to its final merge.
//!
//! The driver owns the segments that no merge is reading. The planner decides what to merge. The
//! driver charges the memory, sends the segments to a merging stage, and takes the result back.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_lock::OnceCell;
use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::{pending, yield_now};

use crate::error::{Error, Result};
use crate::fetch::{Arrival, Gate, Intake, Roster};
use crate::io::Scratch;
use crate::memory::{Account, Charge, Packer, PagePool, Use};
use crate::merge::{Merger, Relief, Rules, Segment};
use crate::plan::{FinalPlan, MergeKind, Plan, Planner, Policy, SegmentId, Step};
use crate::reduce::FinalMerge;
use crate::report::{Phase, Tally};
use crate::supply::Nesting;
use crate::task::queue::Receiver;
use crate::task::{ReaderTasks, Signal, Stage};

/// The stages that merges run on.
#[derive(Clone)]
pub(super) struct Stages {
    pub memory: Stage,
    pub disk: Stage,
    pub last: Stage,
}

/// A reduce that waits for its turn.
pub(super) struct Queued {
    pub admission: oneshot::Receiver<Account>,
    pub rules: Arc<Rules>,
    pub policy: Policy,
    /// Receives the number of maps, if that was unknown at the start. `policy.maps` is then only an
    /// upper bound.
    pub count: Option<Arc<OnceCell<u32>>>,
    pub gate: Arc<Gate>,
    pub intake: Arc<OnceCell<Weak<Intake>>>,
    pub nesting: Arc<Nesting>,
    pub roster: Arc<Roster>,
    pub is_read: Arc<OnceCell<()>>,
    pub reclaims: async_channel::Sender<()>,
    pub scratch: Arc<Scratch>,
    pub stages: Stages,
    pub reader_tasks: Weak<ReaderTasks>,
    pub signal: Arc<Signal>,
    pub tally: Arc<Tally>,
}

impl Queued {
    pub async fn run(self, arrivals: Receiver<Arrival>, output: oneshot::Sender<FinalMerge>) {
        // The queue closes only after a failure has been signalled, so that a writer which finds it
        // closed can tell a failed reduce from one that has all of its maps.
        let (signal, scratch) = (Arc::clone(&self.signal), Arc::clone(&self.scratch));
        let meter = self.stages.last.meter.clone();
        let Some((merge, relief)) = signal.guard(self.admit(&arrivals)).await else { return };
        let account = merge.account.clone();
        drop((output.send(merge), arrivals));
        let relieve = async {
            relief.run(account, scratch, meter).await;
            Ok(())
        };
        signal.guard(relieve).await;
    }

    async fn admit(self, arrivals: &Receiver<Arrival>) -> Result<(FinalMerge, Relief)> {
        let Self { admission, rules, policy, count, gate, scratch, stages, signal, tally, .. } =
            self;
        let account = admission.await.map_err(|_| Error::Cancelled)?;
        let merger = Merger {
            rules: Arc::clone(&rules),
            account: account.clone(),
            scratch: Arc::clone(&scratch),
            tally,
            signal,
        };
        let intake = Arc::new(Intake {
            rules,
            policy,
            transit: PagePool::transit(account.clone()),
            packer: Packer::new(account.clone()),
            account,
            scratch,
            gate: Arc::clone(&gate),
            stages_streams: Default::default(),
        });
        self.intake.set(Arc::downgrade(&intake)).await.expect("a reduce is admitted once");
        merger.tally.update(|progress| progress.phase = Phase::Fetching);

        let mut driver = Driver {
            planner: if count.is_some() {
                Planner::uncounted(policy)
            } else {
                Planner::new(policy)
            },
            segments: HashMap::new(),
            is_done: vec![false; if count.is_some() { 0 } else { policy.maps as usize }],
            count,
            intake: Some(intake),
            gate: Some(gate),
            nesting: self.nesting,
            roster: self.roster,
            is_read: self.is_read,
            reclaims: self.reclaims,
            arrivals,
            finished: async_channel::unbounded(),
            merger,
            stages,
            reader_tasks: self.reader_tasks,
        };
        let (plan, charge) = driver.merge_down().await?;
        driver.start_final(&plan, charge)
    }
}

type Finished = (Plan, Segment);

struct Driver<'a> {
    planner: Planner,
    segments: HashMap<SegmentId, Segment>,
    is_done: Vec<bool>,
    /// `None` once the number of maps is known.
    count: Option<Arc<OnceCell<u32>>>,
    intake: Option<Arc<Intake>>,
    /// `None` once a server has turned out to be full.
    gate: Option<Arc<Gate>>,
    nesting: Arc<Nesting>,
    roster: Arc<Roster>,
    is_read: Arc<OnceCell<()>>,
    reclaims: async_channel::Sender<()>,
    arrivals: &'a Receiver<Arrival>,
    finished: (async_channel::Sender<Finished>, async_channel::Receiver<Finished>),
    merger: Merger,
    stages: Stages,
    reader_tasks: Weak<ReaderTasks>,
}

enum Event {
    Arrived(Arrival),
    Counted(u32),
    NoMoreSources,
    Finished(Finished),
    BudgetChanged,
    ServerIsFull,
    Read,
    Abandoned(u32),
}

impl Driver<'_> {
    /// Takes in every map and merges until one merge can read what is left.
    async fn merge_down(&mut self) -> Result<(FinalPlan, Charge)> {
        let account = self.merger.account.clone();
        let (mut is_short, mut want) = (false, None);
        for turn in (0..64).cycle() {
            if turn == 63 {
                yield_now().await;
            }
            if self.planner.has_every_map() && self.intake.take().is_some() {
                self.arrivals.close();
                self.reclaims.close();
                self.merger.tally.update(|progress| progress.phase = Phase::Merging);
            }
            // Pages are freed all the time, so a reduce listens for that only while it lacks
            // memory.
            let (owes, changed) = (account.owes(), is_short.then(|| account.changed()));
            let room = account.room();
            let lacking = match self.planner.poll_step(&room) {
                Step::Run(plan) => {
                    match account.try_charge(Use::Pass, plan.total.pages, plan.total.heap_bytes) {
                        Some(charge) => {
                            self.start(plan, charge);
                            want = None;
                            continue;
                        }
                        None => Some((Use::Pass, plan.total.bytes(account.limits().page_bytes))),
                    }
                }
                Step::Final(plan) => match account
                    .try_start_reading(plan.width.total.pages, plan.width.total.heap_bytes)
                {
                    Ok(charge) => return Ok((plan, charge)),
                    Err(bytes) => Some((Use::Pinned, bytes)),
                },
                Step::TooLarge { segment, size_bytes } => {
                    let map = self.segments[&segment].layout.map().unwrap_or_default();
                    return Err(Error::CodecTooLarge {
                        map,
                        size_bytes,
                        limit_bytes: room.work_ever,
                    });
                }
                Step::Crowded if self.nesting.is_nested() => return Err(Error::Full),
                Step::Crowded | Step::Wait => None,
            };
            is_short = lacking.is_some() || self.planner.is_short_of_memory(&room);
            if is_short && changed.is_none() {
                continue;
            }
            match lacking {
                Some((kind, bytes)) => account.want(&mut want, kind, bytes),
                None => want = None,
            }
            if let Some(intake) = self
                .intake
                .as_ref()
                .filter(|_| room.owed > 0 && self.planner.has_nothing_to_spill())
            {
                intake.packer.close();
                _ = self.reclaims.try_send(());
            }
            let changed = async {
                let Some(changed) = changed.filter(|_| is_short) else { return pending().await };
                changed.await;
            };
            let event = self.next_event(owes.or(changed)).await;
            self.handle(event)?;
        }
        unreachable!("the turns have no end")
    }

    async fn next_event(&self, budget_changed: impl Future<Output = ()>) -> Event {
        let finished =
            async { Event::Finished(self.finished.1.recv().await.expect("we hold a sender")) };
        let arrived = async {
            if self.planner.has_every_map() || self.planner.is_behind() {
                return pending().await;
            }
            self.arrivals.recv().await.map_or(Event::NoMoreSources, Event::Arrived)
        };
        let budget_changed = async {
            budget_changed.await;
            Event::BudgetChanged
        };
        let server_is_full = async {
            let Some(gate) = &self.gate else { return pending().await };
            gate.server_is_full().await;
            Event::ServerIsFull
        };
        let counted = async {
            let Some(count) = &self.count else { return pending().await };
            Event::Counted(*count.wait().await)
        };
        let reader = async {
            if self.planner.is_read() {
                return Event::Abandoned(self.roster.abandoned().await);
            }
            self.is_read.wait().await;
            Event::Read
        };
        server_is_full.or(counted).or(finished).or(arrived).or(reader).or(budget_changed).await
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Arrived(arrival) => self.accept(arrival),
            Event::Finished((plan, segment)) => {
                let id = self.planner.handle_finish(&plan, segment.shape(&self.merger.rules));
                self.segments.insert(id, segment);
            }
            Event::Counted(maps) => {
                self.count = None;
                self.is_done.resize(maps as usize, false);
                self.planner.handle_count(maps);
                self.merger.tally.update(|progress| progress.maps = maps);
            }
            Event::NoMoreSources => match self.count.as_ref().map(|count| count.get()) {
                // The count has only just come, and is the next event.
                Some(Some(_)) => {}
                Some(None) => return Err(Error::Uncounted),
                None => {
                    let mut missing = (0..).zip(&self.is_done).filter(|(_, done)| !**done);
                    let (map, _) = missing.next().expect("a map is left");
                    return Err(Error::MissingMap { map, missing: 1 + missing.count() as u32 });
                }
            },
            Event::ServerIsFull => {
                self.gate = None;
                self.planner.handle_full_server();
            }
            Event::Read => self.planner.handle_read(),
            Event::Abandoned(map) => return Err(Error::Abandoned { map }),
            Event::BudgetChanged => {}
        }
        Ok(())
    }

    fn accept(&mut self, Arrival { map, segment, sizes, route }: Arrival) {
        self.is_done.resize(self.is_done.len().max(map as usize + 1), false);
        if std::mem::replace(&mut self.is_done[map as usize], true) {
            return;
        }
        let id = self
            .planner
            .handle_map(segment.as_ref().map(|segment| segment.shape(&self.merger.rules)));
        self.segments.extend(id.zip(segment));
        let (stored_bytes, raw_bytes) = sizes.unwrap_or_default();
        self.planner.handle_lengths(stored_bytes, raw_bytes);
        self.merger.tally.update(|progress| {
            route.into_iter().for_each(|route| progress.routes.count(route, stored_bytes));
            progress.maps_done += 1;
            progress.maps = progress.maps.max(progress.maps_done);
            progress.maps_skipped += u32::from(sizes.is_none());
            progress.stored_bytes += stored_bytes;
            progress.raw_bytes += raw_bytes;
        });
    }

    fn start(&mut self, plan: Plan, charge: Charge) {
        self.planner.handle_start(&plan);
        let segments = self.take(&plan.inputs);
        let stage = if plan.kind == MergeKind::DiskToDisk {
            &self.stages.disk
        } else {
            &self.stages.memory
        };
        let (merger, finished, own_stage) =
            (self.merger.clone(), self.finished.0.clone(), stage.clone());
        let runs_on_reader = merger.rules.runs_on_reader(plan.kind);
        let task = async move {
            let work = own_stage.meter.task(merger.run(&plan, segments, charge, &own_stage));
            if let Some(segment) = merger.signal.guard(work).await {
                _ = finished.try_send((plan, segment));
            }
        };
        if runs_on_reader {
            ReaderTasks::spawn(&self.reader_tasks, task)
        } else {
            stage.spawn(task)
        }
    }

    fn start_final(mut self, plan: &FinalPlan, charge: Charge) -> Result<(FinalMerge, Relief)> {
        let segments = self.take(&plan.inputs);
        let (opened, relief) =
            self.merger.open_final(segments, plan.width, charge, &self.stages.last)?;
        self.merger.tally.update(|progress| progress.phase = Phase::Reducing);
        Ok((FinalMerge { opened, account: self.merger.account }, relief))
    }

    fn take(&mut self, ids: &[SegmentId]) -> Vec<Segment> {
        ids.iter()
            .map(|id| self.segments.remove(id).expect("the planner names idle segments"))
            .collect()
    }
}
