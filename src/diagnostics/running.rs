//! The engines that run on this host.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::status::EngineStatus;
use crate::sys::status_socket;

const PATIENCE: Duration = Duration::from_secs(1);
/// So many are asked at once, and share their patience.
const BATCH: usize = 128;

/// Asks each engine of this user in this network namespace how it stands, in order of process.
pub fn running_engines() -> Result<Vec<EngineStatus>> {
    let ids =
        Vec::from_iter(status_socket::list().map_err(Error::system("list the local sockets"))?);
    let mut engines = Vec::new();
    for batch in ids.chunks(BATCH) {
        let streams: Vec<_> = batch.iter().flat_map(|&id| status_socket::connect(id)).collect();
        let deadline = Instant::now() + PATIENCE;
        engines.extend(streams.into_iter().filter_map(|stream| listen_to(stream, deadline)));
    }
    engines.sort_by_key(|engine| (engine.pid, engine.number));
    Ok(engines)
}

/// `None` if it has just closed.
fn listen_to(mut stream: UnixStream, deadline: Instant) -> Option<EngineStatus> {
    let (pid, mut answer) = (status_socket::trusted_process(&stream)?, Vec::new());
    let patience = deadline.saturating_duration_since(Instant::now()).max(PATIENCE / 100);
    let heard: io::Result<_> =
        stream.set_read_timeout(Some(patience)).and(stream.read_to_end(&mut answer));
    match heard {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Some(EngineStatus { pid, ..EngineStatus::default() })
        }
        _ => {
            let status: EngineStatus = serde_json::from_slice(&answer).ok()?;
            // Its own number for itself means nothing outside its PID namespace.
            Some(EngineStatus { pid: if pid == 0 { status.pid } else { pid }, ..status })
        }
    }
}
