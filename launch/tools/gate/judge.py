"""How far two sets of logprobs are apart, and how far they may be."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Top = Mapping[int, float]
"""The logprobs of one position's likeliest tokens, best first."""

COMPARED = 8
"""Differences are taken on this many of the reference's likeliest tokens."""
STORED = 32
"""The reference keeps this many, so that the regret of a wrong top token is known."""
ASKED = 64
"""The side under test lists this many, so that rounding cannot push a compared token off its list."""


class Figures(NamedTuple):
    """What is judged. The first three are in nats."""

    regret: float
    mean: float
    p99: float
    missing: int = 0
    """Tokens that one list needed and the other lacked. Each adds only the least error that it can have had."""


EXACT_LIMITS = Figures(1e-3, 1e-3, 1e-3)
FIXED_LIMITS = Figures(0.20, 0.06, 0.20)


class Distance(NamedTuple):
    figures: Figures
    largest: float

    def faults(self, limits: Figures) -> list[str]:
        """The names of the figures that are over their limits, or NaN."""
        pairs = zip(Figures._fields, self.figures, limits, strict=True)
        return [name for name, value, limit in pairs if not value <= limit]


def distance(reference: Sequence[Top], tested: Sequence[Top]) -> Distance:
    """A position that is empty or not finite makes the figures NaN."""
    regrets, differences, missing = [], [], 0
    for theirs, ours in zip(reference, tested, strict=True):
        if not ours or not all(map(math.isfinite, ours.values())):
            return Distance(Figures(math.nan, math.nan, math.nan, missing), math.nan)
        pick = next(iter(ours))
        compared = list(theirs.items())[:COMPARED]
        if pick not in theirs:
            missing += 1
        missing += sum(token not in ours for token, _ in compared)
        regrets.append(compared[0][1] - theirs.get(pick, min(theirs.values())))
        least = min(ours.values())
        differences += [abs(value - ours.get(token, min(least, value))) for token, value in compared]
    differences.sort()
    p99 = differences[math.ceil(len(differences) * 99 / 100) - 1]
    return Distance(Figures(max(regrets), math.fsum(differences) / len(differences), p99, missing), differences[-1])


def choose_limits(dtype: str, reference_dtype: str, own_errors: Mapping[str, Figures]) -> tuple[Figures, str]:
    """The limits for an engine that runs in `dtype`, and the reason for them."""
    if reference_dtype != "float32":
        return FIXED_LIMITS, f"fixed, since the reference ran in {reference_dtype}"
    if dtype == "float32":
        return EXACT_LIMITS, "those for float32"
    if dtype not in own_errors:
        return FIXED_LIMITS, f"fixed, since transformers gave no finite result in {dtype}"
    return Figures._make(2 * value for value in own_errors[dtype]), f"twice transformers' own error in {dtype}"
