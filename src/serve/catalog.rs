//! Finds the file range that holds one partition of a map attempt.
//!
//! Invariant: an index is used only after its checksum has been verified, and the cache of such
//! indices stays under [`CACHE_BYTES_MAX`], oldest out first.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::format::IndexEntry;
use crate::format::index::{IndexFile, Stamp};

const CACHE_BYTES_MAX: usize = 32 << 20;
/// An index with more partitions is read from its file each time. If such indices were cached,
/// those of a large job would evict one another, and each request would read a whole index.
const CACHED_PARTITIONS_MAX: u32 = 16;

/// Where one map attempt's output is.
#[derive(Clone, Debug)]
pub struct MapFiles {
    /// Its `file.out`.
    pub data: PathBuf,
    /// Its `file.out.index`.
    pub index: PathBuf,
}

pub type Locate = Box<dyn Fn(&str) -> Option<MapFiles> + Send + Sync>;

pub struct Catalog {
    locate: Locate,
    cache: Mutex<Cache>,
}

impl Catalog {
    pub fn new(locate: Locate) -> Self {
        Self { locate, cache: Mutex::default() }
    }

    /// The data file and the partition's range in it, or what to tell the client.
    pub fn find(&self, map_id: &str, partition: u32) -> Result<(PathBuf, IndexEntry), String> {
        let files = (self.locate)(map_id).ok_or("the job has no such map attempt here")?;
        let found = self.entry(map_id, &files.index, partition);
        match found.map_err(|error| format!("file.out.index: {error}"))? {
            (Some(entry), _) => Ok((files.data, entry)),
            (None, count) => {
                Err(format!("there is no partition {partition}; the index has {count}"))
            }
        }
    }

    /// The partition's entry if there is one, and the number of partitions.
    fn entry(
        &self,
        map_id: &str,
        path: &Path,
        partition: u32,
    ) -> io::Result<(Option<IndexEntry>, u32)> {
        let cached = self.cache.lock().indices.get(map_id).cloned();
        let stamp = match cached {
            Some(Verified::Entries(entries)) => {
                return Ok((entries.get(partition as usize).copied(), entries.len() as u32));
            }
            Some(Verified::File(stamp)) => Some(stamp),
            None => None,
        };
        let index = IndexFile::open(path, stamp)?;
        if stamp != Some(index.stamp) {
            let verified = if index.partitions <= CACHED_PARTITIONS_MAX {
                let entries = (0..index.partitions).filter_map(|n| index.entry(n).transpose());
                Verified::Entries(entries.collect::<io::Result<_>>()?)
            } else {
                Verified::File(index.stamp)
            };
            self.cache.lock().insert(map_id, verified, CACHE_BYTES_MAX);
        }
        Ok((index.entry(partition)?, index.partitions))
    }
}

#[derive(Clone)]
enum Verified {
    Entries(Arc<[IndexEntry]>),
    File(Stamp),
}

#[derive(Default)]
struct Cache {
    indices: HashMap<Arc<str>, Verified>,
    /// Each cached id with its cost in bytes, oldest first.
    ages: VecDeque<(Arc<str>, usize)>,
    bytes: usize,
}

impl Cache {
    /// Table slots, reference counts and the allocator's headers.
    const OVERHEAD_BYTES: usize = 200;

    fn insert(&mut self, map_id: &str, index: Verified, bytes_max: usize) {
        let entry_bytes = match &index {
            Verified::Entries(entries) => size_of_val(&**entries),
            Verified::File(_) => 0,
        };
        let bytes = entry_bytes + map_id.len() + Self::OVERHEAD_BYTES;
        let map_id: Arc<str> = map_id.into();
        if self.indices.insert(Arc::clone(&map_id), index).is_none() {
            self.ages.push_back((map_id, bytes));
            self.bytes += bytes;
        }
        while self.bytes > bytes_max {
            let (oldest, bytes) = self.ages.pop_front().expect("cached bytes belong to an index");
            self.indices.remove(&oldest);
            self.bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_drops_its_oldest_index_and_counts_a_repeat_once() {
        let mut cache = Cache::default();
        for id in ["a", "b", "b", "c"] {
            cache.insert(id, Verified::Entries(Arc::new([])), 2 * (1 + Cache::OVERHEAD_BYTES));
        }
        let held = ["a", "b", "c"].map(|id| cache.indices.contains_key(id));
        assert_eq!(held, [false, true, true]);
    }
}
