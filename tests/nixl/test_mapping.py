"""The promises of the device rail, between two processes: on the simulated ROCm, or with --real-gpu
under PyTorch.
"""

import time
import uuid

import pytest
from rig import memory, model, workloads
from rig.agent import NixlError
from rig.memory import GUARD, KIB, MIB, Buffer
from rig.transfers import Transfer, check_all_shapes, scattered, whole
from rig.waiting import wait_until

# ROCm's release, and what its memory is mapped by.
SIMULATED = [("6.4", "handle"), ("7.2", "dma-buf"), ("6.4", "vmm"), ("7.14", "vmm")]
REAL = [("real", "handle"), ("real", "vmm")]
SIZE = 6 * MIB


def pytest_generate_tests(metafunc):
    cases = REAL if metafunc.config.getoption("--real-gpu") else SIMULATED
    metafunc.parametrize("case", cases, ids="-".join)


class Node:
    """One host, whose agents each have a model."""

    def __init__(self, lab, release, means):
        self.lab, self.is_real, self.is_vmm = lab, release == "real", means == "vmm"
        if not self.is_real:
            lab.simulate("rocm", release)
        allocators = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
        self.variables = dict.fromkeys(allocators, f"expandable_segments:{self.is_vmm}")

    def share_capacity(self):
        self.variables["SIM_ROCM_NODE"] = uuid.uuid4().hex

    def buffer(self, name, size=SIZE):
        agent = self.lab.agent(name, None, provider="shm", log="info", variables=self.variables)
        if self.is_real and not agent.run(workloads.has_torch):
            pytest.skip("set NIXL_TEST_PYTHON to a Python that has NIXL and PyTorch")
        return self.another(agent, size)

    def another(self, agent, size=SIZE):
        base = agent.run(model.does, "allocate", size, self.is_vmm)
        return Buffer(agent, base, size, GUARD, "VRAM").register()

    def pair(self, size=SIZE):
        local, remote = (self.buffer(name, size).scramble() for name in ("initiator", "target"))
        local.agent.meet(remote.agent)
        return local, remote

    def start_endless(self, operation):
        """Returns once its bytes are arriving."""
        local, remote = self.pair(15 * MIB)
        pieces = whole(local.size) * (500_000 if self.is_real else 10_000)
        transfer = Transfer(operation, local, remote, pieces)
        before = transfer.sink.contents()
        transfer.post(b"never")
        wait_until(lambda: transfer.sink.contents() != before, "the first bytes")
        assert transfer.state() == "PROC"
        return transfer


@pytest.fixture
def node(lab, case):
    return Node(lab, *case)


def does(buffer, *call):
    return buffer.agent.run(model.does, *call)


def assert_all_was_mapped(agent):
    host = agent.final_counters()["host"]
    assert host["mapped_bytes"] == host["bytes"] > 0
    assert "cannot be mapped" not in agent.log()


def assert_still(buffer):
    before = buffer.scramble().contents()
    time.sleep(0.3)
    buffer.assert_holds(before)


def test_every_shape_is_mapped_even_while_the_target_is_suspended(node):
    local, remote = node.pair(46 * MIB if node.is_real else SIZE)
    check_all_shapes(local, remote)
    transfer = Transfer("READ", local, remote, scattered(local.size, 4 * KIB)).expect()
    remote.agent.suspend()
    transfer.post().wait()
    remote.agent.resume()
    transfer.verify()
    assert_all_was_mapped(local.agent)


def test_not_even_the_first_transfer_waits_for_the_models(node):
    local, remote = node.pair()
    first = Transfer("WRITE", local, remote, scattered(local.size, 1021)).expect()
    others = [Transfer("WRITE", local, remote, [piece]) for piece in first.pieces[:2]]
    for buffer in (local, remote):
        does(buffer, "compute")
    for transfer in (first, *others):
        transfer.post().wait()
    assert does(local, "is_computing") and does(remote, "is_computing")
    for buffer in (local, remote):
        does(buffer, "finish_computing")
    first.verify()
    assert_all_was_mapped(local.agent)


def test_mapping_moving_and_unmapping_break_no_graph_capture(node):
    local, remote = node.pair()
    transfer = Transfer("READ", local, remote, scattered(local.size, 1021)).expect()
    for buffer in (local, remote):
        does(buffer, "begin_capture")
    transfer.post().wait()
    remote.deregister()
    assert does(local, "end_capture") and does(remote, "end_capture")
    transfer.verify()
    assert_all_was_mapped(local.agent)


def test_nothing_moves_after_a_release(node):
    transfer = node.start_endless("READ")
    transfer.release()
    assert_still(transfer.sink)


def test_nothing_moves_after_the_target_deregisters(node):
    transfer = node.start_endless("WRITE")
    transfer.sink.deregister()
    assert_still(transfer.sink)
    with pytest.raises(NixlError, match="Backend"):
        transfer.wait()
    assert "has been deregistered there" in transfer.agent.log()


def test_a_deregistration_needs_nothing_of_a_suspended_peer(node):
    local, remote = node.pair()
    transfer = Transfer("WRITE", local, remote, whole(local.size)).check()
    local.agent.suspend()
    remote.deregister()
    before = remote.scramble().contents()
    local.agent.resume()
    with pytest.raises(NixlError, match="Backend"):
        transfer.post().wait()
    remote.assert_holds(before)


def read_all_of_a_large_buffer(node):
    """Gives the reader's buffer, the other, and a test of whether most of that has come back."""
    node.share_capacity()
    local = node.buffer("initiator")
    remote = node.buffer("target", (2048 if node.is_real else 64) * MIB)
    local.agent.meet(remote.agent)
    # One byte of each chunk. The request stays, prepared and idle.
    pieces = [(0, offset, 1) for offset in range(0, remote.size, memory.CHUNK)]
    Transfer("READ", local, remote, pieces).post().wait()
    free = does(local, "free_bytes")
    return local, remote, lambda: does(local, "free_bytes") > free + remote.size * 0.9


def within_a_second(condition):
    """The second is counted in pauses, so that it stretches as a busy machine slows every process."""
    return any(time.sleep(0.001) or condition() for _ in range(1000))


def test_freed_memory_comes_back_although_its_reader_idles(node):
    local, remote, has_come_back = read_all_of_a_large_buffer(node)
    remote.deregister()
    does(remote, "free")
    assert within_a_second(has_come_back)
    assert_all_was_mapped(local.agent)


def test_a_dead_exporters_memory_is_let_go(node):
    local, remote, has_come_back = read_all_of_a_large_buffer(node)
    remote.agent.kill()
    assert within_a_second(has_come_back)
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        Transfer("READ", local, remote, whole(KIB)).post().wait()


def test_an_address_used_again_never_reaches_the_old_allocation(node):
    local, old = node.pair()
    stale = Transfer("WRITE", local, old, whole(local.size)).check()
    for _ in range(8):
        old.deregister()
        does(old, "free")
        new = node.another(old.agent)
        before = new.scramble().contents()
        with pytest.raises(NixlError, match="Backend"):
            stale.post().wait()
        new.assert_holds(before)
        stale.release()
        local.agent.forget(new.agent)
        local.agent.meet(new.agent)
        stale = Transfer("WRITE", local, new, whole(local.size)).check()
        if new.base == old.base:
            return assert_all_was_mapped(local.agent)
        old = new
    raise AssertionError("the allocator never used an address again")
