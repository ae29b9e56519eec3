//! Transfers and notifications that wait for the application's GPU streams.
//!
//! Notifications arrive in the order sent, so those that follow a deferred one wait behind it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::requests::RequestKey;
use super::{Context, Session};
use crate::error::Result;
use crate::request::cost;
use crate::route::PeerInfo;
use crate::sys::logging;

/// Identifies the point in the GPU streams that one transfer or notification waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Trigger {
    pub peer: u64,
    number: u64,
}

impl Trigger {
    pub fn new(peer_info: &PeerInfo) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        Self { peer: peer_info.metadata.instance, number: NUMBERS.fetch_add(1, Relaxed) }
    }
}

enum Entry {
    Note(Vec<u8>, Option<Trigger>),
    /// A transfer that carries a notification.
    Request(RequestKey),
}

/// The notifications that are held back, in order. The first always waits for its trigger.
#[derive(Default)]
pub(super) struct Deferred {
    queue: VecDeque<Entry>,
    /// How much of the peer's inbox the queued notifications will take.
    pub cost: usize,
}

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn notes(&self) -> usize {
        self.queue.iter().filter(|entry| matches!(entry, Entry::Note(..))).count()
    }

    pub fn push_note(&mut self, note: Vec<u8>, trigger: Option<Trigger>) {
        self.cost += cost(note.len());
        self.queue.push_back(Entry::Note(note, trigger));
    }

    pub fn push_request(&mut self, key: RequestKey) {
        self.queue.push_back(Entry::Request(key));
    }
}

impl Session {
    /// Releases what waited for `trigger`. A request may have been cancelled meanwhile.
    pub fn on_trigger(&mut self, trigger: Trigger, result: Result<()>, context: &mut Context) {
        let is_its = |entry: &Entry| matches!(entry, Entry::Note(_, its) if *its == Some(trigger));
        if let Some(place) = self.deferred.queue.iter().position(is_its) {
            if let Entry::Note(note, trigger) = &mut self.deferred.queue[place] {
                *trigger = None;
                if let Err(error) = result {
                    logging::warn!("peer {:?} was not notified: {error}", self.peer_info.name());
                    self.deferred.cost -= cost(note.len());
                    self.deferred.queue.remove(place);
                    self.undelivered = Some(error);
                }
            }
            self.release_deferred(context);
        } else if let Some((key, request)) =
            self.requests.all.iter_mut().find(|it| it.1.trigger == Some(trigger))
        {
            request.trigger = None;
            match result {
                Ok(()) => self.resume(key, context),
                Err(error) => self.fail(key, error, context),
            }
        }
    }

    fn release_deferred(&mut self, context: &mut Context) {
        while let Some(entry) = self.deferred.queue.pop_front() {
            match entry {
                Entry::Note(_, Some(_)) => return self.deferred.queue.push_front(entry),
                Entry::Note(note, None) => {
                    self.deferred.cost -= cost(note.len());
                    self.queue_note(note, None, context);
                }
                Entry::Request(key) => {
                    self.requests
                        .all
                        .get_mut(key)
                        .into_iter()
                        .for_each(|request| request.follows_note = false);
                    self.resume(key, context);
                }
            }
        }
    }

    fn resume(&mut self, key: RequestKey, context: &mut Context) {
        if let Some(request) = self.requests.all.get_mut(key).filter(|request| !request.is_held()) {
            request.started = context.clock.now;
            request.job.is_deferred.store(false, Relaxed);
            self.requests.ready.push_back(key);
            self.settle(key, context);
        }
    }
}
