//! The public addresses of an engine behind NAT, which it lists beside its own.

use std::net::IpAddr;

use super::{Interface, is_scoped};
use crate::wire::{ListenAddress, ListenKind};

pub(crate) const MAX_ADVERTISED: usize = 8;

/// Whether another host could connect to `ip`.
pub(crate) fn can_be_advertised(ip: IpAddr) -> bool {
    let is_reserved = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast() || ip.octets()[0] == 0);
    !(is_reserved || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || is_scoped(ip))
}

/// Assigns each public address to the interface that has it, or else to the one with the default
/// route, where a NAT router's packets arrive. `outward` are the default routes' source addresses.
pub(crate) fn place_advertised(
    interfaces: &mut [Interface],
    advertised: &[IpAddr],
    outward: &[IpAddr],
) {
    for &public in advertised {
        let own = interfaces.iter().enumerate().flat_map(|(at, interface)| {
            interface.addresses.iter().chain(&interface.standby).map(move |it| (at, it.ip))
        });
        let likeliest = own.min_by_key(|(_, ip)| {
            (*ip != public, ip.is_ipv4() != public.is_ipv4(), !outward.contains(ip))
        });
        if let Some((at, own)) = likeliest {
            interfaces[at].advertised.push((public, own));
        }
    }
}

impl Interface {
    /// Appends the interface's public addresses. They come last, so that a peer on the same private
    /// network bypasses the router.
    pub fn advertise(&self, listen_addresses: &mut Vec<ListenAddress>) {
        for &(public, own) in &self.advertised {
            let inner = listen_addresses
                .iter()
                .find(|listen_address| listen_address.at.ip() == own)
                .or(listen_addresses.first());
            let Some(port) = inner.map(|listen_address| listen_address.at.port()) else { return };
            if listen_addresses.iter().all(|listen_address| listen_address.at.ip() != public) {
                listen_addresses.push(ListenAddress {
                    at: (public, port).into(),
                    kind: ListenKind::Advertised,
                });
            }
        }
    }
}
