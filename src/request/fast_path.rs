//! The fast path: a small request that the caller gives straight to a worker, which finishes it.
//!
//! The control plane learns of such a request only if it meets a fault or takes long. The worker then
//! hands it over, and it goes on like any other. Until then the request is counted in its peer's routes
//! and in its local regions, so whoever takes those away waits for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::job::Job;
use super::messages::{Move, Slice, SliceOwner};
use super::routes::Admission;
use crate::route::{Mode, SizeClass};
use crate::sys::critical;
use crate::sys::time::Nanos;
use crate::wire::{self, MAX_TAGGED_NOTE_BYTES};

/// The express lanes hold at most this many of the largest small transfers.
pub(crate) const EXPRESS_LOAD: u64 = 3;
/// More requests to one peer go through the control plane, which spreads them over more lanes.
const MOST_IN_FLIGHT: u64 = 256;

/// How a job travels on the fast path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FastRoute {
    pub mode: Mode,
    lanes: u64,
    most_in_flight: usize,
}

impl FastRoute {
    pub(super) fn of(job: &Job) -> Option<Self> {
        let (mode, route) = match (&job.mapped[..], &job.stretches[..]) {
            _ if job.size_class != SizeClass::Small => return None,
            ([], [only]) => (only.mode, only.route),
            ([only], _) if only.bytes.end == job.bytes => (Mode::Mapped, job.peer.mapping),
            _ => return None,
        };
        let room = EXPRESS_LOAD * job.peer.rail_on(route).tuning.small_bytes as u64;
        let most_in_flight = (room / job.bytes.max(1)).min(MOST_IN_FLIGHT) as usize;
        let lanes = job.peer.lanes_for_small(route);
        (lanes != 0).then_some(Self { mode, lanes, most_in_flight })
    }
}

/// The state of a request on the fast path, beside its job.
pub(crate) struct FastRequest {
    /// By the real clock.
    pub started: Nanos,
    pub note: Option<Vec<u8>>,
}

impl Job {
    /// Starts a job that has begun, if its routes are published. Takes `note`, and returns the slice
    /// with its worker. With `None`, the job has to go to the control plane.
    #[inline]
    pub fn enter_fast_path(
        self: &Arc<Self>,
        note: &mut Option<Vec<u8>>,
        now: Nanos,
    ) -> Option<(usize, Move)> {
        let (route, routes) = (self.fast_route?, &self.peer.state.routes);
        let Admission { lane, opening, generation } =
            routes.enter(route.lanes, route.most_in_flight)?;
        let entered = self.locals.iter().take_while(|region| region.in_flight.enter()).count();
        let has_leases = route.mode != Mode::Direct { leased: true }
            || self.remotes.iter().all(|region| region.has_lease(self.operation, generation));
        if entered < self.locals.len()
            || !has_leases
            || self.peer.is_removed.load(Relaxed)
            || note.as_mut().is_some_and(|note| !self.tag(note))
        {
            self.locals[..entered].iter().for_each(|region| region.in_flight.exit());
            routes.exit();
            return None;
        }
        let worker = self.peer.rail(lane).worker;
        self.workers.store(1 << worker, Relaxed);
        self.is_deferred.store(false, Relaxed);
        let owner = SliceOwner::Worker(FastRequest { started: now, note: note.take() });
        let slice = Slice { job: self.clone(), bytes: 0..self.bytes, mode: route.mode, owner };
        Some((worker, Move { on: opening, slice }))
    }

    /// Gives the note a tag, if a worker may send it. Returns whether it did.
    fn tag(&self, note: &mut [u8]) -> bool {
        let state = &self.peer.state;
        let may_go = note.len() <= MAX_TAGGED_NOTE_BYTES && state.routes.takes_notes();
        let Some(tag) = may_go.then(|| state.take_tag()).flatten() else { return false };
        wire::tag_note(note, tag);
        self.note_tag.store(tag.to_bits(), Relaxed);
        true
    }

    /// Follows `enter_fast_path` once the control plane has the request.
    #[inline]
    pub fn exit_fast_path(&self) {
        self.locals.iter().for_each(|region| region.in_flight.exit());
        self.peer.state.routes.exit();
    }

    /// Follows `enter_fast_path` once the bytes and the notification have been delivered.
    #[inline(always)]
    pub fn finish_fast_path(self: Arc<Self>) {
        // In this order, a deregistration that has returned leaves no transfer pending.
        self.set_outcome(Ok(()));
        self.exit_fast_path();
        if Arc::strong_count(&self) == 1 {
            critical::defer(move || drop(self));
        }
    }
}
