//! Joins the two planes: carries their mail, and lets any thread take a turn at either.
//!
//! The control plane has no thread of its own. Whoever has news for it runs it, or leaves the news to
//! the thread that does at that moment.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::seat::{Effort, Seat};
use crate::bits;
use crate::control::{Control, Cue, WATCH_INTERVAL};
use crate::error::{Error, Result};
use crate::handover::Desk;
use crate::mail::Report;
use crate::route::Job;
use crate::sys::fork;

/// The seat of worker 0, whose thread also keeps the control plane's deadlines.
pub(super) const HOME: usize = 0;
/// How often the control plane is run without news, while it has no work.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

/// In a [`Mailed`], says that the control plane has begun to have close deadlines.
const HAS_DEADLINES: usize = 63;

/// News for the control plane.
pub(super) enum Memo {
    Start(Arc<Job>, Option<Vec<u8>>, Option<Cue>),
    Cue(Cue, Result<()>),
    Lend(Arc<Job>),
    Report(Report),
    /// Time has passed.
    Tick,
}

/// The set of seats that have been left mail. Their threads have yet to be told.
#[must_use]
#[derive(Clone, Copy, Default)]
pub(super) struct Mailed(pub u64);

impl Mailed {
    pub fn seats(self) -> u64 {
        self.0 & !(1 << HAS_DEADLINES)
    }
}

pub(super) struct Hub {
    /// Absent once the engine is closed, and nothing moves any more.
    control: Desk<Option<Control>, Memo>,
    pub seats: Box<[Seat]>,
    born: Instant,
    /// When the control plane has to be run next, in nanoseconds since `born`.
    due: AtomicU64,
    is_busy: AtomicBool,
    /// News has been left by someone who does not run it.
    has_memo: AtomicBool,
    generation: u64,
}

impl Hub {
    pub fn new(control: Control, seats: Box<[Seat]>) -> Self {
        let (due, is_busy) = Default::default();
        Self {
            control: Desk::new(Some(control)),
            seats,
            born: Instant::now(),
            due,
            is_busy,
            has_memo: AtomicBool::new(false),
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
        mailed: &mut Mailed,
        work: impl FnOnce(&mut Control) -> T,
    ) -> Result<T> {
        let Some(control) = control else {
            while let Some(memo) = self.control.next_mail() {
                if let Memo::Start(job, ..) = memo {
                    job.finish(Err(Error::Closed));
                }
            }
            return Err(Error::Closed);
        };
        control.tick(now);
        while let Some(memo) = self.control.next_mail() {
            match memo {
                Memo::Start(job, note, cue) => control.start(job, note, cue),
                Memo::Cue(cue, result) => control.on_cue(cue, result),
                Memo::Lend(job) => control.lend(&job),
                Memo::Report(report) => control.take(report),
                Memo::Tick => {}
            }
        }
        let result = work(control);
        for (worker, command) in control.advance() {
            mailed.0 |= u64::from(!command.can_wait()) << worker;
            self.seats[worker].leave(command);
        }
        let period = control.period().unwrap_or(IDLE_PERIOD);
        let is_busy = period == WATCH_INTERVAL;
        self.due.store(self.stamp(now + period), Relaxed);
        if is_busy != self.is_busy.load(Relaxed) {
            self.is_busy.store(is_busy, Relaxed);
            mailed.0 |= u64::from(is_busy) << HAS_DEADLINES;
        }
        Ok(result)
    }

    fn stamp(&self, time: Instant) -> u64 {
        (time - self.born).as_nanos() as u64
    }

    /// How long the control plane can do without being run.
    pub fn patience(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.due.load(Relaxed).saturating_sub(self.stamp(now)))
    }

    fn attend(&self, now: Instant, mut mailed: Mailed) -> Mailed {
        self.control.attend(|control| drop(self.run_control(control, now, &mut mailed, |_| ())));
        mailed
    }

    /// Never waits.
    pub fn tell(&self, memo: Memo, now: Instant) -> Mailed {
        self.control.leave(memo);
        self.attend(now, Mailed::default())
    }

    /// The same, for a thread that may not call a GPU runtime, as the control plane's drops could.
    pub fn leave(&self, memo: Memo) {
        self.control.leave(memo);
        self.has_memo.store(true, SeqCst);
        self.seats[HOME].wake();
    }

    /// Worker 0 has to ask this after it has said that it will sleep, or a wake-up could be lost.
    pub fn has_memo(&self) -> bool {
        self.has_memo.load(SeqCst)
    }

    /// Waits for the control plane, which nobody holds for more than microseconds.
    pub fn consult<T>(&self, work: impl FnOnce(&mut Control) -> T) -> (Result<T>, Mailed) {
        let (now, mut mailed) = (Instant::now(), Mailed::default());
        if self.is_inherited() {
            return (Err(Error::Closed), mailed);
        }
        let result = self.run_control(&mut self.control.sit(), now, &mut mailed, work);
        (result, self.attend(now, mailed))
    }

    /// Takes a turn as a worker, unless another thread does. Says whether anything happened.
    pub fn take_turn(&self, seat: usize, effort: Effort, now: Instant) -> Option<(bool, Mailed)> {
        let mut has_news = false;
        let active = self.seats[seat].try_turn(effort, now, |report| {
            self.control.leave(Memo::Report(report));
            has_news = true;
        })?;
        let has_memo =
            seat == HOME && self.has_memo.load(Relaxed) && self.has_memo.swap(false, SeqCst);
        if has_memo || (seat == HOME && !has_news && self.patience(now).is_zero()) {
            return Some((active || has_memo, self.tell(Memo::Tick, now)));
        }
        // The turn may have been long, and the meter times transfers by this.
        let now = if has_news && active && effort != Effort::Post { Instant::now() } else { now };
        Some((
            active,
            if has_news { self.attend(now, Mailed::default()) } else { Mailed::default() },
        ))
    }

    pub fn wake(&self, mailed: Mailed) {
        // A transfer that has ended within its caller's turn leaves no deadline to keep.
        let has_deadlines = bits::has(mailed.0, HAS_DEADLINES) && self.is_busy.load(Relaxed);
        let seats = mailed.seats() | u64::from(has_deadlines) << HOME;
        bits::members(seats).for_each(|seat| self.seats[seat].wake());
    }

    /// Ends the transfers that are left. The workers have closed.
    pub fn close_control(&self) {
        let control = self.control.sit().take();
        control.into_iter().for_each(Control::close);
        let _ = self.attend(Instant::now(), Mailed::default());
    }
}
