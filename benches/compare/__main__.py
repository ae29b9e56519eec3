"""Times backends through the same NIXL agent, in turns, and checks the bytes that they move.

`scripts/bench compare` sets up what this needs and runs it.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import chart
import limits
import report
from race import OURS, Entrant, Pair, race
from shapes import POSTINGS, RATES

PATHS: dict[str, tuple[str, Callable[[], limits.Limit]]] = {
    "tcp": ("tcp", limits.OneSocket),
    "host": ("Same host", limits.OneCoreCopy),
}


def variables(backend: str, path: str, options: argparse.Namespace) -> dict[str, str]:
    chosen = {"NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal", "OPENBLAS_NUM_THREADS": "1"}
    if path == "tcp":
        chosen |= {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp"}
    if backend == OURS:
        chosen["NIXL_PLUGIN_DIR"] = str(options.plugins.resolve())
    if backend == "LIBFABRIC":
        chosen["LD_LIBRARY_PATH"] = f"{os.environ['LD_LIBRARY_PATH']}:{options.cuda_stub}"
    return chosen


def compare(path: str, options: argparse.Namespace) -> chart.Panel:
    """Prints Markdown tables."""
    title, make_limit = PATHS[path]
    # The others' progress threads spin, so on few cores they can do better without one.
    entrants = [Entrant(backend, True) for backend in options.backends]
    entrants += [Entrant(backend, False) for backend in options.backends if backend != OURS]
    has_postings = path == "tcp"
    results: report.Results = defaultdict(list)
    for _ in range(options.rounds):
        with ExitStack() as cleanup:
            limit = cleanup.enter_context(closing(make_limit()))
            pairs = [
                Pair(each, variables(each.backend, path, options), cleanup) for each in entrants
            ]
            for shape in dict.fromkeys(RATES + POSTINGS if has_postings else RATES):
                results[shape] += race(pairs, limit, shape, options.seconds)
    print(f"\n{report.rates(title, options.backends, results)}")
    print(f"\nThe reference is {limit.name}: {report.limit(results):.2f} GB/s.", flush=True)
    if has_postings:
        print(f"\n{report.postings(title, results)}", flush=True)
    return report.panel(title, options.backends, results, limit.name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench compare", description=__doc__)
    parser.add_argument("--plugins", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cuda-stub", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--paths", nargs="+", choices=list(PATHS), default=list(PATHS))
    parser.add_argument(
        "--peers", nargs="*", choices=["UCX", "LIBFABRIC"], default=["UCX", "LIBFABRIC"]
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each shape in each round")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    options = parser.parse_args()
    options.backends = [OURS, *dict.fromkeys(options.peers)]
    panels = [compare(path, options) for path in options.paths]
    if options.chart:
        options.chart.write_text(chart.draw(panels))


if __name__ == "__main__":
    main()
