//! What a fetcher needs from the outside world.

use std::io;
use std::time::Duration;

use crate::memory::Page;

/// Sockets and a clock, for the tasks of one thread.
pub(crate) trait Network {
    type Socket: Socket;

    /// The time since some fixed moment, the same on every thread.
    fn now(&self) -> Duration;

    async fn sleep(&self, duration: Duration);

    /// Connects to `host:port` and sends `request`. Each wait, now and later, lasts up to `timeout`.
    async fn open(
        &self,
        host: &str,
        request: Vec<u8>,
        timeout: Duration,
    ) -> io::Result<Self::Socket>;
}

pub(crate) trait Socket {
    /// Appends up to `limit_bytes` to `page`, and nothing only at the end of the stream. It may
    /// wait for as many as `owed_bytes`, which the peer is known to be sending.
    ///
    /// The page comes back even after an error. If this is dropped, the page is freed once the kernel
    /// has let go of it.
    async fn receive(
        &mut self,
        page: Page,
        limit_bytes: usize,
        owed_bytes: u64,
    ) -> (Page, io::Result<()>);

    /// Keeps the kernel from buffering more than about `bytes` for this socket.
    fn limit_buffer(&mut self, bytes: u64);
}
