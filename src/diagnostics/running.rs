//! The engines that run on this host.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::status::EngineStatus;
use crate::sys::{descriptors, status_socket};

const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The most engines that are queried at once, descriptors permitting. A batch shares one timeout.
const BATCH: usize = 128;

/// The status of each engine of this user in this network namespace, ordered by process id.
pub fn running_engines() -> Result<Vec<EngineStatus>> {
    let ids = status_socket::list().map_err(Error::system("list the local sockets"))?;
    let (mut engines, mut batch) = (Vec::new(), Vec::new());
    for id in ids {
        let mut stream = status_socket::connect(id);
        if batch.len() == BATCH || stream.as_ref().is_err_and(is_exhaustion) {
            engines.extend(read_statuses(std::mem::take(&mut batch)));
            stream = stream.or_else(|_| status_socket::connect(id));
        }
        match stream {
            Ok(stream) => batch.push(stream),
            Err(error) if is_exhaustion(&error) => {
                let reason = descriptors::EXHAUSTED.into();
                return Err(Error::System { action: "ask an engine for its status", reason });
            }
            // The engine has just closed.
            Err(_) => {}
        }
    }
    engines.extend(read_statuses(batch));
    engines.sort_by_key(|engine| (engine.pid, engine.number));
    Ok(engines)
}

fn is_exhaustion(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(descriptors::is_exhaustion)
}

fn read_statuses(streams: Vec<UnixStream>) -> impl Iterator<Item = EngineStatus> {
    let deadline = Instant::now() + TIME_LIMIT;
    streams.into_iter().filter_map(move |stream| read_status(stream, deadline))
}

/// Returns `None` if the engine has just closed.
fn read_status(mut stream: UnixStream, deadline: Instant) -> Option<EngineStatus> {
    let (pid, mut answer) = (status_socket::trusted_process(&stream)?, Vec::new());
    let time_limit = deadline.saturating_duration_since(Instant::now()).max(TIME_LIMIT / 100);
    let read: io::Result<_> =
        stream.set_read_timeout(Some(time_limit)).and(stream.read_to_end(&mut answer));
    match read {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Some(EngineStatus { pid, ..EngineStatus::default() })
        }
        _ => {
            let status: EngineStatus = serde_json::from_slice(&answer).ok()?;
            // The pid that an engine reports means nothing outside its PID namespace.
            Some(EngineStatus { pid: if pid == 0 { status.pid } else { pid }, ..status })
        }
    }
}
