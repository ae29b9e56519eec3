//! Frees a stream that waits for a transfer which waits for that stream.
//!
//! The runtime does not know that a held stream depends on our copies, and can queue them behind
//! it. The runtime may also block the workers in its calls, so that no deadline is checked. So this
//! watchdog has its own thread while any stream is held, and takes none of the workers' locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::{EXPRESS_WORKER, ProgressEngine};
use crate::device::Latch;
use crate::error::{Error, Result};
use crate::request::Job;
use crate::sys::sync::lock;

const ROUND: Duration = Duration::from_millis(50);
/// A busy machine can keep a thread waiting for a good part of this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

struct Hold {
    job: Weak<Job>,
    latch: Weak<Latch>,
    /// Counted in rounds, so that a suspension does not count.
    still_for: Duration,
    gpu_call: Option<u32>,
}

impl Hold {
    /// Returns whether the hold still needs watching.
    fn examine(&mut self, time_limit: Duration, blocked_workers: u64) -> bool {
        let Some(latch) = self.latch.upgrade() else { return false };
        // Once the job has ended, only the flush of its writes can be stuck in the runtime.
        let job = self.job.upgrade().filter(|_| !latch.is_flushing());
        let is_blocked =
            |job: &Job| (job.workers.load(Relaxed) | 1 << EXPRESS_WORKER) & blocked_workers != 0;
        let gpu_call = job.as_ref().and_then(|job| job.open_gpu_call());
        let is_in_one_call = std::mem::replace(&mut self.gpu_call, gpu_call) == gpu_call;
        let is_still = (is_in_one_call && gpu_call.is_some())
            || job.as_ref().is_none_or(|job| is_blocked(job) || job.is_stuck());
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
pub(crate) struct DeadlockWatchdog(Arc<Mutex<Vec<Hold>>>);

impl DeadlockWatchdog {
    pub fn watch(
        &self,
        job: &Arc<Job>,
        latch: &Arc<Latch>,
        timeout: Duration,
        engine: &Arc<ProgressEngine>,
    ) -> Result<()> {
        let mut holds = lock(&self.0);
        if holds.is_empty() {
            let (holds, time_limit) = (self.0.clone(), timeout.max(LEAST_TIMEOUT));
            let weak = Arc::downgrade(engine);
            let watch_holds = move || watch_holds(&holds, time_limit, &weak);
            engine.blocking_pool.spawn(watch_holds).map_err(Error::system("start a thread"))?;
        }
        let (job, latch) = (Arc::downgrade(job), Arc::downgrade(latch));
        holds.push(Hold { job, latch, still_for: Duration::ZERO, gpu_call: None });
        Ok(())
    }
}

fn watch_holds(holds: &Mutex<Vec<Hold>>, time_limit: Duration, engine: &Weak<ProgressEngine>) {
    loop {
        std::thread::sleep(ROUND);
        let blocked_workers =
            engine.upgrade().map_or(u64::MAX, |it| it.blocked_workers.load(Relaxed));
        let mut holds = lock(holds);
        holds.retain_mut(|hold| hold.examine(time_limit, blocked_workers));
        if holds.is_empty() {
            return;
        }
    }
}
