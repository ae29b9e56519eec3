//! Bringing lanes up, and what happens when they, the peer or a deadline fail.

use std::time::Duration;

use super::Peer;
use super::lanes::Lanes;
use super::run::{Run, Stage};
use crate::bits;
use crate::error::Error;
use crate::plan::Operation;
use crate::protocol::contact::Mode;
use crate::protocol::io::{Io, Port};
use crate::rail::{Cause, Fault};
use crate::wire::Body;

/// How long a failed or cancelled run may take to drain before its peer's links are cut.
const DRAIN_PATIENCE: Duration = Duration::from_millis(100);
/// The part of the timeout after which a lane is given up, if there is another.
const FAILOVER_DIVISOR: u32 = 5;
/// The part of the timeout after which a peer that owes a reply is first asked for a sign.
const REMINDER_DIVISOR: u32 = 10;

impl Peer {
    /// Whether the lane can work without a word from the peer, which may never poll.
    fn needs_no_answer(&self, lane: usize, io: &Io) -> bool {
        !self.contact.metadata.active
            && self.contact.lanes[lane].one_sided
            && !io.unconfirmed.contains(&self.instance())
    }

    /// Says whether any lane has come up.
    pub(super) fn open_wanted_lanes(&mut self, io: &mut Io) -> bool {
        let (up, epoch) = (self.lanes.up, self.epoch);
        if self.stale_operations > 0 || self.lanes.wanted & !up == 0 {
            self.lanes.wanted = 0;
            return false;
        }
        for lane in bits::members(self.lanes.take_due(io.now)) {
            let ends = self.contact.lanes[lane];
            match io.rails[ends.local]
                .open(&self.contact.metadata.rails[ends.remote], self.instance())
            {
                Ok(link) => self.probe(lane, Port { rail: ends.local, link }, io),
                Err(fault) => self.on_lane_failed(lane, fault, io),
            }
            if self.epoch != epoch {
                return false;
            }
        }
        self.lanes.up != up
    }

    fn probe(&mut self, lane: usize, port: Port, io: &mut Io) {
        self.lanes.opened(lane, port);
        // What took one lane down may have taken others, so they then have to carry a probe first.
        if self.needs_no_answer(lane, io) && self.lanes.failed == 0 {
            self.on_lane_up(lane, io);
        } else {
            io.tell(port, self.head(io, Body::Probe { lane: lane as u8 }));
        }
    }

    fn describe(&self, lane: usize, io: &Io) -> String {
        let ends = self.contact.lanes[lane];
        format!(
            "{} to rail {} of peer {:?}",
            io.traits[ends.local].name, ends.remote, self.contact.metadata.name
        )
    }

    pub(super) fn on_lane_up(&mut self, lane: usize, io: &Io) {
        tracing::debug!("lane from {} is up", self.describe(lane, io));
        self.lanes.came_up(lane);
    }

    pub fn on_broken(&mut self, port: Port, fault: Fault, io: &mut Io) {
        if let Some(lane) = self.lanes.lane_of(port) {
            self.on_lane_failed(lane, fault, io);
        }
    }

    fn network_lanes(&self) -> u64 {
        self.contact.lanes_where(|lane| lane.role.is_network())
    }

    fn has_alternative(&self, lane: usize) -> bool {
        self.contact.lanes[lane].role.is_network() && self.network_lanes().count_ones() > 1
    }

    fn would_be_missed(&self, lane: usize) -> bool {
        bits::has(self.lanes.favoured & !self.lanes.failed, lane) && !self.contact.lanes[lane].spare
    }

    fn report_failover(&mut self, lane: usize, reason: &str, io: &mut Io) {
        let ends = self.describe(lane, io);
        tracing::warn!("lane from {ends} failed, so the others take over: {reason}");
        self.counters.failovers += 1;
        io.counters[self.contact.lanes[lane].local].failovers += 1;
    }

    pub(super) fn on_lane_failed(&mut self, lane: usize, fault: Fault, io: &mut Io) {
        let reason =
            format!("{}: {}", io.traits[self.contact.lanes[lane].local].name, fault.reason);
        let was_up = bits::has(self.lanes.up, lane);
        let is_failover = match was_up {
            true => self.is_busy(lane, io) && fault.cause != Cause::Rejected,
            // It was down from the start, or the peer noticed before we did.
            false => fault.cause == Cause::Unreachable && self.would_be_missed(lane),
        };
        if is_failover && self.has_alternative(lane) {
            self.report_failover(lane, &fault.reason, io);
        } else {
            tracing::debug!("lane from {} failed: {}", self.describe(lane, io), fault.reason);
        }
        self.lanes.fail(lane, io.now);
        self.lanes.last_reason = Some(reason.clone());
        if fault.cause == Cause::Gone {
            return self.lose(fault.reason, io);
        }
        if was_up {
            return self.reset(io);
        }
        self.lanes.close(lane).into_iter().for_each(|port| io.close(port));
        match fault.cause {
            Cause::Refused | Cause::Rejected => self.lanes.refused |= 1 << lane,
            Cause::Unreachable => self.lanes.unreachable |= 1 << lane,
            Cause::Gone | Cause::Aborted => {}
        }
        // A link may come back, but a host that says that nobody is there is believed.
        let (all, sure) = (
            self.network_lanes(),
            self.contact.lanes_where(|lane| lane.role.is_network() && !lane.spare),
        );
        let (refused, unreachable) = (self.lanes.refused & all, self.lanes.unreachable);
        if self.lanes.up == 0
            && refused != 0
            && sure & !refused == 0
            && all & !(refused | unreachable) == 0
        {
            self.lose(reason, io);
        }
    }

    /// Closes every link and starts a new epoch. What was in flight is replayed in it.
    pub fn reset(&mut self, io: &mut Io) {
        self.epoch = io.next_epoch();
        for lane in bits::members(self.lanes.open) {
            self.lanes.close(lane).into_iter().for_each(|port| io.close(port));
        }
        (self.lanes.refused, self.lanes.unreachable, self.leases_asked) = (0, 0, 0);
        self.leases.clear();
        self.releasing.clear();
        self.notes.rewind();
        self.reminder = None;
        self.stale_operations = self.operations.len();
        let relayed: Vec<_> = self
            .operations
            .iter()
            .filter(|(_, operation)| operation.stage == Stage::Relayed)
            .map(|(key, operation)| (key, operation.run))
            .collect();
        for (key, run) in relayed {
            if self.runs[run].job.operation == Operation::Write && !self.contact.metadata.active {
                io.unconfirmed.insert(self.instance());
            }
            self.retire(key, false, io);
        }
    }

    /// Fails all that is under way. Later work starts afresh.
    pub(super) fn lose(&mut self, reason: String, io: &mut Io) {
        let error = Error::PeerLost { peer: self.contact.name(), reason };
        self.fail_runs(|_| true, &error, io);
        let dropped = self.notes.abandon(&error);
        if dropped > 0 {
            tracing::warn!("{dropped} notifications may not have arrived: {error}");
            self.undelivered = Some(error);
        }
        self.reset(io);
        (self.lanes.failed, self.lanes.last_reason, self.silent_since) = (0, None, None);
    }

    fn is_busy(&self, lane: usize, io: &Io) -> bool {
        let state = &self.lanes.states[lane];
        // A peer without a progress thread need not answer, but what we send has to leave.
        let is_due =
            || self.contact.metadata.active || state.port.is_some_and(|port| !io.is_quiet(port));
        let awaits_reply = || self.leases_asked > 0 || (self.notes.awaits_receipt() && is_due());
        state.operations > 0 || (self.lanes.control == Some(lane) && awaits_reply())
    }

    /// Forgets how long we have waited, since there is nothing to wait for.
    pub fn rest(&mut self) {
        (self.silent_since, self.reminder) = (None, None);
        self.lanes.states.iter_mut().for_each(|state| state.quiet_since = None);
    }

    /// Keeps every deadline. The paths that run for each operation only clear what this sets.
    pub fn watch(&mut self, io: &mut Io) {
        // A peer without a progress thread takes its notifications whenever it likes.
        let owes_receipt =
            (self.contact.metadata.active || self.handles == 0) && !self.notes.is_paused(io.now);
        let is_expected = !self.runs.is_empty() || owes_receipt;
        self.silent_since = is_expected.then(|| self.silent_since.unwrap_or(io.now));
        let silence = self.silent_since.map_or(Duration::ZERO, |since| io.now - since);
        if silence >= io.timeout {
            return self.lose_to_silence(io);
        }
        self.watch_lanes(io);
        self.remind(io);
        let overdue = |run: &Run| {
            run.failure.as_ref().is_some_and(|(_, since)| io.now - *since >= DRAIN_PATIENCE)
        };
        if self.lanes.open != 0 && self.runs.values().any(overdue) {
            self.reset(io);
        }
        for key in self.stuck_runs(io) {
            if silence >= io.timeout / 2 {
                return self.lose_to_silence(io);
            }
            let reason = self
                .lanes
                .last_reason
                .clone()
                .unwrap_or_else(|| "no lane that suits its memory works or has room".into());
            self.fail(
                key,
                Error::Stalled { peer: self.contact.name(), timeout: io.timeout, reason },
                io,
            );
        }
    }

    /// A target whose reply was lost ends the epoch, and the message that says so can be lost too.
    /// It says so again to any request, so we probe, ever more rarely, while a reply is awaited.
    fn remind(&mut self, io: &mut Io) {
        let Lanes { states, open, up, control, .. } = &self.lanes;
        let control = control.filter(|_| self.leases_asked > 0 || self.notes.awaits_receipt());
        let awaits_reply = |&lane: &usize| {
            self.contact.lanes[lane].role.is_network()
                && (!bits::has(*up, lane) || states[lane].messages > 0 || control == Some(lane))
        };
        let lanes = bits::members(*open).filter(awaits_reply);
        let (now, patience) = (io.now, io.timeout / REMINDER_DIVISOR);
        self.reminder =
            lanes.clone().next().map(|_| self.reminder.unwrap_or((now, now + patience)));
        let Some((since, _)) = self.reminder.filter(|&(_, due)| now >= due) else { return };
        self.reminder = Some((since, now + (now - since)));
        for lane in lanes {
            // On a link that is stuck, it would only tie up a buffer that other peers need.
            let moves = states[lane].quiet_since.is_none_or(|since| now - since < patience);
            if let Some(port) = states[lane].port.filter(|&port| moves || io.is_quiet(port)) {
                io.tell(port, self.head(io, Body::Probe { lane: lane as u8 }));
            }
        }
    }

    fn lose_to_silence(&mut self, io: &mut Io) {
        let last = self
            .lanes
            .last_reason
            .as_ref()
            .map(|reason| format!(" ({reason})"))
            .unwrap_or_default();
        let hint = if self.contact.metadata.active {
            ""
        } else {
            ", and has no progress thread, so it has to poll"
        };
        self.lose(format!("it has been silent for {:?}{last}{hint}", io.timeout), io);
    }

    fn watch_lanes(&mut self, io: &mut Io) {
        for lane in bits::members(self.lanes.open) {
            let (Some(port), is_up) =
                (self.lanes.states[lane].port, bits::has(self.lanes.up, lane))
            else {
                continue;
            };
            if is_up && !self.is_busy(lane, io) {
                self.lanes.states[lane].quiet_since = None;
                continue;
            }
            let since = *self.lanes.states[lane].quiet_since.get_or_insert(io.now);
            let is_suspect =
                self.has_alternative(lane) && io.now - since >= io.timeout / FAILOVER_DIVISOR;
            if !is_up && self.needs_no_answer(lane, io) && io.is_quiet(port) {
                self.on_lane_up(lane, io);
            } else if io.now - since >= io.timeout || (is_up && is_suspect) {
                for operation in self.operations.values().filter(|operation| operation.lane == lane)
                {
                    self.runs[operation.run].stuck_since.get_or_insert(since);
                }
                self.on_lane_failed(
                    lane,
                    Fault::new(
                        Cause::Aborted,
                        format!("nothing completed for {:.1?}", io.now - since),
                    ),
                    io,
                );
            } else if is_suspect {
                if self.contact.metadata.active && self.would_be_missed(lane) {
                    self.report_failover(lane, "its probe has no answer", io);
                }
                // Its probe goes on, but work no longer waits for it.
                self.lanes.failed |= 1 << lane;
            }
        }
    }

    /// The runs that have been unable to go on for the whole timeout, whatever the others did.
    fn stuck_runs(&mut self, io: &Io) -> Vec<super::RunKey> {
        let mut stuck = Vec::new();
        // Then no run is merely waiting for its turn. The rail may have no room for them, for good.
        let completed = self.counters.operations;
        let stands_still = std::mem::replace(&mut self.operations_seen, completed) == completed;
        for (key, run) in self.runs.iter_mut().filter(|(_, run)| run.failure.is_none()) {
            let is_blocked = run.peek().filter(|_| run.is_waiting).is_some_and(|span| {
                let leg = &run.job.legs[span.group as usize];
                let lacks_lease = leg.mode == Mode::Direct { leased: true }
                    && self.leases.get(&run.job.remote(leg).id) != Some(&true);
                leg.route.allowed & self.lanes.up == 0 || lacks_lease
            });
            if !(is_blocked || run.is_failing || (stands_still && run.peek().is_some())) {
                run.stuck_since = None;
            } else if io.now - *run.stuck_since.get_or_insert(io.now) >= io.timeout {
                stuck.push(key);
            }
        }
        stuck
    }
}
