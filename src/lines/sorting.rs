//! Reads the stripes of a sort side by side, each into a writer of its own.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::encoder::LineEncoder;
use super::plan::SortPlan;
use super::reader::{Lines, Readers};
use super::stripes::{Part, stripes};
use crate::job::parallel;
use crate::{Error, SortWriter, Sorter};

/// The size assumed for a stream when the inputs are divided among threads.
const STREAM_BYTES: u64 = 64 << 20;

/// The lines of each reading thread.
pub(super) fn deal(plan: &SortPlan, readers: &Arc<Readers>) -> Vec<Vec<Lines>> {
    let sizes = plan
        .inputs
        .iter()
        .map(|input| (input.expected_bytes().unwrap_or(STREAM_BYTES), input.is_seekable()));
    let lines = |(input, range): Part| Lines::new(&plan.inputs[input], range, readers);
    let stripes = stripes(&Vec::from_iter(sizes), plan.reading_threads());
    stripes.into_iter().map(|parts| parts.into_iter().map(lines).collect()).collect()
}

/// Pushes every line into `sorter`, with one thread for each stripe.
pub(super) fn push_all(
    stripes: Vec<Vec<Lines>>,
    encoder: &LineEncoder,
    sorter: &Sorter,
) -> Result<()> {
    let with_writer = |stripe| Ok((stripe, sorter.writer()?.with_room_for_keys()));
    let waiting = Mutex::new(stripes.into_iter().map(with_writer).collect::<Result<Vec<_>>>()?);
    let threads = waiting.lock().len();
    let outcomes = parallel::run("reader", threads, || {
        let (stripe, writer) = waiting.lock().pop().expect("each thread has a stripe");
        Ok(push(stripe, encoder.clone(), writer))
    })?;
    // One thread's failure stops the sort, and the others then fail too.
    let is_echo = |error: &anyhow::Error| {
        matches!(error.downcast_ref(), Some(Error::Stopped(_) | Error::Unfinished { .. }))
    };
    let (echoes, others): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|outcome| outcome.as_ref().is_err_and(is_echo));
    others.into_iter().chain(echoes).collect()
}

fn push(stripe: Vec<Lines>, mut encoder: LineEncoder, mut writer: SortWriter) -> Result<()> {
    for mut lines in stripe {
        let mut each = |line: &[u8]| {
            encoder.encode(line, |key, value| Ok(writer.push(key, value).map(|()| true)?))
        };
        while lines.read_some(&mut each)? {}
    }
    encoder.finish();
    Ok(writer.finish()?)
}
