//! Serves one job's map outputs as Hadoop's `ShuffleHandler` does.
//!
//! Invariant: a file is opened only for a request that is signed with the job's secret, and only
//! at a path that the caller's lookup gave. No part of a request ever becomes part of a path here.
//!
//! ```
//! use ringmerge::serve::{MapFiles, Server};
//!
//! let locate = |attempt_id: &str| {
//!     (attempt_id == "attempt_1_0001_m_000000_0").then(|| MapFiles {
//!         data: "map0/file.out".into(),
//!         index: "map0/file.out.index".into(),
//!     })
//! };
//! let server = Server::builder("job_1_0001", *b"the job's secret", locate).start("127.0.0.1:0")?;
//! assert_ne!(server.address().port(), 0);
//! # Ok::<(), std::io::Error>(())
//! ```

mod catalog;
mod connection;
mod meter;
mod pacer;
mod reply;
mod request;
mod send;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal};
use socket2::{Domain, Socket, Type};
use tokio::runtime::Runtime;

use crate::format::shuffle::HmacAlgorithm;
use crate::io::Tls;
use catalog::Catalog;
pub use catalog::MapFiles;
use meter::Counters;
#[doc(hidden)]
pub use meter::Stats;
use pacer::Pacer;
#[doc(hidden)] // For fuzzing.
pub use request::parse as parse_request;

/// A running server. Dropping it closes its connections and ends its threads.
pub struct Server {
    address: SocketAddr,
    meter: Arc<Counters>,
    /// Taken only by `drop`.
    runtime: Option<Runtime>,
}

/// The settings of a [`Server`] that has not started.
#[must_use]
pub struct ServerBuilder {
    service: Service,
    threads: NonZeroUsize,
    connections_max: Option<NonZeroUsize>,
}

/// What every connection shares.
struct Service {
    job_id: String,
    secret: Vec<u8>,
    hmac: HmacAlgorithm,
    tls: Option<Tls>,
    catalog: Catalog,
    keep_alive: bool,
    idle_timeout: Duration,
    stall_timeout: Duration,
    pacer: Option<Pacer>,
    meter: Arc<Counters>,
}

impl Server {
    /// Describes a server of the job `job_id` for clients that know `secret`.
    ///
    /// `locate` gives the files of a map attempt, or `None` if the job has no such attempt. It is
    /// called on the server's threads, with ids of letters, digits and underscores. An attempt's
    /// files must not change once they have been served.
    pub fn builder(
        job_id: impl Into<String>,
        secret: impl Into<Vec<u8>>,
        locate: impl Fn(&str) -> Option<MapFiles> + Send + Sync + 'static,
    ) -> ServerBuilder {
        let service = Service {
            job_id: job_id.into(),
            secret: secret.into(),
            hmac: HmacAlgorithm::default(),
            tls: None,
            catalog: Catalog::new(Box::new(locate)),
            keep_alive: false,
            idle_timeout: Duration::from_secs(5),
            stall_timeout: Duration::from_secs(180),
            pacer: None,
            meter: Arc::default(),
        };
        let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        ServerBuilder { service, threads, connections_max: None }
    }

    /// The address that the server listens on, with the port that was picked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What the server has done since it started.
    #[doc(hidden)]
    pub fn stats(&self) -> Stats {
        self.meter.read()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting for the threads would panic inside a caller's own runtime.
        if tokio::runtime::Handle::try_current().is_ok()
            && let Some(runtime) = self.runtime.take()
        {
            runtime.shutdown_background();
        }
    }
}

impl ServerBuilder {
    /// The number of threads. The default is one for each core that the process may use.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = threads;
        self
    }

    /// The algorithm that requests and replies are signed with. SHA-1 by default, as in Hadoop.
    pub fn hmac(mut self, algorithm: HmacAlgorithm) -> Self {
        self.service.hmac = algorithm;
        self
    }

    /// Speaks HTTPS, as Hadoop does under `mapreduce.shuffle.ssl.enabled`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: Arc<rustls::ServerConfig>) -> Self {
        self.service.tls = Some(Tls::server(config));
        self
    }

    /// Clients beyond this many get status 429, and try again later. The default is 4096, or as
    /// many as the limit on open files allows.
    pub fn max_connections(mut self, connections: NonZeroUsize) -> Self {
        self.connections_max = Some(connections);
        self
    }

    /// Keeps connections open for every client, and not only for those that ask with
    /// `keepAlive=true`. Off by default, as in Hadoop.
    pub fn keep_alive(mut self, always: bool) -> Self {
        self.service.keep_alive = always;
        self
    }

    /// How long a client has to send a whole request. The default is 5 seconds.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.service.idle_timeout = timeout;
        self
    }

    /// How long a client may leave a reply unread. The default is 3 minutes, since a reducer
    /// stops reading while it spills.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.service.stall_timeout = timeout;
        self
    }

    /// Limits what all connections together send. There is no limit by default.
    pub fn rate(mut self, bytes_per_second: NonZeroU64) -> Self {
        self.service.pacer = Some(Pacer::new(bytes_per_second));
        self
    }

    /// Listens on the first address that `address` resolves to, and starts the threads.
    ///
    /// # Errors
    ///
    /// The secret is empty, or the address cannot be listened on.
    pub fn start(self, address: impl ToSocketAddrs) -> io::Result<Server> {
        if self.service.secret.is_empty() {
            let reason = "the secret is empty, so anyone could read the job";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        let connections_max = match self.connections_max {
            Some(connections) => connections.get(),
            None => default_connections_max(self.threads.get())?,
        };
        let listener = listen(address)?;
        let address = listener.local_addr()?;
        let meter = Arc::clone(&self.service.meter);
        let runtime = runtime(self.threads.get(), Arc::clone(&meter))?;
        let mut server = Server { address, meter, runtime: None };
        let runtime = server.runtime.insert(runtime);
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let service = Arc::new(self.service);
        runtime.spawn(connection::accept(listener, address.port(), service, connections_max));
        Ok(server)
    }
}

/// A connection holds its socket and at most one file, and each thread at most one more file.
fn default_connections_max(threads: usize) -> io::Result<usize> {
    let (open_files_max, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let reserved = (connection::REFUSALS_MAX + threads + 32) as u64;
    Ok((open_files_max.saturating_sub(reserved) / 2).clamp(1, 4096) as usize)
}

fn listen(address: impl ToSocketAddrs) -> io::Result<std::net::TcpListener> {
    let address = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    // The backlog is large because reducers start together. The kernel caps it at
    // `net.core.somaxconn`.
    socket.listen(4096)?;
    Ok(socket.into())
}

fn runtime(threads: usize, meter: Arc<Counters>) -> io::Result<Runtime> {
    let started = AtomicUsize::new(0);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name_fn(move || format!("serve-{}", started.fetch_add(1, Ordering::Relaxed)))
        // `sendfile` has no MSG_NOSIGNAL, and the process may not be ignoring SIGPIPE.
        .on_thread_start(|| SigSet::from(Signal::SIGPIPE).thread_block().expect("a valid signal"))
        .on_thread_park(move || meter.charge_cpu())
        .enable_all()
        .build()
}
