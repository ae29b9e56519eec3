//! What callers, workers and the control plane share about one peer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use super::job::Job;
use super::meter::Meter;
use super::routes::PublishedRoutes;
use crate::error::Error;
use crate::route::PeerInfo;
use crate::status::{Counters, Latency, TransferCounts};
use crate::sys::sync::lock;
use crate::sys::time::Nanos;
use crate::wire::NoteTag;

/// One of the application's handles to a peer. A peer that is loaded twice has two.
#[derive(Debug)]
pub(crate) struct LoadedPeer {
    pub info: Arc<PeerInfo>,
    pub state: Arc<PeerState>,
    pub is_removed: AtomicBool,
}

impl std::ops::Deref for LoadedPeer {
    type Target = PeerInfo;

    fn deref(&self) -> &PeerInfo {
        &self.info
    }
}

#[derive(Debug)]
pub(crate) struct PeerState {
    pub routes: PublishedRoutes,
    totals: Mutex<Totals>,
    /// The set of tag slots that running requests hold.
    tag_slots: AtomicU32,
}

impl PeerState {
    pub fn new(routes: PublishedRoutes) -> Self {
        Self { routes, totals: Mutex::default(), tag_slots: AtomicU32::new(0) }
    }

    /// The lock is only ever held to add or to read numbers.
    #[inline]
    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        lock(&self.totals)
    }

    /// A tag for one request's notification, if a slot is free.
    pub(super) fn take_tag(&self) -> Option<NoteTag> {
        // Shared by all peers, so that the numbers go on rising if one is removed and added again.
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        let has_room = |taken: u32| (taken.trailing_ones() as usize) < NoteTag::SLOTS;
        let take_lowest = |taken| has_room(taken).then(|| taken | (taken + 1));
        let taken = self.tag_slots.fetch_update(Acquire, Relaxed, take_lowest).ok()?;
        NoteTag::new(taken.trailing_ones() as usize, NUMBERS.fetch_add(1, Relaxed))
    }

    pub(super) fn release_tag(&self, tag: NoteTag) {
        self.tag_slots.fetch_and(!(1 << tag.slot()), Release);
    }
}

/// The sums over the transfers with one peer.
#[derive(Debug, Default)]
pub(crate) struct Totals {
    /// By lane, up to the highest that has been used.
    pub lanes: Vec<Counters>,
    /// Only transfers that have ended are counted here.
    pub transfers: TransferCounts,
    pub latency: Latency,
    pub meter: Meter,
    /// The set of lanes that have delivered on the fast path since the watchdog last cleared it.
    pub fast_lanes: u64,
}

impl Totals {
    #[inline]
    pub fn count(&mut self, lane: usize, counters: &Counters) {
        if self.lanes.len() <= lane {
            self.lanes.resize(lane + 1, Counters::default());
        }
        self.lanes[lane].add(counters);
    }

    #[inline]
    pub fn count_delivery(&mut self, job: &Job, took: Nanos) {
        self.transfers.done += 1;
        self.latency.record(took.0);
        self.meter.record(job.bytes, job.pieces, took.0 as f64 * 1e-9);
    }

    pub fn count_failure(&mut self, error: &Error) {
        match error {
            Error::Cancelled(_) | Error::Closed => self.transfers.cancelled += 1,
            _ => self.transfers.failed += 1,
        }
    }

    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        self.lanes.iter().for_each(|lane| sum.add(lane));
        sum
    }
}
