//! The initiator's half: everything that we have under way with one peer.

mod abandoned;
mod congestion;
mod copies;
mod dealing;
mod deferred;
mod gauging;
mod lanes;
mod leases;
mod notes;
mod recovery;
mod refusals;
mod replies;
mod runs;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::abandoned::Abandoned;
use self::copies::Copies;
pub(crate) use self::deferred::Cue;
use self::deferred::Deferred;
use self::lanes::Lanes;
use self::leases::Leases;
use self::notes::Notes;
use self::refusals::Refusals;
use self::runs::{Run, RunKey, Runs};
use self::watchdog::Vigil;
use super::outbox::Outbox;
use crate::clock::Clock;
use crate::counters::Counters;
use crate::error::{Error, Result};
use crate::mail::Command;
use crate::route::{Contact, Job};
use crate::status::{Latency, TransferCounts};
use crate::sys::logging;
use crate::warnings::Warnings;
use crate::wire::Generation;

/// What outlasts any one session, so that nothing starts again when a peer is removed and added.
pub(super) struct Office {
    pub clock: Clock,
    pub outbox: Outbox,
    /// For each rail.
    pub counters: Vec<Counters>,
    /// Of those that have ended.
    pub transfers: TransferCounts,
    pub latency: Latency,
    pub is_closing: bool,
    warnings: Warnings,
    last_epoch: u64,
    notes_sent: u64,
}

impl Office {
    pub fn new(clock: Clock, rails: usize) -> Self {
        Self {
            clock,
            outbox: Outbox::default(),
            counters: vec![Counters::default(); rails],
            transfers: TransferCounts::default(),
            latency: Latency::default(),
            is_closing: false,
            warnings: Warnings::default(),
            last_epoch: crate::sys::process::random() >> 1,
            notes_sent: 0,
        }
    }

    fn next_epoch(&mut self) -> u64 {
        self.last_epoch += 1;
        self.last_epoch
    }
}

pub(super) struct Session {
    pub contact: Arc<Contact>,
    /// How many of the application's handles name it. At none it stays only to finish.
    pub handles: usize,
    pub is_scheduled: bool,
    pub counters: Counters,
    /// Why standalone notifications were lost, kept for the next caller that sends one.
    pub undelivered: Option<Error>,
    ended: TransferCounts,
    lanes: Lanes,
    runs: Runs,
    leases: Leases,
    notes: Notes,
    deferred: Deferred,
    refusals: Refusals,
    vigil: Vigil,
    /// That of the peer's keys, as it last answered.
    generation: Generation,
    abandoned: Option<Abandoned>,
    copies: Option<Copies>,
}

impl Session {
    pub fn new(contact: Arc<Contact>, office: &mut Office) -> Self {
        let limit = usize::try_from(contact.metadata.notification_limit).unwrap_or(usize::MAX);
        Self {
            handles: 0,
            is_scheduled: false,
            counters: Counters::default(),
            undelivered: None,
            ended: TransferCounts::default(),
            lanes: Lanes::new(contact.clone(), office.next_epoch()),
            runs: Runs::default(),
            leases: Leases::default(),
            notes: Notes::new(office.notes_sent, limit),
            deferred: Deferred::default(),
            refusals: Refusals::default(),
            vigil: Vigil::default(),
            generation: 0,
            abandoned: None,
            copies: None,
            contact,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.runs.all.is_empty()
            || !self.notes.is_empty()
            || !self.deferred.is_empty()
            || !self.refusals.is_empty()
            || !self.leases.revoked.is_empty()
            || self.lanes.is_draining()
    }

    /// How much a look at its deadlines has to go through.
    pub fn weight(&self) -> usize {
        1 + self.runs.all.len()
    }

    pub fn has_run(&self, test: impl Fn(&Job) -> bool) -> bool {
        self.runs.all.values().any(|run| test(&run.job))
    }

    pub fn owes_notes(&self) -> bool {
        !self.notes.is_empty()
    }

    /// Of the notifications that have no transfer to report their loss.
    pub fn unconfirmed_bytes(&self) -> usize {
        self.notes.unconfirmed_bytes() + self.deferred.cost
    }

    pub fn start(
        &mut self,
        job: Arc<Job>,
        note: Option<Vec<u8>>,
        cue: Option<Cue>,
        office: &mut Office,
    ) {
        let has_room = || note.as_ref().map_or(Ok(()), |note| self.check_room(note, office));
        if let Err(error) = job.check_is_current().and_then(|()| has_room()) {
            self.count_end(Some(&error), office);
            return job.finish(Err(error));
        }
        let key = self.runs.insert(Run::new(job, note, office.clock.now));
        let run = &mut self.runs.all[key];
        (run.detour, run.cue) = (self.lanes.detour, cue);
        run.follows_note = run.note.is_some() && !self.deferred.is_empty();
        run.job.is_deferred.store(run.is_held(), Relaxed);
        if run.follows_note {
            self.deferred.push_run(key);
        }
        self.settle(key, office);
    }

    pub fn transfers(&self) -> TransferCounts {
        let running_bytes = self.runs.backlog.try_into().unwrap_or(u64::MAX);
        TransferCounts { running: self.runs.all.len() as u64, running_bytes, ..self.ended }
    }

    #[inline]
    fn count_end(&mut self, error: Option<&Error>, office: &mut Office) {
        for counts in [&mut self.ended, &mut office.transfers] {
            match error {
                None => counts.done += 1,
                Some(Error::Cancelled(_) | Error::Closed) => counts.cancelled += 1,
                Some(_) => counts.failed += 1,
            }
        }
    }

    fn check_room(&self, note: &[u8], office: &Office) -> Result<()> {
        let has_room = self.notes.has_room_for(note.len() + self.deferred.cost, office.clock.now);
        has_room.then_some(()).ok_or_else(|| Error::NotificationsFull(self.contact.name()))
    }

    fn queue_note(&mut self, note: Vec<u8>, job: Option<Arc<Job>>, office: &mut Office) {
        office.notes_sent += 1;
        if let Some((job, lane)) = job.as_ref().zip(self.lanes.control) {
            job.workers.fetch_or(1 << self.contact.rail(lane).worker, Relaxed);
        }
        self.notes.push(note, job);
    }

    pub fn notify(&mut self, note: Vec<u8>, cue: Option<Cue>, office: &mut Office) -> Result<()> {
        self.undelivered.take().map_or(Ok(()), Err)?;
        self.check_room(&note, office)?;
        match cue.is_none() && self.deferred.is_empty() {
            true => self.queue_note(note, None, office),
            false => self.deferred.push_note(note, cue),
        }
        Ok(())
    }

    /// Ends the run if nothing of it is left.
    #[inline]
    fn settle(&mut self, key: RunKey, office: &mut Office) {
        let Some(Run { job, note, failure, started, .. }) = self.runs.remove_if_over(key) else {
            return;
        };
        self.count_end(failure.as_ref().map(|(error, _)| error), office);
        if let Some((error, _)) = failure {
            return match error {
                Error::Refused { .. } if job.check_is_current().is_ok() => {
                    self.refusals.push(job, error, office.clock.now)
                }
                _ => job.finish(Err(error)),
            };
        }
        let took = office.clock.now - started;
        office.latency.record(took);
        job.contact.meter.record(job.bytes, job.pieces, took);
        match note {
            Some(note) => self.queue_note(note, Some(job), office),
            None => job.finish(Ok(())),
        }
    }

    /// Starts nothing more of the run, which ends with `error` once it has drained.
    fn fail(&mut self, key: RunKey, error: Error, office: &mut Office) {
        let Some(run) = self.runs.all.get_mut(key).filter(|run| run.failure.is_none()) else {
            return;
        };
        run.failure = Some((error, office.clock.now));
        run.job.mark_stuck();
        for dealt in &run.dealt {
            office
                .outbox
                .command(self.contact.rail(dealt.lane).worker, Command::Halt(dealt.serial));
        }
        self.settle(key, office);
    }

    /// Fails the transfers that pass `test` and still move data.
    pub fn fail_runs(&mut self, test: impl Fn(&Job) -> bool, error: &Error, office: &mut Office) {
        let failing =
            self.runs.all.iter().filter(|(_, run)| run.failure.is_none() && test(&run.job));
        let keys: Vec<_> = failing.map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.fail(key, error.clone(), office));
        if matches!(error, Error::Cancelled(_) | Error::Closed) {
            self.refusals.end(test);
        }
    }

    pub fn cancel(&mut self, job: &Job, error: Error, office: &mut Office) {
        self.refusals.end(|refused| std::ptr::eq(refused, job));
        match self.runs.key_of(job) {
            Some(key) => match &mut self.runs.all[key].failure {
                // Nobody waits to hear whether the peer stays.
                Some((refusal @ Error::Refused { .. }, _)) => *refusal = error,
                _ => self.fail(key, error, office),
            },
            None => self.notes.detach(job, error),
        }
    }

    /// Drops one handle, and cancels its transfers, even those that only await their notification.
    pub fn remove(&mut self, contact: &Arc<Contact>, office: &mut Office) {
        contact.removed.store(true, Relaxed);
        self.handles -= 1;
        let (is_its, error) =
            (|job: &Job| Arc::ptr_eq(&job.contact, contact), Error::Cancelled(Job::PEER_REMOVED));
        self.fail_runs(is_its, &error, office);
        self.notes.detach_all(is_its, &error);
    }

    /// Ends every transfer at once. The rails have gone, so nothing moves any more.
    pub fn abandon(mut self, error: &Error) {
        self.runs.all.values().for_each(|run| run.job.finish(Err(error.clone())));
        self.refusals.end(|_| true);
        let (name, count) = (self.contact.name(), self.notes.len() + self.deferred.notes());
        if count > 0 {
            logging::warn!("peer {name:?} has not confirmed {count} notifications");
        }
        self.notes.abandon(error);
    }
}
