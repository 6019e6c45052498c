//! Verifies one segment of a map output for `inspect`.
//!
//! Records are read by the engine, as a reduce of one input, so `inspect` and `reduce` agree on
//! what is damaged.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::format::IndexEntry;
use crate::job::RecordFormat;
use crate::{Damage, Error, Job, Node, NodeBuilder, OnePass, Record, Source};

const CHECKSUM_BYTES: u64 = 4;

/// Needs no settings, so it works on records of any type.
pub fn verify_checksum(mut file: &File, entry: IndexEntry) -> Result<()> {
    let (length, end) = (file.metadata()?.len(), entry.offset + entry.stored_bytes);
    ensure!(
        end <= length,
        "file.out is truncated: it has {length} bytes, and its index needs {end}"
    );
    let bytes =
        entry.stored_bytes.checked_sub(CHECKSUM_BYTES).context("it is too short for a checksum")?;
    file.seek(SeekFrom::Start(entry.offset))?;
    let mut reader = BufReader::with_capacity(bytes.clamp(1, 256 << 10) as usize, file.take(bytes));
    let mut checksum = crc32fast::Hasher::new();
    while let block @ [_, ..] = reader.fill_buf()? {
        checksum.update(block);
        let bytes = block.len();
        reader.consume(bytes);
    }
    let mut expected = [0; CHECKSUM_BYTES as usize];
    file.read_exact(&mut expected)?;
    ensure!(checksum.finalize().to_be_bytes() == expected, "the checksum does not match");
    Ok(())
}

/// Reads the records of a job's segments, one segment at a time.
pub struct SegmentReader {
    node: Node,
    job: Job,
}

impl SegmentReader {
    pub fn new(format: &RecordFormat) -> Result<Self> {
        // One input needs no fan-in, so its keys can be far longer than a reduce allows by default.
        let key_bytes = (NodeBuilder::default_memory() / 1024).max(64 << 10);
        let node = Node::builder().without_fetchers().scratch_limit(0).max_key_bytes(key_bytes);
        Ok(Self { node: node.start()?, job: format.job().one_pass(OnePass::Auto) })
    }

    /// Gives each record to `each`, checking lengths and order. Returns their count.
    pub fn read(
        &self,
        path: &Path,
        entry: IndexEntry,
        mut each: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<u64> {
        let (inputs, mut groups) = self.node.reduce(&self.job, 1)?;
        inputs.add(0, Source::file_range(path, entry))?;
        let mut records = 0;
        while let Some(record) = groups.next_record().map_err(explain)? {
            each(record)?;
            records += 1;
        }
        Ok(records)
    }
}

/// Words an error without the input's number, which is always 0, and names the flag to check.
fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Damaged { damage: damage @ (Damage::Lengths { .. } | Damage::Codec(_)), .. } => {
            anyhow!("{damage} (see --codec)")
        }
        Error::Malformed { problem, .. } => anyhow!("{problem} (see --codec)"),
        Error::WrongKeyType { key, expected, .. } => {
            anyhow!("{key} is not a serialized {expected}; check --key-type")
        }
        Error::Unsorted { previous, key, .. } => {
            anyhow!("it is not sorted: {previous} comes before {key}")
        }
        Error::KeyTooLarge { size_bytes, .. } | Error::RecordTooLarge { size_bytes, .. } => {
            anyhow!("a record of {size_bytes} bytes or more is too large to inspect")
        }
        error => error.into(),
    }
}
