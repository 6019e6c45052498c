use super::*;

const RETRY_FOR: Duration = Duration::from_secs(180);
const CONNECTIONS: usize = 8;
const IDS_BYTES_MAX: usize = 4000;

/// A scheduler, its clock, and the failures that it has reported.
struct Rig {
    scheduler: Scheduler,
    now: Duration,
    blamed: Vec<Blame>,
}

impl Rig {
    fn new(maps: u32) -> Self {
        let rules = SchedulerSettings {
            connections: CONNECTIONS,
            ids_bytes_max: IDS_BYTES_MAX,
            retry_for: RETRY_FOR,
            maps_can_rerun: false,
        };
        Self { scheduler: Scheduler::new(rules, maps), now: Duration::ZERO, blamed: Vec::new() }
    }

    /// Every map is on host `a`, as `m0`, `m1` and so on.
    fn on_one_host(maps: u32) -> Self {
        let mut rig = Self::new(maps);
        (0..maps).for_each(|map| rig.announce(map, "a", &format!("m{map}")));
        rig
    }

    fn announce(&mut self, map: u32, host: &str, id: &str) {
        self.scheduler.handle_announce(map, host, id.into());
    }

    fn poll(&mut self) -> Next {
        self.scheduler.poll_request(self.now)
    }

    /// The next request, however long that takes. `None` if time alone brings none.
    fn try_next(&mut self) -> Option<FetchBatch> {
        loop {
            match self.poll() {
                Next::Fetch(request) => return Some(request),
                Next::Wait(Some(due)) => {
                    assert!(due > self.now);
                    self.now = due;
                }
                Next::Wait(None) | Next::Done => return None,
            }
        }
    }

    fn next(&mut self) -> FetchBatch {
        self.try_next().expect("something is left to ask for")
    }

    /// Returns the maps for which this was the first copy.
    fn deliver(&mut self, mut request: FetchBatch) -> Vec<u32> {
        let mut maps: Vec<_> = request.attempts.iter().map(|attempt| attempt.map).collect();
        maps.retain(|_| self.scheduler.handle_delivered(&mut request));
        self.scheduler.handle_end(request, None, self.now, &mut self.blamed).unwrap();
        maps
    }

    fn deliver_all(&mut self) -> Vec<u32> {
        let requests = std::iter::from_fn(|| self.try_next().map(|request| self.deliver(request)));
        let mut maps: Vec<_> = requests.flatten().collect();
        maps.sort_unstable();
        maps
    }

    fn fail(&mut self, request: FetchBatch, fault: &Fault) -> Result<()> {
        self.scheduler.handle_end(request, Some(fault), self.now, &mut self.blamed)
    }

    fn fail_next(&mut self, fault: &Fault) -> Result<()> {
        let request = self.next();
        self.fail(request, fault)
    }

    /// Fails every request until the scheduler gives up. Returns the map and the tries that it
    /// names.
    fn fail_all(&mut self, fault: &Fault) -> (u32, u32) {
        match (0..10_000).find_map(|_| self.fail_next(fault).err()) {
            Some(Error::Fetch { map, tries, .. }) => (map, tries),
            other => panic!("{other:?}"),
        }
    }
}

fn failed(kind: FailureKind) -> Fault {
    let first_only = matches!(kind, FailureKind::Read | FailureKind::Data);
    Fault::Failed { kind, problem: "a problem".into(), first_only }
}

fn busy(millis: u64) -> Fault {
    Fault::Busy { retry_after: Duration::from_millis(millis) }
}

fn ids(request: &FetchBatch) -> Vec<&str> {
    request.attempts.iter().map(|attempt| &*attempt.id).collect()
}

#[test]
fn takes_maps_as_they_are_announced_and_ends_only_when_closed() {
    let mut rig = Rig::new(2);
    assert!(matches!(rig.poll(), Next::Wait(None)));
    rig.announce(1, "a", "m1");
    assert_eq!(rig.deliver_all(), [1]);
    assert!(matches!(rig.poll(), Next::Wait(None)));

    rig.announce(0, "a", "m0");
    rig.scheduler.handle_close();
    let request = rig.next();
    assert!(matches!(rig.poll(), Next::Wait(None)), "the request may yet fail");
    rig.deliver(request);
    assert!(matches!(rig.poll(), Next::Done));
}

#[test]
fn a_withdrawn_attempt_is_never_asked_for_and_its_map_is_still_awaited() {
    let mut rig = Rig::on_one_host(40);
    rig.fail_next(&failed(FailureKind::Read)).unwrap();
    // m0 waits for its retry, m1 is next in the queue, and m3 is in the middle of the queue.
    ["m0", "m1", "m3"].into_iter().for_each(|id| rig.scheduler.handle_withdraw(id));
    assert_eq!(rig.deliver_all(), Vec::from_iter([2].into_iter().chain(4..40)));

    rig.announce(0, "b", "rerun");
    assert_eq!(rig.deliver_all(), [0]);
}

#[test]
fn an_attempt_withdrawn_in_flight_may_arrive_but_is_not_blamed() {
    let mut rig = Rig::on_one_host(2);
    let (first, second) = (rig.next(), rig.next());
    ["m0", "m1"].into_iter().for_each(|id| rig.scheduler.handle_withdraw(id));
    assert_eq!(rig.deliver(first), [0]);
    rig.fail(second, &failed(FailureKind::Read)).unwrap();
    assert!(rig.blamed.is_empty() && rig.try_next().is_none());
}

#[test]
fn the_first_copy_of_a_map_wins() {
    let mut rig = Rig::new(1);
    ["a", "b", "c"].into_iter().for_each(|host| rig.announce(0, host, host));
    let (slow, fast) = (rig.next(), rig.next());
    assert_eq!(rig.deliver(fast), [0]);
    assert!(rig.deliver(slow).is_empty());
    assert!(rig.try_next().is_none());
}

#[test]
fn a_map_that_is_done_elsewhere_is_not_fetched() {
    let mut rig = Rig::on_one_host(3);
    rig.scheduler.handle_done(1);
    assert_eq!(rig.deliver_all(), [0, 2]);
}

#[test]
fn a_failed_connection_blames_every_map_and_a_bad_body_only_its_own() {
    for (kind, blamed) in [(FailureKind::Connect, &[1, 2, 3, 4][..]), (FailureKind::Data, &[1])] {
        let mut rig = Rig::on_one_host(40);
        let mut request = rig.next();
        assert_eq!(ids(&request), ["m0", "m1", "m2", "m3", "m4"]);
        rig.scheduler.handle_delivered(&mut request);
        rig.fail(request, &failed(kind)).unwrap();
        assert_eq!(Vec::from_iter(rig.blamed.iter().map(|blame| blame.0)), blamed);
        assert_eq!(rig.deliver_all(), Vec::from_iter(1..40));
    }
}

#[test]
fn a_failing_host_rests_ever_longer_while_others_go_on() {
    let mut rig = Rig::new(2);
    rig.announce(0, "down", "m0");
    let mut pause = || {
        let before = rig.now;
        rig.fail_next(&failed(FailureKind::Connect)).unwrap();
        (rig.now - before).as_millis()
    };
    let pauses: Vec<_> = (0..13).map(|_| pause()).collect();
    assert_eq!(pauses, [0, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5000, 5000]);
    assert_eq!(rig.blamed.last(), Some(&(0, "m0".into(), 13)));

    rig.announce(1, "up", "m1");
    assert!(matches!(rig.poll(), Next::Fetch(request) if &*request.host == "up"));
}

#[test]
fn a_failing_host_gets_one_connection_until_it_succeeds() {
    let mut rig = Rig::on_one_host(100);
    rig.fail_next(&failed(FailureKind::Connect)).unwrap();
    let probe = rig.next();
    assert!(rig.try_next().is_none());
    rig.deliver(probe);
    assert_eq!(std::iter::from_fn(|| rig.try_next()).count(), REQUESTS_PER_HOST_MAX);
}

#[test]
fn a_host_that_stays_down_fails_the_reduce_on_time_however_many_maps_it_has() {
    for maps in [1, 10_000] {
        for fault in [failed(FailureKind::Connect), failed(FailureKind::Read), busy(1000), busy(0)]
        {
            let mut rig = Rig::on_one_host(maps);
            rig.fail_all(&fault);
            assert!(
                (RETRY_FOR..=RETRY_FOR + 2 * BACKOFF_MAX).contains(&rig.now),
                "{fault:?}: {:?}",
                rig.now
            );
        }
    }
}

#[test]
fn what_waiting_does_not_mend_fails_quickly_unless_the_map_can_be_rerun() {
    for kind in [FailureKind::Handshake, FailureKind::Data] {
        assert_eq!(Rig::on_one_host(1).fail_all(&failed(kind)), (0, ATTEMPT_STRIKES_MAX));
        let mut rig = Rig::on_one_host(10_000);
        assert_eq!(rig.fail_all(&failed(kind)).1, HOST_STRIKES_MAX);
        assert!(rig.now < Duration::from_secs(1));

        let mut rig = Rig::on_one_host(1);
        rig.scheduler.rules.maps_can_rerun = true;
        rig.fail_all(&failed(kind));
        assert!(rig.now >= RETRY_FOR);
    }
}

#[test]
fn a_caller_that_can_rerun_maps_hears_at_once_of_all_that_a_host_has_lost() {
    for kind in [FailureKind::Connect, FailureKind::Server] {
        let mut rig = Rig::on_one_host(2000);
        rig.scheduler.rules.maps_can_rerun = true;
        (0..6).for_each(|_| rig.fail_next(&failed(kind)).unwrap());
        let heard: std::collections::HashSet<_> = rig.blamed.iter().map(|blame| blame.0).collect();
        assert_eq!(heard.len(), 2000);
        assert!(rig.now < BACKOFF_MAX);

        // With nothing new to learn, the host is left to rest.
        (0..20).for_each(|_| rig.fail_next(&failed(kind)).unwrap());
        assert!(rig.now > 10 * BACKOFF_MAX);
    }
}

#[test]
fn a_429_delays_its_host_and_blames_nobody() {
    let mut rig = Rig::on_one_host(3);
    let other = rig.next();
    rig.fail_next(&busy(700)).unwrap();
    assert!(rig.blamed.is_empty());
    // A shorter back-off does not cut the pause short.
    rig.fail(other, &failed(FailureKind::Read)).unwrap();
    assert_eq!(rig.deliver_all(), [0, 1, 2]);
    assert_eq!(rig.now, Duration::from_millis(700));
}

#[test]
fn a_host_with_room_for_two_requests_is_kept_busy_with_two() {
    let mut rig = Rig::on_one_host(1000);
    let mut running = VecDeque::from([rig.next(), rig.next()]);
    for refused in [rig.next(), rig.next()] {
        rig.fail(refused, &busy(1000)).unwrap();
    }
    for _ in 0..5 {
        rig.deliver(running.pop_front().unwrap());
        running.push_back(rig.next());
        assert!(rig.try_next().is_none());
    }
    assert_eq!(rig.now, Duration::ZERO);

    rig.now = CROWDED_FOR;
    assert!(rig.try_next().is_some());
}

#[test]
fn a_map_fails_only_with_its_last_attempt() {
    for fault in [failed(FailureKind::Connect), failed(FailureKind::Data), busy(1000)] {
        let mut rig = Rig::new(1);
        rig.announce(0, "slow", "good");
        let good = rig.next();
        rig.announce(0, "sick", "bad");
        while let Some(request) = rig.try_next() {
            rig.fail(request, &fault).unwrap();
            assert!(rig.now < 2 * RETRY_FOR);
        }
        assert_eq!(rig.deliver(good), [0]);
    }
}

#[test]
fn a_withdrawn_attempt_does_not_hide_the_error_of_the_live_one() {
    for fault in [failed(FailureKind::Connect), failed(FailureKind::Data), busy(1000)] {
        for is_withdrawn_first in [true, false] {
            let mut rig = Rig::new(1);
            rig.announce(0, "slow", "obsolete");
            let _under_way = rig.next();
            rig.announce(0, "sick", "live");
            while !is_withdrawn_first && let Some(request) = rig.try_next() {
                rig.fail(request, &fault).unwrap();
            }
            rig.scheduler.handle_withdraw("obsolete");
            let error = loop {
                if let Err(error) = rig.fail_next(&fault) {
                    break error;
                }
            };
            assert!(error.to_string().contains("(live) from sick"), "{error}");
        }
    }
}

#[test]
fn an_old_failure_does_not_count_against_a_new_map() {
    for fault in [failed(FailureKind::Connect), busy(1000)] {
        let mut rig = Rig::new(2);
        rig.announce(0, "a", "m0");
        rig.fail_next(&fault).unwrap();
        rig.scheduler.handle_withdraw("m0");
        assert!(rig.try_next().is_none());

        rig.now = 10 * RETRY_FOR;
        rig.announce(1, "a", "m1");
        rig.fail_all(&fault);
        assert!(rig.now >= 11 * RETRY_FOR);
    }
}

#[test]
fn a_lost_output_does_not_take_its_neighbours_with_it() {
    let (mut rig, mut delivered) = (Rig::on_one_host(500), 0);
    let error = loop {
        let request = rig.next();
        if !ids(&request).contains(&"m7") {
            delivered += rig.deliver(request).len();
        } else if let Err(error) = rig.fail(request, &failed(FailureKind::Server)) {
            break error;
        }
    };
    assert!(matches!(error, Error::Fetch { map: 7, .. }));
    assert_eq!(delivered, 499);
}

#[test]
fn a_host_that_answers_out_of_order_is_asked_for_one_map_at_a_time() {
    let (mut rig, mut delivered) = (Rig::on_one_host(500), 0);
    while let Some(request) = rig.try_next() {
        match request.attempts.len() {
            1 => delivered += rig.deliver(request).len(),
            _ => rig.fail(request, &Fault::OutOfOrder).unwrap(),
        }
    }
    assert_eq!((delivered, rig.blamed.len(), rig.now), (500, 0, Duration::ZERO));
}

#[test]
fn a_thousand_hosts_are_each_asked_once_before_any_is_asked_twice() {
    let mut rig = Rig::new(5000);
    (0..5000).for_each(|map| rig.announce(map, &format!("h{}", map / 5), &format!("m{map}")));
    for host in 0..1000 {
        let request = rig.next();
        assert_eq!(*request.host, format!("h{host}"));
        assert_eq!(rig.deliver(request).len(), 3);
    }
    assert_eq!(rig.deliver_all().len(), 2000);
}

/// Work that grew with the square of the maps would not end within the life of a test run.
#[test]
fn two_hundred_thousand_maps_take_few_requests_even_when_half_are_rerun() {
    const MAPS: u32 = 200_000;
    let mut rig = Rig::on_one_host(MAPS);
    for map in (0..MAPS).step_by(2) {
        rig.scheduler.handle_withdraw(&format!("m{map}"));
        rig.announce(map, "b", &format!("r{map}"));
    }
    let (mut requests, mut delivered) = (0, 0);
    while let Some(request) = rig.try_next() {
        assert!(ids(&request).join(",").len() < IDS_BYTES_MAX);
        requests += 1;
        delivered += rig.deliver(request).len();
    }
    assert_eq!(delivered, MAPS as usize);
    assert!(requests < MAPS / 300, "{requests}");
}
