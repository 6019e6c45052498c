//! `ringmerge pack`: turns `key<TAB>value` lines into a job directory.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ringmerge::format::{Codec, Writable};
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::{self, NewJob, Packed, Packer, units};

use crate::exit::AfterCommit;
use crate::{progress, stdio};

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
    let mut packer = Packer::new(&job, args.partitions, args.memory);
    let bar = progress::bytes_bar("packing", None);
    for path in &args.files {
        let mut pack = || {
            let input: Box<dyn Read> = if path == Path::new("-") {
                Box::new(io::stdin())
            } else {
                Box::new(File::open(path)?)
            };
            packer.add_lines(bar.wrap_read(input))
        };
        pack().with_context(|| format!("packing {}", path.display()))?;
    }
    drop(bar);

    let Packed { maps, totals, keys_alone } = packer.finish()?;
    job.finish(maps, totals)?;
    if keys_alone > 0 {
        let lines = units::show_count(keys_alone, "line");
        crate::exit::warn(format_args!(
            "{lines} had no tab: the whole line is the key, and its value is empty"
        ));
    }
    let summary = job::summary(maps, args.partitions, totals);
    writeln!(stdio::stdout(), "{}: {summary}", args.out.display())
        .context(Stdout)
        .context(AfterCommit)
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
