//! Runs the caller's combiner over a merge's batches.
//!
//! The combiner gets a key's records a batch at a time, preceded by what it has emitted for that
//! key so far. So a key's values are never all held at once, yet can shrink to one record in each
//! chunk of a run.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Rules;
use super::record::{RANK_BYTES, Record, append_rekeyed_head};
use crate::error::{Error, Result};
use crate::format::ifile::{self, Parsed};
use crate::kernel::Order;
use crate::report::Tally;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Combiner =
    Arc<dyn Fn(&[Record<'_>], &mut Emitter<'_>) -> Result<(), BoxedError> + Send + Sync>;

/// Takes a [combiner](crate::Job::combiner)'s output.
pub struct Emitter<'a> {
    order: &'a Order,
    key: &'a [u8],
    /// The group's sort key, if the records are rekeyed.
    sort_key: Option<&'a [u8]>,
    rank: u32,
    run: &'a mut Vec<u8>,
    records: u64,
    stray_key: Option<String>,
}

impl Emitter<'_> {
    /// Adds a record. Its key must be equal, in the job's order, to the keys that the combiner was
    /// given; another one fails the reduce, since it might belong anywhere.
    pub fn emit(&mut self, key: &[u8], value: &[u8]) {
        if key != self.key && self.order.compare(key, self.key) != Some(Ordering::Equal) {
            self.stray_key.get_or_insert_with(|| self.order.quote(key));
        }
        self.run.extend(self.rank.to_le_bytes());
        match self.sort_key {
            Some(sort_key) => {
                append_rekeyed_head(sort_key, [key.len(), value.len()], true, self.run)
            }
            None => ifile::encode_header(key.len(), value.len(), self.run),
        }
        self.run.extend_from_slice(key);
        self.run.extend_from_slice(value);
        self.records += 1;
    }
}

/// A combiner's state within one chunk of a run.
#[derive(Clone)]
pub(crate) struct Combining {
    combiner: Combiner,
    rules: Arc<Rules>,
    tally: Arc<Tally>,
    /// Where the last key's records start in the chunk, in case that key goes on.
    last_key_at: usize,
}

impl Combining {
    /// `None` if the job has no combiner.
    pub fn new(rules: &Arc<Rules>, tally: &Arc<Tally>) -> Option<Self> {
        let combiner = rules.combiner.clone()?;
        Some(Self { combiner, rules: Arc::clone(rules), tally: Arc::clone(tally), last_key_at: 0 })
    }

    /// Combines `records`, given in their stored form, and appends the output to `chunk`. `chunk`
    /// must be empty, or as the last call left it.
    pub fn combine<'a>(
        &mut self,
        records: impl Iterator<Item = Record<'a>>,
        chunk: &mut Vec<u8>,
    ) -> Result<()> {
        let mut records = records.peekable();
        let goes_on = records.peek().is_some_and(|first| !first.starts_group);
        let carried =
            chunk.split_off(if goes_on { self.last_key_at.min(chunk.len()) } else { chunk.len() });
        let mut all: Vec<_> = parse_run(&carried).collect();
        let carried_records = all.len() as u64;
        records.for_each(|record| all.push(record));

        let mut emitted = 0;
        let Rules { own_order: order, keying, .. } = &*self.rules;
        for group in all.chunk_by_mut(|_, next| !next.starts_group) {
            self.last_key_at = chunk.len();
            let sort_key = keying.is_rekeyed().then_some(group[0].key);
            if sort_key.is_some() {
                group.iter_mut().for_each(|record| *record = keying.own(*record));
            }
            let Record { key, map: rank, .. } = group[0];
            let mut out =
                Emitter { order, key, sort_key, rank, run: chunk, records: 0, stray_key: None };
            (self.combiner)(group, &mut out).map_err(Error::Combiner)?;
            if let Some(stray_key) = out.stray_key {
                return Err(Error::CombinerOrder { key: stray_key, expected: order.quote(key) });
            }
            emitted += out.records;
        }
        // Carried records were counted as output by the last call, and are not new input.
        self.tally.update(|progress| {
            progress.combine_input_records += all.len() as u64 - carried_records;
            progress.combine_output_records =
                progress.combine_output_records + emitted - carried_records;
        });
        Ok(())
    }
}

/// The records of one key in the run format.
fn parse_run(mut run: &[u8]) -> impl Iterator<Item = Record<'_>> {
    let mut starts_group = true;
    std::iter::from_fn(move || {
        let (rank, record) = run.split_first_chunk::<RANK_BYTES>()?;
        let Ok(Parsed::Record(header)) = ifile::parse_header(record) else {
            unreachable!("an emitter wrote it")
        };
        let (key, rest) = record[header.header_bytes..].split_at(header.key_bytes);
        let (value, rest) = rest.split_at(header.value_bytes);
        run = rest;
        Some(Record {
            key,
            value,
            map: u32::from_le_bytes(*rank),
            partition: 0,
            starts_group: std::mem::take(&mut starts_group),
        })
    })
}
