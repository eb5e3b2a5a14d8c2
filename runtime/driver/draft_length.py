"""Chooses how many drafts a round verifies: the length that gives the most tokens a second at the present load."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.steps import Step

_PROBE_EVERY = 32
"""At length zero the drafter still runs once in this many steps, so that its acceptance stays known."""
_EXPIRY = 2048
"""Steps after which a cost is measured afresh."""
_DRIFT = 1.25
"""A cost that moves by this factor, as when contexts grow, outdates the other lengths' costs."""
_PATIENCE = 16
"""Steps for which prefills may keep a length from being measured. Then they wait for a few."""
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
    first: float = 0.0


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
        self._costs: dict[int, dict[int, _Cost]] = {}  # By the bucket of the load, then by length.
        self._planned: dict[int, tuple[int, int]] = {}
        self._streak: deque[tuple[tuple[int, int], float]] = deque(maxlen=stages + 1)
        self._decided = self._drafted = -(2**31)
        self._load = self._unmeasured = 0

    def choose(self, step_id: int, decoding: Sequence[Seq]) -> int:
        """The length for a step. A choice is held long enough to be measured."""
        self._load = len(decoding)
        if len(self.lengths) > 1 and step_id >= self._decided + _HOLD * self._stages:
            # Every row pays for the width, whether or not it can accept a draft.
            share = sum(seq.params.speculate and not seq.params.single for seq in decoding) / len(decoding)
            tokens, costs = self._acceptance.expected_tokens(), self._estimates(step_id)
            speeds = {length: (1 + share * (tokens[length] - 1)) / costs[length] for length in self.lengths}
            speeds[self.length] *= _STICKINESS
            self._decided, self.length = step_id, max(speeds, key=speeds.__getitem__)
        return self.length

    def drafts(self, step_id: int) -> bool:
        """Whether this step drafts for the next."""
        due = self.length > 0 or (self.lengths[-1] > 0 and step_id >= self._drafted + _PROBE_EVERY)
        self._drafted = step_id if due else self._drafted
        return due

    def wants_quiet(self) -> bool:
        """Whether prefills should wait. On a busy server no step would otherwise say what a round costs."""
        return self._unmeasured > _PATIENCE

    def planned(self, step: Step) -> None:
        """Only a step of nothing but rounds at the chosen length is measured."""
        if len(self.lengths) == 1 or not step.rounds:
            return
        if not step.chunks and (step.width - 1, step.drafts) == (self.length, self.length > 0):
            self._planned[step.id] = self._load, self.length
        given_up = self._unmeasured > _PATIENCE + 3 * self._stages + 4
        self._unmeasured = 0 if given_up or self.length in self._known(step.id) else self._unmeasured + 1

    def confirmed(self, step_id: int) -> None:
        """The time between results, over one trip through the pipeline, includes every stage and the host."""
        if step_id not in self._planned:
            self._streak.clear()
            return
        load, length = self._planned.pop(step_id)
        key = self._bucket(load), length
        if self._streak and self._streak[-1][0] != key:
            self._streak.clear()
        self._streak.append((key, self._clock()))
        if len(self._streak) > self._stages:
            self._record(step_id, load, length, self._streak[-1][1] - self._streak[0][1])

    def forget_plans(self) -> None:
        """The steps in flight will never be confirmed."""
        self._planned.clear()
        self._streak.clear()

    def _record(self, step_id: int, load: int, length: int, seconds: float) -> None:
        costs = self._costs.setdefault(self._bucket(load), {})
        if length not in costs or step_id > costs[length].step + _EXPIRY:
            costs[length] = _Cost()
        cost = costs[length]
        cost.samples.append(seconds / self._shape(load, length))
        cost.step, median = step_id, statistics.median(cost.samples)
        if len(cost.samples) <= 3:
            cost.first = median
        elif not cost.first / _DRIFT <= median <= cost.first * _DRIFT:
            cost.first, self._costs[self._bucket(load)] = median, {length: cost}

    def _known(self, step_id: int) -> dict[int, _Cost]:
        costs = self._costs.get(self._bucket(self._load), {})
        return {n: cost for n, cost in costs.items() if len(cost.samples) >= 3 and step_id <= cost.step + _EXPIRY}

    def _estimates(self, step_id: int) -> dict[int, float]:
        shapes = {length: self._shape(self._load, length) for length in self.lengths}
        known = {length: statistics.median(c.samples) * shapes[length] for length, c in self._known(step_id).items()}
        if not known:
            return shapes

        def estimate(length: int) -> float:
            """A hopeful guess for a length not yet measured, so that it is tried if it might win."""
            nearest = min(known, key=lambda other: abs(other - length))
            ratio = shapes[length] / shapes[nearest]
            return known[nearest] * (1 if length == nearest else ratio**0.5 if ratio > 1 else 0.8 * ratio)

        return {length: max(estimate(length), 1e-9) for length in self.lengths}

    def _shape(self, load: int, length: int) -> float:
        rows = -(-load // self._stages)
        drafting = self._drafter_cost * (1 + rows * self.lengths[-1] / _FREE_TOKENS) if length else 0
        return 1 + rows * (length + 1) / _FREE_TOKENS + drafting

    def _bucket(self, load: int) -> int:
        """Loads within a factor of two share their costs, once there are enough rows to fill the pipeline."""
        return load if load <= self._stages else self._stages + ((load - 1) // self._stages).bit_length()
