//! Writes a new job directory.
//!
//! Invariant: the directory held nothing before, and `job.json` is written last. A job that is not
//! finished is removed, so what has a `job.json` is whole.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::SECRET_FILE;
use super::manifest::{MANIFEST_FILE, Manifest};
use super::maps::{DATA_FILE, INDEX_FILE, Place};
use super::properties as names;
use super::settings::LINE_KEYS;
use crate::format::line_keys::LineKeys;
use crate::format::{Codec, MapOutputWriter, Writable};
use crate::job::digest::Totals;
use crate::job::error::usage;
use crate::job::interrupt::{Hook, Interrupt};
use crate::job::units::{show_bytes, show_count};
use crate::{Groups, Record};

pub struct NewJob {
    dir: PathBuf,
    manifest: Manifest,
    place: Place,
    codec: Codec,
    interrupt: Interrupt,
    /// `None` once the job is finished.
    undo: Option<(Undo, Hook)>,
}

#[derive(Clone)]
struct Undo {
    dir: PathBuf,
    existed: bool,
}

impl Undo {
    fn run(&self) {
        // Some of these may not exist yet, and the error that led here is the one to report.
        let _ = fs::remove_file(self.dir.join(MANIFEST_FILE));
        let _ = fs::remove_dir_all(self.dir.join("usercache"));
        let _ = fs::remove_file(self.dir.join(SECRET_FILE));
        if !self.existed {
            let _ = fs::remove_dir(&self.dir);
        }
    }
}

impl NewJob {
    pub fn create(
        dir: &Path,
        (key, value): (Writable, Writable),
        codec: Codec,
        partitions: u32,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let existed = dir.exists();
        let claim = || {
            fs::create_dir_all(dir)?;
            anyhow::ensure!(
                fs::read_dir(dir)?.next().is_none(),
                "it is not empty; remove it or name another directory"
            );
            // Of two commands that race for the directory, only one creates this.
            Ok(OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(dir.join(SECRET_FILE))?)
        };
        let mut secret_file =
            claim().map_err(|error| usage!("--out {}: {error}", dir.display()))?;

        let manifest = Manifest {
            job_id: format!("job_{}_0001", SystemTime::UNIX_EPOCH.elapsed()?.as_millis()),
            user: "ringmerge".into(),
            key_class: Some(key.class_name().into()),
            value_class: Some(value.class_name().into()),
            comparator: None,
            codec: Some(if codec == Codec::Zlib { "default".into() } else { codec.to_string() }),
            conf: Default::default(),
            partitions,
            records: None,
            bytes: None,
            maps: Vec::new(),
        };
        let undo = Undo { dir: dir.into(), existed };
        let abandoned = undo.clone();
        let undo = Some((undo, interrupt.on_abandon(move || abandoned.run())));
        let place = manifest.place(dir);
        let job =
            Self { dir: dir.into(), manifest, place, codec, interrupt: interrupt.clone(), undo };

        let mut secret = [0; 20];
        getrandom::fill(&mut secret)
            .map_err(|error| anyhow::anyhow!("no random secret: {error}"))?;
        secret_file.write_all(&secret).with_context(|| format!("writing in {}", dir.display()))?;
        Ok(job)
    }

    /// Records that the keys are in the order of `keys`, and not in that of their type.
    pub(crate) fn set_order(&mut self, keys: &LineKeys) {
        self.manifest.comparator = Some(LINE_KEYS.into());
        let separator =
            keys.separator.map(|byte| (names::KEY_FIELD_SEPARATOR, char::from(byte).into()));
        let settings = [(names::KEY_FIELD_OPTIONS, keys.options())].into_iter().chain(separator);
        self.manifest.conf.extend(settings.map(|(name, value)| (name.into(), value)));
    }

    fn attempt_id(&self, map: usize) -> String {
        format!("{}_m_{map:06}_0", self.manifest.job_id.replacen("job_", "attempt_", 1))
    }

    /// Writes the output of `map`. `unpack` gives the partition, the key and the value of each
    /// record, which come in that order.
    pub fn write_map(
        &self,
        map: usize,
        groups: Groups,
        mut unpack: impl FnMut(Record<'_>) -> (u32, &[u8], &[u8]),
    ) -> Result<()> {
        self.interrupt.check()?;
        let dir = self.place.dir(&self.attempt_id(map));
        let failed =
            |error| anyhow::Error::new(error).context(format!("writing in {}", dir.display()));
        let file = fs::create_dir_all(&dir).and_then(|()| File::create_new(dir.join(DATA_FILE)));
        let file = BufWriter::with_capacity(64 << 10, file.map_err(failed)?);
        let (mut writer, mut open) = (MapOutputWriter::new(file, self.codec), 0);
        let mut move_to = |partition: u32, writer: &mut MapOutputWriter<_>| {
            (std::mem::replace(&mut open, partition)..partition)
                .try_for_each(|_| writer.end_partition().map(drop))
        };
        groups.try_for_each(|record| {
            let (partition, key, value) = unpack(record);
            move_to(partition, &mut writer).and_then(|()| writer.append(key, value)).map_err(failed)
        })?;
        let finish = || {
            move_to(self.manifest.partitions, &mut writer)?;
            fs::write(dir.join(INDEX_FILE), writer.finish()?.1)
        };
        finish().map_err(failed)
    }

    /// Lists the maps, which have all been written, in `job.json`.
    pub fn finish(mut self, maps: usize, totals: Totals) -> Result<()> {
        self.manifest.maps = (0..maps).map(|map| self.attempt_id(map).into()).collect();
        (self.manifest.records, self.manifest.bytes) = (Some(totals.records), Some(totals.bytes));
        let path = self.dir.join(MANIFEST_FILE);
        let write = || -> io::Result<()> {
            let mut file = BufWriter::new(File::create_new(&path)?);
            serde_json::to_writer_pretty(&mut file, &self.manifest)?;
            writeln!(file)?;
            file.flush()
        };
        write().with_context(|| format!("writing {}", path.display()))?;
        self.interrupt.check()?;
        self.undo = None;
        Ok(())
    }
}

impl Drop for NewJob {
    fn drop(&mut self) {
        self.undo.iter().for_each(|(undo, _)| undo.run());
    }
}

/// What a new job holds, in words.
pub fn summary(maps: usize, partitions: u32, totals: Totals) -> String {
    format!(
        "{} ({}) in {} and {}",
        show_count(totals.records, "record"),
        show_bytes(totals.bytes),
        show_count(maps as u64, "map"),
        show_count(partitions.into(), "partition"),
    )
}
