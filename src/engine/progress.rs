//! Joins the two planes: carries their mail, and lets any thread take a turn at either.
//!
//! The control plane has no thread of its own. Whoever has news for it runs it, or leaves the news to
//! the thread that does at that moment.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::slot::{Effort, WorkerSlot};
use crate::control::{Control, Trigger, WATCH_INTERVAL};
use crate::error::{Error, Result};
use crate::handover::CombiningLock;
use crate::request::WorkerEvent;
use crate::route::Job;
use crate::sys::bits;
use crate::sys::fork;

/// The seat of worker 0, whose thread also keeps the control plane's deadlines.
pub(super) const HOME: usize = 0;
/// How often the control plane is run without news, while it has no work.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

/// In a [`WakeSet`], says that the control plane has begun to have close deadlines.
const HAS_DEADLINES: usize = 63;

/// News for the control plane.
pub(super) enum ControlEvent {
    Start(Arc<Job>, Option<Vec<u8>>, Option<Trigger>),
    Trigger(Trigger, Result<()>),
    Lend(Arc<Job>),
    WorkerEvent(WorkerEvent),
    /// Time has passed.
    Tick,
}

/// The set of seats that have been left mail. Their threads have yet to be told.
#[must_use]
#[derive(Clone, Copy, Default)]
pub(super) struct WakeSet(pub u64);

impl WakeSet {
    pub fn slots(self) -> u64 {
        self.0 & !(1 << HAS_DEADLINES)
    }
}

pub(super) struct ProgressEngine {
    /// Absent once the engine is closed, and nothing moves any more.
    control: CombiningLock<Option<Control>, ControlEvent>,
    pub slots: Box<[WorkerSlot]>,
    born: Instant,
    /// When the control plane has to be run next, in nanoseconds since `born`.
    due: AtomicU64,
    is_busy: AtomicBool,
    /// News has been left by someone who does not run it.
    has_event: AtomicBool,
    generation: u64,
}

impl ProgressEngine {
    pub fn new(control: Control, slots: Box<[WorkerSlot]>) -> Self {
        let (due, is_busy) = Default::default();
        Self {
            control: CombiningLock::new(Some(control)),
            slots,
            born: Instant::now(),
            due,
            is_busy,
            has_event: AtomicBool::new(false),
            generation: fork::generation(),
        }
    }

    /// Whether this is a forked child's copy, whose rails, files and threads are still the parent's.
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    /// Brings the control plane up to date, lets `work` at it, and delivers its commands.
    fn run_control<T>(
        &self,
        control: &mut Option<Control>,
        now: Instant,
        to_wake: &mut WakeSet,
        work: impl FnOnce(&mut Control) -> T,
    ) -> Result<T> {
        let Some(control) = control else {
            while let Some(event) = self.control.pop() {
                if let ControlEvent::Start(job, ..) = event {
                    job.finish(Err(Error::Closed));
                }
            }
            return Err(Error::Closed);
        };
        control.tick(now);
        while let Some(event) = self.control.pop() {
            match event {
                ControlEvent::Start(job, note, trigger) => control.start(job, note, trigger),
                ControlEvent::Trigger(trigger, result) => control.on_trigger(trigger, result),
                ControlEvent::Lend(job) => control.lend(&job),
                ControlEvent::WorkerEvent(report) => control.take(report),
                ControlEvent::Tick => {}
            }
        }
        let result = work(control);
        for (worker, command) in control.advance() {
            to_wake.0 |= u64::from(!command.can_wait()) << worker;
            self.slots[worker].leave(command);
        }
        let period = control.period().unwrap_or(IDLE_PERIOD);
        let is_busy = period == WATCH_INTERVAL;
        self.due.store(self.stamp(now + period), Relaxed);
        if is_busy != self.is_busy.load(Relaxed) {
            self.is_busy.store(is_busy, Relaxed);
            to_wake.0 |= u64::from(is_busy) << HAS_DEADLINES;
        }
        Ok(result)
    }

    fn stamp(&self, time: Instant) -> u64 {
        (time - self.born).as_nanos() as u64
    }

    /// How long the control plane can do without being run.
    pub fn time_limit(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.due.load(Relaxed).saturating_sub(self.stamp(now)))
    }

    fn drain(&self, now: Instant, mut to_wake: WakeSet) -> WakeSet {
        self.control.drain(|control| drop(self.run_control(control, now, &mut to_wake, |_| ())));
        to_wake
    }

    /// Never waits.
    pub fn tell(&self, event: ControlEvent, now: Instant) -> WakeSet {
        self.control.push(event);
        self.drain(now, WakeSet::default())
    }

    /// The same, for a thread that may not call a GPU runtime, as the control plane's drops could.
    pub fn leave(&self, event: ControlEvent) {
        self.control.push(event);
        self.has_event.store(true, SeqCst);
        self.slots[HOME].wake();
    }

    /// Worker 0 has to ask this after it has said that it will sleep, or a wake-up could be lost.
    pub fn has_event(&self) -> bool {
        self.has_event.load(SeqCst)
    }

    /// Waits for the control plane, which nobody holds for more than microseconds.
    pub fn consult<T>(&self, work: impl FnOnce(&mut Control) -> T) -> (Result<T>, WakeSet) {
        let (now, mut to_wake) = (Instant::now(), WakeSet::default());
        if self.is_inherited() {
            return (Err(Error::Closed), to_wake);
        }
        let result = self.run_control(&mut self.control.lock(), now, &mut to_wake, work);
        (result, self.drain(now, to_wake))
    }

    /// Takes a turn as a worker, unless another thread does. Says whether anything happened.
    pub fn take_turn(&self, slot: usize, effort: Effort, now: Instant) -> Option<(bool, WakeSet)> {
        let mut has_news = false;
        let active = self.slots[slot].try_turn(effort, now, |report| {
            self.control.push(ControlEvent::WorkerEvent(report));
            has_news = true;
        })?;
        let has_event =
            slot == HOME && self.has_event.load(Relaxed) && self.has_event.swap(false, SeqCst);
        if has_event || (slot == HOME && !has_news && self.time_limit(now).is_zero()) {
            return Some((active || has_event, self.tell(ControlEvent::Tick, now)));
        }
        // The turn may have been long, and the meter times transfers by this.
        let now = if has_news && active && effort != Effort::Post { Instant::now() } else { now };
        Some((
            active,
            if has_news { self.drain(now, WakeSet::default()) } else { WakeSet::default() },
        ))
    }

    pub fn wake(&self, to_wake: WakeSet) {
        // A transfer that has ended within its caller's turn leaves no deadline to keep.
        let has_deadlines = bits::has(to_wake.0, HAS_DEADLINES) && self.is_busy.load(Relaxed);
        let slots = to_wake.slots() | u64::from(has_deadlines) << HOME;
        bits::members(slots).for_each(|slot| self.slots[slot].wake());
    }

    /// Ends the transfers that are left. The workers have closed.
    pub fn close_control(&self) {
        let control = self.control.lock().take();
        control.into_iter().for_each(Control::close);
        let _ = self.drain(Instant::now(), WakeSet::default());
    }
}
