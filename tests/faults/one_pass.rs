//! Map outputs that are merged as they are read, from servers that make that hard.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use nix::sys::resource::Resource;
use serde_json::{Value, json};

use crate::job::{JobDir, Shape};
use crate::run::{BACK_ENDS, eventually};
use crate::server::{Exchange, Mock};

/// Half as much again as the budget, in maps that are larger than what the kernel buffers for them.
const LARGE: Shape = Shape::of(4, 6000, 1000);

const BUSY: &str = "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 20\r\n\r\n";

/// Runs [`LARGE`] on each back end against a server of its own, and gives the partition's reports.
fn against<Script>(script: impl Fn() -> Script) -> [Value; 2]
where
    Script: Fn(Exchange) + Send + Sync + 'static,
{
    let dir = JobDir::new(LARGE);
    BACK_ENDS.map(|io| {
        let mock = Mock::start(&dir, script());
        dir.reduce(&format!("{io} {}", mock.flag())).finishes()["partitions"][0].take()
    })
}

#[test]
fn by_default_what_does_not_fit_needs_no_scratch() {
    let dir = JobDir::new(LARGE);
    dir.by_every_route(|route| {
        let report = dir.reduce(&format!("{route} --scratch-limit 0")).finishes();
        assert_eq!(report["partitions"][0]["routes"]["one_pass"], 4);
        let report = dir.reduce(&format!("{route} --one-pass never")).finishes();
        assert_eq!(report["partitions"][0]["routes"]["staged_by_choice"], 4);
    });
}

#[test]
fn the_report_says_why_a_map_was_staged() {
    let routes = |shape, flags: &str, descriptors| {
        let dir = JobDir::new(shape);
        let reduce = dir.reduce(flags).limit(Resource::RLIMIT_NOFILE, descriptors);
        let report = reduce.finishes()["partitions"][0]["routes"].take();
        ["one_pass", "staged_as_small", "staged_for_memory", "staged_for_descriptors"]
            .map(|way| report[way].as_u64().unwrap())
    };
    assert_eq!(routes(Shape::SMALL, "", 1024), [0, 12, 0, 0]);
    assert_eq!(routes(Shape::SMALL, "--one-pass always", 1024), [12, 0, 0, 0]);
    assert_eq!(routes(Shape::SMALL, "--one-pass always --merge-factor 4", 1024), [2, 0, 10, 0]);
    assert_eq!(routes(Shape::SMALL, "--one-pass always", 40), [10, 0, 0, 2]);
}

#[test]
fn stdout_and_a_streaming_reducer_get_no_record_before_its_checksum_unless_asked() {
    let dir = JobDir::new(Shape::of(2, 1000, 1000));
    let mut bytes = fs::read(dir.files(1).data).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::remove_file(dir.files(1).data).unwrap();
    fs::write(dir.files(1).data, bytes).unwrap();
    let printed = |flags: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ringmerge"));
        let output = command
            .args(["reduce", "--memory", "16m"])
            .arg(dir.path("job"))
            .args(flags)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("checksum"));
        output.stdout.len()
    };
    assert_eq!([printed(&[]), printed(&["--pipe", "cat"])], [0, 0]);
    assert!(printed(&["--one-pass", "always"]) > 0);
    dir.reduce("").fails(&["m_000001_0", "checksum"]);
}

#[test]
fn a_connection_that_is_cut_again_and_again_is_resumed() {
    let cut_later_each_time = |exchange: Exchange| {
        let reply = exchange.reply();
        exchange.send(&reply[..reply.len().min(1_500_001 * (exchange.tries + 1))]);
    };
    for partition in against(|| cut_later_each_time) {
        assert_eq!(
            (&partition["routes"]["one_pass"], &partition["routes"]["resumed"]),
            (&json!(4), &json!(16))
        );
        assert_eq!(partition.get("redone_after"), None);
    }
}

#[test]
fn a_connection_that_the_server_closes_while_it_is_idle_is_resumed() {
    let impatient = || {
        let closed = Arc::new(AtomicUsize::new(0));
        move |exchange: Exchange| match (exchange.first_map(), exchange.tries) {
            // The merge cannot start without this one, so the others are idle until they are closed.
            (3, 0) => {
                eventually(|| closed.load(SeqCst) == 3);
                exchange.answer();
            }
            (_, 0) => {
                socket2::SockRef::from(&exchange.socket).set_send_buffer_size(64 << 10).unwrap();
                exchange.socket.set_write_timeout(Some(Duration::from_millis(50))).unwrap();
                exchange.answer();
                closed.fetch_add(1, SeqCst);
            }
            _ => exchange.answer(),
        }
    };
    for partition in against(impatient) {
        assert_eq!(
            (&partition["routes"]["resumed"], &partition["fetch_failures"]),
            (&json!(3), &json!(0))
        );
    }
}

#[test]
fn damage_that_is_found_late_has_the_partition_done_again() {
    // In a value, where only the checksum shows it; in the checksum; and in bytes that a resume skips.
    for (flipped_from_end, is_cut) in [(3_000_500, false), (1, false), (5_000_500, true)] {
        let flip_once = move |exchange: Exchange| {
            let mut reply = exchange.reply();
            if (exchange.first_map(), exchange.tries) == (2, 0) {
                let len = reply.len();
                reply[len - flipped_from_end] ^= 4;
                reply.truncate(if is_cut { len / 2 } else { len });
            }
            exchange.send(reply);
        };
        for partition in against(|| flip_once) {
            assert!(
                partition["redone_after"].as_str().unwrap().contains("checksum"),
                "{partition}"
            );
            assert_eq!(partition["routes"]["staged_by_choice"], 4);
        }
    }
}

#[test]
fn a_server_that_limits_its_connections_gets_them_back() {
    let two_at_once = || {
        let open = AtomicUsize::new(0);
        move |exchange: Exchange| {
            socket2::SockRef::from(&exchange.socket).set_send_buffer_size(64 << 10).unwrap();
            if open.fetch_add(1, SeqCst) < 2 {
                exchange.answer()
            } else {
                exchange.send(BUSY)
            }
            open.fetch_sub(1, SeqCst);
        }
    };
    for partition in against(two_at_once) {
        assert_eq!(partition["routes"]["staged_for_server"], 4, "{partition}");
    }
}

#[test]
fn a_server_that_has_no_room_to_resume_has_the_partition_done_again() {
    let full_until_the_others_close = || {
        let open = AtomicUsize::new(0);
        move |exchange: Exchange| match (exchange.first_map(), exchange.tries) {
            (0, 0) => exchange.send(&exchange.reply()[..1_000_000]),
            (_, 0) => {
                open.fetch_add(1, SeqCst);
                exchange.answer();
                exchange.stall();
                open.fetch_sub(1, SeqCst);
            }
            _ if open.load(SeqCst) > 0 => exchange.send(BUSY),
            _ => exchange.answer(),
        }
    };
    for partition in against(full_until_the_others_close) {
        assert!(
            partition["redone_after"].as_str().unwrap().contains("too few connections"),
            "{partition}"
        );
    }
}
