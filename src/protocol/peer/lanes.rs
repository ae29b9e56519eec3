//! The health and the load of the lanes to one peer. It does no I/O.

use std::time::{Duration, Instant};

use crate::bits;
use crate::protocol::contact::Route;
use crate::protocol::io::Port;

const FIRST_BACKOFF: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
pub(super) struct LaneState {
    pub port: Option<Port>,
    /// What is in flight.
    pub bytes: u64,
    pub operations: usize,
    pub messages: usize,
    /// Since when it has had work and no progress. The watchdog sets it.
    pub quiet_since: Option<Instant>,
    retry_at: Option<Instant>,
    backoff: Duration,
}

/// A lane is closed, then open while it is probed, and then up.
#[derive(Default)]
pub(super) struct Lanes {
    pub states: Vec<LaneState>,
    pub open: u64,
    pub up: u64,
    /// Those that have not been up since they last failed.
    pub failed: u64,
    /// Those that some work would use.
    pub wanted: u64,
    /// Those that some work has preferred.
    pub favoured: u64,
    /// Those whose last probe in this epoch was turned away, and those where it found no way.
    pub refused: u64,
    pub unreachable: u64,
    /// The lane for leases and notifications. It stays the same throughout an epoch.
    pub control: Option<usize>,
    pub last_reason: Option<String>,
}

impl Lanes {
    pub fn new(count: usize) -> Self {
        Self { states: vec![LaneState::default(); count], ..Self::default() }
    }

    /// The lanes that work on `route` can use now. Those that it could use are marked as wanted.
    #[inline]
    pub fn usable(&mut self, route: Route) -> u64 {
        let choice = Some(route.preferred & !self.failed)
            .filter(|&healthy| healthy != 0)
            .unwrap_or(route.allowed);
        self.wanted |= route.preferred | choice;
        self.favoured |= route.preferred;
        choice & self.up
    }

    pub fn control(&mut self, allowed: u64) -> Option<(usize, Port)> {
        if self.control.is_none() {
            // One lane is enough, and one that is on its way up will do.
            let first = |set: u64| set & set.wrapping_neg();
            let candidates =
                [allowed & self.up, allowed & (self.open | self.wanted) & !self.failed, allowed];
            let preferred = first(candidates.into_iter().find(|&set| set != 0)?);
            self.control = bits::members(self.usable(Route { preferred, allowed })).next();
        }
        self.control.and_then(|lane| Some((lane, self.states[lane].port?)))
    }

    /// The wanted lanes that are closed and have waited out their backoff.
    pub fn take_due(&mut self, now: Instant) -> u64 {
        let closed = std::mem::take(&mut self.wanted) & !self.open;
        bits::members(closed)
            .filter(|&lane| self.states[lane].retry_at.is_none_or(|at| now >= at))
            .fold(0, |set, lane| set | 1 << lane)
    }

    pub fn opened(&mut self, lane: usize, port: Port) {
        (self.states[lane].port, self.states[lane].quiet_since) = (Some(port), None);
        self.open |= 1 << lane;
    }

    pub fn came_up(&mut self, lane: usize) {
        self.states[lane].quiet_since = None;
        self.up |= 1 << lane;
        for set in [&mut self.failed, &mut self.refused, &mut self.unreachable] {
            *set &= !(1 << lane);
        }
    }

    #[inline]
    pub fn progressed(&mut self, lane: usize) {
        (self.states[lane].quiet_since, self.states[lane].backoff) = (None, Duration::ZERO);
    }

    pub fn fail(&mut self, lane: usize, now: Instant) {
        let state = &mut self.states[lane];
        state.retry_at = Some(now + state.backoff);
        state.backoff = (2 * state.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.failed |= 1 << lane;
    }

    /// Gives the port, which the caller closes.
    pub fn close(&mut self, lane: usize) -> Option<Port> {
        let LaneState { port, retry_at, backoff, .. } = self.states[lane];
        self.states[lane] = LaneState { retry_at, backoff, ..LaneState::default() };
        self.open &= !(1 << lane);
        self.up &= !(1 << lane);
        self.control.take_if(|control| *control == lane);
        port
    }

    pub fn lane_of(&self, port: Port) -> Option<usize> {
        bits::members(self.open).find(|&lane| self.states[lane].port == Some(port))
    }
}
