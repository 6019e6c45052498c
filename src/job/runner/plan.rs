//! Decides what a reduce does: which partitions, from where, through which reducer, to where.
//!
//! Invariant: every wrong flag or setting is refused here, before anything is fetched or written.
//! A setting that would change Hadoop's result is honoured, overridden by a flag, or an error.

use std::cmp::Ordering::Equal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::partition_log::PartitionLog;
use super::partition_report::PartitionReport;
use super::turns;
use crate::format::shuffle::HmacAlgorithm;
use crate::format::{Codec, Writable};
use crate::job::certificates::Certificates;
use crate::job::error::usage;
use crate::job::properties as names;
use crate::job::units::{local_dir, show_count};
use crate::job::{Comparator, JobDir, Properties, RecordFormat, set};
use crate::reduce::builtin::{Pipe, Sum};
use crate::reduce::output::{Format, PartFile, Partitions, SinkOptions};
use crate::{Job, Order};

const OLD_REDUCER_CLASS: &str = "mapred.reducer.class";
const OLD_OUTPUT_FORMAT: &str = "mapred.output.format.class";
const SHUFFLE_TLS: &str = "mapreduce.shuffle.ssl.enabled";

/// What to reduce, and what to make of it. The default is every partition, from files to stdout.
#[derive(Clone, Default, clap::Args)]
pub struct Work {
    /// One partition's number, or `all` [default: all]
    #[arg(long, value_name = "N|all", value_parser = selection)]
    pub partition: Option<Selection>,
    /// Fetch from these shuffle servers, the maps dealt to them in turn, instead of reading files
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = host)]
    pub from: Vec<String>,
    /// What to do with each key's values [default: identity, or the job's if it is one of these]
    #[arg(long)]
    pub reducer: Option<ReducerName>,
    /// Run this Hadoop Streaming reducer; there is no shell, so a pipeline needs "sh -c '...'"
    #[arg(long, value_name = "COMMAND", conflicts_with = "reducer")]
    pub pipe: Option<String>,
    /// Add up each key's values before they are spilled; only for --reducer sum
    #[arg(long)]
    pub combiner: Option<CombinerName>,
    /// Write part-r-NNNNN files here, instead of text to stdout
    #[arg(long, alias = "out", value_name = "DIR", value_parser = local_dir())]
    pub output: Option<PathBuf>,
    /// The format of those files [default: text]
    #[arg(long, value_name = "FORMAT", requires_if("sequence", "output"))]
    pub output_format: Option<OutputFormat>,
    /// Compress those files: none, zlib, gzip, bzip2, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", requires = "output")]
    pub output_codec: Option<Codec>,
    /// Add two digests of what the reducer was given to the report
    #[arg(long, help_heading = "Report")]
    pub digest: bool,
    #[command(flatten)]
    pub certificates: Certificates,
    /// Format the records that would go to stdout, and drop them.
    #[arg(skip)]
    pub discard: bool,
    /// Keep each partition's report, and not only their sums.
    #[arg(skip)]
    pub lists_partitions: bool,
    /// The servers gave the job's settings themselves, so there is no need to compare the two.
    #[arg(skip)]
    pub servers_gave_settings: bool,
}

#[derive(Clone, Copy)]
pub enum Selection {
    All,
    One(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ReducerName {
    /// Write every record
    Identity,
    /// Group the keys, read a byte of each value and write nothing
    Null,
    /// Write each key with the sum of its values
    Sum,
    /// Write each key with the number of its values
    Count,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum CombinerName {
    Sum,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum OutputFormat {
    Text,
    Sequence,
}

fn selection(text: &str) -> Result<Selection, &'static str> {
    match text {
        "all" => Ok(Selection::All),
        _ => text.parse().map(Selection::One).or(Err("expected a number from 0, or `all`")),
    }
}

pub fn host(text: &str) -> Result<String, &'static str> {
    let is_address = |(name, port): (&str, &str)| {
        !name.is_empty() && !name.contains('/') && port.parse().is_ok_and(|port: u16| port != 0)
    };
    match text.trim().rsplit_once(':').is_some_and(is_address) {
        true => Ok(text.trim().into()),
        false => Err("expected HOST:PORT, such as node7:13562 or [::1]:13562"),
    }
}

pub enum Reducer {
    Identity,
    Null,
    Count,
    Sum(Sum),
    Pipe(Box<Pipe>),
}

impl Reducer {
    /// `None` for a Streaming reducer.
    pub fn name(&self) -> Option<ReducerName> {
        match self {
            Self::Identity => Some(ReducerName::Identity),
            Self::Null => Some(ReducerName::Null),
            Self::Count => Some(ReducerName::Count),
            Self::Sum(_) => Some(ReducerName::Sum),
            Self::Pipe(_) => None,
        }
    }
}

pub struct Servers {
    pub hosts: Vec<String>,
    pub secret: Vec<u8>,
    pub hmac: HmacAlgorithm,
    pub tls: Option<Arc<rustls::ClientConfig>>,
    /// Whether to check that the servers have no partition beyond the job's last.
    pub checks_surplus: bool,
}

pub struct OutputFiles {
    pub dir: PathBuf,
    pub stem: String,
}

/// A reduce whose flags and settings have been validated.
pub struct JobPlan {
    pub job: JobDir,
    pub records: RecordFormat,
    /// Keys that are equal in this order form a group, where that is not the sort order.
    pub grouping: Option<Order>,
    pub partitions: Partitions,
    /// The job's number of partitions, even if only one is reduced.
    pub job_partitions: u32,
    /// `None` reads the files.
    pub servers: Option<Servers>,
    pub combiner: Option<Sum>,
    pub reducer: Reducer,
    pub format: Format,
    pub sink_options: SinkOptions,
    /// `None` writes to stdout.
    pub files: Option<OutputFiles>,
    pub digest: bool,
    pub lists_partitions: bool,
    /// The memory that one copy of the settings takes.
    settings_bytes: u64,
    discard: bool,
}

impl JobPlan {
    pub fn new(job: JobDir, work: &Work) -> Result<Self> {
        job.require_evidence()?;
        let properties = &job.properties;
        let records = RecordFormat::of(properties)?;
        let reducer = reducer(&job, work, &records)?;
        let combiner = match (work.combiner, &reducer) {
            (None, _) => None,
            (Some(CombinerName::Sum), Reducer::Sum(_) | Reducer::Null) => {
                Some(sum(&records, "--combiner sum")?)
            }
            (Some(_), _) => {
                return Err(usage!(
                    "--combiner sum runs only on what is spilled, so with this reducer the result \
                     would depend on --memory; drop it, or use --reducer sum"
                ));
            }
        };
        let grouping = grouping(properties, &records)?;
        let format = output_format(properties, work, &records, &reducer)?;
        let sink_options = sink_options(properties, format.codec())?;
        let stem = properties.get("mapreduce.output.basename")?.unwrap_or("part".into()) + "-r";
        let files = work.output.clone().map(|dir| OutputFiles { dir, stem });

        let count = job.partitions()?;
        let partitions = match work.partition {
            None | Some(Selection::All) => Partitions::All(count),
            Some(Selection::One(partition)) if partition < count => Partitions::One(partition),
            Some(Selection::One(partition)) => {
                let has = show_count(count.into(), "partition");
                return Err(usage!("--partition {partition}: the job has {has}, numbered from 0"));
            }
        };
        let tls = work.certificates.client()?;
        let servers = if work.from.is_empty() && tls.is_some() {
            return Err(usage!("--tls-ca is for --from; without that, nothing is fetched"));
        } else if work.from.is_empty() {
            job.check_partitions(count)?;
            None
        } else if tls.is_none() && properties.boolean(SHUFFLE_TLS)? == Some(true) {
            return Err(usage!("{SHUFFLE_TLS} is true; give --tls-ca, to check the servers"));
        } else {
            let checks_surplus = !work.servers_gave_settings && partitions.numbers().end == count;
            Some(Servers {
                hosts: work.from.clone(),
                secret: job.secret()?,
                hmac: job.hmac()?,
                tls,
                checks_surplus,
            })
        };
        let digest = work.digest;
        let mut settings_bytes = properties.held_bytes();
        if work.pipe.is_some() {
            settings_bytes = settings_bytes.max(properties.expanded_bytes()?);
        }
        Ok(Self {
            job,
            records,
            grouping,
            partitions,
            job_partitions: count,
            lists_partitions: work.lists_partitions,
            settings_bytes,
            servers,
            combiner,
            reducer,
            format,
            sink_options,
            files,
            digest,
            discard: work.discard,
        })
    }

    /// What the engine must know of the records and of their reduce.
    pub fn engine_job(&self) -> Job {
        let RecordFormat { sort, codec, codec_buffer_bytes, .. } = &self.records;
        let job =
            Job::new(sort.order.clone()).codec(*codec).codec_buffer_bytes(*codec_buffer_bytes);
        let job = set(job, self.combiner, |job, sum| {
            job.combiner(move |records, out| sum.combine(records, out))
        });
        set(job, self.grouping.clone(), |job, order| {
            job.grouping(move |a, b| order.compare(a, b) == Some(Equal))
        })
    }

    /// Whether records go to stdout.
    pub fn prints(&self) -> bool {
        self.files.is_none() && !self.discard && !matches!(self.reducer, Reducer::Null)
    }

    /// The memory that the settings and the reports take, however many partitions run at once.
    pub fn shared_bytes(&self) -> u64 {
        let copies = if matches!(self.reducer, Reducer::Pipe(_)) { 2 } else { 1 };
        let listed = self.lists_partitions.then(|| self.partitions.numbers().len());
        copies * self.settings_bytes + listed.map_or(0, PartitionLog::memory_bytes)
    }

    /// Whether a partition's output stays invisible until it is done, so that the partition can be
    /// redone.
    pub fn can_redo(&self) -> bool {
        !self.prints() && !matches!(self.reducer, Reducer::Pipe(_))
    }

    /// The memory that one partition's reducer and output take, outside the engine.
    pub fn output_bytes(&self) -> u64 {
        let destination =
            if self.files.is_some() { PartFile::MEMORY_BYTES } else { turns::AHEAD_BYTES_MAX };
        let pipe = match (&self.reducer, &self.format) {
            (Reducer::Null, _) => return 0,
            (Reducer::Pipe(_), Format::Text { .. }) => Pipe::MEMORY_BYTES,
            (Reducer::Pipe(_), _) => Pipe::MEMORY_BYTES + Pipe::SEQUENCE_LINE_BYTES_MAX,
            _ => 0,
        };
        // Starting a process copies its environment twice.
        let process = match self.reducer {
            Reducer::Pipe(_) => 2 * self.settings_bytes + PartitionReport::COUNTER_BYTES_MAX as u64,
            _ => 0,
        };
        (self.format.memory_bytes() + destination + pipe) as u64 + process
    }
}

/// Whether the job's reducer was written for `org.apache.hadoop.mapred`, as Streaming's is.
fn is_old_api(properties: &Properties) -> Result<bool> {
    let has_old_class = properties.get(OLD_REDUCER_CLASS)?.is_some();
    Ok(properties.boolean("mapred.reducer.new-api")?.map_or(has_old_class, |is_new| !is_new))
}

fn grouping(properties: &Properties, records: &RecordFormat) -> Result<Option<Order>> {
    let own = properties.get(names::GROUP_COMPARATOR)?.is_some();
    let own = own
        .then(|| Comparator::of(properties, names::GROUP_COMPARATOR, records.key))
        .transpose()?;
    // The old API groups deserialized keys, which `KeyFieldBasedComparator` compares whole.
    if own.as_ref().unwrap_or(&records.sort).by_fields && is_old_api(properties)? {
        return Ok(Some(Order::of(records.key)));
    }
    Ok(own.map(|comparator| comparator.order))
}

fn sum(records: &RecordFormat, flag: &str) -> Result<Sum> {
    Sum::new(Some(records.key), records.value(flag)?).map_err(|error| usage!("{flag}: {error}"))
}

fn reducer(job: &JobDir, work: &Work, records: &RecordFormat) -> Result<Reducer> {
    if let Some(command) = &work.pipe {
        let mut conf = job.properties.expanded()?;
        conf.insert("mapreduce.job.id".into(), job.id.clone());
        let pipe = Pipe::new(command, records.key, records.value("--pipe")?, &conf);
        return Ok(Reducer::Pipe(Box::new(pipe.map_err(|error| usage!("--pipe: {error}"))?)));
    }
    Ok(match work.reducer.map_or_else(|| reducer_of_job(&job.properties), Ok)? {
        ReducerName::Identity => Reducer::Identity,
        ReducerName::Null => Reducer::Null,
        ReducerName::Count => Reducer::Count,
        ReducerName::Sum => {
            // The new API reads each record's key into the object that the reducer then writes.
            let is_new_api = work.reducer.is_none() && has_new_api_class(&job.properties)?;
            Reducer::Sum(sum(records, "--reducer sum")?.last_key(is_new_api))
        }
    })
}

fn has_new_api_class(properties: &Properties) -> Result<bool> {
    let class = properties.get(names::REDUCER_CLASS)?.unwrap_or_default();
    Ok(class.starts_with("org.apache.hadoop.mapreduce.") && !is_old_api(properties)?)
}

fn reducer_of_job(properties: &Properties) -> Result<ReducerName> {
    let Some(class) = properties.first(&[names::REDUCER_CLASS, OLD_REDUCER_CLASS])? else {
        return Ok(ReducerName::Identity);
    };
    match class.strip_prefix("org.apache.hadoop.").unwrap_or_default() {
        "mapreduce.Reducer" | "mapred.lib.IdentityReducer" => Ok(ReducerName::Identity),
        "mapreduce.lib.reduce.IntSumReducer"
        | "mapreduce.lib.reduce.LongSumReducer"
        | "mapred.lib.LongSumReducer" => Ok(ReducerName::Sum),
        // A settings file does not get to run a program.
        "streaming.PipeReducer" => Err(usage!(
            "the job has a Streaming reducer; give its command with --pipe, or choose a --reducer"
        )),
        _ => Err(usage!(
            "the job's reducer is {class:?}, and Java does not run here; choose a --reducer or a \
             --pipe, or run the job in Hadoop with the shuffle plugin"
        )),
    }
}

fn output_format(
    properties: &Properties,
    work: &Work,
    records: &RecordFormat,
    reducer: &Reducer,
) -> Result<Format> {
    let (kind, codec) = match work.output {
        Some(_) => file_format(properties, work)?,
        None => (OutputFormat::Text, Codec::None),
    };
    // `None` is the map output's own value.
    let (key, value) = match reducer {
        Reducer::Identity | Reducer::Sum(_) => (records.key, None),
        Reducer::Null => (records.key, Some(Writable::Null)),
        Reducer::Count => (records.key, Some(Writable::Long)),
        Reducer::Pipe(_) => (Writable::Text, Some(Writable::Text)),
    };
    Ok(match kind {
        OutputFormat::Text => Format::Text {
            key,
            value: value.map_or_else(|| records.value("text output"), Ok)?,
            separator: properties.verbatim(names::OUTPUT_SEPARATOR)?.unwrap_or("\t".into()).into(),
            codec,
        },
        OutputFormat::Sequence => {
            let value_class = value.map(|value| Ok(value.class_name()));
            let value_class =
                value_class.unwrap_or_else(|| records.value_class("a SequenceFile"))?;
            Format::Sequence {
                key_class: key.class_name().into(),
                value_class: value_class.into(),
                codec,
            }
        }
    })
}

/// Applies the job's codec buffer size: the job's own readers fail on a chunk that is larger.
fn sink_options(properties: &Properties, codec: Codec) -> Result<SinkOptions> {
    let buffer_bytes = properties.codec_buffer_bytes(codec)?;
    codec.check_buffer(buffer_bytes).map_err(|error| usage!("{error}"))?;
    Ok(SinkOptions::default().codec_buffer_bytes(buffer_bytes))
}

fn file_format(properties: &Properties, work: &Work) -> Result<(OutputFormat, Codec)> {
    let class = properties.first(&[names::OUTPUT_FORMAT, OLD_OUTPUT_FORMAT])?;
    let packages = ["org.apache.hadoop.mapreduce.lib.output.", "org.apache.hadoop.mapred."];
    let name = class.as_deref().map(|class| {
        packages.iter().find_map(|package| class.strip_prefix(package)).unwrap_or(class)
    });
    let kind = match (work.output_format, name) {
        (Some(kind), _) => kind,
        (None, None | Some("TextOutputFormat")) => OutputFormat::Text,
        (None, Some("SequenceFileOutputFormat")) => OutputFormat::Sequence,
        (None, Some(name)) => {
            return Err(usage!(
                "the job's output format is {name:?}, which is not supported; choose an --output-format"
            ));
        }
    };
    if let Some(codec) = work.output_codec {
        return Ok((kind, codec));
    }
    let codec = properties.codec(names::OUTPUT_COMPRESS, names::OUTPUT_CODEC)?;
    let unit = properties.get(names::OUTPUT_COMPRESS_TYPE)?.unwrap_or("RECORD".into());
    match (kind, codec, unit.as_str()) {
        (OutputFormat::Text, ..) | (_, Codec::None, _) | (.., "BLOCK") => Ok((kind, codec)),
        (.., "NONE") => Ok((kind, Codec::None)),
        _ => Err(usage!(
            "{} is {unit}, and SequenceFiles are compressed only by block; set it to BLOCK, or \
             choose an --output-codec",
            names::OUTPUT_COMPRESS_TYPE
        )),
    }
}
