//! Loads a supply: an input that the caller's code produces. A short supply is staged whole.

use std::collections::VecDeque;
use std::sync::Arc;

use super::draft::{Draft, Drafts};
use super::landing::{CHECKSUM_BYTES, Lengths};
use super::{Arrival, Feed, Intake};
use crate::error::Result;
use crate::format::{Codec, ifile};
use crate::io::Piece;
use crate::memory::Buffers;
use crate::merge::Segment;
use crate::supply::Supply;

/// An input that ends within this many bytes needs no buffers in the merge.
const PROBE_BYTES: u64 = 16 << 10;

/// Staging a stream takes two buffers of this size. Like a writer's buffer, they are outside the
/// budget.
const STAGING_BYTES: usize = 8 << 10;

/// Loads `supply` and delivers it. Nothing is pulled until the caller first asks for the result.
pub(crate) async fn load_supply(map: u32, supply: Supply, feed: Feed, drafts: Arc<Drafts>) {
    let work = async {
        feed.is_read.wait().await;
        let intake = feed.intake().await;
        let maps = feed.roster.maps() as u64;
        if supply.is_stream() && *intake.stages_streams.get_or_init(|| has_too_many(maps, &intake))
        {
            return Box::pin(stage(map, supply, Draft::new(Arc::clone(&drafts)), &feed)).await;
        }
        Box::pin(drafts.meter().task(probe(map, supply, &intake))).await
    };
    if let Some(arrival) = feed.guard(work).await {
        feed.deliver(arrival, drafts.meter()).await;
    }
}

fn probe_bytes(intake: &Intake) -> u64 {
    PROBE_BYTES.min(intake.rules.limits.page_bytes / 2)
}

/// Whether `maps` supplies are too many for one merge. The planner would then read some supplies to
/// their ends before it reads the others, which deadlocks if one producer feeds them all.
fn has_too_many(maps: u64, intake: &Intake) -> bool {
    let (Intake { rules, policy, .. }, room) = (intake, intake.account.room());
    let each_bytes =
        policy.cursor_bytes(&rules.shape(rules.supply_reading(), u64::MAX)) + probe_bytes(intake);
    maps * each_bytes + policy.smallest_merge_bytes() > room.last_unfair.max(room.work_ever / 4)
        || maps > 4 * policy.memory_fan_in as u64
}

async fn stage(map: u32, mut supply: Supply, mut draft: Draft, feed: &Feed) -> Result<Arrival> {
    tracing::trace!(reason = "the streams are too many, and are staged");
    let buffers = Buffers::new(STAGING_BYTES);
    // Batches a slow stream's small parts into larger writes.
    let mut gathered = Vec::new();
    while let Some((bytes, _)) = supply.next(|| buffers.take(STAGING_BYTES), None).await? {
        if gathered.len() + bytes.len() > STAGING_BYTES {
            draft.write(&[&gathered], feed).await?;
            gathered.clear();
        }
        gathered.extend_from_slice(&bytes);
    }
    Ok(staged(map, draft.finish(&gathered, feed).await?))
}

/// Stages the supply's first bytes. They are outside the budget until they are copied to a page, so
/// they are pulled only once the budget has room.
async fn probe(map: u32, mut supply: Supply, intake: &Intake) -> Result<Arrival> {
    let Intake { account, packer, .. } = intake;
    drop(account.data(1, |_| true).await);
    let head = supply.head(probe_bytes(intake) as usize).await?;
    let slices = match supply.has_ended() && head == ifile::END {
        true => Some(Vec::new()),
        false => packer.pack(&head, || account.try_data(1)),
    };
    let slices = match slices {
        Some(slices) => slices,
        None => {
            let charge = account.data(1, |_| true).await;
            packer.pack(&head, || charge).expect("there is a page")
        }
    };
    let pieces = slices.into_iter().map(Piece::Page).collect();
    if supply.has_ended() {
        tracing::trace!(reason = "a short source is staged");
        return Ok(staged(map, pieces));
    }
    Ok(Arrival {
        map,
        segment: Some(Segment::supplied(map, pieces, supply)),
        sizes: Some((0, 0)),
        route: None,
    })
}

fn staged(map: u32, pieces: VecDeque<Piece>) -> Arrival {
    let raw_bytes = pieces.iter().map(Piece::len).sum();
    Lengths { stored_bytes: raw_bytes + CHECKSUM_BYTES, raw_bytes }.arrival(
        map,
        Codec::None,
        &[],
        pieces,
    )
}
