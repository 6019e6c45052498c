//! Failed fetches on a node that lives on: each map counts once, and every page comes back.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use ringmerge::format::{Codec, Writable};
use ringmerge::{Error, Groups, Inputs, IoMode, Job, Node, Order, Shuffle, Source};

use crate::job::{JOB_ID, JobDir, SECRET, Shape, attempt, text};
use crate::run::{MIB, eventually};
use crate::server::{Exchange, Mock};

pub fn on_each_back_end(dir: &JobDir, test: impl Fn(&Node)) {
    for io in [IoMode::Auto, IoMode::Sync] {
        let node = Node::builder().memory(16 * MIB).concurrent_reduces(1).io(io);
        let node = node.scratch_dir(dir.path("scratch")).start().unwrap();
        let pages_free = node.snapshot().memory.pages_free;
        test(&node);
        eventually(|| {
            let now = node.snapshot();
            now.memory.pages_free == pages_free
                && now.memory.used_bytes + now.scratch.used_bytes == 0
        });
    }
}

pub fn shuffle() -> Shuffle {
    Shuffle::new(JOB_ID, 0, SECRET)
}

pub fn start(node: &Node, shape: Shape, shuffle: Shuffle) -> (Inputs, Groups) {
    let job = Job::new(Order::of(Writable::Text)).codec(shape.codec);
    node.reduce(&job.shuffle(shuffle), shape.maps).unwrap()
}

pub fn is_exact(shape: Shape, groups: &mut Groups) -> bool {
    let is_next = |(key, value): (String, Vec<u8>)| {
        let record = groups.next_record().unwrap();
        record.is_some_and(|record| {
            record.key == text(key.as_bytes()) && record.value == text(&value)
        })
    };
    shape.merged().all(is_next) && groups.next_record().unwrap().is_none()
}

/// Fetches every map. Returns how many fetches failed, or `None` for a wrong result.
fn fetch(node: &Node, shape: Shape, mock: &Mock) -> Option<u64> {
    // It waits its turn until every map is announced, so its requests are always the same.
    let ahead = start(node, shape, shuffle());
    let (inputs, mut groups) = start(node, shape, shuffle());
    for (map, host) in (0..shape.maps).zip(mock.hosts.iter().cycle()) {
        inputs.add(map, Source::shuffle(host, attempt(map))).unwrap();
    }
    drop(ahead);
    is_exact(shape, &mut groups).then(|| groups.control().progress().fetch_failures)
}

/// Runs a reduce for each byte of a reply with two maps in it, and damages that reply there.
fn at_every_byte(codec: Codec, damage: fn(&mut Vec<u8>, usize)) {
    let shape = Shape { codec, ..Shape::of(9, 2, 1) };
    let dir = JobDir::new(shape);
    on_each_back_end(&dir, |node| {
        const SPENT: usize = usize::MAX;
        let (target, reply_bytes) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(1)));
        let shared = (Arc::clone(&target), Arc::clone(&reply_bytes));
        let mock = Mock::start(&dir, move |exchange| {
            let mut reply = exchange.reply();
            if let [_, _] = exchange.maps[..]
                && let at @ ..SPENT = shared.0.swap(SPENT, SeqCst)
            {
                shared.1.store(reply.len(), SeqCst);
                damage(&mut reply, at);
            }
            exchange.send(reply);
        });
        let (mut at, mut noticed) = (0, 0);
        while at < reply_bytes.load(SeqCst) {
            target.store(at, SeqCst);
            let failures = fetch(node, shape, &mock);
            noticed += failures.unwrap_or_else(|| panic!("wrong result for byte {at}")).min(1);
            assert_eq!(target.load(SeqCst), SPENT, "no request had two maps");
            at += 1;
        }
        assert!(at > 200 && noticed > 200, "{noticed} of {at}");
    });
}

#[test]
fn a_connection_cut_at_any_byte() {
    at_every_byte(Codec::None, Vec::truncate);
}

#[test]
fn a_bit_flipped_at_any_byte() {
    at_every_byte(Codec::Snappy, |reply, at| reply[at] ^= 1);
}

#[test]
fn thousands_of_failed_fetches_leak_no_page_or_extent() {
    let shape = Shape::of(700, 70, 1000);
    let dir = JobDir::new(shape);
    on_each_back_end(&dir, |node| {
        let mock = Mock::on_hosts(shape.maps, &dir, |exchange| {
            let mut reply = exchange.reply();
            match exchange.tries {
                0 => reply.truncate(exchange.first_map() as usize * 100),
                1 => drop(reply.pop()),
                2 => reply[1000] ^= 1,
                _ => {}
            }
            exchange.send(reply);
        });
        assert_eq!(fetch(node, shape, &mock), Some(2100));
    });
}

#[test]
fn a_segment_that_is_cut_on_its_way_to_scratch_gives_the_space_back() {
    let shape = Shape::of(1, 20_000, 1000);
    let dir = JobDir::new(shape);
    on_each_back_end(&dir, |node| {
        let mock = Mock::start(&dir, |exchange| {
            let reply = exchange.reply();
            exchange.send(&reply[..reply.len() - 3usize.saturating_sub(exchange.tries)]);
        });
        assert_eq!(fetch(node, shape, &mock), Some(3));
        let scratch = node.snapshot().scratch;
        assert!(scratch.peak_bytes < scratch.written_bytes / 2);
    });
}

/// A server that holds back the end of each reply for map 0 until `gate` opens, twice.
fn gated(dir: &JobDir, gate: &Arc<Barrier>) -> Mock {
    let gate = Arc::clone(gate);
    Mock::start(dir, move |exchange: Exchange| {
        let reply = exchange.reply();
        exchange.send(&reply[..80_000]);
        if exchange.first_map() == 0 {
            gate.wait();
            gate.wait();
        }
        exchange.send(&reply[80_000..]);
    })
}

#[test]
fn two_attempts_that_both_arrive_count_once() {
    let shape = Shape::of(2, 100, 1000);
    let dir = JobDir::new(shape);
    on_each_back_end(&dir, |node| {
        for is_withdrawn in [false, true] {
            let gate = Arc::new(Barrier::new(3));
            let mocks = [gated(&dir, &gate), gated(&dir, &gate)];
            let (inputs, mut groups) = start(node, shape, shuffle());
            for (mock, id) in mocks.iter().zip([attempt(0), attempt(0) + "1"]) {
                inputs.add(0, Source::shuffle(&mock.hosts[0], id)).unwrap();
            }
            gate.wait();
            if is_withdrawn {
                inputs.withdraw(&attempt(0));
            }
            let fetched = node.snapshot().latency.fetch.count;
            gate.wait();
            eventually(|| node.snapshot().latency.fetch.count == fetched + 2);

            inputs.add(1, Source::shuffle(&mocks[0].hosts[0], attempt(1))).unwrap();
            assert!(is_exact(shape, &mut groups));
        }
    });
}

#[test]
fn a_failure_is_reported_so_that_the_map_can_run_again_elsewhere() {
    let shape = Shape::of(1, 100, 1000);
    let dir = JobDir::new(shape);
    let mock = Mock::on_hosts(2, &dir, |exchange| match exchange.host {
        0 => exchange.send("HTTP/1.1 500 Internal Server Error\r\n\r\n"),
        _ => exchange.answer(),
    });
    on_each_back_end(&dir, |node| {
        let (report, failures) = mpsc::channel();
        let settings = shuffle().maps_can_rerun(true).on_failure(move |failure| {
            let _ = report.send((failure.map, failure.attempt.to_owned(), failure.tries));
        });
        let (inputs, mut groups) = start(node, shape, settings);
        inputs.add(0, Source::shuffle(&mock.hosts[0], attempt(0))).unwrap();
        assert!(failures.iter().take(3).eq((1..=3).map(|tries| (0, attempt(0), tries))));

        inputs.withdraw(&attempt(0));
        inputs.add(0, Source::shuffle(&mock.hosts[1], attempt(0) + "1")).unwrap();
        assert!(is_exact(shape, &mut groups));
    });
}

#[test]
fn a_cancel_frees_the_pages_that_a_silent_socket_holds() {
    let shape = Shape::of(4, 2000, 1000);
    let dir = JobDir::new(shape);
    let mock = Mock::start(&dir, |exchange| {
        exchange.send(&exchange.reply()[..MIB as usize]);
        exchange.stall();
    });
    on_each_back_end(&dir, |node| {
        let (inputs, mut groups) = start(node, shape, shuffle().read_timeout(Duration::MAX));
        for map in 0..shape.maps {
            inputs.add(map, Source::shuffle(&mock.hosts[0], attempt(map))).unwrap();
        }
        eventually(|| node.snapshot().io.network_bytes > MIB / 2);
        groups.control().cancel();
        assert!(matches!(groups.next_record(), Err(Error::Cancelled)));
    });
}
