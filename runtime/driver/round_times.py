"""Measures how long a round takes at each draft length and load, from the times at which results arrive.

The load is the number of decoding sequences. Only steps that have no prefill are timed.
"""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from enfilade.runtime.steps import Step

_EXPIRY = 2048
"""Steps after which a time is measured afresh."""
_MIN_SAMPLES = 3
_DRIFT = 1.25
"""If one length's time moves by this factor, as when contexts grow, the other lengths' times are dropped."""
_PATIENCE = 16
"""Steps for which prefills may keep a length from being timed. After that, prefills wait for a few steps."""
_FREE_TOKENS = 256
"""About how many tokens a step takes before arithmetic costs as much as reading the weights."""


class DrafterCost(NamedTuple):
    """A first guess, until rounds have been timed."""

    share: float = 0.0
    """What one pass of the drafter takes, as a share of a plain step."""
    autoregressive: bool = False
    """Whether each draft takes a pass. If not, one pass drafts the longest length."""


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """The latest times of a round, each divided by `_predicted_cost`."""
    last_step: int = 0
    baseline: float = 0.0
    """The median against which drift is judged."""


class RoundTimes:
    """`lengths` are the draft lengths, in rising order."""

    def __init__(
        self, lengths: Sequence[int], stages: int, drafter_cost: DrafterCost, clock: Callable[[], float]
    ) -> None:
        self._lengths = lengths
        self._stages = stages
        self._drafter_cost = drafter_cost
        self._clock = clock
        self._timings: dict[int, dict[int, _Timing]] = {}
        """By the load's bucket, then by draft length."""
        self._timed_steps: dict[int, tuple[int, int]] = {}
        """The load and the draft length of each step in flight that will be timed."""
        self._arrivals: deque[tuple[tuple[int, int], float]] = deque(maxlen=stages + 1)
        """((bucket, length), time) of the latest results, while they follow each other with one bucket and length."""
        self._steps_untimed = 0

    def wants_decode_only(self) -> bool:
        """Whether prefills should wait. On a busy server no step would otherwise show what a round costs."""
        return self._steps_untimed > _PATIENCE

    def on_step(self, step: Step, load: int, length: int) -> None:
        """A step with rounds was scheduled while `length` was the chosen draft length."""
        runs_that_length = step.width == length + 1 and step.drafts == (length > 0)
        if runs_that_length and not step.chunks:
            self._timed_steps[step.id] = load, length
        waited_too_long = self._steps_untimed > _PATIENCE + 3 * self._stages + 4
        if waited_too_long or length in self._known(step.id, load):
            self._steps_untimed = 0
        else:
            self._steps_untimed += 1

    def on_result(self, step_id: int) -> None:
        """A round's time is that of one trip through the pipeline, so it includes every stage and the host."""
        if step_id not in self._timed_steps:
            self._arrivals.clear()
            return
        load, length = self._timed_steps.pop(step_id)
        kind = self._bucket(load), length
        if self._arrivals and self._arrivals[-1][0] != kind:
            self._arrivals.clear()
        now = self._clock()
        self._arrivals.append((kind, now))
        if len(self._arrivals) > self._stages:
            _, trip_began = self._arrivals[0]
            self._record(step_id, load, length, now - trip_began)

    def restart(self) -> None:
        """The steps in flight will have no results."""
        self._timed_steps.clear()
        self._arrivals.clear()

    def estimates(self, step_id: int, load: int) -> dict[int, float]:
        """A round's cost at each length. Only their ratios have a meaning."""
        predicted = {length: self._predicted_cost(load, length) for length in self._lengths}
        measured = {
            length: statistics.median(timing.samples) * predicted[length]
            for length, timing in self._known(step_id, load).items()
        }
        if not measured:
            return predicted

        def estimate(length: int) -> float:
            if length in measured:
                return measured[length]
            # The guess is optimistic, so that a length that might win is tried.
            nearest = min(measured, key=lambda other: abs(other - length))
            ratio = predicted[length] / predicted[nearest]
            return measured[nearest] * (ratio**0.5 if ratio > 1 else 0.8 * ratio)

        return {length: max(estimate(length), 1e-9) for length in self._lengths}

    def _record(self, step_id: int, load: int, length: int, seconds: float) -> None:
        bucket = self._bucket(load)
        timings = self._timings.setdefault(bucket, {})
        if length not in timings or step_id > timings[length].last_step + _EXPIRY:
            timings[length] = _Timing()
        timing = timings[length]
        timing.samples.append(seconds / self._predicted_cost(load, length))
        timing.last_step = step_id
        median = statistics.median(timing.samples)
        if len(timing.samples) <= _MIN_SAMPLES:
            timing.baseline = median
        elif not timing.baseline / _DRIFT <= median <= timing.baseline * _DRIFT:
            timing.baseline = median
            self._timings[bucket] = {length: timing}

    def _known(self, step_id: int, load: int) -> dict[int, _Timing]:
        """The timings at this load that have enough samples and have not expired, by length."""
        return {
            length: timing
            for length, timing in self._timings.get(self._bucket(load), {}).items()
            if len(timing.samples) >= _MIN_SAMPLES and step_id <= timing.last_step + _EXPIRY
        }

    def _predicted_cost(self, load: int, length: int) -> float:
        """In units of the time that reading the weights takes."""
        rows = -(-load // self._stages)
        share, autoregressive = self._drafter_cost
        passes, tokens_in_a_pass = (length, 1) if autoregressive else (min(length, 1), self._lengths[-1])
        drafting = passes * share * (1 + rows * tokens_in_a_pass / _FREE_TOKENS)
        return 1 + rows * (length + 1) / _FREE_TOKENS + drafting

    def _bucket(self, load: int) -> int:
        """Loads within a factor of two share their timings, once there are enough rows to fill the pipeline."""
        if load <= self._stages:
            return load
        return self._stages + ((load - 1) // self._stages).bit_length()
