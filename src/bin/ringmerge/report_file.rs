//! A file that `--report` or `--html` names.
//!
//! Invariant: a path that cannot be written is refused before the work starts, and a run that
//! fails leaves the path as it found it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use ringmerge::job::error::usage;

pub struct ReportFile {
    flag: &'static str,
    path: PathBuf,
}

impl ReportFile {
    pub fn prepare(flag: &'static str, path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).context(flag)?;
        let writable = match absolute.parent() {
            Some(parent) if !path.exists() => access(parent, AccessFlags::W_OK),
            _ if path.is_dir() => Err(nix::Error::EISDIR),
            _ => access(path, AccessFlags::W_OK),
        };
        writable.map_err(|error| usage!("{flag} {}: {}", path.display(), error.desc()))?;
        Ok(Self { flag, path: path.into() })
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.fill(|file| file.write_all(bytes))
    }

    pub fn write_json(&self, report: &impl serde::Serialize) -> Result<()> {
        self.fill(|file| {
            serde_json::to_writer_pretty(&mut *file, report)
                .map_err(Into::into)
                .and_then(|()| writeln!(file))
        })
    }

    fn fill(&self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let fill = || {
            let mut file = BufWriter::new(File::create(&self.path)?);
            write(&mut file)?;
            file.flush()
        };
        fill().with_context(|| format!("{} {}", self.flag, self.path.display()))
    }
}

/// Fails if a file that one of the `flags` writes would replace one of `files`.
pub fn refuse_to_overwrite<'a>(
    flags: &[(&str, &Option<PathBuf>)],
    files: impl Iterator<Item = &'a PathBuf>,
) -> Result<()> {
    let real = |path: &PathBuf| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let written = flags.iter().filter_map(|(flag, path)| Some((flag, real(path.as_ref()?)?)));
    let written = Vec::from_iter(written);
    for file in files.filter(|_| !written.is_empty()) {
        let read = real(file);
        if let Some((flag, _)) = written.iter().find(|(_, path)| Some(path) == read.as_ref()) {
            return Err(usage!("{flag} would overwrite {}", file.display()));
        }
    }
    Ok(())
}
