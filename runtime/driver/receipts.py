"""Holds a step's result back until every rank has said how the step's snapshot copies went.

A rank says so as it queues the step, so a result seldom waits. Steps with no such copies have no receipts.
"""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from enfilade.runtime.steps import Fault, Step, StepResult

_log = logging.getLogger("enfilade")


class Receipts:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._received: dict[int, list[list[Fault]]] = {}
        self._results: deque[StepResult] = deque()

    def clear(self) -> None:
        self._received.clear()
        self._results.clear()

    def expect(self, step: Step) -> None:
        if step.saves or any(admission.snapshot_slot for admission in step.admissions):
            self._received[step.id] = []

    def on_receipt(self, rank: int, step: int, faults: Sequence[Sequence[Any]]) -> None:
        if step in self._received:
            self._received[step].append([Fault(*fault) for fault in faults])
            for kind, _, cause in faults:
                _log.warning("A prefix snapshot's %s failed on rank %d: %s", kind, rank, cause)

    def on_result(self, result: StepResult) -> None:
        self._results.append(result)

    def complete(self) -> Iterator[StepResult]:
        """The results that have all their receipts, in order, each with its faults."""
        while self._results:
            receipts = self._received.get(self._results[0].id)
            if receipts is None:
                yield self._results.popleft()
            elif len(receipts) < self._ranks:
                return
            else:
                result = self._results.popleft()
                del self._received[result.id]
                yield result._replace(faults=[fault for faults in receipts for fault in faults])
