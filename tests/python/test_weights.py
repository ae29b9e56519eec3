"""Publishers and subscribers. The choosing of sources has its own tests, in the simulation."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import eventually
from simulated import OnGpu, Stream

import slingrail
from slingrail import _native
from slingrail.weights import Publisher, Shard, Subscriber

LONG = 120
MIB = 1 << 20


@pytest.fixture
def engine():
    with slingrail.Engine("one", provider="shm", timeout="60s") as it:
        yield it


def noise(shape, seed):
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def received(engine):
    return sum(rail["bytes"] for rail in engine.rails.values())


def test_uneven_rows_arrive_as_fused_columns_and_leave_notifications_alone(engines, tmp_path):
    a, b = engines
    whole, rows = np.zeros((301, 700), np.uint8), [0, 100, 100, 301]
    publishers = [
        Publisher(a, [Shard("w", whole[lo:hi], (lo, 0), whole.shape)], tmp_path, rank=at, ranks=3)
        for at, (lo, hi) in enumerate(itertools.pairwise(rows))
    ]
    fused = np.zeros((301, 400), np.uint8)
    boxes = [(fused[:, :123], (0, 577)), (fused[::-1, 123:], (0, 5))]
    subscriber = Subscriber(b, [Shard("w", *it, whole.shape) for it in boxes], tmp_path)
    assert subscriber.version is None
    b.connect(a.metadata).notify(b"the application's")
    for version in (3, 4, 9):
        whole[:] = wanted = noise(whole.shape, version)
        for publisher in reversed(publishers):
            publisher.publish(version)
        whole[:] = 0
        assert subscriber.pull(timeout=LONG) == subscriber.version == version
        assert (boxes[0][0] == wanted[:, 577:]).all() and (boxes[1][0] == wanted[:, 5:282]).all()
    assert a.notifications(timeout=LONG) == [("b", b"the application's")]
    assert not a.notifications() and not b.notifications()
    publishers[0].publish(10)
    with pytest.raises(slingrail.WaitTimeoutError):
        subscriber.pull(at_least=10, timeout=0.2)
    assert subscriber.pull(timeout=LONG) == 9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_round_as_pytorch_does(engine, tmp_path, dtype):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    lows = torch.tensor([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    values = (bits[:, None] | lows).view(torch.float32)
    model = {"float32": values, "transposed": values[:99].T, "steps": torch.tensor(7)}
    model |= {"float64": values[::9].double() * (1 + 1e-12), "bfloat16": values[:, 0].bfloat16()}
    wanted = {name: it.to(dtype) if it.is_floating_point() else it for name, it in model.items()}
    found = {name: torch.zeros(it.shape, dtype=it.dtype) for name, it in wanted.items()}
    with Publisher(engine, model, tmp_path, dtype=dtype) as publisher:
        publisher.publish(1)
        Subscriber(engine, found, tmp_path).pull(timeout=LONG)
    assert found.pop("steps") == 7
    for name, it in found.items():
        same = it.view(torch.int16) == wanted[name].view(torch.int16)
        assert (same | (it.isnan() & wanted[name].isnan())).all(), name


def test_a_module_brings_all_its_buffers_and_follows_storage_that_moves(engine):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        model.register_buffer("frequencies", torch.rand(3), persistent=False)
        return model

    trained, served, store = build(), build(), torch.distributed.HashStore()
    publisher, subscriber = Publisher(engine, trained, store), Subscriber(engine, served, store)
    for version in range(3):
        publisher.publish(version)
        assert subscriber.pull(at_least=version, timeout=LONG) == version
        assert all(map(torch.equal, trained.parameters(), served.parameters()))
        assert torch.equal(trained.frequencies, served.frequencies)
        trained[1].bias.data = torch.rand(9)
        if version:
            served[1].bias.share_memory_()
        else:
            served.double().float()
        trained.register_buffer(f"more{version}", torch.rand(5))
    served[0].weight.untyped_storage().resize_(0)
    assert subscriber.version is None


def test_what_does_not_fit_is_named_before_anything_moves(engine, tmp_path):
    model = [Shard("a", noise(8, 1), (0,), (8,)), Shard("w", noise(6, 2), (0,), (8,))]
    publisher, first = Publisher(engine, model, tmp_path), np.zeros(8, np.uint8)
    publisher.publish(1)
    subscriber = Subscriber(engine, wanted := {"a": first}, tmp_path)
    for wrong, words in [
        (np.zeros(8, np.uint8), r'holds \[6:8\] of "w"'),
        (np.zeros(6, np.uint8), r'"w" has the shape \[6\] here'),
        (np.zeros(8, np.int8), '"w" is of int8 here'),
        (Shard("lm_head", np.zeros(8), (0,), (8,)), 'has a tensor "lm_head"'),
        (bytes(8), '"w" is read-only'),
        (Shard("w", first[2:4], (0,), (8,)), "share memory"),
        (Shard("w", np.zeros(4, np.uint8), (5,), (8,)), "no box"),
        (Shard("w", np.zeros(4, np.uint8), (-1,), (8,)), "negative"),
        (Shard("w", np.zeros(4, np.uint8), None, (8,)), "integers"),
    ]:
        wanted["w"] = wrong
        with pytest.raises(slingrail.ArgumentError, match=words):
            subscriber.pull(timeout=LONG)
        assert not first.any() and subscriber.version is None
    with pytest.raises(slingrail.ArgumentError, match="cannot follow 1"):
        publisher.publish(1)
    for wrong in ({"rank": 1}, {"ranks": -1}, {"dtype": torch.int8}, {"name": "../up"}):
        with pytest.raises(slingrail.ArgumentError):
            Publisher(engine, model, tmp_path, **wrong)
    with pytest.raises(slingrail.ArgumentTypeError, match="directory"):
        Subscriber(engine, model, None)


def test_a_pull_is_whole_beside_a_trainer_that_never_pauses(engine, tmp_path):
    halves, is_over = np.zeros((2, MIB // 2), np.uint8), threading.Event()

    def train():
        shards = [[Shard("w", halves[at : at + 1], (at, 0), halves.shape)] for at in range(2)]
        ranks = [Publisher(engine, it, tmp_path, rank=at, ranks=2) for at, it in enumerate(shards)]
        for version in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            halves[:] = version % 251
            for publisher in ranks:
                publisher.publish(version)

    trainer, data, version = threading.Thread(target=train), np.zeros_like(halves), -1
    trainer.start()
    try:
        subscriber = Subscriber(engine, {"w": data}, tmp_path)
        for _ in range(10):
            version = subscriber.pull(at_least=version + 1, timeout=LONG)
            assert (data == version % 251).all()
    finally:
        is_over.set()
        trainer.join()


def test_a_restarted_trainer_replaces_the_old_versions_and_changed_tensors_are_restored(
    engine, tmp_path
):
    subscriber = Subscriber(engine, {"w": (data := np.zeros(MIB, np.uint8))}, tmp_path)
    trainers = [Publisher(engine, {"w": noise(MIB, seed)}, tmp_path) for seed in range(2)]
    for seed, publisher in enumerate(trainers):
        publisher.publish(5)
        assert subscriber.pull(at_least=5, timeout=LONG) == 5 and (data == noise(MIB, seed)).all()
    before = received(engine)
    assert subscriber.pull(timeout=LONG) == 5 and received(engine) == before
    data[77] ^= 1
    assert subscriber.pull(timeout=LONG) == 5 and (data == noise(MIB, 1)).all()


def test_subscribers_relay_and_never_pass_on_bad_bytes(engines, tmp_path):
    a, b = engines
    wanted, copies = noise(MIB, 1), np.zeros((4, MIB), np.uint8)
    publisher = Publisher(a, {"w": wanted}, tmp_path)
    first, second, third, fourth = (Subscriber(b, {"w": it}, tmp_path) for it in copies)
    publisher.publish(1)
    first.pull(timeout=LONG)
    copies[0, MIB // 2] ^= 1
    second.pull(timeout=LONG)
    assert (copies[1] == wanted).all()
    first.close()
    publisher.close()
    assert third.pull(timeout=LONG) == second.pull(timeout=LONG) == 1
    assert (copies[2] == wanted).all()
    copies[1:3, -1] ^= 1
    with pytest.raises(slingrail.NetworkError, match="checksum"):
        fourth.pull(timeout=LONG)
    assert fourth.version is None


def test_a_suspended_relay_is_passed_over(tmp_path):
    script = """
import sys, numpy as np, slingrail.weights
engine, data = slingrail.Engine("relay", provider="tcp"), np.zeros(1 << 20, np.uint8)
subscriber = slingrail.weights.Subscriber(engine, {"w": data}, sys.argv[1])
print(subscriber.pull(), flush=True)
sys.stdin.read()
"""
    pipes, data = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, np.zeros(MIB, np.uint8)
    with (
        subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as relay,
        slingrail.Engine("two", provider="tcp", timeout="60s") as engine,
    ):
        try:
            publisher = Publisher(engine, {"w": noise(MIB, 1)}, tmp_path)
            publisher.publish(1)
            assert relay.stdout.readline() == b"1\n"
            relay.send_signal(signal.SIGSTOP)
            assert Subscriber(engine, {"w": data}, tmp_path).pull(timeout=LONG) == 1
        finally:
            relay.kill()
    assert (data == noise(MIB, 1)).all()


def test_the_store_is_private_and_foreign_records_are_harmless(engine, tmp_path, caplog):
    subscriber = Subscriber(engine, {"w": np.zeros(8, np.uint8)}, tmp_path / "new")
    records = tmp_path / "new/slingrail-weights"
    (records / "slingrail.weights.trainer").write_bytes(b"SLRw\x63 of a later release")
    with pytest.raises(TimeoutError, match="no record"):
        subscriber.pull(timeout=0.1)
    eventually(lambda: "it has version 99" in caplog.text)
    publishers = [
        Publisher(engine, {"w": noise(8, 1)}, records.parent, name=it)
        for it in ("weights", "other")
    ]
    for version, publisher in enumerate(publishers):
        publisher.publish(version)
    assert subscriber.pull(timeout=LONG) == 0
    assert all(it.stat().st_mode & 0o077 == 0 for it in [records, *records.iterdir()])
    records.chmod(0o755)
    with pytest.raises(slingrail.StoreError, match="chmod"):
        Subscriber(engine, {}, records.parent)


def test_a_pull_ends_by_a_signal_or_with_its_engine(engine, tmp_path):
    subscriber = Subscriber(engine, {"w": np.zeros(8)}, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        subscriber.pull()
    threading.Timer(0.2, engine.close).start()
    with pytest.raises(slingrail.ClosedError):
        subscriber.pull()


@pytest.mark.skipif("SIM_ROCM_VERSION" not in os.environ, reason="needs scripts/with-sim rocm")
def test_gpu_shards_follow_their_stream_and_are_cast(engines, tmp_path, monkeypatch):
    fake = SimpleNamespace(version=SimpleNamespace(hip="7"), Tensor=())
    wanted = torch.randn(64, 2048)
    monkeypatch.setitem(sys.modules, "torch", fake)
    a, b = engines
    arenas = [_native.Arena((True, gpu), 2 * MIB) for gpu in range(3)]
    master, *served = (it.grow(2 * MIB) for it in arenas)
    float32, bfloat16 = (2, 32), (4, 16)
    late = OnGpu(master + MIB, 4096)
    late.current = stream = Stream()
    with a.register(OnGpu(master, 0).typed(float32, (64, 2048))) as it:
        a.register(wanted.numpy()).write(a.load(it.metadata)).wait()
    model = {"w": OnGpu(master, 0).typed(float32, (64, 2048)), "late": late}
    publisher = Publisher(a, model, tmp_path, dtype="bfloat16")
    stream.hold()
    stream.fill(late, 9)
    stream.release_soon()
    publisher.publish(1)
    subscribers = []
    for gpu, address in enumerate(served, 1):
        columns = OnGpu(address, 0, gpu).typed(bfloat16, (64, 1000), strides=(1024, 1))
        shards = [Shard("w", columns, (0, 7), (64, 2048))]
        shards.append(Shard("late", OnGpu(address + MIB, 4096, gpu), (0,), (4096,)))
        subscribers.append(Subscriber(b, shards, tmp_path))
        assert subscribers[-1].pull(timeout=LONG) == 1
        publisher.close()
        found = np.zeros(2 * MIB, np.uint8)
        with b.register(OnGpu(address, 2 * MIB, gpu)) as it:
            b.register(found).read(b.load(it.metadata)).wait()
        bits = wanted[:, 7:1007].bfloat16().view(torch.int16).numpy()
        assert (found.view(np.int16).reshape(-1, 1024)[:64, :1000] == bits).all()
        assert (found[MIB : MIB + 4096] == 9).all()
    for it in subscribers:
        it.close()


def test_a_view_that_changes_in_place_is_looked_at_anew(engine, tmp_path):
    source, array = torch.arange(16.0).view(4, 4), np.arange(4)
    model, found = {"w": source, "a": array}, {"w": torch.zeros(4, 4), "a": np.zeros(4, int)}
    with Publisher(engine, model, tmp_path) as publisher, Subscriber(engine, found, tmp_path) as it:
        changes = (
            source.t_,
            found["w"].t_,
            lambda: model.update(a=array[::-1]),
            lambda: array.fill(7),
        )
        for version, change in enumerate([lambda: None, *changes]):
            change()
            publisher.publish(version)
            it.pull(at_least=version, timeout=LONG)
            assert torch.equal(found["w"], source) and np.array_equal(found["a"], model["a"])
