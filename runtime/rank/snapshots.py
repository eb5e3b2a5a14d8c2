"""Copies per-row state into prefix checkpoints and out of them, for every model and drafter.

A copy that fails harms nothing else. Its target is marked broken, whatever is copied from that fails too, and the
driver hears of it before it believes any token of the step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from enfilade.parallel.executor.group import describe
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, RESTORE, Admission, Fault, Step

Pairs = Mapping[str, tuple[Tensor, Tensor]]
"""(from, to), by name."""


def check(pairs: Pairs) -> None:
    """A copy would broadcast or convert without a word."""
    for name, (source, target) in pairs.items():
        if source.shape != target.shape or source.dtype != target.dtype:
            found = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (source, target))
            raise ValueError(f"{name} cannot be copied from {' to '.join(found)}")


def copy(pairs: Pairs) -> None:
    for source, target in pairs.values():
        target.copy_(source)


class CheckpointStore:
    """Slots are numbered on from the rows. Without `features` they have no room for the drafter's."""

    def __init__(
        self, stage: Stage, state: Mapping[str, Tensor], rows: int, count: int, features: bool, device: torch.device
    ) -> None:
        self._stage, self._state, self._first = stage, state, rows + 1
        self._required = [name for name in stage.row_state if name not in stage.features]
        self.slots = {name: spec.zeros(count, device) for name, spec in stage.checkpointed(features).items()}
        self._broken: set[int] = set()
        """Rows and slots."""

    def update(self, step: Step, admissions: Sequence[Admission]) -> list[Fault]:
        """The order matters: in one step a row may be saved and given away, and a checkpoint made and hit."""
        faults: list[Fault] = []
        for i, (row, slot) in enumerate(step.saves):
            faults += self._capture(i, row, slot, i not in step.featureless)
        for row in step.retired:
            self._reset(row, self._stage.features)
        floors = dict(step.floors)
        for i, admission in enumerate(admissions):
            self._broken.discard(admission.row)
            if admission.checkpoint:
                faults += self._restore(i, admission, admission.row not in floors)
            if not admission.checkpoint or admission.row in self._broken:
                self._reset(admission.row, self._stage.row_state)
            elif admission.row in floors:
                self._reset(admission.row, self._stage.features)
        return faults

    def _capture(self, index: int, row: int, slot: int, features: bool) -> Iterator[Fault]:
        try:
            self._need(row)
            names = self.slots if features else self._required
            pairs = {name: (self._state[name][row], self.slots[name][slot - self._first]) for name in names}
            check(pairs)
            copy(pairs)
            self._broken.discard(slot)
        except Exception as error:
            self._broken.add(slot)
            yield Fault(CAPTURE, index, describe(error))

    def _restore(self, index: int, admission: Admission, features: bool) -> Iterator[Fault]:
        def pairs(names: Iterable[str]) -> Pairs:
            place = admission.checkpoint - self._first
            return {name: (self.slots[name][place], self._state[name][admission.row]) for name in names}

        kind = RESTORE
        try:
            self._need(admission.checkpoint)
            parts = {RESTORE: {**pairs(self._required), **self._page(admission)}}
            parts[FEATURE_RESTORE] = dict(pairs(self._stage.features if features else ()))
            for action in check, copy:
                for kind in parts:
                    action(parts[kind])
        except Exception as error:
            self._broken.add(admission.row)
            yield Fault(kind, index, describe(error))

    def _page(self, admission: Admission) -> Pairs:
        if not admission.page_copy:
            return {}
        source, target = admission.page_copy
        return {name: (self._state[name][source], self._state[name][target]) for name in self._stage.paged_state}

    def _need(self, source: int) -> None:
        if source in self._broken:
            raise ValueError("its source comes from a copy that failed")

    def _reset(self, row: int, names: Iterable[str]) -> None:
        for name in names:
            self._state[name][row].zero_()
