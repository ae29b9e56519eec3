//! The initiator's half: everything that we have under way with one peer.

mod dispatch;
mod lanes;
mod notes;
mod recovery;
mod replies;
mod run;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slotmap::{Key, KeyData, SlotMap};

use self::lanes::Lanes;
use self::notes::Notes;
pub(super) use self::run::OperationKey;
use self::run::{Operation, Run, RunKey};
use super::contact::Contact;
use super::counters::Counters;
use super::io::Io;
use super::job::Job;
use crate::error::{Error, Result};
use crate::wire::{Body, Head};

/// A transfer of this size goes ahead of those that wait, which it hardly delays.
const SMALL_BYTES: u64 = 64 << 10;

pub(super) struct Peer {
    pub contact: Arc<Contact>,
    /// How many of the application's handles name it. At none it stays only to finish.
    pub handles: usize,
    pub is_scheduled: bool,
    pub counters: Counters,
    /// Why standalone notifications were lost, kept for the next caller that sends one.
    pub undelivered: Option<Error>,
    epoch: u64,
    lanes: Lanes,
    runs: SlotMap<RunKey, Run>,
    /// The runs that have something to post.
    queue: VecDeque<RunKey>,
    operations: SlotMap<OperationKey, Operation>,
    /// Those of earlier epochs. No lane opens until they have reported.
    stale_operations: usize,
    /// By region, whether the lease has been granted yet.
    leases: FxHashMap<u64, bool>,
    leases_asked: usize,
    /// Revoked regions that operations still reach.
    releasing: Vec<u64>,
    notes: Notes,
    /// Since when we have waited without a sign of life. The watchdog sets it.
    silent_since: Option<Instant>,
    /// How many operations had completed when the watchdog last looked.
    operations_seen: u64,
    /// Since when a reply has been awaited, and when to probe next. The watchdog sets it.
    reminder: Option<(Instant, Instant)>,
}

impl Peer {
    pub fn new(contact: Arc<Contact>, io: &mut Io) -> Self {
        let limit = usize::try_from(contact.metadata.notification_limit).unwrap_or(usize::MAX);
        Self {
            handles: 0,
            is_scheduled: false,
            counters: Counters::default(),
            undelivered: None,
            epoch: io.next_epoch(),
            lanes: Lanes::new(contact.lanes.len()),
            runs: SlotMap::default(),
            queue: VecDeque::new(),
            operations: SlotMap::default(),
            stale_operations: 0,
            leases: FxHashMap::default(),
            leases_asked: 0,
            releasing: Vec::new(),
            notes: Notes::new(io.notes_sent, limit),
            silent_since: None,
            operations_seen: 0,
            reminder: None,
            contact,
        }
    }

    fn instance(&self) -> u64 {
        self.contact.metadata.instance
    }

    fn head(&self, io: &Io, body: Body) -> Head {
        Head {
            secret: self.contact.metadata.secret,
            sender: io.identity.instance,
            epoch: self.epoch,
            body,
        }
    }

    /// Whether `head` answers something of this epoch.
    pub fn is_answered_by(&self, head: &Head) -> bool {
        (head.secret, head.epoch) == (self.contact.metadata.secret, self.epoch)
    }

    pub fn has_work(&self) -> bool {
        !self.runs.is_empty() || !self.notes.is_empty() || !self.releasing.is_empty()
    }

    /// How much a look at its deadlines has to go through.
    pub fn weight(&self) -> usize {
        1 + self.runs.len()
    }

    pub fn has_run(&self, test: impl Fn(&Job) -> bool) -> bool {
        self.runs.values().any(|run| test(&run.job))
    }

    /// Whether some notification has yet to reach a peer that could confirm it, or to leave for one
    /// that cannot.
    pub fn owes_notes(&self, io: &Io) -> bool {
        !self.notes.is_empty() && (self.contact.metadata.active || !self.have_notes_left(io))
    }

    fn have_notes_left(&self, io: &Io) -> bool {
        let port = self.lanes.control.and_then(|lane| self.lanes.states[lane].port);
        self.notes.is_all_sent() && port.is_some_and(|port| io.is_quiet(port))
    }

    pub fn start(&mut self, job: Arc<Job>, note: Option<Vec<u8>>, io: &mut Io) {
        if let Err(error) = job
            .check_is_current()
            .and_then(|()| note.as_ref().map_or(Ok(()), |note| self.check_room(note, io)))
        {
            return job.finish(Err(error));
        }
        let is_small = job.bytes <= SMALL_BYTES;
        let key = self.runs.insert(Run::new(job, note, io.now));
        self.runs[key].job.place.store(key.data().as_ffi(), Relaxed);
        // It passes only a large one, so that small ones keep their order and starve nobody.
        let passes = is_small
            && self
                .queue
                .front()
                .and_then(|&first| self.runs.get(first))
                .is_some_and(|first| first.job.bytes > SMALL_BYTES);
        self.enqueue(key, passes);
        self.settle(key, io);
    }

    fn enqueue(&mut self, key: RunKey, first: bool) {
        if !std::mem::replace(&mut self.runs[key].queued, true) {
            if first { self.queue.push_front(key) } else { self.queue.push_back(key) }
        }
    }

    fn check_room(&self, note: &[u8], io: &Io) -> Result<()> {
        if self.notes.has_room_for(note.len(), io.now) {
            Ok(())
        } else {
            Err(Error::NotificationsFull(self.contact.name()))
        }
    }

    fn queue_note(&mut self, note: Vec<u8>, job: Option<Arc<Job>>, io: &mut Io) {
        io.notes_sent += 1;
        self.notes.push(note, job, io.now);
    }

    pub fn notify(&mut self, note: Vec<u8>, io: &mut Io) -> Result<()> {
        self.undelivered.take().map_or(Ok(()), Err)?;
        self.check_room(&note, io).map(|()| self.queue_note(note, None, io))
    }

    /// Ends the run if nothing of it is left.
    #[inline]
    fn settle(&mut self, key: RunKey, io: &mut Io) {
        if self.runs[key].in_flight > 0 || self.runs[key].peek().is_some() {
            return;
        }
        let Some(Run { job, note, failure, started, .. }) = self.runs.remove(key) else { return };
        if let Some((error, _)) = failure {
            return job.finish(Err(error));
        }
        job.contact.meter.record(job.bytes, job.pieces, io.now - started);
        match note {
            Some(note) => self.queue_note(note, Some(job), io),
            None => job.finish(Ok(())),
        }
    }

    /// Posts nothing more of the run, which ends with `error` once it has drained.
    fn fail(&mut self, key: RunKey, error: Error, io: &mut Io) {
        if let Some(run) = self.runs.get_mut(key) {
            run.failure.get_or_insert((error, io.now));
            self.settle(key, io);
        }
    }

    /// Fails the transfers that pass `test` and still move data.
    pub fn fail_runs(&mut self, test: impl Fn(&Job) -> bool, error: &Error, io: &mut Io) {
        let keys: Vec<_> = self
            .runs
            .iter()
            .filter(|(_, run)| run.failure.is_none() && test(&run.job))
            .map(|(key, _)| key)
            .collect();
        keys.into_iter().for_each(|key| self.fail(key, error.clone(), io));
    }

    pub fn cancel(&mut self, job: &Job, error: Error, io: &mut Io) {
        let key = RunKey::from(KeyData::from_ffi(job.place.load(Relaxed)));
        if self.runs.get(key).is_some_and(|run| std::ptr::eq(&*run.job, job)) {
            self.fail(key, error, io);
        } else {
            self.notes.detach(job, error);
        }
    }

    /// Cancels the transfers that pass `test`, even those that only await their notification.
    pub fn cancel_all(&mut self, test: impl Fn(&Job) -> bool, error: &Error, io: &mut Io) {
        self.fail_runs(&test, error, io);
        self.notes.detach_all(test, error);
    }

    /// Ends every transfer at once. The rails have gone, so nothing moves any more.
    pub fn abandon(mut self, error: &Error) {
        self.runs.values().for_each(|run| run.job.finish(Err(error.clone())));
        if self.contact.metadata.active && !self.notes.is_empty() {
            tracing::warn!(
                "peer {:?} has not confirmed {} notifications",
                self.contact.metadata.name,
                self.notes.len()
            );
        }
        self.notes.abandon(error);
    }
}
