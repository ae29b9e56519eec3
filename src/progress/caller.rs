//! What the application's own calls do of the engine's work: starting requests, and polling.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::handover::{Effort, Runner, WakeSet};
use super::{EXPRESS_WORKER, ProgressEngine};
use crate::control::{ControlEvent, Trigger};
use crate::device::BusyStreams;
use crate::error::{Error, Result};
use crate::request::{Job, LoadedPeer};
use crate::route::SizeClass;
use crate::sys::bits;
use crate::wire::MAX_TAGGED_NOTE_BYTES;
use crate::worker::Input;

/// About as long as a small transfer takes.
const ROUND_TRIP: Duration = Duration::from_micros(15);

impl ProgressEngine {
    /// Starts a job that has begun.
    #[inline]
    pub fn post(&self, job: &Arc<Job>, mut note: Option<Vec<u8>>) {
        let now = Instant::now();
        match job.enter_fast_path(&mut note, now) {
            Some((worker, command)) => self.planes.submit(worker, Input::Command(command), now),
            None => self.post_by_control(job, note, now),
        }
    }

    fn post_by_control(&self, job: &Arc<Job>, note: Option<Vec<u8>>, now: Instant) {
        let mut to_wake = self.planes.send(ControlEvent::Start(job.clone(), note, None), now);
        let is_one_offload = job.is_offloaded && job.workers.load(Relaxed).is_power_of_two();
        if job.size_class == SizeClass::Small || is_one_offload {
            self.start_commands(&mut to_wake, now);
        }
        self.planes.wake(to_wake);
    }

    /// As `post`, but the job moves nothing until the streams have got this far.
    pub fn post_after(
        self: &Arc<Self>,
        streams: BusyStreams,
        job: &Arc<Job>,
        note: Option<Vec<u8>>,
    ) {
        let trigger = Trigger::new(&job.peer);
        let start = ControlEvent::Start(job.clone(), note, Some(trigger));
        self.planes.wake(self.planes.send(start, Instant::now()));
        self.trigger_after(streams, trigger);
    }

    pub fn notify(&self, peer: &LoadedPeer, note: Vec<u8>) -> Result<()> {
        let is_one_message = note.len() <= MAX_TAGGED_NOTE_BYTES;
        let (result, mut to_wake) =
            self.planes.with_control(|control| control.notify(peer, note, None));
        if is_one_message {
            self.start_commands(&mut to_wake, Instant::now());
        }
        self.planes.wake(to_wake);
        result.unwrap_or(Err(Error::Closed))
    }

    pub fn notify_after(
        self: &Arc<Self>,
        streams: BusyStreams,
        peer: &LoadedPeer,
        note: Vec<u8>,
    ) -> Result<()> {
        let trigger = Trigger::new(peer);
        self.with_control(|control| control.notify(peer, note, Some(trigger)))??;
        self.trigger_after(streams, trigger);
        Ok(())
    }

    fn trigger_after(self: &Arc<Self>, streams: BusyStreams, trigger: Trigger) {
        let engine = Arc::downgrade(self);
        streams.then(move |result| {
            if let Some(engine) = engine.upgrade() {
                engine.planes.send_by_control_thread(ControlEvent::Trigger(
                    trigger,
                    result.map_err(Error::from),
                ));
            }
        });
    }

    /// Starts the commands that have just been given to workers without bulk.
    fn start_commands(&self, to_wake: &mut WakeSet, now: Instant) {
        let commanded = to_wake.0;
        for number in bits::members(commanded).filter(|&it| !self.planes.slots[it].has_bulk()) {
            to_wake.0 &= !(1 << number);
            self.planes.take_turn(number, Runner::Caller, Effort::Post, &mut None, now, to_wake);
        }
        to_wake.0 |= commanded;
    }

    /// The set of workers that a caller who awaits the job may borrow.
    #[inline]
    pub(super) fn workers_for(&self, job: Option<&Arc<Job>>) -> u64 {
        let Some(job) = job else { return 1 << EXPRESS_WORKER };
        let suits = |&worker: &usize| match job.size_class {
            // With the peer at work on the other core, a third thread would only be in the way.
            _ if self.is_short_of_cores && !job.is_cpu_copy => true,
            SizeClass::Small => !self.planes.slots[worker].has_bulk(),
            _ => false,
        };
        let others = job.workers.load(Relaxed) & !(1 << EXPRESS_WORKER);
        bits::members(others)
            .filter(suits)
            .fold(1 << EXPRESS_WORKER, |set, worker| set | 1 << worker)
    }

    /// Lends the engine this thread for a turn, if it polls without pause.
    ///
    /// A small job that the caller `awaits` is about to end, so it gets a few more turns.
    pub fn poll(&self, awaits: Option<&Arc<Job>>) {
        if !self.is_inherited() {
            self.take_turns(awaits, false, Instant::now());
        }
    }

    /// Returns whether anything happened, and the time. A caller that `is_waiting` always gets its turn.
    #[inline]
    pub(super) fn take_turns(
        &self,
        awaits: Option<&Arc<Job>>,
        is_waiting: bool,
        mut now: Instant,
    ) -> (bool, Instant) {
        let began = self.stamp(now);
        let is_granted = |&worker: &usize| self.loans[worker].request(began, is_waiting);
        let workers = bits::members(self.workers_for(awaits))
            .filter(is_granted)
            .fold(0, |set, it| set | 1 << it);
        if workers == 0 {
            return (false, now);
        }
        let mut to_wake = WakeSet::default();
        let is_small = |job: &&Arc<Job>| job.size_class == SizeClass::Small;
        if let Some(job) =
            awaits.filter(|job| self.is_short_of_cores && job.is_cpu_copy && !is_small(job))
        {
            to_wake = self.planes.send(ControlEvent::Lend(job.clone()), now);
        }
        let mut is_active = false;
        let ended = loop {
            for worker in bits::members(workers) {
                let turn = self.planes.take_turn(
                    worker,
                    Runner::Caller,
                    Effort::Full,
                    &mut None,
                    now,
                    &mut to_wake,
                );
                is_active |= turn.unwrap_or(true);
            }
            now = Instant::now();
            let ended = self.stamp(now);
            if !awaits.filter(is_small).is_some_and(|job| job.is_running())
                || ended.since(began) >= ROUND_TRIP
            {
                break ended;
            }
        };
        bits::members(workers).for_each(|worker| self.loans[worker].renew(ended));
        self.planes.wake(to_wake);
        (is_active, now)
    }

    /// Gives the workers back to their threads, since this caller stops polling.
    pub fn stop_polling(&self, awaits: Option<&Arc<Job>>) {
        let now = self.stamp(Instant::now());
        for worker in bits::members(self.workers_for(awaits)).filter(|&it| self.loans[it].end(now))
        {
            self.planes.slots[worker].thread.interrupt();
        }
    }
}
