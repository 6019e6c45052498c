//! Loads map outputs that are on this machine: files, and buffers that the caller hands over.
//!
//! A staged file is read once to verify it. What memory has no room for stays where it is, and is
//! read again by the merge. A file that is read in one pass is only opened here.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_channel::Receiver;
use async_lock::Semaphore;
use bytes::Bytes;
use futures_lite::AsyncReadExt;
use futures_lite::future::yield_now;
use tracing::Instrument;

use super::landing::{CHECKSUM_BYTES, LENGTH_BYTES_MAX, Lengths};
use super::one_pass::CODEC_HEAD_BYTES;
use super::{Arrival, Feed, Intake, Landing, Refusal};
use crate::error::{Damage, Error, Result};
use crate::format::index::IndexFile;
use crate::format::{CIPHER_PREFIX_BYTES, CipherKey, Codec, IndexEntry};
use crate::io::{Disk, DiskFile, FileRange, Piece, Pulled};
use crate::merge::{Layout, Segment};
use crate::report::{Latency, Meter, Staged};

/// How much is loaded before other tasks get a turn.
const TURN_BYTES: usize = 4 << 20;

/// A pulled run is staged only if its reader's state is at most this large, because no charge
/// covers that state during staging.
const STAGED_STATE_BYTES_MAX: u64 = 512 << 10;

/// A map output that needs no network.
#[derive(Debug)]
pub(crate) enum Local {
    /// One partition of a `file.out` that has its index beside it.
    MapOutput(PathBuf, u32),
    FileRange(PathBuf, IndexEntry),
    /// A segment and its raw length.
    Buffer(Bytes, u64),
    /// A run that is produced as it is read.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    Pulled(Box<Pulled>),
    Skipped,
}

/// The body of a loading task. `open_files` bounds the files that are merged in place, through
/// `disks`.
pub(crate) async fn load_all(
    queue: Receiver<(u32, Local)>,
    feed: Feed,
    disks: Arc<[Disk]>,
    open_files: Arc<Semaphore>,
    meter: Meter,
) {
    let work = async {
        while let Ok((map, source)) = queue.recv().await {
            let loader = Loader {
                map,
                intake: feed.intake().await,
                disk: &disks[map as usize % disks.len()],
                open_files: &open_files,
                meter: &meter,
            };
            let start = std::time::Instant::now();
            let arrival = meter
                .task(loader.load(source))
                .instrument(tracing::info_span!("load", map))
                .await?;
            meter.metrics().record(Latency::Fetch, start.elapsed());
            feed.deliver(arrival, &meter).await;
            yield_now().await;
        }
        Ok(())
    };
    feed.guard(work).await;
}

struct Loader<'a> {
    map: u32,
    intake: Arc<Intake>,
    disk: &'a Disk,
    open_files: &'a Arc<Semaphore>,
    meter: &'a Meter,
}

impl Loader<'_> {
    async fn load(self, source: Local) -> Result<Arrival> {
        let map = self.map;
        let (path, entry) = match source {
            Local::Skipped => {
                return Ok(Arrival { map, segment: None, sizes: None, route: None });
            }
            Local::Buffer(bytes, raw_bytes) => {
                return self
                    .buffer(bytes, raw_bytes)
                    .await
                    .map_err(|refusal| refusal.into_error(map, "its buffer"));
            }
            Local::Pulled(pulled) => return self.pulled(pulled).await,
            Local::FileRange(path, entry) => (path, entry),
            Local::MapOutput(path, partition) => {
                let entry = self.index_entry(&path, partition)?;
                (path, entry)
            }
        };
        self.file(&path, entry).await.map_err(|refusal| refusal.into_error(map, path.display()))
    }

    fn index_entry(&self, data: &Path, partition: u32) -> Result<IndexEntry> {
        let mut path = data.as_os_str().to_owned();
        path.push(".index");
        let path = Path::new(&path);
        let damaged = |damage| Refusal::Damaged(damage).into_error(self.map, path.display());
        let failed = |cause: io::Error| match cause.downcast() {
            Ok(error) => damaged(Damage::Index(error)),
            Err(cause) => self.unreadable(path, cause),
        };
        let index = IndexFile::open(path, None).map_err(failed)?;
        let partitions = index.partitions as usize;
        let entry = index.entry(partition).map_err(failed)?;
        entry.ok_or_else(|| damaged(Damage::NoPartition { partition, partitions }))
    }

    async fn file(&self, path: &Path, mut entry: IndexEntry) -> Result<Arrival, Refusal> {
        let unreadable = |cause| self.unreadable(path, cause);
        let (mut lengths, cipher_key) =
            (Lengths::from(entry), self.intake.rules.cipher_key.as_ref());
        if cipher_key.is_some() {
            lengths = lengths.without_prefix()?;
            entry.offset = entry.offset.saturating_add(CIPHER_PREFIX_BYTES as u64);
        }
        let body_bytes = lengths.body_bytes(self.intake.rules.codec)?;
        let file =
            Arc::new(DiskFile::buffered(File::open(path).map_err(unreadable)?, path.to_owned()));

        // The checksum is read first, so that a short file is found before any room is made for it.
        let (mut checksum, end) =
            ([0; CHECKSUM_BYTES as usize], entry.offset.saturating_add(body_bytes));
        file.file.read_exact_at(&mut checksum, end).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                unreadable(io::Error::other("it is shorter than its index says; rerun the map"))
            }
            _ => unreadable(cause),
        })?;

        let Intake { gate, policy, account, rules, .. } = &*self.intake;
        let mut head = [0; CODEC_HEAD_BYTES];
        let considered = gate.consider(body_bytes, false, policy, || account.room());
        if considered.is_ok() && rules.codec != Codec::None {
            file.file.read_exact_at(&mut head, entry.offset).map_err(unreadable)?;
        }
        let staged = match considered
            .and_then(|_| gate.admit(0, rules.codec, &head, policy, &account.room()))
        {
            Ok(pass) => {
                pass.place.keep();
                let range = FileRange::new(
                    self.map,
                    file,
                    entry.offset,
                    self.disk.clone(),
                    pass.descriptor,
                );
                let pieces = [range.unverified(body_bytes, u32::from_be_bytes(checksum))].into();
                return Ok(Arrival {
                    route: Some(Ok(())),
                    ..lengths.arrival(self.map, rules.codec, &head, pieces)
                });
            }
            Err(staged) => staged,
        };

        let mut landing =
            Landing::sized(Arc::clone(&self.intake), self.map, body_bytes, self.meter).await;
        if let Some(key) = cipher_key {
            let (mut prefix, offset) =
                ([0; CIPHER_PREFIX_BYTES], entry.offset - CIPHER_PREFIX_BYTES as u64);
            file.file.read_exact_at(&mut prefix, offset).map_err(unreadable)?;
            landing = landing.decrypting(Some(key.segment_stream(&prefix)));
        } else if let Some(permit) = self.open_files.try_acquire_arc() {
            landing.leave_overflow_in(FileRange::new(
                self.map,
                Arc::clone(&file),
                entry.offset,
                self.disk.clone(),
                permit,
            ));
        }
        let mut offset = entry.offset;
        while offset < end {
            let turn_end = end.min(offset + TURN_BYTES as u64);
            while offset < turn_end {
                let read = |to: &mut [u8]| file.file.read_exact_at(to, offset).map_err(unreadable);
                offset += landing.read_page(end - offset, read).await?;
            }
            if offset < end {
                yield_now().await;
            }
        }
        Ok(Arrival { route: Some(Err(staged)), ..landing.finish(lengths, Some(checksum)).await? })
    }

    /// Verifies the caller's buffer, and leaves it to be merged where it is.
    async fn buffer(&self, mut bytes: Bytes, raw_bytes: u64) -> Result<Arrival, Refusal> {
        let (codec, lengths) =
            (self.intake.rules.codec, Lengths { stored_bytes: bytes.len() as u64, raw_bytes });
        if let Some(key) = &self.intake.rules.cipher_key {
            return self.encrypted_buffer(&bytes, lengths.without_prefix()?, key).await;
        }
        let checksum = bytes.split_off(lengths.body_bytes(codec)? as usize);
        let mut hasher = crc32fast::Hasher::new();
        for turn in bytes.chunks(TURN_BYTES) {
            hasher.update(turn);
            yield_now().await;
        }
        if hasher.finalize().to_be_bytes() != checksum[..] {
            return Err(Refusal::Damaged(Damage::Checksum));
        }
        // The size limit is not checked for a record that lies whole in a block, so no block may be
        // larger than the limit.
        let blocks = bytes.chunks(self.intake.rules.limits.record_bytes_max as usize);
        let pieces = blocks.map(|block| Piece::Buffer(bytes.slice_ref(block))).collect();
        Ok(lengths.arrival(self.map, codec, &bytes, pieces))
    }

    /// The caller's buffer cannot be decrypted where it is, so it is staged.
    async fn encrypted_buffer(
        &self,
        bytes: &[u8],
        lengths: Lengths,
        key: &CipherKey,
    ) -> Result<Arrival, Refusal> {
        let body_bytes = lengths.body_bytes(self.intake.rules.codec)?;
        let (prefix, rest) = bytes.split_first_chunk().expect("the lengths have been checked");
        let (body, checksum) = rest.split_last_chunk().expect("the lengths have been checked");
        let landing =
            Landing::sized(Arc::clone(&self.intake), self.map, body_bytes, self.meter).await;
        let mut landing = landing.decrypting(Some(key.segment_stream(prefix)));
        for turn in body.chunks(TURN_BYTES) {
            landing.write(turn).await?;
            yield_now().await;
        }
        landing.finish(lengths, Some(*checksum)).await
    }

    /// Stages the run if it is smaller than the pages needed to read it. Otherwise the merge reads
    /// it in one pass.
    async fn pulled(&self, mut pulled: Box<Pulled>) -> Result<Arrival> {
        let (map, layout) = (self.map, Layout::Run { is_compressed: false });
        let is_small = pulled.expected_bytes <= 2 * self.intake.rules.limits.page_bytes;
        if !is_small || pulled.state_bytes > STAGED_STATE_BYTES_MAX {
            let raw_bytes = pulled.expected_bytes.min(LENGTH_BYTES_MAX);
            let segment = Some(Segment::new(layout, [Piece::Pulled(pulled)].into(), raw_bytes));
            return Ok(Arrival {
                map,
                segment,
                sizes: Some((raw_bytes, raw_bytes)),
                route: Some(Ok(())),
            });
        }
        let intake = Arc::clone(&self.intake);
        let (mut landing, mut raw_bytes) = (Landing::sized(intake, map, 0, self.meter).await, 0);
        let mut buffer = vec![0; self.intake.rules.limits.page_bytes as usize / 8];
        while let len @ 1.. =
            pulled.reader.read(&mut buffer).await.map_err(|cause| pulled.error(cause))?
        {
            landing.write(&buffer[..len]).await?;
            raw_bytes += len as u64;
            yield_now().await;
        }
        let lengths = Lengths { stored_bytes: raw_bytes + CHECKSUM_BYTES, raw_bytes };
        let arrival = landing.finish(lengths, None).await;
        let arrival = arrival.map_err(|refusal| refusal.into_error(map, &pulled.name))?;
        let segment = arrival.segment.map(|segment| Segment { layout, ..segment });
        Ok(Arrival { segment, route: Some(Err(Staged::Small)), ..arrival })
    }

    fn unreadable(&self, path: &Path, cause: io::Error) -> Error {
        Error::Unreadable { map: self.map, from: path.display().to_string(), cause }
    }
}
