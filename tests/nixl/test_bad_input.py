"""Bad metadata, descriptors and notifications get a clear error, and the agent goes on working."""

import contextlib
import random

import pytest
from rig import memory, workloads
from rig.agent import NixlError
from rig.memory import KIB, MIB
from rig.transfers import Transfer, check_one, host_buffers, whole
from rig.waiting import wait_until


def test_altered_metadata_is_refused(lab, path):
    initiator, target = lab.pair(path)
    local, remote = (memory.on_host(agent, MIB).register() for agent in (initiator, target))
    good = target.metadata()
    for magic in (b"SLRe", b"SLRr"):
        for offset, reason in [
            (0, "it is not a slingrail"),
            (4, "wire version"),
            (9, "was altered"),
        ]:
            bad, seen = bytearray(good), len(initiator.log())
            bad[good.index(magic) + offset] ^= 0x40
            with pytest.raises(NixlError):
                initiator.nixl("add_remote_agent", bytes(bad))
            assert reason in initiator.log()[seen:]
        with pytest.raises(NixlError):
            initiator.nixl("add_remote_agent", good[: good.index(magic) + 12])
    initiator.meet(target)
    check_one(local, remote)


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_foreign_bytes_on_its_port_do_no_harm(lab, libfabric):
    initiator, target = lab.pair("tcp", libfabric=libfabric)
    local, remote = host_buffers(initiator, target, MIB)
    before = remote.contents()
    addresses = lab.hosts[1].listening()
    assert addresses
    noise = random.Random(1).randbytes
    junk = [b"", b"\3", b"GET / HTTP/1.1\r\n\r\n", bytes(4 * KIB), b"\xff" * KIB, noise(KIB)]
    for address in addresses:
        initiator.run(workloads.send_and_stay_connected, address, junk)
    check_one(*host_buffers(initiator, target, MIB))
    remote.assert_holds(before)
    check_one(local, remote)


def test_a_peer_that_no_path_leads_to_is_refused_with_the_cure(lab):
    initiator = lab.agent("initiator", lab.host(), provider="tcp")
    with pytest.raises(NixlError):
        initiator.meet(lab.agent("target", lab.host(), provider="shm"))
    assert "give both the same `provider`" in initiator.log()


def test_ranges_that_cannot_be_registered(lab):
    agent = lab.agent("alone", lab.host())
    address = agent.allocate_host(4 * KIB)
    for start, size in [
        (0, KIB),
        (2**63, 0),
        (4 * KIB, KIB),
        (address, 1 << 46),
        (address, 2**64 - 1),
    ]:
        with pytest.raises(NixlError):
            agent.register((start, size, 0, "DRAM"))
    assert agent.log().count("cannot register memory") == 5


def test_odd_descriptors_are_refused_or_harmless(lab, path):
    initiator, target = lab.pair(path)
    local, remote = host_buffers(initiator, target, MIB)
    before = remote.contents()
    for ours, theirs in [
        ([(0, 8)], [(MIB - 4, 8)]),
        ([(MIB - 4, 8)], [(0, 8)]),
        ([(0, 8)], [(-1, 8)]),
        ([(0, 8)], [(0, 9)]),
        ([(0, 8), (8, 8)], [(0, 8)]),
        # Its end wraps round to an address inside the region, so NIXL's own check passes.
        ([(16, 2**64 - 8)], [(16, 2**64 - 8)]),
    ]:
        with pytest.raises(NixlError, match="InvalidParam|NotFound"):
            initiator.prepare("WRITE", "target", local.range, ours, remote.range, theirs)
    remote.assert_holds(before)
    # NIXL refuses an empty list itself, or leaves it to the plugin.
    with contextlib.suppress(NixlError):
        Transfer("WRITE", local, remote, []).check()
    for pieces in ([(5, 5, 0)], [(0, 0, 0), (1, 2, 3), (9, 9, 0)]):
        Transfer("WRITE", local, remote, pieces).check()


def test_notifications_beyond_the_limits_are_refused_and_none_is_lost(lab, path):
    initiator, target = lab.pair(path, notification_limit="1MiB")
    buffers = host_buffers(initiator, target, MIB)
    with pytest.raises(NixlError):
        initiator.notify(target, bytes(16 * MIB + 1))
    assert "the size of a notification in bytes is limited to" in initiator.log()

    accepted = []
    with pytest.raises(NixlError):
        for number in range(200):
            initiator.notify(target, bytes([number]) * 100 * KIB)
            accepted.append(number)
    assert "too many uncollected notifications" in initiator.log()
    assert accepted
    assert [message[0] for _, message in target.notifications(len(accepted))] == accepted

    def is_accepted():
        try:
            return initiator.notify(target, bytes(100 * KIB)) is None
        except NixlError:
            return False

    wait_until(is_accepted, "room for notifications")
    assert len(target.notifications(1)) == 1
    Transfer("READ", *buffers, whole(MIB)).check()
