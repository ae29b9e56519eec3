//! Calls that can block for seconds, such as closing an endpoint or unpinning memory.
//!
//! Each gets a thread of its own, so that one that is stuck holds up nothing else. They are rare.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::sync::lock;
use crate::sys::threads;

#[derive(Default)]
struct Roster {
    running: Mutex<usize>,
    one_ended: Condvar,
}

/// The chores of one engine. Clones are the same set.
#[derive(Clone, Default)]
pub(crate) struct Chores(Arc<Roster>);

/// Tells whether one chore has ended. Dropping it lets the chore run on.
pub(crate) struct Chore {
    roster: Arc<Roster>,
    is_done: Arc<AtomicBool>,
}

/// Ends a chore when dropped, which even a panic does.
struct Ending(Chore);

impl Drop for Ending {
    fn drop(&mut self) {
        let mut running = lock(&self.0.roster.running);
        *running -= 1;
        self.0.is_done.store(true, Release);
        self.0.roster.one_ended.notify_all();
    }
}

impl Chores {
    /// If the system has no thread to spare, the work is done before this returns.
    pub fn start(&self, work: impl FnOnce() + Send + 'static) -> Chore {
        let task = Arc::new(Mutex::new(Some(work)));
        let run = move || {
            let taken = lock(&task).take();
            taken.into_iter().for_each(|work| work());
        };
        self.spawn(run.clone()).unwrap_or_else(|_| {
            run();
            Chore { roster: self.0.clone(), is_done: Arc::new(AtomicBool::new(true)) }
        })
    }

    /// For work that must not be done by the caller, since it lasts until it is told to end.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) -> std::io::Result<Chore> {
        let is_done = Arc::new(AtomicBool::new(false));
        *lock(&self.0.running) += 1;
        let ending = Ending(Chore { roster: self.0.clone(), is_done: is_done.clone() });
        threads::spawn("chore", move || {
            let _ending = ending;
            work();
        })?;
        Ok(Chore { roster: self.0.clone(), is_done })
    }

    /// Waits for all, and says whether they ended in time.
    pub fn wait(&self, patience: Duration) -> bool {
        let Roster { running, one_ended } = &*self.0;
        let waited = one_ended.wait_timeout_while(lock(running), patience, |running| *running > 0);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl Chore {
    pub fn is_done(&self) -> bool {
        self.is_done.load(Acquire)
    }

    pub fn wait(&self) {
        self.wait_until(None);
    }

    /// Says whether it ended in time.
    pub fn wait_until(&self, deadline: Option<Instant>) -> bool {
        let Roster { running, one_ended } = &*self.roster;
        let patience = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        drop(one_ended.wait_timeout_while(lock(running), patience, |_| !self.is_done()));
        self.is_done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_is_stuck_or_panics_holds_up_no_other() {
        let (chores, (release, released)) = (Chores::default(), std::sync::mpsc::channel());
        let stuck = chores.start(move || released.recv().unwrap());
        chores.start(|| panic!("a chore fails")).wait();
        chores.start(|| ()).wait();
        assert!(!stuck.is_done() && !chores.wait(Duration::from_millis(1)));
        release.send(()).unwrap();
        assert!(chores.wait(Duration::from_secs(60)) && stuck.is_done());
    }
}
