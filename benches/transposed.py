"""A weight that the two sides hold in different orders, beside the same bytes in one order.

It needs PyTorch and slingrail. Two processes of this host take part, and the bytes are checked.
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import torch

import slingrail

SHAPE = (4096, 14336)
TYPES = torch.int8, torch.int16, torch.int32
MOST_TIMES = 4


def weight(dtype: torch.dtype, device: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(-100, 100, SHAPE, dtype=dtype, generator=generator).to(device)


def own(provider: str, device: str, other: Connection) -> None:
    with slingrail.Engine("owner", provider=provider, nics="lo") as engine:
        for dtype in TYPES:
            with engine.register(weight(dtype, device)) as ours:
                other.send(ours.metadata)
                other.recv()


def median_seconds(transfer: slingrail.Transfer, rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        transfer.post().wait()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def measure(provider: str, device: str, rounds: int, owner: Connection) -> float:
    """Prints the rows of one path, and gives the worst ratio."""
    worst, path = 0.0, "tcp" if provider == "tcp" else "One host"
    with slingrail.Engine("initiator", provider=provider, nics="lo") as engine:
        for dtype in TYPES:
            wanted, theirs = weight(dtype, device), engine.load(owner.recv())
            tensors = torch.zeros_like(wanted), torch.zeros_like(wanted.T.contiguous()).T
            with engine.register(tensors[0]) as plain, engine.register(tensors[1]) as transposed:
                for operation in "read", "write":
                    both = [
                        getattr(it, operation)(theirs, post=False) for it in (plain, transposed)
                    ]
                    alike, turned = (median_seconds(it, rounds) for it in both)
                    plain.read(theirs).wait()
                    assert all(torch.equal(it, wanted) for it in tensors), "the bytes are wrong"
                    rates = (f"{wanted.nbytes / it / 1e9:.2f}" for it in (alike, turned))
                    row = path, f"{dtype.itemsize} B", operation, *rates, f"{turned / alike:.2f}"
                    print("|", " | ".join(row), "|", flush=True)
                    worst = max(worst, turned / alike)
            owner.send("done")
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--rounds", type=int, default=9)
    options, context, worst = parser.parse_args(), multiprocessing.get_context("spawn"), 0.0
    print("| Path | Element | Operation | Alike, GB/s | Transposed | Times as long |")
    print("|---|--:|---|--:|--:|--:|")
    for provider in "auto", "tcp":
        ours, theirs = context.Pipe()
        owner = context.Process(target=own, args=(provider, options.device, theirs), daemon=True)
        owner.start()
        worst = max(worst, measure(provider, options.device, options.rounds, ours))
        owner.join()
    if worst > MOST_TIMES:
        raise SystemExit(f"a transposed weight took over {MOST_TIMES} times as long as a plain one")


if __name__ == "__main__":
    main()
