"""Memory as frameworks hold it: tied, overlapping, empty, read-only, and in very many parts."""

import dataclasses
import mmap
import random

import pytest
from rig import mappings
from rig.agent import NixlError
from rig.memory import KIB, MIB, Buffer, assert_same, on_host
from rig.transfers import OPERATIONS, Transfer, check_one, host_buffers, scattered, whole

SIZE = 2 * MIB
SHAPES = [whole(SIZE), scattered(SIZE, 256)]
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def test_a_range_that_is_registered_twice_lives_until_both_are_undone(lab, path):
    initiator, target = lab.pair(path)
    local, remote = on_host(initiator, MIB).register(), on_host(target, MIB).register().register()
    initiator.meet(target)
    remote.deregister()
    transfer = Transfer("WRITE", local, remote, whole(MIB)).check()
    remote.deregister()
    before = remote.scramble().contents()
    with pytest.raises(NixlError, match="Backend"):
        transfer.post().wait()
    remote.assert_holds(before)


def test_overlapping_views_go_one_by_one(lab, path):
    initiator, target = lab.pair(path)
    local, outer = on_host(initiator, MIB).register(), on_host(target, MIB).register()
    inner = dataclasses.replace(outer, guard=outer.guard + 100 * KIB).register()
    initiator.meet(target)
    for view in (outer, inner):
        check_one(local, view)
    outer.deregister()
    initiator.forget(target)
    initiator.meet(target)
    check_one(local, inner)


def test_empty_tensors_are_registered_and_move_nothing(lab, path):
    agents = lab.pair(path)
    empties = [(0, 0, 0, "DRAM"), (0, 0, 0, "VRAM"), (12345, 0, 0, "DRAM")]
    for agent in agents:
        for empty in empties * 2:
            agent.register(empty)
    local, remote = host_buffers(*agents, MIB)
    for empty in empties:
        request = agents[0].prepare("WRITE", "target", empty, [(0, 0)], empty, [(0, 0)])
        agents[0].on_request("transfer", request, b"nothing")
        agents[0].wait(request)
        assert agents[1].notifications(1) == [("initiator", b"nothing")]
        agents[1].deregister(empty)
    check_one(local, remote)


def in_a_file(agent, protection, flags=mmap.MAP_SHARED):
    address = agent.run(mappings.map_file, random.Random(1).randbytes(SIZE), protection, flags)
    return Buffer(agent, address, SIZE, 0, "DRAM").register()


def assert_fails(transfer, words):
    with pytest.raises(NixlError):
        transfer.post(b"never").wait()
    assert words in transfer.agent.log().rsplit("ERROR slingrail", 1)[1]


@pytest.mark.parametrize("network", ["tcp", "host", "cxi"])
@pytest.mark.parametrize("owner", ["target", "initiator"])
def test_a_read_only_file_can_be_read_and_not_written(lab, network, owner):
    if network == "cxi":
        lab.simulate("cxi")
    agents = lab.pair("host", same_host="off") if network == "cxi" else lab.pair(network)
    local, remote = (
        in_a_file(agent, mmap.PROT_READ) if agent.name == owner else on_host(agent, SIZE).register()
        for agent in agents
    )
    agents[0].meet(agents[1])
    out, back = OPERATIONS if owner == "target" else OPERATIONS[::-1]
    for pieces in SHAPES:
        assert_fails(Transfer(back, local, remote, pieces), "read-only")
        Transfer(out, local, remote, pieces).check()


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_a_file_that_is_cut_short_is_an_error_where_it_ends(lab, path, flags):
    initiator, target = lab.pair(path)
    local, remote = on_host(initiator, SIZE).register(), in_a_file(target, READ_WRITE, flags)
    initiator.meet(target)
    check_one(local, remote)
    target.run(mappings.cut_file, MIB)
    for pieces in SHAPES:
        assert_fails(Transfer("READ", local, remote, pieces), "cut short")
        assert_fails(Transfer("WRITE", local, remote, pieces), "file")
    check_one(local, dataclasses.replace(remote, total=MIB))


@pytest.mark.parametrize("owner", ["target", "initiator"])
def test_a_pool_in_a_full_dev_shm_is_an_error_until_there_is_room(lab, path, owner):
    agents = lab.pair(path, threads="1")
    local, remote = (
        Buffer(agent, agent.run(mappings.map_pool, SIZE), SIZE, 0, "DRAM").register()
        if agent.name == owner
        else on_host(agent, SIZE).register()
        for agent in agents
    )
    host = lab.hosts[owner == "target"]
    host.run("mount -o remount,size=32m /dev/shm")
    host.run("cat /dev/zero >/dev/shm/filler 2>/dev/null || true")
    agents[0].meet(agents[1])
    for pieces in [*SHAPES, [(5, 7, 1)]]:
        for operation in OPERATIONS:
            assert_fails(Transfer(operation, local, remote, pieces), "no room")
    host.run("rm /dev/shm/filler")
    for operation in OPERATIONS:
        Transfer(operation, local, remote, SHAPES[1]).check()
    check_one(local, remote)


def test_a_guard_page_is_an_error_and_its_neighbours_are_not(lab, path):
    initiator, target = lab.pair(path)
    remote = Buffer(target, target.allocate_host(SIZE), SIZE, 0, "DRAM")
    on_host(target, KIB).register()
    target.run(mappings.protect, remote.base + MIB, 64 * KIB, 0)
    local = on_host(initiator, SIZE).register()
    remote.register()
    initiator.meet(target)
    for pieces in SHAPES:
        assert_fails(Transfer("READ", local, remote, pieces), "protected")
    check_one(local, dataclasses.replace(remote, total=MIB))


def views(agents, count, size):
    buffers = [on_host(agent, count * size) for agent in agents]
    for buffer in buffers:
        buffer.agent.run(mappings.register_views, buffer.range[0], size, count)
    agents[0].meet(agents[1])
    return *buffers, [(index * size, index * size, size) for index in range(count)]


def test_one_transfer_spans_100000_regions(lab, path):
    local, remote, pieces = views(lab.pair(path, threads="1"), 100_000, 64)
    for operation in OPERATIONS:
        Transfer(operation, local, remote, pieces).check()


def test_deregistering_many_views_takes_few_words_with_the_peer_that_read_them(lab):
    local, remote, pieces = views(lab.pair("tcp"), 5000, 4 * KIB)
    transfer = Transfer("WRITE", local, remote, pieces).check()
    before = lab.hosts[0].carried("rail0")
    remote.agent.run(mappings.deregister_views)
    # A revocation and its answer would take 300 bytes for each.
    assert lab.hosts[0].carried("rail0") - before < 30 * len(pieces)
    contents = remote.scramble().contents()
    assert_fails(transfer, "deregistered")
    assert_same(remote.contents(), contents, "deregistered memory")
