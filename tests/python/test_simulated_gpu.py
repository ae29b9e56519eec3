"""GPU memory that comes by DLPack, and the pool's allocator, on the simulated ROCm."""

import ctypes
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from simulated import OnGpu, loaded_hip

import slingrail
from slingrail import _native

pytestmark = pytest.mark.skipif(
    "SIM_ROCM_VERSION" not in os.environ, reason="needs scripts/with-sim rocm"
)
MIB = 1 << 20


def test_an_arena_grows_under_its_registration(engines):
    a, b = engines
    arena, data = _native.Arena((True, 3), 64 * MIB), np.random.default_rng(1).bytes(6 * MIB)
    address, source = arena.grow(2 * MIB), a.register(data)
    small = b.register(OnGpu(address, 2 * MIB))
    early = source[: 2 * MIB].write(a.load(small.metadata), post=False)
    assert arena.grow(6 * MIB) == address
    with pytest.raises(slingrail.DeviceError, match="reserve more"):
        arena.grow(66 * MIB)
    large = b.register(OnGpu(address, 6 * MIB))
    early.post().wait()
    source[2 * MIB :].write(a.load(large.metadata)[2 * MIB :]).wait()
    found = bytearray(6 * MIB)
    a.register(found).read(a.load(large.metadata)).wait()
    assert found == data
    small.close()
    large.close()


def test_an_arena_that_grows_often_takes_few_slices_and_still_reaches_its_limit():
    arena, slices = _native.Arena((True, 3), 400 * MIB), set()
    hip, word = loaded_hip(), ctypes.c_size_t
    for size in range(2 * MIB, 401 * MIB, 2 * MIB):
        base, length, last = word(), word(), word(arena.grow(size) + size - 1)
        assert not hip.hipMemGetAddressRange(ctypes.byref(base), ctypes.byref(length), last)
        assert base.value + length.value - last.value <= size // 16 + 2 * MIB
        slices.add(base.value)
    assert 16 < len(slices) < 70


def test_the_allocator_gives_memory_that_transfers_take(engines):
    a, b = engines
    word = ctypes.c_size_t
    allocate, free = _native.allocator_functions(True)
    allocate = ctypes.CFUNCTYPE(word, word, ctypes.c_int, word)(allocate)
    free = ctypes.CFUNCTYPE(None, word, word, ctypes.c_int, word)(free)
    assert allocate(1 << 50, 2, 0) == 0
    addresses, found = [allocate(MIB, gpu, 0) for gpu in (2, 5)], bytearray(MIB)
    with (
        a.register(OnGpu(addresses[0], MIB)) as ours,
        b.register(OnGpu(addresses[1], MIB)) as theirs,
    ):
        a.register(b"x" * MIB).write(remote := a.load(theirs.metadata)).wait()
        ours.read(remote).wait()
        a.register(found).read(a.load(ours.metadata)).wait()
    assert found == b"x" * MIB
    free(addresses[0], MIB, 2, 0)
    with pytest.raises(slingrail.Error):
        a.register(OnGpu(addresses[0], MIB))


def test_streams_that_block_the_copies_which_they_wait_for_are_let_go(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7"), Tensor=())
    )
    arena = _native.Arena((True, 0), 2 * MIB)
    hip = loaded_hip()
    # They take all four hardware queues of the priority that our copies have.
    handles = [ctypes.c_void_p() for _ in range(4)]
    with slingrail.Engine("a", provider="tcp", timeout="1s") as engine:
        ours, theirs = map(engine.register, [OnGpu(arena.grow(2 * MIB), 2 * MIB), bytes(2 * MIB)])
        read = ours.read(engine.load(theirs.metadata))
        read.wait()
        assert not any(hip.hipStreamCreateWithPriority(ctypes.byref(it), 1, -1) for it in handles)
        first, gate = ctypes.c_void_p(), threading.Event()
        pause = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait(60))
        assert not hip.hipStreamCreateWithFlags(ctypes.byref(first), 1)
        assert not hip.hipLaunchHostFunc(first, pause, None)
        read.post(after=SimpleNamespace(cuda_stream=first.value, device_index=0))
        for handle in handles:
            read.hold(SimpleNamespace(cuda_stream=handle.value, device_index=0))
        gate.set()
        assert not any(hip.hipStreamSynchronize(it) for it in handles)
        with pytest.raises(slingrail.DeviceError, match="while a stream waited for it"):
            read.wait()
        read.post().wait()
