//! Reads one segment of a map output from end to end, trusting nothing.
//!
//! A reduce of one input could do this, but takes five times the CPU for each small segment. The
//! two share `ifile::parse_header` and the decoders.
//!
//! Invariant: the checksum is verified before any record is looked at, and memory grows only with
//! bytes that are really there, up to `RECORD_BYTES_MAX`.

use std::cmp::Ordering::Greater;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Take};

use anyhow::{Context, Result, bail, ensure};

use crate::format::ifile::{self, Parsed};
use crate::format::{Codec, DecodeReader, IndexEntry, Writable, quote};
use crate::job::{Comparator, RecordFormat};

const CHECKSUM_BYTES: u64 = 4;
const RECORD_BYTES_MAX: usize = 1 << 30;

/// The segment without its checksum.
fn stored(mut file: &File, entry: IndexEntry) -> Result<BufReader<Take<&File>>> {
    let bytes =
        entry.stored_bytes.checked_sub(CHECKSUM_BYTES).context("it is too short for a checksum")?;
    file.seek(SeekFrom::Start(entry.offset))?;
    Ok(BufReader::with_capacity(bytes.clamp(1, 256 << 10) as usize, file.take(bytes)))
}

pub fn verify_checksum(mut file: &File, entry: IndexEntry) -> Result<()> {
    let (length, end) = (file.metadata()?.len(), entry.offset + entry.stored_bytes);
    ensure!(
        end <= length,
        "file.out is truncated: it has {length} bytes, and its index needs {end}"
    );
    let mut reader = stored(file, entry)?;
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

/// Gives each serialized key and value to `each`, checking lengths and order. Returns their count.
pub fn read_records(
    file: &File,
    entry: IndexEntry,
    format: &RecordFormat,
    mut each: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<u64> {
    let RecordFormat { codec, key: key_type, .. } = *format;
    ensure!(
        codec != Codec::None || entry.stored_bytes == entry.raw_bytes + CHECKSUM_BYTES,
        "it is compressed, but the settings say that it is not; check --codec"
    );
    let mut stored = stored(file, entry)?;
    let state_bytes = codec.state_bytes(stored.fill_buf()?);
    let mut plain = DecodeReader::new(stored, codec, format.codec_buffer_bytes, state_bytes)?
        .take(entry.raw_bytes);

    let (mut record, mut previous_key) = (Vec::new(), Vec::new());
    let mut records = 0;
    while let Some(key_bytes) = next_record(&mut plain, &mut record)? {
        let (key, value) = record.split_at(key_bytes);
        ensure!(
            key_type.payload(key).is_some(),
            "{} is not a valid {key_type} key; check --key-type",
            quote(key)
        );
        // `KeyFieldBasedComparator` is not a total order, so even Hadoop's own sort can leave keys
        // out of order.
        let Comparator { order, by_fields } = &format.sort;
        if records > 0 && !by_fields && order.compare(&previous_key, key) == Some(Greater) {
            let [first, second] = [&previous_key, key].map(|key| show_key(key_type, key));
            bail!("it is not sorted: {first} comes before {second}");
        }
        each(key, value)?;
        key.clone_into(&mut previous_key);
        records += 1;
    }
    ensure!(
        plain.limit() == 0 && plain.into_inner().fill_buf()?.is_empty(),
        "its records do not end where its index says"
    );
    Ok(records)
}

/// Fills `record` with a key and a value and returns the key's length, or `None` at the end marker.
fn next_record(plain: &mut Take<impl BufRead>, record: &mut Vec<u8>) -> Result<Option<usize>> {
    const CUT_SHORT: &str = "its records run past the length that its index gives";
    record.clear();
    let header = loop {
        match ifile::parse_header(record)? {
            Parsed::Record(header) => break header,
            Parsed::End { .. } => return Ok(None),
            Parsed::Incomplete => record.push(*plain.fill_buf()?.first().context(CUT_SHORT)?),
        }
        plain.consume(1);
    };
    let bytes = header.key_bytes + header.value_bytes;
    ensure!(bytes as u64 <= plain.limit(), CUT_SHORT);
    ensure!(bytes <= RECORD_BYTES_MAX, "a record of {bytes} bytes is too large to inspect");
    record.clear();
    ensure!(plain.take(bytes as u64).read_to_end(record)? == bytes, CUT_SHORT);
    Ok(Some(header.key_bytes))
}

fn show_key(key_type: Writable, key: &[u8]) -> String {
    let mut printed = Vec::new();
    quote(key_type.print(key, &mut printed).map_or(key, |()| &printed))
}
