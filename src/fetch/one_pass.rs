//! Decides which map outputs are merged as they are read, and which are staged first.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_lock::{OnceCell, Semaphore, SemaphoreGuardArc};
use parking_lot::Mutex;

use super::landing::LENGTH_BYTES_MAX;
use crate::format::Codec;
use crate::memory::Room;
use crate::plan::Policy;
use crate::report::Staged;

/// How many leading bytes of a map output are needed to size its decoder.
pub(super) const CODEC_HEAD_BYTES: usize = 32;

/// The socket buffers of one reduce add up to this at most: what 200 Gbit/s has in flight over 20
/// ms.
const SOCKETS_BYTES_MAX: u64 = 512 << 20;

/// Whether a reduce merges map outputs as it reads them from files and servers.
///
/// A *staged* map output is read whole and verified before the merge starts. One that is read in
/// *one pass* needs no scratch and little memory, but its checksum comes at its end. So records can
/// reach you before the reduce fails on damage to them, and no other copy of the map can stand in.
/// Use it where the work can be thrown away and done again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnePass {
    /// Every map output is staged.
    #[default]
    Never,
    /// A map output is read in one pass if it is larger than the buffers needed for that, as far as
    /// memory and descriptors allow. If the network loses packets or a server has no connection
    /// to spare, the reduce fails, so that you can run it again with `Never`. The error is
    /// [`Error::Congested`](crate::Error::Congested) or
    /// [`Error::ServerFull`](crate::Error::ServerFull).
    Auto,
    /// Like `Auto`, but small map outputs are read in one pass too, and the reduce never fails with
    /// `Congested` or `ServerFull`. It ignores lost packets, and retries a full server for as long
    /// as any other failure.
    Always,
}

/// Decides which of a reduce's map outputs are read in one pass, and counts them.
pub(crate) struct Gate {
    pub(super) mode: OnePass,
    descriptors: Arc<Semaphore>,
    admitted: Arc<AtomicUsize>,
    /// How many map outputs were refused one pass, and so are staged.
    staged: AtomicUsize,
    /// The servers to which a connection is being held.
    #[cfg_attr(not(feature = "net"), expect(dead_code))]
    hosts: Mutex<HashSet<Arc<str>>>,
    /// Set once a server in `hosts` has refused another connection.
    server_is_full: OnceCell<()>,
}

/// Permission to read one map output in one pass. Dropping it frees its place for another.
pub(super) struct Pass {
    pub descriptor: SemaphoreGuardArc,
    /// What the kernel may buffer for its connection.
    #[cfg_attr(not(feature = "net"), expect(dead_code))]
    pub socket_bytes: u64,
    pub place: Admission,
}

pub(super) struct Admission(Option<Arc<AtomicUsize>>);

impl Admission {
    /// Keeps the place taken permanently, because the map output goes to the planner.
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.iter().for_each(|admitted| _ = admitted.fetch_sub(1, Relaxed));
    }
}

impl Gate {
    pub fn new(mode: OnePass, descriptors: Arc<Semaphore>) -> Self {
        let (admitted, staged, hosts, server_is_full) = Default::default();
        Self { mode, descriptors, admitted, staged, hosts, server_is_full }
    }

    /// The first check, which needs only a map output's length. Returns the size of its socket
    /// buffer.
    pub(super) fn consider(
        &self,
        body_bytes: u64,
        is_on_server: bool,
        policy: &Policy,
        room: impl FnOnce() -> Room,
    ) -> Result<u64, Staged> {
        let page_bytes = policy.page_bytes;
        let least_socket_bytes = u64::from(is_on_server) * (4 * page_bytes).min(512 << 10);
        let small_bytes = match self.mode {
            OnePass::Never => return Err(Staged::NotAsked),
            OnePass::Auto => 2 * page_bytes + least_socket_bytes,
            OnePass::Always => CODEC_HEAD_BYTES as u64,
        };
        if body_bytes <= small_bytes {
            return Err(self.refuse(Staged::Small));
        }
        if body_bytes > LENGTH_BYTES_MAX {
            return Err(self.refuse(Staged::Memory));
        }
        if !is_on_server {
            return Ok(0);
        }
        if self.server_is_full.is_initialized() {
            return Err(Staged::ServerLimit);
        }
        let share_bytes =
            (room().data_capacity / 4).min(SOCKETS_BYTES_MAX) / u64::from(policy.maps);
        Ok(share_bytes.min(body_bytes).max(least_socket_bytes))
    }

    /// The second check, for a map output that starts with `head`.
    pub(super) fn admit(
        &self,
        socket_bytes: u64,
        codec: Codec,
        head: &[u8],
        policy: &Policy,
        room: &Room,
    ) -> Result<Pass, Staged> {
        let mut shape = policy.map_shape;
        shape.socket_bytes = socket_bytes;
        shape.own.heap_bytes += codec.state_bytes(head) as u64;
        let before = self.admitted.fetch_add(1, Relaxed);
        let place = Admission(Some(Arc::clone(&self.admitted)));
        if before >= policy.one_pass_inputs(room, &shape) {
            return Err(self.refuse(Staged::Memory));
        }
        let descriptor = self.descriptors.try_acquire_arc();
        Ok(Pass {
            descriptor: descriptor.ok_or_else(|| self.refuse(Staged::Descriptors))?,
            socket_bytes,
            place,
        })
    }

    fn refuse(&self, reason: Staged) -> Staged {
        self.staged.fetch_add(1, Relaxed);
        reason
    }

    /// Completes when the connections that are held must be given up.
    pub async fn server_is_full(&self) {
        self.server_is_full.wait().await;
    }
}

#[cfg(feature = "net")]
impl Gate {
    /// Whether the next map output is likely to be read in one pass. It would then keep its
    /// connection, so it should be requested alone.
    pub(super) fn expects_one_pass(&self) -> bool {
        self.mode != OnePass::Never
            && !self.server_is_full.is_initialized()
            && 4 * self.admitted.load(Relaxed) >= self.staged.load(Relaxed)
    }

    pub(super) fn holds_connections(&self) -> bool {
        self.admitted.load(Relaxed) > 0
    }

    pub(super) fn note_connection(&self, host: &Arc<str>) {
        self.hosts.lock().insert(Arc::clone(host));
    }

    /// Notes that `host` refused a request. If the reduce holds connections to that host, they may
    /// be the reason, so the server is taken to be full.
    pub(super) async fn note_refusal(&self, host: &str) {
        if self.hosts.lock().contains(host) {
            let _ = self.server_is_full.set(()).await;
        }
    }
}
