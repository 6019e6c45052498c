//! Connections that are kept open between requests, and between reduces.

use std::io::Read;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ringmerge::serve::{Server, ServerBuilder};
use ringmerge::{Node, Shuffle, Source};

use crate::job::{JOB_ID, JobDir, SECRET, Shape, attempt};
use crate::refetch::{is_exact, on_each_back_end, shuffle, start};
use crate::server::Mock;

const REDUCES: u64 = 20;

fn one_map() -> JobDir {
    JobDir::new(Shape::of(1, 10, 100))
}

fn server(dir: &JobDir) -> ServerBuilder {
    let files = dir.files(0);
    Server::builder(JOB_ID, SECRET, move |_| Some(files.clone()))
}

/// One reduce, which must be exact and blame nobody.
fn reduce(node: &Node, dir: &JobDir, host: &str, shuffle: Shuffle) {
    let (inputs, mut groups) = start(node, dir.shape, shuffle);
    inputs.add(0, Source::shuffle(host, attempt(0))).unwrap();
    assert!(is_exact(dir.shape, &mut groups));
    assert_eq!(groups.control().progress().fetch_failures, 0);
}

#[test]
fn reduces_share_connections_unless_they_are_told_not_to() {
    let dir = one_map();
    on_each_back_end(&dir, |node| {
        for keeps in [true, false] {
            let server = server(&dir).start("127.0.0.1:0").unwrap();
            let host = server.address().to_string();
            (0..REDUCES).for_each(|_| reduce(node, &dir, &host, shuffle().keep_alive(keeps)));
            assert_eq!(server.stats().connections < REDUCES, keeps);
        }
    });
}

#[test]
fn an_idle_node_gives_its_place_on_a_server_up() {
    let dir = one_map();
    let server = server(&dir).max_connections(NonZeroUsize::MIN);
    let server = server.idle_timeout(std::time::Duration::from_secs(3600));
    let server = server.start("127.0.0.1:0").unwrap();
    let nodes = [(); 2].map(|()| Node::builder().memory(16 << 20).start().unwrap());
    for node in &nodes {
        reduce(node, &dir, &server.address().to_string(), shuffle());
    }
}

#[test]
fn a_kept_connection_that_is_dropped_blames_nobody_and_is_the_last() {
    let dir = one_map();
    on_each_back_end(&dir, |node| {
        let dropped = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&dropped);
        let mock = Mock::start(&dir, move |mut exchange| {
            exchange.head = exchange.head.replacen("\r\n", "\r\nConnection: keep-alive\r\n", 1);
            exchange.answer();
            // It hangs up on the first byte of another request.
            count.fetch_add(exchange.socket.read(&mut [0]).unwrap_or(0), SeqCst);
        });
        (0..REDUCES).for_each(|_| reduce(node, &dir, &mock.hosts[0], shuffle()));
        assert_eq!(dropped.load(SeqCst), 1);
    });
}
