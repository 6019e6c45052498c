//! The command against servers that misbehave, on both I/O back ends.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::resource::Resource;
use socket2::{Domain, SockRef, Socket, Type};

use crate::job::{JobDir, Shape};
use crate::run::{BACK_ENDS, MIB, eventually, skip};
use crate::server::{Exchange, Mock};

const ERROR_500: &str = "HTTP/1.1 500 Internal Server Error\r\nContent-Length: 4\r\n\r\ngone";

/// The first three requests meet `fault`. Returns the fewest failures that a run counted.
#[track_caller]
fn is_outlived(flags: &str, fault: fn(Exchange)) -> u64 {
    let dir = JobDir::new(Shape::SMALL);
    let failures = BACK_ENDS.map(|io| {
        let mock = Mock::start(&dir, move |exchange| match exchange.number {
            0..3 => fault(exchange),
            _ => exchange.answer(),
        });
        let report = dir.reduce(&format!("{io} {} {flags}", mock.flag())).finishes();
        report["partitions"][0]["fetch_failures"].as_u64().unwrap()
    });
    failures[0].min(failures[1])
}

/// Every request meets `fault`.
#[track_caller]
fn is_fatal(flags: &str, words: &[&str], fault: fn(Exchange)) {
    let dir = JobDir::new(Shape::SMALL);
    let mock = Mock::start(&dir, fault);
    for io in BACK_ENDS {
        dir.reduce(&format!("{io} {} {flags}", mock.flag()))
            .limit(Resource::RLIMIT_DATA, 512 * MIB)
            .fails(&[words, &[&mock.hosts[0], "attempt_1_0001_m_"]].concat());
    }
}

/// It is outlived for a while, and fatal for good.
#[track_caller]
fn is_retried(flags: &str, words: &[&str], fault: fn(Exchange)) {
    assert!(is_outlived(flags, fault) >= 3);
    is_fatal(&format!("{flags} --retry-for 300ms"), words, fault);
}

#[test]
fn a_connection_that_is_closed_or_reset_in_mid_body() {
    is_retried("", &["closed early"], |exchange| exchange.send(&exchange.reply()[..80_000]));
    is_retried("", &["reset"], |exchange| {
        exchange.send(&exchange.reply()[..80_000]);
        let socket = SockRef::from(&exchange.socket);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
    });
}

#[test]
fn a_flipped_bit_is_refetched_and_fails_at_once_if_it_stays() {
    let flip = |exchange: Exchange| {
        let mut reply = exchange.reply();
        reply[70_000] ^= 4;
        exchange.send(reply);
    };
    assert_eq!(is_outlived("", flip), 3);
    is_fatal("--retry-for 1h", &["checksum"], flip);
}

#[test]
fn a_server_that_says_nothing_or_stalls_in_mid_body() {
    is_retried("--read-timeout 200ms", &["200ms"], |exchange| exchange.stall());
    is_retried("--read-timeout 200ms", &["200ms"], |exchange| {
        exchange.send(&exchange.reply()[..50_000]);
        exchange.stall();
    });
}

#[test]
fn a_slow_server_is_not_a_silent_one() {
    let dir = JobDir::new(Shape::of(1, 200, 1000));
    let mock = Mock::start(&dir, |exchange| {
        for piece in exchange.reply().chunks(2000) {
            exchange.send(piece);
            std::thread::sleep(Duration::from_millis(15));
        }
    });
    for io in BACK_ENDS {
        let flags = format!("{io} {} --read-timeout 700ms --retry-for 5s", mock.flag());
        dir.reduce(&flags).finishes();
    }
}

#[test]
fn other_hosts_go_on_while_one_stalls() {
    let dir = JobDir::new(Shape::of(40, 100, 1000));
    for io in BACK_ENDS {
        let served = AtomicUsize::new(0);
        let mock = Mock::on_hosts(2, &dir, move |exchange| {
            let reply = exchange.reply();
            exchange.send(&reply[..50_000]);
            eventually(|| exchange.host == 1 || served.load(SeqCst) >= 20);
            exchange.send(&reply[50_000..]);
            served.fetch_add(exchange.maps.len(), SeqCst);
        });
        dir.reduce(&format!("{io} {} --read-timeout 1h", mock.flag())).finishes();
    }
}

#[test]
fn a_host_that_is_down_for_a_while_is_named_at_once() {
    let dir = JobDir::new(Shape::SMALL);
    for io in BACK_ENDS {
        // Bound but not yet listening, so that nothing else can take the port.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let host = socket.local_addr().unwrap().as_socket().unwrap();
        let running = dir.reduce(&format!("{io} --from {host} --retry-for 1h")).start();
        eventually(|| running.stderr().contains(&host.to_string()));

        socket.listen(16).unwrap();
        let _mock = Mock::on(vec![socket.into()], &dir, |exchange| exchange.answer());
        running.wait().finishes();
    }
}

#[test]
fn a_429_is_obeyed_and_is_no_failure() {
    const BUSY: &str = "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 150\r\n\r\n";
    let dir = JobDir::new(Shape::of(1, 10, 10));
    for io in BACK_ENDS {
        let asked = Arc::new([OnceLock::new(), OnceLock::new()]);
        let times = Arc::clone(&asked);
        let mock = Mock::start(&dir, move |exchange| {
            times[exchange.number].set(Instant::now()).unwrap();
            exchange.send([BUSY.into(), exchange.reply()].get(exchange.number).unwrap());
        });
        dir.reduce(&format!("{io} {}", mock.flag())).finishes();
        assert!(*asked[1].wait() - *asked[0].wait() >= Duration::from_millis(150));
    }
    assert_eq!(is_outlived("", |exchange| exchange.send(BUSY)), 0);
    is_fatal("--retry-for 300ms", &["429"], |exchange| exchange.send(BUSY));
}

#[test]
fn a_500_alone_or_spliced_into_a_body() {
    is_retried("", &["500"], |exchange| exchange.send(ERROR_500));
    is_retried("", &[], |exchange| exchange.send(exchange.head.clone() + ERROR_500));
    is_retried("", &[], |exchange| {
        exchange.send([&exchange.reply()[..9000], ERROR_500.as_bytes()].concat());
    });
    // After whole maps, which stay delivered.
    is_outlived("", |mut exchange| {
        exchange.maps.pop();
        exchange.send([exchange.reply(), ERROR_500.into()].concat());
    });
}

#[test]
fn keep_alive_that_is_promised_and_broken_or_kept_unasked() {
    fn promise(exchange: &mut Exchange) {
        let body_bytes = exchange.reply().len() - exchange.head.len();
        let headers = format!("Connection: keep-alive\r\nContent-Length: {body_bytes}\r\nname:");
        exchange.head = exchange.head.replace("\nname:", &format!("\n{headers}"));
        exchange.answer();
    }
    assert_eq!(is_outlived("", |mut exchange| promise(&mut exchange)), 0);
    let kept = |mut exchange: Exchange| {
        promise(&mut exchange);
        exchange.stall();
    };
    assert_eq!(is_outlived("--read-timeout 1h", kept), 0);
}

#[test]
fn a_wrong_reply_hash_or_no_shuffle_server_fails_at_once() {
    is_fatal("--retry-for 1h", &["ReplyHash", "secret"], |mut exchange| {
        exchange.head = exchange.head.replace("Hash: ", "Hash: A");
        exchange.answer();
    });
    is_fatal("--retry-for 1h", &["shuffle server"], |exchange| {
        exchange.send("HTTP/1.1 200 OK\r\n\r\n<html>");
    });
    is_fatal("--retry-for 1h", &["SSH"], |exchange| exchange.send("SSH-2.0\r\n"));
}

#[test]
fn a_header_for_the_wrong_map_or_partition() {
    is_retried("", &["not asked for"], |mut exchange| {
        exchange.maps[0].0.partition = 1;
        exchange.answer();
    });
    is_retried("", &["not asked for"], |mut exchange| {
        exchange.maps[0].0.attempt = "attempt_1_0001_m_999999_0".into();
        exchange.answer();
    });
}

#[test]
fn absurd_lengths_allocate_nothing() {
    is_retried("", &[], |mut exchange| {
        let header = &mut exchange.maps[0].0;
        (header.stored_bytes, header.raw_bytes) = (i64::MAX as u64, i64::MAX as u64 - 4);
        exchange.answer();
    });
    let believable = |mut exchange: Exchange| {
        let header = &mut exchange.maps[0].0;
        (header.stored_bytes, header.raw_bytes) = (1536 * MIB + 4, 1536 * MIB);
        exchange.answer();
    };
    is_retried("--one-pass never", &[], believable);
    is_outlived("", believable);
    is_fatal("--retry-for 300ms", &[], believable);
    for fault in [
        |mut exchange: Exchange| {
            exchange.maps[0].0.raw_bytes = 1536 * MIB;
            exchange.answer();
        },
        |mut exchange: Exchange| {
            exchange.maps[0].0.stored_bytes = -5i64 as u64;
            exchange.answer();
        },
        // An attempt id of 1.5 GiB.
        |exchange: Exchange| exchange.send([exchange.head.as_bytes(), b"\x8c\x60\0\0\0a"].concat()),
    ] {
        is_fatal("--retry-for 1h", &[], fault);
    }
}

#[test]
fn an_endless_head() {
    is_retried("", &["head"], |exchange| {
        exchange.send("HTTP/1.1 200 OK\r\nPadding: ");
        while (&exchange.socket).write_all(&[b'x'; 4096]).is_ok() {}
    });
}

#[test]
fn maps_in_another_order_than_was_asked() {
    let dir = JobDir::new(Shape::of(60, 10, 10));
    let mock = Mock::start(&dir, |mut exchange| {
        exchange.maps.reverse();
        exchange.answer();
    });
    dir.reduce(&mock.flag()).finishes();
}

#[test]
fn a_host_name_and_ipv6() {
    let dir = JobDir::new(Shape::SMALL);
    for (address, name) in [("127.0.0.1:0", "localhost"), ("[::1]:0", "[::1]")] {
        let Ok(server) = dir.serve(address) else {
            return skip(format_args!("cannot listen on {address}"));
        };
        for io in BACK_ENDS {
            let port = server.address().port();
            dir.reduce(&format!("{io} --from {name}:{port}")).finishes();
        }
    }
}

#[test]
fn a_thousand_hosts_take_few_threads_and_sockets() {
    let dir = JobDir::new(Shape::of(1000, 5, 10));
    for io in BACK_ENDS {
        let mock = Mock::on_hosts(1000, &dir, |exchange| exchange.answer());
        let reduce = dir.reduce(&format!("{io} {}", mock.flag()));
        let ended = reduce.limit(Resource::RLIMIT_NOFILE, 48).start().wait();
        assert!((1..48).contains(&ended.threads), "{}", ended.threads);
        assert_eq!(ended.finishes()["partitions"][0]["fetch_failures"], 0);
        // One for each map, and one that asks each host for a partition beyond the last.
        assert_eq!(mock.requests(), 2000);
    }
}
