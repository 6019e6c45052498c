//! A sorted stream of records that no merge is reading yet.

use std::collections::VecDeque;

use super::rules::{ReadMode, Rules};
use crate::io::Piece;
use crate::plan::Shape;
use crate::supply::Supply;

/// The length that the planner assumes for a supply.
const SUPPLY_BYTES: u64 = 1 << 30;

/// How a segment's bytes hold its records.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    /// One map's IFile records.
    Plain { map: u32 },
    /// One map's IFile records in the job's codec, whose decoder needs `state_bytes`.
    Compressed { map: u32, state_bytes: usize },
    /// The records of several maps, each with its rank.
    Run { is_compressed: bool },
}

impl Layout {
    /// The map that all records are of, or `None` for a run.
    pub fn map(self) -> Option<u32> {
        match self {
            Self::Plain { map } | Self::Compressed { map, .. } => Some(map),
            Self::Run { .. } => None,
        }
    }
}

/// A map output, or a run that a merge has written. A staged map output has been verified. One that
/// is read in one pass is verified when its last page is read.
pub(crate) struct Segment {
    pub layout: Layout,
    pub pieces: VecDeque<Piece>,
    /// The uncompressed length. For a compressed map output this is only the sender's claim, so
    /// nothing relies on it.
    pub raw_bytes: u64,
    /// The source of the bytes that follow `pieces`.
    pub supply: Option<Box<Supply>>,
}

impl Segment {
    pub fn new(layout: Layout, pieces: VecDeque<Piece>, raw_bytes: u64) -> Self {
        Self { layout, pieces, raw_bytes, supply: None }
    }

    pub fn supplied(map: u32, head: VecDeque<Piece>, supply: Supply) -> Self {
        Self { supply: Some(supply.into()), ..Self::new(Layout::Plain { map }, head, SUPPLY_BYTES) }
    }

    pub(super) fn reading(&self, rules: &Rules) -> ReadMode {
        let on_disk = !self.pieces.iter().all(Piece::is_in_memory);
        match self.layout {
            _ if self.supply.is_some() => ReadMode { on_disk, ..rules.supply_reading() },
            Layout::Plain { .. } => rules.map_reading(on_disk, false),
            Layout::Compressed { .. } => rules.map_reading(on_disk, true),
            Layout::Run { is_compressed } => rules.run_reading(on_disk, is_compressed),
        }
    }

    /// An upper bound on the length. For a pulled stream, `raw_bytes` is only a guess.
    pub(super) fn raw_bytes_max(&self) -> u64 {
        if let Some(Piece::Pulled(_)) = self.pieces.front() { u64::MAX } else { self.raw_bytes }
    }

    pub fn shape(&self, rules: &Rules) -> Shape {
        let mut shape = rules.shape(self.reading(rules), self.raw_bytes_max());
        (shape.raw_bytes, shape.is_supplied) = (self.raw_bytes, self.supply.is_some());
        if let Layout::Compressed { state_bytes, .. } = self.layout {
            shape.own.heap_bytes += state_bytes as u64;
        }
        for piece in &self.pieces {
            match piece {
                Piece::Page(bytes) => shape.resident_bytes += bytes.len() as u64,
                Piece::Stream(stream) => shape.socket_bytes += stream.socket_bytes,
                Piece::Pulled(pulled) => {
                    shape.own.heap_bytes += pulled.state_bytes;
                    shape.is_costly = true;
                }
                _ => {}
            }
        }
        shape.is_costly |= shape.socket_bytes > 0
            || matches!(self.layout, Layout::Compressed { .. })
            || self.reading(rules).is_rekeyed;
        if self.pieces.len() == 1 && !shape.on_disk && !shape.is_costly && !shape.is_supplied {
            // A segment of one page has no record to stitch.
            shape.own.heap_bytes -= self.raw_bytes.min(rules.stitch_bytes() as u64);
        }
        shape
    }
}
