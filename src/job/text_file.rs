//! Opens files of text.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Opens `path` for reading. A file with a byte-order mark is decoded to UTF-8; any other is read
/// unchanged.
pub fn open(path: &Path) -> io::Result<impl BufRead + use<>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(BufReader::new(decoder.utf8_passthru(true).strip_bom(true).build(File::open(path)?)))
}
