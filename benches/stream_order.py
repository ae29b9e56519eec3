"""Times what stream order adds to starting a transfer or a notification, while the stream is idle.

It needs PyTorch and a GPU. It fails if that is over 3 microseconds.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Literal

import torch

import slingrail

TARGET, ROUNDS = 3.0, 20_000


def added(start: Callable[[Literal[False] | None], object], end: Callable[[], object]) -> float:
    """The difference of the medians, in microseconds. The two kinds of call take turns."""
    times: dict[Literal[False] | None, list[int]] = {None: [], False: []}
    for _ in range(ROUNDS):
        for after, its in times.items():
            began = time.perf_counter_ns()
            start(after)
            its.append(time.perf_counter_ns() - began)
            end()
    ordered, unordered = (statistics.median(its) / 1000 for its in times.values())
    print(f"{ordered:.2f} us, against {unordered:.2f} with after=False")
    return ordered - unordered


def main() -> int:
    with slingrail.Engine("a", nics="lo") as a, slingrail.Engine("b", nics="lo") as b:
        ours, theirs = (it.register(torch.zeros(1024, device="cuda")) for it in (a, b))
        remote = a.load(theirs.metadata)
        write, costs = ours.write(remote, post=False), []
        for name, stream in ("default", torch.cuda.current_stream()), ("side", torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                print(f"{name} stream, post: ", end="")
                costs.append(added(lambda after: write.post(after=after), write.wait))
                print(f"{name} stream, notify: ", end="")
                costs.append(
                    added(
                        lambda after: remote.peer.notify(b"", after=after),
                        lambda: b.notifications(None),
                    )
                )
    print(f"stream order adds at most {max(costs):.2f} us; the target is {TARGET}")
    return int(max(costs) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
