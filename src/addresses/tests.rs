use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::{ListenAddress, ListenKind, MAX_LISTEN_ADDRESSES};

/// A host with loopback and the listed (interface, address/prefix) pairs.
fn host(listed: &[(&str, &str)]) -> Vec<Address> {
    let address = |(index, (interface, text)): (usize, &(&str, &str))| {
        let (ip, prefix) = text.split_once('/').unwrap();
        Address {
            interface: interface.to_string(),
            index: index as u32,
            ip: ip.parse().unwrap(),
            prefix: prefix.parse().unwrap(),
            has_carrier: !interface.starts_with("down"),
            is_tunnel: interface.starts_with("wg"),
        }
    };
    [("lo", "127.0.0.1/8"), ("lo", "::1/128")]
        .iter()
        .chain(listed)
        .enumerate()
        .map(address)
        .collect()
}

fn listen_addresses(interface: &Interface) -> Vec<ListenAddress> {
    let listen_address = |kind| move |it: &Address| ListenAddress { at: (it.ip, 1).into(), kind };
    let standby = interface.standby.iter().map(listen_address(ListenKind::Standby));
    interface.addresses.iter().map(listen_address(ListenKind::Rail)).chain(standby).collect()
}

/// The candidate pairs, for a host with routes to its subnets and a default route from `outward`.
fn all_ways(
    ours: &[Address],
    theirs: &[Address],
    named: &[String],
    outward: Option<IpAddr>,
) -> Vec<(IpAddr, IpAddr, PathRank)> {
    let route = |from: Option<IpAddr>, to: IpAddr| {
        let nearest = ours.iter().filter(|it| it.is_on_link(to)).max_by_key(|it| it.prefix);
        let source = nearest.map(|it| it.ip).or(outward.filter(|it| it.is_ipv4() == to.is_ipv4()));
        source.map(|source| from.unwrap_or(source))
    };
    let mut found = Vec::new();
    for near in interfaces(ours, named, outward.as_slice()) {
        for far in interfaces(theirs, &[], &[]) {
            let ways = ways(&near, &listen_addresses(&far), false, &route).into_iter();
            found.extend(ways.map(|(from, to, path_rank)| (from.ip, to.at.ip(), path_rank)));
        }
    }
    found.sort_by_key(|&(.., path_rank)| path_rank);
    found
}

fn rails(listed: &[(&str, &str)], named: &[&str]) -> String {
    let named: Vec<_> = named.iter().map(|name| name.to_string()).collect();
    let chosen = interfaces(&host(listed), &named, &[]).into_iter();
    let ips = chosen.flat_map(|interface| interface.addresses).map(|it| it.ip.to_string());
    ips.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_best_kind_of_interface_gets_the_rails_unless_one_is_named() {
    let listed = [
        ("veth1", "fe80::2/64"),
        ("down0", "10.1.0.1/24"),
        ("wg0", "10.2.0.1/32"),
        ("br-0123456789ab", "172.18.0.1/16"),
        ("helper", "169.254.1.1/22"),
        ("br-ex", "fd00::1/64"),
        ("br-ex", "fe80::1/64"),
        ("br-ex", "10.0.0.1/24"),
    ];
    assert_eq!(rails(&listed, &[]), "10.0.0.1 fd00::1");
    assert_eq!(rails(&listed[..5], &[]), "172.18.0.1 169.254.1.1 10.2.0.1");
    assert_eq!(rails(&listed[..2], &[]), "127.0.0.1");
    assert_eq!(rails(&listed, &["VETH1", "down0", "lo"]), "10.1.0.1 127.0.0.1 fe80::2");
}

#[test]
fn a_bridge_address_that_both_hosts_have_is_not_tried() {
    let side = |own| host(&[("docker0", "172.17.0.1/16"), ("eth0", own)]);
    let [from, to] = ["10.0.0.1", "10.0.1.1"].map(|ip| ip.parse().unwrap());
    let found = all_ways(&side("10.0.0.1/24"), &side("10.0.1.1/24"), &[], Some(from));
    assert_eq!(found, [(from, to, PathRank::Routed)]);
    assert_eq!(all_ways(&side("10.0.0.1/24"), &side("10.0.1.1/24"), &[], None), []);
}

/// Interfaces that lead nowhere, with addresses that other hosts may have too.
fn dead_end_interfaces() -> impl Strategy<Value = Vec<(String, String)>> {
    let kinds = select(vec!["docker", "virbr", "wg", "down", "aaa", "zzz"]);
    let address = |(form, subnet, last): (u8, u8, u8)| match form {
        0 => format!("172.{subnet}.0.{last}/16"),
        1 => format!("169.254.{subnet}.{last}/22"),
        2 => format!("fdcc:{subnet}::{last}/64"),
        _ => format!("fe80::{subnet}:{last}/64"),
    };
    let name = (kinds, 0..12).prop_map(|(kind, number)| format!("{kind}{number}"));
    vec((name, (0..4u8, 16..32u8, 1..3u8).prop_map(address)), 0..30)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_one_working_pair_is_always_tried_and_we_never_connect_to_ourselves(
        dead_ends in [dead_end_interfaces(), dead_end_interfaces()],
        name in select(vec!["eth0", "docker99", "wg99", "down99"]),
        (is_v6, is_routed, is_named) in any::<(bool, bool, bool)>(),
    ) {
        let [ours, theirs] = [0, 1].map(|side: usize| {
            let (subnet, last) = (side * usize::from(is_routed), side + 1);
            let real = if is_v6 { format!("fd00:{subnet}::{last}/64") } else { format!("10.0.{subnet}.{last}/24") };
            let listed = dead_ends[side].iter().map(|(name, address)| (&name[..], &address[..]));
            host(&listed.chain([(name, &real[..])]).collect::<Vec<_>>())
        });
        let [from, to] = [&ours, &theirs].map(|host| host[host.len() - 1].ip);
        let named = if is_named { vec![name.to_uppercase()] } else { Vec::new() };
        let found = all_ways(&ours, &theirs, &named, is_routed.then_some(from));

        prop_assert!(found.iter().any(|way| (way.0, way.1) == (from, to)), "{found:?}");
        for (source, destination, _) in found {
            prop_assert!(ours.iter().all(|address| address.ip != destination));
            prop_assert!(source.is_ipv4() == destination.is_ipv4() && (!is_named || source == from));
        }
        let chosen = interfaces(&ours, &named, &[]);
        prop_assert!((1..=8).contains(&chosen.len()) && chosen.iter().all(|it| listen_addresses(it).len() <= MAX_LISTEN_ADDRESSES));
    }
}
