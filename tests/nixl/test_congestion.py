"""Links that are full. What plain sockets would finish is finished, and a death is still seen."""

import time

import pytest
from rig import churn, flood, hosts
from rig.agent import NixlError
from rig.memory import KIB, MIB, on_host
from rig.transfers import Transfer, host_buffers, whole
from rig.waiting import SHORT_TIMEOUT, wait_until

# More than a rail has fixed buffers for sending or for receiving.
CROWD = 40


class Network:
    """Two hosts on a switch, whose queues drop what they have no room for."""

    def __init__(self, lab, **settings):
        self.switch, self.near, self.far = lab.host(), lab.host(), lab.host()
        hosts.connect_by_switch(self.switch, {self.near: 1, self.far: 1})
        for host in (self.near, self.far):
            # A veth passes packets of any size that have yet to be cut into frames.
            host.run("ip link set rail0 gso_max_segs 1")
        settings = {"provider": "tcp", "threads": "1"} | settings
        self.initiator = lab.agent("initiator", self.near, **settings)
        self.target = lab.agent("target", self.far, **settings)

    def limit(self, mbit, queue):
        for port in ("port1-0", "port2-0"):
            shape = f"tbf rate {mbit}mbit burst 4k limit {queue}"
            self.switch.run(f"tc qdisc replace dev {port} root {shape}")

    def pass_frames_up_to(self, size):
        self.switch.run(f"ip link set port1-0 mtu {size}; ip link set port2-0 mtu {size}")

    def await_bytes(self, count):
        start = self.near.carried("rail0")
        wait_until(lambda: self.near.carried("rail0") > start + count, "the link to carry bytes")

    def start_slowly(self, operation):
        """A transfer that is under way, and would take the link half a minute."""
        local, remote = host_buffers(self.initiator, self.target, 4 * MIB)
        self.limit(1, "16k")
        size, note = (8, bytes(4 * MIB)) if operation == "notification" else (4 * MIB, b"done")
        kind = "READ" if operation == "READ" else "WRITE"
        transfer = Transfer(kind, local, remote, whole(size)).expect().post(note)
        self.await_bytes(200 * KIB)
        return transfer, note


# Without progress threads, two engines have a single connection.
@pytest.mark.parametrize(
    ("operation", "has_threads"),
    [("READ", True), ("READ", False), ("WRITE", True), ("notification", True)],
)
def test_a_connection_outlasts_being_crowded_out(lab, operation, has_threads):
    network = Network(lab, timeout=f"{SHORT_TIMEOUT}s", progress_thread=has_threads)
    transfer, note = network.start_slowly(operation)
    # A queue that others keep full has room only for small packets.
    network.pass_frames_up_to(600)
    time.sleep(1.5 * SHORT_TIMEOUT)
    network.pass_frames_up_to(1500)
    network.limit(1000, "1m")
    transfer.wait()
    transfer.verify()
    assert network.target.notifications(1) == [("initiator", note)]


def test_that_wait_has_an_end(lab):
    network = Network(lab, timeout="2s")
    transfer, _ = network.start_slowly("READ")
    network.pass_frames_up_to(600)
    with pytest.raises(NixlError, match="Backend"):
        transfer.wait()
    assert "no progress for 12s: the peer answers, but no data gets" in network.initiator.log()


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("cut", "RemoteDisconnect", f"silent for {SHORT_TIMEOUT}s"),
        ("suspend", "Backend", f"no progress for {SHORT_TIMEOUT}s: only its host answers"),
    ],
)
def test_a_peer_behind_a_full_link_is_still_given_up_after_one_timeout(lab, fault, status, words):
    network = Network(lab, timeout=f"{SHORT_TIMEOUT}s")
    transfer, _ = network.start_slowly("WRITE")
    if fault == "cut":
        network.switch.run("ip link set port2-0 nomaster")
    else:
        network.target.suspend()
    with pytest.raises(NixlError, match=status):
        transfer.wait()
    assert words in network.initiator.log()


def test_a_new_peer_gets_through_a_link_that_plain_sockets_fill(lab):
    network = Network(lab, timeout="10s")
    network.limit(10, "64k")
    # One engine's host sends the flood, and the other's receives it.
    network.target.run(flood.serve, "10.77.2.1")
    network.initiator.run(flood.pull, "10.77.2.1", 24)
    network.await_bytes(MIB)
    network.target.meet(network.initiator)
    network.target.notify(network.initiator, b"hello")
    assert network.initiator.notifications(1) == [("target", b"hello")]
    local, remote = host_buffers(network.initiator, network.target, 48 * KIB)
    Transfer("READ", local, remote, whole(local.size)).check()


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_more_slow_peers_than_buffers_keep_their_connections(lab, operation):
    network = Network(lab)
    remote = on_host(network.target, 2 * MIB).register()
    crowd = lab.spawn("crowd", network.near)
    crowd.run(churn.allow_many_files)
    ours = [on_host(crowd, 2 * MIB) for _ in range(CROWD)]
    parameters = {"provider": "tcp", "threads": "1", "timeout": "60s", "log": "debug"}
    crowd.run(churn.open_crowd, parameters, {f"m{n}": it.range for n, it in enumerate(ours)})
    network.limit(100, "256k")
    crowd.run(churn.move_pages_with_crowd, operation, network.target.metadata(), remote.range)
    assert "closed" not in crowd.log() and "reset" not in crowd.log()
    assert "Transport endpoint" not in crowd.log()
    if operation == "READ":
        pages = [it.agent.load(it.range)[-8 * KIB : -4 * KIB] for it in ours]
        assert set(pages) == {remote.agent.load(remote.range)[-8 * KIB : -4 * KIB]}
