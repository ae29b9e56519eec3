//! Calls that can block for seconds, such as closing an endpoint or unpinning memory.
//!
//! Each gets a thread of its own, so that one that is stuck holds up nothing else. They are rare.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::sync::lock;
use crate::sys::threads;

#[derive(Default)]
struct Roster {
    running: Mutex<usize>,
    one_ended: Condvar,
}

/// The blocking calls of one engine. Clones are the same set.
#[derive(Clone, Default)]
pub(crate) struct BlockingPool(Arc<Roster>);

/// Tells whether one blocking call has ended. Dropping it lets the blocking call run on.
pub(crate) struct BlockingCall {
    roster: Arc<Roster>,
    is_done: Arc<AtomicBool>,
}

/// Ends a blocking call when dropped, which even a panic does.
struct Ending(BlockingCall);

impl Drop for Ending {
    fn drop(&mut self) {
        let mut running = lock(&self.0.roster.running);
        *running -= 1;
        self.0.is_done.store(true, Release);
        self.0.roster.one_ended.notify_all();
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
            BlockingCall { roster: self.0.clone(), is_done: Arc::new(AtomicBool::new(true)) }
        })
    }

    /// For work that must not be done by the caller, since it lasts until it is told to end.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) -> std::io::Result<BlockingCall> {
        let is_done = Arc::new(AtomicBool::new(false));
        *lock(&self.0.running) += 1;
        let ending = Ending(BlockingCall { roster: self.0.clone(), is_done: is_done.clone() });
        threads::spawn("blocking call", move || {
            let _ending = ending;
            work();
        })?;
        Ok(BlockingCall { roster: self.0.clone(), is_done })
    }

    /// Waits for all, and says whether they ended in time.
    pub fn wait(&self, time_limit: Duration) -> bool {
        let Roster { running, one_ended } = &*self.0;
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

    /// Says whether it ended in time.
    pub fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let Roster { running, one_ended } = &*self.roster;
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
