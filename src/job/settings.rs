//! What a job's records are, from flags, then `-D`, then `--conf`, then `job.json`.
//!
//! Invariant: every source is turned into Hadoop's properties before anything is decided, so there
//! is one rule for each setting. A key type is never assumed, and an order that the engine does
//! not have is refused.

use std::io;
use std::path::PathBuf;

use anyhow::Result;

use super::job_xml;
use super::properties::{self as names, Properties};
use crate::Order;
use crate::format::line_keys::LineKeys;
use crate::format::{Codec, KeyFields, Writable};
use crate::job::error::usage;

const LONG_DECREASING: &str = "org.apache.hadoop.io.LongWritable$DecreasingComparator";
const KEY_FIELDS: &str = "org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator";
const KEY_FIELDS_OLD_API: &str = "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator";
/// Not a real Java class: `pack` records this name for keys ordered by GNU sort's flags.
pub(crate) const LINE_KEYS: &str = "ringmerge.SortKeyComparator";
const ENCRYPTED: &str = "mapreduce.job.encrypted-intermediate-data";
/// Properties that mark a job's own `job.xml`: Hadoop sets them on submission, and site files have
/// no use for them.
const SET_FOR_EACH_JOB: [&str; 4] =
    ["mapreduce.job.dir", "mapreduce.job.submithostname", "mapreduce.job.id", "mapreduce.job.name"];

/// Settings from the command line.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Job settings (flags win over -D, then --conf, then job.json)")]
pub struct Overrides {
    /// The map output's key type: a short name (text, bytes, int, long, ...) or the Java class
    #[arg(long, value_name = "TYPE")]
    pub key_type: Option<String>,
    /// The map output's value type, likewise
    #[arg(long, value_name = "TYPE")]
    pub value_type: Option<String>,
    /// The map output's codec: none, zlib, gzip, bzip2, snappy, lz4, zstd or the Java class
    #[arg(long)]
    pub codec: Option<String>,
    /// Set a Hadoop property; may be repeated
    #[arg(short = 'D', value_name = "KEY=VALUE", value_parser = definition)]
    pub define: Vec<(String, String)>,
    /// The job's job.xml
    #[arg(long, value_name = "FILE")]
    pub conf: Option<PathBuf>,
    /// The job to use, when the directory holds several
    #[arg(long, value_name = "ID")]
    pub job: Option<String>,
    /// The job's .jhist, which says what a tree without job.json must hold to be complete
    #[arg(long, value_name = "FILE")]
    pub history: Option<PathBuf>,
    /// Take such a tree for complete, and the latest attempt of each map for the successful one
    #[arg(long, conflicts_with = "history")]
    pub trust_tree: bool,
    /// The budget, which bounds the settings too. `None` is the default one.
    #[arg(skip)]
    pub memory_bytes: Option<u64>,
}

pub fn definition(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("expected KEY=VALUE")
}

impl Overrides {
    /// Whether a flag says what the records are.
    pub fn describes_records(&self) -> bool {
        self.key_type.is_some() || self.value_type.is_some() || self.codec.is_some()
    }

    /// Lays these settings over `properties`.
    pub fn apply(&self, mut properties: Properties) -> Result<Properties> {
        if let Some(path) = &self.conf {
            let loaded = job_xml::load(path, &mut properties);
            loaded.map_err(|error| usage!("--conf {}: {error:#}", path.display()))?;
            properties.note_counts("--conf");
        }
        self.apply_flags(&mut properties).map_err(|error| usage!("the job's settings: {error}"))?;
        properties.note_counts("-D");
        Ok(properties)
    }

    fn apply_flags(&self, properties: &mut Properties) -> io::Result<()> {
        self.define.iter().try_for_each(|(name, value)| properties.set(name, value))?;
        self.key_type.iter().try_for_each(|class| properties.set(names::MAP_KEY_CLASS, class))?;
        self.value_type
            .iter()
            .try_for_each(|class| properties.set(names::MAP_VALUE_CLASS, class))?;
        self.codec.iter().try_for_each(|codec| set_codec(properties, codec))
    }
}

/// Sets the map output codec, for which Hadoop has two properties: a switch and a class.
pub(super) fn set_codec(properties: &mut Properties, codec: &str) -> io::Result<()> {
    let compress = codec.parse() != Ok(Codec::None);
    if compress {
        properties.set(names::MAP_CODEC, codec)?;
    }
    properties.set(names::MAP_COMPRESS, compress.to_string())
}

/// The class named by the first of `settings` that is set. If none is, a job's own `job.xml`
/// implies Hadoop's `default`; with a site's file, or no file, the class is unknown.
fn class(
    properties: &Properties,
    settings: [&str; 2],
    default: Writable,
) -> Result<Option<String>> {
    let is_jobs_own = SET_FOR_EACH_JOB.iter().any(|name| properties.is_from_file(name));
    Ok(properties.first(&settings)?.or(is_jobs_own.then(|| default.class_name().into())))
}

/// The engine's equivalent of a Java comparator class.
#[derive(Clone, Debug)]
pub struct Comparator {
    pub order: Order,
    /// Whether it is `KeyFieldBasedComparator`, which is not a total order and can find different
    /// keys equal.
    pub by_fields: bool,
}

/// How to read a job's map outputs.
#[derive(Clone, Debug)]
pub struct RecordFormat {
    pub key: Writable,
    pub sort: Comparator,
    /// The Java class of the values, if it was given. It may be one that we know nothing of.
    pub value_class: Option<String>,
    pub codec: Codec,
    pub codec_buffer_bytes: usize,
}

impl Properties {
    /// The size of the buffer that Hadoop gives a snappy or LZ4 codec.
    pub fn codec_buffer_bytes(&self, codec: Codec) -> Result<usize> {
        Ok(match self.number(&format!("io.compression.codec.{codec}.buffersize"))? {
            Some(bytes @ 1..) => bytes as usize,
            _ => Codec::BUFFER_BYTES,
        })
    }
}

impl RecordFormat {
    pub fn of(properties: &Properties) -> Result<Self> {
        if properties.boolean(ENCRYPTED)? == Some(true) {
            return Err(usage!("{ENCRYPTED} is true, and encrypted map outputs cannot be read"));
        }
        let Some(key_class) =
            class(properties, [names::MAP_KEY_CLASS, names::OUTPUT_KEY_CLASS], Writable::Long)?
        else {
            return Err(usage!(
                "map outputs do not record their key type; give the job's own job.xml as --conf, or --key-type, \
                 --value-type and --codec"
            ));
        };
        let key = key_class.parse().map_err(|error| usage!("cannot order the keys: {error}"))?;
        let value_class =
            class(properties, [names::MAP_VALUE_CLASS, names::OUTPUT_VALUE_CLASS], Writable::Text)?;
        let value_class = value_class.map(java_class).transpose()?;
        let codec = properties.codec(names::MAP_COMPRESS, names::MAP_CODEC)?;
        let codec_buffer_bytes = properties.codec_buffer_bytes(codec)?;
        Ok(Self {
            key,
            sort: Comparator::of(properties, names::SORT_COMPARATOR, key)?,
            value_class,
            codec,
            codec_buffer_bytes,
        })
    }

    /// The values' type, for a `purpose` that cannot treat them as mere bytes.
    pub fn value(&self, purpose: &str) -> Result<Writable> {
        let class = self.value_class(purpose)?;
        class.parse().map_err(|error| usage!("{purpose} cannot read the values: {error}"))
    }

    pub fn value_class(&self, purpose: &str) -> Result<&str> {
        let missing =
            || usage!("{purpose} needs the values' type; give --value-type or --conf job.xml");
        self.value_class.as_deref().ok_or_else(missing)
    }
}

/// The Java class for a value type. A name with no dot and no capital is taken for a mistyped short
/// name.
fn java_class(name: String) -> Result<String> {
    match name.parse::<Writable>() {
        Ok(known) => Ok(known.class_name().into()),
        Err(_) if name.contains(|c: char| c == '.' || c.is_uppercase()) => Ok(name),
        Err(error) => Err(usage!("the value type: {error}")),
    }
}

impl Comparator {
    /// The comparator that `setting` names, or else the key type's own.
    pub fn of(properties: &Properties, setting: &str, key: Writable) -> Result<Self> {
        let own = format!("{}$Comparator", key.class_name());
        let class = properties.get(setting)?.unwrap_or_else(|| own.clone());
        // A nested class has a `$` in a configuration, and a dot in source code.
        let is = |known: &str| class == known || class == known.replace('$', ".");
        let by_fields = key == Writable::Text && (is(KEY_FIELDS) || is(KEY_FIELDS_OLD_API));
        let field_settings = || -> Result<_> {
            let options = properties.verbatim(names::KEY_FIELD_OPTIONS)?.unwrap_or_default();
            Ok((options, properties.verbatim(names::KEY_FIELD_SEPARATOR)?))
        };
        let order = if key == Writable::Text && is(LINE_KEYS) {
            let (options, separator) = field_settings()?;
            let separator = separator.and_then(|text| text.bytes().next());
            let keys = LineKeys::parse(&options, separator);
            let keys = keys.map_err(|error| usage!("{}: {error}", names::KEY_FIELD_OPTIONS))?;
            Order::key_fields(KeyFields::with_rules(keys.keys.len(), keys))
        } else if by_fields {
            let (options, separator) = field_settings()?;
            let fields =
                KeyFields::parse(&options, separator.as_deref().unwrap_or("\t").as_bytes());
            Order::key_fields(fields.map_err(|error| usage!("{error}"))?)
        } else if key == Writable::Long && is(LONG_DECREASING) {
            Order::long_decreasing()
        } else if is(&own) {
            Order::of(key)
        } else {
            return Err(usage!(
                "{setting} is {class:?}, which is not supported for {key} keys; use the key type's \
                 own comparator, {LONG_DECREASING} for long keys or {KEY_FIELDS} for text keys"
            ));
        };
        Ok(Self { order, by_fields })
    }
}
