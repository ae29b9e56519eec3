//! The notifications on their way to one peer: an ordered stream, sent again from the first that is
//! unconfirmed whenever something may have been lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::request::cost;
use crate::request::{Job, Payload};
use crate::wire::{Ack, Fragment, Nack, Position};

const WINDOW_FRAGMENTS: usize = 32;
/// How long the free room that the peer last reported is trusted.
const ROOM_LIFETIME: Duration = Duration::from_secs(1);
const RETRY_WHEN_FULL: Duration = Duration::from_millis(100);

struct QueuedNote {
    bytes: Arc<Vec<u8>>,
    /// The transfer that ends when this notification is acknowledged.
    job: Option<Arc<Job>>,
    /// The notification never had a transfer, unlike one whose transfer was cancelled.
    is_standalone: bool,
}

pub(super) struct Notes {
    queue: VecDeque<QueuedNote>,
    /// The number of the first notification in the queue.
    first: u64,
    cursor: Position,
    /// Where each unconfirmed fragment ends.
    in_flight: VecDeque<Position>,
    attempt: u32,
    queued_cost: usize,
    standalone_cost: usize,
    limit: usize,
    room: Option<(usize, Instant)>,
    /// When to send again. Set while the peer has no room for the first notification.
    retry_at: Option<Instant>,
}

impl Notes {
    pub fn new(first: u64, limit: usize) -> Self {
        let (queue, in_flight, cursor) =
            (VecDeque::new(), VecDeque::new(), Position { note: first, offset: 0 });
        Self {
            queue,
            first,
            cursor,
            in_flight,
            attempt: 0,
            queued_cost: 0,
            standalone_cost: 0,
            limit,
            room: None,
            retry_at: None,
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether some notification has no transfer that would report its loss.
    pub fn has_standalone(&self) -> bool {
        self.queue.iter().any(|note| note.job.is_none())
    }

    /// The bytes left of the standalone notifications, which shrink with each acknowledged fragment.
    pub fn unconfirmed_bytes(&self) -> usize {
        let next = self.in_flight.front().unwrap_or(&self.cursor);
        let is_begun =
            next.note == self.first && self.queue.front().is_some_and(|it| it.is_standalone);
        self.standalone_cost.saturating_sub(if is_begun { next.offset as usize } else { 0 })
    }

    pub fn awaits_ack(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether sending is paused because the peer is full, so that no reply is expected.
    pub fn is_paused(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|at| now < at)
    }

    pub fn has_room_for(&self, len: usize, now: Instant) -> bool {
        let room = self
            .room
            .filter(|&(_, since)| now - since < ROOM_LIFETIME)
            .map_or(self.limit, |(room, _)| room);
        self.retry_at.is_none() && self.queued_cost + cost(len) <= room
    }

    pub fn push(&mut self, bytes: Vec<u8>, job: Option<Arc<Job>>) {
        let is_standalone = job.is_none();
        self.queued_cost += cost(bytes.len());
        self.standalone_cost += usize::from(is_standalone) * cost(bytes.len());
        let number = self.first + self.queue.len() as u64;
        job.iter().for_each(|job| job.place.store(number, Relaxed));
        self.queue.push_back(QueuedNote { bytes: Arc::new(bytes), job, is_standalone });
    }

    /// A fragment of at most `max_bytes`, which then counts as sent.
    pub fn next_fragment(&mut self, max_bytes: usize, now: Instant) -> Option<(Fragment, Payload)> {
        let held = self.cursor.note - self.first;
        let may_send = match self.retry_at {
            Some(at) => now >= at && self.in_flight.is_empty(),
            None => self.in_flight.len() < WINDOW_FRAGMENTS,
        };
        let bytes = &self.queue.get(held as usize).filter(|_| may_send)?.bytes;
        let start = self.cursor.offset as usize;
        let range = start..bytes.len().min(start + max_bytes);
        let fragment = Fragment {
            at: self.cursor,
            total: bytes.len() as u32,
            held: held as u32,
            attempt: self.attempt,
        };
        self.cursor = fragment.end(range.len());
        self.in_flight.push_back(self.cursor);
        Some((fragment, Payload { note: bytes.clone(), range }))
    }

    pub fn rewind(&mut self) {
        self.cursor = Position { note: self.first, offset: 0 };
        self.in_flight.clear();
        self.attempt = self.attempt.saturating_add(1);
    }

    /// Everything before `next` has arrived.
    pub fn confirm(&mut self, next: Position) {
        while self.in_flight.front().is_some_and(|&end| end <= next) {
            self.in_flight.pop_front();
            self.retry_at = None;
        }
        while self.first < next.note && self.pop(Ok(())) {
            self.retry_at = None;
        }
        self.cursor = self.cursor.max(Position { note: self.first, offset: 0 });
    }

    pub fn on_ack(&mut self, ack: Ack, now: Instant, full: impl Fn() -> Error) {
        self.room = Some((usize::try_from(ack.room).unwrap_or(usize::MAX), now));
        self.confirm(ack.next);
        match ack.nack.filter(|&(_, attempt)| attempt == self.attempt) {
            Some((Nack::Gap, _)) => self.rewind(),
            Some((Nack::Full, _)) => {
                // The peer has accepted none of the queue, so the notifications can be renumbered.
                for note in std::mem::take(&mut self.queue) {
                    match note.job {
                        Some(job) => {
                            self.queued_cost -= cost(note.bytes.len());
                            job.finish(Err(full()));
                        }
                        None => self.queue.push_back(note),
                    }
                }
                self.rewind();
                self.retry_at = (!self.is_empty()).then_some(now + RETRY_WHEN_FULL);
            }
            None if self
                .queue
                .front()
                .is_some_and(|note| cost(note.bytes.len()) as u64 <= ack.room) =>
            {
                self.retry_at = None
            }
            None => {}
        }
    }

    fn pop(&mut self, result: Result<(), Error>) -> bool {
        let Some(note) = self.queue.pop_front() else { return false };
        self.first += 1;
        self.queued_cost -= cost(note.bytes.len());
        self.standalone_cost -= usize::from(note.is_standalone) * cost(note.bytes.len());
        if let Some(job) = note.job {
            job.finish(result);
        }
        true
    }

    /// Ends the transfer, if it only awaits its notification's ack. The notification is still sent.
    pub fn detach(&mut self, job: &Job, error: Error) {
        let place = job.place.load(Relaxed).wrapping_sub(self.first);
        let note = self.queue.get_mut(place as usize);
        if let Some(job) = note.and_then(|note| note.job.take_if(|ours| std::ptr::eq(&**ours, job)))
        {
            job.finish(Err(error));
        }
    }

    /// As `detach`, for all the transfers that pass `test`.
    pub fn detach_all(&mut self, test: impl Fn(&Job) -> bool, error: &Error) {
        let jobs = self.queue.iter_mut().filter_map(|note| note.job.take_if(|job| test(job)));
        jobs.for_each(|job| job.finish(Err(error.clone())));
    }

    /// Drops all notifications. Returns how many had no transfer to report their loss.
    pub fn abandon(&mut self, error: &Error) -> usize {
        let unreported = self.queue.iter().filter(|note| note.job.is_none()).count();
        while !self.is_empty() {
            self.pop(Err(error.clone()));
        }
        self.retry_at = None;
        self.rewind();
        unreported
    }
}
