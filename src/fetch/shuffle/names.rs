//! Looks each host name up once for a node, however many requests want it.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use async_lock::OnceCell;
use parking_lot::Mutex;

/// The JVM's default, so that a host that moves is found as soon as Hadoop would find it.
const VALID_FOR: Duration = Duration::from_secs(30);

type Resolver = fn(&str) -> io::Result<Vec<SocketAddr>>;
type Answer = OnceCell<io::Result<Vec<SocketAddr>>>;

pub(super) struct Names {
    resolver: Resolver,
    /// For each `HOST:PORT`, when its lookup started, and the answer once there is one.
    lookups: Mutex<HashMap<String, (Duration, Arc<Answer>)>>,
}

impl Names {
    pub fn of_system() -> Self {
        Self::new(|host| host.to_socket_addrs().map(Vec::from_iter))
    }

    fn new(resolver: Resolver) -> Self {
        Self { resolver, lookups: Mutex::default() }
    }

    pub async fn resolve(&self, host: &str, now: Duration) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        match self.lookup(host, now)?.wait().await {
            Ok(addresses) => Ok(addresses.clone()),
            Err(error) => Err(match error.raw_os_error() {
                Some(code) => io::Error::from_raw_os_error(code),
                None => io::Error::new(error.kind(), error.to_string()),
            }),
        }
    }

    /// Drops the cached addresses of a host that could not be reached. A lookup that is still
    /// running is kept, so that a name server that hangs does not cost a thread for each retry.
    pub fn forget(&self, host: &str) {
        let mut lookups = self.lookups.lock();
        if lookups.get(host).is_some_and(|(_, answer)| answer.is_initialized()) {
            lookups.remove(host);
        }
    }

    fn lookup(&self, host: &str, now: Duration) -> io::Result<Arc<Answer>> {
        let is_valid = |started: Duration| now < started + VALID_FOR;
        let mut lookups = self.lookups.lock();
        if let Some((_, answer)) = lookups.get(host).filter(|(started, _)| is_valid(*started)) {
            return Ok(Arc::clone(answer));
        }
        if lookups.len() == lookups.capacity() {
            lookups.retain(|_, (started, _)| is_valid(*started));
        }
        // A lookup can neither be timed out nor cancelled, so it has a thread that nobody joins.
        let answer = Arc::new(Answer::new());
        let (resolver, name, shared) = (self.resolver, host.to_owned(), Arc::clone(&answer));
        let look_up = move || _ = shared.set_blocking(resolver(&name));
        std::thread::Builder::new().name("rm-resolve".into()).spawn(look_up)?;
        lookups.insert(host.to_owned(), (now, Arc::clone(&answer)));
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_name_is_looked_up_again_only_after_a_failure_or_half_a_minute() {
        static LOOKUPS: AtomicU16 = AtomicU16::new(0);
        static NAME_SERVER: Mutex<()> = Mutex::new(());
        // The port of an answer is the number of its lookup.
        let names = Names::new(|_| {
            let number = LOOKUPS.fetch_add(1, SeqCst);
            drop(NAME_SERVER.lock());
            Ok(vec![([127, 0, 0, 1], number).into()])
        });
        let resolve = |host, at_s| names.resolve(host, Duration::from_secs(at_s));
        let number = |host, at_s| block_on(resolve(host, at_s)).unwrap()[0].port();

        let hanging = NAME_SERVER.lock();
        for _ in 0..10 {
            assert!(block_on(poll_once(resolve("a:1", 0))).is_none());
            names.forget("a:1");
        }
        drop(hanging);
        assert_eq!([number("a:1", 29), number("b:1", 29), number("a:1", 30)], [0, 1, 2]);
        names.forget("a:1");
        assert_eq!([number("a:1", 30), number("b:1", 30)], [3, 1]);
        assert_eq!(LOOKUPS.load(SeqCst), 4);
    }
}
