"""Copies per-row state into snapshots and out of them, for every model and drafter.

A copy that fails harms nothing else. Its target is marked broken, whatever is copied from that fails too, and the
driver hears of it before it accepts any token of the step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from enfilade.parallel.executor.group import describe
from enfilade.runtime.rank.kv_cache import KVCache
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, RESTORE, Admission, Fault, Step

Pairs = Mapping[str, tuple[Tensor, Tensor]]
"""(source, target), by name."""


def check(pairs: Pairs) -> None:
    """Refuse a pair that `copy_` would silently broadcast or convert."""
    for name, (source, target) in pairs.items():
        if source.shape != target.shape or source.dtype != target.dtype:
            found = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (source, target))
            raise ValueError(f"{name} cannot be copied from {' to '.join(found)}")


def copy(pairs: Pairs) -> None:
    for source, target in pairs.values():
        target.copy_(source)


class SnapshotStore:
    """Slots are numbered on from the rows. Without `features` they have no room for the drafter's features."""

    def __init__(
        self,
        stage: Stage,
        state: Mapping[str, Tensor],
        kv_cache: KVCache,
        rows: int,
        count: int,
        features: bool,
        device: torch.device,
    ) -> None:
        self._stage = stage
        self._state = state
        self._kv_cache = kv_cache
        self._first_slot = rows + 1
        self._required = [name for name in stage.row_state if name not in stage.features]
        self.slots = {name: spec.zeros(count, device) for name, spec in stage.snapshot_state(features).items()}
        self._broken: set[int] = set()
        """The rows and slots whose last copy failed."""

    def update(self, step: Step, admissions: Sequence[Admission]) -> list[Fault]:
        """The order matters: in one step a row may be saved and given away, and a snapshot taken and hit."""
        faults: list[Fault] = []
        for i, (row, slot) in enumerate(step.saves):
            faults += self._capture(i, row, slot, i not in step.saves_without_features)
        for row in step.retired:
            self._reset(row, self._stage.features)
        without_features = {row for row, _ in step.first_valid_positions}
        for i, admission in enumerate(admissions):
            self._broken.discard(admission.row)
            if admission.snapshot_slot:
                faults += self._restore(i, admission, admission.row not in without_features)
            if not admission.snapshot_slot or admission.row in self._broken:
                self._reset(admission.row, self._stage.row_state)
            elif admission.row in without_features:
                self._reset(admission.row, self._stage.features)
        return faults

    def _capture(self, index: int, row: int, slot: int, features: bool) -> Iterator[Fault]:
        try:
            self._check_source(row)
            names = self.slots if features else self._required
            pairs = {name: (self._state[name][row], self.slots[name][slot - self._first_slot]) for name in names}
            check(pairs)
            copy(pairs)
            self._broken.discard(slot)
        except Exception as error:
            self._broken.add(slot)
            yield Fault(CAPTURE, index, describe(error))

    def _restore(self, index: int, admission: Admission, features: bool) -> Iterator[Fault]:
        def pairs(names: Iterable[str]) -> Pairs:
            slot = admission.snapshot_slot - self._first_slot
            return {name: (self.slots[name][slot], self._state[name][admission.row]) for name in names}

        kind = RESTORE
        try:
            self._check_source(admission.snapshot_slot)
            copies = {
                RESTORE: {**pairs(self._required), **self._page_pairs(admission)},
                FEATURE_RESTORE: pairs(self._stage.features if features else ()),
            }
            # Nothing is copied until all is checked. After an error, `kind` says which part failed.
            for kind in copies:
                check(copies[kind])
            for kind in copies:
                copy(copies[kind])
        except Exception as error:
            self._broken.add(admission.row)
            yield Fault(kind, index, describe(error))

    def _page_pairs(self, admission: Admission) -> Pairs:
        return self._kv_cache.copy_pairs(admission.page_copies) if admission.page_copies else {}

    def _check_source(self, source: int) -> None:
        if source in self._broken:
            raise ValueError("its source comes from a copy that failed")

    def _reset(self, row: int, names: Iterable[str]) -> None:
        for name in names:
            self._state[name][row].zero_()
