"""The token masks that go with each step: those of grammars, of `allowed_token_ids` and of thinking budgets.

A grammar's masks depend on the result of the round before. So its sequence has at most one step in flight, and other
sequences go on without it while its masks are computed. `guides.py` supplies them. A thinking budget holds a sequence
to one step in flight only while its next round could reach the budget.
"""

from collections.abc import Sequence

from enfilade.runtime.driver.seqs import Progress, Seq


class StepMasks:
    def __init__(self, max_width: int) -> None:
        self._max_width = max_width
        self._masks: dict[Seq, Sequence[bytes]] = {}
        """Grammars' masks, from their arrival until a step has used them."""

    def put(self, seq: Seq, masks: Sequence[bytes]) -> None:
        """`masks` has the tokens that the grammar allows next, and then those after each of the sequence's drafts."""
        self._masks[seq] = masks

    def awaited_by(self, seq: Seq) -> bool:
        """Whether the sequence is constrained and its masks are still being computed."""
        return seq.params.masked and seq not in self._masks

    def runnable(self, decoding: list[Seq]) -> list[Seq]:
        """The decoding sequences whose masks for another round are known."""
        return [seq for seq in decoding if not (seq.params.masked or seq.budget) or self._are_known(seq)]

    def for_step(self, sampled: list[Seq], num_rounds: int, width: int) -> list[tuple[bytes, list[int]]]:
        """The value of `Step.masks`. Equal masks are common, as inside JSON strings, so each is sent once."""
        slots: dict[bytes, list[int]] = {}
        for index, seq in enumerate(sampled):
            if seq.params.masked or seq.allowed:
                positions = width if index < num_rounds else 1
                for slot, mask in enumerate(self._masks_of(seq, positions), index * width):
                    slots.setdefault(mask, []).append(slot)
        return list(slots.items())

    def on_progress(self, progress: Sequence[Progress]) -> None:
        """Drop the used masks. They were kept while their step ran, since a preemption or a restart repeats it."""
        for each in progress:
            self._masks.pop(each.seq, None)
            if budget := each.seq.budget:
                for token in each.tokens:
                    budget.advance(token)

    def forget(self, seq: Seq) -> None:
        self._masks.pop(seq, None)

    def _are_known(self, seq: Seq) -> bool:
        if seq.params.masked:
            return seq in self._masks and not seq.steps_in_flight
        return not (seq.steps_in_flight and _may_reach_budget(seq, self._max_width))

    def _masks_of(self, seq: Seq, positions: int) -> Sequence[bytes]:
        masks = self._masks[seq][:positions] if seq.params.masked else [seq.allowed] * positions
        if seq.budget and _may_reach_budget(seq, positions):
            return seq.budget.apply(masks, seq.proposal)
        return masks


def _may_reach_budget(seq: Seq, positions: int) -> bool:
    """Whether a token may have to be forced in a round of `positions`, after those that are in flight."""
    return seq.budget is not None and seq.max_tokens_in_flight + positions > seq.budget.free_tokens
