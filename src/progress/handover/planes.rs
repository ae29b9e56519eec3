//! Joins the control plane and the workers: carries their events and commands, and lets any thread run either.
//!
//! Whoever has an event for the control plane runs it, or leaves the event to the thread that does at
//! that moment. The control thread only adds the passing of time.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::combining_lock::CombiningLock;
use super::parts::{Control, ControlEvent, Input, Worker};
use super::primitives::{AtomicBool, AtomicU64};
use super::slot::{Effort, Runner, WorkerSlot};
use super::wake_flag::WakeFlag;
use crate::sys::bits;
use crate::sys::critical::Section;

/// How often the control plane is run without events, while it has no work.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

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
    born: Instant,
    /// When the control plane has to be run next, in nanoseconds since `born`.
    due: AtomicU64,
}

impl Planes {
    pub fn new(control: Control, workers: impl Iterator<Item = Worker>) -> io::Result<Self> {
        Ok(Self {
            control: CombiningLock::new(Some(control)),
            slots: workers.map(WorkerSlot::new).collect::<io::Result<_>>()?,
            control_thread: WakeFlag::new()?,
            needs_watching: AtomicBool::new(false),
            born: Instant::now(),
            due: AtomicU64::new(0),
        })
    }

    /// Brings the control plane up to date, runs `work` on it, and queues its commands.
    fn run_control<T>(
        &self,
        control: &mut Option<Control>,
        now: Instant,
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
        let due =
            now.saturating_duration_since(self.born) + control.period().unwrap_or(IDLE_PERIOD);
        self.due.store(due.as_nanos() as u64, Relaxed);
        if control.is_busy() {
            self.ask_to_be_watched();
        }
        Some(result)
    }

    /// Handles the queued events, unless another thread does. The caller is in a section.
    fn drain(&self, now: Instant, to_wake: &mut WakeSet) {
        self.control.drain(|control| _ = self.run_control(control, now, to_wake, |_| ()));
    }

    /// Gives the control plane an event. It never waits.
    pub fn send(&self, event: ControlEvent, now: Instant) -> WakeSet {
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
        let (_section, now, mut to_wake) = (Section::enter(), Instant::now(), WakeSet::default());
        let result = self.run_control(&mut self.control.lock(), now, &mut to_wake, work);
        self.drain(now, &mut to_wake);
        (result, to_wake)
    }

    #[inline]
    fn ask_to_be_watched(&self) {
        self.needs_watching.store(true, Relaxed);
        self.control_thread.wake();
    }

    /// For the control thread: whether it has been asked to watch since it last called this.
    pub fn take_needs_watching(&self) -> bool {
        self.needs_watching.swap(false, Relaxed)
    }

    /// How long the control plane can do without being run.
    pub fn time_to_due(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.due.load(Relaxed))
            .saturating_sub(now.saturating_duration_since(self.born))
    }

    /// For the control thread, while there is nothing to watch.
    pub fn sleep_until_due(&self, shortest: Duration) {
        self.control_thread.announce_sleep();
        let limit = match self.needs_watching.load(Relaxed) {
            true => Duration::ZERO,
            false => self.time_to_due(Instant::now()).max(shortest),
        };
        self.control_thread.sleep(&[], limit);
    }

    /// Runs a worker for one turn, unless another thread does. Returns whether anything happened.
    ///
    /// The slot is free during each host copy. It is among those to wake if the turn has left it work,
    /// or has undone its thread's preparations for sleep.
    #[inline]
    pub fn take_turn(
        &self,
        number: usize,
        runner: Runner,
        mut effort: Effort,
        input: &mut Option<Input>,
        mut now: Instant,
        to_wake: &mut WakeSet,
    ) -> Option<bool> {
        let (slot, has_polled, mut is_active) =
            (&self.slots[number], effort == Effort::Full, false);
        let announce = || self.ask_to_be_watched();
        loop {
            let section = Section::enter();
            let Some(step) = slot.try_step(effort, input, now, |event| self.control.push(event))
            else {
                if effort != Effort::Resume {
                    return None;
                }
                self.queue_input(number, input.take());
                return Some(true);
            };
            if step.has_events {
                // The step may have been long, and transfers are timed by this.
                self.drain(if has_polled { Instant::now() } else { now }, to_wake);
            }
            section.end_with(|deferred| {
                self.wake(WakeSet(to_wake.0));
                slot.run_blocking(runner, announce, || deferred.run());
            });
            is_active |= step.is_active;
            let Some(copy) = step.copy else {
                to_wake.0 |= u64::from(has_polled || step.has_work) << number;
                return Some(is_active);
            };
            self.wake(std::mem::take(to_wake));
            *input = Some(Input::Copied(slot.run_blocking(runner, announce, || copy.run())));
            (effort, now) = (Effort::Resume, Instant::now());
        }
    }

    /// Leaves an input to whoever runs the worker next.
    #[cold]
    fn queue_input(&self, number: usize, input: Option<Input>) {
        let (_section, slot, mut to_wake) =
            (Section::enter(), &self.slots[number], WakeSet::default());
        input.into_iter().for_each(|input| slot.push(input));
        slot.thread.wake();
        if slot.refuse_if_closed(|event| self.control.push(event)) {
            self.drain(Instant::now(), &mut to_wake);
        }
        self.wake(to_wake);
    }

    /// Gives a worker an input. If the worker is free and has no bulk, this thread starts on it, which
    /// is quicker than waking another.
    #[inline]
    pub fn submit(&self, number: usize, input: Input, now: Instant) {
        let (mut input, mut to_wake) = (Some(input), WakeSet::default());
        if self.slots[number].has_bulk()
            || self
                .take_turn(number, Runner::Caller, Effort::Post, &mut input, now, &mut to_wake)
                .is_none()
        {
            self.queue_input(number, input);
        }
        self.wake(to_wake);
    }

    #[inline]
    pub fn wake(&self, to_wake: WakeSet) {
        bits::members(to_wake.0).for_each(|slot| self.slots[slot].thread.wake());
    }

    /// Stops a worker, and takes it out of its slot. The control plane has its requests from then on.
    pub fn take_worker(&self, number: usize) -> Option<Worker> {
        let (_section, mut to_wake) = (Section::enter(), WakeSet::default());
        let worker = self.slots[number].take_worker(|event| self.control.push(event));
        self.drain(Instant::now(), &mut to_wake);
        self.wake(to_wake);
        worker
    }

    /// Ends the transfers that are left. The workers have closed.
    pub fn close_control(&self) {
        let _section = Section::enter();
        let control = self.control.lock().take();
        control.into_iter().for_each(Control::close);
        self.drain(Instant::now(), &mut WakeSet::default());
    }
}
