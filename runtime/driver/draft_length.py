"""Chooses how many drafts a round verifies: the length that gives the most tokens a second at the present load."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.steps import Step

_PROBE_EVERY = 32
"""At length zero the drafter still runs once in this many steps, so that its acceptance stays known."""
_EXPIRY = 2048
"""Steps after which a cost is measured afresh, since contexts grow."""
_HOLD = 4
"""Trips through the pipeline between two choices."""
_STICKINESS = 1.03
_FREE_TOKENS = 256
"""About how many tokens a step takes before arithmetic costs as much as reading the weights."""


@dataclass
class _Cost:
    """The latest measurements of a round's time, each over what `_shape` predicts."""

    samples: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    step: int = 0


class DraftLength:
    """`lengths` are the choices, in rising order. `drafter_cost` is a first guess, as a share of a plain step."""

    def __init__(
        self,
        lengths: Sequence[int],
        acceptance: Acceptance,
        stages: int,
        drafter_cost: float = 0.0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.lengths, self.length = lengths, lengths[-1]
        self._acceptance, self._stages, self._drafter_cost, self._clock = acceptance, stages, drafter_cost, clock
        self._costs: dict[tuple[int, int], _Cost] = {}
        self._planned: dict[int, tuple[int, int]] = {}
        self._streak: deque[tuple[tuple[int, int], float]] = deque(maxlen=stages + 1)
        self._decided = self._drafted = -_PROBE_EVERY

    def choose(self, step_id: int, load: int) -> int:
        """The length for a step, when a microbatch has `load` rows. A choice is held long enough to be measured."""
        if len(self.lengths) > 1 and step_id >= self._decided + _HOLD * self._stages:
            self._decided, tokens = step_id, self._acceptance.expected_tokens()
            costs = self._estimates(step_id, load)
            self.length = max(
                self.lengths, key=lambda n: tokens[n] / costs[n] * (_STICKINESS if n == self.length else 1)
            )
        return self.length

    def drafts(self, step_id: int) -> bool:
        """Whether this step drafts for the next."""
        due = self.length > 0 or (self.lengths[-1] > 0 and step_id >= self._drafted + _PROBE_EVERY)
        self._drafted = step_id if due else self._drafted
        return due

    def planned(self, step: Step, load: int) -> None:
        """Only a step of nothing but rounds at the chosen length says what that length costs."""
        if (
            len(self.lengths) > 1
            and not step.chunks
            and (step.width - 1, step.drafts) == (self.length, self.length > 0)
        ):
            self._planned[step.id] = load, self.length

    def confirmed(self, step_id: int) -> None:
        """The time between results, over one trip through the pipeline, includes every stage and the host."""
        plan = self._planned.pop(step_id, None)
        if plan is None:
            self._streak.clear()
            return
        key = _bucket(plan[0]), plan[1]
        if self._streak and self._streak[-1][0] != key:
            self._streak.clear()
        self._streak.append((key, self._clock()))
        if len(self._streak) > self._stages:
            cost = self._costs.setdefault(key, _Cost())
            if step_id > cost.step + _EXPIRY:
                cost.samples.clear()
            cost.samples.append((self._streak[-1][1] - self._streak[0][1]) / self._shape(*plan))
            cost.step = step_id

    def _estimates(self, step_id: int, load: int) -> dict[int, float]:
        shapes = {length: self._shape(load, length) for length in self.lengths}
        known = {
            length: statistics.median(cost.samples) * shapes[length]
            for length in self.lengths
            if (cost := self._costs.get((_bucket(load), length)))
            and len(cost.samples) >= 3
            and step_id <= cost.step + _EXPIRY
        }
        if not known:
            return shapes

        def estimate(length: int) -> float:
            """A hopeful guess for a length not yet measured, so that it is tried if it might win."""
            nearest = min(known, key=lambda other: abs(other - length))
            ratio = shapes[length] / shapes[nearest]
            return known[nearest] * (1 if length == nearest else ratio**0.5 if ratio > 1 else 0.8 * ratio)

        return {length: max(estimate(length), 1e-9) for length in self.lengths}

    def _shape(self, load: int, length: int) -> float:
        drafting = self._drafter_cost * (1 + load * self.lengths[-1] / _FREE_TOKENS) if length else 0
        return 1 + load * (length + 1) / _FREE_TOKENS + drafting


def _bucket(load: int) -> int:
    return (load - 1).bit_length()
