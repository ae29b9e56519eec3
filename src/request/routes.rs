//! The lanes to one peer that callers may use without asking the control plane.
//!
//! The control plane is the only writer. To take a lane or a lease away it withdraws everything and
//! starts a new generation. It publishes again only once each request of the old one has ended or
//! has been handed over to it, so a caller never sees a mix of two generations.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::in_flight::InFlightCount;
use super::primitives::{AtomicBool, AtomicU64};
use crate::sys::bits;

#[derive(Debug)]
pub(crate) struct PublishedRoutes {
    /// The requests on the fast path. The count is closed while the routes are withdrawn.
    in_flight: InFlightCount,
    generation: AtomicU64,
    usable: AtomicU64,
    /// For each usable lane, the serial of its opening.
    openings: Box<[AtomicU64]>,
    /// No earlier notification waits, so one on the fast path passes none.
    takes_notes: AtomicBool,
}

/// What a request on the fast path may rely on until it calls `exit`.
pub(crate) struct Admission {
    pub lane: usize,
    pub opening: u64,
    pub generation: u64,
}

impl PublishedRoutes {
    pub fn new(lanes: usize, generation: u64) -> Self {
        Self {
            in_flight: InFlightCount::default(),
            generation: AtomicU64::new(generation),
            usable: AtomicU64::new(0),
            openings: (0..lanes).map(|_| AtomicU64::new(0)).collect(),
            takes_notes: AtomicBool::new(false),
        }
    }

    /// Admits a request to one of `lanes`, if all are usable and fewer than `limit` requests are in
    /// flight. A lone request always gets the same lane, and concurrent ones are spread.
    #[inline]
    pub fn enter(&self, lanes: u64, limit: usize) -> Option<Admission> {
        let ahead = self.in_flight.enter_behind()?;
        // A new generation is read first, so that the lanes of the old one are not seen with it.
        let generation = self.generation.load(Acquire);
        if ahead >= limit || lanes & !self.usable.load(Acquire) != 0 {
            self.exit();
            return None;
        }
        let place = if ahead == 0 { 0 } else { ahead % lanes.count_ones() as usize };
        let lane = bits::members(lanes).nth(place).unwrap_or_default();
        Some(Admission { lane, opening: self.openings[lane].load(Relaxed), generation })
    }

    #[inline]
    pub fn exit(&self) {
        self.in_flight.exit();
    }

    #[inline]
    pub fn takes_notes(&self) -> bool {
        self.takes_notes.load(Relaxed)
    }

    pub fn set_takes_notes(&self, takes_notes: bool) {
        self.takes_notes.store(takes_notes, Relaxed);
    }

    /// Does nothing while requests of an earlier generation are in flight.
    pub fn publish(&self, usable: u64, opening: impl Fn(usize) -> u64) {
        let before = self.usable.load(Relaxed);
        if usable != before && self.in_flight.reopen() {
            bits::members(usable & !before)
                .for_each(|it| self.openings[it].store(opening(it), Relaxed));
            self.usable.store(usable, Release);
        }
    }

    /// `generation` must be one that no routes to this peer have had.
    pub fn withdraw(&self, generation: u64) {
        self.in_flight.close();
        self.usable.store(0, Relaxed);
        self.generation.store(generation, Release);
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.count()
    }

    /// Whether the routes are withdrawn, and requests that used them are still in flight.
    pub fn is_draining(&self) -> bool {
        self.in_flight.is_closed() && !self.in_flight.is_drained()
    }
}
