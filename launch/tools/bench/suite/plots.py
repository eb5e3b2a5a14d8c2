"""The performance page's two plots."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from enfilade.launch.tools.bench.suite.figures import Figure
from enfilade.launch.tools.bench.svg import COLOURS, DASHES, line, picture, text, ticks

_GRID = "#e3e3e3"


def draw_bars(figures: Sequence[Figure]) -> str:
    """Each bar is scaled so that all targets line up, and is cut at 1.5 times its target."""
    left, target, pitch, parts = 440, 200, 26, []
    for number, figure in enumerate(figures, 1):
        y, end = pitch * number + 14, left + target * min(max(figure.score, 0) / figure.bar, 1.5)
        score = figure.amount(figure.value) if figure.baseline is None else f"{figure.score:.2f}"
        parts += [text(left - 10, y + 4, figure.work, "end"), line([(left, y), (end, y)], COLOURS[not figure.met], 14)]
        parts.append(text(left + 1.5 * target + 10, y + 4, f"{score} ({figure.target})"))
    bottom = pitch * len(figures) + 30
    parts += [line([(left + target, 24), (left + target, bottom)], "#222", 1, DASHES)]
    return picture(920, bottom + 10, [*parts, text(left + target, 16, "Target", "middle")])


def draw_batches(results: Sequence[Mapping[str, Any]]) -> str:
    left, top, width, height = 60, 44, 420, 260
    up, largest = ticks(max(result["mean_step_ms"] for result in results)), max(results[-1]["batch_size"], 2)

    def at(batch: int, ms: float) -> tuple[float, float]:
        return left + width * math.log(batch, largest), top + height * (1 - ms / up[-1])

    parts = [text(left, 24, f"A decode step at {results[0]['context_len']:,} tokens, ms", size=15)]
    for tick in up:
        parts.append(line([at(1, tick), at(largest, tick)], _GRID, 1))
        parts.append(text(left - 8, at(1, tick)[1] + 4, f"{tick:g}", "end"))
    parts += [text(at(r["batch_size"], 0)[0], top + height + 18, str(r["batch_size"]), "middle") for r in results]
    for key, name, colour, style in ("mean_step_ms", "Enfilade", 0, ""), ("floor_ms", "Byte floor", -1, DASHES):
        points = [at(result["batch_size"], result[key]) for result in results]
        parts += [line(points, COLOURS[colour], 2, style), text(points[-1][0] + 8, points[-1][1] + 4, name)]
    return picture(560, top + height + 52, [*parts, text(left + width / 2, top + height + 40, "Batch", "middle")])
