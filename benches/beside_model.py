"""The time that a model loses for each byte that its process reads meanwhile.

It needs PyTorch, NumPy, slingrail, NIXL with the plugin, and Mooncake's transfer engine. A slow
library hardly shows in any one step, so each gets the same bytes, and all the steps that they
overlap are counted.
"""

import concurrent.futures
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable

import torch
from contenders import Mooncake, NixlLists, Slingrail, Ucx, UcxThreads, Wait, measure, parse_options

LIBRARIES = {
    "slingrail": Slingrail,
    "Through NIXL": NixlLists,
    "UCX": Ucx,
    "UCX, four threads": UcxThreads,
    "Mooncake": Mooncake,
}
FEWEST_LAPS = 8


def make_step(device: str) -> Callable[[], None]:
    """Matrix products that fill the device."""
    side, kind = (4096, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    matrix = torch.ones(side, side, dtype=kind, device=device)

    def step() -> None:
        for _ in range(32):
            torch.mm(matrix, matrix)
        if matrix.is_cuda:
            torch.cuda.current_stream().synchronize()

    return step


def time_steps(step: Callable[[], None], is_enough: Callable[[int], bool]) -> tuple[int, float]:
    steps, start = 0, time.perf_counter()
    while not is_enough(steps):
        step()
        steps += 1
    return steps, time.perf_counter() - start


def lap(step: Callable[[], None], read: Callable[[], concurrent.futures.Future[object]]) -> float:
    """How much longer the steps beside one transfer take than as many without it."""
    reading = read()
    steps, beside = time_steps(step, lambda steps: steps > 0 and reading.done())
    reading.result()
    return beside - time_steps(step, lambda taken: taken == steps)[1]


def drive(device: str, seconds: float, size: int, post: Callable[[], Wait]) -> tuple[float, float]:
    """The milliseconds lost for each GB, and their standard error."""
    # Otherwise the thread that posts would hold up the model's launches.
    sys.setswitchinterval(1e-5)
    step, losses = make_step(device), list[float]()
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        read = functools.partial(reader.submit, lambda: post()())
        lap(step, read)
        end = time.perf_counter() + seconds
        while len(losses) < FEWEST_LAPS or time.perf_counter() < end:
            losses.append(lap(step, read) * 1e12 / size)
    return statistics.mean(losses), statistics.stdev(losses) / math.sqrt(len(losses))


def main() -> None:
    options = parse_options(__doc__, seconds=10, reads=True)
    print(f"| vLLM's pages, ms lost for each GB | {' | '.join(LIBRARIES)} |")
    print(f"|---|{'--:|' * len(LIBRARIES)}")
    for case in options.cases:
        timed = functools.partial(drive, case.split("/")[0], options.seconds)
        results = [measure(kind, case, ["vLLM"], timed, options) for kind in LIBRARIES.values()]
        cells = ["{:,.2f} ± {:,.2f}".format(*it["vLLM"]) if it else "" for it in results]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
