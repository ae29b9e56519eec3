"""Peers that die, fall silent and come back, and processes that end with work in flight."""

import time

import pytest
from rig import memory, workloads
from rig.agent import NixlError
from rig.memory import MIB
from rig.transfers import (
    Transfer,
    check_one,
    endless,
    host_buffers,
    scattered,
    start_endless,
    whole,
)
from rig.waiting import SHORT_TIMEOUT


def needing_the_target(operation, local, remote):
    """Its pieces are packed, which on every path is work for the target."""
    return Transfer(operation, local, remote, scattered(local.size, 1021))


@pytest.mark.parametrize(("operation", "wheel"), [("READ", "1.0.1"), ("WRITE", "1.5.2")])
def test_a_killed_peer_is_a_disconnect_and_can_return_under_its_name(lab, path, operation, wheel):
    initiator, target = lab.pair(path, wheel=wheel, timeout=f"{SHORT_TIMEOUT}s")
    local, remote = host_buffers(initiator, target, 4 * MIB)
    transfer = start_endless(operation, local, remote)
    target.kill()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.wait()
    assert 'lost peer "target"' in initiator.log()
    transfer.release()
    # Older releases of NIXL remove a lost peer themselves.
    if wheel == "1.5.2":
        initiator.forget(target)
    check_one(*host_buffers(initiator, lab.agent("target", lab.hosts[1]), MIB))


def test_a_suspended_peer_is_slow_and_its_metadata_can_be_loaded_again(lab, path):
    initiator, target = lab.pair(path, timeout=f"{SHORT_TIMEOUT}s")
    local, remote = host_buffers(initiator, target, MIB)
    check_one(local, remote)
    target.suspend()
    transfer, start = needing_the_target("READ", local, remote), time.monotonic()
    with pytest.raises(NixlError, match="Backend"):
        transfer.post(b"never").wait()
    assert SHORT_TIMEOUT <= time.monotonic() - start < 3 * SHORT_TIMEOUT

    before = local.scramble().contents()
    target.resume()
    initiator.meet(target)
    check_one(*host_buffers(initiator, target, MIB))
    local.assert_holds(before)
    needing_the_target("READ", local, remote).check()


def test_a_peer_that_died_before_first_contact_is_a_disconnect(lab, path):
    initiator, target = lab.pair(path, timeout=f"{SHORT_TIMEOUT}s")
    transfer = Transfer("WRITE", *host_buffers(initiator, target, MIB), whole(MIB))
    target.kill()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.post().wait()


def test_silent_peers_do_not_hold_up_another(lab, path):
    initiator, healthy = lab.pair(path, timeout="1h")
    silent = [lab.agent(f"silent {number}", lab.hosts[1]) for number in range(5)]
    stuck = []
    for agent in silent:
        local, remote = host_buffers(initiator, agent, 8 * MIB)
        check_one(local, remote)
        transfer = Transfer("WRITE", local, remote, scattered(local.size, 4093)).expect()
        agent.suspend()
        stuck.append(transfer.post())

    local, remote = host_buffers(initiator, healthy, 4 * MIB)
    check_one(local, remote)
    needing_the_target("WRITE", local, remote).check()
    assert {transfer.state() for transfer in stuck} == {"PROC"}
    silent[0].kill()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        stuck[0].wait()
    for agent, transfer in zip(silent[1:], stuck[1:], strict=True):
        agent.resume()
        transfer.wait()
        transfer.verify()


def test_old_metadata_never_reaches_a_new_process_at_the_old_addresses(lab, path):
    here, there = lab.two_hosts() if path == "tcp" else (lab.host(),) * 2
    port = dict.fromkeys(("FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"), "4700")
    old = lab.agent("target", there, variables=port)
    initiator, other = (lab.agent(name, here, timeout=f"{SHORT_TIMEOUT}s") for name in "ab")
    local = memory.on_host(initiator, MIB).register()
    remote = memory.on_host(old, MIB, at=0x2000_0000_0000).register()
    metadata, listening = old.metadata(), there.listening()
    # Each knows the old process, and has yet to find out that it has gone.
    cases = [(local, whole(MIB)), (memory.on_host(other, MIB).register(), scattered(MIB, 1021))]
    for buffer, _ in cases:
        buffer.agent.nixl("add_remote_agent", metadata)
    check_one(local, remote)
    old.kill()

    new = lab.agent("target", there, variables=port)
    assert there.listening() == listening
    fresh = memory.on_host(new, MIB, at=remote.base).register()
    before = fresh.contents()
    for buffer, pieces in cases:
        with pytest.raises(NixlError, match="RemoteDisconnect"):
            Transfer("WRITE", buffer, remote, pieces).post(b"stale").wait()
    fresh.assert_holds(before)
    initiator.forget(old)
    initiator.meet(new)
    check_one(local, fresh)


def busy_pair(lab, place):
    """The buffers of two agents on one host that are each writing to the other."""
    settings = {"tcp": {"provider": "tcp"}, "host": {}, "gpu": {"gpu_path": "direct"}}
    if place == "gpu":
        # With this, large pieces go to the copy engines. On a busy machine, the simulated kernel can
        # take longer over the launches in flight than an exit waits for a GPU.
        lab.simulate("rocm")
        lab.environment["HSA_ENABLE_IPC_MODE_LEGACY"] = "1"
    agents = lab.pair("host", **settings[place])
    allocate = memory.on_gpu if place == "gpu" else memory.on_host
    size = (16 if place == "gpu" else 4) * MIB
    buffers = [allocate(agent, size).register() for agent in agents]
    agents[0].meet(agents[1])
    agents[1].meet(agents[0])
    check_one(*buffers)
    return [Transfer("WRITE", *sides, endless(size)).post() for sides in (buffers, buffers[::-1])]


@pytest.mark.parametrize("place", ["tcp", "host", "gpu"])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_ending_with_work_in_flight_is_clean_and_leaves_no_files(lab, place, ending):
    ours, theirs = busy_pair(lab, place)
    assert (ours.state(), theirs.state()) == ("PROC", "PROC")
    if ending == "exit":
        ours.agent.begin("run", workloads.exit_at_once)
        ours.agent.finish()
    else:
        ours.agent.run(workloads.destroy_with_requests_running)
    with pytest.raises(NixlError, match="RemoteDisconnect|Backend"):
        theirs.wait()
    theirs.agent.finish()
    assert lab.hosts[0].shared_files() == set()


def test_the_files_of_killed_processes_are_swept_at_the_next_start(lab):
    transfers = busy_pair(lab, "gpu")
    host = lab.hosts[0]
    for transfer in transfers:
        transfer.agent.suspend()
    theirs = host.shared_files()
    survivor = lab.agent("survivor", host)
    host.run("touch /dev/shm/foreign")
    kept = host.shared_files() - theirs
    for transfer in transfers:
        transfer.agent.kill()
    assert theirs and host.shared_files() >= theirs

    newcomer = lab.agent("newcomer", host)
    assert host.shared_files() >= kept
    assert not host.shared_files() & theirs
    check_one(*host_buffers(newcomer, survivor, MIB))


def test_a_forked_child_that_exits_leaves_its_parent_working(lab, path):
    initiator, target = lab.pair(path)
    buffers = host_buffers(initiator, target, MIB)
    check_one(*buffers)
    files = lab.hosts[1].shared_files()
    assert target.run(workloads.fork_and_exit) == 0
    assert lab.hosts[1].shared_files() == files
    check_one(*buffers)
