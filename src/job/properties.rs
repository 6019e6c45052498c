//! Hadoop properties, read as Hadoop's `Configuration` reads them.
//!
//! Invariant: a property is stored under its current name, whichever name set it, so that a later
//! source overrides an earlier one across spellings. `${...}` is expanded when a value is read.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;

use crate::format::Codec;
use crate::job::allowance::Allowance;
use crate::job::error::usage;

/// Hadoop's own bound on substitutions in one value, which also ends cycles.
const SUBSTITUTIONS_MAX: usize = 20;

pub const MAP_KEY_CLASS: &str = "mapreduce.map.output.key.class";
pub const MAP_VALUE_CLASS: &str = "mapreduce.map.output.value.class";
pub const OUTPUT_KEY_CLASS: &str = "mapreduce.job.output.key.class";
pub const OUTPUT_VALUE_CLASS: &str = "mapreduce.job.output.value.class";
pub const MAP_COMPRESS: &str = "mapreduce.map.output.compress";
pub const MAP_CODEC: &str = "mapreduce.map.output.compress.codec";
pub const SORT_COMPARATOR: &str = "mapreduce.job.output.key.comparator.class";
pub const GROUP_COMPARATOR: &str = "mapreduce.job.output.group.comparator.class";
pub const KEY_FIELD_OPTIONS: &str = "mapreduce.partition.keycomparator.options";
pub const KEY_FIELD_SEPARATOR: &str = "mapreduce.map.output.key.field.separator";
pub const MAPS: &str = "mapreduce.job.maps";
pub const REDUCES: &str = "mapreduce.job.reduces";
pub const REDUCER_CLASS: &str = "mapreduce.job.reduce.class";
pub const OUTPUT_FORMAT: &str = "mapreduce.job.outputformat.class";
pub const OUTPUT_COMPRESS: &str = "mapreduce.output.fileoutputformat.compress";
pub const OUTPUT_CODEC: &str = "mapreduce.output.fileoutputformat.compress.codec";
pub const OUTPUT_COMPRESS_TYPE: &str = "mapreduce.output.fileoutputformat.compress.type";
pub const OUTPUT_SEPARATOR: &str = "mapreduce.output.textoutputformat.separator";

/// The deprecated names of the properties that we read, each with its current name.
const OLD_NAMES: &[(&str, &str)] = &[
    ("mapred.mapoutput.key.class", MAP_KEY_CLASS),
    ("mapred.mapoutput.value.class", MAP_VALUE_CLASS),
    ("mapred.output.key.class", OUTPUT_KEY_CLASS),
    ("mapred.output.value.class", OUTPUT_VALUE_CLASS),
    ("mapred.compress.map.output", MAP_COMPRESS),
    ("mapred.map.output.compression.codec", MAP_CODEC),
    ("mapred.output.key.comparator.class", SORT_COMPARATOR),
    ("mapred.output.value.groupfn.class", GROUP_COMPARATOR),
    ("mapred.text.key.comparator.options", KEY_FIELD_OPTIONS),
    ("map.output.key.field.separator", KEY_FIELD_SEPARATOR),
    ("mapred.map.tasks", MAPS),
    ("mapred.reduce.tasks", REDUCES),
    ("mapreduce.reduce.class", REDUCER_CLASS),
    ("mapreduce.outputformat.class", OUTPUT_FORMAT),
    ("mapred.output.compress", OUTPUT_COMPRESS),
    ("mapred.output.compression.codec", OUTPUT_CODEC),
    ("mapred.output.compression.type", OUTPUT_COMPRESS_TYPE),
    ("mapred.textoutputformat.separator", OUTPUT_SEPARATOR),
];

pub(super) fn current_name(name: &str) -> &str {
    let renamed = OLD_NAMES.iter().find(|(old, _)| *old == name);
    renamed.map_or(name, |(_, current)| current)
}

/// Removes what Java's `String.trim` does: spaces and control characters, and no other white space.
pub(super) fn java_trim(text: &str) -> &str {
    text.trim_matches(|character| character <= ' ')
}

/// A job's properties. The last value set wins.
#[derive(Default)]
pub struct Properties {
    values: BTreeMap<String, Value>,
    allowance: Allowance,
    /// What each source said the numbers of maps and reduces are, even if a later one differs.
    counts: Vec<Count>,
}

struct Value {
    text: String,
    /// Whether the value came from an XML file, which Hadoop may have read too, rather than from a
    /// flag or `job.json`.
    is_from_file: bool,
}

struct Count {
    name: &'static str,
    text: String,
    source: &'static str,
}

impl Properties {
    /// An empty table, limited to its share of this budget, or of the default budget.
    pub fn within(memory_bytes: Option<u64>) -> Self {
        let allowance = Allowance::of_budget(memory_bytes);
        Self { values: BTreeMap::new(), allowance, counts: Vec::new() }
    }

    pub(super) fn allowance(&self) -> &Allowance {
        &self.allowance
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) -> io::Result<()> {
        self.insert(name, Value { text: value.into(), is_from_file: false })
    }

    pub(super) fn set_from_file(&mut self, name: &str, text: String) -> io::Result<()> {
        self.insert(name, Value { text, is_from_file: true })
    }

    fn insert(&mut self, name: &str, value: Value) -> io::Result<()> {
        self.allowance.charge_entry(name, &value.text)?;
        self.values.insert(current_name(java_trim(name)).into(), value);
        Ok(())
    }

    pub(super) fn is_from_file(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| value.is_from_file)
    }

    /// Notes the numbers of maps and reduces, once `source` has set its properties.
    pub(super) fn note_counts(&mut self, source: &'static str) {
        for name in [MAPS, REDUCES] {
            if let Some(value) = self.values.get(name) {
                self.counts.push(Count { name, text: value.text.clone(), source });
            }
        }
    }

    /// The number of maps or reduces. It is a fact about the job, so no source may override
    /// another.
    pub fn count(&self, name: &str) -> Result<Option<u32>> {
        let mut agreed = None;
        for Count { text, source, .. } in self.counts.iter().filter(|count| count.name == name) {
            let Some(count) = integer(name, &self.expand(name, text)?)? else {
                continue;
            };
            let (first, first_source) = *agreed.get_or_insert((count, source));
            if count != first {
                return Err(usage!(
                    "{name} is {first} in {first_source}, but {count} in {source}; \
                     one of them is wrong, or is another job's"
                ));
            }
        }
        Ok(agreed.map(|(count, _)| count))
    }

    /// The value with its variables expanded, but untrimmed, since a separator may be white space.
    pub fn verbatim(&self, name: &str) -> Result<Option<String>> {
        self.values.get(name).map(|value| self.expand(name, &value.text)).transpose()
    }

    /// Hadoop's `substituteVars`, without Java's system properties.
    fn expand(&self, name: &str, written: &str) -> Result<String> {
        let mut value = written.to_owned();
        for _ in 0..SUBSTITUTIONS_MAX {
            // A variable that is not set ends the expansion and stays as written.
            let Some((start, end)) = first_variable(&value) else {
                return Ok(value);
            };
            let Some(replacement) = self.variable(&value[start + 2..end]) else {
                return Ok(value);
            };
            if replacement.contains(&value[start..=end]) {
                return Ok(written.into());
            }
            let room = self.allowance.fresh().charge((value.len() + replacement.len()) as u64);
            room.map_err(|error| usage!("{name}, once its variables are expanded: {error}"))?;
            value.replace_range(start..=end, &replacement);
        }
        Err(usage!("the variables in {name} form a cycle, or are {SUBSTITUTIONS_MAX} or more"))
    }

    fn variable(&self, name: &str) -> Option<String> {
        let property = || self.values.get(current_name(name)).map(|value| value.text.clone());
        name.strip_prefix("env.").and_then(environment).or_else(property)
    }

    /// The trimmed value, unless that is empty.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        let value = self.verbatim(name)?.map(|value| java_trim(&value).to_owned());
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The value of the first of `names` that has one.
    pub fn first(&self, names: &[&str]) -> Result<Option<String>> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<u32>> {
        integer(name, &self.verbatim(name)?.unwrap_or_default())
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>> {
        let Some(value) = self.get(name)? else {
            return Ok(None);
        };
        match value.to_ascii_lowercase().parse() {
            Ok(value) => Ok(Some(value)),
            // Hadoop used the default for such a value, and wrote the map outputs accordingly.
            Err(_) if self.is_from_file(name) => Ok(None),
            Err(_) => Err(usage!("{name} is {value:?}; expected true or false")),
        }
    }

    /// The codec that a `switch` property turns on and a `class` property names.
    pub fn codec(&self, switch: &str, class: &str) -> Result<Codec> {
        if self.boolean(switch)? != Some(true) {
            return Ok(Codec::None);
        }
        let codec = self.get(class)?.map_or(Ok(Codec::Zlib), |name| name.parse());
        codec.map_err(|error| usage!("{error}"))
    }

    /// Every property under each of its names, expanded: what a Streaming reducer is shown.
    pub fn expanded(&self) -> Result<BTreeMap<String, String>> {
        let mut all = BTreeMap::new();
        self.expand_all(|name, value| _ = all.insert(name.into(), value.into()))?;
        Ok(all)
    }

    /// The memory that [`Self::expanded`] takes.
    pub fn expanded_bytes(&self) -> Result<u64> {
        self.expand_all(|_, _| {})
    }

    fn expand_all(&self, mut each: impl FnMut(&str, &str)) -> Result<u64> {
        let allowance = self.allowance.fresh();
        for (name, value) in &self.values {
            let value = self.expand(name, &value.text)?;
            let old_names = OLD_NAMES.iter().filter(|(_, current)| current == name);
            for name in old_names.map(|(old, _)| *old).chain([name.as_str()]) {
                let room = allowance.charge_entry(name, &value);
                room.map_err(|error| usage!("the reducer's environment: {error}"))?;
                each(name, &value);
            }
        }
        Ok(allowance.used_bytes())
    }

    /// The memory that the table takes.
    pub fn held_bytes(&self) -> u64 {
        self.allowance.used_bytes()
    }
}

/// Decimal or hexadecimal, as for Hadoop's `getInt`. A blank value is none.
fn integer(name: &str, text: &str) -> Result<Option<u32>> {
    let text = java_trim(text);
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None if text.is_empty() => return Ok(None),
        None => text.parse(),
    };
    parsed.map(Some).map_err(|_| usage!("{name} is {text:?}; expected a whole number in range"))
}

/// Looks up an environment variable: `NAME`, `NAME-default` (used if unset) or `NAME:-default`
/// (used if unset or empty).
fn environment(reference: &str) -> Option<String> {
    let value = |name| std::env::var(name).ok();
    let Some((name, default)) = reference.split_once('-') else {
        return value(reference);
    };
    let value = match name.strip_suffix(':') {
        Some(name) => value(name).filter(|value| !value.is_empty()),
        None => value(name),
    };
    value.or_else(|| Some(default.into()))
}

/// The positions of `$` and `}` in the first `${name}` that has no other nested in it.
fn first_variable(value: &str) -> Option<(usize, usize)> {
    value.match_indices("${").find_map(|(start, _)| {
        let length = value[start + 2..].find(['}', '$', ' '])?;
        let end = start + 2 + length;
        (length > 0 && value[end..].starts_with('}')).then_some((start, end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn properties(pairs: &[(&str, &str)]) -> Properties {
        let mut properties = Properties::default();
        pairs.iter().for_each(|(name, value)| properties.set(name, *value).unwrap());
        properties
    }

    #[test]
    fn variables_nest_and_unset_ones_stay() {
        let properties = properties(&[
            ("nested", "<${a.${which}}>"),
            ("which", "b"),
            ("a.b", "${mapred.reduce.tasks}"),
            (REDUCES, "7"),
            ("unset", "${nothing}/${which}"),
            ("default", "${env.RINGMERGE_UNSET:-x}"),
            ("cycle", "a${back}"),
            ("back", "b${cycle}"),
        ]);
        let get = |name| properties.get(name).unwrap().unwrap();
        assert_eq!(get("nested"), "<7>");
        assert_eq!(get("unset"), "${nothing}/${which}");
        assert_eq!(get("default"), "x");
        assert!(properties.get("cycle").is_err());
    }

    #[test]
    fn an_old_name_overrides_the_current_one_set_earlier() {
        let properties =
            properties(&[(MAP_COMPRESS, "false"), ("mapred.compress.map.output", " TRUE ")]);
        assert_eq!(properties.boolean(MAP_COMPRESS).unwrap(), Some(true));
    }
}
