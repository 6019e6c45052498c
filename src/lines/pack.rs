//! Turns lines into a job directory of one map output.
//!
//! Invariant: the sort is stable, so a reduce sees each key's values in the order of their lines.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::encoder::{Form, Value};
use super::flags::Reading;
use super::packing::{Packing, unpack};
use super::plan::{SortPlan, Verb};
use super::run::LinesRun;
use crate::format::{Codec, Writable};
use crate::job::NewJob;
use crate::job::digest::Totals;
use crate::job::error::usage;
use crate::job::interrupt::Interrupt;
use crate::job::runner::{Observer, Resources};

/// Writes a job of `Text` keys and values to `out`.
pub fn pack(
    reading: &Reading,
    (out, codec, partitions): (&Path, Codec, u32),
    resources: Resources,
    observer: Arc<dyn Observer>,
    interrupt: &Interrupt,
) -> Result<Totals> {
    let (packing, keys) = Packing::new(reading, partitions)?;
    let plan = SortPlan::plain(
        Verb::Sort,
        reading,
        Form { keys, value: Value::Packed(packing) },
        resources,
    )?;
    if plan.reads_terminal() {
        return Err(usage!("name the files to pack, or pipe lines in"));
    }
    let node = plan.start_node()?;
    let mut job =
        NewJob::create(out, (Writable::Text, Writable::Text), codec, partitions, interrupt)?;
    if !plan.form.keys.is_whole_line() {
        job.set_order(&plan.form.keys);
    }
    let (run, mut totals) = (LinesRun::new(&plan, &node, observer, interrupt), Totals::default());
    run.watched(|| {
        let groups = run.read(|_| Ok(()))?;
        job.write_map(0, groups, |record| {
            (totals.records, totals.bytes) =
                (totals.records + 1, totals.bytes + record.value.len() as u64);
            unpack(record.key, record.value)
        })
    })?;
    job.finish(1, totals)?;
    Ok(totals)
}
