//! What the application's own calls do of the engine's work: starting requests, and polling.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::handover::{Effort, Runner, WakeSet};
use super::{EXPRESS_WORKER, ProgressEngine};
use crate::control::{ControlEvent, Trigger};
use crate::device::BusyStreams;
use crate::error::{Error, Result};
use crate::request::{Job, LoadedPeer};
use crate::route::SizeClass;
use crate::sys::time::Nanos;
use crate::sys::{bits, logging};
use crate::wire::MAX_TAGGED_NOTE_BYTES;

/// About as long as a small transfer takes.
const ROUND_TRIP: Nanos = Nanos::from_micros(15);

impl ProgressEngine {
    /// Starts a job that has begun.
    #[inline]
    pub fn post(&self, job: &Arc<Job>, mut note: Option<Vec<u8>>) {
        let now = Nanos::now();
        match job.enter_fast_path(&mut note, now) {
            Some((worker, request)) => self.planes.submit(worker, request, now),
            None => self.post_by_control(job, note, now),
        }
    }

    #[inline(never)]
    fn post_by_control(&self, job: &Arc<Job>, note: Option<Vec<u8>>, now: Nanos) {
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
        self.planes.wake(self.planes.send(start, Nanos::now()));
        self.trigger_after(streams, trigger);
    }

    pub fn notify(&self, peer: &LoadedPeer, note: Vec<u8>) -> Result<()> {
        let is_one_message = note.len() <= MAX_TAGGED_NOTE_BYTES;
        let (result, mut to_wake) =
            self.planes.with_control(|control| control.notify(peer, note, None));
        if is_one_message {
            self.start_commands(&mut to_wake, Nanos::now());
        }
        self.planes.wake(to_wake);
        logging::catch_up();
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
    fn start_commands(&self, to_wake: &mut WakeSet, now: Nanos) {
        for number in bits::members(to_wake.0).filter(|&it| !self.planes.slots[it].has_bulk()) {
            self.planes.take_turn(number, Runner::Caller, Effort::Post, now, to_wake);
        }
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
        if others == 0 {
            return 1 << EXPRESS_WORKER;
        }
        bits::members(others)
            .filter(suits)
            .fold(1 << EXPRESS_WORKER, |set, worker| set | 1 << worker)
    }

    /// Lends the engine this thread for a turn, if it polls without pause.
    ///
    /// A small job that the caller `awaits` is about to end, so it gets a few more turns.
    pub fn poll(&self, awaits: Option<&Arc<Job>>) {
        if self.is_inherited() {
            return;
        }
        let (began, small) =
            (Nanos::now(), awaits.filter(|job| job.size_class == SizeClass::Small));
        let mut now = began;
        while self.take_turns(awaits, false, &mut now).is_some()
            && small.is_some_and(|job| job.is_running())
            && now - began < ROUND_TRIP
        {}
    }

    /// Returns whether anything happened, if the caller got a turn. One that `is_waiting` always does.
    #[inline]
    pub(super) fn take_turns(
        &self,
        awaits: Option<&Arc<Job>>,
        is_waiting: bool,
        now: &mut Nanos,
    ) -> Option<bool> {
        let (mut is_active, mut to_wake) = (None, WakeSet::default());
        for worker in bits::members(self.workers_for(awaits)) {
            let loan = &self.loans[worker];
            if !loan.request(*now, is_waiting || is_active.is_some()) {
                continue;
            }
            if let Some(job) = awaits.filter(|job| {
                job.is_cpu_copy && job.size_class != SizeClass::Small && self.is_short_of_cores
            }) {
                self.lend(job, *now, &mut to_wake);
            }
            let turn =
                self.planes.take_turn(worker, Runner::Caller, Effort::Full, *now, &mut to_wake);
            is_active = Some(is_active == Some(true) || turn == Some(true));
            *now = Nanos::now();
            loan.renew(*now);
        }
        self.planes.wake(to_wake);
        is_active
    }

    /// Has the express worker copy a slice of a bulk job, since this thread is there to run it.
    #[inline(never)]
    fn lend(&self, job: &Arc<Job>, now: Nanos, to_wake: &mut WakeSet) {
        to_wake.0 |= self.planes.send(ControlEvent::Lend(job.clone()), now).0;
    }

    /// Gives the workers back to their threads, since this caller stops polling.
    pub fn stop_polling(&self, awaits: Option<&Arc<Job>>) {
        let now = Nanos::now();
        for worker in bits::members(self.workers_for(awaits)).filter(|&it| self.loans[it].end(now))
        {
            self.planes.slots[worker].thread.interrupt();
        }
    }
}
