//! Frees a stream that waits for a transfer which waits for that stream.
//!
//! The runtime does not know that a held stream depends on our copies, and can queue them behind
//! it. The runtime may also block the workers in its calls, so that no deadline is checked. So this
//! watchdog has its own thread while any stream is held, and takes none of the workers' locks.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::pool::WorkerPool;
use crate::device::Latch;
use crate::error::{Error, Result};
use crate::route::Job;
use crate::sys::sync::lock;

const ROUND: Duration = Duration::from_millis(50);
/// A busy machine can keep a thread waiting for a good part of this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

struct Hold {
    job: Weak<Job>,
    latch: Weak<Latch>,
    /// Counted in rounds, so that a suspension does not count.
    still_for: Duration,
}

impl Hold {
    /// Returns whether the hold still needs watching.
    fn examine(&mut self, time_limit: Duration, is_unattended: bool) -> bool {
        let Some(latch) = self.latch.upgrade() else { return false };
        // Once the job has ended, only the flush of its writes can be stuck in the runtime.
        let job = self.job.upgrade().filter(|_| !latch.is_flushing());
        let is_still = job.as_ref().is_none_or(|job| is_unattended || job.is_stuck());
        self.still_for = if is_still { self.still_for + ROUND } else { Duration::ZERO };
        if self.still_for >= time_limit {
            job.inspect(|job| job.force_error(Error::StreamDeadlock));
            latch.open();
        }
        self.still_for < time_limit
    }
}

/// The watchdog's thread runs exactly while the list of holds is not empty.
#[derive(Default)]
pub(super) struct DeadlockWatchdog(Arc<Mutex<Vec<Hold>>>);

impl DeadlockWatchdog {
    pub fn watch(
        &self,
        job: &Arc<Job>,
        latch: &Arc<Latch>,
        timeout: Duration,
        pool: &Arc<WorkerPool>,
    ) -> Result<()> {
        let mut holds = lock(&self.0);
        if holds.is_empty() {
            let (holds, time_limit) = (self.0.clone(), timeout.max(LEAST_TIMEOUT));
            let weak = Arc::downgrade(pool);
            let watch_holds = move || watch_holds(&holds, time_limit, &weak);
            pool.blocking_pool.spawn(watch_holds).map_err(Error::system("start a thread"))?;
        }
        let (job, latch) = (Arc::downgrade(job), Arc::downgrade(latch));
        holds.push(Hold { job, latch, still_for: Duration::ZERO });
        Ok(())
    }
}

fn watch_holds(holds: &Mutex<Vec<Hold>>, time_limit: Duration, pool: &Weak<WorkerPool>) {
    loop {
        std::thread::sleep(ROUND);
        // A control plane that is overdue by a whole round is not checking its deadlines.
        let is_late =
            |pool: Arc<WorkerPool>| pool.progress.time_limit(Instant::now() - ROUND).is_zero();
        let is_unattended = pool.upgrade().is_none_or(is_late);
        let mut holds = lock(holds);
        holds.retain_mut(|hold| hold.examine(time_limit, is_unattended));
        if holds.is_empty() {
            return;
        }
    }
}
