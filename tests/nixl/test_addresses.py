"""Hosts with more addresses than lead anywhere, and no setting that says which do."""

import json
import subprocess
import time

import pytest
from rig import hosts, software
from rig.agent import NixlError
from rig.memory import MIB
from rig.transfers import Transfer, check_one, host_buffers, whole

# Far below any deadline that a timeout of 60 s sets.
PROMPTLY = 8


def add_bridges(host, count):
    for number in range(count):
        host.dead_end(f"br-{number:012x}", f"172.{17 + number}.0.1/16")


def through_a_router(lab, first, second, subnet="10.1.%d.%d/24"):
    router = lab.host()
    router.run("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding")
    # What it has no way for vanishes without a word.
    router.dead_end("void")
    router.run("ip route add default dev void")
    for number, host in enumerate((first, second)):
        gateway = subnet % (number, 254)
        hosts.wire(f"eth{number}", (host, subnet % (number, 1)), (router, gateway))
        host.run(f"ip route add default via {gateway.split('/')[0]}")


def bridges_and_a_router(lab, first, second):
    through_a_router(lab, first, second)
    add_bridges(first, 3)
    add_bridges(second, 12)


def ipv6_and_a_router(lab, first, second):
    through_a_router(lab, first, second, "fd01:%d::%d/64")
    for host in (first, second):
        host.dead_end("helper", "169.254.172.2/22")


def a_dead_end_on_a_common_subnet(lab, first, second):
    through_a_router(lab, first, second)
    for number, host in enumerate((first, second), 1):
        host.dead_end("bmc", f"192.168.7.{number}/24")


def more_dead_ends_than_rails(_, first, second):
    hosts.wire("zeth", (first, "10.1.0.1/24"), (second, "10.1.0.2/24"))
    for number in range(10):
        for host in (first, second):
            host.dead_end(f"a{number}", f"192.168.{number}.1/24")


def only_the_last_address_is_shared(_, first, second):
    ends = [[f"10.{side}.{n}.1/24" for n in range(5)] + [f"10.9.0.{side}/24"] for side in (1, 2)]
    hosts.wire("eth0", (first, *ends[0]), (second, *ends[1]))


def ipv4_is_dropped_beside_ipv6(_, first, second):
    hosts.wire("eth0", (first, "10.1.0.1/24", "fd01::1/64"), (second, "10.1.0.2/24", "fd01::2/64"))
    second.run("ip route add blackhole 10.1.0.1/32")


def only_a_link_local_cable_joins_them(_, first, second):
    hosts.wire("cable", (first, "169.254.0.1/16"), (second, "169.254.0.2/16"))
    for number, host in enumerate((first, second)):
        host.dead_end("eth0", f"10.{number}.0.1/24")


@pytest.mark.parametrize(
    "network",
    [
        bridges_and_a_router,
        ipv6_and_a_router,
        a_dead_end_on_a_common_subnet,
        more_dead_ends_than_rails,
        only_the_last_address_is_shared,
        ipv4_is_dropped_beside_ipv6,
        only_a_link_local_cable_joins_them,
    ],
)
def test_a_peer_is_found_and_its_death_is_seen(lab, network):
    first, second = lab.host(), lab.host()
    network(lab, first, second)
    initiator, target = lab.agent("initiator", first), lab.agent("target", second)
    local, remote = host_buffers(initiator, target, MIB)
    start = time.monotonic()
    check_one(local, remote)
    assert time.monotonic() - start < PROMPTLY

    transfer = Transfer("READ", local, remote, whole(MIB))
    target.kill()
    start = time.monotonic()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.post().wait()
    assert time.monotonic() - start < PROMPTLY
    assert "nobody is at its address" in initiator.log()


@pytest.mark.parametrize(
    ("name", "address"), [("docker0", "10.2.0.%d/24"), ("cable", "fe80::%d/64")]
)
def test_a_named_interface_is_used_whatever_it_looks_like(lab, name, address):
    first, second = lab.two_hosts()
    hosts.wire(name, (first, address % 1), (second, address % 2))
    agents = lab.agent("initiator", first, nics=name), lab.agent("target", second, nics=name)
    check_one(*host_buffers(*agents, MIB))
    assert first.carried(name) > MIB > 16 * first.carried("rail0")


def test_a_peer_with_no_route_is_refused_with_both_sides_addresses(lab):
    first, second = lab.host(), lab.host()
    for number, host in enumerate((first, second)):
        host.dead_end("eth0", f"10.{number}.0.1/24")
        host.wait_for_links()
    initiator, target = lab.agent("initiator", first), lab.agent("target", second)
    with pytest.raises(NixlError):
        initiator.meet(target)
    assert (
        "it listens at 10.1.0.1 and we at 10.0.0.1, and this host has no route" in initiator.log()
    )


def test_doctor_says_what_becomes_of_each_address(lab):
    host, _ = lab.two_hosts()
    host.dead_end("docker0", "172.17.0.1/16")
    host.wait_for_links()
    command = [*host.enter, software.PROGRAM, "doctor", "--json"]
    report = subprocess.run(command, env=lab.environment, capture_output=True, check=False).stdout
    found = [it["found"] for it in json.loads(report)["findings"] if it["check"] == "addresses"]
    assert found[:2] == [
        "peers use 10.77.0.1 on rail0",
        "tried if those fail (it looks like a bridge for containers): 172.17.0.1 on docker0",
    ]
    assert any(
        it.startswith("not used (loopback reaches no other host): 127.0.0.1") for it in found
    )
