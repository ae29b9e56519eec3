"""A target that outlives its clients, its descriptors and itself."""

import os
import signal
import time

import pytest
from rig import churn, hosts, process
from rig.agent import NixlError
from rig.memory import KIB, MIB, on_host
from rig.transfers import (
    Transfer,
    check_all_shapes,
    check_one,
    host_buffers,
    scattered,
    start_endless,
    whole,
)
from rig.waiting import SHORT_TIMEOUT, wait_until

CROWD, RECEIVES = 48, 32


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_senders_that_vanish_in_mid_message_hold_up_nobody_and_are_forgotten(lab, libfabric):
    switch, home, away = lab.host(), lab.host(), lab.host()
    hosts.connect_by_switch(switch, {home: 1, away: 1})
    settings = {"provider": "tcp", "threads": "1", "libfabric": libfabric}
    healthy, target = (lab.agent(name, home, **settings) for name in ("healthy", "target"))
    local, remote = host_buffers(healthy, target, 2 * MIB)
    packed = Transfer("WRITE", local, remote, scattered(2 * MIB, 4 * KIB)).check()
    check_one(local, remote)
    before, theirs = target.descriptor_count(), on_host(target, 2 * MIB).register()

    crowd = lab.spawn("crowd", away, libfabric=libfabric)
    crowd.run(churn.allow_many_files)
    source = on_host(crowd, 2 * MIB).range
    parameters = {"provider": "tcp", "threads": "1", "timeout": "60s"}
    crowd.run(churn.open_crowd, parameters, {f"member{n}": source for n in range(CROWD)})
    away.limit_rate("rail0", 20)
    crowd.run(churn.keep_crowd_writing, target.metadata(), theirs.range)
    wait_until(lambda: home.carried("rail0") > 12 * MIB, "the crowd's messages")
    # The target may already have closed a few that were silent.
    wait_until(lambda: target.descriptor_count() > before + RECEIVES, "more senders than receives")
    switch.run("ip link set port2-0 down")
    crowd.kill()

    start = time.monotonic()
    packed.check()
    # The kernel's keepalive would take 19 s.
    assert time.monotonic() - start < 10
    wait_until(lambda: target.descriptor_count() <= before, "the sockets to close")
    assert time.monotonic() - start < 30
    theirs.deregister()


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_callers_that_hang_up_without_a_word_leave_no_socket(lab, libfabric):
    home, away = lab.two_hosts()
    settings = {"provider": "tcp", "threads": "1", "libfabric": libfabric}
    initiator, target = (
        lab.agent("initiator", away, **settings),
        lab.agent("target", home, **settings),
    )
    local, remote = host_buffers(initiator, target, 4 * MIB)
    check_all_shapes(local, remote)
    before = target.descriptor_count()
    # On a slow link the target's sockets keep running dry, which leaves `errno` at EAGAIN.
    away.limit_rate("rail0", 100)
    busy = start_endless("WRITE", local, remote)
    doors = [row.split()[3].replace(":", "/") for row in home.run("ss -4Htln").splitlines()]
    assert doors
    away.run(
        f"bash -ec 'for _ in $(seq 20); do for door in {' '.join(doors)}; do : >/dev/tcp/$door; done; done'"
    )
    wait_until(lambda: "CLOSE-WAIT" not in home.run("ss -Htn"), "the sockets to close")
    busy.release()
    wait_until(lambda: target.descriptor_count() <= before, "the descriptors to go")


def test_a_client_that_vanishes_while_it_reads_is_forgotten(lab):
    initiator, target = lab.pair("tcp")
    before = target.descriptor_count()
    start_endless("READ", *host_buffers(initiator, target, 4 * MIB))
    lab.hosts[0].run("ip address flush dev rail0")
    initiator.kill()
    start = time.monotonic()
    wait_until(lambda: target.descriptor_count() <= before, "the sockets to close")
    assert time.monotonic() - start < 30


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
@pytest.mark.parametrize("ending", ["release", "kill"])
def test_a_read_that_is_cut_off_spares_the_other_connections(lab, libfabric, ending):
    home, away = lab.two_hosts()
    away.limit_rate("rail0", 20)
    settings = {"provider": "tcp", "libfabric": libfabric}
    reader, healthy = (lab.agent(name, home, **settings) for name in ("reader", "healthy"))
    others = host_buffers(reader, healthy, 4 * MIB)
    check_one(*others)
    doomed = lab.agent("doomed", away, **settings)
    transfer = start_endless("READ", *host_buffers(reader, doomed, 4 * MIB))
    doomed.suspend() if ending == "release" else doomed.kill()
    transfer.release()
    check_all_shapes(*others)


def test_a_target_without_descriptors_says_so_sleeps_and_goes_on(lab, path):
    initiator, target = lab.pair(path)
    local, remote = host_buffers(initiator, target, MIB)
    transfer = Transfer("WRITE", local, remote, whole(MIB)).expect()
    target.run(process.use_up_descriptors)
    transfer.post(b"late")
    wait_until(lambda: "no descriptor left" in target.log(), "the warning")
    assert target.run(process.cores_used, 1) < 0.5
    target.run(process.free_descriptors)
    transfer.wait()
    transfer.verify()
    assert target.notifications(1) == [("initiator", b"late")]


def test_an_initiator_without_descriptors_does_not_blame_its_peer(lab, path):
    initiator, target = lab.pair(path, timeout=f"{SHORT_TIMEOUT}s")
    local, remote = host_buffers(initiator, target, MIB)
    initiator.run(process.use_up_descriptors)
    with pytest.raises(NixlError, match="Backend"):
        check_one(local, remote)
    assert "no descriptor left" in initiator.log() and "lost peer" not in initiator.log()
    initiator.run(process.free_descriptors)
    check_one(local, remote)


@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_a_started_program_inherits_no_descriptor(lab, libfabric):
    first, second = lab.two_hosts(rails=2)
    ours = lab.spawn("ours", first, libfabric=libfabric)
    before = ours.run(process.inherited)
    ours.start("ours", "SLINGRAIL", {}, True)
    for other in (lab.agent("far", second), lab.agent("near", first)):
        check_one(*host_buffers(ours, other, 4 * MIB))
        check_one(*host_buffers(other, ours, 4 * MIB))
    wait_until(lambda: ours.run(process.inherited) == before, "the last connections to be made")


def test_a_forked_orphan_does_not_hide_a_death(lab, path):
    initiator, target = lab.pair(path)
    local, remote = host_buffers(initiator, target, MIB)
    check_one(local, remote)
    lab.callback(os.kill, target.run(process.fork_an_orphan), signal.SIGKILL)
    transfer = Transfer("READ", local, remote, scattered(MIB, 1021)).check()
    target.kill()
    start = time.monotonic()
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.post().wait()
    assert time.monotonic() - start < 10
