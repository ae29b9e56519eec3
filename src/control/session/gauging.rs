//! Judges a quiet lane by what the network says: it may be slow, or its packets may be lost.

use std::time::{Duration, Instant};

use super::{Office, Session};
use crate::bits;
use crate::mail::{Command, Opening};
use crate::rail::Gauge;

/// A quiet lane is gauged this many times in a timeout, or more.
const READINGS_IN_A_TIMEOUT: u32 = 20;
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// After this many intervals, a lane whose packets are lost is opened anew.
const UNHEARD_INTERVALS: u32 = 4;

/// Those of a lane, since it fell quiet.
#[derive(Clone, Copy, Default)]
pub(super) struct Readings {
    asked: u32,
    pub last: Option<Gauge>,
}

impl Session {
    pub fn on_gauged(&mut self, opening: Opening, gauge: Gauge, now: Instant) {
        if !self.lanes.is_current(opening) {
            return;
        }
        if gauge.is_acknowledged && self.contact.lanes[opening.lane].way.is_none() {
            self.vigil.acknowledged_at = Some(now);
        }
        let before = self.lanes.states[opening.lane].readings.last.replace(gauge);
        if bits::has(self.lanes.up, opening.lane)
            && before.is_some_and(|before| gauge.bytes >= before.bytes + Gauge::PROGRESS_BYTES)
        {
            self.vigil.on_progress();
            self.lanes.progressed(opening.lane);
        }
    }

    /// Has a lane that is quiet `since` then gauged, if that is due. Says whether it is cut off.
    pub(super) fn gauge(&mut self, lane: usize, since: Instant, office: &mut Office) -> bool {
        let (now, timeout) = (office.clock.now, office.clock.timeout);
        let interval = LONGEST_INTERVAL.min(timeout / READINGS_IN_A_TIMEOUT);
        let state = &mut self.lanes.states[lane];
        let is_unheard = state.readings.last.is_some_and(|gauge| gauge.is_unheard);
        if self.contact.lanes[lane].role.is_network()
            && now - since > interval * (state.readings.asked + 1)
        {
            state.readings.asked += 1;
            let command = Command::Gauge(state.opening);
            self.lanes.command(lane, command, &mut office.outbox);
        }
        let patience = UNHEARD_INTERVALS * interval;
        // On a congested path, one connection can be crowded out by the others for a while.
        let is_moving = |other: usize| {
            let state = &self.lanes.states[other];
            state.slices > 0 && state.quiet_since.is_none_or(|since| now - since < patience)
        };
        is_unheard
            && now - since >= patience
            && (now - since >= timeout / 2
                || !bits::members(self.contact.lanes[lane].path).any(is_moving))
    }
}
