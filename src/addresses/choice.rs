//! Chooses the interfaces that get rails, and the standby addresses.
//!
//! Heuristics only rank an interface, so one that is wrongly ranked low is still tried.

use std::net::IpAddr;

use super::{Address, MAX_ADVERTISED, is_scoped};
use crate::wire::MAX_LISTEN_ADDRESSES;

/// More interfaces than this add no bandwidth.
const MAX_INTERFACES: usize = 8;
const MAX_ON_AN_INTERFACE: usize = 16;
const MAX_STANDBY: usize = MAX_LISTEN_ADDRESSES - MAX_ON_AN_INTERFACE - MAX_ADVERTISED;

/// Name prefixes of the interfaces that container and VM runtimes create.
const VIRTUAL_PREFIXES: &[&str] = &[
    "cali",
    "cilium",
    "cni",
    "docker",
    "flannel",
    "kube-",
    "lxc",
    "lxd",
    "nodelocaldns",
    "podman",
    "tunl",
    "veth",
    "virbr",
    "vxlan.calico",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Rail,
    /// Peers try this address when no rail answers.
    Standby(&'static str),
    Unused(&'static str),
}

/// An interface that gets rails.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub addresses: Vec<Address>,
    /// Addresses of other interfaces, which this one's rails also serve.
    pub standby: Vec<Address>,
    /// Public addresses, each with the local address that it most likely maps to.
    pub advertised: Vec<(IpAddr, IpAddr)>,
    pub is_named: bool,
    /// Every address of this host.
    pub own: Vec<IpAddr>,
}

fn is_virtual(name: &str) -> bool {
    let is_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    VIRTUAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_id)
}

/// The address's rank (lower is better), and the reason to give if it gets no rail.
fn rank(address: &Address, outward: &[IpAddr]) -> (u8, &'static str) {
    match address.ip {
        ip if ip.is_loopback() => (2, "loopback reaches no other host"),
        _ if !address.has_carrier => (3, "its link is down"),
        IpAddr::V4(ip) if ip.is_link_local() => (1, "it is link-local"),
        _ if address.is_tunnel => (1, "it is a tunnel"),
        _ if address.interface == "lo" => (1, "it is on the loopback interface"),
        ip if is_virtual(&address.interface) && !outward.contains(&ip) => {
            (1, "it looks like a bridge for containers")
        }
        _ => (0, "there are enough rails"),
    }
}

/// Decides how each address is used. `outward` are the default routes' source addresses.
pub(crate) fn judge(all: &[Address], named: &[String], outward: &[IpAddr]) -> Vec<Usage> {
    let siblings = |name: String| all.iter().filter(move |other| other.interface == name);
    let exclusion = |address: &Address| {
        let has = |test: fn(IpAddr) -> bool| {
            siblings(address.interface.clone()).any(|other| test(other.ip))
        };
        if !named.is_empty() && !named.iter().any(|it| it.eq_ignore_ascii_case(&address.interface))
        {
            Some("the setting `nics` leaves it out")
        } else if is_scoped(address.ip) && (named.is_empty() || has(|ip| !is_scoped(ip))) {
            Some("a link-local IPv6 address serves only a named interface that has no other")
        } else if address.ip.is_loopback() && address.ip.is_ipv6() && has(|ip| ip.is_ipv4()) {
            Some("loopback reaches no other host")
        } else {
            None
        }
    };
    let mut usages: Vec<_> =
        all.iter().map(|it| exclusion(it).map_or(Usage::Rail, Usage::Unused)).collect();
    let mut order: Vec<_> = (0..all.len()).filter(|&at| usages[at] == Usage::Rail).collect();
    let rank = |at: usize| match rank(&all[at], outward) {
        _ if !named.is_empty() => (0, "`nics` names more than 8 interfaces"),
        rank => rank,
    };
    order.sort_by_key(|&at| (rank(at).0, !outward.contains(&all[at].ip), &all[at].interface));
    let best = order.first().map(|&at| rank(at).0);
    let (mut chosen, mut standby) = (Vec::<(&str, usize)>::new(), 0);
    for at in order {
        let ((rank, reason), name) = (rank(at), all[at].interface.as_str());
        let is_new = chosen.iter().all(|(other, _)| *other != name);
        if Some(rank) == best && is_new && chosen.len() < MAX_INTERFACES {
            chosen.push((name, 0));
        }
        let reason = match chosen.iter_mut().find(|(other, _)| *other == name) {
            Some((_, count)) if Some(rank) == best && *count < MAX_ON_AN_INTERFACE => {
                *count += 1;
                continue;
            }
            Some(_) if Some(rank) == best => "its interface has enough addresses",
            _ => reason,
        };
        usages[at] = match all[at].ip.is_loopback() {
            true => Usage::Unused(reason),
            false if standby == MAX_STANDBY => {
                Usage::Unused("there are too many addresses; name its interface in `nics`")
            }
            false => {
                standby += 1;
                Usage::Standby(reason)
            }
        };
    }
    usages
}

/// The interfaces that get rails, in order of name, each with IPv4 first.
pub(crate) fn interfaces(all: &[Address], named: &[String], outward: &[IpAddr]) -> Vec<Interface> {
    let usages = judge(all, named, outward);
    let those = |test: fn(&Usage) -> bool| {
        let those = all.iter().zip(&usages).filter(|(_, usage)| test(usage));
        those.map(|(address, _)| address.clone()).collect::<Vec<_>>()
    };
    let mut rails = those(|usage| *usage == Usage::Rail);
    rails.sort_by_key(|address| (address.interface.clone(), address.ip.is_ipv6()));
    let mut standby = those(|usage| matches!(usage, Usage::Standby(_)));
    let interface = |addresses: &[Address]| Interface {
        name: addresses[0].interface.clone(),
        addresses: addresses.to_vec(),
        standby: std::mem::take(&mut standby),
        advertised: Vec::new(),
        is_named: !named.is_empty(),
        own: all.iter().map(|address| address.ip).collect(),
    };
    rails.chunk_by(|a, b| a.interface == b.interface).map(interface).collect()
}
