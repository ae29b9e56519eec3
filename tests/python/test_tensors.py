"""What can be registered, and which bytes each kind of transfer moves."""

import array
import gc
import mmap
import random
import weakref
import zlib

import jax
import ml_dtypes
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


def test_the_owner_of_read_only_tensors_refuses_a_write_whatever_the_writer_believes(engines):
    (a, b), weights, copy = engines, noise(300), np.zeros(300, np.int16)
    offered, local = b.register({"w": weights}, read_only=True), a.register({"w": copy})
    with pytest.raises(slingrail.MismatchError, match='"w" is read-only at the peer'):
        local.write(a.load(offered.metadata))
    with pytest.raises(slingrail.MismatchError, match='"w" is read-only here'):
        offered.read(b.load(local.metadata))
    # The record ends with the tensor's flag, region and offset.
    altered = offered.metadata[:-7] + b"\1\0\0"
    with pytest.raises(slingrail.Error, match="read-only") as refusal:
        local.write(a.load(altered + zlib.crc32(altered).to_bytes(4, "little"))).wait()
    assert not isinstance(refusal.value, slingrail.MismatchError | slingrail.MetadataError)
    local.read(a.load(offered.metadata)).wait()
    assert (weights == noise(300)).all() and (copy == weights).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_numpys_added_types_meet_pytorchs(join, dtype):
    source = np.arange(12).reshape(3, 4).astype(getattr(ml_dtypes, dtype)).T
    sink = torch.zeros(4, 3, dtype=getattr(torch, dtype))
    local, remote = join(source, sink)
    local.write(remote).wait()
    assert local.info == {"": ((4, 3), dtype)}
    assert sink.float().tolist() == source.astype("f4").tolist()


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "bfloat16", "float8_e4m3fn"])
def test_a_jax_array_is_read_and_never_written(join, dtype):
    array = (jax.numpy.ones((50, 20)) @ jax.numpy.ones((20, 30))).astype(dtype)
    wanted = np.array(array)
    sink = np.zeros_like(wanted)
    local, remote = join(sink, array)
    with pytest.raises(slingrail.MismatchError, match="read-only at the peer"):
        local.write(remote)
    own, other = join(array, sink)
    with pytest.raises(slingrail.MismatchError, match="read-only here"):
        own.read(other)
    array.delete()
    local.read(remote).wait()
    assert (sink == wanted).all()


def test_dlpacks_flag_for_read_only_memory_is_honoured(join):
    frozen = noise(5)
    frozen.flags.writeable = False
    local, remote = join(np.zeros(5, np.int16), OnlyDLPack(frozen))
    with pytest.raises(slingrail.MismatchError, match="read-only at the peer"):
        local.write(remote)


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
