//! Checks all of a session's deadlines. The hot paths only clear the timestamps that are set here.

use std::time::{Duration, Instant};

use super::copies::GPU_IS_STUCK;
use super::lanes::PathHealth;
use super::requests::{Request, RequestKey};
use super::{Context, Session};
use crate::error::Error;
use crate::rail::{Cause, Fault, LinkStats};
use crate::request::{Clock, Command};
use crate::route::Lane;
use crate::sys::bits;
use crate::sys::descriptors::EXHAUSTED;

/// How long a failed or cancelled request may take to drain before its peer's links are cut.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
/// The part of the timeout after which a lane is given up, if there is another.
pub(super) const FAILOVER_DIVISOR: u32 = 5;
/// The part of the timeout after which a peer that owes a reply is first probed again.
const REPROBE_DIVISOR: u32 = 10;
/// How long a connection may take before the peer's other addresses are tried beside it.
const HEAD_START: Duration = Duration::from_millis(50);
const UNACKED: &str = "its host acknowledges nothing that we send";
const UNACKED_IN_BULK: &str = "its host has stopped acknowledging, as when a link is down, the MTUs \
                               on the way differ, or a firewall has forgotten the flow";
const WORKER_IS_BLOCKED: &str = "our own worker is blocked in a call; see whether this process waits \
                                 for a page or for its GPU";
const CONGESTED: &str = "the peer answers, but no data gets through a slow or congested network; \
                         lessen its load, check whether the MTUs on the way differ";

#[derive(Default)]
pub(super) struct Liveness {
    /// Since when we have waited without a sign of life.
    silent_since: Option<Instant>,
    /// Since when packet loss has been accepted as the reason for the silence.
    restarted_since: Option<Instant>,
    /// Some lane has made progress since the last check.
    has_progressed: bool,
    /// When the peer's NIC last acknowledged on a datagram lane. Kept here, since a failover resets
    /// lanes.
    pub acknowledged_at: Option<Instant>,
    /// Since when a reply has been awaited, and when to probe next.
    pub reprobe_timer: Option<(Instant, Instant)>,
}

impl Liveness {
    pub fn on_progress(&mut self) {
        (self.silent_since, self.restarted_since, self.has_progressed) = (None, None, true);
    }

    pub fn on_reply(&mut self) {
        (self.silent_since, self.restarted_since, self.reprobe_timer) = (None, None, None);
    }

    /// Restarts the silence timer, unless restarts have gone on for `limit`. Returns whether it did.
    pub fn restart_silence(&mut self, now: Instant, limit: Duration) -> bool {
        let may_restart = now - *self.restarted_since.get_or_insert(now) < limit;
        self.silent_since = self.silent_since.filter(|_| !may_restart);
        may_restart
    }
}

impl Session {
    /// Clears the timers, since the session has nothing to wait for.
    pub fn on_idle(&mut self, context: &mut Context) {
        // The open lanes' probes may be lost, and later work would wait a whole timeout for them.
        if self.lanes.up() == 0 && self.lanes.opened() != 0 {
            self.start_afresh(context);
        }
        self.liveness.on_reply();
        bits::members(self.lanes.opened())
            .for_each(|lane| self.lanes.states[lane].quiet_since = None);
    }

    pub fn watch(&mut self, context: &mut Context) {
        let Clock { now, timeout, .. } = context.clock;
        self.note_fast_progress();
        let owes_ack = !self.notes.is_paused(now)
            && (!self.notes.is_empty() || !self.leases.revoked.is_empty());
        // A request that has failed or is held waits only for our own side.
        let awaits_peer = |request: &Request| request.failure.is_none() && !request.is_held();
        let is_expected = owes_ack || self.requests.all.values().any(awaits_peer);
        self.liveness.silent_since = is_expected.then(|| self.liveness.silent_since.unwrap_or(now));
        let silence = self.liveness.silent_since.map_or(Duration::ZERO, |since| now - since);
        if silence >= timeout {
            return self.lose_to_silence(context);
        }
        self.requests.retry_waiting = true;
        self.watch_abandoned(context);
        self.watch_copies(context);
        self.watch_lanes(silence, context);
        self.check_refused_paths(context);
        self.watch_refusals(context);
        self.reprobe(context);
        let is_overdue = |request: &Request| {
            request.failure.as_ref().is_some_and(|(_, since)| now - *since >= DRAIN_TIMEOUT)
                && request
                    .dealt
                    .iter()
                    .any(|dealt| self.lanes.states[dealt.lane].opening == dealt.opening)
        };
        if self.requests.all.values().any(is_overdue) {
            self.reset(context);
        }
        let limit = self.stall_limit(context.clock);
        for key in self.stuck_requests(now, limit) {
            if silence >= timeout / 2 {
                return self.lose_to_silence(context);
            }
            let reason = match &self.lanes.last_fault {
                _ if self.is_target_busy() => GPU_IS_STUCK.into(),
                _ if limit > timeout => CONGESTED.into(),
                Some((_, fault)) => format!("the peer answers, but {}; check the links", fault.reason),
                None => "the peer answers, but no lane that suits its memory works or has room; check the links".into(),
            };
            let error = Error::Stalled { peer: self.peer_info.name(), timeout: limit, reason };
            self.fail(key, error, context);
        }
    }

    /// A target whose reply was lost ends the epoch, and its `Stale` can be lost too. It answers
    /// any request with `Stale` again, so we probe, ever more rarely, while a reply is awaited.
    fn reprobe(&mut self, context: &mut Context) {
        let control =
            self.lanes.control.filter(|_| self.leases.asked > 0 || self.notes.awaits_ack());
        let with_messages = self.lanes.all_where(|state| state.message_slices > 0);
        let awaited = self.peer_info.network
            & (self.lanes.probing() | with_messages | control.map_or(0, |lane| 1 << lane));
        let (now, time_limit) = (context.clock.now, context.clock.timeout / REPROBE_DIVISOR);
        let reprobe_timer = &mut self.liveness.reprobe_timer;
        *reprobe_timer = (awaited != 0).then(|| reprobe_timer.unwrap_or((now, now + time_limit)));
        let Some((since, _)) = reprobe_timer.filter(|&(_, due)| now >= due) else { return };
        *reprobe_timer = Some((since, now + time_limit.max(now - since)));
        for lane in bits::members(awaited) {
            let (state, probe) = (self.lanes.states[lane], self.probe(lane));
            let command = match state.quiet_since.is_none_or(|since| now - since < time_limit) {
                true => Command::Send { on: state.opening, body: probe, tail: None },
                false => Command::Reprobe { on: state.opening, probe },
            };
            self.lanes.command(lane, command, &mut context.outbox);
        }
    }

    fn lose_to_silence(&mut self, context: &mut Context) {
        let is_blocked =
            |lane| bits::has(context.blocked_workers, self.peer_info.rail(lane).worker);
        if bits::members(self.lanes.opened()).any(is_blocked) {
            let (peer, timeout) = (self.peer_info.name(), context.clock.timeout);
            return self.fail_stalled(
                Error::Stalled { peer, timeout, reason: WORKER_IS_BLOCKED.into() },
                context,
            );
        }
        let fault = self.lanes.last_fault.as_ref().map(|(_, fault)| fault);
        let is_acknowledged = |lane: usize| {
            let last = self.lanes.states[lane].readings.last;
            !self.peer_info.lanes[lane].role.is_network()
                || last.is_some_and(|link_stats| link_stats.is_acknowledged)
        };
        let is_recent = |at| context.clock.now - at < context.clock.timeout / 2;
        let is_host_up = self.liveness.acknowledged_at.is_some_and(is_recent)
            || bits::members(self.lanes.opened()).any(is_acknowledged);
        let last = fault.map(|fault| format!(" ({})", fault.reason)).unwrap_or_default();
        let rest = match fault {
            Some(Fault { cause: Cause::Exhausted, .. }) if !is_host_up => {
                let reason = EXHAUSTED.into();
                return self.give_up(Error::System { action: "reach a peer", reason }, context);
            }
            Some(Fault { cause: Cause::Unreachable, .. })
                if !is_host_up || last.contains(UNACKED_IN_BULK) =>
            {
                format!(
                    "{last}; check that its host is up, and the routes, firewalls and MTUs between"
                )
            }
            _ if is_host_up => {
                let reason = "only its host answers; see whether its process is suspended, stuck or \
                              out of descriptors";
                self.mark_down(context);
                let (peer, timeout) = (self.peer_info.name(), context.clock.timeout);
                return self.fail_stalled(
                    Error::Stalled { peer, timeout, reason: reason.into() },
                    context,
                );
            }
            _ => format!("{last}; check that it runs, and the links with `slingrail selftest`"),
        };
        let (timeout, hint) = (context.clock.timeout, self.nat_hint());
        self.lose(format!("it has been silent for {timeout:?}{rest}{hint}"), context);
    }

    fn watch_lanes(&mut self, silence: Duration, context: &mut Context) {
        let Clock { now, timeout, .. } = context.clock;
        for lane in bits::members(self.lanes.opened()) {
            let is_up = self.lanes.is_up(lane);
            if self.lanes.states[lane].opening == 0 || (is_up && !self.is_busy(lane)) {
                self.lanes.states[lane].quiet_since = None;
                continue;
            }
            let (state, Lane { path, way, .. }) =
                (&mut self.lanes.states[lane], self.peer_info.lanes[lane]);
            if state.quiet_since.is_none() {
                state.readings = Default::default();
            }
            let since = *state.quiet_since.get_or_insert(now);
            if way.is_some() && self.lanes.up() & path == 0 && now - since >= HEAD_START {
                self.lanes.degrade_path(lane, PathHealth::Slow);
            }
            if !is_up {
                self.note_contention(lane, now);
            }
            self.request_link_stats(lane, since, context);
            let (quiet, is_congested) = (now - since, self.is_congested(lane, context.clock));
            let is_suspect =
                !is_congested && quiet >= timeout / FAILOVER_DIVISOR && self.has_alternative(lane);
            let is_overdue = quiet >= if is_congested { 2 * timeout } else { timeout }
                || (quiet.min(silence) >= timeout / 2
                    && self.blocks_heartbeats(lane, context.clock));
            if is_overdue || (is_up && is_suspect) || self.is_cut_off(lane, since, context.clock) {
                let is_on_it =
                    |request: &&mut Request| request.dealt.iter().any(|dealt| dealt.lane == lane);
                self.requests
                    .all
                    .values_mut()
                    .filter(is_on_it)
                    .for_each(|request| _ = request.stuck_since.get_or_insert(since));
                let fault =
                    match self.lanes.states[lane].readings.last.filter(|it| it.is_retransmitting) {
                        Some(LinkStats { bytes: 0, .. }) => Fault::new(Cause::Unreachable, UNACKED),
                        Some(_) => Fault::new(Cause::Unreachable, UNACKED_IN_BULK),
                        None => Fault::new(
                            Cause::Aborted,
                            format!("nothing completed for {:.1?}", now - since),
                        ),
                    };
                self.on_lane_failed(lane, fault, context);
            } else if is_suspect {
                if !self.may_be_queued(lane, context.clock) {
                    self.fail_unanswered_path(lane);
                }
                // The lane stays open, so its probe can still be answered.
                self.lanes.mark_failed(lane);
            }
        }
    }

    fn fail_unanswered_path(&mut self, lane: usize) {
        if self.would_be_missed(lane) && !self.is_peer_slow(lane) {
            self.report_failover(lane, "its probe has no answer");
        }
        self.lanes.degrade_path(lane, PathHealth::Failed);
    }

    /// The requests that have been unable to go on for the whole `limit`, whatever the others did.
    fn stuck_requests(&mut self, now: Instant, limit: Duration) -> Vec<RequestKey> {
        // With no progress at all, no request is merely waiting for its turn. The rail may never
        // have room.
        let stands_still = !std::mem::take(&mut self.liveness.has_progressed);
        let is_stuck = |request: &mut Request| {
            let is_stopped = stands_still
                || request.is_failing
                || (request.is_blocked && request.dealt.is_empty());
            request.stuck_since =
                (is_stopped && !request.is_held()).then(|| request.stuck_since.unwrap_or(now));
            request.failure.is_none()
                && request.stuck_since.is_some_and(|since| now - since >= limit)
        };
        self.requests
            .all
            .iter_mut()
            .filter_map(|(key, request)| is_stuck(request).then_some(key))
            .collect()
    }
}
