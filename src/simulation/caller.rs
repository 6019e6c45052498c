//! The caller of one reduce: starts it, reads it, and checks each record and how it ends.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use async_channel::Sender;
use futures_lite::FutureExt;
use futures_lite::future::poll_once;

use super::data::{KeyType, LONE_FIELD, Row, weight};
use super::network::{PARTITION, SECRET};
use super::parking::Parking;
use super::scenario::{Combiner, Flaw, Habit, Reduce, ReduceSpec, Way};
use super::sources::Announcer;
use super::world::Actor;
use super::{Run, pushers};
use crate::error::{Error, Result};
use crate::merge::Record;
use crate::node::IfFull;
use crate::{Control, Groups, Job, OnePass, Shuffle};

const READ_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Caller {
    pub reduce: Rc<Reduce>,
    pub control: RefCell<Option<Control>>,
    pub parking: Rc<Parking>,
    /// When the reduce was started, if it has been.
    pub started_at: Cell<Option<Duration>>,
    pub has_ended: Cell<bool>,
}

impl Caller {
    pub fn new(reduce: Reduce) -> Rc<Self> {
        Rc::new(Self {
            reduce: Rc::new(reduce),
            control: RefCell::default(),
            parking: Rc::default(),
            started_at: Cell::default(),
            has_ended: Cell::default(),
        })
    }

    pub async fn run(self: Rc<Self>, run: Rc<Run>, number: usize) {
        run.world.sleep(self.reduce.spec.starts_at).await;
        if run.world.one_in(4) && run.node.limits.reduces_max < usize::MAX {
            run.budget.room().await;
        }
        self.started_at.set(Some(run.world.now()));
        let (report, failures) = async_channel::unbounded();
        let interrupt = async {
            match self.reduce.spec.habit {
                Habit::DropsAt(delay) => return run.world.sleep(delay).await,
                Habit::CancelsAt(delay) => run.world.sleep(delay).await,
                _ => pending().await,
            }
            self.control.borrow().as_ref().unwrap().cancel();
            pending().await
        };
        let work = async {
            let started = match self.reduce.spec.way {
                Way::Counted | Way::Uncounted => {
                    self.start(&run, number, report.clone(), failures).map(Ok)
                }
                Way::Sorted | Way::Partitioned => self.sort(&run, report.clone()).await,
            };
            match started {
                Some(Ok(mut groups)) => {
                    self.judge(&run, self.read(&run, &mut groups, number).await, number);
                    run.keep(groups);
                }
                Some(Err(error)) => self.judge(&run, Err(error), number),
                None => {}
            }
        };
        work.or(async {
            interrupt.await;
            run.world.census.note("an iterator is dropped");
        })
        .await;
        report.close();
        self.has_ended.set(true);
    }

    fn start(
        &self,
        run: &Rc<Run>,
        number: usize,
        report: Sender<u32>,
        failures: async_channel::Receiver<u32>,
    ) -> Option<Groups> {
        let spec = &self.reduce.spec;
        let (maps, is_counted) = (spec.routes.len() as u32, spec.way == Way::Counted);
        let started = run.engine.borrow().as_ref()?.reduce(
            &job(spec, report),
            is_counted.then_some(maps),
            IfFull::Wait,
        );
        let (inputs, groups) = started.unwrap();
        self.control.replace(Some(groups.control()));

        let mut announcer = Announcer::new(
            &run.world,
            &run.cluster,
            &self.reduce,
            number,
            Rc::clone(&self.parking),
        );
        let inputs = Rc::new(inputs);
        let keeps_inputs =
            run.world.one_in(2) && !matches!(spec.flaw, Some((_, Flaw::NeverAnnounced)));
        let shared = Rc::clone(run);
        run.world.spawn(Actor::Caller, async move {
            announcer.announce(&inputs).await;
            inputs.set_count(maps).unwrap();
            announcer.rerun(&inputs, &failures).await;
            shared.keep((announcer, keeps_inputs.then_some(inputs)));
        });
        Some(groups)
    }

    async fn sort(&self, run: &Rc<Run>, report: Sender<u32>) -> Option<Result<Groups>> {
        let spec = &self.reduce.spec;
        let sorter = run.engine.borrow().as_ref()?.sort(
            &job(spec, report),
            spec.way == Way::Partitioned,
            IfFull::Wait,
        );
        let sorter = sorter.unwrap();
        self.control.replace(Some(sorter.control()));
        Some(pushers::push_all(sorter, &run.world, &self.reduce).await)
    }

    async fn read(&self, run: &Run, groups: &mut Groups, number: usize) -> Result<()> {
        let (world, mut checker) = (&run.world, Checker::new(&self.reduce));
        let mut check = |record: Record<'_>| {
            checker.check(record);
            assert!(
                checker.fault.is_none() || self.may_read_wrong_bytes(run, number),
                "{:?}",
                checker.fault
            );
        };
        let slow_one_in = [10, 1000][world.pick(..2)];
        for count in 0.. {
            if self.reduce.spec.habit == Habit::ParksAfter(count) {
                self.parking.park().await;
            }
            if world.one_in(slow_one_in) {
                world.sleep_up_to(100).await;
                // Cancelling a pending call must not lose a record.
                if let Some(next) = poll_once(groups.next_record_async()).await {
                    next?.into_iter().for_each(&mut check);
                }
            }
            match groups.next_record_async().await? {
                Some(record) => check(record),
                None => break,
            }
        }
        checker.finish();
        Ok(())
    }

    /// Whether a host has sent wrong bytes to this one-pass reduce. It may then give wrong records, but must fail.
    fn may_read_wrong_bytes(&self, run: &Run, number: usize) -> bool {
        let routes = self.control.borrow().as_ref().unwrap().progress().routes;
        let is_ours = |host: &String| host.contains(&format!(".rack{number}:"));
        routes.one_pass + routes.staged_for_server > 0
            && run.cluster.liars.borrow().iter().any(is_ours)
    }

    fn judge(&self, run: &Run, outcome: Result<()>, number: usize) {
        let (spec, census) = (&self.reduce.spec, &run.world.census);
        let Err(error) = outcome else {
            assert_eq!(spec.flaw, None, "the reduce has not failed");
            let progress = self.control.borrow().as_ref().unwrap().progress();
            census.note(spec.way);
            assert!(spec.way.is_sort() || progress.maps_done as usize == spec.routes.len());
            spec.routes.iter().take(3).for_each(|route| census.note(route));
            let events = [
                (progress.routes.one_pass.into(), "a file or a connection is read in one pass"),
                (progress.routes.resumed, "a connection is resumed"),
                (progress.routes.staged_for_memory.into(), "a map is staged for memory"),
                (progress.routes.staged_for_descriptors.into(), "a map is staged for descriptors"),
                (progress.order_violations, "key fields contradict themselves"),
            ];
            events.iter().filter(|(count, _)| *count > 0).for_each(|(_, event)| census.note(event));
            return census.note("a reduce is exact");
        };
        if let Some((map, flaw)) = spec.flaw
            && flaw.blamed_by(&error) == Some(map)
        {
            return census.note(flaw);
        }
        let is_of_one_map = matches!(
            error,
            Error::Damaged { .. }
                | Error::Malformed { .. }
                | Error::WrongKeyType { .. }
                | Error::Unsorted { .. }
                | Error::KeyTooLarge { .. }
                | Error::RecordTooLarge { .. }
                | Error::Fetch { .. }
        );
        if is_of_one_map && self.may_read_wrong_bytes(run, number) {
            return census.note("a one-pass reduce is to be redone");
        }
        let is_expected = match &error {
            Error::Congested { .. } => {
                spec.one_pass == OnePass::Auto && spec.hosts.iter().any(|host| host.loses_packets)
            }
            // `retry_for` can expire while a fetch waits for memory under a lowered budget.
            Error::Fetch { .. } => {
                run.node.lowest_bytes() < run.node.limits.memory_bytes
                    && spec.hosts.iter().any(|host| host.mishaps > 0)
            }
            Error::ServerFull { .. } => spec.one_pass == OnePass::Auto,
            Error::Cancelled if matches!(spec.habit, Habit::CancelsAt(_)) => true,
            Error::Combiner(_) => spec.combiner == Some(Combiner::Fails),
            Error::Panicked(message) => {
                spec.combiner == Some(Combiner::Panics) && message == "on purpose"
            }
            _ => run.node.excuses(&error),
        };
        assert!(is_expected, "{error}");
        let name = format!("{error:?}");
        census.note(format_args!("Error::{}", name.split([' ', '(']).next().unwrap()));
    }
}

/// Builds the job for `spec`. Each failed fetch sends its map's number to `report`.
fn job(spec: &ReduceSpec, report: Sender<u32>) -> Job {
    // A mishap costs at most a timeout and the longest back-off, and an outage is short.
    let mishaps: u32 = spec.hosts.iter().map(|host| host.mishaps).sum();
    let shuffle = Shuffle::new("job_1", PARTITION, SECRET)
        .read_timeout(READ_TIMEOUT)
        .retry_for(
            Duration::from_secs(60) + Duration::from_secs(6) * (mishaps + spec.routes.len() as u32),
        )
        .maps_can_rerun(spec.maps_can_rerun)
        .on_failure(move |failure| _ = report.try_send(failure.map));
    let mut job = Job::new(spec.key_type.order())
        .codec(spec.codec)
        .codec_buffer_bytes(spec.codec_buffer_bytes)
        .merge_factor(spec.merge_factor)
        .one_pass(spec.one_pass)
        .shuffle(shuffle);
    if spec.routes.len() % 7 == 3 {
        job = job.range_bytes(1 << (8 + spec.routes.len() % 9));
    }
    if spec.groups_by_length {
        job = job.grouping(|a, b| a.len() == b.len());
    }
    let Some(combiner) = spec.combiner else {
        return job;
    };
    job.combiner(move |records, out| match combiner {
        Combiner::Fails => Err("on purpose"),
        // Unlike `panic!`, this prints nothing.
        Combiner::Panics => std::panic::resume_unwind(Box::new("on purpose")),
        Combiner::Sums => {
            let sum = records.iter().map(|record| weight(record.value)).fold(0, u64::wrapping_add);
            out.emit(records[0].key, &sum.to_le_bytes());
            Ok(())
        }
    })
}

/// Compares each record with the expected one. With a combiner, compares each key's sum instead.
struct Checker<'a> {
    reduce: &'a Reduce,
    expected: std::iter::Peekable<std::vec::IntoIter<Row>>,
    previous_key: Option<&'a [u8]>,
    /// The part of the current key's expected sum that has not been read yet.
    sum_left: u64,
    /// The first thing that was wrong.
    fault: Option<&'static str>,
}

impl<'a> Checker<'a> {
    fn new(reduce: &'a Reduce) -> Self {
        Self {
            reduce,
            expected: reduce.data.expected().into_iter().peekable(),
            previous_key: None,
            sum_left: 0,
            fault: None,
        }
    }

    fn check(&mut self, record: Record<'_>) {
        // An unsorted map has no correct result, and the engine may detect it only after giving out some records.
        if self.fault.is_none() && !matches!(self.reduce.spec.flaw, Some((_, Flaw::Unsorted))) {
            self.fault = self.compare(record).err();
        }
    }

    fn compare(&mut self, record: Record<'_>) -> Result<(), &'static str> {
        let Reduce { spec, data, .. } = self.reduce;
        let ensure = |holds: bool, fault| holds.then_some(()).ok_or(fault);
        let is_same_key = self.previous_key == Some(record.key);
        let is_same_group = match spec.groups_by_length {
            true => self.previous_key.map(<[u8]>::len) == Some(record.key.len()),
            false => is_same_key && !(spec.key_type == KeyType::Fields && record.key == LONE_FIELD),
        };
        ensure(record.starts_group != is_same_group, "a group is wrong")?;

        if spec.combiner.is_none() || !is_same_key {
            let (key, value) = self.expected.next().ok_or("there are too many records")?;
            ensure(record.key == data.keys[key], "a key is wrong")?;
            ensure(record.partition == spec.partition_of(key), "a partition is wrong")?;
            self.previous_key = Some(&data.keys[key]);
            if spec.combiner.is_none() {
                return ensure(record.value == value, "a value is wrong");
            }
            ensure(self.sum_left == 0, "a sum is wrong")?;
            let others = std::iter::from_fn(|| self.expected.next_if(|row| row.0 == key));
            self.sum_left =
                others.map(|(_, value)| weight(value)).fold(weight(value), u64::wrapping_add);
        }
        self.sum_left = self.sum_left.wrapping_sub(weight(record.value));
        Ok(())
    }

    fn finish(self) {
        assert_eq!(
            (self.fault, self.expected.len(), self.sum_left),
            (None, 0, 0),
            "the result is wrong"
        );
    }
}
