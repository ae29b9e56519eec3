"""An argument means what it means in NumPy, or is refused before anything moves."""

import collections
import copy
import datetime
import logging
import pickle
import random

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import slingrail

TYPES = ["u1", "i2", "f4", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
ELEMENTS = 4000


def random_strides(rng, shape, may_repeat):
    """In elements: with gaps, reversals and permuted axes, and at times expanded or folded."""
    strides, width = [0] * len(shape), 1
    for axis in rng.sample(range(len(shape)), len(shape)):
        step = rng.choice([1, 1, 1, 2, -1])
        strides[axis], width = width * step, width * abs(step) * shape[axis]
    if may_repeat and rng.random() < 0.2:
        strides[rng.randrange(len(shape))] = rng.choice([0, 0, 1, 2])
    return strides


def random_place(rng, shape, near):
    """An offset and strides. `near` is an earlier place, which it often meets or interleaves with."""
    strides = near[1] if near and rng.random() < 0.5 else random_strides(rng, shape, True)
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    low, high = -sum(min(it, 0) for it in reaches), ELEMENTS - 1 - sum(max(it, 0) for it in reaches)
    offset = near[0] + rng.randint(-2, 2) if near and rng.random() < 0.4 else rng.randint(low, high)
    return max(low, min(offset, high)), strides


def view(base, shape, place):
    strides = [it * base.itemsize for it in place[1]]
    return np.ndarray(shape, base.dtype, base.view("u1"), place[0] * base.itemsize, strides)


def random_pages(rng, length):
    """Ours and theirs, as lists."""
    count = rng.choice([0, 1, 2, length])

    def one():
        kind = rng.choice(["distinct", "distinct", "repeated", "mask"])
        if kind == "repeated":
            return rng.choices(range(length), k=count)
        chosen = rng.sample(range(length), min(count, length))
        return [at in chosen for at in range(length)] if kind == "mask" else chosen

    return one(), one()


def as_users_hold(rng, pages):
    forms = [list, tuple, np.array, torch.tensor, jax.numpy.array, lambda it: list(np.array(it))]
    return rng.choice(forms if pages else forms[:3])(pages)


def test_random_views_pages_overlaps_and_types_agree_with_numpy_or_move_nothing(engines):
    (a, b), rng, outcomes = engines, random.Random(1), collections.Counter()
    for _ in range(600):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 3))]
        axis = rng.randrange(-len(shape), len(shape))
        shape[axis] = rng.choice([2, 5, 5, 70 if len(shape) < 3 else 4])
        dtype = np.dtype(rng.choice(TYPES))
        sources = np.frombuffer(bytearray(rng.randbytes(ELEMENTS * dtype.itemsize)), dtype)
        sinks = sources if rng.random() < 0.4 else np.zeros_like(sources)
        places = []
        for _ in range(2 * rng.randint(1, 3)):
            places.append(random_place(rng, shape, places and rng.choice(places)))
        pages = random_pages(rng, shape[axis]) if rng.random() < 0.6 else None

        # NumPy moves each element's number, which also tells whether the order matters.
        numbers, given = np.arange(ELEMENTS), collections.defaultdict(set)
        wanted = sinks.view(f"V{dtype.itemsize}").copy()
        for source, sink in zip(places[::2], places[1::2], strict=True):
            origin, target = (
                np.moveaxis(view(numbers, shape, it), axis, 0) for it in (source, sink)
            )
            if pages:
                origin, target = origin[pages[0]], target[pages[1]]
            wanted[target] = sources.view(wanted.dtype)[origin]
            for to, number in zip(target.flat, origin.flat, strict=True):
                given[to].add(number)
        changed = {to for to, its in given.items() if its != {to}}
        is_ambiguous = any(len(it) > 1 for it in given.values()) or (
            sinks is sources and not changed.isdisjoint(set().union(*given.values()))
        )

        before, writes = sinks.tobytes(), rng.random() < 0.5
        ours = [view(sources, shape, it) for it in places[::2]]
        theirs = [view(sinks, shape, it) for it in places[1::2]]
        if not writes:
            ours, theirs, pages = theirs, ours, pages and pages[::-1]
        with a.register(ours) as local, b.register(theirs) as offered:
            start, lists = local.write if writes else local.read, pages or ()
            try:
                start(
                    a.load(offered.metadata), *(as_users_hold(rng, it) for it in lists), axis=axis
                ).wait()
            except slingrail.ArgumentError:
                assert is_ambiguous and sinks.tobytes() == before
                outcomes["refused"] += 1
            else:
                assert sinks.tobytes() == wanted.tobytes()
                outcomes["ordered" if is_ambiguous else "moved"] += 1
    assert outcomes["moved"] > 200 and outcomes["refused"] > 50 and outcomes["ordered"] > 20


def test_pages_move_within_one_cache_whose_keys_and_values_are_interleaved(engines):
    engine, cache = engines[0], np.arange(8 * 2 * 16).reshape(8, 2, 16)
    wanted, ours = cache.copy(), engine.register({"k": cache[:, 0], "v": cache[:, 1]})
    own = engine.load(ours.metadata)
    ours.write(own, [0, 2], [1, 7]).wait()
    wanted[[1, 7]] = wanted[[0, 2]]
    with pytest.raises(slingrail.ArgumentError, match='source "k" overlaps the destination "k"'):
        ours.select("k").write(own.select("k"), [0, 1], [1, 0])
    assert (cache == wanted).all()


def test_a_destination_that_shares_memory_is_named(join):
    local, remote = join({"bias": torch.zeros(1).expand(4)}, {"bias": torch.arange(4.0)})
    with pytest.raises(slingrail.ArgumentError, match='elements of "bias" share memory here'):
        local.read(remote)
    flat = np.zeros(8)
    local, remote = join({"all": np.ones(8), "half": np.ones(4)}, {"all": flat, "half": flat[2:6]})
    with pytest.raises(slingrail.ArgumentError, match='"all" and "half" share memory at the peer'):
        local.write(remote)
    assert not flat.any()


def test_a_mask_of_another_length_is_refused(join):
    local, remote = join(np.zeros(4), np.ones(5))
    with pytest.raises(slingrail.MismatchError, match="5 pages at the peer, and the mask has 4"):
        local.read(remote, [True, False, False, True])


def test_what_cannot_be_registered_is_named(engines):
    offloaded = torch.ones(8)[4:]
    offloaded.untyped_storage().resize_(4)
    for tensor in [
        None,
        "text",
        torch.empty(1, device="meta"),
        torch.eye(2).to_sparse(),
        np.array([None]),
        np.ma.array([1, 2], mask=[0, 1]),
        offloaded,
    ]:
        with pytest.raises(slingrail.ArgumentError, match="'layer.bad', a .* cannot be registered"):
            engines[0].register({"layer": {"bad": tensor}})
    with pytest.raises(slingrail.ArgumentError, match="two tensors have the name 'a.b'"):
        engines[0].register({"a.b": b"", "a": {"b": b""}})


def test_pages_that_are_no_list_of_integers_are_refused(join):
    local, remote = join(np.zeros(4), np.zeros(4))
    for pages in [0.5], np.zeros(2), np.zeros((1, 1), int), 3, [1 << 70], {1, 0}, b"\1", [[0]]:
        with pytest.raises(slingrail.ArgumentError, match="pages are one list or array"):
            local.read(remote, pages)
    local, remote = join(np.zeros(17 << 20, "u1"), np.zeros(34 << 20, "u1")[::2])
    with pytest.raises(slingrail.ArgumentError, match="contiguous at the peer"):
        local.read(remote)


def test_every_exception_is_slingrails_and_of_the_kind_that_python_would_raise(engines, join):
    engine, (local, remote) = engines[0], join(np.zeros(4), np.zeros(4))
    transfer, endless = local.read(remote), []
    endless.append(endless)
    cases = [
        (IndexError, lambda: remote[4]),
        (IndexError, lambda: local[0, 0]),
        (IndexError, lambda: local[1 << 80]),
        (KeyError, lambda: local.select("missing")),
        (TypeError, lambda: local.select(["a"])),
        (TypeError, lambda: local[True]),
        (TypeError, lambda: local[[0]]),
        (TypeError, lambda: local[torch.tensor([0])]),
        (TypeError, lambda: local["name"]),
        (ValueError, lambda: local[::0]),
        (ValueError, lambda: local[0.5:]),
        (ValueError, lambda: local.read(remote, [0], axis=-2)),
        (ValueError, lambda: local.read(remote, [0], axis=1 << 80)),
        (TypeError, lambda: local.read(remote, [0], axis=0.0)),
        (TypeError, lambda: local.read(local)),
        (TypeError, lambda: local.read(remote, notify="text")),
        (TypeError, lambda: local.read(remote, after=True)),
        (TypeError, lambda: remote.peer.notify(7)),
        (TypeError, lambda: transfer.wait("1s")),
        (TypeError, lambda: transfer.hold(None)),
        (ValueError, lambda: transfer.wait(float("nan"))),
        (TypeError, lambda: engine.notifications("long")),
        (TypeError, lambda: engine.load("metadata")),
        (TypeError, lambda: engine.connect(None)),
        (ValueError, lambda: engine.register(endless)),
        (ValueError, lambda: engine.register({"\ud800": b""})),
        (TypeError, lambda: slingrail.Engine(7)),
        (ValueError, lambda: slingrail.Engine("a", timeout="soon")),
        (TypeError, lambda: pickle.dumps(remote)),
        (TypeError, lambda: copy.deepcopy(local)),
    ]
    for kind, call in cases:
        with pytest.raises(kind) as raised:
            call()
        assert isinstance(raised.value, slingrail.Error)


@pytest.mark.parametrize(
    ("level", "number"), [(logging.INFO, 20), ("WARNING", 30), ("trace", 5), (logging.CRITICAL, 50)]
)
def test_durations_and_levels_are_taken_as_users_hold_them(level, number):
    logger, minute = logging.getLogger("slingrail"), datetime.timedelta(minutes=1)
    try:
        with slingrail.Engine("a", provider="shm", timeout=minute, log=level) as engine:
            assert logger.level == number and engine._native.timeout() == 60
            tensors = engine.register([bytearray(4), b"data"])
            remote = engine.load(tensors.metadata).select(1)
            tensors.select(0).read(remote, notify=bytearray(b"read")).wait(minute)
            assert engine.notifications(minute) == [("a", b"read")]
            assert engine.notifications(np.timedelta64(10_000_000, "ns")) == []
    finally:
        logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize("keyword", ["nics", "a\x1b[2J\r\u202e"])
def test_a_setting_that_an_error_quotes_stays_text(keyword):
    with pytest.raises(slingrail.Error, match=r"(?i)a.\[2J") as raised:
        slingrail.Engine("engine", **{keyword: "a\x1b[2J\r\u202e"})
    assert str(raised.value).isprintable()
