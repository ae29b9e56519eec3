//! The HTTP server of `--listen`, which no client can stall or exhaust.
//!
//! A connection gets one answer, within a deadline. At a limit an old connection is closed and the
//! new one served, since refusing it would let idle clients keep a scraper out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::exposition::CONTENT_TYPE;
use crate::failure::Failure;

const MAX_CONNECTIONS: usize = 512;
/// The limit on a request's line and headers. The body is never read.
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// The limit on all responses that clients have yet to read.
const MAX_UNREAD_BYTES: usize = 256 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// A pause that keeps a persistent `accept` error from taking a whole CPU.
const ACCEPT_RETRY: Duration = Duration::from_millis(10);
/// Descriptors for the standard streams, the listener and tokio.
const OWN_DESCRIPTORS: usize = 8;

type Answer = (StatusCode, Bytes);
type Scrapes = mpsc::Sender<oneshot::Sender<Answer>>;

/// Answers each scrape with what `collect` gives. It returns only if it cannot start.
pub fn serve(
    listener: std::net::TcpListener,
    collect: impl Fn() -> Result<String, Failure> + Send + 'static,
) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    // With the standard library's short backlog, a burst of clients makes a scraper wait for seconds.
    rustix::net::listen(&listener, libc::SOMAXCONN)?;
    let scrapes = start_collector(collect)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (listener, mut connections) = (TcpListener::from_std(listener)?, Connections::new());
        loop {
            match listener.accept().await {
                Ok((stream, client)) => connections.add(stream, client.ip(), &scrapes).await,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Descriptors or memory have run out.
                Err(_) => {
                    connections.close_one().await;
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
            // A request that has arrived is read before a further client can displace it.
            tokio::task::yield_now().await;
        }
    })
}

/// One collection answers all the scrapes that wait, since a suspended engine makes it slow.
fn start_collector(
    collect: impl Fn() -> Result<String, Failure> + Send + 'static,
) -> io::Result<Scrapes> {
    let (scrapes, queue): (Scrapes, _) = mpsc::channel();
    std::thread::Builder::new().name("collector".into()).spawn(move || {
        while let Ok(first) = queue.recv() {
            let waiting: Vec<_> = [first].into_iter().chain(queue.try_iter()).collect();
            let answer: Answer = match collect() {
                Ok(text) => (StatusCode::OK, text.into()),
                Err(failure) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{failure}\n").into()),
            };
            waiting.into_iter().for_each(|scrape| _ = scrape.send(answer.clone()));
        }
    })?;
    Ok(scrapes)
}

async fn answer(request: Request<Incoming>, scrapes: &Scrapes) -> Answer {
    if request.uri().path() != "/metrics" {
        return (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into());
    } else if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into());
    }
    let (scrape, answer) = oneshot::channel();
    let _ = scrapes.send(scrape);
    let failed = "The collector has failed; please report this.\n";
    answer.await.unwrap_or((StatusCode::INTERNAL_SERVER_ERROR, failed.into()))
}

async fn serve_connection(stream: TcpStream, scrapes: Scrapes, progress: Arc<Progress>) {
    let respond = |request| async {
        progress.0.store(Progress::WAITING, Relaxed);
        let (status, text) = answer(request, &scrapes).await;
        progress.0.store(text.len(), Relaxed);
        let mut response = Response::new(Full::new(text));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
        headers.insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        Ok::<_, Infallible>(response)
    };
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service_fn(respond));
    // A scraper that has failed will ask again.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

/// A connection's state: zero before its request, then `WAITING`, then its response's size.
#[derive(Default)]
struct Progress(AtomicUsize);

impl Progress {
    const WAITING: usize = usize::MAX;

    /// Whether the connection waits for the collector rather than for the client.
    fn is_waiting(&self) -> bool {
        self.0.load(Relaxed) == Self::WAITING
    }

    fn unread_bytes(&self) -> usize {
        if self.is_waiting() { 0 } else { self.0.load(Relaxed) }
    }
}

struct Connection {
    client: IpAddr,
    progress: Arc<Progress>,
    task: JoinHandle<()>,
}

struct Connections {
    /// The oldest is first.
    open: Vec<Connection>,
    limit: usize,
}

impl Connections {
    /// Half of the descriptors stay free for asking the engines.
    fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
        let limit = (descriptors.saturating_sub(OWN_DESCRIPTORS) / 2).clamp(1, MAX_CONNECTIONS);
        Self { open: Vec::new(), limit }
    }

    async fn add(&mut self, stream: TcpStream, client: IpAddr, scrapes: &Scrapes) {
        self.open.retain(|connection| !connection.task.is_finished());
        while self.open.len() >= self.limit || self.unread_bytes() > MAX_UNREAD_BYTES {
            self.close_one().await;
        }
        let progress = Arc::<Progress>::default();
        let task = tokio::spawn(serve_connection(stream, scrapes.clone(), progress.clone()));
        self.open.push(Connection { client, progress, task });
    }

    fn unread_bytes(&self) -> usize {
        self.open.iter().map(|connection| connection.progress.unread_bytes()).sum()
    }

    /// Closes a connection of the client address that has the most, preferring the oldest one that
    /// waits for its client.
    async fn close_one(&mut self) {
        let mut counts = HashMap::<_, usize>::new();
        self.open.iter().for_each(|connection| *counts.entry(connection.client).or_default() += 1);
        let rank = |it: &Connection| (counts.get(&it.client), !it.progress.is_waiting());
        // Of several that rank alike, the last is taken.
        let chosen = (0..self.open.len()).rev().max_by_key(|&index| rank(&self.open[index]));
        if let Some(Connection { task, .. }) = chosen.map(|index| self.open.remove(index)) {
            task.abort();
            // The socket is closed only once the task has ended.
            let _ = task.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use super::*;

    fn start(collect: impl Fn() -> Result<String, Failure> + Send + 'static) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || serve(listener, collect));
        address
    }

    fn ask(address: SocketAddr) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        stream
    }

    fn bytes_read(mut stream: TcpStream) -> usize {
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer);
        answer.len()
    }

    #[test]
    fn clients_that_do_not_read_hold_up_nobody_and_keep_little_memory() {
        const SIZE: usize = MAX_UNREAD_BYTES / 4 + 1;
        let address = start(|| Ok("#".repeat(SIZE)));
        let stall = |_| {
            let stream = ask(address);
            stream.peek(&mut [0]).map(|_| stream).unwrap()
        };
        let mut stalled: Vec<_> = (0..4).map(stall).collect();
        assert!(bytes_read(ask(address)) > SIZE);
        assert!(bytes_read(stalled.remove(0)) < SIZE, "the oldest has kept its answer");
    }

    #[test]
    fn a_collection_that_fails_is_an_error_with_its_cause() {
        let (address, mut answer) = (start(|| Err(Failure::Failed("why".into()))), String::new());
        ask(address).read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 500") && answer.ends_with("why\n"), "{answer}");
    }
}
