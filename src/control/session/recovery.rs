//! Bringing lanes up, and what happens when they or the peer fail.

use std::time::Duration;

use super::lanes::PathHealth;
use super::{Context, Session};
use crate::addresses::PathRank;
use crate::error::Error;
use crate::rail::{Cause, Fault};
use crate::request::Opening;
use crate::route::Lane;
use crate::status::Counters;
use crate::sys::bits;
use crate::sys::logging;
use crate::wire::Body;

pub(super) const RELOAD: &str = "once it is back, remove it and load its new metadata";
/// How long unlikely paths get to answer, once the likely ones have refused the connection.
const REFUSAL_GRACE: Duration = Duration::from_millis(300);

impl Session {
    #[inline]
    pub(super) fn open_wanted_lanes(&mut self, context: &mut Context) {
        for lane in bits::members(self.lanes.take_due(context.clock.now)) {
            self.lanes.open(lane, context.clock.now, &mut context.outbox);
            self.lanes.send(lane, self.probe(lane), None, &mut context.outbox);
        }
    }

    pub(super) fn probe(&self, lane: usize) -> Body {
        Body::Probe { lane: lane as u8, abandoned: self.abandoned.map(|it| it.generation) }
    }

    fn describe(&self, lane: usize) -> String {
        let (ours, lane) = (&self.peer_info.rail(lane).name, &self.peer_info.lanes[lane]);
        let theirs =
            lane.way.map_or(format!("rail {}", lane.remote), |way| way.to.ip().to_string());
        format!("{ours} to {theirs} of peer {:?}", self.peer_info.metadata.name)
    }

    pub(super) fn on_lane_up(&mut self, lane: usize, context: &Context) {
        logging::debug!("lane from {} is up", self.describe(lane));
        if self.lanes.fallback_route.is_some() {
            context.warnings.once(
                "peers on this host are now reached through the network, which is slower, since \
                 engines' files have been removed from /dev/shm; if a logout did that, set \
                 RemoveIPC=no in logind.conf"
                    .into(),
            );
        }
        // The first connection on a path is progress. Later ones could follow each other for ever.
        if self.peer_info.lanes[lane].way.is_some() && !self.lanes.states[lane].was_path_up {
            self.discount_wait(lane, context.clock.now, |request| request.is_blocked);
        }
        self.lanes.came_up(lane);
        (self.is_down, self.is_missed) = (false, false);
        self.requests.retry_waiting = true;
    }

    pub fn on_broken(&mut self, opening: Opening, fault: Fault, context: &mut Context) {
        if self.lanes.is_current(opening) {
            self.on_lane_failed(opening.lane, fault, context);
        }
    }

    pub fn on_closed(&mut self, opening: Opening) {
        self.lanes.on_closed(opening.serial);
        self.requests.retry_waiting = true;
    }

    pub(super) fn has_alternative(&self, lane: usize) -> bool {
        let others = self.peer_info.network & !self.peer_info.lanes[lane].path;
        let likely = self.peer_info.lanes_among(others, |lane| lane.path_rank <= PathRank::Routed);
        let alternatives = likely & self.expected() | others & self.lanes.proven();
        bits::has(self.peer_info.network, lane) && alternatives != 0
    }

    /// The lanes whose `PathRank` can be trusted. Behind NAT, a peer may be on another network that
    /// has the same private addresses.
    fn expected(&self) -> u64 {
        if self.peer_info.advertised == 0 { u64::MAX } else { self.lanes.proven() }
    }

    pub(super) fn would_be_missed(&self, lane: usize) -> bool {
        self.lanes.states[lane].is_preferred
            && bits::has(!self.lanes.no_better_than(PathHealth::Failed) & self.expected(), lane)
            && self.peer_info.lanes[lane].path_rank == PathRank::OnLink
    }

    /// Whether a quiet lane is healthy and its peer slow: the peer's NIC acknowledges its datagrams.
    pub(super) fn is_peer_slow(&self, lane: usize) -> bool {
        self.peer_info.lanes[lane].way.is_none()
            && self.lanes.states[lane].readings.last.is_some_and(|it| it.is_acknowledged)
    }

    pub(super) fn report_failover(&mut self, lane: usize, reason: &str) {
        // Expendable notifications also go to peers that have ended, whose lanes fail one by one.
        if !self.has_expendable_notes {
            logging::warn!(
                "lane from {} failed, so the others take over: {reason}",
                self.describe(lane)
            );
        }
        self.count(lane, &Counters { failovers: 1, ..Counters::default() });
    }

    /// Whether the lane has something under way.
    pub(super) fn is_busy(&self, lane: usize) -> bool {
        let awaits_reply = || self.leases.asked > 0 || self.notes.awaits_ack();
        self.lanes.states[lane].slices > 0
            || self.lanes.is_probing(lane)
            || (self.lanes.control == Some(lane) && awaits_reply())
    }

    pub(super) fn on_lane_failed(&mut self, lane: usize, fault: Fault, context: &mut Context) {
        let (Lane { path, path_rank, way, .. }, was_up) =
            (self.peer_info.lanes[lane], self.lanes.is_up(lane));
        let to = way.map(|way| format!(" to {}", way.to.ip())).unwrap_or_default();
        let reason = format!("{}{to}: {}", self.peer_info.rail(lane).name, fault.reason);
        let is_timeout = matches!(fault.cause, Cause::Unreachable | Cause::Aborted);
        if is_timeout && self.may_be_queued(lane, context.clock) {
            logging::debug!("lane from {} did not come up: {}", self.describe(lane), fault.reason);
            self.lanes.fail(lane, context.clock.now);
            self.requests.retry_waiting = true;
            return self.lanes.close(lane, false, &mut context.outbox);
        }
        let is_failover = match was_up {
            true => {
                bits::members(path).any(|lane| self.is_busy(lane)) && fault.cause != Cause::Rejected
            }
            // The path was down from the start, or the peer noticed before we did.
            false => fault.cause == Cause::Unreachable && self.would_be_missed(lane),
        };
        let is_healthy = fault.cause == Cause::Aborted && self.is_peer_slow(lane);
        if is_failover && !is_healthy && self.has_alternative(lane) {
            self.report_failover(lane, &fault.reason);
        } else {
            logging::debug!("lane from {} failed: {}", self.describe(lane), fault.reason);
        }
        self.lanes.fail(lane, context.clock.now);
        self.lanes.degrade_path(lane, PathHealth::Failed);
        let is_likeliest = bits::has(self.lanes.proven() | self.peer_info.advertised, lane);
        let path_rank = match path_rank {
            _ if is_likeliest => PathRank::OnLink,
            PathRank::OnLink if self.peer_info.advertised != 0 => PathRank::Routed,
            path_rank => path_rank,
        };
        if self.lanes.last_fault.as_ref().is_none_or(|(last, _)| path_rank <= *last) {
            self.lanes.last_fault = Some((path_rank, Fault { reason, ..fault }));
        }
        self.requests.retry_waiting = true;
        // The peer's last acknowledgement may wait on another lane. The next probe finds it gone again.
        let may_be_confirmed = self.notes.awaits_ack() && self.lanes.control != Some(lane);
        if fault.cause == Cause::Gone && !may_be_confirmed {
            return self.lose(format!("{}; {RELOAD}", fault.reason), context);
        }
        if fault.cause == Cause::SharedMemoryLost {
            return self.fall_back_to_network(fault.reason, context);
        }
        if was_up || fault.cause == Cause::Gone {
            return self.reset(context);
        }
        self.lanes.close(lane, false, &mut context.outbox);
        match fault.cause {
            Cause::Refused | Cause::Rejected => self.lanes.degrade_path(lane, PathHealth::Refused),
            Cause::Unreachable => self.lanes.degrade_path(lane, PathHealth::Unreachable),
            _ => {}
        }
        self.check_refused_paths(context);
    }

    /// What to add to an error about a tcp peer that has never been reached.
    pub(super) fn nat_hint(&self) -> &'static str {
        let has_addresses = self.peer_info.lanes.iter().any(|lane| lane.way.is_some());
        match self.peer_info.advertised {
            _ if !has_addresses || self.lanes.proven() != 0 => "",
            0 => "; if it is behind NAT, give it its public address in `advertise`",
            _ => "; see that its `advertise` is right, and that its router forwards its port",
        }
    }

    /// Gives the peer up once its host refuses connections. A link that is only down may come back.
    pub(super) fn check_refused_paths(&mut self, context: &mut Context) {
        let (all, now) = (self.peer_info.network, context.clock.now);
        let refused = self.lanes.no_better_than(PathHealth::Refused) & all;
        if refused == 0 || self.lanes.up() != 0 {
            return self.lanes.refused_since = None;
        }
        let proven =
            self.lanes.proven() & self.peer_info.lanes_among(all, |lane| lane.way.is_some());
        let on_link = self.peer_info.lanes_among(all, |lane| lane.path_rank == PathRank::OnLink);
        let all_have_failed = bits::or_else(proven, on_link) & !refused == 0
            && all & !self.lanes.no_better_than(PathHealth::Unreachable) == 0;
        // A host's other addresses may never answer, and behind NAT they may be another host's.
        let decisive =
            bits::or_else(proven, self.peer_info.likeliest(all) | self.peer_info.advertised);
        let has_listen_addresses = self.peer_info.lanes.iter().any(|lane| lane.way.is_some());
        let since = &mut self.lanes.refused_since;
        *since = (has_listen_addresses && decisive & !refused == 0).then(|| since.unwrap_or(now));
        if all_have_failed || since.is_some_and(|since| now - since >= REFUSAL_GRACE) {
            let reason = self.lanes.last_fault.as_ref().map_or("", |(_, fault)| &fault.reason);
            let hint = self.nat_hint();
            let reason = format!("nobody is at its address any more ({reason}); {RELOAD}{hint}");
            self.lose(reason, context);
            self.forget_abandoned(context);
        }
    }

    /// Turns to the network, since a peer on this host can no longer be reached through shared memory.
    fn fall_back_to_network(&mut self, reason: String, context: &mut Context) {
        if self.peer_info.network == 0 {
            let cure = "start both engines anew, or give them a network to fall back on";
            return self.lose(format!("{reason}; {cure}"), context);
        }
        let fallback_route = Some(self.peer_info.fallback_route());
        self.requests.all.values_mut().for_each(|request| request.fallback_route = fallback_route);
        self.lanes.fallback_route = fallback_route;
        self.reset(context);
    }

    /// Closes every lane and starts a new epoch. What was in flight is replayed in it.
    pub fn reset(&mut self, context: &mut Context) {
        self.withdraw_routes(context);
        let has_fast_requests = self.state.routes.is_draining();
        for lane in bits::members(self.lanes.opened()) {
            self.lanes.close(lane, has_fast_requests, &mut context.outbox);
        }
        self.lanes.start_epoch(context.next_epoch());
        self.leases = Default::default();
        self.requests.all.values_mut().for_each(|request| request.leases = Default::default());
        self.requests.retry_waiting = true;
        self.notes.rewind();
        self.liveness.reprobe_timer = None;
    }

    /// Fails all that is under way. Later work starts afresh.
    pub(super) fn lose(&mut self, reason: String, context: &mut Context) {
        self.mark_down(context);
        self.give_up(Error::PeerLost { peer: self.peer_info.name(), reason }, context);
    }

    /// Fails the transfers to a peer that is only slow. Standalone notifications go on waiting.
    pub(super) fn fail_stalled(&mut self, error: Error, context: &mut Context) {
        if self.handles == 0 || !self.notes.has_standalone() {
            return self.give_up(error, context);
        }
        self.fail_requests(|_| true, &error, context);
        self.notes.detach_all(|_| true, &error);
        self.start_afresh(context);
    }

    pub(super) fn give_up(&mut self, error: Error, context: &mut Context) {
        self.fail_requests(|_| true, &error, context);
        if matches!(error, Error::PeerLost { .. }) {
            self.refusals.on_lost(&error);
        }
        self.abandon_notes(error);
        self.start_afresh(context);
    }

    pub(super) fn abandon_notes(&mut self, error: Error) {
        let dropped = self.notes.abandon(&error);
        if dropped > 0 {
            if !self.has_expendable_notes {
                logging::warn!("{dropped} notifications may not have arrived: {error}");
            }
            self.undelivered = Some(error);
        }
    }

    pub fn abandon_expendable_notes(&mut self) {
        if self.has_expendable_notes {
            self.abandon_notes(Error::Closed);
        }
    }

    pub(super) fn start_afresh(&mut self, context: &mut Context) {
        self.reset(context);
        self.lanes.forget_failures();
        self.liveness = Default::default();
    }
}
