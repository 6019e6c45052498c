//! Decides what a command on lines does, and how its memory is divided. Every wrong flag is refused
//! here.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::encoder::{Form, LineEncoder, Value};
use super::flags::{Reading, Reducer, Work};
use super::input::{InputFile, Opening, codec_of};
use super::reader::{Dialect, Readers};
use super::stash::Stash;
use crate::format::line_keys::KeySpec;
use crate::format::{Codec, Writable};
use crate::job::error::usage;
use crate::job::runner::{OUTPUT_BYTES_FREE, Observer, Resources, start_node};
use crate::job::units::{MEMORY_BYTES_MIN, MIB, show_bytes};
use crate::reduce::builtin::{Pipe, Sum};
use crate::reduce::output::{Format, PartFile};
use crate::{Job, Node, Order};

/// What a thread that reads for a sort holds besides a decoder: its buffers, its key and its stack.
const READER_BYTES: u64 = 768 << 10;

/// The most that buffers may exceed the memory limit by: the 32 MiB that the process may use beyond
/// its budget, less the program itself.
const OUTSIDE_BYTES_MAX: u64 = 26 * MIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Sort,
    Merge,
}

pub struct SortPlan {
    pub(super) verb: Verb,
    pub(super) inputs: Vec<Arc<InputFile>>,
    pub(super) form: Arc<Form>,
    pub(super) dialect: Dialect,
    pub(super) has_header: bool,
    pub(super) is_unique: bool,
    pub(super) pipe: Option<Pipe>,
    /// `None` is stdout.
    pub(super) output: Option<PathBuf>,
    /// Only its codec matters.
    pub(super) format: Format,
    pub(super) resources: Resources,
}

impl SortPlan {
    pub fn new(verb: Verb, work: &Work, resources: Resources) -> Result<Self> {
        let Work { reading, reducer, .. } = work;
        if reading.value.is_some() && *reducer != Some(Reducer::Sum) {
            return Err(usage!("--value is only for --reducer sum"));
        }
        let form = match reducer {
            None => Form { keys: reading.line_keys(KeySpec::LINE)?, value: Value::Line },
            Some(Reducer::Count) => {
                Form { keys: reading.trimmed_keys(KeySpec::LINE)?, value: Value::One }
            }
            Some(Reducer::Sum) => sum_form(reading)?,
        };
        let pipe =
            |command| Pipe::new(command, Writable::Text, Writable::Text, &Default::default());
        let codec = work.output.as_deref().map_or(Ok(Codec::None), codec_of)?;
        Ok(Self {
            is_unique: work.unique,
            pipe: work
                .pipe
                .as_deref()
                .map(pipe)
                .transpose()
                .map_err(|error| usage!("--pipe: {error}"))?,
            output: work.output.clone(),
            format: Format::text(Writable::Null, Writable::Null, codec),
            ..Self::plain(verb, reading, form, resources)?
        })
    }

    /// A plan that leaves the output to its caller.
    pub(super) fn plain(
        verb: Verb,
        reading: &Reading,
        form: Form,
        resources: Resources,
    ) -> Result<Self> {
        let terminator = if reading.zero_terminated { 0 } else { b'\n' };
        Ok(Self {
            verb,
            inputs: InputFile::all(&reading.files)?,
            dialect: Dialect { terminator, is_lenient: !matches!(form.value, Value::Line) },
            form: Arc::new(form),
            has_header: reading.header,
            is_unique: false,
            pipe: None,
            output: None,
            format: Format::text(Writable::Null, Writable::Null, Codec::None),
            resources,
        })
    }

    pub fn prints(&self) -> bool {
        self.output.is_none()
    }

    pub fn reads_terminal(&self) -> bool {
        self.inputs.iter().any(|input| input.is_terminal())
    }

    pub fn start_node(&self) -> Result<Node> {
        let memory_bytes = self.resources.memory_bytes();
        // A plain sort's long line is covered by the node's reserve for long records. `merge` and
        // `pack` need memory of their own for it.
        let has_own_long_line =
            self.verb == Verb::Merge || matches!(self.form.value, Value::Packed(_));
        let outside_bytes = self.stash_bytes()
            + u64::from(has_own_long_line) * memory_bytes / 8
            + u64::from(self.verb == Verb::Sort)
                * self.reading_threads() as u64
                * self.reader_bytes()
            + (self.format.memory_bytes() + PartFile::MEMORY_BYTES) as u64
            + self.compressing_bytes();
        let engine_bytes =
            memory_bytes.saturating_sub(outside_bytes.saturating_sub(OUTPUT_BYTES_FREE));
        let engine_bytes = engine_bytes.max(MEMORY_BYTES_MIN).max(memory_bytes / 3);
        if outside_bytes > memory_bytes - engine_bytes + OUTSIDE_BYTES_MAX {
            return Err(usage!("{}", self.decoder_too_large()));
        }
        start_node(self.resources.builder(engine_bytes).partitions_at_once(1).without_fetchers())
    }

    pub(super) fn decoder_too_large(&self) -> String {
        let input = self
            .inputs
            .iter()
            .max_by_key(|input| input.decoder_bytes(false))
            .expect("there is an input");
        let needed_bytes = input.decoder_bytes(false);
        let enough_mib = (2 * needed_bytes + MEMORY_BYTES_MIN).div_ceil(MIB);
        format!(
            "{}: decompressing it takes {}; give --memory {enough_mib}m or more",
            input.name,
            show_bytes(needed_bytes)
        )
    }

    /// The memory that the output may use to compress on other cores.
    pub(super) fn compressing_bytes(&self) -> u64 {
        let wanted_bytes = (self.resources.threads() + 1) * self.format.task_bytes();
        (wanted_bytes as u64).min((self.resources.memory_bytes() - MEMORY_BYTES_MIN) / 8)
    }

    /// How many threads read for a sort. Plain lines need fewer, because reading them is quick
    /// compared with sorting them. Decompressing and extracting keys are not quick.
    pub(super) fn reading_threads(&self) -> usize {
        let is_quick =
            self.form.is_plain() && self.inputs.iter().all(|input| input.codec == Codec::None);
        let wanted = self.resources.threads().div_ceil(if is_quick { 2 } else { 1 });
        wanted
            .min((self.resources.memory_bytes() / 16 / self.reader_bytes()) as usize)
            .clamp(1, 256)
    }

    fn reader_bytes(&self) -> u64 {
        READER_BYTES + self.inputs.iter().map(|input| input.decoder_bytes(true)).fold(0, u64::max)
    }

    fn stash_bytes(&self) -> u64 {
        (self.resources.memory_bytes() / 16).max(2 * MIB)
    }

    pub(super) fn readers(&self, node: &Node, observer: Arc<dyn Observer>) -> Arc<Readers> {
        let is_sort = self.verb == Verb::Sort;
        let decoders_bytes: u64 = self.inputs.iter().map(|input| input.decoder_bytes(true)).sum();
        let open_files = if is_sort { self.reading_threads() } else { self.inputs.len() };
        let opening = Opening {
            keeps_files_open: open_files <= crate::node::descriptors(),
            has_ample_memory: is_sort || decoders_bytes <= self.resources.memory_bytes() / 4,
        };
        Arc::new(Readers {
            dialect: self.dialect,
            opening,
            buffer_bytes: if is_sort { 256 << 10 } else { 64 << 10 },
            line_bytes_max: node.snapshot().settings.max_record_bytes as usize,
            long_line: Default::default(),
            observer,
        })
    }

    pub(super) fn encoder(&self, node: &Node) -> LineEncoder {
        let dir = node.snapshot().settings.scratch_dirs.into_iter().next();
        let stash = Stash::new(self.stash_bytes(), dir, node.scratch());
        LineEncoder::new(Arc::clone(&self.form), Arc::new(stash))
    }

    /// The reducer that adds up each key's values, and the type of those values.
    pub(super) fn sum(&self) -> Option<(Sum, Writable)> {
        let value = match self.form.value {
            Value::One => Writable::VLong,
            Value::Field(_) => Writable::Text,
            Value::Line | Value::Packed(_) => return None,
        };
        Some((Sum::new(None, value).expect("both types have sums"), value))
    }

    pub(super) fn job(&self, order: Order) -> Job {
        let job = self.resources.tune(Job::new(order));
        match self.sum() {
            Some((sum, _)) => job.combiner(move |records, out| sum.combine(records, out)),
            None if self.is_unique => job.combiner(|records, out| {
                out.emit(records[0].key, records[0].value);
                Ok::<_, std::convert::Infallible>(())
            }),
            None => job,
        }
    }
}

/// By default the key is the first field, and the value the field after the keys.
fn sum_form(reading: &Reading) -> Result<Form> {
    let keys = reading.trimmed_keys(KeySpec::field(1))?;
    let value = reading.value.map(usize::from);
    let has_value =
        |key: &&KeySpec| key.end.is_none() && value.is_none_or(|value| key.start.field <= value);
    if let Some(key) = keys.keys.iter().find(has_value) {
        let field = key.start.field;
        return Err(usage!(
            "-k{field} runs to the end of the line, so the key would include the field to sum; for one field, write -k{field},{field}"
        ));
    }
    let last_field =
        keys.keys.iter().filter_map(|key| key.end).map(|end| end.field).fold(0, usize::max);
    Ok(Form { keys, value: Value::Field(value.unwrap_or(last_field + 1)) })
}
