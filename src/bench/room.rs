//! Refuses a benchmark that cannot use its directories or would fill them, before it writes anything.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::workload::Shape;
use crate::Node;
use crate::job::error::usage;
use crate::job::runner::Tuning;
use crate::job::units::{MEMORY_BYTES_MIN, show_bytes};

/// The least disk space for one map: a 4 KiB block each for its directory, its `file.out` and its index.
const MAP_BYTES: u64 = 3 * 4096;

/// The `--scratch` directories, or else the engine's default. Empty if spilling is forbidden.
pub fn scratch_dirs(tuning: &Tuning) -> Result<Vec<PathBuf>> {
    if tuning.resources.scratch_limit == Some(0) {
        return Ok(Vec::new());
    }
    if !tuning.resources.scratch.is_empty() {
        return Ok(tuning.resources.scratch.clone());
    }
    let builder = Node::builder().memory(MEMORY_BYTES_MIN).threads(1);
    Ok(builder.start()?.snapshot().settings.scratch_dirs)
}

/// Fails unless `data` has room for the workload, and the `scratch` directories have room to spill all of it.
pub fn check(data: Option<&Path>, scratch: &[PathBuf], shape: &Shape) -> Result<()> {
    // The extra eighth is for the key and value lengths in each record's header.
    let stored_bytes = shape.bytes.saturating_add(shape.bytes / 8);
    // What the user's own data will spill is not known.
    let stored_bytes = if shape.source.is_some() { 0 } else { stored_bytes };
    let data_bytes = stored_bytes.saturating_add(u64::from(shape.maps) * MAP_BYTES);
    let data = data.map(|dir| ("--data", dir, data_bytes));
    let scratch =
        scratch.iter().map(|dir| ("--scratch", dir.as_path(), stored_bytes / scratch.len() as u64));

    let mut needed_on = BTreeMap::<u64, u64>::new();
    for (flag, dir, bytes) in data.into_iter().chain(scratch) {
        let refusal =
            |problem: &dyn std::fmt::Display| usage!("{flag} {}: {problem}", dir.display());
        let trial = tempfile::tempfile_in(dir).and_then(|file| file.metadata());
        let device = trial.map_err(|error| refusal(&error))?.dev();
        let space = nix::sys::statvfs::statvfs(dir).map_err(|error| refusal(&error.desc()))?;
        let free_bytes = space.blocks_available() * space.fragment_size();
        let needed = needed_on.entry(device).or_default();
        *needed = needed.saturating_add(bytes);
        if *needed > free_bytes {
            let [needed, free] = [*needed, free_bytes].map(show_bytes);
            return Err(refusal(&format_args!(
                "its file system has {free} free, and the benchmark needs {needed} there; \
                 name another directory, or lower --bytes"
            )));
        }
    }
    Ok(())
}
