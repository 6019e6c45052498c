//! Reads a `job.xml` as the parser of Hadoop's `Configuration` does.
//!
//! That parser looks at the local name of each element and at little else. So a property may be
//! at any depth, other elements are ignored, and a later field replaces an earlier one.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use xml::attribute::OwnedAttribute;
use xml::reader::{ParserConfig, XmlEvent};

use super::allowance::Allowance;
use super::properties::{Properties, current_name, java_trim};

const ELEMENT_DEPTH_MAX: usize = 64;
const INCLUDE_DEPTH_MAX: usize = 16;

/// Sets the properties of the file, and of those that it includes.
pub fn load(path: &Path, properties: &mut Properties) -> Result<()> {
    let (files, text) = (properties.allowance().fresh(), properties.allowance().fresh());
    Loader { dir: path.parent().unwrap_or(path), properties, finals: HashSet::new(), files, text }
        .file(path, 0)
}

struct Loader<'a> {
    /// Hadoop takes every include as relative to the first file, even one in an included file.
    dir: &'a Path,
    properties: &'a mut Properties,
    /// The names that later properties may not set.
    finals: HashSet<String>,
    /// Limits the total bytes of the files.
    files: Allowance,
    /// Limits the files' text once entities are expanded.
    text: Allowance,
}

#[derive(Default)]
struct Property {
    name: Option<String>,
    value: Option<String>,
    is_final: bool,
}

impl Loader<'_> {
    fn file(&mut self, path: &Path, include_depth: usize) -> Result<()> {
        let mut bytes = Vec::new();
        self.files.meter(File::open(path)?).read_to_end(&mut bytes)?;
        let encoding = encoding_of(&bytes)?;
        let (document, encoding, is_malformed) = encoding.decode(&bytes);
        ensure!(!is_malformed, "it is not {} text; save it as UTF-8", encoding.name());
        check_entities(&document, self.text.fresh())?;

        let mut config = ParserConfig::new()
            .override_encoding(Some(xml::Encoding::Utf8))
            .ignore_invalid_encoding_declarations(true)
            .allow_multiple_root_elements(false)
            .whitespace_to_characters(true)
            .cdata_to_characters(true)
            .coalesce_characters(false);
        config.max_data_length = self.text.bytes_max() as usize;
        config.max_entity_expansion_length = config.max_data_length / 4;
        config.max_attributes = 64;

        let (mut property, mut token, mut depth) = (Property::default(), String::new(), 0);
        // The `href` of an include that was not found, and whether its fallback has begun.
        let (mut missing, mut in_fallback) = (None, false);
        for event in config.create_reader(document.as_bytes()) {
            match event.context("it is not well-formed XML, or too large for --memory")? {
                XmlEvent::StartElement { name, attributes, .. } => {
                    let attribute = |name| attribute(&attributes, name);
                    self.text.charge(1)?;
                    depth += 1;
                    ensure!(depth <= ELEMENT_DEPTH_MAX, "its elements are nested too deeply");
                    ensure!(
                        depth + include_depth > 1 || name.local_name == "configuration",
                        "not a Hadoop configuration: the root element is not <configuration>"
                    );
                    match name.local_name.as_str() {
                        "property" => {
                            let is_final = attribute("final").as_deref() == Some("true");
                            let (name, value) = (attribute("name"), attribute("value"));
                            property = Property { name, value, is_final };
                        }
                        "name" | "value" | "final" | "source" | "tag" => token.clear(),
                        "fallback" => in_fallback = true,
                        "include" => {
                            if let Some(href) = attribute("href")
                                && !self.include(&href, include_depth)?
                            {
                                missing = Some(href);
                            }
                        }
                        _ => {}
                    }
                }
                XmlEvent::Characters(text) => {
                    self.text.charge(text.len() as u64)?;
                    token.push_str(&text);
                }
                XmlEvent::EndElement { name } => {
                    depth -= 1;
                    match name.local_name.as_str() {
                        "name" if !token.is_empty() => {
                            property.name = Some(java_trim(&token).into())
                        }
                        "value" if !token.is_empty() => property.value = Some(token.clone()),
                        "final" => property.is_final = token == "true",
                        "property" if missing.is_some() || !in_fallback => {
                            self.add(std::mem::take(&mut property))?;
                        }
                        "include" => {
                            if let (Some(href), false) = (missing.take(), in_fallback) {
                                bail!("it includes {href}, which is not there, with no fallback");
                            }
                            in_fallback = false;
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Loads an included file. Returns false if it does not exist.
    fn include(&mut self, href: &str, depth: usize) -> Result<bool> {
        ensure!(depth < INCLUDE_DEPTH_MAX, "its includes form a cycle, or are nested too deeply");
        let path = included_path(self.dir, href)?;
        if !path.try_exists().with_context(|| path.display().to_string())? {
            return Ok(false);
        }
        match self.file(&path, depth + 1) {
            Err(error) if depth == 0 => Err(error.context(format!("including {href}"))),
            result => result.map(|()| true),
        }
    }

    fn add(&mut self, Property { name, value, is_final }: Property) -> Result<()> {
        let Some(name) = name.as_deref().map(current_name) else {
            return Ok(());
        };
        if let Some(value) = value.filter(|_| !self.finals.contains(name)) {
            self.properties.set_from_file(name, value)?;
        }
        if is_final {
            self.text.charge_entry(name, "")?;
            self.finals.insert(name.into());
        }
        Ok(())
    }
}

fn attribute(attributes: &[OwnedAttribute], name: &str) -> Option<String> {
    let found = attributes.iter().find(|attribute| attribute.name.local_name == name);
    found.map(|attribute| attribute.value.clone())
}

fn included_path(dir: &Path, href: &str) -> Result<PathBuf> {
    let path = href.strip_prefix("file://").or(href.strip_prefix("file:")).unwrap_or(href);
    ensure!(!path.contains("://"), "it includes {href}, and only local files are read");
    Ok(dir.join(path))
}

/// The encoding that the XML declaration gives. A byte-order mark overrides it.
fn encoding_of(bytes: &[u8]) -> Result<&'static Encoding> {
    match bytes {
        [b'<', 0, ..] => return Ok(UTF_16LE),
        [0, b'<', ..] => return Ok(UTF_16BE),
        _ => {}
    }
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]);
    let label = || {
        let (declaration, _) = start.strip_prefix("<?xml")?.split_once("?>")?;
        declaration.split_once("encoding")?.1.split(['"', '\'']).nth(1)
    };
    let Some(label) = label() else {
        return Ok(UTF_8);
    };
    let encoding = Encoding::for_label_no_replacement(label.as_bytes());
    // A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    let encoding = encoding.map(Encoding::output_encoding);
    encoding.with_context(|| format!("its encoding, {label}, is unknown; save it as UTF-8"))
}

/// Refuses entities that the parser would treat as empty, or expand without a limit.
fn check_entities(document: &str, allowance: Allowance) -> Result<()> {
    let mut longest_bytes = 0;
    for declaration in document.split("<!ENTITY").skip(1) {
        let (head, rest) = declaration.split_at(declaration.find(['"', '\'']).unwrap_or(0));
        ensure!(
            head.split_whitespace().count() <= 1,
            "it declares the external or parameter entity {:?}; use xi:include instead",
            head.trim()
        );
        let value = rest.get(..1).and_then(|quote| rest.split(quote).nth(1));
        longest_bytes = longest_bytes.max(value.map_or(rest.len(), str::len));
    }
    let is_built_in = |name: &&str| {
        ["#", "lt;", "gt;", "amp;", "apos;", "quot;"].iter().any(|n| name.starts_with(n))
    };
    let references = document.split('&').skip(1).filter(|name| !is_built_in(name)).count();
    allowance
        .charge(references.saturating_mul(longest_bytes) as u64)
        .context("once its XML entities are expanded")
}
