"""The pieces of a plot, as SVG."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from enfilade.launch.console import one_line

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555"
DASHES = ' stroke-dasharray="5 4"'


def picture(width: int, height: int, parts: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([*start, *parts, "</svg>\n"])


def ticks(largest: float) -> list[float]:
    """Round numbers from zero to beyond `largest`."""
    top = max(largest, 1e-3) * 1.08
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10 ** math.floor(math.log10(top / 7))) >= top / 7)
    return [index * step for index in range(math.ceil(top / step) + 1)]


def line(points: Sequence[tuple[float, float]], colour: str, width: int = 2, style: str = "") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"{style}/>'


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12, fill: str = "#222") -> str:
    where = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {where} font-size="{size}" fill="{fill}">{escape(one_line(words))}</text>'
