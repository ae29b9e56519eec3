"""Calls follow the framework's current stream, on the simulated ROCm."""

import ctypes
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from conftest import eventually
from simulated import OnGpu, Stream, loaded_hip

import slingrail
from slingrail import _native, _streams

pytestmark = pytest.mark.skipif(
    "SIM_ROCM_VERSION" not in os.environ, reason="needs scripts/with-sim rocm"
)
SIZE = 64 << 10
# Work may still be queued on them when a test ends.
ARENAS = []


class TorchTensor(torch.Tensor):
    """PyTorch's own class, but for where it says that its bytes are."""

    is_cuda = True
    device = property(lambda self: torch.device("cuda", self.gpu))

    def data_ptr(self):
        return self.address


class CupyArray(OnGpu):
    pass


@pytest.fixture
def streams(monkeypatch):
    """The current ones of two GPUs."""
    streams = [Stream(0), Stream(1)]
    monkeypatch.setattr(torch.version, "hip", "7")
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda gpu: streams[gpu].cuda_stream, raising=False
    )
    cuda = SimpleNamespace(
        get_current_stream=lambda it: SimpleNamespace(ptr=streams[it].cuda_stream)
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CupyArray, cuda=cuda))
    yield streams
    _streams.of_torch.cache_clear()
    for stream in streams:
        stream.hold(False)
        eventually(stream.is_idle)
    ARENAS.clear()


def maker(library, streams):
    def make(gpu=0):
        arena = _native.Arena((True, gpu), 2 << 20)
        address = arena.grow(SIZE)
        if library == "torch":
            tensor = torch.empty(SIZE, dtype=torch.uint8).as_subclass(TorchTensor)
            tensor.address, tensor.size, tensor.gpu = address, SIZE, gpu
        else:
            tensor = (CupyArray if library == "cupy" else OnGpu)(address, SIZE, gpu)
            tensor.current = streams[gpu] if library == "dlpack" else None
        ARENAS.append(arena)
        streams[gpu].fill(tensor, 0)
        return tensor

    return make


@pytest.fixture(params=["torch", "cupy", "dlpack"])
def on_gpu(request, streams):
    return maker(request.param, streams)


@pytest.fixture
def on_torch(streams):
    return maker("torch", streams)


def queue_late_fill(stream, tensor, value):
    stream.hold()
    stream.fill(tensor, value)


def assert_pending(transfer):
    with pytest.raises(slingrail.WaitTimeoutError):
        transfer.wait(0.1)


def test_a_write_follows_the_work_on_each_of_its_gpus(join, streams, on_gpu):
    tensors, sinks = [on_gpu(0), on_gpu(1)], [bytearray(SIZE), bytearray(SIZE)]
    local, remote = join(tensors, sinks)
    write = local.write(remote, post=False)
    for value, order in (1, streams), (2, streams[::-1]):
        for stream, tensor in zip(streams, tensors, strict=True):
            queue_late_fill(stream, tensor, value)
        write.post()
        for stream in order:
            assert_pending(write)
            stream.hold(False)
        write.wait()
        assert [set(it) for it in sinks] == [{value}] * 2


def test_a_read_lands_after_what_was_queued(join, streams, on_gpu):
    tensor, source = on_gpu(), bytearray([7]) * SIZE
    local, remote = join(tensor, source)
    queue_late_fill(streams[0], tensor, 1)
    read = local.read(remote)
    assert_pending(read)
    streams[0].hold(False)
    read.wait()
    local.write(remote).wait()
    assert set(source) == {7}


@pytest.mark.parametrize("call", ["register", "metadata"])
def test_a_peer_learns_of_memory_only_once_it_is_ready(engines, streams, on_gpu, call):
    (a, b), tensor, found = engines, on_gpu(), bytearray(SIZE)
    offered = b.register(tensor) if call == "metadata" else None
    queue_late_fill(streams[0], tensor, 5)
    streams[0].release_soon()
    if call == "register":
        offered = b.register(tensor)
        assert streams[0].is_idle()
    a.register(found).read(a.load(offered.metadata)).wait()
    assert set(found) == {5}


def test_a_notification_follows_the_stream_and_none_passes_it(engines, join, streams, on_gpu):
    (a, b), tensor, arrived = engines, on_gpu(1), []
    offered, (flag, remote) = a.register(tensor), join(b"x", bytearray(1))
    queue_late_fill(streams[1], tensor, 5)
    remote.peer.notify(b"first")
    remote.peer.notify(b"second", after=False)
    last = flag.write(remote, notify=b"third")
    flag.write(remote).wait()
    assert b.notifications(0.1) == []
    streams[1].hold(False)
    last.wait()
    assert [it.message for it in b.notifications()] == [b"first", b"second", b"third"]
    offered.close()
    queue_late_fill(streams[1], tensor, 6)
    remote.peer.notify(b"no tensor is there now")
    eventually(lambda: arrived.extend(b.notifications()) or arrived)


def test_a_notification_behind_a_held_stream_lets_the_transfers_own_go_first(
    engines, join, streams, on_torch
):
    tensor = on_torch()
    local, remote = join(tensor, bytearray(SIZE))
    queue_late_fill(streams[0], tensor, 1)
    write = local.write(remote, notify=b"written").hold(streams[0])
    remote.peer.notify(b"later")
    streams[0].hold(False)
    write.wait()
    engines[0].close()
    assert [it.message for it in engines[1].notifications()] == [b"written", b"later"]


def test_only_the_gpus_concerned_count_and_an_expert_can_ask_for_less(
    engines, join, streams, on_torch
):
    tensors, side = {"busy": on_torch(0), "idle": on_torch(1)}, Stream(0)
    local, remote = join(tensors, {name: bytearray(SIZE) for name in tensors})
    queue_late_fill(streams[0], tensors["busy"], 1)
    local.select("idle").write(remote.select("idle")).wait()
    local.write(remote, after=False).wait()
    local.write(remote, after=side).wait()
    unordered = engines[0].register(tensors, after=False)
    assert unordered.metadata and not streams[0].is_idle()
    unordered.write(remote).wait()
    other_gpu = local.write(remote, after=streams[1])
    assert_pending(other_gpu)
    other_gpu.cancel()


def test_an_idle_stream_costs_no_callback(join, on_torch):
    local, remote = join(on_torch(), bytearray(SIZE))
    counter = loaded_hip().sim_rocm_counter
    before = counter(b"hipLaunchHostFunc")
    local.write(remote, notify=b"").wait()
    remote.peer.notify(b"")
    assert counter(b"hipLaunchHostFunc") == before


def test_no_call_breaks_a_capture(engines, join, streams, on_torch):
    hip, handle, tensor = loaded_hip(), ctypes.c_void_p(streams[0].cuda_stream), on_torch()
    streams[0].fill(tensor, 3)
    eventually(streams[0].is_idle)
    before, sink = hip.sim_rocm_counter(b"captures_invalidated"), bytearray(SIZE)
    hip.sim_rocm_set_capturing(1)
    hip.sim_rocm_set_stream_capturing(handle, 1)
    try:
        local, remote = join(tensor, sink)
        local.write(remote).wait()
        remote.peer.notify(local.metadata)
        assert engines[1].notifications(60)
    finally:
        hip.sim_rocm_set_stream_capturing(handle, 0)
        hip.sim_rocm_set_capturing(0)
    assert set(sink) == {3} and hip.sim_rocm_counter(b"captures_invalidated") == before


def test_closing_waits_for_a_stream_but_not_for_ever(streams, on_torch, caplog):
    tensor, sink = on_torch(), bytearray(SIZE)
    with slingrail.Engine("b", provider="shm") as b:
        offered = b.register(sink)
        for value, timeout in (1, 60), (2, 0.2):
            with slingrail.Engine("a", provider="shm", timeout=timeout) as a:
                local, remote = a.register(tensor), a.load(offered.metadata)
                queue_late_fill(streams[0], tensor, value)
                local.write(remote)
                remote.peer.notify(b"%d" % value)
                if value == 1:
                    streams[0].release_soon()
        streams[0].hold(False)
        time.sleep(0.1)
        assert set(sink) == {1} and b.notifications() == [("a", b"1")]
    assert "nobody waited for has failed" in caplog.text and "1 notifications" in caplog.text
