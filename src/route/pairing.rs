//! Joins our rails to a peer's.
//!
//! A *path* joins one of our NICs to one address of the peer's, and has a *lane* for each stream on it.

use std::collections::BTreeSet;

use crate::addresses::{self, Address, PathRank, Router};
use crate::error::{Error, Result};
use crate::fabric::cxi;
use crate::rail::{RailAttributes, Reach, Role, SocketPath};
use crate::sys::bits::set_of;
use crate::wire::{EngineMetadata, ListenAddress, ListenKind, RailAddress};

/// A set of lanes has to fit in a `u64`.
const MAX_LANES: usize = 64;

/// A local rail paired with one of a peer's rails. Each lane opens its own link to the peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    pub local: usize,
    pub remote: usize,
    /// The set of lanes on the same path, this one included. They fail together.
    pub path: u64,
    /// The order in which a path's bulk lanes are taken into use, from 1. An express lane has 0.
    pub rank: u8,
    pub role: Role,
    pub rma: bool,
    pub path_rank: PathRank,
    pub way: Option<SocketPath>,
    /// The size of the largest message that both ends accept.
    pub message_bytes: usize,
}

/// The rails on one NIC.
struct Streams {
    bulk: Vec<usize>,
    express: Option<usize>,
}

impl Streams {
    fn of<'a>(addresses: impl Iterator<Item = &'a RailAddress>) -> Vec<Self> {
        let rails: Vec<_> = addresses.enumerate().collect();
        let on_one_nic =
            rails.chunk_by(|(_, a), (_, b)| (a.nic, &a.provider) == (b.nic, &b.provider));
        let streams = on_one_nic.map(|rails| {
            let those = |express| rails.iter().filter(move |(_, rail)| rail.express == express);
            Self {
                bulk: those(false).map(|&(index, _)| index).collect(),
                express: those(true).next().map(|&(index, _)| index),
            }
        });
        streams.filter(|streams| !streams.bulk.is_empty()).collect()
    }

    fn first(&self) -> usize {
        self.bulk[0]
    }
}

/// `reach` gives what one of our rails could carry to one of the peer's. `own` is our instance.
pub(crate) fn pair_rails(
    own: u64,
    rails: &[RailAttributes],
    peer: &EngineMetadata,
    reach: impl Fn(usize, &RailAddress) -> Reach,
    route: Router,
) -> Result<Vec<Lane>> {
    let path = |near: &Streams, far: &Streams, way: Option<(&Address, ListenAddress, PathRank)>| {
        let (ours, theirs) = (&rails[near.first()], &peer.rails[far.first()]);
        let reach = (ours.address.provider == theirs.provider)
            .then(|| reach(near.first(), theirs))
            .filter(|&reach| reach != Reach::Nothing)?;
        let networks = [&ours.address.network, &theirs.network];
        let spare = networks[0] != networks[1] && !networks.iter().any(|name| name.is_empty());
        let path_rank = if spare { PathRank::Routed } else { PathRank::OnLink };
        let lane = |local: usize, remote: usize, rank| Lane {
            local,
            remote,
            path: 0,
            rank,
            role: ours.role,
            rma: reach == Reach::Rma,
            path_rank: way.map_or(path_rank, |(.., path_rank)| path_rank),
            way: way.map(|(from, ListenAddress { at, kind }, _)| SocketPath {
                from: from.socket(from.ip, 0),
                to: from.socket(at.ip(), at.port()),
                is_advertised: kind == ListenKind::Advertised,
                needs_mtu_check: ours.address.stack != theirs.stack,
            }),
            message_bytes: ours.tuning.message_bytes.min(peer.rails[remote].message_bytes as usize),
        };
        // Each pair of engines starts on other workers, so that light loads spread at both ends.
        let stream = |streams: &Streams, start: u64, rank: usize| {
            streams.bulk[(start as u16 as usize + rank) % streams.bulk.len()]
        };
        let mut lanes: Vec<_> = (0..near.bulk.len())
            .map(|n| lane(stream(near, peer.instance, n), stream(far, own, n), n as u8 + 1))
            .collect();
        if near.express.or(far.express).is_some() {
            let Lane { local, remote, .. } = lanes[0];
            lanes.insert(1, lane(near.express.unwrap_or(local), far.express.unwrap_or(remote), 0));
        }
        // Subnets can be routed; virtual networks cannot.
        (!(spare && ours.profile.virtual_networks)).then_some(lanes)
    };
    let paths_between = |(near, far): (&Streams, &Streams)| {
        let (ours, theirs) = (&rails[near.first()], &peer.rails[far.first()]);
        let Some(interface) = &ours.interface else { return Vec::from_iter(path(near, far, None)) };
        let is_same_stack = ours.address.stack == theirs.stack;
        let ways =
            addresses::ways(interface, &theirs.listen_addresses, is_same_stack, route).into_iter();
        ways.filter_map(|way| path(near, far, Some(way))).collect()
    };
    let ours = Streams::of(rails.iter().map(|rail| &rail.address));
    let theirs = Streams::of(peer.rails.iter());
    let (network, same_host): (Vec<_>, Vec<_>) =
        ours.iter().partition(|near| rails[near.first()].role.is_network());
    let mut paths: Vec<_> = same_host
        .iter()
        .filter_map(|near| theirs.iter().find_map(|far| path(near, far, None)))
        .collect();
    if !paths.iter().any(|lanes| lanes[0].role == Role::Host) {
        paths.clear();
    }
    let has_provider = |far: &&Streams| {
        let provider = &peer.rails[far.first()].provider;
        network.iter().any(|near| rails[near.first()].address.provider == *provider)
    };
    let pairs = diagonals(&network, &theirs.iter().filter(has_provider).collect::<Vec<_>>());
    let mut across: Vec<_> = pairs.into_iter().flat_map(paths_between).collect();
    across.sort_by_key(|lanes| lanes[0].path_rank);
    // On one host, a software network is only a fallback for lost shared memory, so one path will do.
    if !paths.is_empty() && across.first().is_some_and(|lanes| lanes[0].role == Role::Software) {
        across.truncate(1);
    }
    // With no other path to take, one that carries only small packets is better than none.
    if let [only] = &mut across[..] {
        only.iter_mut().flat_map(|lane| &mut lane.way).for_each(|way| way.needs_mtu_check = false);
    }
    paths.extend(across);
    if paths.is_empty() {
        let reason = why_unreachable(rails, peer);
        return Err(Error::Unreachable { peer: peer.name.clone(), reason });
    }
    Ok(interleave(paths))
}

/// Keeps as many lanes as fit, preferring the best paths' streams to the least likely spare paths.
fn interleave(paths: Vec<Vec<Lane>>) -> Vec<Lane> {
    let mut lanes: Vec<_> = (paths.into_iter().enumerate())
        .flat_map(|(path, lanes)| lanes.into_iter().map(move |lane| (path, lane)))
        .collect();
    lanes.sort_by_key(|(path, lane)| (lane.rank != 1 || *path >= MAX_LANES / 2, *path));
    lanes.truncate(MAX_LANES);
    let with_path =
        |&(path, lane)| Lane { path: set_of(&lanes, |&(other, _)| other == path), ..lane };
    lanes.iter().map(with_path).collect()
}

/// Every pair, ordered so that consecutive pairs spread evenly over both sides.
fn diagonals<T: Copy>(ours: &[T], theirs: &[T]) -> Vec<(T, T)> {
    let (long, short) = (ours.len().max(theirs.len()), ours.len().min(theirs.len()));
    let steps =
        (0..short).flat_map(|offset| (0..long).map(move |step| (step, (step + offset) % short)));
    let pair = |(on_long, on_short): (usize, usize)| match ours.len() == long {
        true => (ours[on_long], theirs[on_short]),
        false => (ours[on_short], theirs[on_long]),
    };
    steps.map(pair).collect()
}

fn why_unreachable(rails: &[RailAttributes], metadata: &EngineMetadata) -> String {
    let alike = |ours: &RailAttributes| {
        metadata.rails.iter().find(|theirs| theirs.provider == ours.address.provider)
    };
    if let Some((ours, theirs)) = rails
        .iter()
        .filter(|ours| ours.profile.virtual_networks)
        .find_map(|ours| Some((ours, alike(ours)?)))
    {
        return format!(
            "it is on {} and we are on {}; {}",
            theirs.network,
            ours.address.network,
            cxi::OTHER_VNI_HINT
        );
    }
    let listen_addresses = |rails: &mut dyn Iterator<Item = &RailAddress>| {
        let ips = rails
            .flat_map(|rail| &rail.listen_addresses)
            .map(|listen_address| listen_address.at.ip().to_string());
        Vec::from_iter(ips.collect::<BTreeSet<_>>()).join(", ")
    };
    let (ours, theirs) = (
        listen_addresses(&mut rails.iter().map(|rail| &rail.address)),
        listen_addresses(&mut metadata.rails.iter()),
    );
    if !ours.is_empty() && !theirs.is_empty() {
        return format!(
            "it listens at {theirs} and we at {ours}, and this host has no route to any of those that \
             is not its own; add one, name interfaces of a common network in `nics`, or, if it is \
             behind NAT, give it its public address in `advertise`"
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
