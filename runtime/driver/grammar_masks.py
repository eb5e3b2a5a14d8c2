"""Holds the token masks of constrained sequences, from their arrival until a step has used them.

A round's masks depend on the result of the round before. So a constrained sequence has at most one step in flight, and
other sequences go on without it while its masks are computed. `guides.py` supplies them.
"""

from collections.abc import Sequence

from enfilade.runtime.driver.seqs import Progress, Seq


class GrammarMasks:
    def __init__(self) -> None:
        self._masks: dict[Seq, Sequence[bytes]] = {}

    def put(self, seq: Seq, masks: Sequence[bytes]) -> None:
        """`masks` has the tokens that the grammar allows next, and then those after each of the sequence's drafts."""
        self._masks[seq] = masks

    def awaited_by(self, seq: Seq) -> bool:
        """Whether the sequence is constrained and its masks are still being computed."""
        return seq.params.masked and seq not in self._masks

    def runnable(self, decoding: list[Seq]) -> list[Seq]:
        """The decoding sequences that no grammar holds back from another round."""
        masks = self._masks
        return [seq for seq in decoding if not seq.params.masked or (seq in masks and not seq.steps_in_flight)]

    def for_step(self, sampled: list[Seq], num_rounds: int, width: int) -> list[tuple[bytes, list[int]]]:
        """The value of `Step.masks`. Equal masks are common, as inside JSON strings, so each is sent once."""
        if not self._masks:
            return []
        slots: dict[bytes, list[int]] = {}
        for index, seq in enumerate(sampled):
            if masks := self._masks.get(seq):
                positions = width if index < num_rounds else 1
                for slot, mask in enumerate(masks[:positions], index * width):
                    slots.setdefault(mask, []).append(slot)
        return list(slots.items())

    def on_progress(self, progress: Sequence[Progress]) -> None:
        """Drop the used masks. They were kept while their step ran, since a preemption or a restart repeats it."""
        if self._masks:
            for each in progress:
                self._masks.pop(each.seq, None)

    def forget(self, seq: Seq) -> None:
        self._masks.pop(seq, None)
