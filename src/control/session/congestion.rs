//! Distinguishes a congested tcp path from a dead one.
//!
//! A path is congested if it loses packets and then delivers them. One connection can get nothing
//! through it for many seconds, and a new one would fare no better. So while anything arrives from
//! the peer on any lane, its connections are kept and its transfers wait.
//!
//! A full queue can also drop every large packet and no small one, as a wrong MTU does. So transfers
//! wait too on a path that is only slow: its round trips are long, or its bytes trickle in.

use std::time::{Duration, Instant};

use super::watchdog::FAILOVER_DIVISOR;
use super::{Context, Session};
use crate::rail::LinkStats;
use crate::request::{Clock, Command};
use crate::sys::bits;

/// For this many timeouts a transfer may stand still on a congested or slow path. The path stays
/// marked as such for one timeout longer.
const CONGESTED_TIMEOUTS: u32 = 6;
/// How many heartbeat probes are sent in a timeout, and on how many lanes at most.
const HEARTBEATS_IN_A_TIMEOUT: u32 = 10;
const HEARTBEAT_LANES: usize = 2;
/// A minimum RTT from this up shows a long queue on a new connection.
const QUEUED_MIN_RTT: Duration = Duration::from_millis(5);
/// A smoothed RTT from this up shows one on an older connection. Delayed acks alone give 40 ms.
const QUEUED_RTT: Duration = Duration::from_millis(50);

/// The packet losses of one connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Losses {
    /// The last reading, however many operations have completed since.
    counted: Option<(LinkStats, Instant)>,
    /// Packets were lost in that direction, and nothing has been seen to arrive since.
    outbound: bool,
    inbound: bool,
}

impl Losses {
    pub fn since(opened: Instant) -> Self {
        Self { counted: Some((LinkStats::default(), opened)), ..Self::default() }
    }

    #[inline]
    pub fn are_pending(&self) -> bool {
        self.outbound || self.inbound
    }

    /// Records a reading. Returns whether the connection has recovered from a loss.
    fn take(&mut self, link_stats: LinkStats, Clock { now, timeout, .. }: Clock) -> bool {
        let counted =
            self.counted.replace((link_stats, now)).filter(|(_, at)| now - *at <= timeout);
        let Some((before, _)) = counted else {
            (self.outbound, self.inbound) = (link_stats.is_retransmitting, false);
            return false;
        };
        let has_resent =
            link_stats.is_retransmitting || link_stats.retransmissions != before.retransmissions;
        let arrived = link_stats.bytes.saturating_sub(before.bytes);
        // Small packets also cross a link that drops all large ones. And a loss that is new may
        // have come after the bytes, as when the link was cut.
        let has_recovered = (self.are_pending() && arrived >= LinkStats::PROGRESS_BYTES)
            || ((self.outbound || has_resent) && arrived > 0 && !link_stats.is_retransmitting);
        if has_recovered {
            (self.outbound, self.inbound) = (link_stats.is_retransmitting, false);
        } else {
            self.outbound |= has_resent;
            self.inbound |= link_stats.out_of_order != before.out_of_order;
        }
        has_recovered
    }
}

/// What is known of a lane's path. It outlasts the lane's connection.
#[derive(Clone, Copy, Default)]
pub(super) struct PathState {
    congested_at: Option<Instant>,
    slow_at: Option<Instant>,
    /// When the peer's host last acknowledged or sent something on a quiet or a spare lane.
    pub last_arrival: Option<Instant>,
    /// When a lane was last seen to connect while another had something under way.
    contended_at: Option<Instant>,
    next_heartbeat: Option<Instant>,
}

fn is_recent(at: Option<Instant>, Clock { now, timeout, .. }: Clock) -> bool {
    at.is_some_and(|at| now - at < (CONGESTED_TIMEOUTS + 1) * timeout)
}

impl Session {
    fn update_path(&mut self, lane: usize, update: impl Fn(&mut PathState)) {
        let path = self.peer_info.lanes.get(lane).map_or(0, |lane| lane.path);
        bits::members(path).for_each(|lane| update(&mut self.lanes.states[lane].path));
    }

    pub(super) fn on_path_alive(&mut self, lane: usize, now: Instant) {
        self.update_path(lane, |path| path.last_arrival = Some(now));
    }

    /// An operation has completed on a lane that had lost packets.
    #[cold]
    pub(super) fn on_recovered(&mut self, lane: usize, now: Instant) {
        let losses = &mut self.lanes.states[lane].losses;
        (losses.outbound, losses.inbound) = (false, false);
        self.update_path(lane, |path| path.congested_at = Some(now));
    }

    /// Updates the path from a quiet lane's reading. `has_progressed` means that more than probes
    /// arrived.
    pub(super) fn judge_path(
        &mut self,
        lane: usize,
        link_stats: LinkStats,
        has_progressed: bool,
        clock: Clock,
    ) {
        if has_progressed || link_stats.min_rtt >= QUEUED_MIN_RTT || link_stats.rtt >= QUEUED_RTT {
            self.update_path(lane, |path| path.slow_at = Some(clock.now));
        }
        let is_handshake = !self.lanes.is_up(lane);
        if !self.lanes.states[lane].losses.take(link_stats, clock) {
            return;
        }
        self.update_path(lane, |path| path.congested_at = Some(clock.now));
        // The probe has only now reached the peer, so its silence so far does not count.
        if is_handshake
            && self.liveness.restart_silence(clock.now, CONGESTED_TIMEOUTS * clock.timeout)
        {
            self.lanes.restart_quiet(lane, clock.now);
        }
    }

    pub(super) fn is_congested(&self, lane: usize, clock: Clock) -> bool {
        is_recent(self.lanes.states[lane].path.congested_at, clock)
    }

    fn is_slow(&self, lane: usize, clock: Clock) -> bool {
        self.is_congested(lane, clock) || is_recent(self.lanes.states[lane].path.slow_at, clock)
    }

    /// How long a transfer may go without progress while the peer answers.
    pub(super) fn stall_limit(&self, clock: Clock) -> Duration {
        let is_slow = (0..self.lanes.states.len()).any(|lane| self.is_slow(lane, clock));
        clock.timeout * if is_slow { CONGESTED_TIMEOUTS } else { 1 }
    }

    /// Notes whether `lane`, which is connecting, shares its path with a lane that is up and busy.
    pub(super) fn note_contention(&mut self, lane: usize, now: Instant) {
        if self.peer_info.lanes[lane].path & self.lanes.up() & !self.spare_lanes(lane) != 0 {
            self.update_path(lane, |path| path.contended_at = Some(now));
        }
    }

    /// Whether a lane that is not up may only be queued behind our own data. It then says nothing
    /// of its path, which the busy lane judges.
    pub(super) fn may_be_queued(&self, lane: usize, clock: Clock) -> bool {
        let is_recent = |at| clock.now - at < clock.timeout / FAILOVER_DIVISOR;
        !self.lanes.is_up(lane)
            && self.peer_info.lanes[lane].path & self.lanes.up() != 0
            && self.lanes.states[lane].path.contended_at.is_some_and(is_recent)
    }

    fn spare_lanes(&self, lane: usize) -> u64 {
        let path = bits::members(self.peer_info.lanes[lane].path);
        path.filter(|&other| !self.is_busy(other)).fold(0, |set, other| set | 1 << other)
    }

    /// Whether only a new connection can show that the peer lives, as data waits on every lane.
    pub(super) fn blocks_heartbeats(&self, lane: usize, clock: Clock) -> bool {
        self.lanes.is_up(lane) && self.is_slow(lane, clock) && self.spare_lanes(lane) == 0
    }

    /// Probes the peer on spare lanes of a slow or congested path, since on the busy lane the
    /// answer would wait behind the data. The probe also shows the peer that we are alive.
    pub(super) fn send_heartbeat(&mut self, lane: usize, context: &mut Context) {
        let Clock { now, timeout, .. } = context.clock;
        let next = self.lanes.states[lane].path.next_heartbeat;
        if !self.is_slow(lane, context.clock) || next.is_some_and(|due| now < due) {
            return;
        }
        let due = now + timeout / HEARTBEATS_IN_A_TIMEOUT;
        self.update_path(lane, |path| path.next_heartbeat = Some(due));
        let (path, spare) = (self.peer_info.lanes[lane].path, self.spare_lanes(lane));
        if spare & self.lanes.up() == 0 && path & self.lanes.probing() == 0 {
            bits::members(spare).take(1).for_each(|lane| self.lanes.want(lane));
        }
        for lane in bits::members(spare & self.lanes.up()).take(HEARTBEAT_LANES) {
            let (on, probe) = (self.lanes.states[lane].opening, self.probe(lane));
            self.lanes.command(lane, Command::Reprobe { on, probe }, &mut context.outbox);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading is the bytes, the retransmissions, the packets out of order, and whether a
    /// retransmission is unacknowledged. They come every half second.
    fn recovers(readings: &[(u64, u32, u32, bool)]) -> bool {
        let mut clock = Clock::new(Instant::now(), Default::default(), Duration::from_secs(10));
        let mut losses = Losses::since(clock.now);
        readings.iter().any(|&(bytes, retransmissions, out_of_order, is_retransmitting)| {
            clock.now += Duration::from_millis(500);
            let link_stats = LinkStats {
                bytes,
                retransmissions,
                out_of_order,
                is_retransmitting,
                ..LinkStats::default()
            };
            losses.take(link_stats, clock)
        })
    }

    #[test]
    fn a_loss_and_then_a_delivery_is_congestion() {
        assert!(recovers(&[(9000, 2, 0, true), (9000, 3, 0, true), (9080, 3, 0, false)]));
        assert!(recovers(&[(9000, 0, 5, false), (9080, 0, 5, false), (12_000, 0, 5, false)]));
        assert!(recovers(&[(0, 0, 0, false), (1, 1, 0, false)]));
    }

    #[test]
    fn a_slow_link_is_not_congested() {
        assert!(!recovers(&[(9000, 0, 0, false), (18_000, 0, 0, false)]));
    }

    #[test]
    fn nor_is_a_link_that_was_cut() {
        assert!(!recovers(&[(900, 0, 0, false), (9000, 1, 0, true), (9000, 2, 0, true)]));
        assert!(!recovers(&[(0, 1, 0, true), (0, 2, 0, true)]));
    }

    #[test]
    fn nor_is_one_that_passes_only_small_packets() {
        assert!(!recovers(&[(900, 1, 0, true), (980, 2, 0, true), (1060, 3, 0, true)]));
        assert!(!recovers(&[(900, 0, 1, false), (980, 0, 2, false), (1060, 0, 2, false)]));
        assert!(!recovers(&[(90, 1, 0, true), (170, 2, 0, true)]));
    }
}
