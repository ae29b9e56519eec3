"""Two processes of one host that cannot share all that the same-host path wants."""

import os

import pytest
from rig import process
from rig.agent import NixlError
from rig.memory import MIB, on_gpu, on_host
from rig.transfers import Transfer, check_all_shapes, check_one, host_buffers, whole
from rig.waiting import wait_until


def assert_both_ways_work(first, second):
    for agents in ((first, second), (second, first)):
        check_all_shapes(*host_buffers(*agents, 2 * MIB))


def assert_one_warning(agent, words):
    (warning,) = agent.warnings()
    assert words in warning


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        ("unshare --pid --fork --kill-child", "another PID namespace"),
        ("unshare --pid --fork --kill-child --mount-proc", "another PID namespace"),
        ("unshare --user --map-root-user", "another user namespace"),
    ],
)
def test_namespaces_of_their_own(lab, launcher, reason):
    agents = lab.pair("host", launcher=launcher.split())
    assert_both_ways_work(*agents)
    agents[0].forget(agents[1])
    agents[0].meet(agents[1])
    for agent in agents:
        assert_one_warning(agent, reason)


def test_different_users(lab):
    with open("/proc/self/uid_map") as users:
        if users.read().split()[2] == "1":
            pytest.skip("this user namespace has only one user; run it as root")
    host = lab.host()
    root, other = lab.agent("root", host), lab.agent("other", host)
    # The first agent has loaded the libraries, which the other user may be unable to read.
    other.destroy()
    other.run(process.become, 61001)
    other.start("other", "SLINGRAIL", {}, True)
    assert_both_ways_work(root, other)
    for agent in (root, other):
        assert_one_warning(agent, "it belongs to another user")


@pytest.mark.parametrize("removed", ["all", "the initiator's", "the target's", "the bells"])
def test_files_that_are_removed_under_a_prepared_transfer(lab, removed):
    host = lab.host()
    initiator = lab.agent("initiator", host)
    own = host.shared_files()
    target = lab.agent("target", host)
    local, remote = host_buffers(initiator, target, 4 * MIB)
    transfer = Transfer("WRITE", local, remote, whole(4 * MIB)).check()
    names = {
        "all": host.shared_files(),
        "the initiator's": own,
        "the target's": host.shared_files() - own,
        "the bells": {name for name in host.shared_files() if name.endswith("-bell")},
    }
    for name in names[removed]:
        os.remove(f"/proc/{host.pid}/root/dev/shm/{name}")
    wait_until(lambda: transfer.check() and host.carried("lo") > 4 * MIB, "the network to be used")
    check_all_shapes(local, remote)
    assert_one_warning(initiator, "removed from /dev/shm")
    check_one(*host_buffers(target, initiator, MIB))
    assert target.notifications(0) == []


def test_removed_files_with_no_network_are_an_error_that_says_so(lab):
    local, remote = host_buffers(*lab.pair("host", provider="shm"), MIB)
    lab.hosts[0].run("rm /dev/shm/*")
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        check_one(local, remote)
    assert "removed from /dev/shm" in local.agent.log()


@pytest.mark.parametrize(
    ("options", "reason"), [("size=1m", "make it larger"), ("ro", "Read-only")]
)
def test_no_room_for_a_mailbox(lab, options, reason):
    host = lab.host()
    host.run(f"mount -o remount,{options} /dev/shm")
    agents = lab.agent("first", host), lab.agent("second", host)
    assert_both_ways_work(*agents)
    assert_one_warning(agents[1], reason)


def test_a_file_system_that_fills_up_later(lab):
    host = lab.host()
    host.run("mount -o remount,size=64m /dev/shm")
    early = [lab.agent(name, host, threads="1") for name in ("first", "second")]
    host.run("cat /dev/zero >/dev/shm/filler 2>/dev/null || true")
    assert_both_ways_work(*early)
    assert host.carried("lo") == 0
    late = lab.agent("late", host)
    assert_both_ways_work(late, early[0])
    check_one(on_host(late, MIB).register(), on_host(late, MIB).register())
    assert_one_warning(late, "make it larger")


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_full_file_system_kills_nobody_inside_the_shm_provider(lab, is_linked):
    lab.simulate("rocm")
    initiator, target = lab.pair(
        "host", provider="shm", threads="1", timeout="60s" if is_linked else "1s"
    )
    local, remote = on_host(initiator, 8 * MIB).register(), on_gpu(target, 8 * MIB).register()
    initiator.meet(target)
    host = lab.hosts[0]
    host.run("mount -o remount,size=64m /dev/shm")
    if is_linked:
        Transfer("WRITE", local, remote, [(0, 0, 1)]).check()
    host.run("cat /dev/zero >/dev/shm/filler 2>/dev/null || true")
    if is_linked:
        check_one(local, remote)
    else:
        with pytest.raises(NixlError):
            check_one(local, remote)
        assert "room in /dev/shm" in initiator.log()
