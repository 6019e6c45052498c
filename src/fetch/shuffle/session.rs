//! Passes what the caller says of its maps to the scheduler, and wakes the fetchers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use event_listener::Event;
use parking_lot::Mutex;

use super::Shuffle;
use super::scheduler::{self, Scheduler};
use crate::error::{Error, Result};
use crate::format::shuffle::{self, REQUEST_LINE_MAX};
use crate::memory::Limits;
use crate::report::Tally;

/// One reduce's shuffle: what its fetchers and its caller share.
pub(crate) struct Session {
    pub(super) settings: Shuffle,
    pub(super) scheduler: Mutex<Scheduler>,
    pub(super) changed: Event,
    pub(super) tally: Arc<Tally>,
    /// How many more fetchers may be started to open connections for one pass.
    spare_fetchers: AtomicUsize,
    /// How many one-pass connections have lost packets at their start.
    lossy_connections: AtomicU32,
}

impl Session {
    pub fn new(settings: Shuffle, maps: u32, limits: &Limits, tally: Arc<Tally>) -> Result<Self> {
        check_id(&settings.job_id)?;
        // 80 bytes cover the request line's fixed text and the partition number.
        let ids_bytes_max = REQUEST_LINE_MAX - settings.job_id.len() - 80;
        let Shuffle { retry_for, maps_can_rerun, .. } = settings;
        let connections = limits.streams_max();
        let scheduler = Scheduler::new(
            scheduler::SchedulerSettings { connections, ids_bytes_max, retry_for, maps_can_rerun },
            maps,
        );
        let spare_fetchers = (limits.openings_max() - connections).into();
        Ok(Self {
            settings,
            scheduler: Mutex::new(scheduler),
            changed: Event::new(),
            tally,
            spare_fetchers,
            lossy_connections: 0.into(),
        })
    }

    /// How many new fetchers replace one that now serves a one-pass connection: two while there
    /// are spares, or else one. Opening a connection is mostly waiting, so more fetchers may open
    /// connections at once than may stage map outputs.
    pub(super) fn successors(&self) -> usize {
        1 + usize::from(
            self.spare_fetchers
                .fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1))
                .is_ok(),
        )
    }

    /// Counts a connection that has lost packets, and fails once many have. A merge in one pass
    /// waits out each connection's retransmission timeouts in turn, whereas staging keeps the link
    /// busy with the other connections.
    pub(super) fn note_loss(&self) -> Result<()> {
        let (lossy, held) =
            (self.lossy_connections.fetch_add(1, Relaxed) + 1, self.tally.get().routes.one_pass);
        if lossy >= (held / 8).max(8) {
            Err(Error::Congested { connections: lossy })
        } else {
            Ok(())
        }
    }

    pub fn announce(&self, map: u32, host: &str, attempt: String) -> Result<()> {
        check_id(&attempt)?;
        if port_of(host).is_none() {
            return Err(Error::Invalid(format!(
                "{host:?} is not a HOST:PORT, such as node7:13562 or [::1]:13562"
            )));
        }
        self.tell(|scheduler| scheduler.handle_announce(map, host, attempt.into()));
        Ok(())
    }

    pub fn withdraw(&self, attempt: &str) {
        self.tell(|scheduler| scheduler.handle_withdraw(attempt));
    }

    /// The map needs no fetching.
    pub fn forget(&self, map: u32) {
        self.tell(|scheduler| scheduler.handle_done(map));
    }

    pub fn close(&self) {
        self.tell(Scheduler::handle_close);
    }

    pub(super) fn tell<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let output = change(&mut self.scheduler.lock());
        self.changed.notify(usize::MAX);
        output
    }
}

/// Ids go into a URL unescaped, so their characters are restricted.
fn check_id(id: &str) -> Result<()> {
    let quoted = || crate::format::quote(id.as_bytes());
    shuffle::is_valid_id(id).then_some(()).ok_or_else(|| {
        Error::Invalid(format!("{} is not a job or attempt id: letters, digits and _", quoted()))
    })
}

pub(super) fn port_of(host: &str) -> Option<u16> {
    let (name, port) = host.rsplit_once(':')?;
    port.parse()
        .ok()
        .filter(|_| !name.is_empty() && host.bytes().all(|byte| byte.is_ascii_graphic()))
}
