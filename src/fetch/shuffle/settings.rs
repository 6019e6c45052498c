//! How a reduce talks to shuffle servers, and what it tells its caller about failures.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::format::shuffle::{HmacAlgorithm, Secret};
use crate::io::Tls;

type OnFailure = Arc<dyn Fn(&FetchFailure<'_>) + Send + Sync>;
type OnFetched = Arc<dyn Fn(u32) + Send + Sync>;
type OnTransfer = Arc<dyn Fn(&str, u64, Duration) + Send + Sync>;

/// What a [`Job`](crate::Job) needs to fetch from Hadoop's ShuffleHandler, or from a server like
/// it.
#[derive(Clone)]
pub struct Shuffle {
    pub(crate) job_id: String,
    pub(crate) partition: u32,
    key: Vec<u8>,
    algorithm: HmacAlgorithm,
    pub(crate) read_timeout: Duration,
    pub(crate) retry_for: Duration,
    pub(super) maps_can_rerun: bool,
    keep_alive: bool,
    pub(crate) tls: Option<Tls>,
    pub(super) on_failure: Option<OnFailure>,
    pub(super) on_fetched: Option<OnFetched>,
    pub(super) on_transfer: Option<OnTransfer>,
}

impl Shuffle {
    /// `secret` is the job token's raw HMAC key.
    pub fn new(job_id: impl Into<String>, partition: u32, secret: impl Into<Vec<u8>>) -> Self {
        Self {
            job_id: job_id.into(),
            partition,
            key: secret.into(),
            algorithm: HmacAlgorithm::default(),
            read_timeout: Duration::from_secs(60),
            retry_for: Duration::from_secs(180),
            maps_can_rerun: false,
            keep_alive: true,
            tls: None,
            on_failure: None,
            on_fetched: None,
            on_transfer: None,
        }
    }

    /// The algorithm that the servers sign with. SHA-1 by default, as in Hadoop.
    #[must_use]
    pub fn hmac(mut self, algorithm: HmacAlgorithm) -> Self {
        self.algorithm = algorithm;
        self
    }

    /// Speaks HTTPS, as Hadoop does under `mapreduce.shuffle.ssl.enabled`. A certificate is checked
    /// against the name in [`Source::shuffle`](crate::Source::shuffle). Each request has its own
    /// connection.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls(mut self, config: Arc<rustls::ClientConfig>) -> Self {
        self.tls = Some(Tls::client(config));
        self
    }

    /// How long a connection may be silent, or take to open, before it is dropped. A minute by
    /// default. Zero means no limit, as in Hadoop.
    #[must_use]
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.read_timeout = if timeout.is_zero() { Duration::MAX } else { timeout };
        self
    }

    /// How long a map or a host may keep failing before the reduce does. Three minutes by default.
    ///
    /// Waiting fixes neither a wrong secret nor damaged data, so those get only a few quick tries.
    #[must_use]
    pub fn retry_for(mut self, duration: Duration) -> Self {
        self.retry_for = duration;
        self
    }

    /// Says that the caller can have a failing map run again, and then adds the new attempt. Every
    /// failure is then retried for the whole of [`retry_for`](Self::retry_for), to give it time. A
    /// failing host is asked for all of its maps without a pause, so that the caller hears of each.
    #[must_use]
    pub fn maps_can_rerun(mut self, can_rerun: bool) -> Self {
        self.maps_can_rerun = can_rerun;
        self
    }

    /// Whether a connection may serve several requests, also those of the node's other reduces. On
    /// by default. An idle connection counts against its server's limit for about a second at most.
    #[must_use]
    pub fn keep_alive(mut self, keep_alive: bool) -> Self {
        self.keep_alive = keep_alive;
        self
    }

    /// Called for each map blamed in each failed fetch, on a fetcher's thread. It must not block.
    #[must_use]
    pub fn on_failure(
        mut self,
        callback: impl Fn(&FetchFailure<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.on_failure = Some(Arc::new(callback));
        self
    }

    /// Called with a map's number once its output has been staged, on a fetcher's thread. It must
    /// not block. It is not called for a map output that is read in one pass.
    #[must_use]
    pub fn on_fetched(mut self, callback: impl Fn(u32) + Send + Sync + 'static) -> Self {
        self.on_fetched = Some(Arc::new(callback));
        self
    }

    /// Called for each staged map output with its host, its size, and the time that it took without
    /// any wait for memory. It must not block.
    #[doc(hidden)]
    #[must_use]
    pub fn on_transfer(
        mut self,
        callback: impl Fn(&str, u64, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.on_transfer = Some(Arc::new(callback));
        self
    }

    /// Any reduce may take an idle connection, but TLS settings belong to one reduce. So TLS
    /// connections are never reused.
    pub(super) fn reuses_connections(&self) -> bool {
        self.keep_alive && self.tls.is_none()
    }

    pub(crate) fn secret(&self) -> Secret<'_> {
        Secret { algorithm: self.algorithm, key: &self.key }
    }
}

impl fmt::Debug for Shuffle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shuffle")
            .field("job_id", &self.job_id)
            .field("partition", &self.partition)
            .finish_non_exhaustive()
    }
}

/// One failed try at one map output.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FetchFailure<'a> {
    /// The map's number.
    pub map: u32,
    /// The attempt that was asked for.
    pub attempt: &'a str,
    /// The server, as it was given.
    pub host: &'a str,
    /// How often this attempt has failed now.
    pub tries: u32,
    /// How far the fetch got.
    pub kind: FailureKind,
    /// What happened, in words.
    pub problem: &'a str,
}

/// How a fetch failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The host could not be reached.
    Connect,
    /// The server did not reply, or reported an error of its own.
    Server,
    /// The server refused the request, or did not prove that it knows the secret.
    Handshake,
    /// The reply stalled or ended early.
    Read,
    /// The reply was not the map output that was asked for, or was damaged.
    Data,
}
