//! Moves a stream's resident pages to scratch, unchanged.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Piece, Spool};
use crate::error::Result;

/// Finds the last consecutive resident pieces, stopping once they add up to `bytes`. Returns their
/// indices and their total size.
pub(crate) fn last_resident(pieces: &VecDeque<Piece>, bytes: u64) -> (Range<usize>, u64) {
    let is_resident = |piece: &Piece| matches!(piece, Piece::Page(_));
    let end = pieces.iter().rposition(is_resident).map_or(0, |last| last + 1);
    let (mut start, mut found_bytes) = (end, 0);
    while found_bytes < bytes && start > 0 && is_resident(&pieces[start - 1]) {
        start -= 1;
        found_bytes += pieces[start].len();
    }
    (start..end, found_bytes)
}

/// Writes the [`last_resident`] pieces through `spool`, and frees each as it goes.
pub(crate) async fn evict(
    pieces: &mut VecDeque<Piece>,
    bytes: u64,
    mut spool: Spool,
) -> Result<()> {
    let (leaving, _) = last_resident(pieces, bytes);
    let behind = pieces.split_off(leaving.end);
    // Pages may be shared with other segments, so the evicted bytes are copied, not moved.
    for piece in pieces.split_off(leaving.start) {
        let Piece::Page(page) = piece else { unreachable!("it is resident") };
        spool.write(&page).await?;
    }
    pieces.extend(spool.finish().await?.into_iter().chain(behind));
    Ok(())
}
