//! The flags of `sort`, `merge` and `pack`. Those that GNU sort has mean the same here.

use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::format::line_keys::{KeySpec, LineKeys};
use crate::job::error::usage;
use crate::job::units::{self, MEMORY_BYTES_MIN};

/// The files, and the keys of their lines.
#[derive(Clone, Default, clap::Args)]
pub struct Reading {
    /// Text files; .gz, .zst and .bz2 files are decompressed; `-` or no file means standard input
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    pub files: Vec<PathBuf>,
    /// Sort by this key, given as `FIELD[.BYTE][bnr][,FIELD[.BYTE][bnr]]`; 2,2 is the second field; may be repeated
    #[arg(short, long = "key", value_name = "KEYDEF")]
    pub keys: Vec<KeySpec>,
    /// The byte that separates fields, instead of blanks
    #[arg(short = 't', long = "field-separator", value_name = "SEP", allow_hyphen_values = true, value_parser = separator())]
    pub separators: Vec<u8>,
    /// Order keys as numbers
    #[arg(short, long = "numeric-sort", alias = "numeric")]
    pub numeric: bool,
    /// Order keys from the greatest to the least
    #[arg(short, long)]
    pub reverse: bool,
    /// Lines end with NUL, not with a newline
    #[arg(short, long)]
    pub zero_terminated: bool,
    /// The first line of each file is a header, and not data
    #[arg(long)]
    pub header: bool,
    /// The number of the field that holds the value, for pack and for --reducer sum
    #[arg(long, value_name = "FIELD", alias = "value-field")]
    pub value: Option<NonZeroUsize>,
    /// Accepted and ignored, since equal keys always keep their order
    #[arg(short, long, hide = true)]
    pub stable: bool,
}

/// What `sort` and `merge` do.
#[derive(Clone, Default, clap::Args)]
pub struct Work {
    #[command(flatten)]
    pub reading: Reading,
    /// Keep only the first line of each key
    #[arg(short, long, conflicts_with = "reducer")]
    pub unique: bool,
    /// Write each key once, with the number of its lines (count) or the total of their --value field (sum)
    #[arg(long)]
    pub reducer: Option<Reducer>,
    /// Pass the sorted lines through this command; there is no shell, so a pipeline needs "sh -c '...'"
    #[arg(long, value_name = "COMMAND", conflicts_with = "reducer")]
    pub pipe: Option<String>,
    /// Write to this file instead of stdout; it is replaced only at the end, so it may be an input
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Reducer {
    Count,
    Sum,
}

impl Reading {
    pub(super) fn separator(&self) -> Result<Option<u8>> {
        match self.separators.split_first() {
            Some((first, rest)) if rest.iter().any(|other| other != first) => {
                Err(usage!("-t is given twice, with different separators"))
            }
            _ => Ok(self.separators.first().copied()),
        }
    }

    /// The `-k` options, or else `default`. `-n` and `-r` apply to those that have no letters.
    pub(super) fn line_keys(&self, default: KeySpec) -> Result<LineKeys> {
        let mut keys = if self.keys.is_empty() { vec![default] } else { self.keys.clone() };
        for key in keys.iter_mut().filter(|key| !key.has_letters()) {
            (key.is_numeric, key.is_reversed) = (self.numeric, self.reverse);
        }
        Ok(LineKeys { keys, separator: self.separator()? })
    }

    /// Like `line_keys`, for keys that will be printed. Such keys never start with the blanks
    /// between fields.
    pub(super) fn trimmed_keys(&self, default: KeySpec) -> Result<LineKeys> {
        let mut keys = self.line_keys(default)?;
        if keys.separator.is_none() && (!self.keys.is_empty() || default != KeySpec::LINE) {
            for key in &mut keys.keys {
                key.start.skips_blanks = true;
                key.end.iter_mut().for_each(|end| end.skips_blanks = true);
            }
        }
        Ok(keys)
    }
}

fn separator() -> impl TypedValueParser<Value = u8> {
    OsStringValueParser::new().try_map(|text| match text.as_bytes() {
        &[byte] => Ok(byte),
        b"\\0" => Ok(0),
        b"\\t" => Err("expected one byte; for a tab, write -t $'\\t'"),
        b"" => Err("expected one byte; for an equals sign, write -t ="),
        _ => Err("expected one byte"),
    })
}

/// Parses `-S`: KiB unless it has a unit, or a percentage of the RAM. A size below the minimum
/// budget is raised to that minimum.
pub fn buffer_size(text: &str) -> Result<u64, String> {
    let bytes = match (text.parse::<u64>(), text.strip_suffix('%').map(str::parse::<u64>)) {
        (Ok(kib), _) => kib.saturating_mul(1024),
        (_, Some(Ok(percent))) => {
            let machine = nix::sys::sysinfo::sysinfo().map_err(|error| error.to_string())?;
            (machine.ram_total() / 100).saturating_mul(percent)
        }
        _ => units::size(text)?,
    };
    Ok(bytes.max(MEMORY_BYTES_MIN))
}

/// If `flag` is one of GNU sort's that we do not have, says so.
pub fn unsupported_flag(flag: &str) -> Option<String> {
    const FLAGS: [(&str, &str, &str); 21] = [
        ("-b", "--ignore-leading-blanks", "; put b on a key instead, as in -k2b,2"),
        ("-c", "--check", "; `ringmerge merge FILE > /dev/null` checks the order"),
        ("-C", "--check", ""),
        ("-d", "--dictionary-order", ""),
        ("-f", "--ignore-case", ""),
        ("-g", "--general-numeric-sort", "; -n orders numbers that have no exponent"),
        ("-h", "--human-numeric-sort", "; for help, use --help"),
        ("-i", "--ignore-nonprinting", ""),
        ("-m", "--merge", "; use `ringmerge merge`"),
        ("-M", "--month-sort", ""),
        ("-R", "--random-sort", ""),
        ("-V", "--version-sort", ""),
        ("-y", "", ""),
        ("", "--batch-size", "; use --merge-factor"),
        ("", "--compress-program", ""),
        ("", "--debug", ""),
        ("", "--files0-from", ""),
        ("", "--parallel", "; use --threads"),
        ("", "--random-source", ""),
        ("", "--sort", ""),
        ("", "--version", "; use `ringmerge --version`"),
    ];
    let (short, long, hint) =
        FLAGS.iter().find(|(short, long, _)| [*short, *long].contains(&flag))?;
    let names = Vec::from_iter([*short, *long].into_iter().filter(|name| !name.is_empty()));
    Some(format!("GNU sort's {} is not supported{hint}", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_size_is_in_kib_unless_it_has_a_unit() {
        let sizes = ["65536", "67108864b", "65536K", "64M", "1M"]
            .map(|text| buffer_size(text).unwrap() >> 20);
        assert_eq!(sizes, [64, 64, 64, 64, 16]);
        assert_eq!(buffer_size("50%").unwrap(), 2 * buffer_size("25%").unwrap());
        assert!(buffer_size("much").is_err());
    }
}
