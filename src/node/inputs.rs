//! How a reduce is told where its map outputs are.

use std::fmt;
use std::io::Read;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use async_channel::{Receiver, Sender};
use async_lock::{OnceCell, Semaphore};
use futures_lite::AsyncRead;
use futures_lite::future::block_on;
use futures_lite::io::AssertAsync;
use parking_lot::Mutex;

use super::source::{Kind, Source};
use crate::error::{Error, Result};
#[cfg(feature = "net")]
use crate::fetch::shuffle::FetchThreads;
use crate::fetch::{self, Drafts, Feed, Local, MAPS_MAX, MapWriter};
use crate::io::Disk;
use crate::memory::Limits;
use crate::supply::Supply;
use crate::task::{ReaderTasks, Stage};

/// The stages and resources that bring in a reduce's map outputs.
#[derive(Clone)]
pub(super) struct InputStages {
    pub load: Stage,
    /// The I/O queues for local files that are merged in place.
    pub disks: Arc<[Disk]>,
    /// One permit for each file or connection that stays open for a merge.
    pub descriptors: Arc<Semaphore>,
    #[cfg(feature = "net")]
    pub fetch: Arc<FetchThreads>,
}

type Channel<T> = (Sender<T>, Receiver<T>);

/// Gives a reduce its map outputs, in any order, at any time and from any thread.
///
/// A map's number decides where its records go among equal keys. If a map is given more than once,
/// the first copy to arrive whole is used. Drop this when nothing more will be added: a map that
/// then has no source fails the reduce, which would otherwise wait for it.
pub struct Inputs {
    /// The range in which the number of maps is known to lie.
    maps: Mutex<RangeInclusive<u32>>,
    count: Arc<OnceCell<u32>>,
    limits: Limits,
    feed: Feed,
    sources: InputStages,
    local: Channel<(u32, Local)>,
    loaders: AtomicUsize,
    drafts: Arc<Drafts>,
    reader_tasks: Weak<ReaderTasks>,
    #[cfg(feature = "net")]
    fetchers: AtomicUsize,
}

impl Inputs {
    pub(super) fn new(
        maps: Option<u32>,
        count: Arc<OnceCell<u32>>,
        limits: Limits,
        feed: Feed,
        sources: InputStages,
        reader_tasks: Weak<ReaderTasks>,
    ) -> Self {
        Self {
            maps: Mutex::new(maps.unwrap_or(0)..=maps.unwrap_or(MAPS_MAX)),
            count,
            limits,
            feed,
            drafts: Drafts::new(sources.load.clone()),
            sources,
            local: async_channel::unbounded(),
            loaders: AtomicUsize::new(0),
            reader_tasks,
            #[cfg(feature = "net")]
            fetchers: AtomicUsize::new(0),
        }
    }

    /// Adds a map's source, which the node then reads. This call never blocks. If reading the
    /// source fails, so does the reduce.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no such map, or a shuffle source is not well formed.
    pub fn add(&self, map: u32, source: Source) -> Result<()> {
        self.check(map)?;
        match source.0 {
            Kind::Local(local) => self.load(map, local),
            Kind::OnNode(producer) => {
                let (supply, work) = producer.start(map);
                self.supply(map, supply.with_work(self.feed.nesting.around(true, work)));
            }
            Kind::OnReader(producer) => {
                let ((supply, work), signal) = (producer.start(map), Arc::clone(&self.feed.signal));
                let work = self.feed.nesting.around(false, work);
                ReaderTasks::spawn(&self.reader_tasks, async move { _ = signal.guard(work).await });
                self.supply(map, supply);
            }
            #[cfg(feature = "net")]
            Kind::Shuffle { host, attempt } => {
                let no_settings =
                    || Error::Invalid("a shuffle source needs a job with shuffle settings".into());
                let session = self.feed.session.as_ref().ok_or_else(no_settings)?;
                session.announce(map, &host, attempt)?;
                self.feed.roster.add(map);
                let started = self.fetchers.fetch_add(1, Relaxed);
                if started < self.limits.streams_max() {
                    self.sources.fetch.start(session, &self.feed);
                }
            }
        }
        Ok(())
    }

    /// Counts a map as done with no records, unless it is done already.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no such map.
    pub fn skip(&self, map: u32) -> Result<()> {
        self.check(map)?;
        self.load(map, Local::Skipped);
        Ok(())
    }

    /// Tells an [uncounted](crate::Node::reduce_uncounted) reduce that its maps are those from 0 to
    /// `maps - 1`. Some of them may still be to come.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a higher map has been given, or a different count is already set.
    pub fn set_count(&self, maps: u32) -> Result<()> {
        let mut possible = self.maps.lock();
        if !possible.contains(&maps) {
            return Err(Error::Invalid(format!(
                "cannot set the number of maps to {maps}: it must be from {} to {}",
                possible.start(),
                possible.end()
            )));
        }
        *possible = maps..=maps;
        _ = self.count.set_blocking(maps);
        Ok(())
    }

    /// Stops fetching an attempt that has failed, been killed or become obsolete. If the attempt
    /// has been fetched, or is being fetched, its data is still used. Otherwise its map waits for
    /// another source.
    #[cfg(feature = "net")]
    pub fn withdraw(&self, attempt: &str) {
        self.feed.session.iter().for_each(|session| session.withdraw(attempt));
    }

    /// Returns a writer that takes a map's output as plain keys and values. This call never blocks,
    /// and any number of writers can be open.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no such map. Otherwise as [`MapWriter::push`].
    pub fn writer(&self, map: u32) -> Result<MapWriter> {
        self.check(map)?;
        MapWriter::new(map, self.feed.clone(), &self.drafts)
    }

    /// Reads a segment from `reader` on this thread, through a 64 KiB buffer outside the budget.
    ///
    /// # Errors
    /// If the reader fails or the segment is damaged, the reduce goes on, and the map can be given
    /// again. Otherwise as [`MapWriter::push`].
    pub fn read_from(&self, map: u32, reader: impl Read, lengths: fetch::Lengths) -> Result<()> {
        block_on(self.read_from_async(map, AssertAsync::new(reader), lengths))
    }

    /// As [`read_from`](Self::read_from), for the `AsyncRead` of the `futures` crates. Dropping the
    /// future has the same effect as dropping a [`MapWriter`].
    ///
    /// # Errors
    /// As `read_from`.
    pub async fn read_from_async(
        &self,
        map: u32,
        reader: impl AsyncRead + Unpin,
        lengths: fetch::Lengths,
    ) -> Result<()> {
        self.check(map)?;
        fetch::read_from(map, reader, lengths, &self.feed, &self.drafts).await
    }

    fn supply(&self, map: u32, supply: Supply) {
        self.feed.roster.add(map);
        self.feed.stop_fetching(map);
        let load = &self.sources.load;
        load.spawn(fetch::load_supply(map, supply, self.feed.clone(), Arc::clone(&self.drafts)));
    }

    fn load(&self, map: u32, source: Local) {
        self.feed.roster.add(map);
        self.feed.stop_fetching(map);
        let (queue, sources) = &self.local;
        queue.try_send((map, source)).expect("the queue is unbounded and open");
        if self.loaders.fetch_add(1, Relaxed) < self.limits.threads.min(self.limits.streams_max()) {
            let InputStages { load, disks, descriptors, .. } = &self.sources;
            load.spawn(fetch::load_all(
                sources.clone(),
                self.feed.clone(),
                Arc::clone(disks),
                Arc::clone(descriptors),
                load.meter.clone(),
            ));
        }
    }

    fn check(&self, map: u32) -> Result<()> {
        let mut possible = self.maps.lock();
        let (least, most) = possible.clone().into_inner();
        if map >= most {
            return Err(Error::Invalid(format!(
                "there is no input {map} in a reduce of {most} inputs"
            )));
        }
        *possible = least.max(map + 1)..=most;
        Ok(())
    }
}

#[cfg(feature = "net")]
impl Drop for Inputs {
    fn drop(&mut self) {
        self.feed.session.iter().for_each(|session| session.close());
    }
}

impl fmt::Debug for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inputs").field("maps", &*self.maps.lock()).finish_non_exhaustive()
    }
}

#[cfg(all(test, feature = "net"))]
mod tests {
    use std::net::TcpListener;
    use std::time::Duration;

    use crate::format::ifile;
    use crate::{Error, Job, Node, Order, Shuffle, Source};

    #[test]
    fn a_map_that_the_caller_has_supplied_is_not_fetched() {
        let dead_host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let node = Node::builder().memory(16 << 20).scratch_limit(0).start().unwrap();
        let shuffle = Shuffle::new("job", 0, "secret").retry_for(Duration::ZERO);
        let (inputs, mut groups) =
            node.reduce(&Job::new(Order::raw()).shuffle(shuffle), 3).unwrap();

        inputs.writer(0).unwrap().finish().unwrap();
        let empty = [&ifile::END[..], &crc32fast::hash(&ifile::END).to_be_bytes()].concat();
        inputs.read_from(1, &empty[..], crate::Lengths { stored_bytes: 6, raw_bytes: 2 }).unwrap();
        for map in 0..3 {
            inputs.add(map, Source::shuffle(&dead_host, format!("m{map}"))).unwrap();
        }
        assert!(matches!(groups.next_record(), Err(Error::Fetch { map: 2, .. })));
    }
}
