//! A *request* is one posting of a job: the bytes that are left of it, and its slices in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use slotmap::{Key, KeyData, SlotMap};
use smallvec::SmallVec;

use super::deferred::Trigger;
use super::leases::LeaseCheck;
use crate::error::Error;
use crate::rail::device::MappedStretch;
use crate::request::{Job, Serial};
use crate::route::{Mode, Route, Stretch};

slotmap::new_key_type! {
    pub(super) struct RequestKey;
}

/// The control plane's record of a slice that it has given to a worker and that has not ended.
#[derive(Clone, Copy)]
pub(super) struct Dealt {
    pub serial: Serial,
    pub lane: usize,
    pub opening: Serial,
    /// The slice's load on its lane: the bytes that the worker copies or posts, so zero if mapped.
    pub bytes: u64,
    pub uses_messages: bool,
}

impl Dealt {
    pub fn new(serial: Serial, lane: usize, opening: Serial, bytes: u64, mode: Mode) -> Self {
        let bytes = if mode == Mode::Mapped { 0 } else { bytes };
        Self { serial, lane, opening, bytes, uses_messages: mode.uses_messages() }
    }
}

pub(super) struct Request {
    pub job: Arc<Job>,
    pub note: Option<Vec<u8>>,
    pub started: Instant,
    /// The first byte that has never been in a slice, and the ranges that have to be sent again.
    next: u64,
    pub replay: Vec<Range<u64>>,
    pub dealt: SmallVec<[Dealt; 1]>,
    pub leases: LeaseCheck,
    /// The error with which the request ends once its slices have drained, and when it failed.
    pub failure: Option<(Error, Instant)>,
    /// Why an operation was rejected. That fails the request only if the peer proves alive.
    pub rejection: Option<String>,
    /// The request's last operation failed.
    pub is_failing: bool,
    /// The request last stopped for want of a lane or a lease.
    pub is_blocked: bool,
    pub trigger: Option<Trigger>,
    /// The request's notification must not overtake one that waits for a GPU stream.
    pub follows_note: bool,
    /// A NIC may yet retry an operation that was cut off, so the request cannot end.
    pub has_abandoned_ops: bool,
    /// The target's GPU may yet copy bytes of a write that was cut off, so the request cannot end.
    pub has_copies: bool,
    /// Mapping has failed, so the request uses its fallback mode.
    pub is_unmapped: bool,
    /// The route that replaces those within the host, once the peer's shared memory is lost.
    pub fallback_route: Option<Route>,
    /// A worker has counted the delivery, on the fast path.
    pub is_counted: bool,
    is_waiting: bool,
    /// Since when the request has made no progress. The watchdog sets this.
    pub stuck_since: Option<Instant>,
}

impl Request {
    pub fn new(job: Arc<Job>, note: Option<Vec<u8>>, started: Instant) -> Self {
        let (next, replay, dealt, leases, failure, rejection, stuck_since) = Default::default();
        let [is_failing, is_blocked, has_abandoned_ops, has_copies, is_unmapped, is_waiting] =
            [false; 6];
        Self {
            job,
            note,
            started,
            next,
            replay,
            dealt,
            leases,
            failure,
            rejection,
            is_failing,
            is_blocked,
            has_abandoned_ops,
            has_copies,
            is_unmapped,
            fallback_route: None,
            trigger: None,
            is_counted: false,
            follows_note: false,
            is_waiting,
            stuck_since,
        }
    }

    /// Whether the request waits for a GPU stream, its own or an earlier notification's.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.trigger.is_some() || self.follows_note
    }

    #[inline]
    pub fn has_rest(&self) -> bool {
        self.failure.is_none()
            && (self.next < self.job.bytes || !self.replay.is_empty() || self.is_held())
    }

    /// The bytes from whose start the next slice is cut.
    #[inline]
    pub fn peek(&self) -> Option<(Range<u64>, Stretch)> {
        let start = (self.has_rest() && !self.is_held())
            .then(|| self.replay.last().map_or(self.next, |range| range.start))?;
        let maps = !self.is_unmapped && self.fallback_route.is_none();
        let mut stretch = match self.job.mapped_at(start).filter(|_| maps) {
            Some(MappedStretch { bytes, .. }) => {
                Stretch { end: bytes.end, mode: Mode::Mapped, route: self.job.peer.mapping }
            }
            None => self.job.stretch_at(start),
        };
        if let Some(route) =
            self.fallback_route.filter(|it| it.allowed & stretch.route.allowed == 0)
        {
            (stretch.mode, stretch.route) = (Mode::Staged, route);
        }
        let end = self.replay.last().map_or(stretch.end, |range| range.end.min(stretch.end));
        Some((start..end, stretch))
    }

    /// The range that `peek` returned has been given to workers as far as `end`.
    #[inline]
    pub fn advance(&mut self, end: u64) {
        match self.replay.pop() {
            Some(range) => self.replay.extend(Some(end..range.end).filter(|rest| !rest.is_empty())),
            None => self.next = end,
        }
    }

    /// The lanes that have at least one of the request's slices, and those that have at least two.
    #[inline]
    pub fn lanes_in_use(&self) -> (u64, u64) {
        self.dealt.iter().fold((0, 0), |(once, twice), dealt| {
            (once | 1 << dealt.lane, twice | once & 1 << dealt.lane)
        })
    }
}

#[derive(Default)]
pub(super) struct Requests {
    pub all: SlotMap<RequestKey, Request>,
    /// The total bytes of all requests.
    pub backlog: u128,
    /// The requests to slice next, and those that can go on only when lanes or leases change.
    pub ready: VecDeque<RequestKey>,
    waiting: Vec<RequestKey>,
    /// Lanes or leases have changed, so the waiting requests are tried again.
    pub retry_waiting: bool,
}

impl Requests {
    pub fn insert(&mut self, request: Request) -> RequestKey {
        self.backlog += u128::from(request.job.bytes);
        let key = self.all.insert_with_key(|key| {
            request.job.place.store(key.data().as_ffi(), Relaxed);
            request.job.workers.store(0, Relaxed);
            request
        });
        self.ready.push_back(key);
        key
    }

    pub fn key_of(&self, job: &Job) -> Option<RequestKey> {
        let key = KeyData::from_ffi(job.place.load(Relaxed)).into();
        self.all.get(key).is_some_and(|request| std::ptr::eq(&*request.job, job)).then_some(key)
    }

    #[inline]
    pub fn remove_if_over(&mut self, key: RequestKey) -> Option<Request> {
        self.all.get(key).filter(|request| {
            request.dealt.is_empty()
                && !request.has_rest()
                && !request.has_abandoned_ops
                && !request.has_copies
        })?;
        self.all.remove(key).inspect(|request| self.backlog -= u128::from(request.job.bytes))
    }

    pub fn wait(&mut self, key: RequestKey) {
        if self
            .all
            .get_mut(key)
            .is_some_and(|request| !std::mem::replace(&mut request.is_waiting, true))
        {
            self.waiting.push(key);
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<RequestKey> {
        if std::mem::take(&mut self.retry_waiting) {
            for key in self.waiting.drain(..).rev() {
                self.all.get_mut(key).into_iter().for_each(|request| request.is_waiting = false);
                self.ready.push_front(key);
            }
        }
        self.ready.pop_front()
    }
}
