//! A worker's place: its thread sits there, and a caller may borrow it.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::callers::Callers;
use crate::handover::{CombiningLock, WakeFlag};
use crate::request::{Command, WorkerEvent};
use crate::sys::blocking::BlockingPool;
use crate::sys::waker::{Waker, WokenBy};
use crate::worker::{GpuResource, Worker};

/// About how many bytes one turn moves.
const TURN_BYTES: usize = 2 << 20;
/// A transfer up to this size is posted by the caller, which is quicker than waking a thread.
/// So are the first operations of a larger one that is offloaded.
pub(super) const INLINE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Only starts what has just been commanded.
    Post,
    Full,
}

enum Delivery {
    Command(Command),
    Equip(GpuResource),
}

pub(super) struct WorkerSlot {
    /// Absent once it has been closed.
    combining_lock: CombiningLock<Option<Worker>, Delivery>,
    pub callers: Callers,
    wake_flag: WakeFlag,
    waker: Waker,
    has_bulk: AtomicBool,
}

impl WorkerSlot {
    pub fn new(worker: Worker) -> io::Result<Self> {
        Ok(Self {
            combining_lock: CombiningLock::new(Some(worker)),
            callers: Callers::new(Instant::now()),
            wake_flag: WakeFlag::default(),
            waker: Waker::new()?,
            has_bulk: AtomicBool::new(false),
        })
    }

    pub fn leave(&self, command: Command) {
        self.combining_lock.push(Delivery::Command(command));
    }

    pub fn equip(&self, resource: GpuResource) {
        self.combining_lock.push(Delivery::Equip(resource));
    }

    pub fn has_queued(&self) -> bool {
        self.combining_lock.has_queued()
    }

    pub fn has_bulk(&self) -> bool {
        self.has_bulk.load(Relaxed)
    }

    /// Whether its worker has nothing in hand and nothing waiting.
    pub fn is_settled(&self) -> bool {
        let is_idle = |worker: &Option<Worker>| worker.as_ref().is_some_and(|it| !it.has_work());
        self.combining_lock.try_lock().is_some_and(|worker| is_idle(&worker)) && !self.has_queued()
    }

    fn drain_queue(&self, worker: &mut Worker) -> bool {
        let mut any = false;
        while let Some(delivery) = self.combining_lock.pop() {
            match delivery {
                Delivery::Command(command) => worker.handle(command),
                Delivery::Equip(resource) => worker.equip(resource),
            }
            any = true;
        }
        any
    }

    /// Says whether anything happened, unless another thread sits here. Its reports are handed on
    /// before the next turn can begin, which keeps them in order.
    #[inline]
    pub fn try_turn(
        &self,
        effort: Effort,
        now: Instant,
        report: impl FnMut(WorkerEvent),
    ) -> Option<bool> {
        let mut guard = self.combining_lock.try_lock()?;
        let worker = guard.as_mut()?;
        worker.tick(now);
        let mut active = effort == Effort::Full && worker.listen();
        active |= self.drain_queue(worker);
        active |= worker.act(if effort == Effort::Full { TURN_BYTES } else { INLINE_BYTES });
        if worker.has_bulk() != self.has_bulk() {
            self.has_bulk.store(worker.has_bulk(), Relaxed);
        }
        worker.reports().for_each(report);
        Some(active)
    }

    /// For whoever has left mail or taken a turn, which undoes the thread's preparations for sleep.
    pub fn wake(&self) {
        if self.wake_flag.needs_wake() {
            self.waker.wake();
        }
    }

    /// Ends even a nap.
    pub fn interrupt(&self) {
        self.waker.wake();
    }

    /// A sleep that neither mail nor traffic ends.
    pub fn nap(&self, length: Duration) {
        self.waker.sleep(&[], length);
    }

    /// Sleeps until there is mail or traffic. `limit` is told whether the worker has work.
    pub fn sleep(
        &self,
        descriptors: &mut Vec<RawFd>,
        limit: impl FnOnce(bool) -> Duration,
    ) -> WokenBy {
        let mut guard = self.combining_lock.try_lock();
        let Some(worker) = guard.as_deref_mut().and_then(Option::as_mut) else {
            return WokenBy::Waker;
        };
        descriptors.clear();
        let (longest, has_work) = (worker.arm(descriptors), worker.has_work());
        self.wake_flag.announce_sleep();
        drop(guard);
        let woken = match longest.min(limit(has_work)) {
            _ if self.has_queued() => WokenBy::Waker,
            _ if longest.is_zero() => WokenBy::Descriptor,
            limit => self.waker.sleep(descriptors, limit),
        };
        self.wake_flag.announce_awake();
        woken
    }

    /// Returns once nothing moves through its worker any more. Last replies still leave.
    pub fn close(&self, blocking_pool: &BlockingPool) {
        let worker = self.combining_lock.lock().take();
        if let Some(mut worker) = worker {
            self.drain_queue(&mut worker);
            let rails = worker.close();
            if !rails.is_empty() {
                blocking_pool.start(move || drop(rails));
            }
        }
    }
}
