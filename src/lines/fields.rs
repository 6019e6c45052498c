//! Looks for lines whose fields are not what the flags expect, which would give a misleading total.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::reader::BadLine;
use crate::format::line_keys::LineKeys;
use crate::job::units::show_count;

/// Counts suspect lines. Each clone adds its counts to shared totals when it is
/// [flushed](Self::flush).
#[derive(Clone)]
pub(super) struct FieldCheck {
    keys: LineKeys,
    /// The last field that a key or the value starts in.
    needed_field: usize,
    /// How many leading fields affect a line's record.
    used_fields: usize,
    /// Lines that lack the needed field, and lines whose fields are split at both tabs and spaces.
    counts: [u64; 2],
    totals: Arc<[AtomicU64; 2]>,
}

impl FieldCheck {
    /// `value_field` is where the value starts, if lines must have one.
    pub fn new(keys: &LineKeys, value_field: Option<usize>) -> Self {
        let starts = keys.keys.iter().map(|key| key.start.field);
        let ends = keys.keys.iter().map(|key| key.end.map_or(key.start.field - 1, |end| end.field));
        Self {
            needed_field: starts.chain(value_field).fold(1, usize::max),
            used_fields: ends.chain(value_field).fold(0, usize::max),
            keys: keys.clone(),
            counts: [0; 2],
            totals: Arc::default(),
        }
    }

    /// Like `new`, for lines whose value is all that follows their first field.
    pub fn of_pairs(keys: &LineKeys) -> Self {
        Self { needed_field: 2, ..Self::new(keys, None) }
    }

    #[inline]
    pub fn check(&mut self, line: &[u8]) -> Result<(), BadLine> {
        let has = |byte| memchr::memchr(byte, line).is_some();
        let is_short = self.needed_field > 1 && self.keys.field(line, self.needed_field).is_none();
        self.counts[0] += u64::from(is_short);
        match self.keys.separator {
            _ if self.used_fields == 0 => {}
            Some(separator @ (b',' | b';')) if has(b'"') => self.check_quotes(line, separator)?,
            Some(_) => {}
            None => self.counts[1] += u64::from(has(b'\t') && has(b' ')),
        }
        Ok(())
    }

    /// Fails if a separator inside quotes shifts a field that is used.
    #[cold]
    fn check_quotes(&self, line: &[u8], separator: u8) -> Result<(), BadLine> {
        let is_cut = |field: &[u8]| {
            field.starts_with(b"\"") && memchr::memchr_iter(b'"', field).count() % 2 == 1
        };
        match line.split(|&byte| byte == separator).take(self.used_fields).position(is_cut) {
            None => Ok(()),
            Some(index) => Err(BadLine(format!(
                "field {} has a separator or a line break inside quotes, but -t does not handle quotes; \
                 convert the file to tab-separated fields",
                index + 1
            ))),
        }
    }

    pub fn flush(&mut self) {
        for (total, count) in self.totals.iter().zip(&mut self.counts) {
            total.fetch_add(std::mem::take(count), Relaxed);
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let short = match (self.needed_field, self.keys.separator) {
            (2, Some(b'\t')) => "no tab: the second field counts as empty".into(),
            (field, _) => format!("no field {field}, which counts as empty (see -t)"),
        };
        let mixed =
            "both tabs and spaces, and each ends a field; for tabs alone, give -t $'\\t'".into();
        let counts = self.totals.iter().map(|total| total.load(Relaxed)).zip([short, mixed]);
        counts
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{} had {what}", show_count(count, "line")))
    }
}
