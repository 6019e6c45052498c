//! Hadoop properties, read as Hadoop's `Configuration` reads them.
//!
//! Invariant: a property is stored under its current name, whichever name set it, so that a later
//! source overrides an earlier one across spellings. `${...}` is expanded when a value is read.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::format::Codec;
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

fn current_name(name: &str) -> &str {
    let renamed = OLD_NAMES.iter().find(|(old, _)| *old == name);
    renamed.map_or(name, |(_, current)| current)
}

/// A job's properties. The last value set wins.
#[derive(Default)]
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(current_name(name.trim()).into(), value.into());
    }

    /// Sets every property of a `job.xml`.
    pub fn load_xml(&mut self, path: &Path) -> Result<()> {
        let loaded = super::text_file::read_text(path).and_then(|text| self.parse_xml(&text));
        loaded.map_err(|error| usage!("--conf {}: {error:#}", path.display()))
    }

    fn parse_xml(&mut self, text: &str) -> Result<()> {
        let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
        let document = roxmltree::Document::parse_with_options(text, options)
            .context("it is not well-formed XML")?;
        if !document.root_element().has_tag_name("configuration") {
            bail!("not a Hadoop configuration: the root element is not <configuration>");
        }
        if document.descendants().any(|node| node.has_tag_name("include")) {
            bail!("XInclude is not followed; use the job.xml that Hadoop wrote, which has none");
        }
        for property in document.descendants().filter(|node| node.has_tag_name("property")) {
            let field = |name: &str| match property.children().find(|n| n.has_tag_name(name)) {
                Some(element) => {
                    let pieces = element.children().filter(|node| node.is_text());
                    Some(pieces.filter_map(|node| node.text()).collect::<String>())
                }
                None => property.attribute(name).map(String::from),
            };
            let name = field("name").with_context(|| {
                let line = document.text_pos_at(property.range().start).row;
                format!("the <property> at line {line} has no <name>")
            })?;
            if let Some(value) = field("value").filter(|value| !value.is_empty()) {
                self.set(&name, value);
            }
        }
        Ok(())
    }

    /// The value with its variables expanded, and white space kept: separators consist of it.
    pub fn verbatim(&self, name: &str) -> Result<Option<String>> {
        let Some(mut value) = self.0.get(name).cloned() else {
            return Ok(None);
        };
        for _ in 0..=SUBSTITUTIONS_MAX {
            // As in Hadoop, a variable that is not set ends the expansion and stays as written.
            let Some((start, end)) = first_variable(&value) else {
                return Ok(Some(value));
            };
            let Some(replacement) = self.variable(&value[start + 2..end]) else {
                return Ok(Some(value));
            };
            value.replace_range(start..=end, &replacement);
        }
        Err(usage!("{name} refers to itself, or to more than {SUBSTITUTIONS_MAX} variables"))
    }

    fn variable(&self, name: &str) -> Option<String> {
        let Some(name) = name.strip_prefix("env.") else {
            return self.0.get(current_name(name)).cloned();
        };
        let environment = |name| std::env::var(name).ok();
        if let Some((name, default)) = name.split_once(":-") {
            environment(name).filter(|value| !value.is_empty()).or(Some(default.into()))
        } else if let Some((name, default)) = name.split_once('-') {
            environment(name).or(Some(default.into()))
        } else {
            environment(name)
        }
    }

    /// The trimmed value, unless that is empty.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        let value = self.verbatim(name)?.map(|value| value.trim().to_owned());
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The value of the first of `names` that has one.
    pub fn first(&self, names: &[&str]) -> Result<Option<String>> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number in range")
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "true or false")
    }

    /// The codec that a `switch` property turns on and a `class` property names.
    pub fn codec(&self, switch: &str, class: &str) -> Result<Codec> {
        if self.boolean(switch)? != Some(true) {
            return Ok(Codec::None);
        }
        let codec = self.get(class)?.map_or(Ok(Codec::Zlib), |name| name.parse());
        codec.map_err(|error| usage!("{error}"))
    }

    fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse = |value: String| {
            let parsed = value.to_ascii_lowercase().parse();
            parsed.map_err(|_| usage!("{name} is {value:?}; expected {expected}"))
        };
        self.get(name)?.map(parse).transpose()
    }

    /// Every property under each of its names, expanded: what a Streaming reducer is shown.
    pub fn expanded(&self) -> Result<BTreeMap<String, String>> {
        let mut all = BTreeMap::new();
        for name in self.0.keys() {
            let value = self.verbatim(name)?.unwrap_or_default();
            let old_names = OLD_NAMES.iter().filter(|(_, current)| current == name);
            all.extend(old_names.map(|(old, _)| (old.to_string(), value.clone())));
            all.insert(name.clone(), value);
        }
        Ok(all)
    }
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
        pairs.iter().for_each(|(name, value)| properties.set(name, *value));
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
            ("cycle", "a${cycle}"),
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

    #[test]
    fn xml_has_elements_attributes_and_comments_inside_values() {
        let mut properties = Properties::default();
        let xml = "<configuration><property name='a' value='1'/>
            <property><name> b </name><value>&#9;<!-- tab -->x</value></property></configuration>";
        properties.parse_xml(xml).unwrap();
        assert_eq!(properties.number("a").unwrap(), Some(1));
        assert_eq!(properties.verbatim("b").unwrap().unwrap(), "\tx");
        assert!(properties.parse_xml("<project/>").is_err());
    }
}
