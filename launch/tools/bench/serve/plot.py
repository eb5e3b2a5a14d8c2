"""Draws latency against throughput as an SVG: a panel for each latency, and a colour for each report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from enfilade.launch.tools.bench.serve.report import LATENCIES, load_name
from enfilade.launch.tools.bench.svg import COLOURS, DASHES, line, picture, text, ticks

_PANEL, _LEFT, _TOP = 520, 70, 44
_WIDTH, _HEIGHT = 410, 300
"""The size of the area inside a panel's axes."""
Report = Mapping[str, Any]


def draw(reports: Sequence[Report]) -> str:
    parts, y = [], _TOP + _HEIGHT + 70
    for index, (key, title) in enumerate(LATENCIES.items()):
        parts += [f'<g transform="translate({index * _PANEL + _LEFT} {_TOP})">', *_panel(reports, key, title), "</g>"]
    for report, colour in zip(reports, COLOURS, strict=False):
        parts += [line([(_LEFT, y - 4), (_LEFT + 28, y - 4)], colour), text(_LEFT + 36, y, report["label"][:120])]
        y += 18
    parts.append(text(_LEFT, y, "Solid lines are medians, and dashed lines are 99th percentiles.", fill="#555"))
    return picture(2 * _PANEL, y + 16, parts)


def _panel(reports: Sequence[Report], key: str, title: str) -> Iterator[str]:
    series = [[result for result in report["results"] if result[key]] for report in reports]
    across = ticks(max((result["output_tokens_per_s"] for results in series for result in results), default=0))
    up = ticks(max((result[key]["p99"] for results in series for result in results), default=0))

    def at(throughput: float, latency: float) -> tuple[float, float]:
        return throughput / across[-1] * _WIDTH, _HEIGHT - latency / up[-1] * _HEIGHT

    yield text(0, -18, f"{title}, ms", size=15)
    yield text(_WIDTH / 2, _HEIGHT + 40, "Output tokens a second", "middle")
    for tick in across:
        yield line([at(tick, 0), at(tick, up[-1])], "#e3e3e3", 1)
        yield text(at(tick, 0)[0], _HEIGHT + 18, f"{tick:,g}", "middle")
    for tick in up:
        yield line([at(0, tick), at(across[-1], tick)], "#e3e3e3", 1)
        yield text(-8, at(0, tick)[1] + 4, f"{tick:,g}", "end")
    for results, colour in zip(series, COLOURS, strict=False):
        for rank in "p99", "p50":
            points = [at(result["output_tokens_per_s"], result[key][rank]) for result in results]
            yield line(points, colour, 2, DASHES if rank == "p99" else "")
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
            yield f"<g {halo}>{text(x + width, y, name, 'end', 10, colour)}</g>"
