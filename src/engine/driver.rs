//! Who drives the node: the progress thread, or a caller that polls.
//!
//! A caller that polls without pause does the work itself while the thread stays out of its way,
//! which spares a core and every hand-over. Any other call returns at once and leaves the work to
//! the thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;

use super::callers::Callers;
use super::spin::Spin;
use crate::error::{Error, Result};
use crate::protocol::{Job, Node};
use crate::sync::lock;
use crate::sys::process;
use crate::sys::waker::{Waker, WokenBy};

/// About how many bytes one turn moves.
const TURN_BYTES: usize = 2 << 20;
/// A transfer up to this size is posted by the caller, which is quicker than waking the thread.
/// So are the first operations of a larger one that is offloaded.
const INLINE_BYTES: u64 = 32 << 10;
const INLINE_PIECES: usize = 8;
/// About as long as a small transfer takes.
const ROUND_TRIP: Duration = Duration::from_micros(15);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP_FOR_CALLER: Duration = Duration::from_millis(1);
/// Deadlines are kept at least this often while there is work.
const LONGEST_NAP_WITH_WORK: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How long a blocking call polls in vain before it begins to nap.
const CALLER_SPIN: Duration = Duration::from_millis(2);
/// How long closing waits for notifications to leave and operations to drain.
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    /// Absent once the engine is closed.
    node: Mutex<Option<Node>>,
    /// Callers that need the lock, to which those who only drive give way.
    claimants: AtomicUsize,
    posts: SegQueue<(Arc<Job>, Option<Vec<u8>>)>,
    waker: Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
    has_thread: AtomicBool,
    is_asleep: AtomicBool,
    is_closed: AtomicBool,
    callers: Callers,
    process: u32,
}

fn is_small(job: &Job) -> bool {
    job.bytes <= INLINE_BYTES && job.pieces <= INLINE_PIECES
}

impl Driver {
    pub fn new(node: Node) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            node: Mutex::new(Some(node)),
            claimants: AtomicUsize::new(0),
            posts: SegQueue::new(),
            waker: Waker::new().map_err(Error::system("make an event descriptor"))?,
            thread: Mutex::new(None),
            has_thread: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            callers: Callers::new(Instant::now()),
            process: std::process::id(),
        }))
    }

    pub fn start_thread(self: &Arc<Self>, cpus: Vec<usize>) -> Result<()> {
        let driver = self.clone();
        let thread = std::thread::Builder::new().name("slingrail".into()).spawn(move || {
            process::block_signals();
            process::prefer_cpus(&cpus);
            if catch_unwind(AssertUnwindSafe(|| driver.run())).is_err() {
                tracing::error!(
                    "the progress thread failed, so the engine is closing; please report this"
                );
                driver.close_now();
            }
        });
        *lock(&self.thread) = Some(thread.map_err(Error::system("start the progress thread"))?);
        self.has_thread.store(true, SeqCst);
        Ok(())
    }

    /// Whether this is a forked child's copy, whose rails, files and thread are still the parent's.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Brings the node up to date with the clock and with what has been posted.
    fn refresh<'a>(
        &self,
        guard: &'a mut MutexGuard<Option<Node>>,
        now: Instant,
    ) -> Result<&'a mut Node> {
        let node = guard.as_mut().ok_or(Error::Closed)?;
        node.tick(now);
        // Popping from an empty queue costs a memory fence.
        while let Some((job, note)) = (!self.posts.is_empty()).then(|| self.posts.pop()).flatten() {
            node.start(job, note);
        }
        Ok(node)
    }

    /// Waits for the lock, ahead of those who only drive.
    fn claim(&self) -> MutexGuard<'_, Option<Node>> {
        self.claimants.fetch_add(1, SeqCst);
        let guard = lock(&self.node);
        self.claimants.fetch_sub(1, SeqCst);
        guard
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, Option<Node>>> {
        match (self.claimants.load(Relaxed) == 0).then(|| self.node.try_lock())? {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(guard)) => Some(guard.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Whatever a caller does with the node undoes the thread's preparations for sleep.
    fn rouse(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.waker.wake();
        }
    }

    pub fn with_node<T>(&self, work: impl FnOnce(&mut Node) -> T) -> Result<T> {
        if self.is_inherited() {
            return Err(Error::Closed);
        }
        let mut guard = self.claim();
        let result = self.refresh(&mut guard, Instant::now()).map(work);
        drop(guard);
        self.rouse();
        result
    }

    /// Drives the node until `is_over`, which a deadline in the node has to bring about.
    pub fn drive_until(&self, mut is_over: impl FnMut(&mut Node) -> bool) {
        let mut last_active = Instant::now();
        while let Ok(Some(active)) =
            self.with_node(|node| (!is_over(node)).then(|| node.turn(TURN_BYTES)))
        {
            pause(active, &mut last_active);
        }
    }

    /// Lends the engine this thread for a turn, if that helps. Says whether anything happened.
    ///
    /// A small job that the caller `awaits` is about to end, so it gets a few more turns.
    pub fn poll(&self, awaits: Option<&Job>) -> bool {
        let began = Instant::now();
        let is_eager = self.callers.on_call(began);
        if !is_eager && self.has_thread.load(Relaxed) {
            return false;
        }
        let Some(mut guard) = self.try_lock() else { return true };
        let awaits = awaits.filter(|job| is_eager && is_small(job));
        let (mut now, mut active) = (began, false);
        while let Ok(node) = self.refresh(&mut guard, now) {
            active |= node.turn(TURN_BYTES);
            now = Instant::now();
            if !awaits.is_some_and(Job::is_running) || now - began >= ROUND_TRIP {
                break;
            }
        }
        self.callers.on_driven(now);
        drop(guard);
        self.rouse();
        active
    }

    /// The job has begun.
    pub fn post(&self, job: Arc<Job>, note: Option<Vec<u8>>) {
        let now = Instant::now();
        self.callers.on_call(now);
        let is_cheap = is_small(&job) || job.is_offloaded;
        if let Some(mut guard) = is_cheap.then(|| self.try_lock()).flatten() {
            match self.refresh(&mut guard, now) {
                Ok(node) => {
                    node.start(job, note);
                    node.post(INLINE_BYTES as usize);
                }
                Err(error) => job.finish(Err(error)),
            }
        } else {
            self.posts.push((job, note));
            if self.is_closed.load(SeqCst) {
                self.fail_posts();
            }
        }
        self.rouse();
    }

    fn fail_posts(&self) {
        while let Some((job, _)) = self.posts.pop() {
            job.finish(Err(Error::Closed));
        }
    }

    /// Leaves the node to a caller for a while. The longer its calls have gone on, the less likely
    /// they are to end now.
    fn stand_back(&self, now: Instant) {
        let nap = self.callers.streak(now).unwrap_or_default() / 2;
        self.waker.sleep(&[], nap.clamp(SHORTEST_NAP, LONGEST_NAP_FOR_CALLER));
        // A caller can be eager without ever polling, if all it does is post.
        let is_unattended = self.callers.are_eager(Instant::now()) && !self.callers.have_driven();
        if is_unattended && self.with_node(|node| node.turn(TURN_BYTES)).unwrap_or(false) {
            self.callers.distrust();
        }
    }

    fn run(&self) {
        let (mut spin, mut descriptors) = (Spin::new(Instant::now()), Vec::new());
        while !self.is_closed.load(Relaxed) {
            let now = Instant::now();
            let guard = (!self.callers.are_eager(now)).then(|| self.try_lock()).flatten();
            let Some(mut guard) = guard else {
                self.stand_back(now);
                spin.on_active(Instant::now());
                continue;
            };
            let Ok(node) = self.refresh(&mut guard, now) else { return };
            if node.turn(TURN_BYTES) {
                spin.on_active(Instant::now());
            }
            let Some(idle) = spin.over(now) else { continue };
            descriptors.clear();
            let wanted = if node.has_work() {
                (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP_WITH_WORK)
            } else {
                LONGEST_SLEEP
            };
            let limit = node.arm(&mut descriptors).min(wanted);
            self.is_asleep.store(true, SeqCst);
            drop(guard);
            let woken = match limit {
                _ if !self.posts.is_empty() => WokenBy::Waker,
                Duration::ZERO => WokenBy::Descriptor,
                _ => self.waker.sleep(&descriptors, limit),
            };
            self.is_asleep.store(false, SeqCst);
            match woken {
                WokenBy::Descriptor => spin.on_traffic(now, Instant::now()),
                WokenBy::Waker => spin.on_active(Instant::now()),
                WokenBy::Limit => {}
            }
        }
    }

    /// Cancels every transfer, lets notifications leave, and closes the rails.
    pub fn close(self: &Arc<Self>) {
        if self.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let _ = self.with_node(Node::cancel_everything);
        let deadline = Instant::now() + CLOSING_PATIENCE;
        self.drive_until(|node| !node.is_unfinished() || Instant::now() >= deadline);
        self.close_now();
        self.waker.wake();
        let thread = lock(&self.thread).take();
        thread.map(JoinHandle::join);
    }

    fn close_now(&self) {
        // The lock is held until the rails have gone, so that whoever sees no node can free memory.
        let mut guard = self.claim();
        if let Some(node) = guard.take() {
            node.close();
        }
        self.is_closed.store(true, SeqCst);
        self.fail_posts();
    }
}

/// Between the polls of a blocking call: nothing while things move, and growing naps while they do not.
pub(super) fn pause(active: bool, last_active: &mut Instant) {
    let now = Instant::now();
    if active {
        *last_active = now;
    } else if now - *last_active > CALLER_SPIN {
        std::thread::sleep(((now - *last_active) / 16).min(LONGEST_NAP_FOR_CALLER));
    }
}
