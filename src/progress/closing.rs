//! Closing: cancels the transfers, ends the threads, and closes the rails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{EXPRESS_WORKER, ProgressEngine};
use crate::control::Control;
use crate::sys::logging;
use crate::sys::sync::lock;

/// How long closing waits for operations to drain, and then for endpoints to close and memory to be
/// unpinned and freed.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it waits for a NIC to give up an operation, which is longer than any profile says that takes.
const RETRY_TIMEOUT: Duration = Duration::from_secs(660);

impl ProgressEngine {
    /// Cancels every transfer, lets notifications leave, and closes the rails. A copy that cannot be
    /// stopped is awaited for `time_limit`, or for as long as it takes. Threads may call this together.
    pub fn close(self: &Arc<Self>, time_limit: Option<Duration>) {
        if self.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let _ = self.with_control(Control::cancel_everything);
        self.flush();
        let began = Instant::now();
        self.wait_for_control(|control| {
            // An error has to mean that nothing more lands, unless nobody is left to see it.
            let is_owed = time_limit.is_none() && control.can_land_late();
            !control.is_unfinished()
                || began.elapsed() >= if is_owed { RETRY_TIMEOUT } else { CLOSING_TIMEOUT }
        });
        self.shut_down(time_limit);
        self.blocking_pool.wait(CLOSING_TIMEOUT);
        logging::catch_up();
    }

    /// No lock is held while it waits, so a caller with a time limit is not kept by one without.
    pub(super) fn shut_down(self: &Arc<Self>, time_limit: Option<Duration>) {
        self.is_closing.store(true, Relaxed);
        self.inbox.close();
        self.planes.control_thread.interrupt();
        let closings = self.closings.get_or_init(|| {
            let close = |worker| {
                let engine = self.clone();
                self.blocking_pool.start(move || engine.close_worker(worker))
            };
            let closings = (0..self.workers()).map(close).collect();
            // A thread that is blocked in a waker must not keep the engine open.
            let engine = self.clone();
            self.blocking_pool.start(move || engine.join_threads());
            closings
        });
        let deadline = time_limit.map(|time_limit| Instant::now() + time_limit);
        if closings.iter().all(|closing| closing.wait_until(deadline)) {
            self.planes.close_control();
        }
    }

    fn join_threads(&self) {
        self.planes.slots.iter().for_each(|slot| slot.thread.interrupt());
        self.pool.join();
    }

    /// Returns once nothing moves through the worker any more.
    fn close_worker(&self, number: usize) {
        let rails = self.planes.take_worker(number).map(|worker| worker.close());
        if let Some(rails) = rails.filter(|rails| !rails.is_empty()) {
            self.blocking_pool.start(move || drop(rails));
        }
        if number == EXPRESS_WORKER {
            let cleanups = std::mem::take(&mut *lock(&self.cleanups));
            cleanups.into_iter().for_each(|cleanup| cleanup());
        }
    }
}
