//! Events from the engines' threads to Python: log lines, and completions of awaited transfers.
//!
//! Events are queued, and an eventfd signals them.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Wake;

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::errors::{Failure, Result};
use crate::lock;

/// Further log lines are dropped. The queue fills only if Python has not run for a long time.
const MAX_LINES: usize = 10_000;

struct Queue {
    signal: Option<OwnedFd>,
    lines: Vec<(u8, String)>,
    ended: Vec<u64>,
}

const fn empty_queue() -> Mutex<Queue> {
    Mutex::new(Queue { signal: None, lines: Vec::new(), ended: Vec::new() })
}

static FIRST_QUEUE: Mutex<Queue> = empty_queue();
static QUEUE: AtomicPtr<Mutex<Queue>> = AtomicPtr::new((&raw const FIRST_QUEUE).cast_mut());
/// The lowest log level that is wanted, as `logging` numbers them.
static THRESHOLD: AtomicU8 = AtomicU8::new(30);

fn queue() -> MutexGuard<'static, Queue> {
    // SAFETY: `QUEUE` points to a static or to a box that is never freed.
    lock(unsafe { &*QUEUE.load(Acquire) })
}

/// Gives a forked child a queue of its own. The parent's may be locked for good.
pub fn forget() {
    QUEUE.swap(Box::into_raw(Box::new(empty_queue())), AcqRel);
}

fn push(add: impl FnOnce(&mut Queue)) {
    let mut queue = queue();
    add(&mut queue);
    // The write fails only if the eventfd's counter is full, and then it is already readable.
    queue.signal.iter().for_each(|signal| _ = rustix::io::write(signal, &1u64.to_ne_bytes()));
}

/// A waker that queues the completion of the transfer with this number.
pub struct CompletionWaker(pub u64);

impl Wake for CompletionWaker {
    fn wake(self: Arc<Self>) {
        push(|queue| queue.ended.push(self.0));
    }
}

fn number(metadata: &Metadata) -> u8 {
    let levels = [(Level::ERROR, 40), (Level::WARN, 30), (Level::INFO, 20), (Level::DEBUG, 10)];
    levels.into_iter().find(|(level, _)| level == metadata.level()).map_or(5, |(_, number)| number)
}

/// A writer that queues log lines at this `logging` level.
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

/// Sets the log level. The first call in each process returns the eventfd to watch.
#[pyfunction]
pub fn open_events(threshold: u8) -> Result<Option<RawFd>> {
    THRESHOLD.store(threshold, Relaxed);
    let is_wanted = dynamic_filter_fn(|metadata, _| number(metadata) >= THRESHOLD.load(Relaxed));
    let log =
        tracing_subscriber::fmt().with_ansi(false).with_writer(Log(0)).with_max_level(Level::TRACE);
    let log = log.without_time().with_level(false).with_target(false).finish().with(is_wanted);
    // The call fails only if an earlier one has set the subscriber.
    let _ = tracing::subscriber::set_global_default(log);
    let signal = &mut queue().signal;
    if signal.is_some() {
        return Ok(None);
    }
    let failed =
        |error| Failure::Ours("Error", format!("cannot make an event descriptor: {error}"));
    Ok(Some(signal.insert(eventfd(0, EventfdFlags::CLOEXEC).map_err(failed)?).as_raw_fd()))
}

#[pyfunction]
pub fn take_lines() -> Vec<(u8, String)> {
    std::mem::take(&mut queue().lines)
}

/// The numbers that have been woken, and whether lines wait too.
#[pyfunction]
pub fn take_events() -> (Vec<u64>, bool) {
    let Queue { lines, ended, .. } = &mut *queue();
    (std::mem::take(ended), !lines.is_empty())
}
