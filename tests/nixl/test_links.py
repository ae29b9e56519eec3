"""Links that are neither sound nor plainly down."""

import time

import pytest
from rig.agent import NixlError
from rig.memory import KIB, MIB
from rig.transfers import OPERATIONS, Transfer, check_one, host_buffers, whole
from rig.waiting import SHORT_TIMEOUT, wait_until


def behind_a_switch(lab, rails, **settings):
    switch, first, second = lab.host(), lab.host(), lab.host()
    for rail in range(rails):
        switch.run(f"ip link add switch{rail} up type bridge")
        for number, host in enumerate((first, second), 1):
            port = f"port{number}-{rail}"
            switch.run(
                f"""ip link add {port} mtu 9000 type veth peer name rail{rail} mtu 9000 netns {host.pid}
                ip link set {port} master switch{rail} up"""
            )
            # A veth passes packets of any size that have yet to be cut into frames.
            host.run(f"ip link set rail{rail} gso_max_segs 1 up")
            host.add_addresses(f"rail{rail}", f"10.77.{rail}.{number}/24")
    for host in (switch, first, second):
        host.wait_for_links()
    agents = lab.agent("initiator", first, **settings), lab.agent("target", second, **settings)
    return switch, first, *host_buffers(*agents, 8 * MIB)


@pytest.mark.parametrize("rail", [0, 1])
def test_a_link_that_drops_large_frames_gets_no_data_until_it_is_mended(lab, rail):
    switch, host, local, remote = behind_a_switch(lab, 2, log="info")
    switch.run(f"ip link set port2-{rail} mtu 1500")
    for operation in OPERATIONS * 3:
        Transfer(operation, local, remote, whole(local.size)).check()
    local.agent.forget(remote.agent)
    assert "retries: 0" in local.agent.log() and host.carried(f"rail{rail}") < MIB

    switch.run(f"ip link set port2-{rail} mtu 9000")
    local.agent.meet(remote.agent)
    wait_until(lambda: check_one(local, remote) or host.carried(f"rail{rail}") > 2 * MIB, "its use")


def test_a_link_that_begins_to_drop_large_frames_is_left_out(lab):
    switch, host, local, remote = behind_a_switch(lab, 2)
    wait_until(lambda: check_one(local, remote) or host.carried("rail1") > 2 * MIB, "both links")
    switch.run("ip link set port2-1 mtu 1500")
    check_one(local, remote)
    assert "the MTUs on the way differ" in local.agent.log()
    for _ in range(5):
        check_one(local, remote)
    assert len(local.agent.warnings()) == 1


def test_an_only_link_that_drops_large_frames_is_named_as_the_cause(lab):
    switch, _, local, remote = behind_a_switch(lab, 1, timeout=f"{SHORT_TIMEOUT}s")
    switch.run("ip link set port2-0 mtu 1500")
    Transfer("WRITE", local, remote, whole(100)).check()
    with pytest.raises(NixlError):
        check_one(local, remote)
    assert "the MTUs on the way differ" in local.agent.log()


def slow_down(lab, rails):
    for host in lab.hosts:
        for rail in range(rails):
            host.run(f"tc qdisc add dev rail{rail} root tbf rate 100kbps burst 4k limit 1m")


@pytest.mark.parametrize(("operation", "rails"), [("READ", 1), ("WRITE", 2)])
def test_a_link_on_which_one_operation_outlasts_the_timeout_is_not_given_up(lab, operation, rails):
    local, remote = host_buffers(*lab.pair("tcp", rails, timeout=f"{SHORT_TIMEOUT}s"), 480 * KIB)
    slow_down(lab, rails)
    start = time.monotonic()
    Transfer(operation, local, remote, whole(local.size)).check()
    assert time.monotonic() - start > SHORT_TIMEOUT and local.agent.warnings() == []


def test_a_new_connection_that_queues_behind_our_data_does_not_fail_its_link(lab):
    agents, host = lab.pair("tcp", 2, timeout=f"{SHORT_TIMEOUT}s"), lab.hosts[0]
    pairs = [host_buffers(*agents, 480 * KIB) for _ in range(2)]
    transfers = [Transfer("WRITE", *pair, whole(480 * KIB)) for pair in pairs]

    def uses_both_links():
        before = [host.carried(f"rail{rail}") for rail in range(2)]
        for transfer in transfers:
            transfer.expect()
        for transfer in [transfer.post() for transfer in transfers]:
            transfer.wait()
            transfer.verify()
        return all(host.carried(f"rail{rail}") > before[rail] + 480 * KIB for rail in range(2))

    wait_until(uses_both_links, "both links")
    # A link that is seen to be slow gets another connection, for heartbeats. As behind a full
    # queue, that one gets nothing through.
    slow_down(lab, 2)
    lab.hosts[1].run(
        """nft add table ip full
        nft add chain ip full input '{ type filter hook input priority 0; }'
        nft add rule ip full input tcp flags syn drop"""
    )
    assert uses_both_links() and agents[0].warnings() == []


@pytest.mark.parametrize("when", ["idle", "while reading"])
def test_a_forgotten_flow_is_opened_anew_on_the_only_rail(lab, when):
    local, remote = host_buffers(*lab.pair("tcp"), 8 * MIB)
    check_one(local, remote)
    near, far = lab.hosts
    far.limit_rate("rail0", 8)
    transfer = Transfer("READ", local, remote, whole(local.size)).expect()
    ports = [port for port, _ in near.connections()]
    if when == "while reading":
        before = near.carried("rail0")
        transfer.post()
        wait_until(lambda: near.carried("rail0") > before + 256 * KIB, "the first bytes")
    far.run("\n".join(f"ip rule add ipproto tcp dport {port} blackhole" for port in ports))
    start = time.monotonic()
    (transfer.post() if when == "idle" else transfer).wait()
    # The kernel's own keepalive would take 19 s.
    assert time.monotonic() - start < 15
    transfer.verify()
