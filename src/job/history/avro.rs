//! Reads Avro's binary encoding by the writer's schema, and keeps only the fields that are wanted.
//!
//! A history file is no Avro container: it is a schema on one line, and then bare values.

use std::collections::HashMap;
use std::io::{self, Read};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use crate::job::allowance::Allowance;

/// The limit on nesting. Hadoop's schema is 8 levels deep.
const DEPTH_MAX: usize = 64;

pub enum Schema {
    /// `null`, `boolean`, `float`, `double` or `fixed`, by its size.
    Fixed(u64),
    /// `int` or `long`.
    Integer,
    /// `string` or `bytes`.
    Text,
    Enum(Vec<String>),
    Array(Rc<Schema>),
    Union(Vec<Rc<Schema>>),
    Record(Vec<(String, Rc<Schema>)>),
}

impl Schema {
    pub fn parse(json: &[u8]) -> Result<Rc<Self>> {
        Self::of(&serde_json::from_slice(json)?, &mut HashMap::new())
    }

    /// A name is known only after its definition, so no type contains itself.
    fn of(json: &Value, named: &mut HashMap<String, Rc<Self>>) -> Result<Rc<Self>> {
        let list = |key: &str| json[key].as_array().with_context(|| format!("a type has no {key}"));
        let text = |json: &Value| json.as_str().map(String::from).context("a name is not a string");
        let schema = match (json, json.as_str().or(json["type"].as_str())) {
            (Value::Array(branches), _) => Self::Union(
                branches.iter().map(|json| Self::of(json, named)).collect::<Result<_>>()?,
            ),
            (_, Some("null")) => Self::Fixed(0),
            (_, Some("boolean")) => Self::Fixed(1),
            (_, Some("float")) => Self::Fixed(4),
            (_, Some("double")) => Self::Fixed(8),
            (_, Some("fixed")) => Self::Fixed(json["size"].as_u64().context("a type has no size")?),
            (_, Some("int" | "long")) => Self::Integer,
            (_, Some("string" | "bytes")) => Self::Text,
            (_, Some("enum")) => {
                Self::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?)
            }
            (_, Some("array")) => Self::Array(Self::of(&json["items"], named)?),
            // A map is encoded as an array of pairs.
            (_, Some("map")) => {
                let pair = [Rc::new(Self::Text), Self::of(&json["values"], named)?];
                Self::Array(Rc::new(Self::Record(pair.map(|part| (String::new(), part)).into())))
            }
            (_, Some("record")) => {
                let field =
                    |json: &Value| Ok((text(&json["name"])?, Self::of(&json["type"], named)?));
                Self::Record(list("fields")?.iter().map(field).collect::<Result<_>>()?)
            }
            (_, Some(name)) => {
                return named
                    .get(short(name))
                    .cloned()
                    .with_context(|| format!("unknown type {name}"));
            }
            (_, None) => bail!("a type has no name"),
        };
        let schema = Rc::new(schema);
        if let Some(name) = json["name"].as_str() {
            named.insert(short(name).into(), Rc::clone(&schema));
        }
        Ok(schema)
    }
}

fn short(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

pub struct Decoder<'a, R> {
    pub input: R,
    /// Charged a byte for each value too, since some values take no input bytes.
    pub allowance: &'a Allowance,
    pub wanted_fields: &'a [&'a str],
}

impl<R: Read> Decoder<'_, R> {
    /// Reads one value. A union gives its branch's value, and arrays and floats give `Null`.
    pub fn value(&mut self, schema: &Schema) -> io::Result<Value> {
        self.nested(schema, 0)
    }

    fn nested(&mut self, schema: &Schema, depth: usize) -> io::Result<Value> {
        self.allowance.charge(1)?;
        if depth > DEPTH_MAX {
            return Err(damaged());
        }
        Ok(match schema {
            Schema::Fixed(bytes) => self.bytes(*bytes).map(|_| Value::Null)?,
            Schema::Integer => self.integer()?.into(),
            Schema::Text => {
                let length = self.integer()?.try_into().map_err(|_| damaged())?;
                String::from_utf8_lossy(&self.bytes(length)?).into()
            }
            Schema::Enum(symbols) => self.choice(symbols)?.as_str().into(),
            Schema::Union(branches) => {
                let branch = self.choice(branches)?;
                self.nested(branch, depth + 1)?
            }
            Schema::Array(item) => loop {
                let count = self.integer()?;
                match count {
                    0 => break Value::Null,
                    // A negative count is followed by the size of its block.
                    ..0 => _ = self.integer()?,
                    _ => {}
                }
                for _ in 0..count.unsigned_abs() {
                    self.nested(item, depth + 1)?;
                }
            },
            Schema::Record(fields) => {
                let mut record = Map::new();
                for (name, schema) in fields {
                    let value = self.nested(schema, depth + 1)?;
                    if self.wanted_fields.contains(&name.as_str()) {
                        self.allowance.charge_entry(name, "")?;
                        record.insert(name.clone(), value);
                    }
                }
                record.into()
            }
        })
    }

    fn choice<'s, T>(&mut self, choices: &'s [T]) -> io::Result<&'s T> {
        usize::try_from(self.integer()?)
            .ok()
            .and_then(|index| choices.get(index))
            .ok_or_else(damaged)
    }

    fn bytes(&mut self, length: u64) -> io::Result<Vec<u8>> {
        self.allowance.charge(length)?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Seven bits a byte, the lowest first, with the sign in the lowest bit.
    fn integer(&mut self) -> io::Result<i64> {
        let mut bits = 0u64;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.input.read_exact(&mut byte)?;
            bits |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok((bits >> 1) as i64 ^ -((bits & 1) as i64));
            }
        }
        Err(damaged())
    }
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it does not follow the file's schema")
}
