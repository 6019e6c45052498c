//! Notices when one reduce's source reads another reduce of the same node.
//!
//! Such reduces can only finish together. So none of them may wait for memory that other reduces
//! hold while they are read, and the nested read must not block a thread of the node.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_lite::FutureExt;
use futures_lite::future::Boxed;

use crate::error::{Error, Result};

thread_local! {
    /// The reduce whose source this thread is polling, and whether this is one of its node's
    /// threads.
    static POLLING: RefCell<Option<(Arc<Nesting>, bool)>> = const { RefCell::new(None) };
}

/// One reduce's nesting state.
pub(crate) struct Nesting {
    /// Identifies the reduce's node.
    node: usize,
    is_nested: AtomicBool,
}

impl Nesting {
    pub fn new(node: usize) -> Arc<Self> {
        Arc::new(Self { node, is_nested: false.into() })
    }

    /// Whether this reduce reads another, or is read by one.
    pub fn is_nested(&self) -> bool {
        self.is_nested.load(SeqCst)
    }

    /// Marks `work` as a source of this reduce.
    pub fn around(
        self: &Arc<Self>,
        is_on_node: bool,
        mut work: Boxed<Result<()>>,
    ) -> Boxed<Result<()>> {
        struct Restore(Option<(Arc<Nesting>, bool)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                POLLING.set(self.0.take());
            }
        }
        let own = Arc::clone(self);
        Box::pin(poll_fn(move |cx| {
            let is_on_node = is_on_node || own.is_on_node();
            let _outer = Restore(POLLING.replace(Some((Arc::clone(&own), is_on_node))));
            work.poll(cx)
        }))
    }

    /// Notes a read of this reduce. If the reader is a source of a reduce on the same node, marks
    /// both reduces as nested.
    pub fn note_read(&self) {
        if let Some((outer, _)) = self.outer() {
            [self, &outer].into_iter().for_each(|reduce| reduce.is_nested.store(true, SeqCst));
        }
    }

    /// Refuses a blocking read of this reduce where that would hold a thread that the read may
    /// need.
    pub fn check_may_block(&self) -> Result<()> {
        const WHY: &str =
            "a source must not block on a reduce of its own node; use next_record_async";
        if self.is_on_node() { Err(Error::Invalid(WHY.into())) } else { Ok(()) }
    }

    fn is_on_node(&self) -> bool {
        self.outer().is_some_and(|(_, is_on_node)| is_on_node)
    }

    fn outer(&self) -> Option<(Arc<Self>, bool)> {
        let polling = POLLING.try_with(|polling| polling.borrow().clone());
        polling.ok().flatten().filter(|(outer, _)| outer.node == self.node)
    }
}
