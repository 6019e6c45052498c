//! A job's directory, with its maps and its settings.
//!
//! ```text
//! job.json    optional: without it the maps are discovered and the settings must be given
//! secret      the shuffle's HMAC key, as raw bytes
//! usercache/<user>/appcache/<application id>/output/<map attempt id>/file.out[.index]
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::error::usage;
use super::manifest::{MANIFEST_FILE, Manifest};
use super::maps::Maps;
use super::properties::{self, Properties};
use super::settings::Overrides;
use super::text_file::read_bounded;
use super::{discover, sort};

pub const SECRET_FILE: &str = "secret";
const SECRET_BYTES_MAX: u64 = 4096;

pub struct JobDir {
    pub dir: PathBuf,
    pub id: String,
    pub maps: Maps,
    pub properties: Properties,
}

impl JobDir {
    /// Reads `job.json`, and nothing else, if there is one.
    pub fn open(dir: &Path, overrides: &Overrides) -> Result<Self> {
        let name = dir.display();
        if !fs::metadata(dir).map_err(|error| usage!("{name}: {error}"))?.is_dir() {
            return Err(usage!(
                "{name} is a file; name a job's directory (`ringmerge pack` makes one of text files)"
            ));
        }
        let path = dir.join(MANIFEST_FILE);
        let (id, maps, properties) = if path.symlink_metadata().is_ok() {
            let read = || {
                let manifest = Manifest::read(&path)?;
                let (id, properties) = (manifest.job_id.clone(), manifest.properties());
                anyhow::Ok((id, manifest.into_maps(dir)?, properties))
            };
            let (id, maps, properties) =
                read().map_err(|error| usage!("{}: {error:#}", path.display()))?;
            if let Some(wanted) = overrides.job.as_ref().filter(|&wanted| *wanted != id) {
                return Err(usage!("{name} holds {id}, not {wanted}"));
            }
            (id, maps, overrides.apply(properties)?)
        } else {
            let properties = overrides.apply(Properties::default())?;
            let (id, maps) = discover::discover(dir, overrides.job.as_deref())?;
            // Only the job's settings can show that its last maps are missing.
            let found = maps.list.len();
            if let Some(expected) = properties.number::<usize>(properties::MAPS)? {
                let setting = properties::MAPS;
                ensure!(
                    found == expected,
                    "{name} has the outputs of {found} maps, but {setting} is {expected}"
                );
            }
            (id, maps, properties)
        };
        Ok(Self { dir: dir.into(), id, maps, properties })
    }

    /// The number of partitions, as the settings have it or else as the first map has it.
    pub fn partitions(&self) -> Result<u32> {
        let stated = self.properties.number(properties::REDUCES)?;
        let partitions = match (stated, self.maps.list.first()) {
            (None, Some(map)) => self.maps.partitions_of(map)?,
            _ => stated.unwrap_or(1),
        };
        if !(1..=sort::PARTITIONS_MAX).contains(&partitions) {
            let most = sort::PARTITIONS_MAX;
            return Err(usage!("the job has {partitions} partitions; expected 1 to {most}"));
        }
        Ok(partitions)
    }

    /// Fails unless every map has `partitions`: those beyond would be dropped without a word.
    pub fn check_partitions(&self, partitions: u32) -> Result<()> {
        self.maps.list.iter().try_for_each(|map| {
            let found = self.maps.partitions_of(map)?;
            ensure!(
                found == partitions,
                "map {}: its file.out.index has {found} partitions, but the job has {partitions}; \
                 the index is damaged, or the settings are another job's",
                map.id
            );
            Ok(())
        })
    }

    pub fn secret(&self) -> Result<Vec<u8>> {
        let path = self.dir.join(SECRET_FILE);
        let problem = match read_bounded(&path, SECRET_BYTES_MAX) {
            Ok(secret) if !secret.is_empty() => return Ok(secret),
            Ok(_) => "it is empty".into(),
            Err(error) => error.to_string(),
        };
        Err(usage!(
            "{}: {problem}; the shuffle needs the job's key there, the same at both ends",
            path.display()
        ))
    }
}
