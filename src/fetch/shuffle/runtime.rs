//! A fetcher thread's runtime and sockets: tokio-uring, or plain tokio under TLS and where io_uring
//! is refused.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_channel::Receiver;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_uring::buf::{IoBuf, IoBufMut};

use super::Fetcher;
use super::descriptor::Descriptor;
use super::names::Names;
use super::network::{Network, Socket};
use super::pool::Pool;
use crate::io::{Duplex, Tap, Tls};
use crate::memory::Page;
use crate::report::Backend;

/// The largest `SO_RCVLOWAT`. Waking once for this many bytes, and not for each packet, halves the
/// cost of receiving.
const LOW_WATER_BYTES: u64 = 512 << 10;

/// How far the kernel lets a receive buffer grow by itself: the default of `net.ipv4.tcp_rmem`.
const TUNED_BUFFER_BYTES: u64 = 6 << 20;

const IDLE_CONNECTIONS_MAX: usize = 256;

/// How long to wait for a reply on a reused connection. A server or a proxy can leave a connection
/// open and never read it again, and reconnecting is cheaper than waiting out the read timeout.
const REUSED_SILENCE_MAX: Duration = Duration::from_secs(1);

/// What the fetcher threads of a node share.
pub(crate) struct Hosts {
    epoch: Instant,
    names: Names,
    pool: Mutex<Pool<std::net::TcpStream>>,
}

impl Hosts {
    /// `descriptors` is how many files and connections the node's merges may keep open. The pool
    /// keeps up to an eighth as many idle connections besides.
    pub fn new(descriptors: usize) -> Arc<Self> {
        let pool = Pool::new((descriptors / 8).min(IDLE_CONNECTIONS_MAX)).into();
        Arc::new(Self { epoch: Instant::now(), names: Names::of_system(), pool })
    }
}

pub(crate) enum FetchRuntime {
    Uring(tokio_uring::Runtime),
    Epoll(tokio::runtime::Runtime),
}

impl FetchRuntime {
    pub fn new(backend: Backend) -> io::Result<Self> {
        match backend {
            Backend::IoUring => tokio_uring::Runtime::new(&tokio_uring::builder()).map(Self::Uring),
            Backend::Sync => {
                tokio::runtime::Builder::new_current_thread().enable_all().build().map(Self::Epoll)
            }
        }
    }

    /// The body of a fetcher thread.
    pub fn serve(self, fetchers: &Receiver<Fetcher>, hosts: Arc<Hosts>) {
        let uring = matches!(self, Self::Uring(_));
        let serve = async {
            let mut running = tokio::task::JoinSet::new();
            while let Ok(fetcher) = fetchers.recv().await {
                while running.try_join_next().is_some() {}
                let tls = fetcher.settings().tls.clone();
                running.spawn_local(fetcher.run(Sockets { hosts: Arc::clone(&hosts), uring, tls }));
            }
            // A tokio-uring socket must be dropped while its runtime is running.
            running.shutdown().await;
        };
        match self {
            Self::Uring(runtime) => runtime.block_on(serve),
            Self::Epoll(runtime) => tokio::task::LocalSet::new().block_on(&runtime, serve),
        }
    }
}

struct Sockets {
    hosts: Arc<Hosts>,
    uring: bool,
    tls: Option<Tls>,
}

impl Network for Sockets {
    type Socket = Connection;

    fn now(&self) -> Duration {
        self.hosts.epoch.elapsed()
    }

    async fn sleep(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    async fn open(
        &self,
        host: &str,
        request: Vec<u8>,
        patience: Duration,
    ) -> io::Result<Connection> {
        // Close one idle connection to this host first, since the server limits its connections.
        drop(self.hosts.pool.lock().take(host));
        let open = async {
            let mut stream = match self.connect(host).await {
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
                        && self.hosts.pool.lock().clear() =>
                {
                    self.hosts.names.forget(host);
                    self.connect(host).await?
                }
                stream => stream?,
            };
            let Some(tls) = &self.tls else {
                stream.write_all(&request).await?;
                return self.adopt(stream, self.now(), patience);
            };
            let fd = stream.as_raw_fd();
            let mut stream = tls.handshake(stream, host).await?;
            stream.write_all(&request).await?;
            stream.flush().await?;
            Ok(Connection::new(Stream::Tls(stream), fd, self.now(), patience))
        };
        let connection = timeout(patience, open).await.unwrap_or_else(|_| Err(silent(patience)));
        connection.inspect_err(|_| self.hosts.names.forget(host))
    }

    async fn reuse(&self, host: &str, request: &[u8], patience: Duration) -> Option<Connection> {
        let (stream, opened_at) = self.hosts.pool.lock().take(host)?;
        let send = async {
            stream.set_nonblocking(true)?;
            // If the idle socket is readable, it was closed or has bytes that we did not ask for.
            if !stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            let mut stream = TcpStream::from_std(stream)?;
            let limit = patience.min(REUSED_SILENCE_MAX);
            timeout(limit, stream.write_all(request)).await??;
            // After a request that follows a reply, Linux delays its ACKs by 40 ms. A server with
            // Nagle's algorithm would wait for one before it sends what follows the head.
            SockRef::from(&stream).set_tcp_quickack(true)?;
            timeout(limit, stream.peek(&mut [0])).await??;
            self.adopt(stream, opened_at, patience)
        };
        send.await.inspect_err(|_| self.stop_keeping(host)).ok()
    }

    fn may_keep(&self, host: &str) -> bool {
        self.hosts.pool.lock().wants(host, self.now())
    }

    fn keep(&self, host: &str, mut connection: Connection) {
        connection.descriptor.set_low_water(1);
        // Duplicate the descriptor: another thread may send the next request, and tokio-uring
        // cannot give up its own descriptor.
        let Ok(fd) = connection.descriptor.as_fd().try_clone_to_owned() else { return };
        connection.is_kept = true;
        if self.hosts.pool.lock().put(host, fd.into(), connection.opened_at, self.now()) {
            let hosts = Arc::clone(&self.hosts);
            tokio::task::spawn_local(async move {
                let expire = || hosts.pool.lock().expire(hosts.epoch.elapsed());
                while let Some(pause) = expire() {
                    tokio::time::sleep(pause).await;
                }
            });
        }
    }

    fn stop_keeping(&self, host: &str) {
        self.hosts.pool.lock().avoid(host, self.now());
    }
}

impl Sockets {
    async fn connect(&self, host: &str) -> io::Result<TcpStream> {
        TcpStream::connect(&self.hosts.names.resolve(host, self.now()).await?[..]).await
    }

    /// tokio-uring has no timeouts, so a request is sent with tokio, which then hands the socket
    /// over.
    fn adopt(
        &self,
        stream: TcpStream,
        opened_at: Duration,
        patience: Duration,
    ) -> io::Result<Connection> {
        let fd = stream.as_raw_fd();
        let stream = if self.uring {
            let stream = stream.into_std()?;
            stream.set_nonblocking(false)?;
            Stream::Uring(tokio_uring::net::TcpStream::from_std(stream))
        } else {
            Stream::Epoll(stream)
        };
        Ok(Connection::new(stream, fd, opened_at, patience))
    }
}

struct Connection {
    /// Declared before `stream`, so that it is dropped before the socket is closed.
    descriptor: Descriptor,
    stream: Stream,
    patience: Duration,
    opened_at: Duration,
    /// Whether the pool has the socket too, under another descriptor.
    is_kept: bool,
}

enum Stream {
    Uring(tokio_uring::net::TcpStream),
    Epoll(TcpStream),
    Tls(Box<dyn Duplex>),
}

impl Connection {
    /// `stream` owns `fd`.
    fn new(stream: Stream, fd: RawFd, opened_at: Duration, patience: Duration) -> Self {
        // SAFETY: the connection keeps `stream` until after it has dropped `descriptor`.
        let descriptor = unsafe { Descriptor::new(fd) };
        Self { descriptor, stream, patience, opened_at, is_kept: false }
    }
}

impl Socket for Connection {
    async fn receive(
        &mut self,
        page: Page,
        limit_bytes: usize,
        owed_bytes: u64,
    ) -> (Page, io::Result<()>) {
        let Self { stream, descriptor, patience, .. } = self;
        // Under TLS, some of `owed_bytes` may already be in the TLS library's buffer.
        let owed_bytes = if matches!(stream, Stream::Tls(_)) { 0 } else { owed_bytes };
        // Round down to a power of two, so that the mark seldom changes. Only a change costs a
        // system call.
        let step_bytes =
            owed_bytes.min(LOW_WATER_BYTES).checked_ilog2().map_or(1, |bits| 1 << bits);
        descriptor.set_low_water(step_bytes);
        let mut read = pin!(stream.read(RecvBuffer { page, limit_bytes }));
        if let Ok(result) = timeout(*patience, &mut read).await {
            return result;
        }
        // The peer may only be slow: accept any bytes below the low-water mark.
        if descriptor.has_bytes_waiting() {
            descriptor.set_low_water(1);
            if let Ok(result) = timeout(*patience, &mut read).await {
                return result;
            }
        }
        // The pending read must complete to give the page back.
        descriptor.shut_down();
        (read.await.0, Err(silent(*patience)))
    }

    fn tap(&self) -> Option<Tap> {
        (!matches!(self.stream, Stream::Tls(_))).then(|| self.descriptor.tap())
    }

    fn limit_buffer(&mut self, mut bytes: u64) {
        if matches!(self.stream, Stream::Tls(_)) {
            bytes = bytes.saturating_sub(Tls::BUFFER_BYTES).max(bytes / 2);
        }
        if bytes < TUNED_BUFFER_BYTES {
            self.descriptor.limit_buffer(bytes);
        }
    }

    /// A receiver sees a loss as out-of-order packets.
    fn has_lost_packets(&self) -> bool {
        const REORDERED_PACKETS_MAX: u32 = 16;
        self.descriptor.packets_out_of_order() > REORDERED_PACKETS_MAX
    }
}

impl Stream {
    async fn read(&mut self, mut window: RecvBuffer) -> (Page, io::Result<()>) {
        loop {
            let result;
            (result, window) = match self {
                Self::Uring(stream) => stream.read(window).await,
                Self::Epoll(stream) => (stream.read(window.bytes()).await, window),
                Self::Tls(stream) => (stream.read(window.bytes()).await, window),
            };
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
                let result = result.map(|len| window.page.set_len(window.page.len() + len));
                return (window.page, result);
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // tokio-uring keeps the page of an abandoned read until the read completes.
        if matches!(self.stream, Stream::Uring(_)) && !self.is_kept {
            self.descriptor.shut_down();
        }
    }
}

/// The start of a page's spare room, as a buffer that the kernel can own.
struct RecvBuffer {
    page: Page,
    limit_bytes: usize,
}

impl RecvBuffer {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.page.spare()[..self.limit_bytes]
    }
}

// SAFETY: the bytes are in the arena, where they stay when the `RecvBuffer` moves. None is claimed
// to be initialized, so nothing is read through `stable_ptr`.
unsafe impl IoBuf for RecvBuffer {
    fn stable_ptr(&self) -> *const u8 {
        self.page.as_ref().as_ptr_range().end
    }

    fn bytes_init(&self) -> usize {
        0
    }

    fn bytes_total(&self) -> usize {
        self.limit_bytes
    }
}

// SAFETY: as above, and `bytes` checks that `bytes_total` bytes from there belong to the page.
unsafe impl IoBufMut for RecvBuffer {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.bytes().as_mut_ptr()
    }

    unsafe fn set_init(&mut self, _: usize) {}
}

fn silent(patience: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("it was silent for {patience:?}"))
}
