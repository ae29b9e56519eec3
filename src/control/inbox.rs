//! Notifications that have arrived, and the limit on them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::settings::Overflow;
use crate::status::NotificationCounts;
use crate::sys::logging;
use crate::sys::sync::lock;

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

#[derive(Default)]
struct Waiting {
    /// Each notification with its cost.
    notifications: VecDeque<(Notification, usize)>,
    cost: usize,
    received: u64,
    dropped: u64,
}

/// The received notifications. They are collected without the control plane's lock, so that a
/// client's poll never waits for a burst of copying.
#[derive(Default)]
pub(crate) struct Inbox {
    limit: usize,
    overflow: Overflow,
    /// The cost of the notifications that wait or are still arriving.
    used: AtomicUsize,
    waiting: Mutex<Waiting>,
    has_any: AtomicBool,
    /// A sender has been acknowledged with little room, and needs an update once there is more.
    pub(super) was_short: AtomicBool,
    pub(super) has_made_room: AtomicBool,
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn with_overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// How much more cost the inbox accepts, if need be by dropping older notifications.
    pub fn room(&self) -> usize {
        let droppable = match self.overflow {
            Overflow::Refuse => 0,
            Overflow::DropOldest => lock(&self.waiting).cost,
        };
        (self.limit.saturating_add(droppable))
            .saturating_sub(self.used.load(SeqCst))
            .min(self.limit)
    }

    pub fn counts(&self) -> NotificationCounts {
        let Waiting { notifications, received, dropped, .. } = &*lock(&self.waiting);
        NotificationCounts {
            received: *received,
            waiting: notifications.len() as u64,
            dropped: *dropped,
        }
    }

    #[cold]
    fn drop_oldest(&self) {
        let mut waiting = lock(&self.waiting);
        while self.used.load(SeqCst) > self.limit
            && let Some((_, cost)) = waiting.notifications.pop_front()
        {
            if waiting.dropped == 0 {
                logging::warn!(
                    "nobody collects the notifications, so from now on the oldest are dropped, as \
                     `notification_overflow` asks; `slingrail top` counts them"
                );
            }
            (waiting.cost, waiting.dropped) = (waiting.cost - cost, waiting.dropped + 1);
            self.unreserve(cost);
        }
    }

    pub(super) fn is_short(&self) -> bool {
        self.room() < self.limit / 2 + self.limit.min(crate::wire::MAX_NOTIFICATION_BYTES) / 2
    }

    pub(super) fn reserve(&self, cost: usize) -> bool {
        let fits = cost <= self.room();
        if fits && self.used.fetch_add(cost, SeqCst) + cost > self.limit {
            self.drop_oldest();
        }
        fits
    }

    pub(super) fn unreserve(&self, cost: usize) {
        self.used.fetch_sub(cost, SeqCst);
    }

    pub(super) fn deliver(&self, notification: Notification, cost: usize) {
        let mut waiting = lock(&self.waiting);
        waiting.notifications.push_back((notification, cost));
        (waiting.cost, waiting.received) = (waiting.cost + cost, waiting.received + 1);
        self.has_any.store(true, SeqCst);
    }

    /// Takes all waiting notifications. The flag is set if senders now need an update of the room.
    pub fn collect(&self) -> (Vec<Notification>, bool) {
        if !self.has_any.load(SeqCst) || !self.has_any.swap(false, SeqCst) {
            return (Vec::new(), false);
        }
        let mut waiting = lock(&self.waiting);
        self.unreserve(std::mem::take(&mut waiting.cost));
        let notifications = std::mem::take(&mut waiting.notifications);
        drop(waiting);
        let notifications = notifications.into_iter().map(|(it, _)| it).collect();
        let was_short = self.was_short.swap(false, SeqCst);
        self.has_made_room.fetch_or(was_short, SeqCst);
        (notifications, was_short)
    }
}
