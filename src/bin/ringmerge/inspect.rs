//! `ringmerge inspect`: shows map outputs and verifies them.
//!
//! Invariant: a damaged map does not stop the inspection. Every damaged map is named, and the last
//! line says exactly what was verified.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanCount;
use ringmerge::format::{IndexEntry, Writable};
use ringmerge::job::error::{Stdout, Usage, usage};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::units::{show_bytes, show_count};
use ringmerge::job::{self, JobDir, Overrides, Properties, RecordFormat, scan};
use ringmerge::serve::MapFiles;

use crate::{exit, stdio};

/// Beyond this many maps, only `--maps` lists them.
const LISTED_MAPS_MAX: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A job directory, a directory tree of Hadoop's map outputs, or one file.out
    path: PathBuf,
    /// Inspect only this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// List every map, even if there are more than 32
    #[arg(long)]
    maps: bool,
    /// Print the records as key<TAB>value lines, map by map, and nothing else
    #[arg(long, conflicts_with_all = ["maps", "sizes"])]
    records: bool,
    /// Read only the indices: quick, but the data is not verified
    #[arg(long)]
    sizes: bool,
    #[command(flatten)]
    overrides: Overrides,
}

/// What is to be inspected.
struct Subject {
    title: String,
    maps: Box<dyn ExactSizeIterator<Item = (String, MapFiles)>>,
    partitions: Option<u32>,
    properties: Properties,
    /// Whether this is a directory tree that may lack maps, since no manifest, history or
    /// `--trust-tree` vouches for it.
    is_unproven: bool,
}

#[derive(Clone, Copy, Default)]
struct Sizes {
    stored_bytes: u64,
    raw_bytes: u64,
    records: u64,
}

impl Sizes {
    fn add(&mut self, entry: IndexEntry, records: u64) {
        self.stored_bytes = self.stored_bytes.saturating_add(entry.stored_bytes);
        self.raw_bytes = self.raw_bytes.saturating_add(entry.raw_bytes);
        self.records += records;
    }
}

struct Survey<'a> {
    args: &'a Args,
    /// The records' format, or the reason that they cannot be read.
    format: Result<RecordFormat>,
    /// Set when records are printed.
    value_type: Option<Writable>,
    /// Empty until the number of partitions is known.
    partitions: Vec<Sizes>,
    out: BufWriter<stdio::Blocking<io::Stdout>>,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let subject = Subject::open(&args.path, &args.overrides)?;
    let (format, value_type) = match RecordFormat::of(&subject.properties) {
        Ok(format) if args.records => {
            let value_type = format.value("--records")?;
            (Ok(format), Some(value_type))
        }
        Err(error) if args.records || args.overrides.describes_records() => return Err(error),
        format => (format, None),
    };
    let partitions = vec![Sizes::default(); subject.partitions.unwrap_or(0) as usize];
    let out = BufWriter::with_capacity(256 << 10, stdio::stdout());
    let mut survey = Survey { args: &args, format, value_type, partitions, out };

    if subject.is_unproven {
        exit::warn(
            "without --history, nothing shows that these are all the maps or that they succeeded",
        );
    }
    let map_count = subject.maps.len();
    let mut maps = Vec::new();
    for (name, files) in subject.maps {
        interrupt.check()?;
        match survey.map(&files) {
            Ok(sizes) => maps.push((name, sizes)),
            Err(error) if error.is::<Usage>() || exit::is_closed_stdout(&error) => {
                return Err(error);
            }
            Err(error) => exit::warn(format_args!("map {name}: {error:#}")),
        }
    }
    let damaged = map_count - maps.len();
    if !args.records {
        survey.print(&subject.title, &maps, damaged).context(Stdout)?;
    }
    survey.out.flush().context(Stdout)?;
    ensure!(
        damaged == 0,
        "{damaged} of {} failed verification",
        show_count(map_count as u64, "map")
    );
    Ok(())
}

impl Subject {
    fn open(path: &Path, overrides: &Overrides) -> Result<Self> {
        if !path.is_file() {
            let job = JobDir::open(path, overrides)?;
            // If the first map's index is damaged, `Survey::map` reports that later.
            let partitions = match job.partitions() {
                Err(error) if error.is::<Usage>() => return Err(error),
                partitions => partitions.ok(),
            };
            let JobDir { id: title, maps, properties, evidence, .. } = job;
            let is_unproven = evidence.is_none();
            let maps = (0..maps.list.len()).map(move |position| {
                let map = &maps.list[position];
                (map.id.to_string(), maps.files(map))
            });
            return Ok(Self { title, maps: Box::new(maps), partitions, properties, is_unproven });
        }

        let is_index = path.extension().is_some_and(|extension| extension == "index");
        let data = if is_index { path.with_extension("") } else { path.into() };
        let mut index = data.clone().into_os_string();
        index.push(".index");
        if !Path::new(&index).exists() {
            return Err(usage!("{}: its index {} is missing", path.display(), index.display()));
        }
        // A file in a job directory has that job's settings.
        let absolute = path.canonicalize()?;
        let job_dir =
            absolute.ancestors().nth(7).filter(|dir| dir.join(job::MANIFEST_FILE).exists());
        let properties = match job_dir {
            Some(dir) => JobDir::open(dir, overrides)?.properties,
            None => overrides.apply(Properties::default())?,
        };
        let title = data.display().to_string();
        let map = (title.clone(), MapFiles { data, index: index.into() });
        Ok(Self {
            title,
            maps: Box::new([map].into_iter()),
            partitions: None,
            properties,
            is_unproven: false,
        })
    }
}

impl Survey<'_> {
    /// Verifies one map, and adds it to the partitions' sizes.
    fn map(&mut self, files: &MapFiles) -> Result<Sizes> {
        let entries = job::read_index(&files.index)?;
        if self.partitions.is_empty() {
            self.partitions.resize(entries.len(), Sizes::default());
        }
        let (found, expected) = (entries.len(), self.partitions.len());
        ensure!(found == expected, "its index has {found} partitions, but the job has {expected}");
        if let Some(partition) = self.args.partition.filter(|&wanted| wanted as usize >= found) {
            return Err(usage!(
                "--partition {partition}: the job has {}",
                show_count(found as u64, "partition")
            ));
        }

        let file = File::open(&files.data).with_context(|| files.data.display().to_string())?;
        let mut sizes = Sizes::default();
        for (partition, entry) in entries.into_iter().enumerate() {
            if self.args.partition.is_none_or(|wanted| wanted as usize == partition) {
                let records =
                    self.segment(&file, entry).with_context(|| format!("partition {partition}"))?;
                self.partitions[partition].add(entry, records);
                sizes.add(entry, records);
            }
        }
        Ok(sizes)
    }

    /// Returns the number of records that were read.
    fn segment(&mut self, file: &File, entry: IndexEntry) -> Result<u64> {
        if self.args.sizes {
            return Ok(0);
        }
        scan::verify_checksum(file, entry)?;
        let Ok(format) = &self.format else {
            return Ok(0);
        };
        let mut line = Vec::new();
        scan::read_records(file, entry, format, |key, value| {
            let Some(value_type) = self.value_type else {
                return Ok(());
            };
            line.clear();
            format.key.print(key, &mut line)?;
            line.push(b'\t');
            value_type.print(value, &mut line)?;
            line.push(b'\n');
            self.out.write_all(&line).context(Stdout)
        })
    }

    fn print(&mut self, title: &str, maps: &[(String, Sizes)], damaged: usize) -> io::Result<()> {
        let counted = self.format.is_ok() && !self.args.sizes;
        let out = &mut self.out;
        let (map_count, partition_count) =
            ((maps.len() + damaged) as u64, self.partitions.len() as u64);
        writeln!(
            out,
            "{title}: {}, {}",
            show_count(map_count, "map"),
            show_count(partition_count, "partition")
        )?;
        if let Ok(RecordFormat { key, value_class, codec, .. }) = &self.format {
            let value_class = value_class.as_deref().unwrap_or("not given");
            writeln!(out, "keys {}, values {value_class}, codec {codec}", key.class_name())?;
        }

        let partitions = (0..).zip(&self.partitions);
        let partitions =
            partitions.filter(|&(n, _)| self.args.partition.is_none_or(|wanted| wanted == n));
        let partitions: Vec<_> = partitions.map(|(n, sizes)| (n.to_string(), *sizes)).collect();
        table(out, "partition", &partitions, counted)?;
        skew(out, "partition", &partitions)?;
        if self.args.maps || maps.len() <= LISTED_MAPS_MAX {
            table(out, "map", maps, counted)?;
        }
        skew(out, "map", maps)?;

        let verified = match &self.format {
            _ if damaged > 0 => return Ok(()),
            _ if self.args.sizes => "the indices only".into(),
            Ok(format) if format.sort.by_fields => {
                "checksums and records, but not their order: key fields are no total order".into()
            }
            Ok(_) => "checksums, records and their order".into(),
            Err(error) => format!("checksums only: {error}"),
        };
        writeln!(out, "\nverified {verified}")
    }
}

fn table(
    out: &mut impl Write,
    noun: &str,
    rows: &[(String, Sizes)],
    counted: bool,
) -> io::Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).fold(noun.len(), usize::max);
    writeln!(out, "\n{noun:width$} {:>12} {:>12} {:>14}", "stored", "uncompressed", "records")?;
    rows.iter().try_for_each(|(name, sizes)| {
        let [stored, raw] = [sizes.stored_bytes, sizes.raw_bytes].map(show_bytes);
        let records = if counted { HumanCount(sizes.records).to_string() } else { "-".into() };
        writeln!(out, "{name:width$} {stored:>12} {raw:>12} {records:>14}")
    })
}

fn skew(out: &mut impl Write, noun: &str, rows: &[(String, Sizes)]) -> io::Result<()> {
    let largest = rows.iter().max_by_key(|(_, sizes)| sizes.raw_bytes);
    let Some((name, largest)) = largest.filter(|_| rows.len() > 1) else {
        return Ok(());
    };
    let mean =
        rows.iter().map(|(_, sizes)| sizes.raw_bytes as f64).sum::<f64>() / rows.len() as f64;
    let (size, ratio) = (show_bytes(largest.raw_bytes), largest.raw_bytes as f64 / mean);
    writeln!(out, "skew: the largest {noun}, {name}, has {size}, {ratio:.2} times the mean")
}
