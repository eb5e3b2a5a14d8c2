"""Orders the layouts that fit by one of their predictions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

SCORES: dict[str, Callable[[Mapping[str, float]], float]] = {
    "latency": lambda predicted: predicted["latency_ms"],
    "throughput": lambda predicted: -predicted["tokens_per_s"],
    "prefill": lambda predicted: predicted["prefill_ms"],
}
"""Lower is better."""


def rank_layouts(layouts: Iterable[dict[str, Any]], work: str) -> None:
    """Give each layout that fits its `place`, from 1."""
    fitting = [layout for layout in layouts if "predicted" in layout]
    for place, layout in enumerate(sorted(fitting, key=lambda layout: SCORES[work](layout["predicted"])), 1):
        layout["place"] = place
