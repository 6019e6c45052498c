//! Makes a record of a line. Its key is the line's sort key, and its value depends on the verb.
//!
//! A sort key may be as long as a line. The record has only its head, and a reference to its tail
//! in the stash.

use std::sync::Arc;

use anyhow::Result;

use super::fields::FieldCheck;
use super::packing::Packing;
use super::reader::BadLine;
use super::stash::{self, Entry, Stash};
use crate::format::line_keys::LineKeys;
use crate::format::{Writable, quote};
use crate::kernel::HEAD_BYTES;
use crate::memory::release;
use crate::reduce::builtin::Decimal;

/// How a command turns lines into records.
pub(super) struct Form {
    pub keys: LineKeys,
    pub value: Value,
}

pub(super) enum Value {
    /// The line. If the line is its own sort key, only the part after the key's head.
    Line,
    /// A `VLong` of 1.
    One,
    /// The field with this number, as a `Text`.
    Field(usize),
    /// A key and a value, as two `Text`s. The sort key is the partition, then the sort key of the
    /// first `Text`.
    Packed(Packing),
}

impl Form {
    /// Whether a line is its record's key and value end to end.
    pub fn is_plain(&self) -> bool {
        matches!(self.value, Value::Line) && self.keys.is_whole_line()
    }

    fn field_check(&self) -> Option<FieldCheck> {
        match &self.value {
            Value::Line => None,
            Value::One => Some(FieldCheck::new(&self.keys, None)),
            Value::Field(field) => Some(FieldCheck::new(&self.keys, Some(*field))),
            Value::Packed(packing) => Some(packing.field_check()),
        }
    }
}

#[derive(Clone)]
pub(super) struct LineEncoder {
    form: Arc<Form>,
    pub stash: Arc<Stash>,
    is_plain: bool,
    pub field_check: Option<FieldCheck>,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl LineEncoder {
    pub fn new(form: Arc<Form>, stash: Arc<Stash>) -> Self {
        let (is_plain, field_check) = (form.is_plain(), form.field_check());
        Self { form, stash, is_plain, field_check, key: Vec::new(), value: Vec::new() }
    }

    /// Adds this encoder's counts of suspect lines to the shared totals.
    pub fn finish(&mut self) {
        self.field_check.iter_mut().for_each(FieldCheck::flush);
    }

    /// Gives the line's key and value to `take`.
    #[inline(always)]
    pub fn encode<T>(
        &mut self,
        line: &[u8],
        take: impl FnOnce(&[u8], &[u8]) -> Result<T>,
    ) -> Result<T> {
        if self.is_plain && line.len() <= HEAD_BYTES {
            return take(line, &[]);
        }
        self.make(line)?;
        let value = match self.form.value {
            Value::Line => &line[if self.is_plain { HEAD_BYTES } else { 0 }..],
            _ => &self.value,
        };
        let outcome = take(&self.key, value);
        if self.value.capacity() > 2 * HEAD_BYTES {
            release(std::mem::take(&mut self.value));
        }
        outcome
    }

    #[inline(never)]
    fn make(&mut self, line: &[u8]) -> Result<()> {
        let (keys, mut keyed) = (&self.form.keys, line);
        self.key.clear();
        self.value.clear();
        self.field_check.iter_mut().try_for_each(|fields| fields.check(line))?;
        match &self.form.value {
            Value::Line => {}
            Value::One => self.value.push(1),
            Value::Field(number) => {
                Writable::Text.serialize(number_in(line, keys, *number)?, &mut self.value)
            }
            Value::Packed(packing) => {
                keyed = packing.split(line, &mut self.value);
                self.key.extend(packing.partition(keyed, keys).to_be_bytes());
            }
        }
        let (key, mut tail) = (&mut self.key, None);
        keys.write_sort_key(
            keyed,
            #[inline(always)]
            |bytes, mask| match mask {
                _ if key.len() + bytes.len() > HEAD_BYTES => {
                    put_long(bytes, mask, key, &mut tail, &self.stash)
                }
                0 => key.extend_from_slice(bytes),
                _ => key.extend(bytes.iter().map(|byte| byte ^ mask)),
            },
        );
        if let Some(tail) = tail {
            key.extend(stash::reference(tail.finish()?));
        }
        Ok(())
    }
}

#[cold]
fn put_long<'a>(
    bytes: &[u8],
    mask: u8,
    head: &mut Vec<u8>,
    tail: &mut Option<Entry<'a>>,
    stash: &'a Stash,
) {
    let (first, rest) = bytes.split_at(HEAD_BYTES - head.len());
    head.extend(first.iter().map(|byte| byte ^ mask));
    tail.get_or_insert_with(|| stash.entry()).put(rest, mask);
}

/// A line's field that is to be added up.
#[inline]
fn number_in<'a>(line: &'a [u8], keys: &LineKeys, number: usize) -> Result<&'a [u8], BadLine> {
    let missing = || BadLine(format!("{} has no field {number} (see -t, --value)", quote(line)));
    let field = keys.field(line, number).ok_or_else(missing)?.trim_ascii();
    let is_small_integer = (1..20).contains(&field.len()) && field.iter().all(u8::is_ascii_digit);
    if is_small_integer || Decimal::default().add(field).is_ok() {
        return Ok(field);
    }
    Err(BadLine(format!(
        "field {number} is {}, and not a number of at most 400 digits such as 12, -3.5 or 1e-05 (see -t, --value, --header)",
        quote(field)
    )))
}
