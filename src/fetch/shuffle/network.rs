//! What a fetcher needs from the outside world.

use std::io;
use std::time::Duration;

use crate::io::Tap;
use crate::memory::Page;

/// Sockets and a clock, for the tasks of one thread.
pub(crate) trait Network {
    type Socket: Socket;

    /// The time since some fixed moment, the same on every thread.
    fn now(&self) -> Duration;

    async fn sleep(&self, duration: Duration);

    /// Connects to `host:port` and sends `request`. Each wait, now and later, lasts up to
    /// `timeout`.
    async fn open(
        &self,
        host: &str,
        request: Vec<u8>,
        timeout: Duration,
    ) -> io::Result<Self::Socket>;

    /// As [`open`](Self::open), on an idle connection to `host`, if there is one that seems alive.
    async fn reuse(&self, host: &str, request: &[u8], timeout: Duration) -> Option<Self::Socket>;

    /// Whether to ask `host` to keep a connection open.
    fn may_keep(&self, host: &str) -> bool;

    /// Takes a connection whose reply has been read to its end, for the next request to `host`.
    fn keep(&self, host: &str, socket: Self::Socket);

    /// Closes the idle connections to `host`, and keeps none for a while.
    fn stop_keeping(&self, host: &str);
}

pub(crate) trait Socket {
    /// Appends up to `limit_bytes` to `page`. Appending nothing means the end of the stream. The
    /// call may wait until `owed_bytes` have come, which the peer is known to be sending.
    ///
    /// The page comes back even after an error. If this is dropped, the page is freed once the
    /// kernel has let go of it.
    async fn receive(
        &mut self,
        page: Page,
        limit_bytes: usize,
        owed_bytes: u64,
    ) -> (Page, io::Result<()>);

    /// A way to read the connection between calls of `receive`, or `None` under TLS.
    fn tap(&self) -> Option<Tap>;

    /// Keeps the kernel from buffering more than about `bytes` for this socket.
    fn limit_buffer(&mut self, bytes: u64);

    /// Whether packets have been lost on their way here.
    fn has_lost_packets(&self) -> bool;
}
