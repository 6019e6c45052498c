//! The caller's side of a reduce's inputs: it announces maps, withdraws attempts and reruns them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use async_channel::Receiver;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::network::{Cluster, Host, PORT};
use super::parking::Parking;
use super::scenario::{Flaw, Reduce, Route};
use super::suppliers;
use super::world::{Actor, World};
use crate::fetch::Lengths;
use crate::format::IndexEntry;
use crate::node::{Inputs, Source};

/// One call on [`Inputs`], for some map.
#[derive(Clone, Copy)]
enum Call {
    Buffer,
    DamagedBuffer,
    File,
    Attempt(u32),
    /// An attempt that cannot be fetched. Its number is always 0.
    BadAttempt,
    Withdraw,
    Skip,
    Write,
    ReadFrom,
    Supply(Route),
}

/// The calls that deliver one map, in batches. Other tasks run only between batches.
fn batches(route: Route, flaw: Option<Flaw>) -> &'static [&'static [Call]] {
    match (flaw, route) {
        (Some(Flaw::NeverAnnounced), _) => &[],
        (Some(Flaw::OnlyBadAttempt), _) | (_, Route::Rerun) => &[&[Call::BadAttempt]],
        (Some(Flaw::DamagedBuffer), _) => &[&[Call::DamagedBuffer]],
        (_, Route::Buffer) => &[&[Call::Buffer]],
        (_, Route::File) => &[&[Call::File]],
        (_, Route::Fetched) => &[&[Call::Attempt(0)]],
        (_, Route::Twice) => &[&[Call::Attempt(0)], &[Call::Attempt(1)]],
        (_, Route::FetchedAndBuffer) => &[&[Call::Attempt(0)], &[Call::Buffer]],
        (_, Route::Withdrawn) => &[&[Call::Attempt(0)], &[Call::Withdraw], &[Call::Attempt(1)]],
        (_, Route::BadTwin) => &[&[Call::BadAttempt, Call::Attempt(1)]],
        (_, Route::BadTwinOfBuffer) => &[&[Call::BadAttempt, Call::Buffer]],
        (_, Route::Written) => &[&[Call::Write]],
        (_, Route::ReadFrom) => &[&[Call::ReadFrom]],
        (_, Route::Supplied) => &[&[Call::Supply(Route::Supplied)]],
        (_, Route::Streamed) => &[&[Call::Supply(Route::Streamed)]],
        (_, Route::Skipped) => &[&[Call::Skip]],
        (_, Route::BadThenSkipped) => &[&[Call::BadAttempt, Call::Skip]],
    }
}

pub struct Announcer {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    reduce: Rc<Reduce>,
    number: usize,
    parking: Rc<Parking>,
    /// The file for the maps of `Route::File`. It must outlive the reduce.
    file: Option<File>,
}

impl Announcer {
    /// `number` distinguishes this reduce's hosts and attempts from those of other reduces.
    pub fn new(
        world: &Rc<World>,
        cluster: &Rc<Cluster>,
        reduce: &Rc<Reduce>,
        number: usize,
        parking: Rc<Parking>,
    ) -> Self {
        let this = Self {
            world: Rc::clone(world),
            cluster: Rc::clone(cluster),
            reduce: Rc::clone(reduce),
            number,
            parking,
            file: None,
        };
        let sick = Host { sickness: reduce.spec.sickness, ..Host::default() };
        let hosts = reduce
            .spec
            .hosts
            .iter()
            .map(|host| Host { connections: Rc::default(), ..host.clone() })
            .chain([sick])
            .enumerate();
        cluster.hosts.borrow_mut().extend(hosts.map(|(index, host)| (this.host_name(index), host)));
        this
    }

    /// Makes each map's calls in order, and interleaves the maps at random.
    pub async fn announce(&mut self, inputs: &Rc<Inputs>) {
        let reduce = Rc::clone(&self.reduce);
        let spec = &reduce.spec;
        let script = |(map, &route)| {
            let flaw = spec.flaw.filter(|&(flawed, _)| flawed == map).map(|(_, flaw)| flaw);
            (map, VecDeque::from_iter(batches(route, flaw)))
        };
        let mut scripts: Vec<_> = (0..).zip(&spec.routes).map(script).collect();
        while !scripts.is_empty() {
            let index = self.world.pick(..scripts.len());
            let (map, batches) = &mut scripts[index];
            match batches.pop_front() {
                Some(batch) => batch.iter().for_each(|&call| self.call(inputs, *map, call)),
                None => drop(scripts.swap_remove(index)),
            }
            self.world.sleep_up_to(spec.pause_us).await;
        }
    }

    /// Reruns each `Route::Rerun` map once it appears in `failures`. Returns when all are rerun or that channel closes.
    pub async fn rerun(&mut self, inputs: &Rc<Inputs>, failures: &Receiver<u32>) {
        let routes = (0..).zip(&self.reduce.spec.routes);
        let mut lost: Vec<_> =
            routes.filter(|(_, route)| **route == Route::Rerun).map(|(map, _)| map).collect();
        while !lost.is_empty()
            && let Ok(map) = failures.recv().await
        {
            if lost.extract_if(.., |lost| *lost == map).count() > 0 {
                self.call(inputs, map, Call::Withdraw);
                self.world.sleep_up_to(self.reduce.spec.pause_us).await;
                self.call(inputs, map, Call::Attempt(1));
            }
        }
    }

    fn call(&mut self, inputs: &Rc<Inputs>, map: u32, call: Call) {
        let (spec, segment) = (&self.reduce.spec, self.reduce.segments[map as usize].clone());
        let sound_host = || self.host_name(self.world.pick(..spec.hosts.len()));
        let serve = |host, attempt| {
            let id = self.attempt_id(map, attempt);
            self.cluster.outputs.borrow_mut().insert(id.clone(), segment.clone());
            Source::shuffle(host, id)
        };
        let source = match call {
            Call::Withdraw => return inputs.withdraw(&self.attempt_id(map, 0)),
            Call::Skip => return inputs.skip(map).unwrap(),
            Call::Write => {
                let (world, reduce, parking) =
                    (Rc::clone(&self.world), Rc::clone(&self.reduce), Rc::clone(&self.parking));
                let write = inputs
                    .writer(map)
                    .map(|writer| suppliers::write(writer, map, world, reduce, parking));
                return write
                    .into_iter()
                    .for_each(|write| self.world.spawn(Actor::Caller, async { _ = write.await }));
            }
            Call::ReadFrom => {
                let (inputs, raw_bytes) = (Rc::clone(inputs), segment.raw_bytes);
                let lengths = Lengths { stored_bytes: segment.stored.len() as u64, raw_bytes };
                return self.world.spawn(Actor::Caller, async move {
                    // If the read fails, add the map as a buffer, or the reduce would wait for it forever.
                    if inputs.read_from_async(map, &segment.stored[..], lengths).await.is_err() {
                        inputs.add(map, Source::bytes(segment.stored, raw_bytes)).unwrap();
                    }
                });
            }
            Call::Supply(route) => suppliers::source(route, map, &self.world, &self.reduce),
            Call::Attempt(attempt) => serve(sound_host(), attempt),
            Call::BadAttempt if spec.sickness.is_some() => {
                serve(self.host_name(spec.hosts.len()), 0)
            }
            Call::BadAttempt => Source::shuffle(sound_host(), self.attempt_id(map, 0)),
            Call::Buffer => Source::bytes(segment.stored, segment.raw_bytes),
            Call::DamagedBuffer => {
                let mut bytes = segment.stored.to_vec();
                bytes[self.world.pick(..segment.stored.len())] ^= 1;
                Source::bytes(bytes, segment.raw_bytes)
            }
            Call::File => {
                let file = self.file.get_or_insert_with(|| {
                    memfd_create("maps", MFdFlags::MFD_CLOEXEC).unwrap().into()
                });
                let range = IndexEntry {
                    offset: file.stream_position().unwrap(),
                    raw_bytes: segment.raw_bytes,
                    stored_bytes: segment.stored.len() as u64,
                };
                file.write_all(&segment.stored).unwrap();
                Source::file_range(format!("/proc/self/fd/{}", file.as_raw_fd()), range)
            }
        };
        inputs.add(map, source).unwrap();
    }

    fn host_name(&self, index: usize) -> String {
        format!("host{index}.rack{}:{PORT}", self.number)
    }

    fn attempt_id(&self, map: u32, attempt: u32) -> String {
        format!("attempt_{}_m_{map}_{attempt}", self.number)
    }
}
