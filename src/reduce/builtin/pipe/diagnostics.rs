//! Makes events of a Streaming reducer's stderr.

use std::collections::VecDeque;

use super::PipeEvent;
use super::lines::LineHandler;
use crate::reduce::builtin::ReducerError;

/// A longer line of stderr is truncated.
const LINE_BYTES_MAX: usize = 16 << 10;
const TAIL_LINES: usize = 10;
/// The most memory for the kept lines. Replacing invalid UTF-8 can triple a line's length.
pub const MEMORY_BYTES: usize = (TAIL_LINES + 2) * 3 * LINE_BYTES_MAX;

/// Turns each line of stderr into a [`PipeEvent`], and keeps the last few for an error message.
pub struct Diagnostics<'a, F> {
    prefix: &'a str,
    pub on_event: F,
    line: Vec<u8>,
    pub tail: VecDeque<String>,
}

impl<'a, F> Diagnostics<'a, F> {
    pub fn new(prefix: &'a str, on_event: F) -> Self {
        Self { prefix, on_event, line: Vec::new(), tail: VecDeque::new() }
    }
}

impl<F: FnMut(PipeEvent<'_>)> LineHandler for Diagnostics<'_, F> {
    fn piece(&mut self, bytes: &[u8]) -> Result<usize, ReducerError> {
        self.line.extend(bytes.iter().take(LINE_BYTES_MAX - self.line.len()));
        Ok(0)
    }

    fn end(&mut self, bytes: &[u8]) -> Result<(), ReducerError> {
        self.piece(bytes)?;
        let line = String::from_utf8_lossy(&self.line);
        if let Some(event) = line.strip_prefix(self.prefix).and_then(parse_report) {
            (self.on_event)(event);
        } else {
            (self.on_event)(PipeEvent::Log(&line));
            if self.tail.len() == TAIL_LINES {
                self.tail.pop_front();
            }
            self.tail.push_back(line.into_owned());
        }
        self.line.clear();
        Ok(())
    }
}

fn parse_report(report: &str) -> Option<PipeEvent<'_>> {
    if let Some(status) = report.strip_prefix("status:") {
        return Some(PipeEvent::Status(status.trim_ascii()));
    }
    // Java's `split` drops empty fields at the end.
    let fields = report.strip_prefix("counter:")?.trim_ascii().trim_end_matches(',');
    let (group, rest) = fields.split_once(',')?;
    let (name, amount) = rest.split_once(',')?;
    Some(PipeEvent::Counter { group, name, amount: amount.parse().ok()? })
}
