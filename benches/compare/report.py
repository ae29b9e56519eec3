"""Turns laps into Markdown tables and a chart. Ratios are taken within a lap, then the median."""

import math
import statistics
from collections.abc import Iterable

import chart
from agent import Timing
from race import OURS, Entrant, Lap
from shapes import MIB, POSTINGS, RATES, SWEEP, Shape

US = Entrant(OURS, True)
Results = dict[Shape, list[Lap]]


def median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [math.nan])


def least(values: Iterable[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)


def entrants(laps: list[Lap]) -> set[Entrant]:
    return {entrant for lap in laps for entrant in lap.timings}


def timings(laps: list[Lap], entrant: Entrant) -> list[Timing]:
    return [lap.timings[entrant] for lap in laps if entrant in lap.timings]


def seconds(laps: list[Lap], backend: str) -> float:
    """The median time, with the backend's faster progress-thread setting."""
    settings = (entrant for entrant in entrants(laps) if entrant.backend == backend)
    return least(median(timing.total for timing in timings(laps, each)) for each in settings)


def rate(results: Results, shape: Shape, backend: str) -> float:
    return shape.total() / seconds(results[shape], backend) / 1e9


def lead(laps: list[Lap]) -> float:
    """The fastest other backend's time divided by ours."""
    return least(
        median(
            lap.timings[other].total / lap.timings[US].total for lap in laps if other in lap.timings
        )
        for other in entrants(laps) - {US}
    )


def posting_share(laps: list[Lap]) -> float:
    return median(timing.posting / timing.total for timing in timings(laps, US))


def limit(results: Results) -> float:
    return median(lap.limit / 1e9 for laps in results.values() for lap in laps if lap.limit)


def table(columns: list[str], rows: Iterable[list[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return "\n".join([head, f"|---|{'--:|' * (len(columns) - 1)}", *body])


def rates(title: str, backends: list[str], results: Results) -> str:
    def row(shape: Shape) -> list[str]:
        laps = results[shape]
        if shape.total() <= MIB:
            times = [f"{seconds(laps, backend) * 1e6:.1f} µs" for backend in backends]
            return [str(shape), *times, f"{lead(laps):.2f}x", "", ""]
        speeds = [f"{rate(results, shape, backend):.2f}" for backend in backends]
        share = median(
            shape.total() / lap.timings[US].total / lap.limit for lap in laps if lap.limit
        )
        return [
            str(shape),
            *speeds,
            f"{lead(laps):.2f}x",
            f"{share:.0%}",
            f"{posting_share(laps):.0%}",
        ]

    columns = [f"{title}, GB/s", *backends, "Against the best", "Of the reference", "Posting"]
    return table(columns, map(row, RATES))


def postings(title: str, results: Results) -> str:
    def row(shape: Shape) -> list[str]:
        laps = results[shape]
        ours = median(timing.posting for timing in timings(laps, US))
        others = least(
            median(timing.creating for timing in timings(laps, other))
            for other in entrants(laps) - {US}
        )
        share = posting_share(laps)
        return [shape.form.value, f"{others * 1e6:.0f} µs", f"{ours * 1e6:.0f} µs", f"{share:.1%}"]

    columns = ["Others, to create", "Ours, to create and post", "Of the transfer"]
    return table([f"{title}, {POSTINGS[0]}", *columns], map(row, POSTINGS))


def panel(title: str, backends: list[str], results: Results, limit_name: str) -> chart.Panel:
    speeds = {backend: [rate(results, shape, backend) for shape in SWEEP] for backend in backends}
    sizes = [shape.size_name() for shape in SWEEP]
    return chart.Panel(f"{title}, READ", sizes, speeds, limit_name, limit(results))
