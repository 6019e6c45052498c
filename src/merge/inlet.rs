//! The mailbox in which an input's source task leaves blocks, and learns how many are wanted.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::block::Block;

pub(super) struct Inlet {
    state: Mutex<State>,
    /// Whether the input is a supply that may [pause](Status::Paused).
    pub may_pause: bool,
}

#[derive(Default)]
struct State {
    blocks: Vec<Arc<Block>>,
    /// The next piece of the value of a long record.
    piece: Option<Block>,
    status: Status,
    /// The source goes on until it has loaded this position.
    wanted: u64,
    source: Option<Waker>,
    reader: Option<Waker>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Status {
    /// More blocks will come on request, without waiting for slabs to free any.
    #[default]
    Flowing,
    /// The caller's code is slow or is waiting, so a slab does not wait to be full.
    Paused,
    /// The source waits for slabs to free some blocks.
    OutOfRoom,
    /// Every record has been given, and the input has passed its last checks.
    Ended,
}

/// The source's side.
impl Inlet {
    pub fn new(may_pause: bool) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), may_pause })
    }

    /// Waits until the merge wants what follows `loaded`.
    pub async fn demand(&self, loaded: u64) {
        self.source_waits_until(|state| state.wanted > loaded).await;
    }

    pub fn push(&self, blocks: impl Iterator<Item = Arc<Block>>, status: Status) {
        self.tell_reader(|state| {
            state.blocks.extend(blocks);
            state.status = status;
        });
    }

    pub fn set_status(&self, status: Status) {
        self.push(std::iter::empty(), status);
    }

    /// Hands over a piece of a long value, and waits until it has been taken.
    pub async fn give_piece(&self, piece: Block) {
        self.tell_reader(|state| state.piece = Some(piece));
        self.source_waits_until(|state| state.piece.is_none()).await;
    }

    fn tell_reader(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let reader = state.reader.take();
        drop(state);
        reader.into_iter().for_each(Waker::wake);
    }

    async fn source_waits_until(&self, holds: impl Fn(&State) -> bool) {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            if holds(&state) {
                return Poll::Ready(());
            }
            state.source = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

/// The merge's side.
impl Inlet {
    /// Appends the new blocks to `blocks`, and asks for those up to the position `wanted`. `reader`
    /// is woken at the next change.
    pub fn exchange(
        &self,
        blocks: &mut Vec<Arc<Block>>,
        wanted: u64,
        reader: Option<&Waker>,
    ) -> Status {
        let mut state = self.state.lock();
        blocks.append(&mut state.blocks);
        state.wanted = wanted;
        state.reader = reader.cloned();
        let is_short = blocks.last().is_none_or(|last| last.end() < wanted);
        let (status, source) = (state.status, state.source.take_if(|_| is_short));
        drop(state);
        source.into_iter().for_each(Waker::wake);
        status
    }

    /// The next piece of the long value. The previous piece must have been dropped.
    pub fn poll_piece(&self, cx: &mut Context<'_>) -> Poll<Block> {
        let mut state = self.state.lock();
        let Some(piece) = state.piece.take() else {
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let source = state.source.take();
        drop(state);
        source.into_iter().for_each(Waker::wake);
        Poll::Ready(piece)
    }
}
