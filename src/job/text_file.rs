//! Reads small files whole.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const SETTINGS_BYTES_MAX: u64 = 1 << 30;

pub fn read_bounded(path: &Path, bytes_max: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(bytes_max) as usize + 1);
    file.take(bytes_max + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= bytes_max, "it is larger than {bytes_max} bytes");
    Ok(bytes)
}

/// Reads a settings file: UTF-8, or what its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bounded(path, SETTINGS_BYTES_MAX)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    (!malformed).then(|| text.into_owned()).context("it is not UTF-8 text; save it as UTF-8")
}
