//! `job.json`: what a job directory says about itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::maps::{AttemptId, Map, Maps, Place};
use super::properties::{self as names, Properties};
use crate::format::shuffle::is_valid_id;

pub const MANIFEST_FILE: &str = "job.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub job_id: String,
    pub user: String,
    pub key_class: Option<String>,
    pub value_class: Option<String>,
    pub comparator: Option<String>,
    pub codec: Option<String>,
    pub conf: Option<BTreeMap<String, serde_json::Value>>,
    pub partitions: u32,
    pub records: Option<u64>,
    pub bytes: Option<u64>,
    pub maps: Vec<Box<str>>,
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let manifest: Self = serde_json::from_str(&super::text_file::read_text(path)?)?;
        // Both become parts of paths, and the job's id part of each request.
        let (job_id, user) = (&manifest.job_id, &manifest.user);
        ensure!(
            job_id.starts_with("job_") && is_valid_id(job_id),
            "job_id is {job_id:?}; expected an id such as job_1700000000000_0001"
        );
        ensure!(
            Path::new(user).file_name().is_some_and(|name| name == user.as_str()),
            "user is {user:?}; expected the name of one directory under usercache"
        );
        Ok(manifest)
    }

    /// Where a NodeManager whose local directory is `root` keeps this job's map outputs.
    pub fn place(&self, root: &Path) -> Place {
        let application = self.job_id.replacen("job_", "application_", 1);
        let parts = ["usercache", &self.user, "appcache", &application, "output"];
        Place { before: root.join(PathBuf::from_iter(parts)), after: PathBuf::new() }
    }

    /// The manifest's settings under Hadoop's names.
    pub fn properties(&self) -> Properties {
        let mut properties = Properties::default();
        for (name, value) in self.conf.iter().flatten() {
            properties.set(name, value.as_str().map_or_else(|| value.to_string(), String::from));
        }
        for (name, value) in [
            (names::MAP_KEY_CLASS, &self.key_class),
            (names::MAP_VALUE_CLASS, &self.value_class),
            (names::SORT_COMPARATOR, &self.comparator),
        ] {
            value.iter().for_each(|value| properties.set(name, value));
        }
        if let Some(codec) = &self.codec {
            super::settings::set_codec(&mut properties, codec);
        }
        properties.set(names::REDUCES, self.partitions.to_string());
        properties
    }

    /// The maps in the order listed, numbered in the order of their tasks.
    pub fn into_maps(self, root: &Path) -> Result<Maps> {
        let mut tasks = Vec::with_capacity(self.maps.len());
        for id in &self.maps {
            let attempt = AttemptId::parse(id).with_context(|| {
                format!(
                    "maps has {id:?}; expected ids such as attempt_1700000000000_0001_m_000000_0"
                )
            })?;
            ensure!(
                self.job_id.strip_prefix("job_") == Some(attempt.job),
                "maps has {id}, which is not of {}",
                self.job_id
            );
            tasks.push((attempt.task, tasks.len()));
        }
        tasks.sort_unstable();
        if let Some(pair) = tasks.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let (first, second) = (&self.maps[pair[0].1], &self.maps[pair[1].1]);
            anyhow::bail!("maps has {first} and {second}; list one attempt of each map, once");
        }
        let places = vec![self.place(root)];
        let unnumbered = |id| Map { id, number: 0, data_place: 0, index_place: 0 };
        let mut list: Vec<Map> = self.maps.into_iter().map(unnumbered).collect();
        for (number, (_, position)) in (0..).zip(tasks) {
            list[position].number = number;
        }
        Ok(Maps { list, places })
    }
}
