//! The health and the load of the lanes to one peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::congestion::{Losses, PathState};
use super::link_stats::Readings;
use super::requests::Dealt;
use crate::addresses::PathRank;
use crate::control::outbox::Outbox;
use crate::rail::Fault;
use crate::request::{Command, Opening, Payload, Serial};
use crate::route::{PeerInfo, Route};
use crate::sys::bits::{self, or_else};
use crate::wire::{self, Body};

const FIRST_BACKOFF: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Closed,
    /// Open, and its probe has no answer yet.
    Probing,
    Up,
    /// As `Closed` and `Probing`, for a lane that has not been up since it last failed.
    Failed,
    Reprobing,
}

/// What the last attempts say of a lane's path. Each outweighs those before it, until a lane of the
/// path comes up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PathHealth {
    #[default]
    Good,
    /// The path is slow to connect, so that others are tried in parallel.
    Slow,
    Failed,
    /// Failed in this epoch, since there is no route.
    Unreachable,
    /// Failed in this epoch, since nobody is at the address.
    Refused,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LaneState {
    phase: Phase,
    /// The two are the same for all lanes of a path.
    health: PathHealth,
    pub was_path_up: bool,
    /// Some route has preferred the lane.
    pub is_preferred: bool,
    /// The serial of the current opening, or zero while the lane is closed.
    pub opening: Serial,
    /// The load that the lane's worker has been given and has not finished.
    pub bytes: u64,
    pub slices: usize,
    pub message_slices: usize,
    /// Since when the lane has had work and no progress. The watchdog sets this.
    pub quiet_since: Option<Instant>,
    /// Since when the lane's worker has only waited for our own GPU.
    pub waiting_since: Option<Instant>,
    pub readings: Readings,
    pub losses: Losses,
    pub path: PathState,
    retry_at: Option<Instant>,
    backoff: Duration,
}

pub(super) struct Lanes {
    peer_info: Arc<PeerInfo>,
    pub epoch: u64,
    pub states: Vec<LaneState>,
    /// The set of lanes to open at the end of this `drive`.
    wanted: u64,
    /// Since when all the paths that decide whether the peer is gone have refused.
    pub refused_since: Option<Instant>,
    /// The network route to a peer on this host that has lost its mailbox.
    pub fallback_route: Option<Route>,
    /// The lane for leases and notifications. It stays the same throughout an epoch.
    pub control: Option<usize>,
    /// Closed openings that had work, and have yet to report `Closed`. No lane opens until they have.
    draining: Vec<Serial>,
    /// The latest fault among the likeliest paths. Its reason names the path.
    pub last_fault: Option<(PathRank, Fault)>,
}

impl Lanes {
    pub fn new(peer_info: Arc<PeerInfo>, epoch: u64) -> Self {
        let (refused_since, fallback_route, control, draining, last_fault) = Default::default();
        let states = vec![LaneState::default(); peer_info.lanes.len()];
        Self {
            peer_info,
            epoch,
            states,
            wanted: 0,
            refused_since,
            fallback_route,
            control,
            draining,
            last_fault,
        }
    }

    /// The set of lanes that pass `test`.
    #[inline]
    pub fn all_where(&self, test: impl Fn(&LaneState) -> bool) -> u64 {
        bits::set_of(&self.states, test)
    }

    pub fn is_up(&self, lane: usize) -> bool {
        self.states[lane].phase == Phase::Up
    }

    pub fn is_probing(&self, lane: usize) -> bool {
        self.states
            .get(lane)
            .is_some_and(|it| matches!(it.phase, Phase::Probing | Phase::Reprobing))
    }

    pub fn up(&self) -> u64 {
        self.all_where(|it| it.phase == Phase::Up)
    }

    pub fn probing(&self) -> u64 {
        self.all_where(|it| matches!(it.phase, Phase::Probing | Phase::Reprobing))
    }

    /// The lanes that are probing or up.
    pub fn opened(&self) -> u64 {
        self.all_where(|it| it.opening != 0)
    }

    /// The lanes that are up, on a path with no recent fault.
    pub fn healthy(&self) -> u64 {
        self.all_where(|it| it.phase == Phase::Up && it.health == PathHealth::Good)
    }

    /// The lanes whose path has ever been up.
    pub fn proven(&self) -> u64 {
        self.all_where(|it| it.was_path_up)
    }

    /// The lanes whose path has this health, or a worse one.
    pub fn no_better_than(&self, health: PathHealth) -> u64 {
        self.all_where(|it| it.health >= health)
    }

    pub fn degrade_path(&mut self, lane: usize, health: PathHealth) {
        for other in bits::members(self.peer_info.lanes[lane].path) {
            self.states[other].health = self.states[other].health.max(health);
        }
    }

    /// The lanes for work on `route`, within `tier` if that has healthy ones. They may not be up
    /// yet. They are marked to be opened, as are the preferred lanes that have failed.
    #[inline]
    pub fn choose(&mut self, route: Route, tier: u64) -> u64 {
        let (mut good, mut has_failed) = (0, 0);
        for lane in bits::members(route.allowed | route.preferred) {
            let state = &mut self.states[lane];
            good |= u64::from(state.health == PathHealth::Good) << lane;
            has_failed |=
                u64::from(matches!(state.phase, Phase::Failed | Phase::Reprobing)) << lane;
            state.is_preferred |= bits::has(route.preferred, lane);
        }
        let paths = or_else(route.preferred & good, route.allowed);
        let chosen = or_else(paths & tier & !has_failed, paths);
        self.wanted |= chosen | route.preferred & tier;
        chosen
    }

    pub fn choose_control(&mut self) -> Option<usize> {
        if self.control.is_none() {
            // One path is enough, and one that is on its way up will do.
            let allowed =
                self.fallback_route.map_or(self.peer_info.messages, |route| route.allowed);
            let coming =
                allowed & (self.opened() | self.wanted) & !self.no_better_than(PathHealth::Failed);
            let first =
                bits::members(or_else(allowed & self.up(), or_else(coming, allowed))).next()?;
            let route = Route { preferred: self.peer_info.lanes[first].path, allowed };
            let chosen = self.choose(route, or_else(self.peer_info.express, u64::MAX));
            self.control = bits::members(chosen & self.up()).next();
        }
        self.control
    }

    pub fn want(&mut self, lane: usize) {
        self.wanted |= 1 << lane;
    }

    /// The wanted lanes that are closed and have waited out their backoff.
    #[inline]
    pub fn take_due(&mut self, now: Instant) -> u64 {
        let wanted = std::mem::take(&mut self.wanted);
        let is_due = |&lane: &usize| {
            let LaneState { opening, retry_at, .. } = &self.states[lane];
            *opening == 0 && self.draining.is_empty() && retry_at.is_none_or(|at| now >= at)
        };
        bits::members(wanted).filter(is_due).fold(0, |set, lane| set | 1 << lane)
    }

    #[inline]
    pub fn command(&self, lane: usize, command: Command, out: &mut Outbox) {
        out.command(self.peer_info.rail(lane).worker, command);
    }

    pub fn open(&mut self, lane: usize, now: Instant, out: &mut Outbox) {
        let opening =
            Opening { peer: self.peer_info.metadata.instance, lane, serial: out.next_serial() };
        (self.states[lane].opening, self.states[lane].quiet_since) = (opening.serial, None);
        self.states[lane].losses = Losses::since(now);
        let phase = &mut self.states[lane].phase;
        *phase = if *phase == Phase::Failed { Phase::Reprobing } else { Phase::Probing };
        self.command(
            lane,
            Command::Open { opening, peer_info: self.peer_info.clone(), epoch: self.epoch },
            out,
        );
    }

    pub fn is_current(&self, opening: Opening) -> bool {
        self.states.get(opening.lane).is_some_and(|state| state.opening == opening.serial)
    }

    pub fn send(&mut self, lane: usize, body: Body, tail: Option<Payload>, out: &mut Outbox) {
        self.command(lane, Command::Send { on: self.states[lane].opening, body, tail }, out);
    }

    pub fn send_list(
        &mut self,
        lane: usize,
        body: impl Fn(u64) -> Body,
        ids: &[u64],
        out: &mut Outbox,
    ) {
        for (first, more) in wire::write_regions(ids) {
            self.send(lane, body(first), Payload::whole(more), out);
        }
    }

    pub fn came_up(&mut self, lane: usize) {
        (self.states[lane].phase, self.states[lane].quiet_since) = (Phase::Up, None);
        for other in bits::members(self.peer_info.lanes[lane].path) {
            (self.states[other].health, self.states[other].was_path_up) = (PathHealth::Good, true);
        }
    }

    #[inline]
    pub fn load(&mut self, dealt: Dealt) {
        let state = &mut self.states[dealt.lane];
        if state.opening == dealt.opening {
            state.bytes += dealt.bytes;
            state.slices += 1;
            state.message_slices += usize::from(dealt.uses_messages);
        }
    }

    #[inline]
    pub fn unload(&mut self, dealt: Dealt) {
        let state = &mut self.states[dealt.lane];
        if state.opening == dealt.opening {
            state.bytes -= dealt.bytes;
            state.slices -= 1;
            state.message_slices -= usize::from(dealt.uses_messages);
        }
    }

    #[inline]
    pub fn progressed(&mut self, lane: usize) {
        (self.states[lane].quiet_since, self.states[lane].backoff) = (None, Duration::ZERO);
    }

    /// As `progressed`, for bytes that moved with no completion. The last reading stays as the
    /// baseline.
    pub fn restart_quiet(&mut self, lane: usize, now: Instant) {
        let state = &mut self.states[lane];
        (state.quiet_since, state.readings.asked, state.backoff) = (Some(now), 0, Duration::ZERO);
    }

    /// Marks the lane as failed, so that work no longer waits for it.
    pub fn mark_failed(&mut self, lane: usize) {
        let state = &mut self.states[lane];
        state.phase = if state.opening == 0 { Phase::Failed } else { Phase::Reprobing };
    }

    pub fn fail(&mut self, lane: usize, now: Instant) {
        let state = &mut self.states[lane];
        state.retry_at = Some(now + state.backoff);
        state.backoff = (2 * state.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.mark_failed(lane);
    }

    /// The lanes must have been closed.
    pub fn start_epoch(&mut self, epoch: u64) {
        (self.epoch, self.refused_since) = (epoch, None);
        self.states.iter_mut().for_each(|it| it.health = it.health.min(PathHealth::Failed));
    }

    /// The lanes must have been closed.
    pub fn forget_failures(&mut self) {
        (self.last_fault, self.fallback_route) = (None, None);
        for state in &mut self.states {
            state.phase = Phase::Closed;
            if state.health >= PathHealth::Failed {
                state.health = PathHealth::Good;
            }
        }
    }

    /// `has_fast_requests` says that the lane may have work of which the control plane knows nothing.
    pub fn close(&mut self, lane: usize, has_fast_requests: bool, out: &mut Outbox) {
        let old = self.states[lane];
        let LaneState {
            opening, health, was_path_up, is_preferred, path, retry_at, backoff, ..
        } = old;
        let phase = if old.phase == Phase::Reprobing { Phase::Failed } else { Phase::Closed };
        self.states[lane] = LaneState {
            phase,
            health,
            was_path_up,
            is_preferred,
            path,
            retry_at,
            backoff,
            ..LaneState::default()
        };
        // The control lane may still hold an acknowledgement.
        if self.control.take_if(|control| *control == lane).is_some()
            || old.slices > 0
            || has_fast_requests
        {
            self.draining.push(opening);
        }
        self.command(lane, Command::Close(opening), out);
    }

    pub fn on_closed(&mut self, opening: Serial) {
        self.draining.retain(|&other| other != opening);
    }

    pub fn is_draining(&self) -> bool {
        !self.draining.is_empty()
    }
}
