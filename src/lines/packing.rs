//! Which part of a line `pack` takes for the key, and which for the value. Performs no I/O.

use std::ops::Range;

use anyhow::Result;

use super::fields::FieldCheck;
use super::flags::Reading;
use crate::format::line_keys::{KeySpec, LineKeys};
use crate::format::vint;
use crate::job::error::usage;
use crate::job::text_partition;

pub(super) struct Packing {
    /// The keys of a line. The packed key has their texts, with the joiner between them.
    keys: LineKeys,
    joiner: u8,
    /// The keys that the value leaves out, in the order of their fields.
    removed: Vec<KeySpec>,
    /// The field that holds the value. If `None`, the value is all fields but the keys.
    value_field: Option<usize>,
    has_default_key: bool,
    partitions: u32,
}

impl Packing {
    /// Returns the packing that the flags ask for, and the order of the packed keys.
    pub fn new(reading: &Reading, partitions: u32) -> Result<(Self, LineKeys)> {
        let has_default_key = reading.keys.is_empty();
        let mut reading = reading.clone();
        if has_default_key && reading.separators.is_empty() {
            reading.separators.push(b'\t');
        }
        let keys = reading.trimmed_keys(KeySpec::field(1))?;
        let (joiner, are_several) = (keys.separator.unwrap_or(b'\t'), keys.keys.len() > 1);
        let is_one_field = |key: &KeySpec| {
            key.has_whole_fields() && key.end.is_some_and(|end| end.field == key.start.field)
        };
        if are_several && !(joiner.is_ascii() && keys.keys.iter().all(is_one_field)) {
            return Err(usage!(
                "to pack several keys, each must be one whole field, as in -k2,2, and -t must be ASCII"
            ));
        }
        let packed = |(field, key): (usize, &KeySpec)| {
            let place = if are_several { KeySpec::field(field) } else { KeySpec::LINE };
            KeySpec { is_numeric: key.is_numeric, is_reversed: key.is_reversed, ..place }
        };
        let order = LineKeys {
            keys: (1..).zip(&keys.keys).map(packed).collect(),
            separator: are_several.then_some(joiner),
        };

        let mut removed =
            Vec::from_iter(keys.keys.iter().copied().filter(KeySpec::has_whole_fields));
        removed.retain(|key| key.end.is_none_or(|end| end.field >= key.start.field));
        removed.sort_by_key(|key| key.start.field);
        removed.dedup_by_key(|key| key.start.field);
        removed.iter_mut().for_each(|key| key.start.skips_blanks = false);
        let value_field = reading.value.map(usize::from);
        Ok((Self { keys, joiner, removed, value_field, has_default_key, partitions }, order))
    }

    pub fn field_check(&self) -> FieldCheck {
        match self.value_field {
            None if self.has_default_key => FieldCheck::of_pairs(&self.keys),
            value_field => FieldCheck::new(&self.keys, value_field),
        }
    }

    /// Appends the line's key and value as two `Text`s, and returns the key's own bytes.
    pub fn split<'a>(&self, line: &[u8], out: &'a mut Vec<u8>) -> &'a [u8] {
        let key = append_text(out, |out| {
            for (index, key) in self.keys.keys.iter().enumerate() {
                out.extend((index > 0).then_some(self.joiner));
                out.extend_from_slice(&line[self.keys.select(key, line)]);
            }
        });
        append_text(out, |out| {
            let start = out.len();
            match self.value_field {
                Some(field) => {
                    out.extend_from_slice(self.keys.field(line, field).unwrap_or_default())
                }
                None => self.append_other_fields(line, out),
            }
            if self.keys.separator.is_none() {
                out.drain(start..out.len() - out[start..].trim_ascii_start().len());
            }
        });
        &out[key]
    }

    /// Appends the line without its key fields. Each is removed with the separator after it, or
    /// else with the separator before it.
    fn append_other_fields(&self, line: &[u8], out: &mut Vec<u8>) {
        let (start, mut at) = (out.len(), 0);
        for key in
            self.removed.iter().filter(|key| self.keys.field(line, key.start.field).is_some())
        {
            let range = self.keys.select(key, line);
            out.extend_from_slice(&line[at..range.start]);
            at = range.end + usize::from(self.keys.separator.is_some());
        }
        match line.get(at..) {
            Some(rest) => out.extend_from_slice(rest),
            None => out.truncate(out.len().saturating_sub(1).max(start)),
        }
    }

    /// A key's partition. In `Text` order this uses Hadoop's hash. In any other order it hashes the
    /// sort key, so that keys that compare equal share a partition.
    pub fn partition(&self, key: &[u8], order: &LineKeys) -> u32 {
        if self.partitions == 1 {
            return 0;
        }
        if order.is_whole_line() {
            return text_partition(key, self.partitions);
        }
        let mut hasher = crc32fast::Hasher::new();
        order.write_sort_key(key, |bytes, _| hasher.update(bytes));
        hasher.finalize() % self.partitions
    }
}

/// Makes a `Text` of what `fill` appends, and returns where those bytes are.
fn append_text(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
    let start = out.len();
    out.push(0);
    fill(out);
    let len = out.len() - start - 1;
    match i8::try_from(len) {
        Ok(len) => out[start] = len as u8,
        Err(_) => {
            let mut prefix = Vec::new();
            vint::encode(len as i64, &mut prefix);
            out.splice(start..=start, prefix);
        }
    }
    out.len() - len..out.len()
}

/// The partition, the key and the value that a packed record's key and value stand for.
pub(super) fn unpack<'a>(sort_key: &[u8], both: &'a [u8]) -> (u32, &'a [u8], &'a [u8]) {
    let partition = u32::from_be_bytes(*sort_key.first_chunk().expect("it has its partition"));
    let (len, prefix_bytes) = vint::decode(both).expect("it starts with a Text");
    let (key, value) = both.split_at(prefix_bytes + len as usize);
    (partition, key, value)
}
