//! The server, as a client sees it on the wire.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use nix::sys::signal::Signal;
use ringmerge::format::shuffle;

use crate::support::{FIXTURES, Running, Sandbox, first_line, wait_until};

struct Served {
    sandbox: Sandbox,
    server: Running,
    address: SocketAddr,
}

impl Served {
    fn start(sandbox: Sandbox, flags: &str) -> Self {
        let (server, address) = sandbox.serve(&format!("job {flags}"));
        Self { sandbox, server, address: address.parse().unwrap() }
    }

    /// The query for these maps' part of partition 0.
    fn query(&self, maps: &[usize]) -> String {
        let manifest = self.sandbox.json("job/job.json");
        let ids: Vec<_> = maps.iter().map(|&map| manifest["maps"][map].as_str().unwrap()).collect();
        format!("job={}&reduce=0&map={}", manifest["job_id"].as_str().unwrap(), ids.join(","))
    }

    fn signed(&self, query: &str) -> String {
        let target = format!("/mapOutput?{query}");
        let hash =
            shuffle::url_hash(&self.sandbox.read("job/secret"), self.address.port(), &target);
        format!(
            "GET {target} HTTP/1.1\r\nUrlHash: {hash}\r\nname: mapreduce\r\nversion: 1.0.0\r\n\r\n"
        )
    }

    fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// Everything that the server sends before it closes the connection.
    fn exchange(&self, request: &str) -> (String, Vec<u8>) {
        let mut reply = Vec::new();
        self.send(request).read_to_end(&mut reply).unwrap();
        split_head(&reply)
    }

    fn status(&self, query: &str) -> String {
        self.exchange(&self.signed(query)).0[9..12].into()
    }
}

fn split_head(reply: &[u8]) -> (String, Vec<u8>) {
    let end = memchr::memmem::find(reply, b"\r\n\r\n").expect("an HTTP head") + 4;
    (String::from_utf8(reply[..end].into()).unwrap(), reply[end..].into())
}

#[test]
fn the_body_is_the_one_that_hadoop_sends_and_a_kept_connection_serves_again() {
    let served = Served::start(Sandbox::with_job("http"), "");
    let capture = Path::new(FIXTURES).join("http/captures/keep-alive-parameter.response");
    let (_, expected) = split_head(&std::fs::read(capture).unwrap());

    let query = served.query(&[0]);
    let pipelined = served.signed(&format!("{query}&keepAlive=true")) + &served.signed(&query);
    let (head, rest) = served.exchange(&pipelined);
    assert!(
        head.contains("Content-Length: 72\r\nConnection: keep-alive\r\nKeep-Alive: timeout=5"),
        "{head}"
    );
    assert_eq!(rest[..72], expected);
    let (head, body) = split_head(&rest[72..]);
    assert!(head.contains("Connection: close"), "{head}");
    assert_eq!(body, expected);
}

#[test]
fn only_signed_requests_for_the_jobs_own_maps_get_data() {
    let served = Served::start(Sandbox::with_job("http"), "");
    let query = served.query(&[0]);
    assert_eq!(served.status(&query), "200");
    let other_partition = served.signed(&query).replace("reduce=0", "reduce=1");
    assert!(served.exchange(&other_partition).0.starts_with("HTTP/1.1 401"));
    assert_eq!(served.status(&query.replace("job_17", "job_18")), "401");
    assert_eq!(served.status(&query.replace("map=", "map=../output/")), "400");
    assert_eq!(served.status(&query.replace("reduce=0", "reduce=2")), "500");

    // An attempt that is in the directory but not in job.json is not the job's.
    let output = &served.sandbox.map_outputs("job")[0];
    for name in ["file.out", "file.out.index"] {
        let stray = output.parent().unwrap().with_file_name("stray").join(name);
        served.sandbox.write(stray, served.sandbox.read(output.with_file_name(name)));
    }
    assert_eq!(served.status(&format!("{query},stray")), "500");
}

#[test]
fn a_short_or_missing_file_is_a_clean_500_for_small_and_large_segments() {
    for bytes in ["1k", "1m"] {
        let sandbox = Sandbox::new();
        sandbox.ok(&format!("gen --out job --maps 3 --bytes {bytes}"));
        let outputs = sandbox.map_outputs("job");
        sandbox.edit(&outputs[1], |bytes| bytes.truncate(bytes.len() - 1));
        std::fs::remove_file(&outputs[2]).unwrap();
        let served = Served::start(sandbox, "");
        let statuses = [&[0][..], &[0, 1], &[0, 2]].map(|maps| served.status(&served.query(maps)));
        assert_eq!(statuses, ["200", "500", "500"]);
    }
}

#[test]
fn small_outputs_share_one_system_call() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 20 --bytes 8k");
    let served = Served::start(sandbox, "--report stats.json");
    let (head, body) = served.exchange(&served.signed(&served.query(&Vec::from_iter(0..20))));
    assert_eq!(served.server.stop(Signal::SIGTERM), Some(143));
    let stats = served.sandbox.json("stats.json");
    assert_eq!(
        [&stats["maps"], &stats["send_calls"], &stats["sent_bytes"]],
        [20, 1, head.len() + body.len()]
    );
}

#[test]
fn a_client_over_the_limit_is_told_to_come_back() {
    let served = Served::start(Sandbox::with_job("http"), "--max-connections 1 --idle-timeout 1h");
    let query = served.query(&[0]);
    let first = served.send("GET /");
    let (head, _) = served.exchange(&served.signed(&query));
    assert!(head.starts_with("HTTP/1.1 429") && head.contains("Retry-After: 1000"), "{head}");
    drop(first);
    wait_until(|| served.status(&query) == "200");
}

#[test]
fn silent_and_stalled_clients_lose_their_place() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 1 --bytes 1m");
    let served =
        Served::start(sandbox, "--max-connections 1 --idle-timeout 1s --stall-timeout 100ms");
    assert_eq!(served.send("GET /mapOut").read(&mut [0]).unwrap(), 0);

    // Far more than the socket's buffers hold.
    let request = served.signed(&served.query(&[0; 200]));
    let mut stalled = None;
    wait_until(|| first_line(stalled.insert(served.send(&request))).contains("200"));
    wait_until(|| served.status("job=other&reduce=0&map=m") == "401");
}

#[test]
fn hundreds_of_idle_clients_do_not_hold_up_one_thread() {
    let served = Served::start(Sandbox::with_job("http"), "--threads 1 --idle-timeout 1h");
    let _idle: Vec<_> = (0..300).map(|_| served.send("GET ")).collect();
    assert_eq!(served.status(&served.query(&[0, 1])), "200");
}

#[test]
fn there_is_no_serving_without_a_secret() {
    let sandbox = Sandbox::with_job("http");
    sandbox.write("job/secret", "");
    sandbox.exits("serve job --listen 127.0.0.1:0", 2, &["job/secret", "empty"]);
    std::fs::remove_file(sandbox.path("job/secret")).unwrap();
    sandbox.exits("serve job --listen 127.0.0.1:0", 2, &["job/secret"]);
}

#[test]
fn both_ends_sign_with_the_jobs_hmac_algorithm() {
    let sandbox = Sandbox::with_job("http");
    let setting = "-D hadoop.security.secret-manager.key-generator.algorithm";
    let (_server, address) = sandbox.serve(&format!("job {setting}=HmacSHA256"));
    let fetch = format!("reduce job --from {address}");
    assert_eq!(sandbox.ok(&format!("{fetch} {setting}=HmacSHA256")), sandbox.ok("reduce job"));
    sandbox.exits(&fetch, 1, &["401"]);
    sandbox.exits(&format!("{fetch} {setting}=HmacNone"), 2, &["key-generator", "HmacNone"]);
}
