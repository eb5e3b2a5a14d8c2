"""Refuses or shortens a text that has far too many tokens, without the time and memory of tokenising all of it."""

import random
from collections.abc import Callable
from typing import NamedTuple

from enfilade.runtime.errors import PromptTooLong
from enfilade.runtime.sampling.params import SamplingParams

_PART = 4096
"""The characters that are tokenised at a time."""
_TRIAL_PARTS = 8
_SLACK = 48
"""A bound on the tokens that a cut between two parts adds, even inside a control token's placeholder."""


class TokenLimit(NamedTuple):
    context: int
    params: SamplingParams
    """The request's, which say whether its prompt will be truncated."""

    def apply(self, text: str, count: Callable[[str], int]) -> str:
        """`text`, or enough of the end that truncation keeps. `count` gives the number of tokens in a part of it."""
        starts = list(range(0, len(text), _PART))
        kept = self.params.truncate_prompt_tokens
        if len(starts) <= 2 * _TRIAL_PARTS:
            return text
        if kept is None or kept >= self.context:
            self._refuse_far_too_long(text, starts, count)
            return text
        tokens = 0
        wanted = (self.context if kept == -1 else kept) + _SLACK
        keeps_last = self.params.truncation_side == "left"
        for start in reversed(starts) if keeps_last else starts:
            tokens += count(text[start : start + _PART]) - _SLACK
            if tokens > wanted:
                return text[start:] if keeps_last else text[: start + _PART]
        return text

    def _refuse_far_too_long(self, text: str, starts: list[int], count: Callable[[str], int]) -> None:
        """Count the tokens of parts, until they pass the context or show that the whole is likely to be near it.

        The parts come in a random order, so that no text can start sparsely to get past this.
        """
        random.Random().shuffle(starts)
        tokens = 0
        for parts, start in enumerate(starts, 1):
            tokens += count(text[start : start + _PART])
            if tokens - _SLACK * parts > self.context:
                raise PromptTooLong(f"the prompt has more tokens than the {self.context} of the context")
            expected = tokens * len(starts) / parts
            if parts >= _TRIAL_PARTS and expected < 1.1 * self.context:
                return
