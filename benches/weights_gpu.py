"""One model from a trainer's process to a sampler's, on one host and on tcp, checked to the bit.

It needs PyTorch, JAX and slingrail. The model is a Llama of 8 billion parameters, which takes 80 GB
of one GPU for both sides: float32, two snapshots in bfloat16, and the sampler's copy.
"""

import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

import slingrail
from slingrail.weights import Publisher, Subscriber

VERSIONS = 1, 2, 3
# A prime, so that no two rows of a tensor are alike.
PERIOD = 65_521


def shapes(layers: int, width: int) -> dict[str, tuple[int, ...]]:
    keys, hidden, words = width // 4, width * 7 // 2, width * 501 // 16
    layer: dict[str, tuple[int, ...]] = {"q": (width, width), "o": (width, width), "norm": (width,)}
    layer |= {"k": (keys, width), "v": (keys, width), "down": (width, hidden)}
    layer |= {"gate": (hidden, width), "up": (hidden, width)}
    found = {f"layers.{at}.{name}": it for at in range(layers) for name, it in layer.items()}
    return found | {"embedding": (words, width), "head": (words, width)}


def values(library: Any, shape: tuple[int, ...], salt: int, **place: Any) -> Any:
    """The same float32 from PyTorch and JAX, of which most need rounding to bfloat16."""
    counted = library.arange(torch.Size(shape).numel(), dtype=library.int32, **place)
    return (((counted + salt) % PERIOD) * 2.0**-12).reshape(shape)


def train(source: str, provider: str, store: str, options: Any, sampler: Connection) -> None:
    library: Any = torch
    if source == "JAX":
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        library = importlib.import_module("jax.numpy")
    model: dict[str, Any] = {}
    place = {"device": options.device} if library is torch else {}
    with (
        slingrail.Engine("trainer", provider=provider, nics="lo") as engine,
        Publisher(engine, model, store, dtype="bfloat16") as publisher,
    ):
        for version in VERSIONS:
            for at, (name, shape) in enumerate(shapes(options.layers, options.width).items()):
                model[name] = values(library, shape, at + version, **place)
            float(model["head"][-1, -1])  # The device has finished.
            began = time.perf_counter()
            publisher.publish(version)
            sampler.send(time.perf_counter() - began)
            sampler.recv()


def sample(source: str, provider: str, store: str, options: Any, trainer: Connection) -> None:
    all_shapes, device = shapes(options.layers, options.width).items(), options.device
    model = {name: torch.zeros(it, dtype=torch.bfloat16, device=device) for name, it in all_shapes}
    size, path = sum(it.nbytes for it in model.values()), "tcp" if provider == "tcp" else "One host"
    with (
        slingrail.Engine("sampler", provider=provider, nics="lo") as engine,
        Subscriber(engine, model, store) as subscriber,
    ):
        for version in VERSIONS:
            publishing, began = trainer.recv(), time.perf_counter()
            subscriber.pull(at_least=version, timeout=300)
            pulling = time.perf_counter() - began
            for at, (name, it) in enumerate(model.items()):
                wanted = values(torch, it.shape, at + version, device=device).bfloat16()
                assert torch.equal(it, wanted), f"{name} is wrong"
            times = f"{publishing * 1e3:.0f} | {pulling * 1e3:.0f} | {size / pulling / 1e9:.1f}"
            print(f"| {source} | {path} | {size / 1e9:.2f} | {version} | {times} |", flush=True)
            trainer.send("checked")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or cpu")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print("| From | Path | GB | Version | To publish, ms | To pull, ms | GB/s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for source, provider in ("PyTorch", "auto"), ("PyTorch", "tcp"), ("JAX", "auto"):
        with tempfile.TemporaryDirectory() as store:
            ours, theirs = context.Pipe()
            arguments = source, provider, store, options
            trainer = context.Process(target=train, args=(*arguments, theirs), daemon=True)
            trainer.start()
            theirs.close()
            sample(*arguments, ours)
            trainer.join()


if __name__ == "__main__":
    main()
