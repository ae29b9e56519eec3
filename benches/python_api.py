"""slingrail's Python API beside Mooncake's and beside NIXL's lists, between two processes.

It needs PyTorch, NumPy, slingrail, NIXL with the plugin, and Mooncake's transfer engine. Each
transfer is created, posted and awaited from what its client has: a state dict, or page numbers.
"""

import functools
import statistics
import time
from collections.abc import Callable

from contenders import CACHES, Mooncake, NixlLists, Slingrail, Wait, measure, parse_options

LIBRARIES = {"slingrail": Slingrail, "Mooncake": Mooncake, "NIXL's lists": NixlLists}
WORKLOADS = {
    "slingrail": ["one piece", "weights", *CACHES],
    # On SGLang's whole shape Mooncake takes half a minute for each transfer.
    "Mooncake": ["one piece", "weights", "vLLM", "SGLang, 512 tokens"],
    "NIXL's lists": ["SGLang"],
}


def drive(seconds: float, size: int, post: Callable[[], Wait]) -> tuple[float, float]:
    """The time to post, and the rate."""
    posts: list[float] = []
    totals: list[float] = []
    end = time.perf_counter() + seconds
    while len(totals) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        wait = post()
        posts.append(time.perf_counter() - start)
        wait()
        del wait
        totals.append(time.perf_counter() - start)
    return statistics.median(posts[1:]), size / statistics.median(totals[1:]) / 1e9


def main() -> None:
    options = parse_options(__doc__, seconds=0.5, reads=False)
    timed = functools.partial(drive, options.seconds)
    for case in options.cases:
        results = {
            label: measure(kind, case, WORKLOADS[label], timed, options)
            for label, kind in LIBRARIES.items()
        }
        print(f"\n| {case}, GB/s | {' | '.join(results)} |\n|---|--:|--:|--:|")
        for workload in WORKLOADS["slingrail"]:
            rates = [f"{it[workload][1]:.3g}" if workload in it else "" for it in results.values()]
            print(f"| {workload} | {' | '.join(rates)} |")
        posts = [
            f"{it['SGLang'][0] * 1e3:.3g} ms" if "SGLang" in it else "" for it in results.values()
        ]
        print(f"| SGLang, to create and post | {' | '.join(posts)} |", flush=True)


if __name__ == "__main__":
    main()
