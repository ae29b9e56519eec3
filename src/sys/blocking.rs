//! Calls that can block for seconds, such as closing an endpoint or unpinning memory.
//!
//! Each call gets a thread of its own, so that a stuck call holds up nothing else. Such calls are
//! rare.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::sync::lock;
use crate::sys::threads;

#[derive(Default)]
struct RunningCalls {
    running: Mutex<usize>,
    one_ended: Condvar,
}

/// The blocking calls of one engine. Clones are the same set.
#[derive(Clone, Default)]
pub(crate) struct BlockingPool(Arc<RunningCalls>);

/// A handle to one blocking call. Dropping the handle does not stop the call.
pub(crate) struct BlockingCall {
    calls: Arc<RunningCalls>,
    is_done: Arc<AtomicBool>,
}

/// Marks a blocking call as ended when dropped, even by a panic.
struct EndGuard(BlockingCall);

impl Drop for EndGuard {
    fn drop(&mut self) {
        let mut running = lock(&self.0.calls.running);
        *running -= 1;
        self.0.is_done.store(true, Release);
        self.0.calls.one_ended.notify_all();
    }
}

impl BlockingPool {
    /// If the system has no thread to spare, the work is done before this returns.
    pub fn start(&self, work: impl FnOnce() + Send + 'static) -> BlockingCall {
        let task = Arc::new(Mutex::new(Some(work)));
        let run = move || {
            let taken = lock(&task).take();
            taken.into_iter().for_each(|work| work());
        };
        self.spawn(run.clone()).unwrap_or_else(|_| {
            run();
            BlockingCall { calls: self.0.clone(), is_done: Arc::new(AtomicBool::new(true)) }
        })
    }

    /// Like `start`, but fails if no thread can start. It is for work that runs until it is
    /// stopped, and so must not run on the caller.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) -> std::io::Result<BlockingCall> {
        let is_done = Arc::new(AtomicBool::new(false));
        *lock(&self.0.running) += 1;
        let guard = EndGuard(BlockingCall { calls: self.0.clone(), is_done: is_done.clone() });
        threads::spawn("blocking call", move || {
            let _guard = guard;
            work();
        })?;
        Ok(BlockingCall { calls: self.0.clone(), is_done })
    }

    /// Waits for all the calls, and returns whether they ended in time.
    pub fn wait(&self, time_limit: Duration) -> bool {
        let RunningCalls { running, one_ended } = &*self.0;
        let waited =
            one_ended.wait_timeout_while(lock(running), time_limit, |running| *running > 0);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl BlockingCall {
    pub fn is_done(&self) -> bool {
        self.is_done.load(Acquire)
    }

    pub fn wait(&self) {
        self.wait_until(None);
    }

    /// Returns whether the call ended in time.
    pub fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let RunningCalls { running, one_ended } = &*self.calls;
        let time_limit = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        drop(one_ended.wait_timeout_while(lock(running), time_limit, |_| !self.is_done()));
        self.is_done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_is_stuck_or_panics_holds_up_no_other() {
        let (blocking_pool, (release, released)) =
            (BlockingPool::default(), std::sync::mpsc::channel());
        let stuck = blocking_pool.start(move || released.recv().unwrap());
        blocking_pool.start(|| panic!("a blocking call fails")).wait();
        blocking_pool.start(|| ()).wait();
        assert!(!stuck.is_done() && !blocking_pool.wait(Duration::from_millis(1)));
        release.send(()).unwrap();
        assert!(blocking_pool.wait(Duration::from_secs(60)) && stuck.is_done());
    }
}
