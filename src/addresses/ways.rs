//! The pairs of addresses that could join one of our interfaces to one of a peer's.

use std::net::IpAddr;

use super::{Address, Interface, is_scoped};
use crate::wire::{ListenAddress, ListenKind};

/// A route lookup: takes an optional source and a destination, and gives the source address that
/// the kernel would use, or `None` if there is no route.
pub(crate) type Router<'a> = &'a dyn Fn(Option<IpAddr>, IpAddr) -> Option<IpAddr>;

/// How likely an address pair is to work, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PathRank {
    /// Both addresses are on one subnet, or on a network without subnets.
    OnLink,
    /// The routing table chooses this source.
    Routed,
    /// One end is a standby address.
    Standby,
    /// The routing table allows this source, but prefers another.
    Unlikely,
}

/// The candidate (local, remote) pairs. `is_same_stack` means that the peer shares our interfaces.
pub(crate) fn ways<'a>(
    ours: &'a Interface,
    listen_addresses: &[ListenAddress],
    is_same_stack: bool,
    route: Router,
) -> Vec<(&'a Address, ListenAddress, PathRank)> {
    let mut ways = Vec::new();
    for &listen_address in listen_addresses {
        let (to, is_standby) = (listen_address.at.ip(), listen_address.kind == ListenKind::Standby);
        let is_useless = match listen_address.kind {
            // An advertised address may be our own, if we forward ports to a container.
            ListenKind::Advertised => is_same_stack,
            // Every host with containers has 172.17.0.1, so that would connect to this host.
            _ => !is_same_stack && (to.is_loopback() || ours.own.contains(&to)),
        };
        if is_useless {
            continue;
        }
        let on_link = ours.addresses.iter().find(|from| from.is_on_link(to));
        ways.extend(on_link.map(|from| match is_standby {
            true => (from, listen_address, PathRank::Standby),
            false => (from, listen_address, PathRank::OnLink),
        }));
        if on_link.is_some() || is_scoped(to) {
            continue;
        }
        let source = route(None, to);
        let among = |addresses: &'a [Address]| addresses.iter().find(|it| Some(it.ip) == source);
        let allowed = || {
            let suits = |from: &&Address| {
                from.ip.is_ipv4() == to.is_ipv4() && !is_scoped(from.ip) && !from.ip.is_loopback()
            };
            let from = ours.addresses.iter().find(suits)?;
            route(Some(from.ip), to).map(|_| from)
        };
        let way = match (among(&ours.addresses), among(&ours.standby)) {
            (Some(from), _) if is_standby => Some((from, PathRank::Unlikely)),
            (Some(from), _) => Some((from, PathRank::Routed)),
            (_, Some(from)) => Some((from, PathRank::Standby)),
            _ if ours.is_named && !is_standby => allowed().map(|from| (from, PathRank::Routed)),
            _ => allowed().map(|from| (from, PathRank::Unlikely)),
        };
        ways.extend(way.map(|(from, path_rank)| (from, listen_address, path_rank)));
    }
    ways
}
