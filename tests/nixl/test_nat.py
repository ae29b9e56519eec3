"""Hosts behind routers that translate their addresses."""

import pytest
from rig import hosts
from rig.agent import NixlError
from rig.memory import KIB, MIB
from rig.transfers import OPERATIONS, Transfer, check_one, host_buffers, whole
from rig.waiting import SHORT_TIMEOUT

PUBLIC = "203.0.113.1"


class Site:
    """A private network whose router has a public address, and forwards to its first host."""

    def __init__(self, lab, number, subnet):
        self.lab, self.subnet, self.router = lab, subnet, lab.host()
        self.public = f"203.0.113.{number}"
        self.router.dead_end("void")
        self.router.run(
            f"""echo 1 >/proc/sys/net/ipv4/ip_forward
            ip route add default dev void
            ip link add lan up type bridge; ip address add {subnet}.254/24 dev lan
            nft 'add table ip nat
            add chain ip nat in {{ type nat hook prerouting priority -100; }}
            add chain ip nat out {{ type nat hook postrouting priority 100; }}
            add rule ip nat in iifname wan ip daddr {self.public} dnat to {subnet}.1
            add rule ip nat out oifname wan masquerade'"""
        )

    def host(self, number):
        host, port = self.lab.host(), f"port{number}"
        self.router.run(
            f"""ip link add {port} type veth peer name eth0 netns {host.pid}
            ip link set {port} master lan up"""
        )
        host.add_addresses("eth0", f"{self.subnet}.{number}/24")
        host.run(f"ip link set eth0 up; ip route add default via {self.subnet}.254")
        host.wait_for_links()
        return host


def two_sites(lab, subnet):
    home, away = Site(lab, 1, "10.0.0"), Site(lab, 2, subnet)
    hosts.wire("wan", *((site.router, f"{site.public}/24") for site in (home, away)))
    return home, away


def check_both_operations(initiator, target):
    local, remote = host_buffers(initiator, target, 2 * MIB)
    for operation in OPERATIONS:
        Transfer(operation, local, remote, whole(local.size)).check()
    return local, remote


@pytest.mark.parametrize(
    ("subnet", "number", "has_namesake"),
    [("10.5.0", 1, False), ("10.0.0", 1, False), ("10.0.0", 2, False), ("10.0.0", 2, True)],
    ids=["other subnet", "same address", "same subnet", "another host has its address"],
)
def test_both_sides_behind_nat(lab, subnet, number, has_namesake):
    home, away = two_sites(lab, subnet)
    if has_namesake:
        away.host(1)
    target = lab.agent("target", home.host(1), advertise=PUBLIC, threads="2")
    initiator = lab.agent("initiator", away.host(number), provider="tcp", threads="2")
    local, remote = check_both_operations(initiator, target)
    assert initiator.warnings() == []

    transfer = Transfer("READ", local, remote, whole(MIB))
    target.kill()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.post().wait()
    assert f"nobody is at its address any more (eth0 to {PUBLIC}" in initiator.log()


def test_a_neighbour_keeps_off_the_router_and_each_site_reaches_the_other(lab):
    home, away = two_sites(lab, "10.5.0")
    owner = home.host(1)
    # It comes before the interface that the router reaches.
    owner.dead_end("backend", "192.168.7.1/24")
    owner.wait_for_links()
    target = lab.agent("target", owner, advertise=f"2001:db8::1, {PUBLIC}")
    check_both_operations(lab.agent("neighbour", home.host(2)), target)
    assert home.router.carried("lan") + home.router.carried("wan") < 64 * KIB

    far = lab.agent("far", away.host(1), variables={"SLINGRAIL_ADVERTISE": away.public})
    check_both_operations(far, target)
    check_both_operations(target, far)


def test_the_host_of_a_container_reaches_it_at_its_own_address(lab):
    home, _ = two_sites(lab, "10.5.0")
    home.router.run(
        f"""nft 'add chain ip nat own {{ type nat hook output priority -100; }}
        add rule ip nat own ip daddr {PUBLIC} dnat to 10.0.0.1
        add table ip raw; add chain ip raw own {{ type filter hook output priority -300; }}
        add rule ip raw own ip daddr 10.0.0.1 drop'"""
    )
    target = lab.agent("target", home.host(1), advertise=PUBLIC)
    check_one(*host_buffers(lab.agent("initiator", home.router), target, MIB))


@pytest.mark.parametrize(
    ("advertise", "cure"),
    [
        ("none", "give it its public address in `advertise`"),
        ("203.0.113.9", "`advertise` is right"),
    ],
)
def test_the_error_names_advertise(lab, advertise, cure):
    home, away = two_sites(lab, "10.5.0")
    target = lab.agent("target", home.host(1), advertise=advertise)
    initiator = lab.agent("initiator", away.host(1), timeout=f"{SHORT_TIMEOUT}s")
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        check_one(*host_buffers(initiator, target, MIB))
    assert cure in initiator.log()
