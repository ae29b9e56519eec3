//! Uses a quiet lane's link statistics to find out whether it is slow or loses its packets.

use std::time::{Duration, Instant};

use super::requests::Request;
use super::{Context, Session};
use crate::rail::LinkStats;
use crate::request::{Clock, Command, Opening};
use crate::sys::bits;

/// A quiet lane's statistics are read at least this many times in a timeout.
const READINGS_IN_A_TIMEOUT: u32 = 20;
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// After this many intervals, a lane whose packets are lost is opened anew.
const UNACKED_INTERVALS: u32 = 4;
/// The limit on a congested path, and for a new connection, which may wait behind a full queue.
const CONGESTED_INTERVALS: u32 = 10;

/// The readings of a lane's statistics since an operation last completed on it.
#[derive(Clone, Copy, Default)]
pub(super) struct Readings {
    /// How many readings have been asked for since the lane last made progress.
    pub asked: u32,
    pub last: Option<LinkStats>,
    /// When any byte last arrived at either end.
    last_arrival: Option<Instant>,
}

fn interval(timeout: Duration) -> Duration {
    LONGEST_INTERVAL.min(timeout / READINGS_IN_A_TIMEOUT)
}

impl Session {
    pub fn on_link_stats(&mut self, opening: Opening, link_stats: LinkStats, clock: Clock) {
        let (lane, now) = (opening.lane, clock.now);
        if !self.lanes.is_current(opening) {
            return;
        }
        if link_stats.is_acknowledged && self.peer_info.lanes[lane].way.is_none() {
            self.liveness.acknowledged_at = Some(now);
        }
        let before = self.lanes.states[lane].readings.last.replace(link_stats);
        let arrived = before.map_or(0, |before| link_stats.bytes.saturating_sub(before.bytes));
        if arrived > 0 {
            self.lanes.states[lane].readings.last_arrival = Some(now);
            self.on_path_alive(lane, now);
        }
        let has_progressed = self.lanes.is_up(lane) && arrived >= LinkStats::PROGRESS_BYTES;
        self.judge_path(lane, link_stats, has_progressed, clock);
        if has_progressed {
            let holds_leases = self.lanes.control == Some(lane) && self.leases.asked > 0;
            self.discount_wait(lane, now, |request| {
                (holds_leases && request.is_blocked)
                    || request.dealt.iter().any(|dealt| dealt.lane == lane)
            });
            self.liveness.on_progress();
            self.lanes.restart_quiet(lane, now);
        }
    }

    /// A lane has made progress, so its quiet time does not count against the requests that wait
    /// for it.
    pub(super) fn discount_wait(
        &mut self,
        lane: usize,
        now: Instant,
        waits: impl Fn(&Request) -> bool,
    ) {
        let Some(quiet) = self.lanes.states[lane].quiet_since.map(|since| now - since) else {
            return;
        };
        for request in self.requests.all.values_mut().filter(|request| waits(request)) {
            request.stuck_since = request.stuck_since.map(|since| now.min(since + quiet));
        }
    }

    /// Asks for the statistics of a lane that has been quiet `since` then, if a reading is due.
    pub(super) fn request_link_stats(
        &mut self,
        lane: usize,
        since: Instant,
        context: &mut Context,
    ) {
        let Clock { now, timeout, .. } = context.clock;
        let state = &mut self.lanes.states[lane];
        if self.peer_info.lanes[lane].role.is_network()
            && now - since > interval(timeout) * (state.readings.asked + 1)
        {
            state.readings.asked += 1;
            let command = Command::LinkStats(state.opening);
            self.lanes.command(lane, command, &mut context.outbox);
            self.send_heartbeat(lane, context);
        }
    }

    /// Whether the packets of a lane that is quiet `since` then are all being lost.
    pub(super) fn is_cut_off(&self, lane: usize, since: Instant, clock: Clock) -> bool {
        let (Clock { now, timeout, .. }, state) = (clock, &self.lanes.states[lane]);
        let Some(link_stats) = state.readings.last else { return false };
        let is_congested = self.is_congested(lane, clock);
        let intervals = if is_congested || link_stats.bytes == 0 {
            CONGESTED_INTERVALS
        } else {
            UNACKED_INTERVALS
        };
        let time_limit = intervals * interval(timeout);
        let is_silent =
            |arrival: Option<Instant>| now - since.max(arrival.unwrap_or(since)) >= time_limit;
        // One connection can be crowded out by the others for a while.
        let is_moving = |other: usize| {
            let state = &self.lanes.states[other];
            state.slices > 0 && state.quiet_since.is_none_or(|since| now - since < time_limit)
        };
        let is_path_moving = || bits::members(self.peer_info.lanes[lane].path).any(is_moving);
        if is_congested {
            return !link_stats.is_acknowledged
                && is_silent(state.path.last_arrival)
                && !is_path_moving();
        }
        link_stats.is_retransmitting
            && is_silent(state.readings.last_arrival)
            && (now - since >= timeout / 2 || !is_path_moving())
    }
}
