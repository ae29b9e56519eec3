"""Tensors whose elements lie in different orders on the two sides."""

import itertools
import mmap
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from simulated import SimulatedCopy, Stream, needs_rocm
from views import noise, scrambled

import slingrail

MIB = 1 << 20


def cases(seed, count):
    random = np.random.default_rng(seed)
    shapes = [(64, 64), (37, 301), (128, 72), (3, 40, 48), (24, 16, 3, 3), (5, 2, 32, 4, 16)]
    for _, shape in zip(range(count), itertools.cycle(shapes)):
        dtype = random.choice(["u1", "u2", "u4", "u8"])
        yield scrambled(random, shape, dtype), scrambled(random, shape, dtype)


def the_same_view_of_a_copy(memory, view):
    copy = memory.copy()
    first = (view.ctypes.data - memory.ctypes.data) // view.itemsize
    return copy, as_strided(copy.reshape(-1)[first:], view.shape, view.strides)


@pytest.mark.parametrize(
    "gpus", [0, pytest.param(1, marks=needs_rocm), pytest.param(2, marks=needs_rocm)]
)
@pytest.mark.parametrize("operation", ["read", "write"])
def test_any_two_orders_give_numpys_result_and_touch_nothing_else(join, operation, gpus):
    for sides in cases(gpus, 36 if gpus else 150):
        (memory, sink), (_, source) = sides if operation == "read" else sides[::-1]
        wanted, view = the_same_view_of_a_copy(memory, sink)
        view[...] = source
        copies = [SimulatedCopy(*side) for side in sides[:gpus]]
        local, remote = join(*[it.tensor for it in copies], *[it[1] for it in sides[gpus:]])
        getattr(local, operation)(remote).wait()
        for it in copies:
            it.fetch()
        assert np.array_equal(memory, wanted), [(it.shape, it.strides) for _, it in sides]


@pytest.mark.parametrize("shape", [(4096, 14336), (3, 3 * MIB), (3 * MIB, 3), (300, 100_000)])
def test_a_large_weight_is_transposed_both_ways(join, shape):
    theirs, ours = noise(*shape, dtype="u1"), np.zeros(shape[::-1], "u1").T
    local, remote = join(ours, theirs)
    local.read(remote).wait()
    for part in np.s_[::61], np.s_[:, ::67], np.s_[-1], np.s_[:, -1]:
        assert np.array_equal(ours[part], theirs[part])
    wanted, theirs[:] = theirs.copy(), 0
    local.write(remote).wait()
    assert np.array_equal(theirs, wanted)


def test_pages_plain_tensors_and_odd_elements_share_one_transfer_and_one_notification(
    engines, join
):
    source = {
        "plain": noise(8, 99),
        "turned": noise(8, 64, 48),
        "rgb": noise(8, 70, 50, 3, dtype="u1"),
    }
    sink = {
        "plain": np.zeros((8, 99), "u2"),
        "turned": np.zeros((8, 48, 64), "u2").swapaxes(1, 2),
        "rgb": np.zeros((8, 50, 70, 3), "u1").swapaxes(1, 2),
    }
    local, remote = join(source, sink)
    transfer = local.write(remote, [1, 5, 2], [7, 0, 3], post=False)
    for _ in range(3):
        transfer.post(b"landed")
        assert engines[1].notifications(timeout=60) == [("a", b"landed")]
        for name, it in sink.items():
            assert np.array_equal(it[[7, 0, 3]], source[name][[1, 5, 2]]) and not it[4:7].any()
        transfer.wait()
        for it in source.values():
            it += 1
    assert not engines[1].notifications()


def test_many_at_once_all_end(join):
    source, sink = noise(300, 64, 64), np.zeros((300, 64, 64), "u2").swapaxes(1, 2)
    local, remote = join(sink, source)
    slingrail.wait_all([local[at].read(remote[at]) for at in range(300)])
    assert np.array_equal(sink, source)


def test_a_bad_page_is_an_error(join, tmp_path):
    with open(tmp_path / "cut", "w+b") as file:
        file.truncate(MIB)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), MIB), "u1").reshape(1024, 1024)
        local, remote = join(mapped.T, source := noise(1024, 1024, dtype="u1"))
        local.read(remote).wait()
        assert np.array_equal(mapped.T, source)
        file.truncate(MIB // 2)
    for operation in local.read, local.write:
        with pytest.raises(slingrail.ArgumentError, match="local memory cannot be"):
            operation(remote).wait()


def test_a_read_only_side_is_refused_at_once(join):
    local, remote = join(noise(64, 64).T, np.frombuffer(bytes(8192), "u2").reshape(64, 64))
    with pytest.raises(slingrail.MismatchError, match="read-only"):
        local.write(remote, post=False)


def test_a_silent_peer_holds_up_no_other_and_fails_all_of_its_own(start_target):
    silent, healthy, sink = (
        start_target("silent"),
        start_target("healthy"),
        noise(2 * MIB, dtype="u1"),
    )
    with slingrail.Engine("reader", provider="tcp", timeout="3s") as engine:
        local, remotes = (
            engine.register(sink[::2]),
            [engine.load(it.metadata) for it in (silent, healthy)],
        )
        silent.suspend()
        stalled = [local.read(remotes[0]) for _ in range(200)]
        local.read(remotes[1]).wait()
        assert (sink[::2] == 7).all() and not stalled[0].done()
        stalled.pop(0).cancel()
        for transfer in stalled:
            with pytest.raises(slingrail.NetworkError):
                transfer.wait(60)


@needs_rocm
def test_it_follows_a_stream_and_a_stream_follows_it(join, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7")))
    ours, theirs = np.zeros((64, 64), "u1"), np.zeros((64, 64), "u1")
    copy, before, after = SimulatedCopy(ours, ours.T), Stream(), Stream()
    local, remote = join(copy.tensor, theirs)
    before.hold()
    before.fill(copy.tensor, 9)
    local.write(remote, after=before).cancel()
    transfer = local.write(remote, after=before).hold(after)
    with pytest.raises(slingrail.WaitTimeoutError):
        transfer.wait(0.1)
    assert not theirs.any() and not after.is_idle()
    before.hold(False)
    transfer.wait()
    assert (theirs == 9).all()
