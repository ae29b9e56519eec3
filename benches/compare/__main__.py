"""Times backends through the same NIXL agent, in turns, and checks the bytes that they move.

`scripts/bench compare` sets up what this needs and runs it.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import chart
import limits
import numpy as np
from agent import Agent, AgentError, Table, Timing

OURS = "SLINGRAIL"
KIB, MIB = 1 << 10, 1 << 20
PATHS = {
    "tcp": ("tcp", "one plain socket", limits.one_socket),
    "host": ("Same host", "one-core memcpy", limits.one_core_copy),
}


class Shape(NamedTuple):
    """The pieces lie at random in a range of twice their total size."""

    operation: str
    pieces: int
    size: int

    def size_name(self) -> str:
        unit, name = next(
            pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if self.size >= pair[0]
        )
        return f"{self.size // unit} {name}"

    def table(self, address: int, seed: int) -> Table:
        blocks = np.random.default_rng(seed).permutation(2 * self.pieces)[: self.pieces]
        return np.array(
            [(address + block * self.size, self.size, 0) for block in blocks.tolist()], np.uint64
        )


SWEEP = [
    Shape("READ", count, size)
    for count, size in (
        (32768, 256),
        (32768, KIB),
        (20480, 4 * KIB),
        (4096, 32 * KIB),
        (512, 256 * KIB),
        (1, 128 * MIB),
    )
]
SHAPES = [
    Shape("READ", 1, 4 * KIB),
    *SWEEP,
    *(SWEEP[index]._replace(operation="WRITE") for index in (0, 2, 5)),
]


def variables(backend: str, path: str, options: argparse.Namespace) -> dict[str, str]:
    chosen = {"NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal", "OPENBLAS_NUM_THREADS": "1"}
    if path == "tcp":
        chosen |= {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp"}
    if backend == OURS:
        chosen["NIXL_PLUGIN_DIR"] = str(options.plugins.resolve())
    if backend == "LIBFABRIC":
        chosen["LD_LIBRARY_PATH"] = f"{os.environ['LD_LIBRARY_PATH']}:{options.cuda_stub}"
    return chosen


def time_shape(initiator: Agent, target: Agent, shape: Shape, seconds: float) -> Timing:
    agents = initiator, target
    tables = [shape.table(agent.call("address"), seed) for seed, agent in enumerate(agents)]
    agents[shape.operation == "READ"].call("scramble", SHAPES.index(shape))
    timing: Timing = initiator.call("repeat", shape.operation, *tables, seconds)
    # The other backends report a write as done before it has landed.
    time.sleep(0.05)
    if initiator.call("digest", tables[0]) != target.call("digest", tables[1]):
        raise AgentError("the bytes are wrong")
    return timing


def time_backend(
    backend: str, path: str, threaded: bool, options: argparse.Namespace
) -> dict[Shape, Timing]:
    timings, environment = {}, variables(backend, path, options)
    with (
        closing(Agent("initiator", backend, threaded, environment)) as initiator,
        closing(Agent("target", backend, True, environment)) as target,
    ):
        try:
            initiator.call("load", target.call("metadata"))
            target.call("load", initiator.call("metadata"))
            for shape in SHAPES:
                timings[shape] = time_shape(initiator, target, shape, options.seconds)
        except AgentError as error:
            if backend == OURS:
                raise
            print(f"{backend} on {path}: {error}", file=sys.stderr)
    return timings


def compare(path: str, options: argparse.Namespace) -> chart.Panel:
    """Prints a Markdown table."""
    title, limit_name, measure_limit = PATHS[path]
    samples: dict[tuple[str, bool, Shape], list[Timing]] = defaultdict(list)
    limit_samples = []
    for _ in range(options.rounds):
        limit_samples.append(measure_limit() / 1e9)
        for backend in options.backends:
            # The others' progress threads spin, so on few cores they can do better without one.
            for threaded in (True,) if backend == OURS else (True, False):
                for shape, timing in time_backend(backend, path, threaded, options).items():
                    samples[backend, threaded, shape].append(timing)

    def seconds(backend: str, shape: Shape) -> float:
        settings = filter(None, (samples[backend, threaded, shape] for threaded in (True, False)))
        return min(
            (statistics.median(timing.total for timing in found) for found in settings),
            default=math.nan,
        )

    def rate(backend: str, shape: Shape) -> float:
        return shape.pieces * shape.size / seconds(backend, shape) / 1e9

    limit = statistics.median(limit_samples)
    columns = [
        f"{title}, GB/s",
        *options.backends,
        "Against the best",
        "Of the reference",
        "Posting",
    ]
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for shape in SHAPES:
        is_latency, ours = shape.pieces * shape.size < MIB, seconds(OURS, shape)
        others = [seconds(backend, shape) for backend in options.backends if backend != OURS]
        best = min((other for other in others if not math.isnan(other)), default=math.nan)
        posting = statistics.median(timing.posting for timing in samples[OURS, True, shape])
        cells = [f"{shape.operation} {shape.pieces:,} x {shape.size_name()}"]
        cells += [
            f"{seconds(backend, shape) * 1e6:.1f} µs"
            if is_latency
            else f"{rate(backend, shape):.2f}"
            for backend in options.backends
        ]
        cells.append(f"{best / ours:.2f}x")
        cells += (
            ["", ""]
            if is_latency
            else [f"{rate(OURS, shape) / limit:.0%}", f"{posting / ours:.0%}"]
        )
        print(f"| {' | '.join(cells)} |")
    print(f"\nThe reference is {limit_name}: {limit:.2f} GB/s.", flush=True)
    rates = {backend: [rate(backend, shape) for shape in SWEEP] for backend in options.backends}
    return chart.Panel(
        f"{title}, READ", [shape.size_name() for shape in SWEEP], rates, limit_name, limit
    )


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
