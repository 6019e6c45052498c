//! One reduce's task on the planner's thread, from its admission to its final merge.
//!
//! It owns the segments that are at rest. The planner decides; this charges the memory, moves the
//! segments to a merging stage, and takes the result back.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_lock::OnceCell;
use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::{pending, yield_now};

use crate::error::{Error, Result};
use crate::fetch::{Arrival, Gate, Intake};
use crate::io::Scratch;
use crate::memory::{Account, Charge, Packer, PagePool};
use crate::merge::{Merger, Rules, Segment};
use crate::plan::{FinalPlan, Kind, Plan, Planner, Policy, SegmentId, Step};
use crate::reduce::FinalMerge;
use crate::report::{Phase, Tally};
use crate::task::queue::{self, Receiver, Sender};
use crate::task::{Signal, Stage};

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
    /// Where the number of maps will be told, if the policy has only its limit.
    pub count: Option<Arc<OnceCell<u32>>>,
    pub gate: Arc<Gate>,
    pub intake: Arc<OnceCell<Weak<Intake>>>,
    pub scratch: Arc<Scratch>,
    pub stages: Stages,
    pub signal: Arc<Signal>,
    pub tally: Arc<Tally>,
}

impl Queued {
    pub async fn run(self, arrivals: Receiver<Arrival>, output: oneshot::Sender<FinalMerge>) {
        // The queue closes only after a failure has been signalled, so that a writer which finds it
        // closed can tell a failed reduce from one that has all of its maps.
        let signal = Arc::clone(&self.signal);
        if let Some(merge) = signal.guard(self.admit(&arrivals)).await {
            let _ = output.send(merge);
        }
    }

    async fn admit(self, arrivals: &Receiver<Arrival>) -> Result<FinalMerge> {
        let Self { admission, rules, policy, count, gate, scratch, stages, signal, tally, .. } =
            self;
        let account = admission.await.map_err(|_| Error::Cancelled)?;
        let transit = PagePool::new(
            account
                .try_work(rules.limits.transit_pages, 0)
                .expect("the floor has the transit pages"),
        );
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
            account,
            scratch,
            transit,
            packer: Packer::default(),
            gate: Arc::clone(&gate),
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
            arrivals,
            // There is room for every merge that can be running, so posting a result never waits.
            finished: queue::bounded(2 * policy.threads),
            merger,
            stages,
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
    arrivals: &'a Receiver<Arrival>,
    finished: (Sender<Finished>, Receiver<Finished>),
    merger: Merger,
    stages: Stages,
}

enum Event {
    Arrived(Arrival),
    Counted(u32),
    NoMoreSources,
    Finished(Finished),
    BudgetChanged,
    ServerIsFull,
}

impl Driver<'_> {
    /// Takes in every map and merges until one merge can read what is left.
    async fn merge_down(&mut self) -> Result<(FinalPlan, Charge)> {
        let account = self.merger.account.clone();
        let mut is_short = false;
        for turn in (0..64).cycle() {
            if self.planner.has_every_map() && self.intake.take().is_some() {
                self.arrivals.close();
                self.merger.tally.update(|progress| progress.phase = Phase::Merging);
            }
            // Pages are freed all the time. Only a reduce that lacks some wakes for that.
            let refused = account.refused();
            let released = is_short.then(|| account.released());
            let room = account.room();
            let was_short =
                std::mem::replace(&mut is_short, self.planner.is_short_of_memory(&room));
            // A charge fails only if another reduce has just taken the room, and then we plan again.
            match self.planner.poll_step(&room) {
                Step::Run(plan) => {
                    if let Some(charge) = account.try_work(plan.total.pages, plan.total.heap_bytes)
                    {
                        self.start(plan, charge);
                    }
                }
                Step::Final(plan) => {
                    let total = plan.width.total;
                    if let Some(charge) = account.try_work(total.pages, total.heap_bytes) {
                        return Ok((plan, charge));
                    }
                }
                Step::TooLarge { segment, size_bytes } => {
                    let map = self.segments[&segment].layout.map().unwrap_or_default();
                    return Err(Error::CodecTooLarge {
                        map,
                        size_bytes,
                        limit_bytes: account.room().work_ever,
                    });
                }
                Step::Wait if is_short && !was_short => {}
                Step::Wait => {
                    let released = async {
                        match released {
                            Some(released) => released.await,
                            None => pending().await,
                        }
                    };
                    let event = self.next_event(refused.or(released)).await;
                    self.handle(event)?;
                }
            }
            if turn == 63 {
                yield_now().await;
            }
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
        server_is_full.or(counted).or(finished).or(arrived).or(budget_changed).await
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
        let stage =
            if plan.kind == Kind::DiskToDisk { &self.stages.disk } else { &self.stages.memory };
        let (merger, finished, own_stage) =
            (self.merger.clone(), self.finished.0.clone(), stage.clone());
        stage.spawn(async move {
            let work = own_stage.meter.task(merger.run(&plan, segments, charge, &own_stage));
            if let Some(segment) = merger.signal.guard(work).await {
                assert!(
                    finished.try_send((plan, segment)).is_ok(),
                    "more merges ran than were planned"
                );
            }
        });
    }

    fn start_final(mut self, plan: &FinalPlan, charge: Charge) -> Result<FinalMerge> {
        let segments = self.take(&plan.inputs);
        let opened = self.merger.open_final(segments, plan.width, charge, &self.stages.last)?;
        self.merger.tally.update(|progress| progress.phase = Phase::Reducing);
        Ok(FinalMerge { opened, account: self.merger.account })
    }

    fn take(&mut self, ids: &[SegmentId]) -> Vec<Segment> {
        ids.iter()
            .map(|id| self.segments.remove(id).expect("the planner names idle segments"))
            .collect()
    }
}
