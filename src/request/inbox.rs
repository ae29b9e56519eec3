//! Notifications that have arrived, and the limit on them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;

use rustc_hash::FxHashMap;

use crate::settings::Overflow;
use crate::status::NotificationCounts;
use crate::sys::sync::lock;
use crate::sys::{critical, logging};
use crate::wire::{self, NoteTag};

/// How many entries of `costs` stay allocated after a collection.
const KEPT_COSTS: usize = 64;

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
pub(crate) fn cost(len: usize) -> usize {
    len + 64
}

#[derive(Default)]
struct Waiting {
    notifications: VecDeque<Notification>,
    /// The cost of each notification, and their sum.
    costs: VecDeque<usize>,
    cost: usize,
    received: u64,
    dropped: u64,
    /// By sender, the highest tag number that has been delivered in each slot.
    tags: FxHashMap<u64, [u64; NoteTag::SLOTS]>,
    wakers: Vec<Waker>,
}

impl Waiting {
    fn wake_all(&mut self) {
        while let Some(waker) = self.wakers.pop() {
            critical::defer(move || waker.wake());
        }
    }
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
    is_closed: AtomicBool,
    /// A sender has been acknowledged with little room, and needs an update once there is more.
    pub was_short: AtomicBool,
    pub has_made_room: AtomicBool,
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
            && let Some(cost) = waiting.costs.pop_front()
        {
            waiting.notifications.pop_front();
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

    pub fn is_short(&self) -> bool {
        self.room() < self.limit / 2 + self.limit.min(crate::wire::MAX_NOTIFICATION_BYTES) / 2
    }

    pub fn reserve(&self, cost: usize) -> bool {
        let fits = cost <= self.room();
        if fits && self.used.fetch_add(cost, SeqCst) + cost > self.limit {
            self.drop_oldest();
        }
        fits
    }

    pub fn unreserve(&self, cost: usize) {
        self.used.fetch_sub(cost, SeqCst);
    }

    /// Delivers a note for which room has been reserved, unless its tag shows that it has been.
    pub fn deliver(&self, initiator: u64, note: Vec<u8>) {
        let cost = cost(note.len());
        let Some((sender, message, tag)) = wire::decode_note(note) else {
            return self.unreserve(cost);
        };
        let mut waiting = lock(&self.waiting);
        if let Some(tag) = tag {
            let last = &mut waiting.tags.entry(initiator).or_default()[tag.slot()];
            if *last >= tag.number() {
                return self.unreserve(cost);
            }
            *last = tag.number();
        }
        waiting.notifications.push_back(Notification { sender, message });
        waiting.costs.push_back(cost);
        (waiting.cost, waiting.received) = (waiting.cost + cost, waiting.received + 1);
        self.has_any.store(true, SeqCst);
        waiting.wake_all();
    }

    /// Reserves room for a note and delivers it. Returns whether there was room.
    pub fn try_deliver(&self, initiator: u64, note: &[u8]) -> bool {
        let has_room = self.reserve(cost(note.len()));
        if has_room {
            self.deliver(initiator, note.to_vec());
        }
        has_room
    }

    pub fn has_delivered(&self, initiator: u64, tag: NoteTag) -> bool {
        lock(&self.waiting)
            .tags
            .get(&initiator)
            .is_some_and(|last| last[tag.slot()] >= tag.number())
    }

    pub fn forget(&self, initiator: u64) {
        lock(&self.waiting).tags.remove(&initiator);
    }

    /// Has `waker` woken by the next notification. Returns false if one waits, or none can come.
    pub fn wake_on_arrival(&self, waker: &Waker) -> bool {
        // Cloning and dropping a waker run the application's code.
        let mut waker = Some(waker.clone());
        let mut waiting = lock(&self.waiting);
        let waits = waiting.notifications.is_empty() && !self.is_closed();
        let new =
            waker.take_if(|it| waits && !waiting.wakers.iter().any(|other| other.will_wake(it)));
        waiting.wakers.extend(new);
        waits
    }

    /// Returns whether the waker was registered.
    pub fn remove_waker(&self, waker: &Waker) -> bool {
        let removed: Vec<_> =
            lock(&self.waiting).wakers.extract_if(.., |it| it.will_wake(waker)).collect();
        !removed.is_empty()
    }

    /// Ends every wait, since the engine has closed.
    pub fn close(&self) {
        let _section = critical::Section::enter();
        let mut waiting = lock(&self.waiting);
        self.is_closed.store(true, SeqCst);
        waiting.wake_all();
    }

    /// Whether a notification waits, or none can come.
    pub fn is_ready(&self) -> bool {
        self.has_any.load(SeqCst) || self.is_closed()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Takes all waiting notifications. The flag is set if senders now need an update of the room.
    pub fn collect(&self) -> (Vec<Notification>, bool) {
        if !self.has_any.load(SeqCst) || !self.has_any.swap(false, SeqCst) {
            return (Vec::new(), false);
        }
        let mut waiting = lock(&self.waiting);
        self.unreserve(std::mem::take(&mut waiting.cost));
        let notifications = std::mem::take(&mut waiting.notifications).into();
        waiting.costs.clear();
        waiting.costs.shrink_to(KEPT_COSTS);
        drop(waiting);
        let was_short = self.was_short.swap(false, SeqCst);
        self.has_made_room.fetch_or(was_short, SeqCst);
        (notifications, was_short)
    }
}
