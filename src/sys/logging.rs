//! `tracing`'s macros, for the library to use in their place.
//!
//! A subscriber can block for ever, as on a full pipe. So inside a critical section a line is only
//! queued, and another thread writes it. Writing delays a fork, since a child that inherited the
//! subscriber's lock would hang in its first line.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::fork::{self, PerProcess};
use super::sync::lock;
use super::threads;

/// More lines wait only if the log is blocked. Those are counted and dropped.
const MAX_QUEUED: usize = 4096;

type Line = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    lines: VecDeque<Line>,
    dropped: u64,
    has_writer: bool,
}

/// The condition is signalled as the writer ends.
static QUEUE: PerProcess<(Mutex<Queue>, Condvar)> = PerProcess::new();

#[cold]
pub(crate) fn enqueue(line: Line) {
    let mut queue = lock(&QUEUE.get().0);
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
                queue.has_writer = false;
                return ended.notify_all();
            }
        };
        drop(queue);
        let _ = fork::delayed(|| catch_unwind(AssertUnwindSafe(line)));
    }
}

/// Waits for the queued lines to be written, for up to `time_limit`.
pub(crate) fn flush(time_limit: Duration) {
    let (queue, ended) = QUEUE.get();
    drop(ended.wait_timeout_while(lock(queue), time_limit, |queue| queue.has_writer));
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
