"""Chooses how many drafts a round verifies: the length that gives the most tokens a second at the present load.

`Acceptance` says how many tokens each length gives, and `RoundTimes` how long it takes.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.round_times import DrafterCost, RoundTimes
from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.steps import Step

_PROBE_EVERY = 32
"""At length zero the drafter still runs once in this many steps, so that its acceptance stays known."""
_PROBE_ROWS, _MOST_SPACING = 16, 4
"""With more rows than this a probe tells more, and costs more. Probes are then up to this many times rarer."""
_HOLD = 4
"""A choice is held for this many trips through the pipeline, so that it can be timed."""
_STICKINESS = 1.03
"""Another length must be faster by this factor to replace the present one."""
_NEVER = -(2**31)
_FREE = DrafterCost()


class DraftLength:
    """`lengths` are the choices, in rising order. `proposed` is `EngineConfig.drafts_proposed`, if that varies."""

    def __init__(
        self,
        lengths: Sequence[int],
        acceptance: Acceptance,
        stages: int,
        drafter_cost: DrafterCost = _FREE,
        clock: Callable[[], float] = time.perf_counter,
        proposed: Callable[[int, int], int] | None = None,
    ) -> None:
        self.lengths = lengths
        self.length = lengths[-1]
        self.acceptance = acceptance
        self._times = RoundTimes(lengths, stages, drafter_cost, clock)
        self._stages = stages
        self._proposed = proposed or (lambda _width, _rounds: lengths[-1])
        self._load = 0
        self._chosen_at = _NEVER
        self._drafted_at = _NEVER

    def choose(self, step_id: int, decoding: Sequence[Seq]) -> int:
        """The draft length for a step."""
        self._load = len(decoding)
        if len(self.lengths) > 1 and step_id >= self._chosen_at + _HOLD * self._stages:
            # Every row pays for the width, whether or not it can accept a draft.
            share = sum(seq.params.speculate and not seq.params.single for seq in decoding) / len(decoding)
            tokens = self.acceptance.expected_tokens()
            costs = self._times.estimates(step_id, self._load)
            speeds = {length: (1 + share * (tokens[length] - 1)) / costs[length] for length in self.lengths}
            speeds[self.length] *= _STICKINESS
            self.length = max(speeds, key=speeds.__getitem__)
            self._chosen_at = step_id
        return self.length

    def drafts(self, step_id: int) -> bool:
        """Whether this step proposes drafts for the next."""
        spacing = min(max(self._load / _PROBE_ROWS, 1), _MOST_SPACING)
        probe_is_due = self.lengths[-1] > 0 and step_id >= self._drafted_at + _PROBE_EVERY * spacing
        if self.length == 0 and not probe_is_due:
            return False
        self._drafted_at = step_id
        return True

    def wants_decode_only(self) -> bool:
        """Whether the next step should have no prefill, so that it can be timed."""
        return self._times.wants_decode_only()

    def on_step(self, step: Step) -> None:
        if len(self.lengths) > 1 and step.rounds:
            self._times.on_step(step, self._load, self.length)

    def on_result(self, step: Step, progress: Sequence[Progress]) -> None:
        self._times.on_result(step.id)
        self.acceptance.record(progress, self._proposed(step.width, len(step.rounds)) if step.drafts else 0)

    def forget(self, seq: Seq) -> None:
        self.acceptance.forget(seq)

    def restart(self, running: Iterable[Seq]) -> None:
        """The steps in flight will have no results."""
        self._times.restart()
        for seq in running:
            self.acceptance.forget(seq)
