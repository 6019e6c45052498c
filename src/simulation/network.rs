//! Shuffle servers in memory. A healthy host fails a few requests, and a *sick* host fails every request.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::data::Segment;
use super::world::{Actor, World};
use crate::fetch::shuffle::network::{Network, Socket};
use crate::fetch::shuffle::pool::Pool;
use crate::format::shuffle::{self, MapHeader, REQUEST_LINE_MAX};
use crate::io::Tap;
use crate::memory::Page;

pub const SECRET: &[u8] = b"simulated secret";
pub const PARTITION: u32 = 3;
pub const PORT: u16 = 13562;
pub const IDLE_SOCKETS_MAX: usize = 3;

/// A reduce whose maps cannot be rerun tolerates this many wrong replies for one attempt.
const WRONG_REPLIES_MAX: u32 = 3;

/// What goes wrong with one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Refused,
    Silent,
    Cut,
    Stalled,
    Busy,
    ServerError,
    SplicedError,
    Unauthorized,
    WrongHash,
    EndlessHead,
    Reordered,
    /// A header has the id of another map of the request.
    NeighboursId,
    WrongMap,
    WrongPartition,
    AbsurdLength,
    FlippedBit,
    DamagedSegment,
}

impl Mishap {
    pub const ALL: [Self; 17] = [
        Self::Refused,
        Self::Silent,
        Self::Cut,
        Self::Stalled,
        Self::Busy,
        Self::ServerError,
        Self::SplicedError,
        Self::Unauthorized,
        Self::WrongHash,
        Self::EndlessHead,
        Self::Reordered,
        Self::NeighboursId,
        Self::WrongMap,
        Self::WrongPartition,
        Self::AbsurdLength,
        Self::FlippedBit,
        Self::DamagedSegment,
    ];

    fn hangs(self) -> bool {
        matches!(self, Self::Silent | Self::Stalled)
    }

    /// Whether the reply is wrong, as opposed to late or short.
    fn is_wrong_reply(self) -> bool {
        !matches!(
            self,
            Self::Refused
                | Self::Silent
                | Self::Cut
                | Self::Stalled
                | Self::Busy
                | Self::ServerError
                | Self::Reordered
        )
    }
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub latency_us: usize,
    pub down_for: Duration,
    /// How many more requests will go wrong.
    pub mishaps: u32,
    pub wrong_replies: u32,
    /// If set, every request suffers this mishap.
    pub sickness: Option<Mishap>,
    /// Beyond this many open connections, the host answers 429.
    pub connections_max: Option<usize>,
    /// The host closes a connection that has not been read for this long.
    pub idle_for_max: Option<Duration>,
    pub loses_packets: bool,
    pub connections: Rc<()>,
}

impl Host {
    pub fn with_mishaps(mishaps: u32, maps_can_rerun: bool) -> Self {
        let wrong_replies = if maps_can_rerun { mishaps } else { WRONG_REPLIES_MAX };
        Self { mishaps, wrong_replies, ..Self::default() }
    }

    fn next_mishap(&mut self, world: &World) -> Option<Mishap> {
        if self.sickness.is_some() {
            return self.sickness;
        }
        if world.now() < self.down_for {
            return Some(Mishap::Refused);
        }
        if self.mishaps == 0 || world.one_in(2 + self.mishaps / 4) {
            return None;
        }
        self.mishaps -= 1;
        let mishap = Mishap::ALL[world.pick(..Mishap::ALL.len())];
        match self.wrong_replies.checked_sub(mishap.is_wrong_reply().into()) {
            Some(left) => self.wrong_replies = left,
            None => return Some(Mishap::Cut),
        }
        Some(mishap)
    }
}

pub struct Cluster {
    world: Rc<World>,
    pub hosts: RefCell<HashMap<String, Host>>,
    /// The map outputs, by attempt id. An attempt that is missing here has been lost.
    pub outputs: RefCell<HashMap<String, Segment>>,
    pub open_sockets: Cell<usize>,
    pool: RefCell<Pool<Connection>>,
    /// The hosts that have sent a wrong byte, or that can never send a whole map output.
    pub liars: RefCell<HashSet<String>>,
}

impl Cluster {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        Rc::new(Self {
            world: Rc::clone(world),
            hosts: RefCell::default(),
            outputs: RefCell::default(),
            open_sockets: Cell::default(),
            pool: Pool::new(IDLE_SOCKETS_MAX).into(),
            liars: RefCell::default(),
        })
    }

    fn note(&self, host: &str, mishap: Option<Mishap>) {
        mishap.inspect(|mishap| self.world.census.note(mishap));
        if self.hosts.borrow()[host].sickness.is_some()
            || mishap.is_some_and(Mishap::is_wrong_reply)
        {
            self.liars.borrow_mut().insert(host.into());
        }
    }

    fn reply(&self, request: &str, mishap: Option<Mishap>, is_sick: bool) -> Vec<u8> {
        let world = &self.world;
        let line = request.lines().next().unwrap();
        let target = line.split(' ').nth(1).unwrap();
        let url_hash = request.lines().find_map(|line| line.strip_prefix("UrlHash: ")).unwrap();
        assert!(line.len() <= REQUEST_LINE_MAX);
        assert!(shuffle::verify_url_hash(SECRET, PORT, target, url_hash.as_bytes()));

        let mut attempts: Vec<_> = target.split_once("&map=").unwrap().1.split(',').collect();
        if mishap == Some(Mishap::Reordered) {
            attempts.reverse();
        }
        if is_sick {
            // A mishap affects only one output, and a sick host must deliver none intact.
            attempts.truncate(1);
        }
        let is_any_lost = attempts.iter().any(|&id| !self.outputs.borrow().contains_key(id));
        let secret = if mishap == Some(Mishap::WrongHash) { b"another" } else { SECRET };
        // A sick host omits this header: a bit flip that hit it would leave the output intact.
        let is_kept = target.contains("&keepAlive=true") && !is_sick;
        let kept = if is_kept { "Connection: keep-alive\r\n" } else { "" };
        let mut reply = format!(
            "HTTP/1.1 200 OK\r\n{kept}name: mapreduce\r\nversion: 1.0.0\r\nReplyHash: {}\r\n\r\n",
            shuffle::reply_hash(secret, url_hash)
        )
        .into_bytes();
        let error = b"HTTP/1.1 500 Internal Server Error\r\n\r\n";
        match mishap {
            Some(Mishap::Silent) => return Vec::new(),
            Some(Mishap::Busy) => {
                return format!(
                    "HTTP/1.1 429 Busy\r\nRetry-After: {}\r\n\r\n",
                    world.pick(..3) * 500
                )
                .into();
            }
            Some(Mishap::ServerError) => return error.into(),
            Some(Mishap::Unauthorized) => return b"HTTP/1.1 401 Unauthorized\r\n\r\n".into(),
            Some(Mishap::EndlessHead) => {
                return [&b"HTTP/1.1 200 OK\r\nname: "[..], &[b'x'; 5000]].concat();
            }
            // For a lost output, Hadoop 3 sends an error at once, and Hadoop 2 sends it after a successful header.
            _ if is_any_lost && world.one_in(2) => return error.into(),
            _ if is_any_lost => return [&reply[..], error].concat(),
            _ => {}
        }

        let victim = world.pick(..attempts.len());
        for (index, &attempt) in attempts.iter().enumerate() {
            let mishap = mishap.filter(|_| index == victim);
            let id = match mishap {
                Some(Mishap::NeighboursId) => attempts[(index + 1) % attempts.len()],
                Some(Mishap::WrongMap) => "stranger",
                _ => attempt,
            };
            self.append_output(id, &self.outputs.borrow()[attempt], mishap, &mut reply);
        }
        let at = world.pick(..reply.len());
        match mishap {
            Some(Mishap::Cut | Mishap::Stalled) => reply.truncate(at),
            Some(Mishap::SplicedError) => drop(reply.splice(at.., *error)),
            Some(Mishap::FlippedBit) => reply[at] ^= 1 << world.pick(..8),
            _ => {}
        }
        reply
    }

    fn append_output(
        &self,
        id: &str,
        segment: &Segment,
        mishap: Option<Mishap>,
        reply: &mut Vec<u8>,
    ) {
        let mut header = MapHeader {
            attempt: id.into(),
            stored_bytes: segment.stored.len() as u64,
            raw_bytes: segment.raw_bytes,
            partition: PARTITION,
        };
        match mishap {
            Some(Mishap::WrongPartition) => header.partition += 1,
            Some(Mishap::AbsurdLength) => {
                header.raw_bytes = i64::MAX as u64 >> self.world.pick(1..40);
                header.stored_bytes = header.raw_bytes + 4;
            }
            _ => {}
        }
        header.encode(reply);
        let start = reply.len();
        reply.extend_from_slice(&segment.stored);
        if mishap == Some(Mishap::DamagedSegment) {
            let at = self.world.pick(start..reply.len());
            reply[at] ^= 1 << self.world.pick(..8);
        }
    }
}

impl Network for Rc<Cluster> {
    type Socket = Connection;

    fn now(&self) -> Duration {
        self.world.now()
    }

    async fn sleep(&self, duration: Duration) {
        self.world.sleep(duration).await;
    }

    async fn open(
        &self,
        host: &str,
        request: Vec<u8>,
        timeout: Duration,
    ) -> io::Result<Connection> {
        let Host { latency_us, sickness, connections_max, idle_for_max, .. } =
            self.hosts.borrow()[host];
        drop(self.pool.borrow_mut().take(host));
        self.world.sleep_up_to(latency_us).await;
        let open = Rc::strong_count(&self.hosts.borrow()[host].connections) - 1;
        let mut place = None;
        let mishap = if connections_max.is_some_and(|most| open >= most) {
            self.world.census.note("a server is full");
            Some(Mishap::Busy)
        } else {
            place = Some(Rc::clone(&self.hosts.borrow()[host].connections));
            self.hosts.borrow_mut().get_mut(host).unwrap().next_mishap(&self.world)
        };
        self.note(host, mishap);
        if mishap == Some(Mishap::Refused) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        self.open_sockets.set(self.open_sockets.get() + 1);
        let loses_packets = self.hosts.borrow()[host].loses_packets;
        let reply = self.reply(str::from_utf8(&request).unwrap(), mishap, sickness.is_some());
        Ok(Connection {
            loses_packets,
            cluster: Rc::clone(self),
            reply: Arc::new(Mutex::new(reply.into())),
            latency_us,
            _place: place,
            idle_for_max,
            read_at: None,
            hangs_for: mishap.is_some_and(Mishap::hangs).then_some(timeout),
            opened_at: self.now(),
        })
    }

    async fn reuse(&self, host: &str, request: &[u8], timeout: Duration) -> Option<Connection> {
        let (mut connection, _) = self.pool.borrow_mut().take(host)?;
        let mishap = match self.world.one_in(8) {
            true => Some(Mishap::Refused),
            false => self.hosts.borrow_mut().get_mut(host).unwrap().next_mishap(&self.world),
        };
        connection.hangs_for = mishap.is_some_and(Mishap::hangs).then_some(timeout);
        if mishap == Some(Mishap::Refused) {
            self.world.census.note("a kept connection has been closed");
            connection.reply.lock().clear();
        } else {
            self.world.census.note("a connection is reused");
            self.note(host, mishap);
            *connection.reply.lock() =
                self.reply(str::from_utf8(request).unwrap(), mishap, false).into();
        }
        Some(connection)
    }

    fn may_keep(&self, host: &str) -> bool {
        self.pool.borrow().wants(host, self.now())
    }

    fn keep(&self, host: &str, connection: Connection) {
        assert!(connection.read_at.is_none(), "a one-pass connection is kept");
        let opened_at = connection.opened_at;
        if self.pool.borrow_mut().put(host, connection, opened_at, self.now()) {
            let cluster = Rc::clone(self);
            self.world.spawn(Actor::Fetcher, async move {
                let expire = || cluster.pool.borrow_mut().expire(cluster.now());
                while let Some(pause) = expire() {
                    cluster.sleep(pause).await;
                }
            });
        }
    }

    fn stop_keeping(&self, host: &str) {
        self.pool.borrow_mut().avoid(host, self.now());
    }
}

pub struct Connection {
    cluster: Rc<Cluster>,
    reply: Arc<Mutex<Bytes>>,
    latency_us: usize,
    /// Set if the server hangs after its reply instead of closing: the time until a read times out.
    hangs_for: Option<Duration>,
    opened_at: Duration,
    _place: Option<Rc<()>>,
    idle_for_max: Option<Duration>,
    loses_packets: bool,
    /// When the connection was last read, if it is held open for a one-pass merge.
    read_at: Option<Duration>,
}

impl Socket for Connection {
    async fn receive(
        &mut self,
        mut page: Page,
        limit_bytes: usize,
        _: u64,
    ) -> (Page, io::Result<()>) {
        let world = &self.cluster.world;
        if self.read_at.zip(self.idle_for_max).is_some_and(|(at, most)| world.now() > at + most) {
            world.census.note("a connection is closed while it is idle");
            return (page, Ok(()));
        }
        world.sleep_up_to(self.latency_us).await;
        if let Some(timeout) = self.hangs_for.filter(|_| self.reply.lock().is_empty()) {
            world.sleep(timeout).await;
            return (page, Err(io::ErrorKind::TimedOut.into()));
        }
        let limit_bytes = if world.one_in(4) { world.pick(1..=limit_bytes) } else { limit_bytes };
        page.fill_from(&mut &take(&self.reply, limit_bytes)[..]);
        self.read_at = self.read_at.map(|_| world.now());
        (page, Ok(()))
    }

    fn tap(&self) -> Option<Tap> {
        let (world, reply) = (&self.cluster.world, Arc::clone(&self.reply));
        let rng = Mutex::new(fastrand::Rng::with_seed(world.pick(..) as u64));
        let tap = move |buffer: &mut [u8]| {
            let rng = &mut *rng.lock();
            let arrived_bytes = [0, rng.usize(..buffer.len()), buffer.len()][rng.usize(..3)];
            let bytes = take(&reply, arrived_bytes);
            buffer[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        };
        (!world.one_in(4)).then(|| Box::new(tap) as Tap)
    }

    fn has_lost_packets(&self) -> bool {
        self.loses_packets
    }

    fn limit_buffer(&mut self, _: u64) {
        self.read_at = Some(self.cluster.world.now());
    }
}

fn take(reply: &Mutex<Bytes>, limit_bytes: usize) -> Bytes {
    let mut reply = reply.lock();
    let len = limit_bytes.min(reply.len());
    reply.split_to(len)
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.reply.lock().clear();
        self.cluster.open_sockets.set(self.cluster.open_sockets.get() - 1);
    }
}
