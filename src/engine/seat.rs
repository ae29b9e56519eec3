//! A worker's place: its thread sits there, and a caller may borrow it.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::callers::Callers;
use crate::chores::Chores;
use crate::handover::{Desk, Doorbell};
use crate::mail::{Command, Report};
use crate::sys::waker::{Waker, WokenBy};
use crate::worker::{Gear, Worker};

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
    Equip(Gear),
}

pub(super) struct Seat {
    /// Absent once it has been closed.
    desk: Desk<Option<Worker>, Delivery>,
    pub callers: Callers,
    doorbell: Doorbell,
    waker: Waker,
    has_bulk: AtomicBool,
}

impl Seat {
    pub fn new(worker: Worker) -> io::Result<Self> {
        Ok(Self {
            desk: Desk::new(Some(worker)),
            callers: Callers::new(Instant::now()),
            doorbell: Doorbell::default(),
            waker: Waker::new()?,
            has_bulk: AtomicBool::new(false),
        })
    }

    pub fn leave(&self, command: Command) {
        self.desk.leave(Delivery::Command(command));
    }

    pub fn equip(&self, gear: Gear) {
        self.desk.leave(Delivery::Equip(gear));
    }

    pub fn has_mail(&self) -> bool {
        self.desk.has_mail()
    }

    pub fn has_bulk(&self) -> bool {
        self.has_bulk.load(Relaxed)
    }

    /// Whether its worker has nothing in hand and nothing waiting.
    pub fn is_settled(&self) -> bool {
        let is_idle = |worker: &Option<Worker>| worker.as_ref().is_some_and(|it| !it.has_work());
        self.desk.try_sit().is_some_and(|worker| is_idle(&worker)) && !self.has_mail()
    }

    fn read_mail(&self, worker: &mut Worker) -> bool {
        let mut any = false;
        while let Some(delivery) = self.desk.next_mail() {
            match delivery {
                Delivery::Command(command) => worker.obey(command),
                Delivery::Equip(gear) => worker.equip(gear),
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
        report: impl FnMut(Report),
    ) -> Option<bool> {
        let mut guard = self.desk.try_sit()?;
        let worker = guard.as_mut()?;
        worker.tick(now);
        let mut active = effort == Effort::Full && worker.listen();
        active |= self.read_mail(worker);
        active |= worker.act(if effort == Effort::Full { TURN_BYTES } else { INLINE_BYTES });
        if worker.has_bulk() != self.has_bulk() {
            self.has_bulk.store(worker.has_bulk(), Relaxed);
        }
        worker.reports().for_each(report);
        Some(active)
    }

    /// For whoever has left mail or taken a turn, which undoes the thread's preparations for sleep.
    pub fn wake(&self) {
        if self.doorbell.ring() {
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
        let mut guard = self.desk.try_sit();
        let Some(worker) = guard.as_deref_mut().and_then(Option::as_mut) else {
            return WokenBy::Waker;
        };
        descriptors.clear();
        let (longest, has_work) = (worker.arm(descriptors), worker.has_work());
        self.doorbell.lie_down();
        drop(guard);
        let woken = match longest.min(limit(has_work)) {
            _ if self.has_mail() => WokenBy::Waker,
            _ if longest.is_zero() => WokenBy::Descriptor,
            limit => self.waker.sleep(descriptors, limit),
        };
        self.doorbell.get_up();
        woken
    }

    /// Returns once nothing moves through its worker any more. Last replies still leave.
    pub fn close(&self, chores: &Chores) {
        let worker = self.desk.sit().take();
        if let Some(mut worker) = worker {
            self.read_mail(&mut worker);
            let rails = worker.close();
            if !rails.is_empty() {
                chores.start(move || drop(rails));
            }
        }
    }
}
