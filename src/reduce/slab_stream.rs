//! Reads the final merge one part at a time, and assembles each long record from its pieces.
//!
//! Invariant: all state is here and none in a future, so a caller may drop a pending call and
//! make another. Every value in a batch is whole.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use event_listener::EventListener;
use futures_lite::FutureExt;

use crate::error::{Error, Result};
use crate::memory::{Account, Charge, Use, Want, release};
use crate::merge::{Batch, Collect, LongRecord, Opened, Part, Pipeline, Worker};

/// A long record's buffer up to this size goes back to the allocator, whose reuse of it saves page
/// faults.
const KEPT_BYTES_MAX: usize = 1 << 20;

/// The final merge, before the caller has chosen how to read it.
pub(crate) struct FinalMerge {
    pub opened: Opened,
    pub account: Account,
}

impl FinalMerge {
    pub(super) fn start<W: Worker>(self, worker: W) -> SlabStream<W> {
        SlabStream::new(self.opened.start(worker), self.account)
    }

    pub(super) fn start_collecting(self) -> SlabStream<Collect> {
        SlabStream::new(self.opened.start_collecting(), self.account)
    }
}

pub(super) enum Output<Chunk> {
    Chunk(Chunk),
    Records(Batch),
}

/// An output, or `None` at the end.
pub(super) type Next<W> = Result<Option<Output<<W as Worker>::Chunk>>, <W as Worker>::Error>;

pub(super) struct SlabStream<W: Worker> {
    long_record: Option<LongRecord>,
    /// The bytes of `long_record` assembled so far.
    whole: Option<Whole>,
    waiting_for_memory: Option<EventListener>,
    want: Option<Want>,
    pub pipeline: Pipeline<W>,
    account: Account,
}

struct Whole {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Whole {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        if self.bytes.capacity() > KEPT_BYTES_MAX {
            release(std::mem::take(&mut self.bytes));
        }
    }
}

impl<W: Worker> SlabStream<W> {
    fn new(pipeline: Pipeline<W>, account: Account) -> Self {
        let (long_record, whole, waiting_for_memory, want) = Default::default();
        Self { long_record, whole, waiting_for_memory, want, pipeline, account }
    }

    /// Polls for the next output. The caller must drop the previous output first.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next<W>> {
        if self.long_record.is_none() {
            match ready!(self.pipeline.poll_next(cx))? {
                Some(Part::Long(record)) => self.long_record = Some(record),
                Some(Part::Chunk(chunk)) => return Poll::Ready(Ok(Some(Output::Chunk(chunk)))),
                Some(Part::Records(batch)) => return Poll::Ready(Ok(Some(Output::Records(batch)))),
                None => return Poll::Ready(Ok(None)),
            }
        }
        self.poll_long_record(cx).map(|batch| Ok(Some(Output::Records(batch?))))
    }

    fn poll_long_record(&mut self, cx: &mut Context<'_>) -> Poll<Result<Batch>> {
        let record = self.long_record.as_mut().expect("one has come");
        while self.whole.is_none() {
            let changed = self.waiting_for_memory.get_or_insert_with(|| self.account.changed());
            // The merge has already charged the record's head to the budget.
            let (left_bytes, limit_bytes) =
                (record.value_bytes_left as u64, self.account.room().record);
            if left_bytes > limit_bytes {
                let (map, size_bytes) = (record.map(), record.head.len() as u64 + left_bytes);
                return Poll::Ready(Err(Error::RecordTooLarge { map, size_bytes, limit_bytes }));
            }
            match self.account.try_charge(Use::Record, 0, left_bytes) {
                Some(charge) => {
                    let mut bytes = Vec::with_capacity(record.head.len() + record.value_bytes_left);
                    bytes.extend(std::mem::take(&mut record.head));
                    (self.whole, self.want) = (Some(Whole { bytes, _charge: charge }), None);
                }
                None => {
                    self.account.want(&mut self.want, Use::Record, left_bytes);
                    ready!(changed.poll(cx));
                }
            }
            self.waiting_for_memory = None;
        }
        while let Some(piece) = ready!(self.pipeline.poll_piece(record, cx)) {
            self.whole.as_mut().expect("it has its memory").bytes.extend_from_slice(piece.as_ref());
        }
        let (record, whole) =
            self.long_record.take().zip(self.whole.take()).expect("both are there");
        Poll::Ready(Ok(record.finish(Bytes::from_owner(whole))))
    }
}
