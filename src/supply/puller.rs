//! The merge's end of a supply: it asks for one buffer after another, and learns how the input has
//! ended.

use std::fmt;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use atomic_waker::AtomicWaker;
use bytes::Bytes;
use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use parking_lot::Mutex;

use super::outlet::{EmptyBuffer, Filled, Outlet};
use super::shared::SharedValues;
use crate::error::{BoxError, Error, Result};
use crate::format::ifile;
use crate::memory::Buffer;
use crate::task::queue::{self, Receiver, Sender};

type Produce = Box<dyn FnOnce(Outlet) -> Boxed<Result<(), BoxError>> + Send>;

/// The caller's code for one input. The lock only makes it `Sync`.
pub(crate) struct Producer(Mutex<Produce>);

impl Producer {
    pub fn new<F>(produce: impl FnOnce(Outlet) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        Self(Mutex::new(Box::new(move |outlet| produce(outlet).boxed())))
    }

    /// The supply of input `map`, and the work that feeds it. Run that anywhere, or
    /// [in place](Supply::with_work).
    pub fn start(self, map: u32) -> (Supply, Boxed<Result<()>>) {
        let ((requests, requested), (fill, filled)) = (queue::bounded(1), queue::bounded(2));
        let (succeed, success) = oneshot::channel();
        let work = async move {
            let produce = self.0.into_inner()(Outlet::new(requested, fill));
            produce.await.map_err(|cause| Error::Source { map, cause })?;
            _ = succeed.send(());
            Ok(())
        };
        let (work_in_place, puller, state) = (Mutex::new(None), Arc::default(), State::Flowing);
        (Supply { map, requests, filled, success, work_in_place, puller, state }, work.boxed())
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Producer")
    }
}

/// An input that the caller's code makes as it is needed: IFile records, and the end marker.
pub(crate) struct Supply {
    map: u32,
    requests: Sender<EmptyBuffer>,
    filled: Receiver<Filled>,
    success: oneshot::Receiver<()>,
    work_in_place: Mutex<Option<Boxed<Result<()>>>>,
    puller: Arc<Puller>,
    state: State,
}

/// The waker of work that runs in place. It wakes the task that is pulling, if one is waiting.
#[derive(Default)]
struct Puller(AtomicWaker);

impl Wake for Puller {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

#[derive(PartialEq)]
enum State {
    Flowing,
    /// Only the end marker is left to give.
    Exhausted,
    Ended,
}

impl Supply {
    /// Makes the task that pulls from this supply also poll `work`, which saves a hand-off between
    /// tasks for each buffer.
    pub fn with_work(self, work: Boxed<Result<()>>) -> Self {
        Self { work_in_place: Mutex::new(Some(work)), ..self }
    }

    /// Pulls the first bytes, up to `bytes`. If the input ends within them, so does the supply.
    pub async fn head(&mut self, bytes: usize) -> Result<Vec<u8>> {
        let bytes = Vec::with_capacity(bytes - ifile::END.len());
        let Filled { mut bytes, .. } =
            self.fill(EmptyBuffer { bytes, shared_bytes_max: None }).await?;
        if self.state == State::Exhausted {
            bytes.extend_from_slice(&ifile::END);
            self.state = State::Ended;
        }
        Ok(bytes)
    }

    /// Whether the producer runs on another task, where it may depend on other supplies' producers.
    pub fn is_stream(&self) -> bool {
        self.work_in_place.lock().is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    /// The next bytes, which are not empty, and the values that they refer to. Records of up to
    /// `shared_bytes_max` may be shared.
    pub async fn next(
        &mut self,
        buffer: impl FnOnce() -> Buffer<u8>,
        shared_bytes_max: Option<usize>,
    ) -> Result<Option<(Bytes, Option<SharedValues>)>> {
        if self.state == State::Flowing {
            let mut buffer = buffer();
            buffer.clear();
            let Filled { bytes, values, .. } = self
                .fill(EmptyBuffer { bytes: std::mem::take(&mut buffer), shared_bytes_max })
                .await?;
            if !bytes.is_empty() {
                *buffer = bytes;
                return Ok(Some((Bytes::from_owner(buffer), values)));
            }
        }
        let had_ended = std::mem::replace(&mut self.state, State::Ended) == State::Ended;
        Ok((!had_ended).then(|| (Bytes::from_static(&ifile::END), None)))
    }

    /// Has the producer fill a buffer. The buffer comes back empty only at the end of the input.
    async fn fill(&mut self, request: EmptyBuffer) -> Result<Filled> {
        let Self { map, requests, filled, success, work_in_place, puller, state } = self;
        // Drop the old waker: the work is polled next anyway, and a task that woke itself would
        // wake another thread too.
        drop(puller.0.take());
        assert!(requests.try_send(request).is_ok(), "one buffer is asked for at a time");
        let work = work_in_place.get_mut();
        let failure = async {
            if let Some(running) = work {
                let waker = Waker::from(Arc::clone(puller));
                let poll = |cx: &mut Context<'_>| {
                    puller.0.register(cx.waker());
                    running.poll(&mut Context::from_waker(&waker))
                };
                poll_fn(poll).await?;
                *work = None;
            }
            pending().await
        };
        let answer = async {
            let filled = filled.recv().await;
            if filled.as_ref().is_none_or(|filled| filled.is_last) {
                // If the work failed on another task, that task stops the reduce with the error.
                if success.await.is_err() {
                    pending::<()>().await;
                }
                *state = State::Exhausted;
            }
            filled.ok_or_else(|| Error::Abandoned { map: *map })
        };
        failure.or(answer).await
    }
}
