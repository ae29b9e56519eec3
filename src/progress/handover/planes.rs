//! Joins the control plane and the workers: carries their events and commands, and lets any thread run either.
//!
//! Whoever has an event for the control plane runs it, or leaves the event to the thread that does at
//! that moment. The control thread only adds the passing of time.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::combining_lock::CombiningLock;
use super::parts::{Control, ControlEvent, Input, Move, POST_BYTES, Worker};
use super::primitives::{AtomicBool, AtomicU64};
use super::slot::{Runner, Step, WorkerSlot};
use super::wake_flag::WakeFlag;
use crate::sys::bits;
use crate::sys::critical::Section;
use crate::sys::time::Nanos;

/// How often the control plane is run without events, while it has no work.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

/// About how many bytes one turn posts.
const TURN_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Only starts what has just been commanded.
    Post,
    /// Also polls the rails.
    Full,
}

/// The set of slots whose threads have yet to be woken.
#[must_use]
#[derive(Clone, Copy, Default)]
pub(crate) struct WakeSet(pub u64);

pub(crate) struct Planes {
    /// The control plane is absent once the engine is closed, and nothing moves any more.
    control: CombiningLock<Option<Control>, ControlEvent>,
    pub slots: Box<[WorkerSlot]>,
    pub control_thread: WakeFlag,
    /// A close deadline has been set or a blocking call has begun, since the control thread last looked.
    needs_watching: AtomicBool,
    /// When the control plane has to be run next, as `Nanos`.
    due: AtomicU64,
}

impl Planes {
    pub fn new(control: Control, workers: impl Iterator<Item = Worker>) -> io::Result<Self> {
        Ok(Self {
            control: CombiningLock::new(Some(control)),
            slots: workers.map(WorkerSlot::new).collect::<io::Result<_>>()?,
            control_thread: WakeFlag::new()?,
            needs_watching: AtomicBool::new(false),
            due: AtomicU64::new(0),
        })
    }

    /// Brings the control plane up to date, runs `work` on it, and queues its commands.
    fn run_control<T>(
        &self,
        control: &mut Option<Control>,
        now: Nanos,
        to_wake: &mut WakeSet,
        work: impl FnOnce(&mut Control) -> T,
    ) -> Option<T> {
        let events = std::iter::from_fn(|| self.control.pop());
        let Some(control) = control else {
            events.for_each(ControlEvent::refuse);
            return None;
        };
        control.tick(now);
        events.for_each(|event| control.handle(event));
        let result = work(control);
        for (worker, command) in control.advance() {
            to_wake.0 |= u64::from(!command.can_wait()) << worker;
            self.slots[worker].push(Input::Command(command));
        }
        let due = now + control.period().unwrap_or(IDLE_PERIOD).into();
        self.due.store(due.0, Relaxed);
        if control.is_busy() {
            self.ask_to_be_watched();
        }
        Some(result)
    }

    /// Handles the queued events, unless another thread does. The caller is in a section.
    fn drain(&self, now: Nanos, to_wake: &mut WakeSet) {
        self.control.drain(|control| _ = self.run_control(control, now, to_wake, |_| ()));
    }

    /// Gives the control plane an event. It never waits.
    pub fn send(&self, event: ControlEvent, now: Nanos) -> WakeSet {
        let (_section, mut to_wake) = (Section::enter(), WakeSet::default());
        self.control.push(event);
        self.drain(now, &mut to_wake);
        to_wake
    }

    /// As `send`, for a thread that may not run wakers or drops, such as a GPU runtime's.
    pub fn send_by_control_thread(&self, event: ControlEvent) {
        self.control.push(event);
        self.control_thread.interrupt();
    }

    /// Runs `work` on the control plane, which nobody holds for more than microseconds, unless it has closed.
    pub fn with_control<T>(&self, work: impl FnOnce(&mut Control) -> T) -> (Option<T>, WakeSet) {
        let (_section, now, mut to_wake) = (Section::enter(), Nanos::now(), WakeSet::default());
        let result = self.run_control(&mut self.control.lock(), now, &mut to_wake, work);
        self.drain(now, &mut to_wake);
        (result, to_wake)
    }

    #[inline]
    fn ask_to_be_watched(&self) {
        // See `WakeFlag::announce_sleep` for why this is no store.
        self.needs_watching.swap(true, Relaxed);
        self.control_thread.wake();
    }

    /// For the control thread: whether it has been asked to watch since it last called this.
    pub fn take_needs_watching(&self) -> bool {
        self.needs_watching.swap(false, Relaxed)
    }

    /// How long the control plane can do without being run.
    pub fn time_to_due(&self, now: Nanos) -> Duration {
        (Nanos(self.due.load(Relaxed)) - now).into()
    }

    /// For the control thread, while there is nothing to watch.
    pub fn sleep_until_due(&self, shortest: Duration) {
        self.control_thread.announce_sleep();
        let limit = match self.needs_watching.load(Relaxed) {
            true => Duration::ZERO,
            false => self.time_to_due(Nanos::now()).max(shortest),
        };
        self.control_thread.sleep(&[], limit);
    }

    /// Runs a worker for one turn, unless another thread does. Returns whether anything happened.
    ///
    /// The slot is free during each host copy. It is among those to wake afterwards, since the turn
    /// may have undone its thread's preparations for sleep.
    #[inline]
    pub fn take_turn(
        &self,
        number: usize,
        runner: Runner,
        effort: Effort,
        now: Nanos,
        to_wake: &mut WakeSet,
    ) -> Option<bool> {
        let (slot, section, mut is_active) = (&self.slots[number], Section::enter(), false);
        let work = |worker: &mut Worker, ()| {
            is_active = effort == Effort::Full && worker.poll_rails();
            is_active |= slot.feed(worker);
            is_active |=
                worker.progress(if effort == Effort::Full { TURN_BYTES } else { POST_BYTES });
        };
        let step = slot.try_step(now, (), work, |event| self.control.push(event)).ok()?;
        is_active |= step.copy.is_some();
        self.end_turn(number, runner, step, section, to_wake);
        to_wake.0 |= 1 << number;
        Some(is_active)
    }

    /// Gives a worker a slice. If the worker is free and has no bulk, this thread starts on it, which
    /// is quicker than waking another.
    #[inline]
    pub fn submit(&self, number: usize, request: Move, now: Nanos) {
        let (slot, section, mut to_wake) =
            (&self.slots[number], Section::enter(), WakeSet::default());
        let work = |worker: &mut Worker, request| {
            // What control has queued comes first, as if the slice had been queued behind it.
            slot.feed(worker);
            worker.start(request);
            worker.resume();
        };
        let step = match slot.has_bulk() {
            true => Err(request),
            false => slot.try_step(now, request, work, |event| self.control.push(event)),
        };
        match step.map(|step| self.end_turn(number, Runner::Caller, step, section, &mut to_wake)) {
            Ok(has_work) => to_wake.0 |= u64::from(has_work) << number,
            Err(request) => self.queue_input(number, request.into()),
        }
        self.wake(to_wake);
    }

    /// Does what a step has left to do outside the slot's lock. Returns whether the worker still has work.
    #[inline(always)]
    fn end_turn(
        &self,
        number: usize,
        runner: Runner,
        step: Step,
        section: Section,
        to_wake: &mut WakeSet,
    ) -> bool {
        if step.has_events || step.copy.is_some() || section.has_deferred() {
            return self.follow_up(number, runner, step, section, to_wake);
        }
        step.has_work
    }

    #[inline(never)]
    fn follow_up(
        &self,
        number: usize,
        runner: Runner,
        mut step: Step,
        mut section: Section,
        to_wake: &mut WakeSet,
    ) -> bool {
        let (slot, announce) = (&self.slots[number], || self.ask_to_be_watched());
        loop {
            if step.has_events {
                self.drain(Nanos::now(), to_wake);
            }
            section.end_with(|deferred| {
                self.wake(*to_wake);
                slot.run_blocking(runner, announce, || deferred.run());
            });
            let Some(copy) = step.copy else { return step.has_work };
            self.wake(std::mem::take(to_wake));
            let result = Input::Copied(slot.run_blocking(runner, announce, || copy.run()));
            let work = |worker: &mut Worker, result| {
                worker.accept(result);
                slot.feed(worker);
                worker.resume();
            };
            section = Section::enter();
            step = match slot.try_step(Nanos::now(), result, work, |event| self.control.push(event))
            {
                Ok(step) => step,
                Err(result) => {
                    self.queue_input(number, result);
                    return true;
                }
            };
        }
    }

    /// Leaves an input to whoever runs the worker next.
    #[cold]
    fn queue_input(&self, number: usize, input: Input) {
        let (_section, slot, mut to_wake) =
            (Section::enter(), &self.slots[number], WakeSet::default());
        slot.push(input);
        slot.thread.wake();
        if slot.refuse_if_closed(|event| self.control.push(event)) {
            self.drain(Nanos::now(), &mut to_wake);
        }
        self.wake(to_wake);
    }

    #[inline]
    pub fn wake(&self, to_wake: WakeSet) {
        for slot in bits::members(to_wake.0) {
            self.slots[slot].thread.wake();
        }
    }

    /// Stops a worker, and takes it out of its slot. The control plane has its requests from then on.
    pub fn take_worker(&self, number: usize) -> Option<Worker> {
        let (_section, mut to_wake) = (Section::enter(), WakeSet::default());
        let worker = self.slots[number].take_worker(|event| self.control.push(event));
        self.drain(Nanos::now(), &mut to_wake);
        self.wake(to_wake);
        worker
    }

    /// Ends the transfers that are left. The workers have closed.
    pub fn close_control(&self) {
        let _section = Section::enter();
        let control = self.control.lock().take();
        control.into_iter().for_each(Control::close);
        self.drain(Nanos::now(), &mut WakeSet::default());
    }
}
