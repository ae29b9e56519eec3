//! Notifications that have arrived, and the limit on them.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::sync::lock;

/// A message from a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The name of the engine that sent it.
    pub sender: String,
    /// The bytes that it sent.
    pub message: Vec<u8>,
}

/// What a note of `len` bytes counts for against the limit. Even an empty one takes memory.
pub(super) fn cost(len: usize) -> usize {
    len + 64
}

/// Collected without the control plane, so that a client's poll never waits for a burst of copying.
#[derive(Default)]
pub(crate) struct Inbox {
    limit: usize,
    /// The cost of those that wait, and of those that are arriving.
    used: AtomicUsize,
    waiting: Mutex<(Vec<Notification>, usize)>,
    has_any: AtomicBool,
    /// A sender has been told that room is short, and should hear when it is not.
    pub(super) was_short: AtomicBool,
    pub(super) has_made_room: AtomicBool,
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.used.load(SeqCst))
    }

    pub(super) fn is_short(&self) -> bool {
        self.room() < self.limit / 2 + self.limit.min(crate::wire::MAX_NOTIFICATION_BYTES) / 2
    }

    pub(super) fn reserve(&self, cost: usize) -> bool {
        let fits = cost <= self.room();
        self.used.fetch_add(if fits { cost } else { 0 }, SeqCst);
        fits
    }

    pub(super) fn unreserve(&self, cost: usize) {
        self.used.fetch_sub(cost, SeqCst);
    }

    pub(super) fn deliver(&self, notification: Notification, cost: usize) {
        let mut waiting = lock(&self.waiting);
        waiting.0.push(notification);
        waiting.1 += cost;
        self.has_any.store(true, SeqCst);
    }

    /// Takes all that wait, and says whether the engine now has senders to tell.
    pub fn collect(&self) -> (Vec<Notification>, bool) {
        if !self.has_any.load(SeqCst) || !self.has_any.swap(false, SeqCst) {
            return (Vec::new(), false);
        }
        let (notifications, cost) = std::mem::take(&mut *lock(&self.waiting));
        self.unreserve(cost);
        let was_short = self.was_short.swap(false, SeqCst);
        self.has_made_room.fetch_or(was_short, SeqCst);
        (notifications, was_short)
    }
}
