"""Ordinary programs with default settings, in PyTorch and JAX on a real GPU.

`scripts/test-gpu` runs it.
"""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import slingrail
import slingrail.torch

SHAPE = (2048, 1024)
# JAX would take most of the GPU for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def real_gpu(request):
    if not request.config.getoption("--real-gpu"):
        pytest.skip("PyTorch and JAX need a real GPU: run scripts/test-gpu")


@pytest.fixture(params=["auto", "tcp"])
def engines(request):
    settings = {"provider": request.param, "nics": "lo"}
    with slingrail.Engine("a", **settings) as a, slingrail.Engine("b", **settings) as b:
        yield a, b


@pytest.fixture(params=["default", "side"])
def stream(request):
    chosen = torch.cuda.current_stream() if request.param == "default" else torch.cuda.Stream()
    with torch.cuda.stream(chosen):
        yield chosen
    torch.cuda.synchronize()


@pytest.fixture
def keep_busy():
    """Queues a good part of a second of work."""
    matrix = torch.ones(8192, 8192, device="cuda")
    # A kernel's first launch can wait for the GPU.
    (matrix @ matrix).fill_(1).zero_()
    torch.cuda.synchronize()
    return lambda: [(matrix @ matrix).shape for _ in range(10)]


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDLPack], ids=["torch", "dlpack"])
def test_a_write_sends_what_the_queued_kernels_make(join, stream, keep_busy, wrap):
    tensor, sink = torch.zeros(SHAPE, device="cuda"), np.zeros(SHAPE, "f4")
    local, remote = join(wrap(tensor), sink)
    for value in 1, 2, 3:
        keep_busy()
        tensor.fill_(value)
        write = local.write(remote)
        assert not stream.query()
        write.wait()
        assert (sink == value).all()


def test_a_read_is_not_overwritten_by_the_queued_kernels(join, stream, keep_busy):
    tensor = torch.zeros(SHAPE, device="cuda")
    local, remote = join(tensor, torch.full(SHAPE, 7.0, device="cuda"))
    for _ in range(3):
        keep_busy()
        tensor.zero_()
        local.read(remote).wait()
        assert tensor.unique().tolist() == [7]


@pytest.mark.parametrize("call", ["register", "metadata", "notify"])
def test_a_peer_that_is_told_finds_the_new_values(engines, stream, keep_busy, call):
    (a, b), tensor, found = engines, torch.zeros(SHAPE, device="cuda"), np.zeros(SHAPE, "f4")
    offered, local = a.register(tensor), b.register(found)
    metadata = offered.metadata
    keep_busy()
    tensor.fill_(5)
    if call == "notify":
        a.connect(b.metadata).notify(b"ready")
        assert not stream.query() and b.notifications(60)
    else:
        offered = a.register(tensor) if call == "register" else offered
        metadata = offered.metadata
    local.read(b.load(metadata)).wait()
    assert (found == 5).all()


@pytest.mark.parametrize("wrap", [lambda it: it, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_pinned_memory_is_sent_after_the_copy_into_it(join, stream, keep_busy, wrap):
    pinned, sink = torch.zeros(SHAPE).pin_memory(), np.zeros(SHAPE, "f4")
    (local, remote), source = join(wrap(pinned), sink), torch.ones(SHAPE, device="cuda")
    keep_busy()
    pinned.copy_(source, non_blocking=True)
    local.write(remote).wait()
    assert sink.all()


def test_a_transfer_during_a_capture_breaks_no_graph(join):
    tensor, sink = torch.ones(SHAPE, device="cuda"), np.zeros(SHAPE, "f4")
    (local, remote), graph = join(tensor, sink), torch.cuda.CUDAGraph()
    doubled = tensor * 2
    with torch.cuda.graph(graph):
        doubled = tensor * 2
        local.write(remote).wait()
        remote.peer.notify(local.metadata)
    tensor.fill_(3)
    graph.replay()
    assert sink.all() and doubled.unique().tolist() == [6]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("move", ["offload", "new data"])
def test_no_other_tensor_is_overwritten_after_a_move(join, device, move):
    weight = torch.nn.Parameter(torch.zeros(SHAPE, device=device))
    local, remote = join(torch.ones(SHAPE, device="cuda"), {"weight": weight})
    local.write(remote).wait()
    held = torch.cuda.memory_allocated()
    if move == "offload":
        weight.untyped_storage().resize_(0)
    else:
        weight.data = torch.empty(0, device=device)
    assert device == "cpu" or torch.cuda.memory_allocated() < held
    later = [torch.zeros(SHAPE, device=device) for _ in range(4)]
    with pytest.raises(slingrail.RefusedError, match='"weight"'):
        local.write(remote).wait()
    assert not any(it.any() for it in later)


def test_read_only_memory_of_each_kind_is_read(engines):
    (a, b), pool, found = engines, slingrail.torch.MemoryPool(), torch.zeros(SHAPE, device="cuda")
    with pool.use():
        of_vmm = torch.full(SHAPE, 2.0, device="cuda")
    for tensor in of_vmm, torch.full(SHAPE, 3.0, device="cuda"):
        with b.register(tensor, read_only=True) as offered, a.register(found) as local:
            local.read(a.load(offered.metadata)).wait()
            with pytest.raises(slingrail.MismatchError, match="read-only"):
                local.write(a.load(offered.metadata))
        assert torch.equal(found, tensor)


def test_a_transfer_behind_a_kernel_that_fails_is_an_error():
    script = """
import torch, slingrail
engine, tensor = slingrail.Engine("a", nics="lo"), torch.zeros(8, device="cuda")
local, sink = engine.register(tensor), engine.register(torch.zeros(8))
remote, index = engine.load(sink.metadata), torch.tensor([0], device="cuda")
tensor[index] = tensor[index]
index += 99
torch.cuda._sleep(600_000_000)
tensor[index]
try:
    local.write(remote).wait(60)
except slingrail.DeviceError as error:
    print(error)
"""
    if torch.version.hip:
        pytest.skip("on ROCm such a kernel ends the process")
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=200, check=False
    )
    assert b"queued earlier" in result.stdout, result.stderr


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_jax_array_is_sent_once_it_is_ready_and_is_never_written(join, dtype):
    jax = pytest.importorskip("jax")

    @jax.jit
    def slowly(matrix):
        matrix = jax.lax.fori_loop(0, 30, lambda _, it: it @ it / 8192, matrix)
        return (3 * matrix[: SHAPE[0], : SHAPE[1]]).astype(dtype)

    for _ in range(2):
        array, sink = slowly(jax.numpy.ones((8192, 8192))), np.zeros(SHAPE, dtype)
        local, remote = join(array, sink)
        assert array.device.platform == "gpu"
        with pytest.raises(slingrail.MismatchError, match="read-only here"):
            local.read(remote)
        array.delete()
        later = [jax.numpy.zeros(SHAPE, dtype).block_until_ready() for _ in range(4)]
        local.write(remote).wait()
        assert (sink.astype("f4") == 3).all() and later
