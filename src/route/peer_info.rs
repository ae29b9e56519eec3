//! What we know of a peer before talking to it: the lanes that join our rails to its, and which of
//! them suit two regions.

use std::sync::Arc;

use super::pairing::Lane;
use super::region::Registered;
use crate::error::{Error, Result};
use crate::plan::Operation;
use crate::rail::{RailAttributes, Registration, Role};
use crate::sys::bits::{self, set_of};
use crate::wire::{EngineMetadata, RegionKind, RemoteKey};

/// The lanes that a transfer may take, as bit sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub preferred: u64,
    /// What may be used when all the preferred ones have failed.
    pub allowed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    /// RMA. If `leased`, the initiator first needs the target's lease on the region.
    Direct { leased: bool },
    /// In active messages, since the pieces are small.
    Packed,
    /// In active messages, since no lane can do RMA on the two regions.
    Staged,
    /// By our own GPU, through a mapping of the peer's memory.
    Mapped,
}

impl Mode {
    pub fn uses_messages(self) -> bool {
        matches!(self, Self::Packed | Self::Staged)
    }
}

/// How the pieces between two regions travel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ways {
    pub usual: (Mode, Route),
    pub packed: Route,
    /// Pieces below this size are packed. Zero where packing is not possible.
    pub pack_below: u64,
    pub pack_from_pieces: usize,
    /// A small transfer is packed too. The provider would copy it under its own lock, where a page
    /// that is slow to come in would stop every link of the rail.
    pub packs_small_transfers: bool,
    /// Mapping is tried first, and the other fields are the fallback.
    pub maps: bool,
}

#[derive(Debug)]
pub(crate) struct PeerInfo {
    pub metadata: EngineMetadata,
    pub lanes: Vec<Lane>,
    pub express: u64,
    pub network: u64,
    /// The lanes that lead to the public address of a peer behind NAT.
    pub advertised: u64,
    /// The lanes for messages. A peer on this host is reached by its mailbox, while it has one.
    pub messages: u64,
    /// The network lanes that are used only if the peer loses its mailbox.
    pub reserve: u64,
    /// The lanes for mapped slices, which cost a worker next to nothing and so all go to worker 0.
    pub mapping: Route,
    rails: Arc<[RailAttributes]>,
    /// For each number of streams from one up, the bulk lanes that are then in use.
    tiers: Vec<u64>,
    within_host: u64,
}

impl PeerInfo {
    pub fn new(rails: &Arc<[RailAttributes]>, metadata: EngineMetadata, lanes: Vec<Lane>) -> Self {
        let highest = lanes.iter().map(|lane| lane.rank).max().unwrap_or(0).max(1);
        let tier = |last| set_of(&lanes, |lane| (1..=last).contains(&lane.rank));
        let network = set_of(&lanes, |lane| lane.role.is_network());
        let mapping =
            set_of(&lanes, |lane| lane.role == Role::Host && rails[lane.local].worker == 0);
        let mailboxes = set_of(&lanes, |lane| lane.role == Role::Host);
        Self {
            reserve: set_of(&lanes, |lane| mailboxes != 0 && lane.role == Role::Software),
            mapping: Route { preferred: mapping, allowed: mapping },
            metadata,
            express: set_of(&lanes, |lane| lane.rank == 0),
            network,
            advertised: set_of(&lanes, |lane| lane.way.is_some_and(|way| way.is_advertised)),
            messages: bits::or_else(mailboxes, network),
            rails: rails.clone(),
            tiers: (1..=highest).map(tier).collect(),
            within_host: set_of(&lanes, |lane| !lane.role.is_network()),
            lanes,
        }
    }

    pub fn name(&self) -> String {
        self.metadata.name.clone()
    }

    /// Our end of a lane.
    #[inline]
    pub fn rail(&self, lane: usize) -> &RailAttributes {
        &self.rails[self.lanes[lane].local]
    }

    /// Our end of the route's first lane. All lanes of a route are of one kind.
    #[inline]
    pub fn rail_on(&self, route: Route) -> &RailAttributes {
        self.rail(bits::members(route.allowed).next().unwrap_or(0))
    }

    /// The bulk lanes of all paths, when each uses up to this many streams.
    #[inline]
    pub fn tier(&self, streams: u64) -> u64 {
        self.tiers[streams.clamp(1, self.tiers.len() as u64) as usize - 1]
    }

    /// The lanes of `route` that a small transfer takes while they are all healthy.
    pub fn lanes_for_small(&self, route: Route) -> u64 {
        let tier = if self.express & route.allowed != 0 { self.express } else { self.tier(1) };
        bits::or_else(route.preferred & tier, route.preferred)
    }

    #[inline]
    pub fn lanes_among(&self, set: u64, test: impl Fn(&Lane) -> bool) -> u64 {
        bits::members(set).fold(0, |found, lane| found | u64::from(test(&self.lanes[lane])) << lane)
    }

    fn check_writable(
        &self,
        local: &Registered<Registration>,
        remote: &Registered<RemoteKey>,
        operation: Operation,
    ) -> Result<()> {
        let (action, address) = match operation {
            Operation::Read if local.is_read_only => ("read into our region".into(), local.address),
            Operation::Write if remote.is_read_only => {
                (format!("write to the region of peer {:?}", self.metadata.name), remote.address)
            }
            _ => return Ok(()),
        };
        Err(Error::InvalidArgument(format!(
            "cannot {action} at {address:#x}, which is registered read-only; check the direction, \
             or register that memory as writable too"
        )))
    }

    pub fn ways(
        &self,
        local: &Registered<Registration>,
        remote: &Registered<RemoteKey>,
        operation: Operation,
        unmappable: Option<&String>,
    ) -> Result<Ways> {
        self.check_writable(local, remote, operation)?;
        let has_gpu = local.is_gpu() || remote.is_gpu();
        let direct = !self.reserve
            & set_of(&self.lanes, |lane| {
                lane.rma
                    && bits::has(local.rails, lane.local)
                    && bits::has(remote.rails, lane.remote)
                    && (has_gpu || lane.role != Role::HostGpu)
            });
        let may_stage = local.may_stage() && remote.may_stage();
        let packed = self.route(self.messages, local.near, remote.near);
        let maps = self.mapping.allowed != 0
            && local.may_map()
            && remote.may_map()
            && unmappable.is_none();
        let only = |usual| {
            Ok(Ways {
                usual,
                packed,
                pack_below: 0,
                pack_from_pieces: 0,
                packs_small_transfers: false,
                maps,
            })
        };
        match (direct, unmappable) {
            (0, _) if may_stage => return only((Mode::Staged, packed)),
            (0, _) if maps => return only((Mode::Mapped, self.mapping)),
            (0, Some(reason)) => return Err(Error::StagingForbidden(reason.clone())),
            (0, None) => {
                return Err(Error::StagingForbidden(format!(
                    "no rail to peer {:?} takes both of these regions",
                    self.metadata.name
                )));
            }
            _ => {}
        }
        let route = self.route(direct, local.near, remote.near);
        let RailAttributes { profile, tuning, can_read, role, .. } = self.rail_on(route);
        let sink = if operation == Operation::Write { remote.kind } else { local.kind };
        let goes_by_messages = match operation {
            // A NIC may not write such a region, but the kernel knows which of its pages are writable.
            _ if sink == RegionKind::WriteProtected && role.is_network() && may_stage => true,
            Operation::Read => !can_read,
            // A deregistration can stop a message, whatever the provider.
            Operation::Write => !profile.stops_writes && may_stage,
        };
        if goes_by_messages {
            return only((Mode::Packed, packed));
        }
        Ok(Ways {
            usual: (Mode::Direct { leased: !profile.one_sided }, route),
            packed,
            pack_below: if may_stage { tuning.pack_below as u64 } else { 0 },
            pack_from_pieces: tuning.pack_from_pieces,
            packs_small_transfers: *role == Role::Software && !has_gpu,
            maps,
        })
    }

    /// The lanes of `set` that are the likeliest to work.
    pub fn likeliest(&self, set: u64) -> u64 {
        let best = bits::members(set).map(|lane| self.lanes[lane].path_rank).min();
        self.lanes_among(set, |lane| Some(lane.path_rank) == best)
    }

    /// The route for messages once a peer on this host has lost its mailbox.
    pub fn fallback_route(&self) -> Route {
        self.route(self.network, u64::MAX, u64::MAX)
    }

    /// Prefers, among `usable`, enough paths to use each of the near NICs on both sides.
    fn route(&self, usable: u64, local_near: u64, remote_near: u64) -> Route {
        let allowed = bits::or_else(usable & self.within_host, usable);
        let first = bits::members(allowed).next();
        if first.is_none_or(|lane| allowed & !self.lanes[lane].path == 0) {
            return Route { preferred: allowed, allowed };
        }
        let narrowed =
            |set, test: &dyn Fn(&Lane) -> bool| bits::or_else(self.lanes_among(set, test), set);
        let candidates = self.likeliest(allowed);
        let candidates = narrowed(candidates, &|lane| bits::has(local_near, lane.local));
        let candidates = narrowed(candidates, &|lane| bits::has(remote_near, lane.remote));
        let (mut preferred, mut locals, mut remotes) = (0, 0, 0);
        for index in bits::members(candidates & self.tier(1)) {
            let Lane { local, remote, path, .. } = self.lanes[index];
            if !bits::has(locals, local) || !bits::has(remotes, remote) {
                (preferred, locals, remotes) =
                    (preferred | path & allowed, locals | 1 << local, remotes | 1 << remote);
            }
        }
        Route { preferred: bits::or_else(preferred, candidates), allowed }
    }
}
