//! This host's IP addresses, and those that the settings let a provider use.

use std::net::IpAddr;

use crate::addresses::{self, Address, Interface, Usage};
use crate::fabric::{Info, cxi};
use crate::sys::logging;
use crate::sys::network::default_route_addresses;

fn listed() -> Vec<Address> {
    let all = if_addrs::get_if_addrs()
        .inspect_err(|error| logging::warn!("cannot list this host's addresses: {error}"));
    let describe = |found: if_addrs::Interface| Address {
        index: found.index.unwrap_or(0),
        ip: found.ip(),
        prefix: match &found.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        },
        has_carrier: found.is_oper_up(),
        is_tunnel: found.is_p2p(),
        interface: found.name,
    };
    all.into_iter().flatten().map(describe).collect()
}

/// The interfaces that `nics` names, or else those that `FI_TCP_IFACE` allows.
fn named(domains: &[Info], nics: &[String]) -> Vec<String> {
    let by_name = |nic: &String| {
        let is_at = |info: &&Info| nic.parse().is_ok_and(|pci| info.pci_address() == Some(pci));
        domains.iter().find(is_at).map_or_else(|| nic.clone(), Info::domain)
    };
    match cxi::environment("FI_TCP_IFACE") {
        Some(_) if nics.is_empty() => domains.iter().map(Info::domain).collect(),
        _ => nics.iter().map(by_name).collect(),
    }
}

/// Every local address, and how it is used.
pub(crate) fn judged(domains: &[Info], nics: &[String]) -> Vec<(Address, Usage)> {
    let all = listed();
    let usages = addresses::judge(&all, &named(domains, nics), &default_route_addresses());
    all.into_iter().zip(usages).collect()
}

/// The interfaces to open, each with its `fi_info`. `None` if one of `nics` has no address.
///
/// libfabric lists neither tunnels nor links that have yet to come up, but it can use them.
pub(super) fn chosen(
    domains: &[Info],
    nics: &[String],
    advertised: &[IpAddr],
) -> Option<Vec<(Info, Option<Interface>)>> {
    let (all, named) = (listed(), named(domains, nics));
    let exists = |name: &String| all.iter().any(|it| it.interface.eq_ignore_ascii_case(name));
    named.iter().all(exists).then_some(())?;
    let describe = |interface: Interface| {
        let own = domains.iter().find(|info| info.domain() == interface.name);
        Some((own.or(domains.last())?.try_clone().ok()?, Some(interface)))
    };
    let outward = default_route_addresses();
    let mut interfaces = addresses::interfaces(&all, &named, &outward);
    addresses::place_advertised(&mut interfaces, advertised, &outward);
    interfaces.into_iter().map(describe).collect()
}
