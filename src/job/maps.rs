//! A job's maps and where their files are.
//!
//! Invariant: one attempt for each map. A map costs its id and twelve bytes, since the directories
//! around the ids are few and are stored once.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::format::{IndexEntry, index};
use crate::serve::MapFiles;

pub const DATA_FILE: &str = "file.out";
pub const INDEX_FILE: &str = "file.out.index";

/// The parts of `attempt_<cluster>_<sequence>_m_<task>_<attempt>`.
#[derive(Debug, PartialEq)]
pub struct AttemptId<'a> {
    /// `<cluster>_<sequence>`, which also follows `job_` and `application_`.
    pub job: &'a str,
    pub task: u32,
    pub attempt: u32,
}

impl<'a> AttemptId<'a> {
    pub fn parse(id: &'a str) -> Option<Self> {
        let (job, numbers) = id.strip_prefix("attempt_")?.rsplit_once("_m_")?;
        let (task, attempt) = numbers.split_once('_')?;
        let parsed = Self { job, task: task.parse().ok()?, attempt: attempt.parse().ok()? };
        crate::format::shuffle::is_valid_id(id).then_some(parsed)
    }
}

/// Files are at `<before>/<attempt id>/<after>/file.out`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place {
    pub before: PathBuf,
    pub after: PathBuf,
}

impl Place {
    pub fn dir(&self, id: &str) -> PathBuf {
        [&self.before, Path::new(id), &self.after].iter().collect()
    }
}

pub struct Map {
    pub id: Box<str>,
    /// The map's rank, which orders equal keys.
    pub number: u32,
    /// Indices into [`Maps::places`]. A NodeManager may put the two files on different disks.
    pub data_place: u32,
    pub index_place: u32,
}

#[derive(Default)]
pub struct Maps {
    pub list: Vec<Map>,
    pub places: Vec<Place>,
}

impl Maps {
    pub fn files(&self, map: &Map) -> MapFiles {
        let file = |place: u32, name| self.places[place as usize].dir(&map.id).join(name);
        MapFiles { data: file(map.data_place, DATA_FILE), index: file(map.index_place, INDEX_FILE) }
    }

    /// A function from an attempt's id to its files, for a server.
    pub fn into_lookup(mut self) -> impl Fn(&str) -> Option<MapFiles> {
        self.list.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        move |id| {
            let position = self.list.binary_search_by(|map| (*map.id).cmp(id)).ok()?;
            Some(self.files(&self.list[position]))
        }
    }

    /// The number of partitions that the size of the map's index implies.
    pub fn partitions_of(&self, map: &Map) -> Result<u32> {
        let path = self.files(map).index;
        let context = || format!("map {}: {}", map.id, path.display());
        let bytes = fs::metadata(&path).with_context(context)?.len();
        let damaged =
            format!("{bytes} bytes is not a valid size for an index; it is truncated or damaged");
        index::partitions_in(bytes).ok().context(damaged).with_context(context)
    }
}

/// Reads an index and verifies its checksum.
pub fn read_index(path: &Path) -> Result<Vec<IndexEntry>> {
    let read = || anyhow::Ok(index::parse(&index::load(fs::File::open(path)?)?)?);
    read().with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_map_attempts_parse() {
        let id = AttemptId::parse("attempt_local12_0001_m_1000003_2");
        assert_eq!(id, Some(AttemptId { job: "local12_0001", task: 1_000_003, attempt: 2 }));
        for id in ["attempt_1_0001_r_000000_0", "attempt_../x_m_0_0", "attempt_1_1_m_0", "output"] {
            assert_eq!(AttemptId::parse(id), None, "{id}");
        }
    }
}
