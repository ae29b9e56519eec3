//! Transfers and notifications that wait for the application's GPU streams.
//!
//! Notifications arrive in the order sent, so those that follow a deferred one wait behind it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::runs::RunKey;
use super::{Office, Session};
use crate::control::inbox::cost;
use crate::error::Result;
use crate::route::Contact;
use crate::sys::logging;

/// Names the point in the streams that one transfer or notification waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cue {
    pub peer: u64,
    number: u64,
}

impl Cue {
    pub fn new(contact: &Contact) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        Self { peer: contact.metadata.instance, number: NUMBERS.fetch_add(1, Relaxed) }
    }
}

enum Entry {
    Note(Vec<u8>, Option<Cue>),
    /// A transfer that carries a notification.
    Run(RunKey),
}

/// The first is a notification whose streams have yet to get there.
#[derive(Default)]
pub(super) struct Deferred {
    queue: VecDeque<Entry>,
    /// What its notifications will take of the peer's room.
    pub cost: usize,
}

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn notes(&self) -> usize {
        self.queue.iter().filter(|entry| matches!(entry, Entry::Note(..))).count()
    }

    pub fn push_note(&mut self, note: Vec<u8>, cue: Option<Cue>) {
        self.cost += cost(note.len());
        self.queue.push_back(Entry::Note(note, cue));
    }

    pub fn push_run(&mut self, key: RunKey) {
        self.queue.push_back(Entry::Run(key));
    }
}

impl Session {
    /// Its run may have been cancelled meanwhile.
    pub fn on_cue(&mut self, cue: Cue, result: Result<()>, office: &mut Office) {
        let is_its = |entry: &Entry| matches!(entry, Entry::Note(_, its) if *its == Some(cue));
        if let Some(place) = self.deferred.queue.iter().position(is_its) {
            if let Entry::Note(note, cue) = &mut self.deferred.queue[place] {
                *cue = None;
                if let Err(error) = result {
                    logging::warn!("peer {:?} was not notified: {error}", self.contact.name());
                    self.deferred.cost -= cost(note.len());
                    self.deferred.queue.remove(place);
                    self.undelivered = Some(error);
                }
            }
            self.release_deferred(office);
        } else if let Some((key, run)) = self.runs.all.iter_mut().find(|it| it.1.cue == Some(cue)) {
            run.cue = None;
            match result {
                Ok(()) => self.resume(key, office),
                Err(error) => self.fail(key, error, office),
            }
        }
    }

    fn release_deferred(&mut self, office: &mut Office) {
        while let Some(entry) = self.deferred.queue.pop_front() {
            match entry {
                Entry::Note(_, Some(_)) => return self.deferred.queue.push_front(entry),
                Entry::Note(note, None) => {
                    self.deferred.cost -= cost(note.len());
                    self.queue_note(note, None, office);
                }
                Entry::Run(key) => {
                    self.runs.all.get_mut(key).into_iter().for_each(|run| run.follows_note = false);
                    self.resume(key, office);
                }
            }
        }
    }

    fn resume(&mut self, key: RunKey, office: &mut Office) {
        if let Some(run) = self.runs.all.get_mut(key).filter(|run| !run.is_held()) {
            run.started = office.clock.now;
            run.job.is_deferred.store(false, Relaxed);
            self.runs.ready.push_back(key);
            self.settle(key, office);
        }
    }
}
