//! What the kernel knows of this host's place in the network. Nothing here sends anything.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::descriptors::is_exhaustion;
use super::process::namespace;

/// The source address of packets to `to`, if there is a route, and from `from` if that is given.
pub(crate) fn route(from: Option<IpAddr>, to: IpAddr) -> Option<IpAddr> {
    let any =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    match UdpSocket::bind((from.unwrap_or(any), 0)) {
        Ok(socket) => Some(socket.connect((to, 9)).and(socket.local_addr()).ok()?.ip()),
        // With no descriptor left the route cannot be looked up, so it is assumed to exist.
        Err(error) => from.filter(|_| error.raw_os_error().is_some_and(is_exhaustion)),
    }
}

/// Whether the address is this host's, and ready for use.
pub(crate) fn can_bind(at: SocketAddr) -> bool {
    UdpSocket::bind(at).is_ok()
}

/// The source addresses of the default routes.
pub(crate) fn default_route_addresses() -> Vec<IpAddr> {
    let nowhere: [IpAddr; 2] = [[192, 0, 2, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()];
    nowhere.into_iter().filter_map(|to| route(None, to)).collect()
}

/// An id of this thread's network stack, equal for exactly the processes that share its interfaces.
pub(crate) fn stack() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u64::from(crc32fast::hash(&boot)) << 32 ^ namespace("net")
}

/// Whether two results of [`stack`] are known to come from different hosts. A host that hides its
/// boot id may be any host.
pub(crate) fn are_different_hosts(one: u64, other: u64) -> bool {
    let boots = [one >> 32, other >> 32];
    boots[0] != boots[1] && !boots.contains(&0)
}
