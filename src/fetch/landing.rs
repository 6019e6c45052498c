//! Receives one map output: decides where it goes, and takes its checksum while it is in cache.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use crc32fast::Hasher;

use super::one_pass::CODEC_HEAD_BYTES;
use super::{Arrival, Intake};
use crate::error::{Damage, Error, Result};
use crate::format::{CIPHER_PREFIX_BYTES, Codec, Decoder, IndexEntry, KeyStream, ifile};
use crate::io::{FileRange, Keep, Piece, Spool};
use crate::memory::Page;
use crate::merge::{Layout, Segment};
use crate::report::{Meter, Wait};

pub(super) const CHECKSUM_BYTES: u64 = 4;

/// Unverified lengths are capped at this, so that their sums never overflow.
pub(super) const LENGTH_BYTES_MAX: u64 = 1 << 44;

/// A compressed map output up to this size is kept decoded, which takes less memory than its
/// decoder would.
pub(super) const DECODED_BYTES_MAX: u64 = 64 << 10;

/// Why a map output was not taken.
pub(super) enum Refusal {
    /// Another copy may be good.
    Damaged(Damage),
    Fatal(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Refusal {
    /// The error for a source that has no other copy.
    pub fn into_error(self, map: u32, from: impl ToString) -> Error {
        match self {
            Self::Damaged(damage) => Error::Damaged { map, from: from.to_string(), damage },
            Self::Fatal(error) => error,
        }
    }
}

/// How long a map's segment is said to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    /// Hadoop's `partLength`: as it is stored, checksum included.
    pub stored_bytes: u64,
    /// Hadoop's `rawLength`: the records and the end marker, before compression.
    pub raw_bytes: u64,
}

impl From<IndexEntry> for Lengths {
    fn from(IndexEntry { stored_bytes, raw_bytes, .. }: IndexEntry) -> Self {
        Self { stored_bytes, raw_bytes }
    }
}

impl Lengths {
    /// The lengths of an encrypted segment without its cipher prefix.
    pub(super) fn without_prefix(self) -> Result<Self, Refusal> {
        let less =
            |bytes: u64| bytes.checked_sub(CIPHER_PREFIX_BYTES as u64).ok_or_else(|| self.damage());
        Ok(Self { stored_bytes: less(self.stored_bytes)?, raw_bytes: less(self.raw_bytes)? })
    }

    /// The length of the body: the stored bytes before the checksum.
    pub(super) fn body_bytes(self, codec: Codec) -> Result<u64, Refusal> {
        let body_bytes = self.stored_bytes.checked_sub(CHECKSUM_BYTES).filter(|&bytes| bytes > 0);
        body_bytes
            .filter(|&bytes| codec != Codec::None || bytes == self.raw_bytes)
            .ok_or_else(|| self.damage())
    }

    fn damage(self) -> Refusal {
        Refusal::Damaged(Damage::Lengths {
            stored_bytes: self.stored_bytes,
            raw_bytes: self.raw_bytes,
        })
    }

    /// Makes the arrival for a body that is held in `pieces` and starts with `head`.
    pub(super) fn arrival(
        self,
        map: u32,
        codec: Codec,
        head: &[u8],
        pieces: VecDeque<Piece>,
    ) -> Arrival {
        let layout = match codec {
            Codec::None => Layout::Plain { map },
            _ => Layout::Compressed { map, state_bytes: codec.state_bytes(head) },
        };
        // No checksum covers the raw length, and the planner adds these up.
        let raw_bytes =
            self.raw_bytes.min(self.stored_bytes.saturating_mul(1 << 16)).min(LENGTH_BYTES_MAX);
        let segment = (!pieces.is_empty()).then_some(Segment::new(layout, pieces, raw_bytes));
        Arrival { map, segment, sizes: Some((self.stored_bytes, raw_bytes)), route: None }
    }
}

pub(super) struct Landing {
    map: u32,
    /// The page being filled. A full page stays here until more bytes come.
    page: Option<Page>,
    /// How much of `page` is in `page_hasher`. The page's checksum is reused if the page goes to
    /// scratch.
    hashed_bytes: usize,
    page_hasher: Hasher,
    /// The checksum of the pages before `page`.
    hasher: Hasher,
    /// The start of the body, saved when its first page goes to the spool.
    head: Option<Vec<u8>>,
    /// Decrypts the body and then its checksum.
    key_stream: Option<KeyStream>,
    spool: Spool,
    meter: Meter,
    intake: Arc<Intake>,
}

impl Landing {
    /// Starts to receive a body of known length. Unless the body fits one page or may be spilled as
    /// it is, this first waits until there is room for all of it. So a waiting task holds no part
    /// of a body, whose memory another task could be waiting for.
    pub async fn sized(intake: Arc<Intake>, map: u32, body_bytes: u64, meter: &Meter) -> Self {
        let pages =
            body_bytes.div_ceil(intake.rules.limits.page_bytes - Page::TRAILER_BYTES as u64);
        let reserved = if pages > 1 && !intake.policy.spills_as_it_is(pages, &intake.account.room())
        {
            let room =
                intake.account.data(pages, |room| !intake.policy.spills_as_it_is(pages, room));
            meter.wait(Wait::Pages, room).await
        } else {
            None
        };
        let keep = reserved.map_or_else(|| Keep::WhileRoom(intake.account.clone()), Keep::Reserved);
        let (pool, scratch) = (intake.transit.clone(), Arc::clone(&intake.scratch));
        let spool = Spool::new(pool, scratch, meter.clone(), keep, body_bytes);
        Self {
            map,
            page: None,
            hashed_bytes: 0,
            page_hasher: Hasher::new(),
            hasher: Hasher::new(),
            head: None,
            key_stream: None,
            spool,
            meter: meter.clone(),
            intake,
        }
    }

    pub fn decrypting(self, key_stream: Option<KeyStream>) -> Self {
        Self { key_stream, ..self }
    }

    pub fn leave_overflow_in(&mut self, range: FileRange) {
        self.spool.leave_overflow_in(Some(range));
    }

    /// A page with room for the next bytes. Append to it, and [`give_back`](Self::give_back).
    pub async fn take_page(&mut self) -> Result<Page> {
        self.hash();
        match self.page.take() {
            Some(page) if page.len() < page.capacity() => return Ok(page),
            Some(full) => {
                self.head.get_or_insert_with(|| full.as_ref()[..CODEC_HEAD_BYTES].to_vec());
                let checksum = self.end_page();
                self.spool.put(full, Some(checksum))?;
            }
            None => {}
        }
        self.spool.page().await
    }

    pub fn give_back(&mut self, page: Page) {
        self.page = Some(page);
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let mut page = self.take_page().await?;
            page.fill_from(&mut bytes);
            self.give_back(page);
        }
        Ok(())
    }

    /// Has `read_exact` fill what is left of a page, or `left_bytes` of it. Returns how much that
    /// was.
    pub async fn read_page(
        &mut self,
        left_bytes: u64,
        read_exact: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<u64> {
        let mut page = self.take_page().await?;
        let len = left_bytes.min(page.spare().len() as u64) as usize;
        read_exact(&mut page.spare()[..len])?;
        page.set_len(page.len() + len);
        self.give_back(page);
        Ok(len as u64)
    }

    /// Ends a body that is not empty, and verifies it against `checksum`. That is `None` for a body
    /// that never left this process.
    pub async fn finish(
        mut self,
        lengths: Lengths,
        mut checksum: Option<[u8; 4]>,
    ) -> Result<Arrival, Refusal> {
        self.hash();
        if let Some((decrypt, checksum)) = self.key_stream.as_mut().zip(checksum.as_mut()) {
            decrypt(checksum);
        }
        let last_checksum = self.end_page();
        let Self { map, page, hasher, head, mut spool, meter, intake, .. } = self;
        let mut codec = intake.rules.codec;
        if checksum.is_some_and(|checksum| checksum != hasher.finalize().to_be_bytes()) {
            return Err(Refusal::Damaged(Damage::Checksum));
        }
        let mut page = page.expect("the body is not empty");
        if let Some(head) = head {
            spool.put_tail(page, Some(last_checksum), &intake.packer)?;
            return Ok(lengths.arrival(map, codec, &head, spool.finish().await?));
        }

        if codec != Codec::None
            && lengths.raw_bytes <= DECODED_BYTES_MAX.min(page.capacity() as u64)
        {
            let plain =
                decode_small(page.as_ref(), lengths, codec, intake.rules.codec_buffer_bytes)?;
            page.set_len(0);
            page.fill_from(&mut &plain[..]);
            codec = Codec::None;
        }
        let is_empty = codec == Codec::None && page.as_ref() == ifile::END;
        if is_empty {
            return Ok(lengths.arrival(map, codec, &[], VecDeque::new()));
        }
        let head = page.as_ref()[..page.len().min(CODEC_HEAD_BYTES)].to_vec();
        let pieces = match meter.wait(Wait::Pages, pack(page.as_ref(), &intake)).await {
            Some(slices) => slices.into_iter().map(Piece::Page).collect(),
            None => {
                // The page may have been decoded, and so differ from its file.
                spool.leave_overflow_in(None);
                spool.put(page, None)?;
                spool.finish().await?
            }
        };
        Ok(lengths.arrival(map, codec, &head, pieces))
    }

    /// Decrypts and hashes what the page has gained.
    fn hash(&mut self) {
        if let Some(page) = &mut self.page {
            let gained = std::mem::replace(&mut self.hashed_bytes, page.len())..page.len();
            let gained = &mut page.whole()[gained];
            self.key_stream.iter_mut().for_each(|decrypt| decrypt(gained));
            self.page_hasher.update(gained);
        }
    }

    /// Adds the page's checksum to the body's, and returns it.
    fn end_page(&mut self) -> u32 {
        self.hasher.combine(&self.page_hasher);
        self.hashed_bytes = 0;
        std::mem::take(&mut self.page_hasher).finalize()
    }
}

/// Copies a small body into shared pages, waiting for a spill to make room if necessary. Gives up
/// and returns `None` if another task needs a transit page meanwhile. Waiting could deadlock: this
/// body occupies a transit page, which that task may need before its own data can be finished and
/// spilled.
async fn pack(body: &[u8], intake: &Intake) -> Option<Vec<Bytes>> {
    if let Some(slices) = intake.packer.pack(body, || intake.account.try_data(1)) {
        return Some(slices);
    }
    let charge = intake.account.data(1, |room| !room.lacks_transit).await?;
    intake.packer.pack(body, || Some(charge))
}

/// Decompresses a small body in one call. This never waits, so each thread has at most one such
/// decoder, and that touches only a few pages of memory.
pub(super) fn decode_small(
    mut body: &[u8],
    lengths: Lengths,
    codec: Codec,
    buffer_bytes: usize,
) -> Result<Vec<u8>, Refusal> {
    let damaged = |error| Refusal::Damaged(Damage::Codec(error));
    let mut decoder =
        Decoder::new(codec, buffer_bytes, codec.state_bytes(body)).map_err(damaged)?;
    let (mut plain, mut staging, mut block) = (Vec::new(), Vec::new(), Vec::new());
    while plain.len() as u64 <= lengths.raw_bytes {
        match decoder.decode(&mut body, &mut staging, &mut block).map_err(damaged)? {
            0 => {
                decoder.finish().map_err(damaged)?;
                break;
            }
            len => plain.extend_from_slice(&block[..len]),
        }
    }
    if plain.is_empty() || plain.len() as u64 != lengths.raw_bytes {
        return Err(lengths.damage());
    }
    Ok(plain)
}
