//! Opens files of text.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Gives UTF-8 if the file has a byte-order mark, and otherwise its bytes as they are.
pub fn open(path: &Path) -> io::Result<impl BufRead + use<>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(BufReader::new(decoder.utf8_passthru(true).strip_bom(true).build(File::open(path)?)))
}
