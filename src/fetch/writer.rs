//! Map outputs that the caller writes on its own thread or task, at the pace that the reduce
//! allows.

use std::fmt;
use std::sync::Arc;

use futures_lite::future::{block_on, yield_now};
use futures_lite::{AsyncRead, AsyncReadExt};

use super::draft::{Draft, Drafts};
use super::landing::{CHECKSUM_BYTES, DECODED_BYTES_MAX, Lengths, decode_small};
use super::one_pass::CODEC_HEAD_BYTES;
use super::{Feed, Refusal};
use crate::error::{Damage, Error, Result};
use crate::format::{CIPHER_PREFIX_BYTES, Codec, ifile};
use crate::merge::HEADER_BYTES_MAX;

/// How many bytes a writer buffers before it uses the node's memory.
const BUFFER_BYTES: usize = 8 << 10;

/// Takes one map's records, in key order. Made by [`Inputs::writer`](crate::Inputs::writer).
///
/// Records stay in memory while there is room and go to scratch after that, so [`push`](Self::push)
/// waits only while a spill is behind. The node can spill or free what an idle writer holds, apart
/// from its buffer of up to 8 KiB, which is outside the budget.
///
/// [`finish`](Self::finish) delivers the map. Dropping the writer instead is an
/// [error](Error::Abandoned) for the reader, unless the map has been given again before it reads.
#[must_use = "the map is delivered only by `finish`"]
pub struct MapWriter {
    buffer: Vec<u8>,
    /// Bytes moved from the buffer to the draft so far.
    raw_bytes: u64,
    /// Whether a write has begun and not succeeded.
    is_torn: bool,
    delivery: Delivery,
}

/// One copy of a map on its way to the planner.
struct Delivery {
    map: u32,
    draft: Draft,
    drafts: Arc<Drafts>,
    feed: Feed,
    is_done: bool,
    /// Whether the caller is aware that this copy will not arrive. If not, dropping the copy
    /// unfinished counts as abandoning the map.
    is_known_to_fail: bool,
}

impl MapWriter {
    pub(crate) fn new(map: u32, feed: Feed, drafts: &Arc<Drafts>) -> Result<Self> {
        if feed.signal.is_stopped() {
            return Err(feed.signal.echo());
        }
        Ok(Self {
            buffer: Vec::new(),
            raw_bytes: 0,
            is_torn: false,
            delivery: Delivery::new(map, feed, drafts),
        })
    }

    /// Appends a record. A key that is out of order or too long fails the reduce when it is merged.
    ///
    /// # Errors
    /// [`Error::Stopped`] or [`Error::Cancelled`] if the reduce has ended. Not every push checks
    /// for that.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if self.try_push(key, value) { Ok(()) } else { block_on(self.push_slowly(key, value)) }
    }

    /// As [`push`](Self::push), for any async runtime. It yields to other tasks once per page.
    ///
    /// # Errors
    /// As for `push`. If a pending push is dropped, every later call gives [`Error::Abandoned`].
    #[inline]
    pub async fn push_async(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if !self.try_push(key, value) {
            self.push_slowly(key, value).await?;
            self.is_torn = true;
            yield_now().await;
            self.is_torn = false;
        }
        Ok(())
    }

    /// Delivers the map.
    ///
    /// # Errors
    /// As [`push`](Self::push).
    pub fn finish(self) -> Result<()> {
        block_on(self.finish_async())
    }

    /// As [`finish`](Self::finish), for any async runtime.
    ///
    /// # Errors
    /// As [`push_async`](Self::push_async).
    pub async fn finish_async(mut self) -> Result<()> {
        self.check()?;
        self.buffer.extend_from_slice(&ifile::END);
        let raw_bytes = self.raw_bytes + self.buffer.len() as u64;
        let lengths = Lengths { stored_bytes: raw_bytes + CHECKSUM_BYTES, raw_bytes };
        let feed = self.delivery.feed.clone();
        guard(&feed, self.delivery.finish(&self.buffer, lengths, Codec::None, &[])).await.map(drop)
    }

    /// Throws the records away. The reader goes on waiting for this map, so give it again.
    pub fn discard(mut self) {
        self.delivery.is_known_to_fail = true;
    }

    #[inline(always)]
    fn try_push(&mut self, key: &[u8], value: &[u8]) -> bool {
        let size_bytes = HEADER_BYTES_MAX + key.len() + value.len();
        let has_room = !self.is_torn
            && (self.buffer.len() + size_bytes <= BUFFER_BYTES
                || size_bytes <= BUFFER_BYTES && self.try_flush());
        if has_room {
            ifile::encode_header(key.len(), value.len(), &mut self.buffer);
            self.buffer.extend_from_slice(key);
            self.buffer.extend_from_slice(value);
        }
        has_room
    }

    #[inline(never)]
    fn try_flush(&mut self) -> bool {
        let is_written = self.delivery.draft.try_write(&self.buffer);
        if is_written {
            self.raw_bytes += self.buffer.len() as u64;
            self.buffer.clear();
        }
        is_written
    }

    #[cold]
    async fn push_slowly(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.check()?;
        self.is_torn = true;
        let (Delivery { draft, feed, .. }, mut header) = (&mut self.delivery, Vec::new());
        ifile::encode_header(key.len(), value.len(), &mut header);
        let parts = [&self.buffer, &header, key, value];
        guard(feed, draft.write(&parts, feed)).await?;
        self.raw_bytes += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        self.buffer.clear();
        self.is_torn = false;
        Ok(())
    }

    fn check(&self) -> Result<()> {
        match &self.delivery {
            Delivery { feed, .. } if feed.signal.is_stopped() => Err(feed.signal.echo()),
            &Delivery { map, .. } if self.is_torn => Err(Error::Abandoned { map }),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for MapWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapWriter").field("map", &self.delivery.map).finish_non_exhaustive()
    }
}

impl Delivery {
    fn new(map: u32, feed: Feed, drafts: &Arc<Drafts>) -> Self {
        feed.roster.add(map);
        let (draft, drafts) = (Draft::new(Arc::clone(drafts)), Arc::clone(drafts));
        Self { map, draft, drafts, feed, is_done: false, is_known_to_fail: false }
    }

    /// Delivers the map. `last` is the unwritten end of its body, and `head` is the body's start.
    async fn finish(
        &mut self,
        last: &[u8],
        lengths: Lengths,
        codec: Codec,
        head: &[u8],
    ) -> Result<()> {
        let is_empty = codec == Codec::None && lengths.raw_bytes == 2 && last == ifile::END;
        let pieces = if is_empty { [].into() } else { self.draft.finish(last, &self.feed).await? };
        // If the draft was emptied meanwhile, the reduce's queue is closed, so the incomplete map
        // output is never delivered.
        self.feed
            .deliver(lengths.arrival(self.map, codec, head, pieces), self.drafts.meter())
            .await;
        self.feed.stop_fetching(self.map);
        self.is_done = true;
        Ok(())
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if !self.is_done {
            self.feed.roster.remove(self.map, !self.is_known_to_fail);
        }
    }
}

/// Reads one segment, checksum included, from `reader`. A read error or damage is returned to the
/// caller, and leaves the reduce running.
pub(crate) async fn read_from(
    map: u32,
    mut reader: impl AsyncRead + Unpin,
    mut lengths: Lengths,
    feed: &Feed,
    drafts: &Arc<Drafts>,
) -> Result<()> {
    const FROM: &str = "its reader";
    let mut delivery = Delivery::new(map, feed.clone(), drafts);
    let receive = async {
        let unreadable = |cause| Error::Unreadable { map, from: FROM.into(), cause };
        let rules = Arc::clone(&feed.intake().await.rules);
        let mut key_stream = None;
        if let Some(key) = &rules.cipher_key {
            let mut prefix = [0; CIPHER_PREFIX_BYTES];
            lengths = lengths.without_prefix()?;
            reader.read_exact(&mut prefix).await.map_err(unreadable)?;
            key_stream = Some(key.segment_stream(&prefix));
        }
        let mut left_bytes = lengths.body_bytes(rules.codec)?;
        let (mut buffer, mut head, mut hasher) = (Vec::new(), Vec::new(), crc32fast::Hasher::new());
        let is_small = left_bytes.max(lengths.raw_bytes) <= DECODED_BYTES_MAX;
        loop {
            buffer.resize(left_bytes.min(DECODED_BYTES_MAX) as usize, 0);
            reader.read_exact(&mut buffer).await.map_err(unreadable)?;
            key_stream.iter_mut().for_each(|decrypt| decrypt(&mut buffer));
            hasher.update(&buffer);
            head.extend(buffer.iter().take(CODEC_HEAD_BYTES - head.len()));
            left_bytes -= buffer.len() as u64;
            if left_bytes == 0 {
                break;
            }
            delivery.draft.write(&[&buffer], feed).await?;
            yield_now().await;
        }
        let mut checksum = [0; CHECKSUM_BYTES as usize];
        reader.read_exact(&mut checksum).await.map_err(unreadable)?;
        key_stream.iter_mut().for_each(|decrypt| decrypt(&mut checksum));
        if checksum != hasher.finalize().to_be_bytes() {
            return Err(Refusal::Damaged(Damage::Checksum));
        }
        let (last, codec) = match rules.codec {
            codec if codec == Codec::None || !is_small => (buffer, codec),
            codec => {
                (decode_small(&buffer, lengths, codec, rules.codec_buffer_bytes)?, Codec::None)
            }
        };
        Ok(delivery.finish(&last, lengths, codec, &head).await?)
    };
    let outcome = guard(feed, async { Ok(receive.await) }).await;
    delivery.is_known_to_fail = true;
    outcome?.unwrap_or(Ok(())).map_err(|refusal| refusal.into_error(map, FROM))
}

/// Runs `work` unless the reduce stops. `None` means that the reduce needs no more maps.
async fn guard<T>(feed: &Feed, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    match feed.guard(work).await {
        None if feed.signal.is_stopped() => Err(feed.signal.echo()),
        output => Ok(output),
    }
}
