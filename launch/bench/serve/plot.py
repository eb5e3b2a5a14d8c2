"""Draws latency against throughput as an SVG: a panel for each latency, and a colour for each report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from enfilade.launch.bench.serve.report import LATENCIES, load_name
from enfilade.launch.console import one_line

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555"
_PANEL, _LEFT, _TOP = 520, 70, 44
_WIDTH, _HEIGHT = 410, 300
"""Of the area inside a panel's axes."""
_DASHES = ' stroke-dasharray="5 4"'
Report = Mapping[str, Any]


def draw(reports: Sequence[Report]) -> str:
    parts, y = [], _TOP + _HEIGHT + 70
    for index, (key, title) in enumerate(LATENCIES.items()):
        parts += [f'<g transform="translate({index * _PANEL + _LEFT} {_TOP})">', *_panel(reports, key, title), "</g>"]
    for report, colour in zip(reports, COLOURS, strict=False):
        parts += [_line([(_LEFT, y - 4), (_LEFT + 28, y - 4)], colour), _text(_LEFT + 36, y, report["label"][:120])]
        y += 18
    parts.append(_text(_LEFT, y, "Solid lines are medians, and dashed lines are 99th percentiles.", fill="#555"))
    size = f'width="{2 * _PANEL}" height="{y + 16}" viewBox="0 0 {2 * _PANEL} {y + 16}"'
    font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([*start, *parts, "</svg>\n"])


def _panel(reports: Sequence[Report], key: str, title: str) -> Iterator[str]:
    series = [[result for result in report["results"] if result[key]] for report in reports]
    across = _ticks(max((result["output_tokens_per_s"] for results in series for result in results), default=0))
    up = _ticks(max((result[key]["p99"] for results in series for result in results), default=0))

    def at(throughput: float, latency: float) -> tuple[float, float]:
        return throughput / across[-1] * _WIDTH, _HEIGHT - latency / up[-1] * _HEIGHT

    yield _text(0, -18, f"{title}, ms", size=15)
    yield _text(_WIDTH / 2, _HEIGHT + 40, "Output tokens a second", "middle")
    for tick in across:
        yield _line([at(tick, 0), at(tick, up[-1])], "#e3e3e3", 1)
        yield _text(at(tick, 0)[0], _HEIGHT + 18, f"{tick:,g}", "middle")
    for tick in up:
        yield _line([at(0, tick), at(across[-1], tick)], "#e3e3e3", 1)
        yield _text(-8, at(0, tick)[1] + 4, f"{tick:,g}", "end")
    for results, colour in zip(series, COLOURS, strict=False):
        for rank in "p99", "p50":
            points = [at(result["output_tokens_per_s"], result[key][rank]) for result in results]
            yield _line(points, colour, 2, _DASHES * (rank == "p99"))
            fill = colour if rank == "p50" else "white"
            yield from (
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{fill}" stroke="{colour}"/>' for x, y in points
            )
    taken: list[tuple[float, float, float]] = []
    for results, colour in zip(series, COLOURS, strict=False):
        for result in results:
            name = load_name(result) + (f" ({result['failed']} failed)" if result["failed"] else "")
            (x, y), width = at(result["output_tokens_per_s"], result[key]["p99"]), 6.0 * len(name)
            x, y = max(x - 6 - width, 0), y - 8
            while any(left < x + width and x < right and abs(y - level) < 11 for left, right, level in taken):
                y -= 4
            taken.append((x, x + width, y))
            halo = 'stroke="white" stroke-width="3" paint-order="stroke"'
            yield f"<g {halo}>{_text(x + width, y, name, 'end', 10, colour)}</g>"


def _ticks(largest: float) -> list[float]:
    """Round numbers from zero to beyond `largest`."""
    top = max(largest, 1e-3) * 1.08
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10 ** math.floor(math.log10(top / 7))) >= top / 7)
    return [index * step for index in range(math.ceil(top / step) + 1)]


def _line(points: Sequence[tuple[float, float]], colour: str, width: int = 2, style: str = "") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"{style}/>'


def _text(x: float, y: float, text: str, anchor: str = "start", size: int = 12, fill: str = "#222") -> str:
    where = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {where} font-size="{size}" fill="{fill}">{escape(one_line(text))}</text>'
