//! What the writers of one sort share: their open chunks, the memory for those, and the tasks that
//! sort them.
//!
//! Invariant: any writer can seal any other's chunk (close it and start its sort), so an idle
//! writer blocks no other. A writer waits for the planner to spill only while the chunks' total
//! memory is low enough for a spill to satisfy it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use async_lock::OnceCell;
use event_listener::Event;
use parking_lot::Mutex;
use tracing::Instrument;

use super::chunk::Chunk;
use super::sizes::{Sizes, run_pages};
use super::workspace::SortWorkspace;
use crate::error::{Error, Result};
use crate::fetch::{Arrival, Feed, Intake, MAPS_MAX};
use crate::io::{Keep, Piece, Spool};
use crate::memory::{Account, Charge, Room};
use crate::merge::{Combining, Layout, RUN_END, Rules, Segment};
use crate::report::{Tally, Wait};
use crate::task::Stage;

/// The low bits of a rank number the chunks of one writer.
const CHUNK_BITS: u32 = 22;
const WRITERS_MAX: usize = 1 << (u32::BITS - CHUNK_BITS);

pub(crate) struct ChunkSet {
    pub(super) feed: Feed,
    pub(super) rules: Arc<Rules>,
    count: Arc<OnceCell<u32>>,
    tally: Arc<Tally>,
    stage: Stage,
    state: Mutex<State>,
    claims: Arc<Claims>,
}

#[derive(Default)]
struct State {
    /// Each writer's slot, or `None` once the writer has finished.
    slots: Vec<Option<Arc<Slot>>>,
    open_writers: usize,
    /// The runs that have been started, which the planner knows as maps.
    runs: u32,
    /// How many sealed chunks are still being sorted or delivered.
    sorting: usize,
    idle: Vec<SortWorkspace>,
    /// Whether the records have proved not to fit in memory, so that runs must be spilled.
    overflows: bool,
}

/// One writer's open chunk.
pub(super) struct Slot {
    pub writer: u32,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    chunk: Option<(Chunk, PageClaim)>,
    /// How many chunks the writer has had before.
    number: u32,
}

/// The pages that chunks have or are waiting for.
#[derive(Default)]
struct Claims {
    pages: AtomicU64,
    /// Notified when a chunk has grown, or has gone.
    changed: Event,
}

struct PageClaim(Arc<Claims>, u64);

impl Drop for PageClaim {
    fn drop(&mut self) {
        self.0.pages.fetch_sub(self.1, SeqCst);
        self.0.changed.notify(usize::MAX);
    }
}

type Granted = (Charge, PageClaim, Sizes);

/// What a writer that wants memory does next.
enum Step {
    Granted(Granted),
    TooLarge,
    AwaitSpill(PageClaim, Sizes),
    AwaitSort,
    /// Call `free_some`. If that frees nothing, `or_spill` says to start spilling. Without it,
    /// other writers have claimed the memory, and this writer waits for them.
    FreeSome {
        or_spill: bool,
    },
}

impl ChunkSet {
    /// Chunks are sorted on `stage`. `count` is told the number of runs at the end.
    pub fn start(
        feed: Feed,
        count: Arc<OnceCell<u32>>,
        rules: Arc<Rules>,
        tally: Arc<Tally>,
        stage: Stage,
    ) -> Arc<Self> {
        let (state, claims) = Default::default();
        let staging = Arc::new(Self { feed, rules, count, tally, stage, state, claims });
        // This task frees chunks when the sort must give memory back or has stopped, even if the
        // writers are idle.
        let watched = Arc::clone(&staging);
        staging.stage.spawn(async move {
            let reclaim = async {
                while watched.feed.reclaims.recv().await.is_ok() {
                    if watched.state.lock().sorting == 0 {
                        watched.free_some()?;
                    }
                }
                Ok(())
            };
            watched.feed.guard(reclaim).await;
            watched.slots().iter().for_each(|slot| slot.open.lock().chunk = None);
            watched.state.lock().idle.clear();
        });
        staging
    }

    pub(super) fn add_writer(&self) -> Result<Arc<Slot>> {
        let mut state = self.state.lock();
        if state.slots.len() == WRITERS_MAX {
            return Err(Error::Invalid(format!(
                "a sort can have {WRITERS_MAX} writers; give each thread one"
            )));
        }
        let slot = Arc::new(Slot { writer: state.slots.len() as u32, open: Mutex::default() });
        state.slots.push(Some(Arc::clone(&slot)));
        state.open_writers += 1;
        Ok(slot)
    }

    pub(super) fn end_writer(self: &Arc<Self>, slot: &Slot) -> Result<()> {
        self.seal(slot, &mut slot.open.lock())?;
        let mut state = self.state.lock();
        state.slots[slot.writer as usize] = None;
        state.open_writers -= 1;
        Ok(())
    }

    /// Says that no more records come.
    pub fn close(&self) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(slot) = state.slots.iter().flatten().next() {
            return Err(Error::Unfinished { writer: slot.writer });
        }
        state.idle.clear();
        _ = self.count.set_blocking(state.runs);
        Ok(())
    }

    /// Adds `records` whole records, which fit a page, to a writer's chunk.
    pub(super) async fn append(
        self: &Arc<Self>,
        slot: &Slot,
        parts: &[&[u8]],
        records: usize,
    ) -> Result<()> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        let mut granted: Option<Granted> = None;
        loop {
            let missing_pages = {
                let mut open = slot.open.lock();
                let new_chunk = || (Chunk::default(), PageClaim(Arc::clone(&self.claims), 0));
                let (chunk, claim) = open.chunk.get_or_insert_with(new_chunk);
                let missing_pages = chunk.missing_pages(records, bytes, &self.rules.limits);
                // If the chunk was sealed meanwhile, the next needs more than was granted.
                match granted.take().filter(|(charge, ..)| charge.pages() >= missing_pages) {
                    Some((charge, mut more, sizes)) => {
                        claim.1 += std::mem::take(&mut more.1);
                        chunk.pay(charge);
                        chunk.append(parts, records);
                        let is_full = chunk.charged_pages() >= sizes.chunk_pages;
                        return if is_full { self.seal(slot, &mut open) } else { Ok(()) };
                    }
                    None if missing_pages == 0 => {
                        chunk.append(parts, records);
                        return Ok(());
                    }
                    None => missing_pages,
                }
            };
            granted = self.acquire(missing_pages, &*self.feed.intake().await).await?;
            assert!(granted.is_some(), "the floor has room for one page of records");
        }
    }

    /// Makes a run of one record that is longer than a page.
    pub(super) async fn append_long(self: &Arc<Self>, slot: &Slot, parts: &[&[u8]]) -> Result<()> {
        let rank = {
            let mut open = slot.open.lock();
            self.seal(slot, &mut open)?;
            open.next_rank(slot.writer)?
        };
        let (intake, bytes) = (self.feed.intake().await, parts.iter().map(|part| part.len()).sum());
        let (keep, _claim) =
            match self.acquire(run_pages(1, bytes, &self.rules.limits), &intake).await? {
                Some((charge, claim, _)) => (self.keep(charge, &intake), Some(claim)),
                None => (Keep::WhileRoom(intake.account.clone()), None),
            };
        let mut spool = self.spool(keep, bytes, &intake);
        for part in [&rank.to_le_bytes()[..]].iter().chain(parts) {
            spool.write(part).await?;
        }
        let segment = finish_run(spool, &intake).await?;
        let (staging, run) = (Arc::clone(self), self.state.lock().next_run()?);
        self.stage.spawn(async move { staging.deliver(run, segment).await });
        Ok(())
    }

    /// Waits for `pages` of memory. `None` if that is more than all chunks together may have.
    ///
    /// A chunk takes over twice the memory that its run will. So the planner is asked to spill only
    /// once sorting chunks early would free little.
    async fn acquire(self: &Arc<Self>, pages: u64, intake: &Intake) -> Result<Option<Granted>> {
        let (account, meter) = (&intake.account, &self.stage.meter);
        loop {
            let (changed, room) = (self.claims.changed.listen(), account.room());
            match self.next_step(pages, &room, account) {
                Step::Granted(granted) => return Ok(Some(granted)),
                Step::TooLarge => return Ok(None),
                Step::AwaitSpill(claim, sizes) => {
                    let can_succeed = |room: &Room| {
                        let state = self.state.lock();
                        self.all_chunks_pages(&state) <= self.sizes(room, &state).all_chunks_pages
                    };
                    if let Some(charge) =
                        meter.wait(Wait::Pages, account.data(pages, can_succeed)).await
                    {
                        return Ok(Some((charge, claim, sizes)));
                    }
                }
                Step::FreeSome { .. } if self.free_some()? => {}
                Step::FreeSome { or_spill: true } => self.state.lock().overflows = true,
                Step::FreeSome { or_spill: false } | Step::AwaitSort => {
                    meter.wait(Wait::Output, changed).await
                }
            }
        }
    }

    fn next_step(&self, pages: u64, room: &Room, account: &Account) -> Step {
        let mut state = self.state.lock();
        let (sizes, all_chunks_pages) = (self.sizes(room, &state), self.all_chunks_pages(&state));
        let claim = || {
            self.claims.pages.fetch_add(pages, SeqCst);
            PageClaim(Arc::clone(&self.claims), pages)
        };
        if pages > sizes.all_chunks_pages {
            return Step::TooLarge;
        }
        let is_within = all_chunks_pages + pages <= sizes.all_chunks_pages;
        if is_within && let Some(charge) = account.try_data(pages) {
            return Step::Granted((charge, claim(), sizes));
        }
        state.overflows |=
            is_within && state.sorting == 0 && all_chunks_pages <= sizes.capacity_pages / 16;
        match (is_within && state.overflows, state.sorting) {
            (true, _) => Step::AwaitSpill(claim(), sizes),
            (false, 0) => Step::FreeSome { or_spill: is_within },
            (false, _) => Step::AwaitSort,
        }
    }

    fn sizes(&self, room: &Room, state: &State) -> Sizes {
        Sizes::new(room, &self.rules.limits, state.open_writers)
    }

    fn all_chunks_pages(&self, state: &State) -> u64 {
        self.claims.pages.load(SeqCst) + state.idle.iter().map(|idle| idle.pages).sum::<u64>()
    }

    /// Drops the idle workspaces, or else seals the largest open chunk. Returns false if there is
    /// neither.
    fn free_some(self: &Arc<Self>) -> Result<bool> {
        if !std::mem::take(&mut self.state.lock().idle).is_empty() {
            self.claims.changed.notify(usize::MAX);
            return Ok(true);
        }
        let pages = |slot: &Slot| slot.open.lock().chunk.as_ref().map_or(0, |(_, claim)| claim.1);
        let largest = self
            .slots()
            .into_iter()
            .map(|slot| (pages(&slot), slot))
            .max_by_key(|(pages, _)| *pages);
        let Some((1.., slot)) = largest else { return Ok(false) };
        self.seal(&slot, &mut slot.open.lock()).map(|()| true)
    }

    fn slots(&self) -> Vec<Arc<Slot>> {
        self.state.lock().slots.iter().flatten().cloned().collect()
    }

    /// Starts to sort a writer's chunk, if it has one.
    fn seal(self: &Arc<Self>, slot: &Slot, open: &mut Open) -> Result<()> {
        let Some((chunk, claim)) = open.chunk.take_if(|(chunk, _)| chunk.records > 0) else {
            return Ok(());
        };
        let (staging, rank, mut state) =
            (Arc::clone(self), open.next_rank(slot.writer)?, self.state.lock());
        let run = state.next_run()?;
        state.sorting += 1;
        let span = tracing::info_span!(
            "sort",
            reason = "a chunk is sealed",
            records = chunk.records,
            bytes = chunk.bytes
        );
        self.stage.spawn(async move {
            let sort = staging.stage.meter.task(staging.sort(chunk, rank)).instrument(span);
            if let Some(segment) = staging.feed.guard(sort).await {
                staging.deliver(run, segment).await;
            }
            staging.state.lock().sorting -= 1;
            drop(claim);
        });
        Ok(())
    }

    async fn sort(&self, mut chunk: Chunk, rank: u32) -> Result<Segment> {
        let intake = self.feed.intake().await;
        let mut reserved = chunk.reserved.take().expect("a chunk with records has paid");
        let idle = self.state.lock().idle.pop().filter(|idle| idle.places.len() >= chunk.records);
        let mut workspace =
            idle.unwrap_or_else(|| SortWorkspace::new(chunk.records, &mut reserved));
        let for_run = reserved.split(run_pages(chunk.records, chunk.bytes, &self.rules.limits), 0);
        drop(reserved);

        let sorted = chunk.sort(&mut workspace, &self.rules, rank >> CHUNK_BITS)?;
        let combining =
            Combining::new(&self.rules, &self.tally).filter(|_| sorted.is_worth_combining());
        // The combiner's output may be small, so keep it in memory, where a merge can combine it
        // with the same keys from other runs.
        let keep =
            if combining.is_some() { Keep::Reserved(for_run) } else { self.keep(for_run, &intake) };
        let mut spool = self.spool(keep, chunk.bytes, &intake);
        sorted.write(rank, combining, &mut spool).await?;

        drop(chunk);
        self.put_by(workspace);
        finish_run(spool, &intake).await
    }

    /// Keeps a workspace for reuse, if more chunks may come.
    fn put_by(&self, workspace: SortWorkspace) {
        let mut state = self.state.lock();
        if state.open_writers > 0 && !self.feed.signal.is_stopped() {
            state.idle.push(workspace);
        }
    }

    /// Decides where a new run goes. Once memory is full, runs go straight to scratch, as long as
    /// their number is at most half the final merge's fan-in. Later runs stay in memory, for the
    /// planner to merge into longer runs.
    fn keep(&self, reserved: Charge, intake: &Intake) -> Keep {
        let (room, policy) = (intake.account.room(), &intake.policy);
        let state = self.state.lock();
        let has_fan_in = 2 * state.runs as usize <= policy.final_fan_in(&room, &policy.run_shape);
        if state.overflows
            && has_fan_in
            && room.data < room.data_capacity / 2
            && reserved.pages() > 4
        {
            tracing::trace!(reason = "a chunk goes straight to scratch");
            return Keep::Nothing;
        }
        Keep::Reserved(reserved)
    }

    fn spool(&self, keep: Keep, bytes: usize, intake: &Intake) -> Spool {
        let (scratch, meter) = (Arc::clone(&intake.scratch), self.stage.meter.clone());
        Spool::new(intake.transit.clone(), scratch, meter, keep, bytes as u64 * 9 / 8)
    }

    async fn deliver(&self, run: u32, segment: Segment) {
        let sizes = Some((segment.raw_bytes, segment.raw_bytes));
        let arrival = Arrival { map: run, segment: Some(segment), sizes, route: None };
        self.feed.deliver(arrival, &self.stage.meter).await;
    }
}

async fn finish_run(mut spool: Spool, intake: &Intake) -> Result<Segment> {
    spool.write(&RUN_END).await?;
    let pieces = spool.finish_packed(&intake.packer).await?;
    let raw_bytes = pieces.iter().map(Piece::len).sum();
    Ok(Segment::new(Layout::Run { is_compressed: false }, pieces, raw_bytes))
}

fn too_many_chunks() -> Error {
    Error::Invalid(
        "the sort has made more runs than it can merge; give the node more memory".into(),
    )
}

impl Open {
    fn next_rank(&mut self, writer: u32) -> Result<u32> {
        self.number += 1;
        (self.number < 1 << CHUNK_BITS)
            .then_some(writer << CHUNK_BITS | self.number)
            .ok_or_else(too_many_chunks)
    }
}

impl State {
    fn next_run(&mut self) -> Result<u32> {
        self.runs += 1;
        (self.runs <= MAPS_MAX).then_some(self.runs - 1).ok_or_else(too_many_chunks)
    }
}
