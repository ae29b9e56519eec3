//! `slingrail metrics --listen`, and clients that misbehave. `tests/python` checks the values.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::{Outcome, PROGRAM, isolated};

const SCRAPE: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n";

/// Runs a test again in a network namespace of its own, where the server finds no engine of the
/// machine's. Says no in there.
fn has_run_in_a_namespace(test: &str) -> bool {
    const INSIDE: &str = "METRICS_TEST";
    if std::env::var_os(INSIDE).is_some() {
        return false;
    }
    let script = r#"PATH=$PATH:/usr/sbin; ip link set lo up; exec "$@""#;
    let mut command = isolated("unshare");
    command.args(["--map-root-user", "--net", "sh", "-ec", script, "-"]).env(INSIDE, "1");
    command.arg(std::env::current_exe().unwrap()).args(["--exact", &format!("metrics::{test}")]);
    assert!(Outcome::of(&mut command).succeeds().stdout.contains(" 1 passed"));
    true
}

/// It is killed when dropped.
struct Server {
    process: Child,
    address: SocketAddr,
}

impl Server {
    fn start(descriptors: usize) -> Self {
        let mut command = isolated("prlimit");
        command.arg(format!("--nofile={descriptors}"));
        command.args([PROGRAM, "metrics", "--listen", "127.0.0.1:0"]);
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let note = BufReader::new(process.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: note.split('/').nth(2).expect(&note).parse().unwrap() }
    }

    /// Connects from the loopback address that ends in `host`.
    fn connect(&self, host: u8) -> TcpStream {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&socket, &SocketAddr::from(([127, 0, 0, host], 0))).unwrap();
        net::connect(&socket, &self.address).unwrap();
        let stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream
    }

    fn send(&self, request: &[u8]) -> TcpStream {
        let mut stream = self.connect(1);
        // The server may hang up first.
        let _ = stream.write_all(request);
        stream
    }

    #[track_caller]
    fn assert_serves(&self) {
        assert_metrics(self.send(SCRAPE));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// What arrives until the server hangs up.
#[track_caller]
fn answer(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection was left open");
    }
    String::from_utf8(answer).unwrap()
}

#[track_caller]
fn assert_metrics(stream: TcpStream) {
    let answer = answer(stream);
    let parts = [" 200 OK\r\n", "text/plain; version=0.0.4", "\nslingrail_engines "];
    assert!(parts.iter().all(|part| answer.contains(part)), "{answer:?}");
}

#[test]
fn plain_clients_are_served() {
    if has_run_in_a_namespace("plain_clients_are_served") {
        return;
    }
    let server = Server::start(256);
    assert_metrics(server.send(b"GET /metrics?name=value HTTP/1.0\r\n\r\n"));
    let finished = server.send(SCRAPE);
    finished.shutdown(Shutdown::Write).unwrap();
    assert_metrics(finished);
    for (request, status) in [("HEAD /metrics", 200), ("GET /", 404), ("PUT /metrics", 405)] {
        let answer = answer(server.send(format!("{request} HTTP/1.1\r\n\r\n").as_bytes()));
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
        assert!(!answer.contains("slingrail_"), "{answer}");
    }
}

#[test]
fn bad_and_unfinished_requests_hold_up_nobody_and_are_cut_off() {
    if has_run_in_a_namespace("bad_and_unfinished_requests_hold_up_nobody_and_are_cut_off") {
        return;
    }
    let server = Server::start(256);
    let requests: [&[u8]; 9] = [
        b"",
        b"GET /met",
        b"GET /metrics HTTP/1.1\r\nHost:",
        b"\x16\x03\x01\x02\x00\x01\x00\xff\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /metrics HTTP/1.1\r\nContent-Length: 9223372036854775807\r\n\r\n",
        b"POST /metrics HTTP/1.1\r\nContent-Length: 5000\r\nExpect: 100-continue\r\n\r\n",
        b"GET /metrics HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffff\r\nabc",
        &SCRAPE.repeat(1000),
    ];
    let clients = requests.map(|request| (server.send(request), server.assert_serves()).0);
    clients.map(answer).iter().for_each(|it| assert!(it.matches("HTTP/1.1").count() <= 1));
    server.assert_serves();
}

#[test]
fn a_request_without_end_is_cut_off_however_fast_it_comes() {
    if has_run_in_a_namespace("a_request_without_end_is_cut_off_however_fast_it_comes") {
        return;
    }
    let server = Server::start(256);
    let (line, header) = (b"a".repeat(4096), b"Name: value\r\n".repeat(300));
    for (more, pause) in [(&line[..], 0), (&header[..], 0), (b"a", 100)] {
        let mut client = server.send(b"GET /metrics HTTP/1.1\r\nName: ");
        let is_cut_off = (0..100_000 / (1 + pause)).any(|_| {
            std::thread::sleep(Duration::from_millis(pause));
            client.write_all(more).is_err()
        });
        assert!(is_cut_off);
        server.assert_serves();
    }
}

#[test]
fn more_clients_than_descriptors_keep_no_scraper_out() {
    if has_run_in_a_namespace("more_clients_than_descriptors_keep_no_scraper_out") {
        return;
    }
    let server = Server::start(32);
    for request in [&b""[..], b"GET /", SCRAPE] {
        let _crowd: Vec<_> = (0..200).map(|_| server.send(request)).collect();
        server.assert_serves();
    }
}

#[test]
fn a_crowd_from_one_address_displaces_no_other() {
    if has_run_in_a_namespace("a_crowd_from_one_address_displaces_no_other") {
        return;
    }
    let server = Server::start(32);
    let mut scraper = server.connect(2);
    let _crowd: Vec<_> = (0..50).map(|_| server.connect(1)).collect();
    // Connections are accepted in order, so the crowd has been by the time that this is answered.
    answer(server.send(b"GET / HTTP/1.1\r\n\r\n"));
    scraper.write_all(SCRAPE).unwrap();
    assert_metrics(scraper);
}

#[test]
fn it_outlasts_a_time_without_descriptors() {
    if has_run_in_a_namespace("it_outlasts_a_time_without_descriptors") {
        return;
    }
    let server = Server::start(256);
    server.assert_serves();
    let pid = Pid::from_child(&server.process);
    let allow = |count| {
        let limit = Rlimit { current: Some(count), maximum: Some(256) };
        prlimit(Some(pid), Resource::Nofile, limit).unwrap()
    };
    allow(3);
    let _crowd: Vec<_> = (0..20).map(|_| server.connect(1)).collect();
    std::thread::sleep(Duration::from_millis(100));
    allow(256);
    server.assert_serves();
}
