"""Draws rate against piece size, one panel for each path, as SVG."""

import math
from dataclasses import dataclass

COLOURS = {"SLINGRAIL": "#0b6bcb", "UCX": "#d1600f", "LIBFABRIC": "#6b7280"}
PANEL_WIDTH, HEIGHT = 440, 310
LEFT, RIGHT, TOP, BOTTOM = 46, 410, 40, 240


@dataclass(frozen=True)
class Panel:
    """Rates are in GB/s, one for each size, and NaN where a backend failed."""

    title: str
    sizes: list[str]
    rates: dict[str, list[float]]
    limit_name: str
    limit: float


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def draw_panel(panel: Panel) -> list[str]:
    highest = max(panel.limit, *(rate for rates in panel.rates.values() for rate in rates))
    step = math.ceil(highest / 5)
    top = step * math.ceil(1.05 * highest / step)

    def x(index: int) -> float:
        return LEFT + (RIGHT - LEFT) * index / max(1, len(panel.sizes) - 1)

    def y(rate: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * rate / top

    parts = [text(LEFT, 22, f"{panel.title}: GB/s by piece size", "start")]
    for tick in range(0, top + 1, step):
        parts.append(f'<path d="M{LEFT} {y(tick):.0f}H{RIGHT}" stroke="#e5e7eb"/>')
        parts.append(text(LEFT - 10, y(tick) + 4, str(tick), "end"))
    parts += [text(x(index), BOTTOM + 20, size) for index, size in enumerate(panel.sizes)]
    parts.append(
        f'<path d="M{LEFT} {y(panel.limit):.0f}H{RIGHT}" stroke="#222" stroke-dasharray="5 4"/>'
    )
    for place, (backend, rates) in enumerate(panel.rates.items()):
        points = " ".join(
            f"{x(i):.0f},{y(rate):.0f}" for i, rate in enumerate(rates) if not math.isnan(rate)
        )
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{COLOURS[backend]}" stroke-width="2.5"/>'
        )
        parts.append(
            text(
                (LEFT, LEFT + 90, LEFT + 140)[place],
                HEIGHT - 18,
                backend,
                "start",
                COLOURS[backend],
            )
        )
    parts.append(text(RIGHT, HEIGHT - 18, f"- - {panel.limit_name}", "end"))
    return parts


def draw(panels: list[Panel]) -> str:
    size = f'width="{PANEL_WIDTH * len(panels)}" height="{HEIGHT}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    ]
    lines.append(f'<rect {size} fill="#fff"/>')
    for index, panel in enumerate(panels):
        lines += [f'<g transform="translate({index * PANEL_WIDTH})">', *draw_panel(panel), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
