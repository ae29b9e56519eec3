"""The GPU's casts and checksums, on the simulated ROCm, against PyTorch and the CPU's."""

import numpy as np
import pytest
import torch
from simulated import SimulatedCopy, needs_rocm
from views import scrambled

import slingrail
from slingrail.weights import Publisher, Shard, Subscriber

pytestmark = needs_rocm
# DLPack's codes.
CODES = {torch.float16: 2, torch.bfloat16: 4, torch.float32: 2, torch.float64: 2}


@pytest.fixture
def engine():
    with slingrail.Engine("both", provider="shm", timeout="60s") as opened:
        yield opened


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_casts_round_as_pytorch_does(engine, tmp_path, dtype):
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001], dtype=torch.int32)
    values = (halves[:, None] << 16 | lows).view(torch.float32)
    model = {"aligned": values, "unaligned": values[::5, 1:], "transposed": values[30_000:33_000].T}
    model |= {str(it): halves.short().view(it) for it in (torch.float16, torch.bfloat16)}
    model["float64"] = values[::9].double() * (1 + 1e-12)
    on_gpu = {}
    for name, it in model.items():
        bits = getattr(torch, f"int{8 * it.itemsize}")
        memory = torch.empty(0, dtype=bits).set_(it.untyped_storage()).numpy()
        on_gpu[name] = SimulatedCopy(memory, it.view(bits).numpy(), CODES[it.dtype]).tensor
    found = {name: torch.zeros(it.shape, dtype=dtype) for name, it in model.items()}
    with Publisher(engine, on_gpu, tmp_path, dtype=dtype) as publisher:
        publisher.publish(1)
        Subscriber(engine, found, tmp_path).pull(timeout=120)
    for name, it in found.items():
        wanted = model[name].to(dtype)
        same = (it == wanted) & (it.signbit() == wanted.signbit())
        assert (same | (it.isnan() & wanted.isnan())).all(), name


@pytest.mark.parametrize("gpu", ["publisher", "subscriber"])
def test_a_gpu_and_a_cpu_agree_on_the_checksum_of_any_box(engine, tmp_path, gpu):
    random, model, shards, checks = np.random.default_rng(3), {}, [], []
    for name, shape in enumerate([(70_001,), (64, 256), (37, 301), (3, 40, 48), (9, 8, 3, 3)] * 6):
        dtype = random.choice(["u1", "u2", "u4", "u8"])
        offset = [int(random.choice([0, 0, 1, length // 2])) for length in shape]
        sides = (
            scrambled(random, shape, dtype),
            scrambled(random, np.subtract(shape, offset), dtype),
        )
        copy = SimulatedCopy(*sides[gpu == "subscriber"])
        tensors = [side[1] for side in sides]
        checks.append((copy, tensors[0][tuple(slice(it, None) for it in offset)], tensors[1]))
        tensors[gpu == "subscriber"] = copy.tensor
        model[str(name)] = tensors[0]
        shards.append(Shard(str(name), tensors[1], offset, shape))
    with Publisher(engine, model, tmp_path) as publisher:
        publisher.publish(1)
        Subscriber(engine, shards, tmp_path).pull(timeout=120)
    for copy, wanted, found in checks:
        copy.fetch()
        assert np.array_equal(found, wanted)
