//! `ringmerge pack`: turns `key<TAB>value` lines into a job directory.
//!
//! Invariant: maps are numbered in input order and sorted stably, so a reduce sees each key's
//! values in the order of their lines. Bytes are kept as they are, as in Hadoop's `Text`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};
use ringmerge::format::{Codec, Writable};
use ringmerge::job::digest::Totals;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::units;
use ringmerge::job::{self, NewJob, SortBuffer};

use crate::exit::AfterCommit;
use crate::progress;

#[derive(clap::Args)]
pub struct Args {
    /// Files of key<TAB>value lines; `-` is standard input, which is also the default
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    files: Vec<PathBuf>,
    /// The job directory to write; it must be empty or absent
    #[arg(long, alias = "output", value_name = "DIR", value_parser = units::local_dir())]
    out: PathBuf,
    /// Partitions, among which keys are dealt by Hadoop's hash
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = job::partition_count())]
    partitions: u32,
    /// none, zlib, gzip, bzip2, snappy, lz4 or zstd
    #[arg(long, default_value = "none")]
    codec: Codec,
    /// Memory for sorting; a line may take an eighth of it
    #[arg(long, value_name = "SIZE", default_value = "128m", value_parser = units::memory)]
    memory: u64,
}

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    for path in &args.files {
        check_input(path)?;
    }
    let types = (Writable::Text, Writable::Text);
    let job = NewJob::create(&args.out, types, args.codec, args.partitions, interrupt)?;
    let line_bytes_max = (args.memory / 8).min(1 << 30);
    let mut packer = Packer {
        buffer: job.sort_buffer(),
        // The line, its serialized copy and its place in the buffer take the rest.
        buffer_bytes_max: args.memory - 3 * line_bytes_max,
        job: &job,
        partitions: args.partitions,
        record: Vec::new(),
        maps: 0,
        totals: Totals::default(),
        keys_alone: 0,
    };
    let bar = progress::bytes_bar("packing", None);
    for path in &args.files {
        let mut pack = || {
            let input: Box<dyn Read> = if path == Path::new("-") {
                Box::new(io::stdin())
            } else {
                Box::new(File::open(path)?)
            };
            for_each_line(bar.wrap_read(input), line_bytes_max as usize, |line| packer.add(line))
        };
        pack().with_context(|| format!("packing {}", path.display()))?;
    }
    drop(bar);
    packer.spill()?;

    let Packer { maps, totals, keys_alone, .. } = packer;
    job.finish(maps, totals)?;
    if keys_alone > 0 {
        let lines = units::show_count(keys_alone, "line");
        crate::exit::warn(format_args!(
            "{lines} had no tab: the whole line is the key, and its value is empty"
        ));
    }
    let summary = job::summary(maps, args.partitions, totals);
    writeln!(io::stdout(), "{}: {summary}", args.out.display()).context(Stdout).context(AfterCommit)
}

fn check_input(path: &Path) -> Result<()> {
    let name = path.display();
    if path == Path::new("-") {
        if io::stdin().is_terminal() {
            return Err(usage!("name the files to pack, or pipe lines in"));
        }
    } else if path.metadata().map_err(|error| usage!("{name}: {error}"))?.is_dir() {
        return Err(usage!("{name} is a directory; name the files in it"));
    }
    // Hadoop would decompress such a file, so packing its bytes as lines would surprise.
    let is_used =
        |codec: &Codec| *codec != Codec::None && name.to_string().ends_with(codec.suffix());
    if let Some(codec) = Codec::ALL.into_iter().find(is_used) {
        return Err(usage!(
            "{name} is named as a {codec} file; decompress it and pipe the lines in"
        ));
    }
    Ok(())
}

struct Packer<'a> {
    job: &'a NewJob,
    partitions: u32,
    buffer: SortBuffer,
    buffer_bytes_max: u64,
    record: Vec<u8>,
    maps: usize,
    totals: Totals,
    /// Lines without a tab.
    keys_alone: u64,
}

impl Packer<'_> {
    fn add(&mut self, line: &[u8]) -> Result<()> {
        let (key, value) = match memchr::memchr(b'\t', line) {
            Some(tab) => (&line[..tab], &line[tab + 1..]),
            None => {
                self.keys_alone += 1;
                (line, &[][..])
            }
        };
        self.record.clear();
        Writable::Text.serialize(key, &mut self.record);
        let key_bytes = self.record.len();
        Writable::Text.serialize(value, &mut self.record);
        let partition = job::text_partition(key, self.partitions);
        let (key, value) = self.record.split_at(key_bytes);
        self.totals.add(&[self.buffer.push(partition, key, value)]);
        if self.buffer.held_bytes() >= self.buffer_bytes_max {
            self.spill()?;
        }
        Ok(())
    }

    /// Writes the buffer as the next map. Even an empty input makes one map.
    fn spill(&mut self) -> Result<()> {
        if self.buffer.record_bytes() > 0 || self.maps == 0 {
            self.job.write_map(self.maps, &mut self.buffer)?;
            self.maps += 1;
            // A used buffer would keep the peak of its records beside the peak of its entries.
            self.buffer = self.job.sort_buffer();
        }
        Ok(())
    }
}

/// Calls `each` with every line that is not blank. Lines end at LF, CR or both, as in Hadoop.
fn for_each_line(
    mut input: impl Read,
    line_bytes_max: usize,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut start = Vec::new();
    input.by_ref().take(3).read_to_end(&mut start)?;
    let start = match Encoding::for_bom(&start) {
        Some((encoding, _)) if encoding != UTF_8 => {
            bail!(
                "it is {}; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`",
                encoding.name()
            )
        }
        Some((_, mark_bytes)) => &start[mark_bytes..],
        None => &start,
    };
    let mut input = BufReader::with_capacity(256 << 10, start.chain(input).chain(&b"\n"[..]));
    let mut line = Vec::new();
    let mut offset = 0;
    loop {
        let block = input.fill_buf()?;
        if block.is_empty() {
            return Ok(());
        }
        let end = memchr::memchr2(b'\n', b'\r', block);
        let piece = &block[..end.unwrap_or(block.len())];
        if line.len() + piece.len() > line_bytes_max {
            let limit = units::show_bytes(line_bytes_max as u64);
            bail!(
                "the line at byte {} is longer than {limit}; raise --memory",
                offset - line.len()
            );
        }
        line.extend_from_slice(piece);
        let consumed = piece.len() + usize::from(end.is_some());
        input.consume(consumed);
        offset += consumed;
        if end.is_some() {
            if !line.trim_ascii().is_empty() {
                each(&line)?;
            }
            line.clear();
        }
    }
}
