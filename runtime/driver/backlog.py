"""The tokens that a draft model has yet to read.

It would cost a pass in every step to keep a draft model's KV cache whole while nothing is drafted. So it skips those
rounds, and reads their tokens as one prefill before it next needs them. Their pages enter the prefix cache as usual,
and a request that hits them takes over the debt.
"""

from collections.abc import Mapping, Sequence

from enfilade.runtime.driver.hits import Hit
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import Chunk, Step


class Backlog:
    def __init__(self, capacity: Capacity) -> None:
        self._page_size = capacity.page_size
        self._most_tokens = capacity.max_num_batched_tokens
        self._unread_from: dict[Seq, int] = {}
        """For each sequence with a backlog, a position at or before the first that the drafter has skipped."""
        self._incomplete_pages: set[int] = set()
        """The pages in which the drafter's keys have gaps, as of the last confirmed step."""

    def admit(self, seq: Seq, hit: Hit) -> None:
        for index, page in enumerate([*hit.pages, *hit.partial_pages[:1]]):
            if page in self._incomplete_pages:
                self._unread_from[seq] = index * self._page_size
                return

    def forget(self, seq: Seq) -> None:
        self._unread_from.pop(seq, None)

    def on_new_page(self, page: int) -> None:
        self._incomplete_pages.discard(page)

    def plan(self, rounds: Sequence[Seq], chunks: Mapping[Seq, Chunk], drafts: bool) -> list[list[Chunk]]:
        """The value of `Step.backlog`. Call it before the step counts as in flight."""
        ends = {seq: chunk.start for seq, chunk in chunks.items()}
        for seq in rounds:
            if drafts:
                # The anchor's position, if all drafts in flight are accepted. Keys beyond the true one are rewritten.
                ends[seq] = min(len(seq.tokens) + seq.max_tokens_in_flight, seq.params.limit) - 1
            else:
                self._unread_from.setdefault(seq, len(seq.tokens) - 1)
        unread = {seq.row: range(self._unread_from.pop(seq), ends[seq]) for seq in ends if seq in self._unread_from}
        return self._in_passes(unread)

    def confirm(self, step: Step, seqs: Sequence[Seq | None]) -> None:
        """`seqs` are the step's, without its new tokens. Those that have since left their rows are None."""
        by_row = {seq.row: seq for seq in seqs if seq} if step.backlog else {}
        for chunks in step.backlog:
            for row, start, size in chunks:
                if seq := by_row.get(row):
                    pages = seq.pages[start // self._page_size : -(-(start + size) // self._page_size)]
                    self._incomplete_pages.difference_update(pages)
        if not step.drafts:
            for seq in filter(None, seqs[: len(step.rounds)]):
                self._incomplete_pages.add(seq.pages[(len(seq.tokens) - 1) // self._page_size])

    def _in_passes(self, unread: Mapping[int, range]) -> list[list[Chunk]]:
        """Cut each row's positions so that no pass has more tokens than a step may."""
        passes: list[list[Chunk]] = []
        room = 0
        for row, positions in unread.items():
            while positions:
                if not room:
                    passes.append([])
                    room = self._most_tokens
                size = min(len(positions), room)
                passes[-1].append(Chunk(row, positions.start, size))
                positions, room = positions[size:], room - size
        return passes
