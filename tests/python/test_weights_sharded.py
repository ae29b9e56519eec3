"""Weights that PyTorch and JAX have sharded, each in processes of their own."""

import os
import subprocess
import sys

import numpy as np

import slingrail
from slingrail.weights import Subscriber

FSDP = """
import multiprocessing, sys, torch, slingrail
from slingrail.weights import Publisher, Subscriber
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def build(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(*it) for it in [(7, 12), (12, 9), (9, 3)]))

def run(rank):
    store = torch.distributed.FileStore(sys.argv[1], 4)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=4, store=store)
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), build(1)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model[2], mesh=mesh)
    fully_shard(model, mesh=mesh["dp"])
    engine = slingrail.Engine(f"rank {rank}", provider="shm")
    publisher = Publisher(engine, model, store, rank=rank, ranks=4, dtype=torch.bfloat16)
    publisher.publish(1)

    served, wanted = build(2).bfloat16(), build(1).bfloat16()
    assert Subscriber(engine, served, store).pull(timeout=120) == 1
    assert all(map(torch.equal, served.parameters(), wanted.parameters()))
    part = distribute_tensor(torch.zeros(9, 12).bfloat16(), mesh, [Replicate(), Shard(0)])
    assert Subscriber(engine, {"1.weight": part}, store).pull(timeout=120) == 1
    assert torch.equal(part.to_local(), wanted[1].weight.chunk(2)[rank % 2])
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    try:
        Publisher(engine, {"total": partial}, store, name="other").publish(1)
        sys.exit("a partial sum was published")
    except slingrail.ArgumentError as error:
        assert "total" in str(error)
    torch.distributed.barrier()

ranks = [multiprocessing.get_context("fork").Process(target=run, args=[it]) for it in range(4)]
for it in ranks:
    it.start()
sys.exit(any([it.join() or it.exitcode for it in ranks]))
"""

JAX = """
import sys, jax, numpy as np, slingrail
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from slingrail.weights import Publisher

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
whole, specs = np.arange(96, dtype=np.float32).reshape(8, 12), {"both": "xy", "half": (None, "x")}
model = {it: jax.device_put(whole, NamedSharding(mesh, PartitionSpec(*specs[it]))) for it in specs}
publisher = Publisher(slingrail.Engine("jax", provider="shm"), model, sys.argv[1], dtype=np.float16)
publisher.publish(1)
print(flush=True)
sys.stdin.read()
"""


def test_fsdp2_with_tensor_parallelism(tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", FSDP, tmp_path / "store"]
    subprocess.run(command, env=variables, check=True, timeout=600)


def test_sharded_jax_arrays(tmp_path):
    variables = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | variables}
    found = {name: np.zeros((8, 12), np.float16) for name in ("both", "half")}
    with subprocess.Popen([sys.executable, "-c", JAX, tmp_path], **pipes) as trainer:
        assert trainer.stdout.readline()
        with slingrail.Engine("sampler", provider="shm") as engine:
            assert Subscriber(engine, found, tmp_path).pull(timeout=120) == 1
    assert trainer.returncode == 0
    assert all((it == np.arange(96).reshape(8, 12)).all() for it in found.values())
