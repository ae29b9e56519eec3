//! `tracing`'s macros, for the library to use in their place.
//!
//! A subscriber can block for ever, as on a full pipe. So inside a critical section a line is only
//! queued, and another thread writes it. Writing delays a fork, since a child that inherited the
//! subscriber's lock would hang in its first line.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::fork::{self, PerProcess};
use super::sync::lock;
use super::{critical, threads};

/// More lines wait only if the log is blocked. Those are counted and dropped.
const MAX_QUEUED: usize = 4096;
const LONGEST_WAIT: Duration = Duration::from_millis(200);

type Line = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    lines: VecDeque<Line>,
    dropped: u64,
    has_writer: bool,
    /// A wait for the writer has timed out, so nobody waits again until it has caught up.
    is_blocked: bool,
}

/// The condition is signalled as the writer ends.
static QUEUE: PerProcess<(Mutex<Queue>, Condvar)> = PerProcess::new();

/// Lines have been queued that nobody has waited for yet.
static IS_BEHIND: AtomicBool = AtomicBool::new(false);

#[cold]
pub(crate) fn enqueue(line: Line) {
    let mut queue = lock(&QUEUE.get().0);
    IS_BEHIND.store(!queue.is_blocked, Relaxed);
    match queue.lines.len() < MAX_QUEUED {
        true => queue.lines.push_back(line),
        false => queue.dropped += 1,
    }
    if !std::mem::replace(&mut queue.has_writer, true) {
        drop(queue);
        // Without a thread to spare, the line waits for the next one.
        if threads::spawn("log", write_queued).is_err() {
            lock(&QUEUE.get().0).has_writer = false;
        }
    }
}

fn write_queued() {
    let (queue, ended) = QUEUE.get();
    loop {
        let mut queue = lock(queue);
        let line = match queue.lines.pop_front() {
            Some(line) => line,
            None if queue.dropped > 0 => {
                let count = std::mem::take(&mut queue.dropped);
                Box::new(move || {
                    tracing::warn!("{count} lines were dropped while the log was blocked")
                })
            }
            None => {
                (queue.has_writer, queue.is_blocked) = (false, false);
                IS_BEHIND.store(false, Relaxed);
                return ended.notify_all();
            }
        };
        drop(queue);
        let _ = fork::delayed(|| catch_unwind(AssertUnwindSafe(line)));
    }
}

/// Waits briefly for the queued lines, so that the log has the cause of an outcome before the
/// application has the outcome.
#[inline]
pub(crate) fn catch_up() {
    if IS_BEHIND.load(Relaxed) && !critical::is_inside() {
        wait_for_writer();
    }
}

#[cold]
fn wait_for_writer() {
    let (queue, ended) = QUEUE.get();
    let waited =
        ended.wait_timeout_while(lock(queue), LONGEST_WAIT, |it| it.has_writer && !it.is_blocked);
    let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
    queue.is_blocked = queue.has_writer;
    IS_BEHIND.store(false, Relaxed);
}

macro_rules! event {
    ($level:ident, $($words:tt)*) => {{
        let _delay = $crate::sys::fork::delay();
        if !$crate::sys::critical::is_inside() {
            tracing::event!(tracing::Level::$level, $($words)*)
        } else if tracing::enabled!(tracing::Level::$level) {
            let text = format!($($words)*);
            $crate::sys::logging::enqueue(Box::new(move || tracing::event!(tracing::Level::$level, "{text}")));
        }
    }};
}

macro_rules! debug {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(DEBUG, $($arguments)*) };
}

macro_rules! info {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(INFO, $($arguments)*) };
}

// The name `warn` is also that of a built-in attribute.
macro_rules! warning {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(WARN, $($arguments)*) };
}

macro_rules! error {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(ERROR, $($arguments)*) };
}

pub(crate) use {debug, error, event, info, warning as warn};
