//! Where one partition of each map is.
//!
//! Invariant: a partition costs the same however many the job has. A large index is verified by
//! the first partition that needs it, and later ones read only their own entry.

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::plan::{JobPlan, Servers};
use crate::Source;
use crate::format::index::{IndexFile, Stamp};

/// An index of up to this many partitions fits in 4 KiB. The engine's loaders read such indexes
/// themselves, in parallel.
const SMALL_INDEX_PARTITIONS_MAX: u32 = 170;

pub struct Sources<'a> {
    plan: &'a JobPlan,
    /// For each map, the version of its index that has been verified.
    verified: Vec<Mutex<Option<Stamp>>>,
}

impl<'a> Sources<'a> {
    pub fn new(plan: &'a JobPlan) -> Self {
        let local_maps = if plan.servers.is_some() { 0 } else { plan.job.maps.list.len() };
        Self { plan, verified: (0..local_maps).map(|_| Mutex::default()).collect() }
    }

    /// The source for the map at `position` in the job's list.
    pub fn of(&self, position: usize, partition: u32) -> Result<Source> {
        let maps = &self.plan.job.maps;
        let map = &maps.list[position];
        if let Some(Servers { hosts, .. }) = &self.plan.servers {
            return Ok(Source::shuffle(&hosts[position % hosts.len()], &*map.id));
        }
        let files = maps.files(map);
        if map.data_place == map.index_place
            && self.plan.job_partitions <= SMALL_INDEX_PARTITIONS_MAX
        {
            return Ok(Source::map_output(files.data, partition));
        }
        let entry = || {
            let mut verified = self.verified[position].lock();
            let index = IndexFile::open(&files.index, *verified)?;
            *verified = Some(index.stamp);
            drop(verified);
            index.entry(partition)?.context("it has changed during the run")
        };
        let entry =
            entry().with_context(|| format!("map {}: {}", map.id, files.index.display()))?;
        Ok(Source::file_range(files.data, entry))
    }
}
