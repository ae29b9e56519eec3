//! What the engines' threads have for Python: lines of the log, and the ends of awaited transfers.
//!
//! They are queued, and a descriptor says so.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::lock;

/// More wait only if Python has not run for long, and are dropped.
const MAX_LINES: usize = 10_000;

struct Queue {
    /// With the process that made it.
    bell: Option<(u32, OwnedFd)>,
    lines: Vec<(u8, String)>,
    ended: Vec<u64>,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { bell: None, lines: Vec::new(), ended: Vec::new() });
/// The lowest level that is wanted, as `logging` numbers them.
static THRESHOLD: AtomicU8 = AtomicU8::new(30);

fn push(add: impl FnOnce(&mut Queue)) {
    let mut queue = lock(&QUEUE);
    add(&mut queue);
    // It fails only when it has long been ringing.
    queue.bell.iter().for_each(|(_, bell)| _ = rustix::io::write(bell, &1u64.to_ne_bytes()));
}

/// Wakes whoever awaits the transfer of that number.
pub struct Ending(pub u64);

impl Wake for Ending {
    fn wake(self: Arc<Self>) {
        push(|queue| queue.ended.push(self.0));
    }
}

fn number(metadata: &Metadata) -> u8 {
    let levels = [(Level::ERROR, 40), (Level::WARN, 30), (Level::INFO, 20), (Level::DEBUG, 10)];
    levels.into_iter().find(|(level, _)| level == metadata.level()).map_or(5, |(_, number)| number)
}

/// Takes lines of that level.
struct Log(u8);

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line).trim_end().to_owned();
        push(|queue| queue.lines.extend((queue.lines.len() < MAX_LINES).then_some((self.0, text))));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Log {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, metadata: &Metadata) -> Self {
        Self(number(metadata))
    }
}

/// Sets the level. Gives the descriptor to watch, the first time in each process.
#[pyfunction]
pub fn open_events(threshold: u8) -> io::Result<Option<RawFd>> {
    THRESHOLD.store(threshold, Relaxed);
    let is_wanted = dynamic_filter_fn(|metadata, _| number(metadata) >= THRESHOLD.load(Relaxed));
    let log = tracing_subscriber::fmt().with_writer(Log(0)).with_max_level(Level::TRACE);
    let log = log.without_time().with_level(false).with_target(false).finish().with(is_wanted);
    // It fails only if this has run before.
    let _ = tracing::subscriber::set_global_default(log);
    let (bell, process) = (&mut lock(&QUEUE).bell, std::process::id());
    if bell.as_ref().is_some_and(|(owner, _)| *owner == process) {
        return Ok(None);
    }
    Ok(Some(bell.insert((process, eventfd(0, EventfdFlags::CLOEXEC)?)).1.as_raw_fd()))
}

#[pyfunction]
pub fn take_events() -> (Vec<(u8, String)>, Vec<u64>) {
    let Queue { lines, ended, .. } = &mut *lock(&QUEUE);
    (std::mem::take(lines), std::mem::take(ended))
}
