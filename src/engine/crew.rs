//! An engine's workers and threads, and what the application's own calls do of their work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::hub::{HOME, Hub, Mailed, Memo};
use super::monitor::Monitor;
use super::seat::{Effort, INLINE_BYTES};
use super::thread::{self, LONGEST_NAP_FOR_CALLER};
use crate::bits;
use crate::chores::{Chore, Chores};
use crate::control::{Control, Cue};
use crate::device::BusyStreams;
use crate::error::{Error, Result};
use crate::rail::device::{Exporter, Importer};
use crate::route::{Heft, Job};
use crate::sync::lock;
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
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);
/// How long it waits for a NIC to give up an operation, which is longer than any profile says that it takes.
const RETRY_PATIENCE: Duration = Duration::from_secs(660);

/// Whom the workers have besides callers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Staff {
    /// One thread for everything, which sleeps as soon as it has nothing to do.
    One,
    /// One thread for bulk, so a caller's core counts.
    Few,
    Many,
}

pub(super) struct Crew {
    pub hub: Hub,
    pub exporter: Arc<Exporter>,
    pub importer: Arc<Importer>,
    pub chores: Chores,
    pub monitor: Mutex<Option<Monitor>>,
    staff: Staff,
    /// Both by seat.
    threads: Mutex<Vec<JoinHandle<()>>>,
    closings: Mutex<Option<Vec<Chore>>>,
    is_closing: AtomicBool,
}

fn is_quick(job: &Job) -> bool {
    job.bytes <= INLINE_BYTES as u64 && job.pieces <= INLINE_PIECES
}

impl Crew {
    /// `cpus` gives those near a worker's rails.
    pub fn start(
        hub: Hub,
        exporter: Arc<Exporter>,
        chores: Chores,
        staff: Staff,
        cpus: impl Fn(usize) -> Vec<usize>,
    ) -> Result<Arc<Self>> {
        let (threads, closings, is_closing) = Default::default();
        let importer = Importer::new(&chores);
        let crew = Arc::new(Self {
            hub,
            exporter,
            importer,
            chores,
            monitor: Mutex::default(),
            staff,
            threads,
            closings,
            is_closing,
        });
        for seat in 0..crew.hub.seats.len() {
            crew.start_thread(seat, cpus(seat)).inspect_err(|_| crew.close(None))?;
        }
        Ok(crew)
    }

    fn start_thread(self: &Arc<Self>, seat: usize, cpus: Vec<usize>) -> Result<()> {
        let crew = self.clone();
        let thread = threads::spawn(&seat.to_string(), move || {
            affinity::prefer(&cpus);
            let run = || thread::run(&crew.hub, seat, crew.staff != Staff::One, &crew.is_closing);
            if catch_unwind(AssertUnwindSafe(run)).is_err() {
                logging::error!(
                    "a worker's thread failed, so the engine is closing; please report this"
                );
                crew.chores.clone().start(move || crew.shut_down(None));
            }
        });
        lock(&self.threads).push(thread.map_err(Error::system("start a worker's thread"))?);
        Ok(())
    }

    /// Runs `work` on the control plane, and sends at once what that brings about.
    pub fn with_control<T>(&self, work: impl FnOnce(&mut Control) -> T) -> Result<T> {
        let (result, mailed) = self.hub.consult(work);
        self.hub.wake(mailed);
        result
    }

    /// The same, for work that sends a message of `len` bytes.
    pub fn send<T>(&self, len: usize, work: impl FnOnce(&mut Control) -> T) -> Result<T> {
        if len > INLINE_BYTES {
            return self.with_control(work);
        }
        let (result, mailed) = self.hub.consult(work);
        self.hub.wake(self.post_inline(mailed, Instant::now()));
        result
    }

    /// The job has begun.
    pub fn post(&self, job: &Arc<Job>, note: Option<Vec<u8>>) {
        let now = Instant::now();
        let is_cheap = is_quick(job) && note.as_ref().is_none_or(|note| note.len() <= INLINE_BYTES);
        let mailed = self.hub.tell(Memo::Start(job.clone(), note, None), now);
        if is_cheap || (job.is_offloaded && job.workers.load(Relaxed).is_power_of_two()) {
            let mut mailed = self.post_inline(mailed, now);
            // A copy within the host is over by now, and has left the rails as they were.
            if !job.is_running() && self.hub.seats[HOME].is_settled() {
                mailed.0 &= !(1 << HOME);
            }
            self.hub.wake(mailed);
        } else {
            self.attend_to(self.seats_for(job), now);
            self.hub.wake(mailed);
        }
    }

    /// Obeys the commands that have just been given to idle workers. Gives the seats to wake.
    fn post_inline(&self, mut mailed: Mailed, now: Instant) -> Mailed {
        let mut tried = 0;
        for _ in 0..INLINE_TURNS {
            let is_idle = |&seat: &usize| !self.hub.seats[seat].has_bulk();
            let mut seats = bits::members(mailed.seats() & !tried).filter(is_idle);
            let Some(seat) = seats.find(|&seat| self.hub.seats[seat].has_mail()) else { break };
            self.hub.seats[seat].callers.on_call(now);
            match self.hub.take_turn(seat, Effort::Post, now) {
                Some((_, Mailed(more))) => mailed.0 |= more,
                None => tried |= 1 << seat,
            }
        }
        self.attend_to(mailed.0 & 1 << HOME, now);
        mailed
    }

    /// Notes a call at each of `seats`. Gives those where it came hard on the heels of the last.
    fn attend_to(&self, seats: u64, now: Instant) -> u64 {
        let is_eager = |seat: usize| self.hub.seats[seat].callers.on_call(now);
        bits::members(seats).fold(0, |set, seat| set | u64::from(is_eager(seat)) << seat)
    }

    /// The seats that a caller who awaits the job does well to borrow.
    fn seats_for(&self, job: &Job) -> u64 {
        let suits = |&seat: &usize| match job.heft {
            // With the peer at work on the other core, a third thread would only be in the way.
            _ if self.staff != Staff::Many && !job.is_solo => true,
            Heft::Small => !self.hub.seats[seat].has_bulk(),
            _ => false,
        };
        bits::members(job.workers.load(Relaxed))
            .filter(suits)
            .fold(1 << HOME, |set, seat| set | 1 << seat)
    }

    /// Lends the engine this thread for a turn, if that helps. Says whether anything happened.
    ///
    /// A quick job that the caller `awaits` is about to end, so it gets a few more turns.
    pub fn poll(&self, awaits: Option<&Arc<Job>>) -> bool {
        if self.hub.is_inherited() {
            return false;
        }
        let began = Instant::now();
        let seats = self.attend_to(awaits.map_or(1 << HOME, |job| self.seats_for(job)), began);
        let mut mailed = seats;
        if let Some(job) = awaits.filter(|job| {
            self.staff != Staff::Many && job.is_solo && job.heft != Heft::Small && seats != 0
        }) {
            mailed |= self.hub.tell(Memo::Lend(job.clone()), began).0;
        }
        let lingers = awaits.filter(|job| seats != 0 && is_quick(job));
        let (mut now, mut active) = (began, false);
        loop {
            for seat in bits::members(seats) {
                let (moved, Mailed(more)) =
                    self.hub.take_turn(seat, Effort::Full, now).unwrap_or((true, Mailed(0)));
                (active, mailed) = (active | moved, mailed | more);
            }
            now = Instant::now();
            if !lingers.is_some_and(|job| job.is_running()) || now - began >= ROUND_TRIP {
                break;
            }
        }
        bits::members(seats).for_each(|seat| self.hub.seats[seat].callers.on_driven(now));
        self.hub.wake(Mailed(mailed));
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

    /// Tells the control plane of `cue` once the streams have got this far.
    pub fn cue_after(self: &Arc<Self>, streams: BusyStreams, cue: Cue) {
        let crew = Arc::downgrade(self);
        streams.then(move |result| {
            if let Some(crew) = crew.upgrade() {
                crew.hub.leave(Memo::Cue(cue, result.map_err(Error::from)));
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
    /// stopped is awaited for `patience`, or for as long as it takes.
    pub fn close(self: &Arc<Self>, patience: Option<Duration>) {
        if self.hub.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let _ = self.with_control(Control::cancel_everything);
        self.flush();
        let began = Instant::now();
        self.drive_until(|control| {
            // An error has to mean that nothing more lands, unless nobody is left to see it.
            let is_owed = patience.is_none() && control.can_land_late();
            !control.is_unfinished()
                || began.elapsed() >= if is_owed { RETRY_PATIENCE } else { CLOSING_PATIENCE }
        });
        self.shut_down(patience);
        self.chores.wait(CLOSING_PATIENCE);
    }

    fn shut_down(self: &Arc<Self>, patience: Option<Duration>) {
        self.is_closing.store(true, Relaxed);
        lock(&self.monitor).take();
        let mut closings = lock(&self.closings);
        let closings = closings.get_or_insert_with(|| {
            let mut threads = std::mem::take(&mut *lock(&self.threads)).into_iter();
            let close = |seat: usize| {
                let (crew, thread) = (self.clone(), threads.next());
                self.chores.start(move || {
                    crew.hub.seats[seat].interrupt();
                    thread.map(JoinHandle::join);
                    crew.hub.seats[seat].close(&crew.chores);
                    if seat == HOME {
                        crew.importer.close();
                        crew.exporter.close();
                    }
                })
            };
            (0..self.hub.seats.len()).map(close).collect()
        });
        let deadline = patience.map(|patience| Instant::now() + patience);
        if closings.iter().all(|closing| closing.wait_until(deadline)) {
            self.hub.close_control();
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
