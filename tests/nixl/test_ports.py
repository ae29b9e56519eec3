"""A firewall that leaves a host only a few ports."""

import pytest
from rig import churn
from rig.agent import NixlError
from rig.memory import MIB
from rig.transfers import check_all_shapes, check_one, host_buffers


def port_range(count):
    return {"FI_TCP_PORT_LOW_RANGE": "21000", "FI_TCP_PORT_HIGH_RANGE": str(21000 + count - 1)}


def ports(host):
    return {int(address.rsplit(":", 1)[1]) for address in host.listening()}


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_ranks_that_start_together_take_one_port_each(lab, libfabric):
    away, home = lab.two_hosts(rails=2)
    home.dead_end("docker0", "172.17.0.1/16")
    options = {"libfabric": libfabric, "variables": port_range(4)}
    ranks = [lab.spawn(f"rank{number}", home, **options) for number in range(4)]
    for rank in ranks:
        rank.run(churn.allow_many_files)
    for rank in ranks:
        rank.begin("start", rank.name, "SLINGRAIL", {"provider": "tcp", "threads": "4"}, True)
    for rank in ranks:
        rank.result()
    assert ports(home) == set(range(21000, 21004)) and len(home.listening()) == 4 * 3

    initiator = lab.agent("initiator", away, provider="tcp", threads="4", libfabric=libfabric)
    for rank in ranks:
        check_one(*host_buffers(initiator, rank, MIB))
        assert not [line for line in rank.warnings() if "port" in line or "streams" in line]


def test_every_stream_is_reached_through_the_one_port(lab):
    local, remote = host_buffers(*lab.pair("tcp", threads="4", variables=port_range(1)), 8 * MIB)
    check_all_shapes(local, remote)
    assert [port for port, _ in lab.hosts[1].connections()] == [21000] * 5


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_a_full_range_is_named_and_a_freed_port_is_taken(lab, libfabric):
    away, home = lab.two_hosts()
    options = {"libfabric": libfabric, "variables": port_range(1)}
    first = lab.agent("first", home, provider="tcp", **options)
    initiator = lab.agent("initiator", away, provider="tcp")
    check_one(*host_buffers(initiator, first, MIB))

    second = lab.spawn("second", home, **options)
    for parameters in ({"provider": "tcp"}, {"nics": "rail0"}):
        with pytest.raises(NixlError):
            second.start("second", "SLINGRAIL", parameters, True)
        (error,) = [line for line in second.log().splitlines() if "slingrail" in line][-1:]
        assert "the port range 21000-21000 is full" in error and "FI_TCP_PORT_HIGH_RANGE" in error
    # With no network named, it still serves its own host.
    second.start("second", "SLINGRAIL", {}, True)
    assert any("only peers on" in line and "is full" in line for line in second.warnings())

    first.kill()
    second.destroy()
    second.start("second", "SLINGRAIL", {"provider": "tcp"}, True)
    check_one(*host_buffers(initiator, second, MIB))
