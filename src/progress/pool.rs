//! The worker pool: a thread for each worker, and the control thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::{ProgressEngine, control_thread, worker_thread};
use crate::error::{Error, Result};
use crate::sys::sync::lock;
use crate::sys::{affinity, logging, threads};

/// Each copy that waits for a page keeps a thread. Beyond this many, a worker waits with its copy.
const MOST_BLOCKED_THREADS: u32 = 64;

pub(super) struct WorkerPool {
    /// For each worker, the CPUs near its rails and the number of its current thread.
    workers: Box<[(Vec<usize>, AtomicU64)]>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl WorkerPool {
    pub fn new(cpus: impl Iterator<Item = Vec<usize>>) -> Self {
        Self {
            workers: cpus.map(|cpus| (cpus, AtomicU64::new(1))).collect(),
            threads: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_current(&self, worker: usize, thread: u64) -> bool {
        thread >= self.workers[worker].1.load(Relaxed)
    }

    /// The threads must have been told to end.
    pub fn join(&self) {
        loop {
            let thread = lock(&self.threads).pop();
            let Some(thread) = thread else { return };
            let _ = thread.join();
        }
    }
}

impl ProgressEngine {
    pub(super) fn start_threads(self: &Arc<Self>) -> Result<()> {
        (0..self.planes.slots.len()).try_for_each(|worker| self.start_worker_thread(worker, 1))?;
        self.spawn("ctl", control_thread::run)
    }

    /// Gives a worker a new thread. The old one ends when its blocked call has returned.
    pub(super) fn replace_thread(self: &Arc<Self>, worker: usize) {
        let current = &self.pool.workers[worker].1;
        let next = current.load(Relaxed) + 1;
        if self.planes.slots[worker].blocking_calls().running < MOST_BLOCKED_THREADS
            && self.start_worker_thread(worker, next).is_ok()
        {
            current.store(next, Relaxed);
            logging::debug!("worker {worker} has a new thread, since a copy or a waker is blocked");
            // The old thread may have gone to sleep meanwhile.
            self.planes.slots[worker].thread.interrupt();
        }
    }

    fn start_worker_thread(self: &Arc<Self>, worker: usize, thread: u64) -> Result<()> {
        self.spawn(&worker.to_string(), move |engine| {
            affinity::prefer(&engine.pool.workers[worker].0);
            worker_thread::run(engine, worker, thread);
            // The two threads share one wake flag, and this one may have taken the other's wake-up.
            engine.planes.slots[worker].thread.interrupt();
        })
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        run: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        let thread = threads::spawn(name, move || {
            if catch_unwind(AssertUnwindSafe(|| run(&engine))).is_err() {
                engine.blocking_pool.clone().start(move || engine.shut_down(None));
                logging::error!(
                    "one of its threads failed, so the engine is closing; please report this"
                );
            }
        });
        let thread = thread.map_err(Error::system("start a thread"))?;
        let mut threads = lock(&self.pool.threads);
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
        Ok(())
    }
}
