"""Several real tcp rails between two hosts, and a link that fails."""

import pytest
from rig import hosts
from rig.agent import NixlError
from rig.memory import KIB, MIB
from rig.transfers import OPERATIONS, Transfer, check_one, host_buffers, scattered, whole
from rig.waiting import SHORT_TIMEOUT, wait_until

RAILS = [f"rail{number}" for number in range(4)]


def shares(host, rails, transfer):
    """Checks the transfer, and gives the part of its bytes that each rail carried."""
    before = [host.carried(rail) for rail in rails]
    transfer.check()
    return [
        (host.carried(rail) - start) / transfer.size
        for rail, start in zip(rails, before, strict=True)
    ]


def assert_all_carry(host, rails, local, remote):
    for operation in OPERATIONS:
        for pieces in (
            whole(local.size),
            scattered(local.size, 32 * KIB),
            scattered(local.size, 2 * KIB),
        ):
            transfer = Transfer(operation, local, remote, pieces)
            # A transfer does not wait for the rails that are still connecting.
            wait_until(lambda: min(shares(host, rails, transfer)) > 0.05, "all rails to carry")  # noqa: B023


def test_four_rails_all_carry_bytes(lab):
    local, remote = host_buffers(*lab.pair("tcp", rails=4), 8 * MIB)
    assert_all_carry(lab.hosts[0], RAILS, local, remote)


def test_four_rails_against_two_through_a_switch(lab):
    large, small = lab.host(), lab.host()
    hosts.connect_by_switch(lab.host(), {large: 4, small: 2})
    four, two = lab.agent("four", large, provider="tcp"), lab.agent("two", small, provider="tcp")
    assert_all_carry(large, RAILS, *host_buffers(four, two, 8 * MIB))
    assert_all_carry(large, RAILS, *host_buffers(two, four, 8 * MIB))
    assert min(small.carried(rail) for rail in RAILS[:2]) > 8 * MIB


def test_four_rails_against_the_two_that_nics_names(lab):
    first, second = lab.two_hosts(rails=4)
    four = lab.agent("four", first, provider="tcp")
    two = lab.agent("two", second, provider="tcp", nics="rail1, RAIL3")
    for agents in ((four, two), (two, four)):
        assert_all_carry(first, ["rail1", "rail3"], *host_buffers(*agents, 8 * MIB))
    assert first.carried("rail0") + first.carried("rail2") < 64 * KIB


def slow_pair(lab, rails, size):
    """Buffers whose whole size takes the links about a second."""
    buffers = host_buffers(*lab.pair("tcp", rails, timeout=f"{SHORT_TIMEOUT * rails}s"), size)
    for host in lab.hosts:
        for rail in RAILS[:rails]:
            host.limit_rate(rail, size // rails // MIB)
    return buffers


def cut_in_mid_transfer(host, rail, transfer):
    """Posts the transfer, which is kept from finishing until the link is down."""
    start, target = host.carried(rail), transfer.target
    transfer.expect().post(b"once")
    wait_until(lambda: host.carried(rail) - start > 256 * KIB, "the transfer to start")
    target.suspend()
    host.run(f"ip link set {rail} down")
    assert transfer.state() == "PROC"
    target.resume()


# The first rail also carries the notifications.
@pytest.mark.parametrize(
    ("operation", "rail", "end", "piece"),
    [
        ("WRITE", "rail0", 0, MIB),
        ("READ", "rail1", 1, MIB),
        ("WRITE", "rail1", 1, 4 * KIB),
        ("READ", "rail0", 0, 4 * KIB),
    ],
)
def test_failover_when_a_link_goes_down_and_comes_back(lab, operation, rail, end, piece):
    local, remote = slow_pair(lab, 2, 24 * MIB)
    host, target = lab.hosts[end], remote.agent
    Transfer(operation, local, remote, whole(MIB)).check()
    transfer = Transfer(operation, local, remote, scattered(local.size, piece))
    cut_in_mid_transfer(host, rail, transfer)
    transfer.wait()
    assert target.notifications(1) == [("initiator", b"once")]
    transfer.verify()
    assert "so the others take over" in local.agent.log()

    # What was stuck in the old connection gets its chance to land in memory that has moved on.
    transfer.source.scramble()
    before = transfer.sink.scramble().contents()
    host.run(f"ip link set {rail} up")
    elsewhere = Transfer(operation, *host_buffers(local.agent, target, 2 * MIB), whole(2 * MIB))
    wait_until(lambda: shares(host, [rail], elsewhere)[0] > 0.2, "the rail to be taken back")
    transfer.sink.assert_holds(before)
    assert target.notifications(0) == []


def test_a_transfer_fails_when_its_only_link_does_and_works_when_it_is_back(lab):
    local, remote = slow_pair(lab, 1, 16 * MIB)
    transfer = Transfer("READ", local, remote, whole(local.size))
    cut_in_mid_transfer(lab.hosts[0], "rail0", transfer)
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.wait()

    lab.hosts[0].run("ip link set rail0 up")
    lab.hosts[0].wait_for_links()
    local.agent.meet(remote.agent)
    check_one(local, remote)
