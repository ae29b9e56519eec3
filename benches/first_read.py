"""The first read of a state dict of many small tensors, between two processes that share a GPU.

It needs PyTorch and slingrail. The first read maps the owner's memory, and the second does not.
"""

import argparse
import multiprocessing
import os
import time
from multiprocessing.connection import Connection

import torch

import slingrail


def state_dict(count: int, size: int, is_expandable: bool) -> dict[str, torch.Tensor]:
    # PyTorch reads this at its first allocation.
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{is_expandable}"
    return {f"expert.{at}": torch.zeros(size // 4, device="cuda") for at in range(count)}


def own(count: int, size: int, is_expandable: bool, reader: Connection) -> None:
    tensors = state_dict(count, size, is_expandable)
    for number, tensor in enumerate(tensors.values()):
        tensor.fill_(number)
    torch.cuda.synchronize()
    with slingrail.Engine("owner", log="error") as engine, engine.register(tensors) as ours:
        reader.send(ours.metadata)
        reader.recv()


def read(count: int, size: int, is_expandable: bool, owner: Connection) -> None:
    tensors, seconds = state_dict(count, size, is_expandable), []
    torch.cuda.synchronize()
    with slingrail.Engine("reader", log="error") as engine, engine.register(tensors) as ours:
        theirs = engine.load(owner.recv())
        for _ in range(2):
            start = time.perf_counter()
            ours.read(theirs).wait()
            seconds.append(time.perf_counter() - start)
        owner.send("done")
    ends = torch.stack([tensor[-1] for tensor in tensors.values()])
    assert ends.tolist() == list(range(count)), "the bytes are wrong"
    memory = "expandable segments" if is_expandable else "ordinary"
    print(f"| {size >> 10} KiB | {memory} | {seconds[0]:.2f} | {seconds[1]:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="tensors")
    parser.add_argument("--kib", type=int, nargs="+", default=[4, 1024], help="sizes of a tensor")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(f"| {options.count} tensors of | Memory | First read, s | Second, s |\n|---|---|--:|--:|")
    for kib in options.kib:
        for is_expandable in (False, True):
            sides = [
                context.Process(target=side, args=(options.count, kib << 10, is_expandable, end))
                for side, end in zip((own, read), context.Pipe(), strict=True)
            ]
            for process in sides:
                process.start()
            for process in sides:
                process.join()
            if any(process.exitcode for process in sides):
                raise SystemExit("a side has failed")


if __name__ == "__main__":
    main()
