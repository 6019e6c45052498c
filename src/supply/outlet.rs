//! The caller's end of a supply: it encodes records into the buffers that the merge sends.

use std::fmt;
use std::future::pending;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::shared::{Reference, SharedValues};
use crate::format::ifile;
use crate::task::queue::{Receiver, Sender};

/// The largest record header: two variable-length integers, each under 4 GiB.
const HEADER_BYTES_MAX: usize = 10;

/// A slow source hands over a partly filled buffer after about this long. Disabled in tests,
/// because the simulation has no real clock.
const TURN: Duration = if cfg!(test) { Duration::MAX } else { Duration::from_millis(1) };

/// An empty buffer, to be filled up to its capacity.
pub(super) struct EmptyBuffer {
    pub bytes: Vec<u8>,
    /// The largest record that may be shared.
    pub shared_bytes_max: Option<usize>,
}

#[derive(Default)]
pub(super) struct Filled {
    pub bytes: Vec<u8>,
    pub values: Option<SharedValues>,
    pub is_last: bool,
}

/// Takes the records of a [`Source::from_fn`](crate::Source::from_fn), in key order.
///
/// A push is pending until the merge wants more of this input. It is not safe to cancel: dropping a
/// pending one fails the reduce.
pub struct Outlet {
    /// The buffer being filled. Its capacity is zero until the merge sends a request.
    open: Filled,
    shared_bytes_max: Option<usize>,
    /// The buffer sizes up to which a copied or a shared record takes the fast path. At least one
    /// of the two is zero.
    copy_until: usize,
    share_until: usize,
    opened_at: Instant,
    is_in_push: bool,
    requests: Receiver<EmptyBuffer>,
    filled: Sender<Filled>,
}

impl Outlet {
    pub(super) fn new(requests: Receiver<EmptyBuffer>, filled: Sender<Filled>) -> Self {
        Self {
            open: Filled::default(),
            shared_bytes_max: None,
            copy_until: 0,
            share_until: 0,
            opened_at: Instant::now(),
            is_in_push: false,
            requests,
            filled,
        }
    }

    /// Copies a record.
    #[inline(always)]
    pub fn push<'a>(
        &'a mut self,
        key: &'a [u8],
        value: &'a [u8],
    ) -> impl Future<Output = ()> + Send + 'a {
        Push(if self.try_push(key, value) {
            None
        } else {
            Some(self.begin_slow_push(key, value, None))
        })
    }

    /// Adds a record whose `value` is a part of `block`. Only the key is copied: the reader is lent
    /// the value where it is, and `block` is kept alive until then, outside the node's budget.
    ///
    /// The value is copied after all if it is not in `block`, if it is in the input's first 16 KiB,
    /// if the input must go through scratch, and under
    /// [`Order::key_fields`](crate::Order::key_fields).
    #[inline(always)]
    pub fn push_shared<'a>(
        &'a mut self,
        key: &'a [u8],
        value: &'a [u8],
        block: &'a Bytes,
    ) -> impl Future<Output = ()> + Send + 'a {
        let offset = value.as_ptr().addr().wrapping_sub(block.as_ptr().addr());
        let place = block
            .len()
            .checked_sub(offset)
            .filter(|&left| value.len() <= left)
            .map(|_| (block, offset));
        Push(match place {
            Some(place) if self.size_bytes() + record_bytes(key, value) <= self.share_until => {
                self.share(key, value.len(), place);
                None
            }
            _ if self.try_push(key, value) => None,
            _ => Some(self.begin_slow_push(key, value, place)),
        })
    }

    /// Hands the merge what has been pushed. Call it before you wait long for anything else.
    pub fn flush(&mut self) {
        if !self.open.bytes.is_empty() {
            self.hand_over();
        }
    }

    #[inline(always)]
    fn try_push(&mut self, key: &[u8], value: &[u8]) -> bool {
        let bytes = &mut self.open.bytes;
        let has_room = bytes.len() + HEADER_BYTES_MAX + key.len() + value.len() <= self.copy_until;
        if has_room {
            ifile::encode_header(key.len(), value.len(), bytes);
            bytes.extend_from_slice(key);
            bytes.extend_from_slice(value);
        }
        has_room
    }

    #[inline(always)]
    fn share(&mut self, key: &[u8], value_bytes: usize, (block, offset): (&Bytes, usize)) {
        let Filled { bytes, values, .. } = &mut self.open;
        ifile::encode_header(key.len(), size_of::<Reference>(), bytes);
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(&values.get_or_insert_default().add(block, offset, value_bytes));
    }

    /// The bytes in the buffer, and those that it refers to.
    #[inline(always)]
    fn size_bytes(&self) -> usize {
        self.open.bytes.len() + self.open.values.as_ref().map_or(0, |values| values.bytes)
    }

    #[cold]
    #[inline(never)]
    fn begin_slow_push<'a>(
        &'a mut self,
        key: &'a [u8],
        value: &'a [u8],
        place: Option<(&'a Bytes, usize)>,
    ) -> SlowPush<'a> {
        assert!(
            !std::mem::replace(&mut self.is_in_push, true),
            "an earlier push was dropped before it finished; await every push"
        );
        (self.copy_until, self.share_until) = (0, 0);
        Box::pin(self.push_slowly(key, value, place))
    }

    /// A buffer holds either copied or shared records, never both. A record straddles buffers only
    /// if it is too large for any one buffer.
    async fn push_slowly(&mut self, key: &[u8], value: &[u8], place: Option<(&Bytes, usize)>) {
        let is_full = self.size_bytes() + record_bytes(key, value) > self.open.bytes.capacity();
        if is_full || self.open.values.is_some() && place.is_none() {
            self.flush();
        }
        self.await_buffer().await;
        let may_share = self.shared_bytes_max.is_some_and(|most| key.len() + value.len() <= most)
            && record_bytes(key, &[]) <= self.open.bytes.capacity()
            && (self.open.values.is_some() || self.open.bytes.is_empty());
        if let Some(place) = place.filter(|_| may_share) {
            self.share(key, value.len(), place);
        } else {
            if self.open.values.is_some() {
                self.hand_over();
            }
            let mut header = Vec::with_capacity(HEADER_BYTES_MAX);
            ifile::encode_header(key.len(), value.len(), &mut header);
            for part in [&header, key, value] {
                self.copy(part).await;
            }
        }
        self.is_in_push = false;

        // The clock is read each time that the buffer has grown eightfold.
        let (size_bytes, capacity) = (self.size_bytes(), self.open.bytes.capacity());
        if size_bytes >= capacity || self.opened_at.elapsed() > TURN {
            return self.flush();
        }
        let until = (8 * size_bytes).min(capacity);
        match self.open.values {
            Some(_) => self.share_until = until.min(self.shared_bytes_max.unwrap_or(0)),
            None => self.copy_until = until,
        }
    }

    async fn copy(&mut self, mut part: &[u8]) {
        while !part.is_empty() {
            if self.open.bytes.len() == self.open.bytes.capacity() {
                self.flush();
                self.await_buffer().await;
            }
            let room_bytes = self.open.bytes.capacity() - self.open.bytes.len();
            let (fits, rest) = part.split_at(part.len().min(room_bytes));
            self.open.bytes.extend_from_slice(fits);
            part = rest;
        }
    }

    async fn await_buffer(&mut self) {
        if self.open.bytes.capacity() == 0 {
            // If the merge is gone, the reduce has stopped and will drop the caller's future.
            let Some(EmptyBuffer { bytes, shared_bytes_max }) = self.requests.recv().await else {
                return pending().await;
            };
            (self.open.bytes, self.shared_bytes_max, self.opened_at) =
                (bytes, shared_bytes_max, Instant::now());
        }
    }

    fn hand_over(&mut self) {
        (self.copy_until, self.share_until) = (0, 0);
        let is_sent = self.filled.try_send(std::mem::take(&mut self.open)).is_ok();
        assert!(is_sent, "one buffer is asked for at a time");
    }
}

type SlowPush<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// The unfinished part of a push. Unlike an `async fn`, it costs the caller's loop nothing when the
/// push has already finished on the fast path.
struct Push<'a>(Option<SlowPush<'a>>);

impl Future for Push<'_> {
    type Output = ();

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().map_or(Poll::Ready(()), |push| push.as_mut().poll(cx))
    }
}

/// The most that a record takes of a buffer, copied or shared.
#[inline(always)]
fn record_bytes(key: &[u8], value: &[u8]) -> usize {
    HEADER_BYTES_MAX + size_of::<Reference>() + key.len() + value.len()
}

impl Drop for Outlet {
    fn drop(&mut self) {
        // If a pending push was dropped, the input is incomplete and must not be marked as ended.
        if !self.is_in_push {
            _ = self.filled.try_send(Filled { is_last: true, ..std::mem::take(&mut self.open) });
        }
    }
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outlet").finish_non_exhaustive()
    }
}
