//! Brings in an input that the caller's code supplies. A short one becomes a segment like any other.

use std::sync::Arc;

use super::landing::{CHECKSUM_BYTES, Lengths};
use super::{Arrival, Feed};
use crate::format::{Codec, ifile};
use crate::io::Piece;
use crate::memory::Use;
use crate::merge::Segment;
use crate::report::Meter;
use crate::supply::Supply;

/// An input that ends within this many bytes needs no buffers in the merge.
const PROBE_BYTES: u64 = 16 << 10;

/// Nothing is pulled before the reader asks.
pub(crate) async fn load_supply(map: u32, mut supply: Supply, feed: Feed, meter: Meter) {
    let work = async {
        feed.is_read.wait().await;
        let intake = feed.intake().await;
        let (account, rules) = (intake.account.clone(), Arc::clone(&intake.rules));
        // Nothing can spill these bytes, so all of a reduce's together are a small part of what it may pin.
        let bytes = PROBE_BYTES.min(rules.supply_bytes());
        let is_ample = account.room().last / 8 > bytes * u64::from(intake.policy.maps.min(1 << 10));
        let whole = match is_ample.then(|| account.try_charge(Use::Pinned, 0, bytes)).flatten() {
            Some(charge) => {
                meter.task(supply.probe(bytes as usize - ifile::END.len(), charge)).await?
            }
            None => None,
        };
        let Some((bytes, _charge)) = whole else {
            let segment = Some(Segment::supplied(map, supply));
            return Ok(Arrival { map, segment, sizes: Some((0, 0)), route: None });
        };
        tracing::trace!(reason = "a short source is staged");
        let slices = match intake.packer.pack(&bytes, || account.try_data(1)) {
            _ if bytes == ifile::END => Vec::new(),
            Some(slices) => slices,
            None => {
                let charge = account.data(1, |_| true).await;
                intake.packer.pack(&bytes, || charge).expect("there is a page")
            }
        };
        let lengths = Lengths {
            stored_bytes: bytes.len() as u64 + CHECKSUM_BYTES,
            raw_bytes: bytes.len() as u64,
        };
        Ok(lengths.arrival(map, Codec::None, &[], slices.into_iter().map(Piece::Page).collect()))
    };
    if let Some(arrival) = feed.guard(work).await {
        feed.deliver(arrival, &meter).await;
    }
}
