//! What we know of a peer before talking to it: the lanes that join our rails to its, and which of
//! them suit two regions.

use std::sync::atomic::AtomicBool;

use super::meter::Meter;
use super::region::{LocalRegion, PeerRegion};
use crate::bits::{self, set_of};
use crate::error::{Error, Result};
use crate::fabric::{Tuning, cxi};
use crate::rail::{Reach, Role, Traits};
use crate::wire::EngineMetadata;

/// Leaves room in a word for the two lanes of this host.
const MAX_NETWORK_LANES: usize = 60;

/// One of our rails and one of the peer's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    pub local: usize,
    pub remote: usize,
    pub role: Role,
    pub rma: bool,
    pub one_sided: bool,
    /// Its ends are on different subnets, so it may well lead nowhere.
    pub spare: bool,
    pub max_pieces: usize,
    pub tuning: Tuning,
}

/// Sets of lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Route {
    pub preferred: u64,
    /// What may be used when all the preferred ones have failed.
    pub allowed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// RMA. It is `leased` if the target has to give leave for the region first.
    Direct { leased: bool },
    /// In messages, since the pieces are small.
    Packed,
    /// In messages, since no lane can do RMA on the two regions.
    Staged,
}

/// How the pieces between two regions travel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ways {
    pub usual: (Mode, Route),
    pub packed: Route,
    /// Zero where packing is not possible.
    pub pack_below: u64,
    pub pack_from_pieces: usize,
}

#[derive(Debug)]
pub(crate) struct Contact {
    pub metadata: EngineMetadata,
    pub lanes: Vec<Lane>,
    pub meter: Meter,
    pub removed: AtomicBool,
}

impl Contact {
    /// `reach` tells what one of our rails could carry to one of the peer's.
    pub fn new(
        rails: &[Traits],
        metadata: EngineMetadata,
        reach: impl Fn(usize, usize) -> Reach,
    ) -> Result<Self> {
        let lane = |local: usize, remote: usize| {
            let (ours, theirs) = (&rails[local], &metadata.rails[remote]);
            let reach = if ours.address.provider == theirs.provider {
                reach(local, remote)
            } else {
                Reach::Nothing
            };
            let differs = ours.address.network != theirs.network
                && !ours.address.network.is_empty()
                && !theirs.network.is_empty();
            let message_bytes = ours.tuning.message_bytes.min(theirs.message_bytes as usize);
            let Traits { role, one_sided, max_pieces, .. } = *ours;
            let (rma, tuning) = (reach == Reach::Rma, Tuning { message_bytes, ..ours.tuning });
            // Subnets can be routed; VNIs cannot.
            (reach != Reach::Nothing && !(differs && ours.slingshot)).then_some(Lane {
                local,
                remote,
                role,
                rma,
                one_sided,
                spare: differs,
                max_pieces,
                tuning,
            })
        };
        let (network, same_host): (Vec<_>, Vec<_>) =
            (0..rails.len()).partition(|&rail| rails[rail].role.is_network());
        let mut lanes: Vec<_> = same_host
            .iter()
            .filter_map(|&local| (0..metadata.rails.len()).find_map(|remote| lane(local, remote)))
            .collect();
        if !lanes.iter().any(|lane| lane.role == Role::Host) {
            lanes.clear();
        }
        let theirs = (0..metadata.rails.len()).filter(|&remote| {
            network
                .iter()
                .any(|&local| rails[local].address.provider == metadata.rails[remote].provider)
        });
        let pairs = diagonals(&network, &theirs.collect::<Vec<_>>());
        // On one host, shared memory always beats a network whose bytes the CPU moves.
        let useful = |lane: &Lane| lanes.is_empty() || lane.role == Role::Hardware;
        let mut across: Vec<_> = pairs
            .into_iter()
            .filter_map(|(local, remote)| lane(local, remote))
            .filter(useful)
            .collect();
        across.sort_by_key(|lane| lane.spare);
        lanes.extend(across.into_iter().take(MAX_NETWORK_LANES));
        if lanes.is_empty() {
            return Err(Error::Unreachable {
                peer: metadata.name.clone(),
                reason: why_unreachable(rails, &metadata),
            });
        }
        Ok(Self::with_lanes(metadata, lanes))
    }

    pub fn with_lanes(metadata: EngineMetadata, lanes: Vec<Lane>) -> Self {
        Self { metadata, lanes, meter: Meter::default(), removed: AtomicBool::new(false) }
    }

    pub fn name(&self) -> String {
        self.metadata.name.clone()
    }

    pub fn lanes_where(&self, test: impl Fn(&Lane) -> bool) -> u64 {
        set_of(&self.lanes, test)
    }

    /// The lanes for messages. A peer on this host is never reached otherwise than by its mailbox.
    pub fn message_lanes(&self) -> u64 {
        match self.lanes_where(|lane| lane.role == Role::Host) {
            0 => self.lanes_where(|lane| lane.role.is_network()),
            host => host,
        }
    }

    pub fn ways(&self, local: &LocalRegion, remote: &PeerRegion) -> Result<Ways> {
        let has_gpu = local.is_gpu() || remote.is_gpu();
        let direct = self.lanes_where(|lane| {
            lane.rma
                && bits::has(local.rails, lane.local)
                && bits::has(remote.rails, lane.remote)
                && (has_gpu || lane.role != Role::HostGpu)
        });
        let may_stage = local.may_stage() && remote.may_stage();
        let packed = self.route(self.message_lanes(), local.near, remote.near);
        let route = self.route(direct, local.near, remote.near);
        let Some(lane) = bits::members(route.preferred).next().map(|lane| &self.lanes[lane]) else {
            if !may_stage {
                return Err(Error::StagingForbidden(format!(
                    "no rail to peer {:?} takes both of these regions",
                    self.metadata.name
                )));
            }
            return Ok(Ways {
                usual: (Mode::Staged, packed),
                packed,
                pack_below: 0,
                pack_from_pieces: 0,
            });
        };
        // Packing is the target's work too, which only its progress thread does unasked.
        let pack_below =
            if may_stage && self.metadata.active { lane.tuning.pack_below as u64 } else { 0 };
        let usual = (Mode::Direct { leased: !lane.one_sided }, route);
        Ok(Ways { usual, packed, pack_below, pack_from_pieces: lane.tuning.pack_from_pieces })
    }

    /// Prefers, among `usable`, enough lanes to use each of the near rails on both sides.
    fn route(&self, usable: u64, local_near: u64, remote_near: u64) -> Route {
        let narrowed = |set: u64, test: &dyn Fn(&Lane) -> bool| {
            Some(set & self.lanes_where(test)).filter(|&rest| rest != 0).unwrap_or(set)
        };
        let allowed = narrowed(usable, &|lane| !lane.role.is_network());
        if allowed.count_ones() < 2 {
            return Route { preferred: allowed, allowed };
        }
        let candidates = narrowed(allowed, &|lane| !lane.spare);
        let candidates = narrowed(candidates, &|lane| bits::has(local_near, lane.local));
        let candidates = narrowed(candidates, &|lane| bits::has(remote_near, lane.remote));
        let (mut preferred, mut locals, mut remotes) = (0, 0, 0);
        for index in bits::members(candidates) {
            let Lane { local, remote, .. } = self.lanes[index];
            if !bits::has(locals, local) || !bits::has(remotes, remote) {
                (preferred, locals, remotes) =
                    (preferred | 1 << index, locals | 1 << local, remotes | 1 << remote);
            }
        }
        Route { preferred, allowed }
    }
}

/// Every pair, ordered so that each run of them spreads evenly over both sides.
fn diagonals(ours: &[usize], theirs: &[usize]) -> Vec<(usize, usize)> {
    let (long, short) = (ours.len().max(theirs.len()), ours.len().min(theirs.len()));
    let steps =
        (0..short).flat_map(|offset| (0..long).map(move |step| (step, (step + offset) % short)));
    steps
        .map(|(on_long, on_short)| {
            if ours.len() == long {
                (ours[on_long], theirs[on_short])
            } else {
                (ours[on_short], theirs[on_long])
            }
        })
        .collect()
}

fn why_unreachable(rails: &[Traits], metadata: &EngineMetadata) -> String {
    let alike = |ours: &Traits| {
        metadata.rails.iter().find(|theirs| theirs.provider == ours.address.provider)
    };
    if let Some((ours, theirs)) =
        rails.iter().filter(|ours| ours.slingshot).find_map(|ours| Some((ours, alike(ours)?)))
    {
        return format!(
            "it is on {} and we are on {}; {}",
            theirs.network,
            ours.address.network,
            cxi::OTHER_VNI_CURE
        );
    }
    let list = |mut providers: Vec<&str>| {
        providers.dedup();
        providers.join(", ")
    };
    let ours = list(rails.iter().map(|rail| rail.address.provider.as_str()).collect());
    let theirs = list(metadata.rails.iter().map(|rail| rail.provider.as_str()).collect());
    format!(
        "it has {theirs} and we have {ours}, of which host and shm reach only live peers on this host; give both the same `provider`"
    )
}
