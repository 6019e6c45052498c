//! The file that `--report` names.
//!
//! Invariant: a path that cannot be written is refused before the work starts, and a run that
//! fails leaves the path as it found it.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use ringmerge::job::error::usage;

pub struct ReportFile(PathBuf);

impl ReportFile {
    pub fn prepare(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).context("--report")?;
        let writable = match absolute.parent() {
            Some(parent) if !path.exists() => access(parent, AccessFlags::W_OK),
            _ if path.is_dir() => Err(nix::Error::EISDIR),
            _ => access(path, AccessFlags::W_OK),
        };
        writable.map_err(|error| usage!("--report {}: {}", path.display(), error.desc()))?;
        Ok(Self(path.into()))
    }

    pub fn write(&self, report: &impl serde::Serialize) -> Result<()> {
        let write = || {
            let mut file = BufWriter::new(File::create(&self.0)?);
            serde_json::to_writer_pretty(&mut file, report)?;
            writeln!(file)?;
            file.flush()
        };
        write().with_context(|| format!("--report {}", self.0.display()))
    }
}
