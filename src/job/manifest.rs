//! `job.json`: what a job directory says about itself.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::allowance::Allowance;
use super::maps::{AttemptId, Map, Maps, Place};
use super::properties::{self as names, Properties};
use super::text_file;
use crate::format::shuffle::is_valid_id;

pub const MANIFEST_FILE: &str = "job.json";
/// The bytes of JSON per entry of `maps`, indentation included, that are refunded to the allowance.
/// The memory cap provides for the maps separately.
const MAP_BYTES: u64 = 128;

#[derive(Default, Serialize)]
pub struct Manifest {
    pub job_id: String,
    pub user: String,
    pub key_class: Option<String>,
    pub value_class: Option<String>,
    pub comparator: Option<String>,
    pub codec: Option<String>,
    pub conf: BTreeMap<String, String>,
    pub partitions: u32,
    pub records: Option<u64>,
    pub bytes: Option<u64>,
    pub maps: Vec<Box<str>>,
}

impl Manifest {
    /// All but the list of maps must fit in `allowance`.
    pub fn read(path: &Path, allowance: &Allowance) -> Result<Self> {
        let mut json =
            serde_json::Deserializer::from_reader(allowance.meter(text_file::open(path)?));
        let manifest = json.deserialize_map(Fields(allowance))?;
        json.end()?;
        // Both fields become parts of paths, and the job's id is part of each request.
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

    /// Moves the manifest's settings into `properties`, under Hadoop's names.
    pub fn move_settings(&mut self, properties: &mut Properties) -> Result<()> {
        for (name, value) in std::mem::take(&mut self.conf) {
            properties.set(&name, value)?;
        }
        properties.note_counts("the conf of job.json");
        for (name, value) in [
            (names::MAP_KEY_CLASS, &self.key_class),
            (names::MAP_VALUE_CLASS, &self.value_class),
            (names::SORT_COMPARATOR, &self.comparator),
        ] {
            value.iter().try_for_each(|value| properties.set(name, value))?;
        }
        if let Some(codec) = &self.codec {
            super::settings::set_codec(properties, codec)?;
        }
        properties.set(names::MAPS, self.maps.len().to_string())?;
        properties.set(names::REDUCES, self.partitions.to_string())?;
        properties.note_counts(MANIFEST_FILE);
        Ok(())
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

/// Reads a manifest. A derived `Deserialize` could not update the allowance as the lists grow.
struct Fields<'a>(&'a Allowance);

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = Manifest;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with job_id, user, partitions and maps")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Manifest, A::Error> {
        let (mut manifest, mut seen) = (Manifest::default(), Vec::new());
        while let Some(name) = map.next_key::<String>()? {
            match name.as_str() {
                _ if seen.contains(&name) => {
                    return Err(Error::custom(format!("duplicate field `{name}`")));
                }
                "job_id" => manifest.job_id = map.next_value()?,
                "user" => manifest.user = map.next_value()?,
                "key_class" => manifest.key_class = map.next_value()?,
                "value_class" => manifest.value_class = map.next_value()?,
                "comparator" => manifest.comparator = map.next_value()?,
                "codec" => manifest.codec = map.next_value()?,
                "conf" => manifest.conf = map.next_value_seed(Conf(self.0))?,
                "partitions" => manifest.partitions = map.next_value()?,
                "maps" => manifest.maps = map.next_value_seed(MapIds(self.0))?,
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            }
            seen.push(name);
        }
        let mut required = ["job_id", "user", "partitions", "maps"].into_iter();
        match required.find(|name| !seen.iter().any(|seen| seen == name)) {
            Some(name) => Err(Error::missing_field(name)),
            None => Ok(manifest),
        }
    }
}

struct Conf<'a>(&'a Allowance);

impl<'de> DeserializeSeed<'de> for Conf<'_> {
    type Value = BTreeMap<String, String>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Conf<'_> {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of Hadoop properties")
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(BTreeMap::new())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut conf = BTreeMap::new();
        while let Some((name, json)) = map.next_entry::<String, Box<RawValue>>()? {
            // The text was charged as it was read.
            self.0.charge_entry("", "").map_err(Error::custom)?;
            conf.insert(
                name,
                serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().into()),
            );
        }
        Ok(conf)
    }
}

struct MapIds<'a>(&'a Allowance);

impl<'de> DeserializeSeed<'de> for MapIds<'_> {
    type Value = Vec<Box<str>>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for MapIds<'_> {
    type Value = Vec<Box<str>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of map attempt ids")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut ids, used_bytes) = (Vec::new(), self.0.used_bytes());
        while let Some(id) = list.next_element()? {
            ids.push(id);
            self.0.refund(MAP_BYTES.min(self.0.used_bytes() - used_bytes));
        }
        Ok(ids)
    }
}
