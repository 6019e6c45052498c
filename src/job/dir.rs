//! A job's directory, with its maps and its settings.
//!
//! ```text
//! job.json    optional: without it the maps are discovered and the settings must be given
//! secret      the shuffle's HMAC key, as raw bytes
//! usercache/<user>/appcache/<application id>/output/<map attempt id>/file.out[.index]
//! ```

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::discover::discover;
use super::error::usage;
use super::history::History;
use super::manifest::{MANIFEST_FILE, Manifest};
use super::maps::{AttemptId, Maps};
use super::properties::{self, Properties};
use super::settings::Overrides;
use crate::format::index::PARTITIONS_MAX;
use crate::format::shuffle::HmacAlgorithm;

pub const SECRET_FILE: &str = "secret";
const SECRET_BYTES_MAX: u64 = 4096;

pub struct JobDir {
    pub dir: PathBuf,
    pub id: String,
    pub maps: Maps,
    /// What shows that `maps` has every map, and a successful attempt of each.
    pub evidence: Option<Evidence>,
    pub properties: Properties,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    Manifest,
    History,
    UsersWord,
}

impl JobDir {
    /// With a `job.json`, reads nothing else in `dir`.
    pub fn open(dir: &Path, overrides: &Overrides) -> Result<Self> {
        let name = dir.display();
        if !fs::metadata(dir).map_err(|error| usage!("{name}: {error}"))?.is_dir() {
            return Err(usage!(
                "{name} is a file; name a job's directory (`ringmerge pack` makes one of text files)"
            ));
        }
        let mut properties = Properties::within(overrides.memory_bytes);
        let read_history = |path| History::read(path, properties.allowance());
        let history = overrides.history.as_deref().map(read_history).transpose()?;
        let wanted =
            match (overrides.job.as_deref(), history.as_ref().map(|history| &*history.job_id)) {
                (Some(wanted), Some(id)) if wanted != id => {
                    return Err(usage!("the --history file is for {id}, not {wanted}"));
                }
                (wanted, id) => wanted.or(id),
            };
        let listed = read_manifest(dir, &mut properties)?;
        let mut properties = overrides.apply(properties)?;
        if let Some(history) = &history {
            properties.set(properties::MAPS, history.attempts.len().to_string())?;
            properties.set(properties::REDUCES, history.reduces.to_string())?;
            properties.note_counts("--history");
        }

        let (evidence, (id, maps)) = match (listed, &history) {
            (Some(listed), _) => (Some(Evidence::Manifest), listed),
            (None, Some(history)) => {
                (Some(Evidence::History), discover(dir, wanted, Some(history))?)
            }
            (None, None) => {
                (overrides.trust_tree.then_some(Evidence::UsersWord), discover(dir, wanted, None)?)
            }
        };
        if let Some(wanted) = wanted.filter(|&wanted| wanted != id) {
            return Err(usage!("{name} holds {id}, not {wanted}"));
        }
        let (found, setting) = (maps.list.len(), properties::MAPS);
        if let Some(expected) = properties.count(setting)? {
            ensure!(
                found == expected as usize,
                "{name} has the outputs of {found} maps, but {setting} is {expected}"
            );
        }
        history.iter().try_for_each(|history| check_attempts(&maps, history))?;
        Ok(Self { dir: dir.into(), id, maps, evidence, properties })
    }

    /// Fails unless the maps are known to be the whole job.
    pub fn require_evidence(&self) -> Result<()> {
        if self.evidence.is_some() {
            return Ok(());
        }
        Err(usage!(
            "nothing shows that {} holds all of {}: its last maps may be missing, and an attempt \
             that failed leaves a short output that looks whole; give the job's .jhist as \
             --history, or vouch for the tree with --trust-tree",
            self.dir.display(),
            self.id
        ))
    }

    /// The number of partitions, as the settings have it or else as the first map has it.
    pub fn partitions(&self) -> Result<u32> {
        let stated = self.properties.count(properties::REDUCES)?;
        let partitions = match (stated, self.maps.list.first()) {
            (None, Some(map)) => self.maps.partitions_of(map)?,
            _ => stated.unwrap_or(1),
        };
        if !(1..=PARTITIONS_MAX).contains(&partitions) {
            let most = PARTITIONS_MAX;
            return Err(usage!("the job has {partitions} partitions; expected 1 to {most}"));
        }
        Ok(partitions)
    }

    /// Fails unless every map has exactly `partitions` partitions. Extra ones would be silently
    /// dropped.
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
            "{}: {problem}; this file must hold the job's shuffle secret, the same on server and client",
            path.display()
        ))
    }

    /// The algorithm that the shuffle is signed with.
    pub fn hmac(&self) -> Result<HmacAlgorithm> {
        const SETTING: &str = "hadoop.security.secret-manager.key-generator.algorithm";
        let Some(name) = self.properties.get(SETTING)? else { return Ok(HmacAlgorithm::default()) };
        name.parse().map_err(|error| usage!("{SETTING}: {error}"))
    }
}

/// The job's id and its maps, if there is a `job.json`. Its settings go into `properties`.
fn read_manifest(dir: &Path, properties: &mut Properties) -> Result<Option<(String, Maps)>> {
    let path = dir.join(MANIFEST_FILE);
    let read = || {
        let mut manifest = Manifest::read(&path, &properties.allowance().fresh())?;
        manifest.move_settings(properties)?;
        anyhow::Ok((manifest.job_id.clone(), manifest.into_maps(dir)?))
    };
    let listed = path.symlink_metadata().is_ok().then(read).transpose();
    listed.map_err(|error| usage!("{}: {error:#}", path.display()))
}

fn check_attempts(maps: &Maps, history: &History) -> Result<()> {
    let succeeded = |id: AttemptId| history.attempts.get(id.task as usize) == Some(&id.attempt);
    match maps.list.iter().find(|map| !AttemptId::parse(&map.id).is_some_and(succeeded)) {
        Some(map) => Err(usage!(
            "{MANIFEST_FILE} lists {}, but --history says that it did not succeed",
            map.id
        )),
        None => Ok(()),
    }
}

fn read_bounded(path: &Path, bytes_max: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(bytes_max + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= bytes_max, "it is larger than {bytes_max} bytes");
    Ok(bytes)
}
