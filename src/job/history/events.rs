//! The events of a `.jhist`, in either form that Hadoop's `EventWriter` has.
//!
//! ```text
//! Avro-Json or Avro-Binary
//! the schema of an event, as one line of JSON
//! the events
//! ```

use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::avro::{Decoder, Schema};
use crate::job::allowance::Allowance;

/// The limit on the schema's line. Hadoop's schema is 8 KiB.
const SCHEMA_BYTES_MAX: u64 = 64 << 10;
const FIELDS: &[&str] =
    &["type", "event", "jobid", "totalMaps", "totalReduces", "attemptId", "successfulAttemptId"];

/// The fields that we need, from every type of event.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound = "Id: Deserialize<'de>")]
pub struct Fields<Id = String> {
    pub jobid: Option<String>,
    pub total_maps: Option<u32>,
    pub total_reduces: Option<u32>,
    pub attempt_id: Option<String>,
    pub successful_attempt_id: Option<Id>,
}

#[derive(Deserialize)]
struct Event<F> {
    r#type: String,
    event: F,
}

/// Gives each event's type and fields to `each`. The history of a job that is still running can
/// end inside an event, so that is no error.
pub fn read(
    mut input: impl BufRead,
    allowance: &Allowance,
    mut each: impl FnMut(&str, Fields) -> Result<()>,
) -> Result<()> {
    let mut line = |bytes_max| {
        let mut line = Vec::new();
        input.by_ref().take(bytes_max).read_until(b'\n', &mut line).map(|_| line)
    };
    let is_binary = match line(32)?.trim_ascii() {
        b"Avro-Binary" => true,
        b"Avro-Json" => false,
        _ => bail!("it is not a .jhist file: its first line is neither Avro-Binary nor Avro-Json"),
    };
    let schema = Schema::parse(&line(SCHEMA_BYTES_MAX)?)
        .context("cannot read the schema on its second line")?;
    for number in 1u64.. {
        let event = match is_binary {
            true => binary_event(&mut input, &schema, &allowance.fresh()),
            false => json_event(&mut input, &allowance.fresh()),
        };
        let context = || format!("event {number}");
        let Some(event) = event.with_context(context)? else {
            break;
        };
        each(&event.r#type, event.event).with_context(context)?;
    }
    Ok(())
}

fn binary_event(
    mut input: impl BufRead,
    schema: &Schema,
    allowance: &Allowance,
) -> Result<Option<Event<Fields>>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    match (Decoder { input, allowance, wanted_fields: FIELDS }).value(schema) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        value => Ok(Some(serde_json::from_value(value?)?)),
    }
}

fn json_event(input: impl Read, allowance: &Allowance) -> Result<Option<Event<Fields>>> {
    let mut json = serde_json::Deserializer::from_reader(allowance.meter(input));
    let Event { r#type, event: Branch(fields) } =
        match Event::<Branch<Fields<Branch<String>>>>::deserialize(&mut json) {
            Err(error) if error.is_eof() => return Ok(None),
            event => event?,
        };
    let Fields { jobid, total_maps, total_reduces, attempt_id, successful_attempt_id } = fields;
    let successful_attempt_id = successful_attempt_id.map(|Branch(id)| id);
    let event = Fields { jobid, total_maps, total_reduces, attempt_id, successful_attempt_id };
    Ok(Some(Event { r#type, event }))
}

/// A union's value in Avro's JSON: an object whose one member is named after the value's type.
struct Branch<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Branch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(OneMember(std::marker::PhantomData))
    }
}

struct OneMember<T>(std::marker::PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneMember<T> {
    type Value = Branch<T>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object with one member")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let member = map.next_entry::<IgnoredAny, T>()?;
        member
            .map(|(_, value)| Branch(value))
            .ok_or_else(|| serde::de::Error::invalid_length(0, &self))
    }
}
