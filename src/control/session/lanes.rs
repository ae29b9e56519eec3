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

#[derive(Clone, Copy, Default)]
pub(super) struct LaneState {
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

/// A lane is closed, then open while it is probed, and then up. The `u64`s but `epoch` are sets of
/// lanes.
pub(super) struct Lanes {
    peer_info: Arc<PeerInfo>,
    pub epoch: u64,
    pub states: Vec<LaneState>,
    pub open: u64,
    pub up: u64,
    /// `failed`: the lane's path has not been up since it last failed. `shaky`: the lane itself has
    /// not.
    pub failed: u64,
    shaky: u64,
    /// Lanes whose path is slow to connect, so that other paths are tried in parallel.
    pub slow: u64,
    /// Lanes whose path has ever been up.
    pub proven: u64,
    /// `wanted`: lanes to open for pending work. `favoured`: lanes that some route has preferred.
    wanted: u64,
    pub favoured: u64,
    /// Lanes whose path's last probe in this epoch was refused, and those where it found no route.
    pub refused: u64,
    pub unreachable: u64,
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
        let [open, up, failed, shaky, wanted, favoured, refused, unreachable] = [0; 8];
        let (states, (control, draining, last_fault)) =
            (vec![LaneState::default(); peer_info.lanes.len()], Default::default());
        Self {
            peer_info,
            epoch,
            states,
            open,
            up,
            failed,
            shaky,
            wanted,
            favoured,
            refused,
            unreachable,
            control,
            draining,
            last_fault,
            slow: 0,
            proven: 0,
            refused_since: None,
            fallback_route: None,
        }
    }

    /// The lanes for work on `route`, within `tier` if that has healthy ones. They may not be up
    /// yet. They are marked to be opened, as are the preferred lanes that have failed.
    #[inline]
    pub fn choose(&mut self, route: Route, tier: u64) -> u64 {
        let paths = or_else(route.preferred & !(self.failed | self.slow), route.allowed);
        let chosen = or_else(paths & tier & !self.shaky, paths);
        self.wanted |= chosen | route.preferred & tier;
        self.favoured |= route.preferred;
        chosen
    }

    pub fn choose_control(&mut self) -> Option<usize> {
        if self.control.is_none() {
            // One path is enough, and one that is on its way up will do.
            let allowed =
                self.fallback_route.map_or(self.peer_info.messages, |route| route.allowed);
            let coming = allowed & (self.open | self.wanted) & !self.failed;
            let first =
                bits::members(or_else(allowed & self.up, or_else(coming, allowed))).next()?;
            let route = Route { preferred: self.peer_info.lanes[first].path, allowed };
            let chosen = self.choose(route, or_else(self.peer_info.express, u64::MAX));
            self.control = bits::members(chosen & self.up).next();
        }
        self.control
    }

    pub fn want(&mut self, lane: usize) {
        self.wanted |= 1 << lane;
    }

    /// The wanted lanes that are closed and have waited out their backoff.
    #[inline]
    pub fn take_due(&mut self, now: Instant) -> u64 {
        let closed = std::mem::take(&mut self.wanted) & !self.open;
        let is_due = |&lane: &usize| {
            self.draining.is_empty() && self.states[lane].retry_at.is_none_or(|at| now >= at)
        };
        bits::members(closed).filter(is_due).fold(0, |set, lane| set | 1 << lane)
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
        self.open |= 1 << lane;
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
        self.states[lane].quiet_since = None;
        self.up |= 1 << lane;
        self.shaky &= !(1 << lane);
        self.proven |= self.peer_info.lanes[lane].path;
        for set in [&mut self.failed, &mut self.slow, &mut self.refused, &mut self.unreachable] {
            *set &= !self.peer_info.lanes[lane].path;
        }
    }

    #[inline]
    pub fn load(&mut self, dealt: Dealt) {
        let state = &mut self.states[dealt.lane];
        state.bytes += dealt.bytes;
        state.slices += 1;
        state.message_slices += usize::from(dealt.uses_messages);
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

    /// Marks the lane and its path as failed, so that work no longer waits for them.
    pub fn mark_failed(&mut self, lane: usize) {
        self.failed |= self.peer_info.lanes[lane].path;
        self.shaky |= 1 << lane;
    }

    pub fn fail(&mut self, lane: usize, now: Instant) {
        let state = &mut self.states[lane];
        state.retry_at = Some(now + state.backoff);
        state.backoff = (2 * state.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.mark_failed(lane);
    }

    pub fn forget_failures(&mut self) {
        (self.failed, self.shaky, self.last_fault, self.fallback_route) = (0, 0, None, None);
    }

    pub fn close(&mut self, lane: usize, out: &mut Outbox) {
        let LaneState { opening, slices, retry_at, backoff, path, .. } = self.states[lane];
        self.states[lane] = LaneState { retry_at, backoff, path, ..LaneState::default() };
        for set in [&mut self.open, &mut self.up] {
            *set &= !(1 << lane);
        }
        // The control lane may still hold an acknowledgement.
        if self.control.take_if(|control| *control == lane).is_some() || slices > 0 {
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
