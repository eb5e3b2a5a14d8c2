"""A rank that computes nothing."""

from collections.abc import Sequence
from typing import Any

from enfilade.parallel.executor.group import Emit
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.steps import Budget, Step, StepResult

STALLING_TEMPERATURE = 1000.0
"""Once a request with this has started, the rank answers no more. So a queue can be filled and stay full."""


class InstantWorker:
    """It answers each step at once with a token for each row, by repeating the row's prompt up to its limit."""

    def __init__(self, config: EngineConfig, rank: int, rendezvous: Any, emit: Emit) -> None:
        self._emit = emit
        self._rows: dict[int, list[int]] = {}
        """The tokens that each row has yet to emit, in reverse order."""

    def load(self) -> str:
        return "an instant rank"

    def files_read(self) -> list[Any]:
        return []

    def measure(self) -> Budget:
        return Budget(spare=2**40, row=1, page=1, row_state=0)

    def start(self, rows: int, pages: int, checkpoints: int, sliding_groups: int) -> int:
        return 0

    def step(self, message: Sequence[Any]) -> None:
        step = Step(*message)
        for admission in step.admissions:
            if admission.params.temperature == STALLING_TEMPERATURE:
                self._emit = lambda kind, data: None
            tokens, limit = admission.tokens, admission.params.limit
            self._rows[admission.row] = (tokens * (limit // len(tokens)))[: limit - len(tokens)][::-1]
        rows = [*step.rounds, *(chunk.row for chunk in step.chunks)][: step.num_sampled]
        outcomes: list[Any] = [  # Plain tuples, as they come from another process.
            ([left.pop()] if left else [], None if left else "length", 0) for left in map(self._rows.get, rows)
        ]
        self._emit("result", StepResult(step.id, outcomes, [], []))

    def _nothing(self, *_: Any) -> None:
        pass

    load_if_new = link_speeds = settle = close = _nothing
