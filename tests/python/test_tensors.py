"""What can be registered, and which bytes each kind of transfer moves."""

import array
import gc
import mmap
import random
import weakref
import zlib

import numpy as np
import pytest
import torch

import slingrail


def noise(*shape, dtype=np.int16):
    return np.random.default_rng(shape).integers(1, 30000, shape).astype(dtype)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_state_dict_with_tied_empty_and_odd_tensors(join):
    def model(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Embedding(500, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 500)
        made = torch.nn.Sequential(*layers).bfloat16()
        made[2].weight = made[0].weight
        made.register_buffer("empty", torch.empty(0, 3))
        made.register_buffer("mask", torch.rand(5, 7).T > 0.5)
        made.register_buffer("scales", torch.rand(9).to(torch.float8_e4m3fn))
        return made.state_dict(keep_vars=True)

    ours, theirs = model(1), dict(reversed(model(2).items()))
    local, remote = join(ours, theirs)
    assert remote.info["2.weight"] == ((500, 64), "bfloat16") and remote.info == local.info
    transfer = local.read(remote)
    transfer.wait()
    assert all(torch.equal(ours[name].double(), theirs[name].double()) for name in ours)
    assert transfer.nbytes == sum(it.nbytes for it in ours.values()) - ours["0.weight"].nbytes


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "complex64"])
@pytest.mark.parametrize("wrap", [lambda it: it, memoryview, OnlyDLPack, torch.from_numpy])
def test_every_library_names_a_type_alike(join, dtype, wrap):
    source, sink = noise(6, 5, dtype=dtype), np.zeros((5, 6), dtype).T
    local, remote = join(wrap(source), torch.from_numpy(sink))
    local.write(remote).wait()
    assert local.info == {"": ((6, 5), dtype)} and (sink == source).all()


def test_plain_buffers_and_read_only_memory(join, tmp_path):
    (tmp_path / "weights").write_bytes(b"from a file")
    with (tmp_path / "weights").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    ours = [bytearray(11), bytearray(5), array.array("d", [0]), bytearray()]
    local, remote = join(ours, [mapped, b"bytes", np.array([0.5]), b""])
    local.read(remote).wait()
    assert ours == [b"from a file", b"bytes", array.array("d", [0.5]), b""]


def test_an_immutable_object_is_never_written(join):
    constant = bytes(bytearray(b"constant"))
    local, remote = join(bytearray(8), constant)
    with pytest.raises(slingrail.MismatchError, match="read-only at the peer"):
        local.write(remote)
    local, remote = join(constant, bytearray(8))
    with pytest.raises(slingrail.MismatchError, match="read-only here"):
        local.read(remote)
    assert constant == b"constant"


def random_view(rng, shape):
    """Of that shape, in a larger array, with gaps, reversals and permuted axes."""
    steps, order = (
        [rng.choice([1, 1, 2, -1, -3]) for _ in shape],
        rng.sample(range(len(shape)), len(shape)),
    )
    base = noise(*(shape[axis] * abs(steps[axis]) for axis in order), rng.choice([1, 1, 2]))
    view = base[..., 0].transpose(np.argsort(order))
    return base, view[tuple(slice(None, None, step) for step in steps)]


def test_any_two_layouts_and_any_pages_agree_with_numpy(join):
    rng = random.Random(1)
    for _ in range(150):
        shape = [rng.choice([1, 2, 5]) for _ in range(rng.randint(1, 4))]
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([3, 90])
        (_, source), (base, sink) = random_view(rng, shape), random_view(rng, shape)
        base[...] = 0
        local, remote = join(source, sink)
        wanted = source.copy()
        if rng.random() < 0.7:
            count = rng.choice([0, 2, shape[axis] - 1])
            ours, theirs = (rng.sample(range(shape[axis]), count) for _ in range(2))
            wanted[...] = 0
            np.moveaxis(wanted, axis, 0)[theirs] = np.moveaxis(source, axis, 0)[ours]
            local.write(remote, ours, np.array(theirs, np.int32), axis=axis).wait()
        else:
            local.write(remote).wait()
        assert (sink == wanted).all() and np.count_nonzero(base) == np.count_nonzero(wanted)


@pytest.mark.parametrize(
    "index", [np.s_[:, 2:4], np.s_[-1], np.s_[..., ::-2], np.s_[1, ..., 3], np.s_[4:2]]
)
def test_an_index_takes_the_same_part_of_every_tensor(join, index):
    layers = [noise(5, 6, 8), noise(5, 6, 8) + 1]
    sinks = [np.zeros_like(layer[index], order="C") for layer in layers]
    local, remote = join(sinks, layers)
    local.read(remote[index]).wait()
    assert all((sink == layer[index]).all() for sink, layer in zip(sinks, layers, strict=True))


def test_pages_of_every_layer_between_caches_of_different_sizes(join):
    ours, theirs = torch.zeros(4, 300, 128).unbind(), torch.rand(4, 1000, 128).unbind()
    here, there = torch.randperm(300)[:200], torch.randperm(1000)[:200]
    local, remote = join(ours, theirs)
    local.read(remote, here, there).wait()
    for sink, source in zip(ours, theirs, strict=True):
        assert torch.equal(sink[here], source[there]) and sink.any(1).sum() == 200


@pytest.mark.parametrize(
    ("changes", "arguments", "words"),
    [
        ({"w": np.ones((4, 3), "f4")}, (), r'"w" has the shape \[3, 4\] here, and \[4, 3\] at'),
        ({"w": np.ones((3, 4), "i4")}, (), '"w" is of float32 here, and of int32 at'),
        ({"w": np.ones((3, 4), ">f4")}, (), '"w" is of float32 here, and of >f at'),
        ({"extra": np.ones(1)}, (), 'we have no tensor "extra"'),
        ({"w": None}, (), 'the peer has no tensor "w"'),
        ({}, ([0, 3],), '"w" has 3 pages here, so there is no page 3'),
        ({}, ([0], [-1]), "at the peer, so there is no page -1"),
        ({}, ([0], [0, 1]), "1 pages here, and 2 at the peer"),
    ],
)
def test_a_mismatch_names_the_tensor_and_nothing_moves(join, changes, arguments, words):
    ours = {"b": np.zeros(8, "f4"), "w": np.zeros((3, 4), "f4")}
    theirs = {name: it + 1 for name, it in ours.items()} | changes
    local, remote = join(ours, {name: it for name, it in theirs.items() if it is not None})
    with pytest.raises(slingrail.MismatchError, match=words):
        local.read(remote, *arguments)
    assert not ours["b"].any() and remote.peer.counters["bytes"] == 0


def test_bad_arguments_are_named(engines, join):
    for tensor in [
        None,
        "text",
        torch.empty(1, device="meta"),
        torch.eye(2).to_sparse(),
        np.array([None]),
    ]:
        with pytest.raises(slingrail.ArgumentError, match="'layer.bad', a .* cannot be registered"):
            engines[0].register({"layer": {"bad": tensor}})
    with pytest.raises(slingrail.ArgumentError, match="2 tensors have the name 'a.b'"):
        engines[0].register({"a.b": b"", "a": {"b": b""}})
    local, remote = join(np.zeros(4), np.zeros(4))
    for pages in [
        [0.5],
        np.zeros(2),
        np.zeros((1, 1), int),
        torch.ones(1, dtype=bool),
        3,
        [1 << 70],
    ]:
        with pytest.raises(slingrail.ArgumentError, match="pages are one list or array"):
            local.read(remote, pages)
    with pytest.raises(IndexError, match=r"of shape \[4\]"):
        remote[4]
    with pytest.raises(KeyError, match="missing"):
        local.select("missing")
    with pytest.raises(slingrail.SettingError, match="timeout"):
        slingrail.Engine("a", timeout="soon")
    local, remote = join(np.zeros((5000, 5000), "u1"), np.zeros((5000, 5000), "u1").T)
    with pytest.raises(slingrail.ArgumentError, match="lay that tensor out alike"):
        local.read(remote)


def test_a_tensor_lives_while_it_is_registered_and_no_longer(engines):
    tensor = noise(1000)
    watch, registered = weakref.ref(tensor), engines[1].register(tensor)
    part, local = registered[:10], engines[0].register(np.zeros(10, np.int16))
    del tensor, registered
    gc.collect()
    remote = engines[0].load(part.metadata)
    local.read(remote).wait()
    assert watch() is not None
    part.close()
    assert watch() is None
    with pytest.raises(slingrail.RefusedError, match="deregistered"):
        local.read(remote).wait()
    with pytest.raises(slingrail.ClosedError):
        _ = part.metadata


def test_damaged_metadata_is_refused_or_harmless(engines):
    a, b = engines
    exported, local = (
        b.register({"w": noise(3, 4), "e": noise(0)}),
        a.register(np.zeros((3, 4), np.int16)),
    )
    good, rng = exported.metadata, random.Random(1)
    for bad in [b.metadata, good[:4] + b"\2" + good[5:], *(good[:cut] for cut in range(len(good)))]:
        with pytest.raises(slingrail.MetadataError):
            a.load(bad)
    outcomes = set()
    for _ in range(3000):
        altered, at = bytearray(good[:-4]), -rng.randint(2, 45)
        altered[at : at + 1] = rng.choice(
            [rng.randbytes(1), b"\xff" * 9 + b"\1", b"\xfe" * 8 + b"\x7f"]
        )
        try:
            remote = a.load(altered + zlib.crc32(altered).to_bytes(4, "little"))
            local[::-1].read(remote.select("w")[::-1]).wait()
            outcomes.add("moved")
        except (slingrail.Error, LookupError) as error:
            outcomes.add(type(error).__name__)
    assert outcomes >= {"moved", "MetadataError", "MismatchError"}
