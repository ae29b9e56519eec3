//! Chooses the IP addresses to listen on, and the address pairs by which to reach a peer.
//!
//! Both are pure functions of the interfaces and the routing table.

#![forbid(unsafe_code)]

mod advertised;
mod choice;
#[cfg(test)]
mod tests;
mod ways;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

pub(crate) use self::advertised::{MAX_ADVERTISED, can_be_advertised, place_advertised};
pub(crate) use self::choice::{Interface, Usage, interfaces, judge};
pub(crate) use self::ways::{PathRank, Router, ways};

/// A local IP address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub interface: String,
    pub index: u32,
    pub ip: IpAddr,
    pub prefix: u8,
    pub has_carrier: bool,
    pub is_tunnel: bool,
}

/// Whether the address means something only together with an interface.
fn is_scoped(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Address {
    fn is_on_link(&self, other: IpAddr) -> bool {
        let differing = match (self.ip, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        differing >= self.prefix.into()
    }

    /// `ip` and `port`, as reached through this address's interface.
    pub fn socket(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_scoped(ip) => SocketAddrV6::new(v6, port, 0, self.index).into(),
            _ => (ip, port).into(),
        }
    }
}
