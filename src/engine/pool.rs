//! An engine's workers and threads, and what the application's own calls do of their work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::monitor::Monitor;
use super::progress::{ControlEvent, HOME, ProgressEngine, WakeSet};
use super::slot::{Effort, INLINE_BYTES};
use super::thread::{self, LONGEST_NAP_FOR_CALLER};
use crate::control::{Control, Trigger};
use crate::device::BusyStreams;
use crate::error::{Error, Result};
use crate::rail::device::{Exporter, Importer};
use crate::route::{Job, SizeClass};
use crate::sys::bits;
use crate::sys::blocking::{BlockingCall, BlockingPool};
use crate::sys::sync::lock;
use crate::sys::{affinity, logging, threads};

const INLINE_PIECES: usize = 8;
/// A transfer's post, and then its notification's, each perhaps after a lane's opening.
const INLINE_TURNS: usize = 4;
/// About as long as a small transfer takes.
const ROUND_TRIP: Duration = Duration::from_micros(15);
/// How long a blocking call polls in vain before it begins to nap.
const CALLER_SPIN: Duration = Duration::from_millis(2);
/// How long closing waits for notifications to leave and operations to drain, and then for
/// endpoints to close and memory to be unpinned and freed.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it waits for a NIC to give up an operation, which is longer than any profile says that it takes.
const RETRY_TIMEOUT: Duration = Duration::from_secs(660);

/// Whom the workers have besides callers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Staff {
    /// One thread for everything, which sleeps as soon as it has nothing to do.
    One,
    /// One thread for bulk, so a caller's core counts.
    Few,
    Many,
}

pub(super) struct WorkerPool {
    pub progress: ProgressEngine,
    pub exporter: Arc<Exporter>,
    pub importer: Arc<Importer>,
    pub blocking_pool: BlockingPool,
    pub monitor: Mutex<Option<Monitor>>,
    staff: Staff,
    /// Both by seat.
    threads: Mutex<Vec<JoinHandle<()>>>,
    closings: Mutex<Option<Vec<BlockingCall>>>,
    is_closing: AtomicBool,
}

fn is_quick(job: &Job) -> bool {
    job.bytes <= INLINE_BYTES as u64 && job.pieces <= INLINE_PIECES
}

impl WorkerPool {
    /// `cpus` gives those near a worker's rails.
    pub fn start(
        progress: ProgressEngine,
        exporter: Arc<Exporter>,
        blocking_pool: BlockingPool,
        staff: Staff,
        cpus: impl Fn(usize) -> Vec<usize>,
    ) -> Result<Arc<Self>> {
        let (threads, closings, is_closing) = Default::default();
        let importer = Importer::new(&blocking_pool);
        let pool = Arc::new(Self {
            progress,
            exporter,
            importer,
            blocking_pool,
            monitor: Mutex::default(),
            staff,
            threads,
            closings,
            is_closing,
        });
        for slot in 0..pool.progress.slots.len() {
            pool.start_thread(slot, cpus(slot)).inspect_err(|_| pool.close(None))?;
        }
        Ok(pool)
    }

    fn start_thread(self: &Arc<Self>, slot: usize, cpus: Vec<usize>) -> Result<()> {
        let pool = self.clone();
        let thread = threads::spawn(&slot.to_string(), move || {
            affinity::prefer(&cpus);
            let run =
                || thread::run(&pool.progress, slot, pool.staff != Staff::One, &pool.is_closing);
            if catch_unwind(AssertUnwindSafe(run)).is_err() {
                logging::error!(
                    "a worker's thread failed, so the engine is closing; please report this"
                );
                pool.blocking_pool.clone().start(move || pool.shut_down(None));
            }
        });
        lock(&self.threads).push(thread.map_err(Error::system("start a worker's thread"))?);
        Ok(())
    }

    /// Runs `work` on the control plane, and sends at once what that brings about.
    pub fn with_control<T>(&self, work: impl FnOnce(&mut Control) -> T) -> Result<T> {
        let (result, to_wake) = self.progress.consult(work);
        self.progress.wake(to_wake);
        result
    }

    /// The same, for work that sends a message of `len` bytes.
    pub fn send<T>(&self, len: usize, work: impl FnOnce(&mut Control) -> T) -> Result<T> {
        if len > INLINE_BYTES {
            return self.with_control(work);
        }
        let (result, to_wake) = self.progress.consult(work);
        self.progress.wake(self.post_inline(to_wake, Instant::now()));
        result
    }

    /// The job has begun.
    pub fn post(&self, job: &Arc<Job>, note: Option<Vec<u8>>) {
        let now = Instant::now();
        let is_cheap = is_quick(job) && note.as_ref().is_none_or(|note| note.len() <= INLINE_BYTES);
        let to_wake = self.progress.tell(ControlEvent::Start(job.clone(), note, None), now);
        if is_cheap || (job.is_offloaded && job.workers.load(Relaxed).is_power_of_two()) {
            let mut to_wake = self.post_inline(to_wake, now);
            // A copy within the host is over by now, and has left the rails as they were.
            if !job.is_running() && self.progress.slots[HOME].is_settled() {
                to_wake.0 &= !(1 << HOME);
            }
            self.progress.wake(to_wake);
        } else {
            self.attend_to(self.slots_for(job), now);
            self.progress.wake(to_wake);
        }
    }

    /// Obeys the commands that have just been given to idle workers. Gives the seats to wake.
    fn post_inline(&self, mut to_wake: WakeSet, now: Instant) -> WakeSet {
        let mut tried = 0;
        for _ in 0..INLINE_TURNS {
            let is_idle = |&slot: &usize| !self.progress.slots[slot].has_bulk();
            let mut slots = bits::members(to_wake.slots() & !tried).filter(is_idle);
            let Some(slot) = slots.find(|&slot| self.progress.slots[slot].has_queued()) else {
                break;
            };
            self.progress.slots[slot].callers.on_call(now);
            match self.progress.take_turn(slot, Effort::Post, now) {
                Some((_, WakeSet(more))) => to_wake.0 |= more,
                None => tried |= 1 << slot,
            }
        }
        self.attend_to(to_wake.0 & 1 << HOME, now);
        to_wake
    }

    /// Notes a call at each of `slots`. Gives those where it came hard on the heels of the last.
    fn attend_to(&self, slots: u64, now: Instant) -> u64 {
        let is_eager = |slot: usize| self.progress.slots[slot].callers.on_call(now);
        bits::members(slots).fold(0, |set, slot| set | u64::from(is_eager(slot)) << slot)
    }

    /// The seats that a caller who awaits the job does well to borrow.
    fn slots_for(&self, job: &Job) -> u64 {
        let suits = |&slot: &usize| match job.size_class {
            // With the peer at work on the other core, a third thread would only be in the way.
            _ if self.staff != Staff::Many && !job.is_cpu_copy => true,
            SizeClass::Small => !self.progress.slots[slot].has_bulk(),
            _ => false,
        };
        bits::members(job.workers.load(Relaxed))
            .filter(suits)
            .fold(1 << HOME, |set, slot| set | 1 << slot)
    }

    /// Lends the engine this thread for a turn, if that helps. Says whether anything happened.
    ///
    /// A quick job that the caller `awaits` is about to end, so it gets a few more turns.
    pub fn poll(&self, awaits: Option<&Arc<Job>>) -> bool {
        if self.progress.is_inherited() {
            return false;
        }
        let began = Instant::now();
        let slots = self.attend_to(awaits.map_or(1 << HOME, |job| self.slots_for(job)), began);
        let mut to_wake = slots;
        if let Some(job) = awaits.filter(|job| {
            self.staff != Staff::Many
                && job.is_cpu_copy
                && job.size_class != SizeClass::Small
                && slots != 0
        }) {
            to_wake |= self.progress.tell(ControlEvent::Lend(job.clone()), began).0;
        }
        let lingers = awaits.filter(|job| slots != 0 && is_quick(job));
        let (mut now, mut active) = (began, false);
        loop {
            for slot in bits::members(slots) {
                let (moved, WakeSet(more)) =
                    self.progress.take_turn(slot, Effort::Full, now).unwrap_or((true, WakeSet(0)));
                (active, to_wake) = (active | moved, to_wake | more);
            }
            now = Instant::now();
            if !lingers.is_some_and(|job| job.is_running()) || now - began >= ROUND_TRIP {
                break;
            }
        }
        bits::members(slots).for_each(|slot| self.progress.slots[slot].callers.on_driven(now));
        self.progress.wake(WakeSet(to_wake));
        active
    }

    /// Waits until `is_over`, which a deadline in the control plane or a copy's end has to bring
    /// about, or until the engine has closed.
    pub fn drive_until(&self, mut is_over: impl FnMut(&mut Control) -> bool) {
        let mut last_active = Instant::now();
        while let Ok(false) = self.with_control(&mut is_over) {
            self.poll(None);
            pause(false, &mut last_active);
        }
    }

    /// Tells the control plane of `trigger` once the streams have got this far.
    pub fn trigger_after(self: &Arc<Self>, streams: BusyStreams, trigger: Trigger) {
        let pool = Arc::downgrade(self);
        streams.then(move |result| {
            if let Some(pool) = pool.upgrade() {
                pool.progress.leave(ControlEvent::Trigger(trigger, result.map_err(Error::from)));
            }
        });
    }

    /// Waits for the standalone notifications, for up to the timeout without progress.
    pub fn flush(&self) {
        let (mut least, mut since) = (usize::MAX, Instant::now());
        self.drive_until(|control| {
            let left = control.unconfirmed_bytes();
            if left < least {
                (least, since) = (left, Instant::now());
            }
            left == 0 || since.elapsed() >= control.timeout()
        });
    }

    /// Cancels every transfer, lets notifications leave, and closes the rails. A copy that cannot be
    /// stopped is awaited for `time_limit`, or for as long as it takes.
    pub fn close(self: &Arc<Self>, time_limit: Option<Duration>) {
        if self.progress.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let _ = self.with_control(Control::cancel_everything);
        self.flush();
        let began = Instant::now();
        self.drive_until(|control| {
            // An error has to mean that nothing more lands, unless nobody is left to see it.
            let is_owed = time_limit.is_none() && control.can_land_late();
            !control.is_unfinished()
                || began.elapsed() >= if is_owed { RETRY_TIMEOUT } else { CLOSING_TIMEOUT }
        });
        self.shut_down(time_limit);
        self.blocking_pool.wait(CLOSING_TIMEOUT);
    }

    fn shut_down(self: &Arc<Self>, time_limit: Option<Duration>) {
        self.is_closing.store(true, Relaxed);
        lock(&self.monitor).take();
        let mut closings = lock(&self.closings);
        let closings = closings.get_or_insert_with(|| {
            let mut threads = std::mem::take(&mut *lock(&self.threads)).into_iter();
            let close = |slot: usize| {
                let (pool, thread) = (self.clone(), threads.next());
                self.blocking_pool.start(move || {
                    pool.progress.slots[slot].interrupt();
                    thread.map(JoinHandle::join);
                    pool.progress.slots[slot].close(&pool.blocking_pool);
                    if slot == HOME {
                        pool.importer.close();
                        pool.exporter.close();
                    }
                })
            };
            (0..self.progress.slots.len()).map(close).collect()
        });
        let deadline = time_limit.map(|time_limit| Instant::now() + time_limit);
        if closings.iter().all(|closing| closing.wait_until(deadline)) {
            self.progress.close_control();
        }
    }
}

/// Between the polls of a blocking call: nothing while things move, and growing naps while they do not.
pub(super) fn pause(active: bool, last_active: &mut Instant) {
    let now = Instant::now();
    if active {
        *last_active = now;
    } else if now - *last_active > CALLER_SPIN {
        std::thread::sleep(((now - *last_active) / 16).min(LONGEST_NAP_FOR_CALLER));
    } else {
        // A worker may be waiting for this core.
        std::thread::yield_now();
    }
}
