"""Ends an answer's reasoning at its budget, with masks that allow only the next token of the closing marker.

The markers are found in the text, where the reply's parser finds them, however the tokens divide them.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import accumulate
from typing import Literal

from enfilade.runtime.chat.reasoning import ReasoningTags
from enfilade.runtime.sampling.token_masks import allows, single_mask


class ThinkingBudget:
    """One answer's reasoning, as of its confirmed tokens. `closing_ids` spell the closing marker."""

    def __init__(
        self,
        tokens: int,
        tags: ReasoningTags,
        closing_ids: Sequence[int],
        token_bytes: Mapping[int, bytes],
        vocab_size: int,
    ) -> None:
        self._left = tokens
        self._start = tags.start.encode()
        self._opening = tags.opening.encode()
        self._closing = tags.end.encode()
        self._closing_ids = closing_ids
        self._token_bytes = token_bytes
        self._vocab_size = vocab_size
        self._phase: Literal["before", "reasoning", "after"] = "before"
        self._tail = b""
        """The end of the text, which may be the start of a marker."""

    def read_prompt(self, prompt: Sequence[int], starts_in_reasoning: bool | None) -> None:
        """Count the reasoning that the prompt leaves open. With None, its last marker says whether there is any."""
        if starts_in_reasoning is False:
            return
        texts = [self._token_bytes[token] for token in prompt]
        text = b"".join(texts)
        opened_at = text.rfind(self._opening)
        if opened_at > text.rfind(self._closing):
            token_ends = list(accumulate(map(len, texts)))
            last_of_marker = bisect_left(token_ends, opened_at + len(self._opening))
            self._left -= len(prompt) - 1 - last_of_marker
            self._phase = "reasoning"
        elif starts_in_reasoning:
            self._phase = "reasoning"

    @property
    def free_tokens(self) -> float:
        """How many of the next tokens cannot be forced, whatever they turn out to be."""
        if self._phase == "after":
            return math.inf
        opening = 1 if self._phase == "before" else 0
        return opening + max(self._left, 0)

    def advance(self, token: int) -> None:
        if self._phase == "after":
            return
        text = self._tail + self._token_bytes[token]
        if self._phase == "reasoning":
            self._left -= 1
        else:
            text = text.lstrip()
            is_undecided = text != self._opening and self._opening.startswith(text)
            if not is_undecided:  # Reasoning opens an answer, or there is none.
                self._phase = "reasoning" if text.startswith(self._start) else "after"
        if self._closing in text:  # The answer may open its reasoning again at once, with what is left of the budget.
            self._phase, text = "before", text.partition(self._closing)[2]
        self._tail = text[-max(len(self._opening), len(self._closing)) :]

    def apply(self, masks: Sequence[bytes], drafts: Sequence[int]) -> list[bytes]:
        """Narrow the masks of the next position, and of the one after each draft.

        A mask that forbids the marker is left alone. So under a grammar, the answer first finishes its character.
        """
        ahead = copy(self)
        narrowed = []
        for mask, draft in zip(masks, [*drafts, None], strict=False):
            forced = ahead._forced_token()
            if forced is not None and allows(mask, forced):
                mask = single_mask(forced, self._vocab_size)
            narrowed.append(mask)
            if draft is not None:
                ahead.advance(draft)
        return narrowed

    def _forced_token(self) -> int | None:
        if self.free_tokens:
            return None
        starts = accumulate((self._token_bytes[token] for token in self._closing_ids[:-1]), initial=b"")
        written = max(count for count, start in enumerate(starts) if self._tail.endswith(start))
        return self._closing_ids[written]
