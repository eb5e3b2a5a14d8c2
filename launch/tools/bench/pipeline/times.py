"""What a step costs a stage, from a table of measurements."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from enfilade.runtime.steps import Step

Curve = Sequence[Sequence[float]]
"""Two or more points (size, seconds), in rising order."""


class StageTimes(NamedTuple):
    """Plain data, so that it goes to ranks and to JSON. Curves of rounds go by rows, and are keyed by `kind`."""

    layer: Mapping[str, Curve]
    """One layer's share of the rounds."""
    tail: Mapping[str, Curve]
    """What the last stage adds: the head, the sampler and the drafter."""
    prefill: Curve
    """One layer's time, by tokens."""
    launching: float
    """The host's time for one layer of a step that runs outside a graph."""

    def device(self, step: Step, layers: int, last: bool) -> float:
        tokens = sum(chunk.size for chunk in step.chunks)
        seconds = _read(self.prefill, tokens) if tokens else 0.0
        if step.rounds:
            seconds += _read(self.layer[kind(step.width)], len(step.rounds))
        if step.rounds and tokens:
            # A mixed step reads the weights only once, and the smallest prefill's time is just that of reading them.
            seconds -= self.prefill[0][1]
        seconds *= layers
        if last and step.num_sampled:
            seconds += _read(self.tail[kind(step.width, step.drafts)], step.num_sampled)
        return seconds

    def host(self, step: Step, layers: int) -> float:
        return layers * self.launching if step.chunks else 0.0


def kind(width: int, drafts: bool = False) -> str:
    """The key of a round's curve. A round wider than 1 always drafts too, so only width 1 has two kinds."""
    return "1, drafting" if width == 1 and drafts else str(width)


def _read(curve: Curve, size: float) -> float:
    """Interpolate between the two nearest points. A size below the first point costs as much as that point."""
    size = max(size, curve[0][0])
    after = min(max(bisect_left(curve, size, key=lambda point: point[0]), 1), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[after - 1], curve[after]
    return y0 + (y1 - y0) * (size - x0) / (x1 - x0)
