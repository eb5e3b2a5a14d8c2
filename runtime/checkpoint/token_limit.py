"""Refuses a text that has far too many tokens, for the time and memory that one that fits would take."""

import random
from collections.abc import Callable

from enfilade.runtime.errors import PromptTooLong

_PART = 4096
"""In characters."""
_TRIAL_PARTS = 8
_SLACK = 16
"""More tokens than a cut between two parts adds."""


def refuse_far_too_long(text: str, limit: int, count: Callable[[str], int]) -> None:
    """Count the tokens of parts of `text`, until they pass `limit` or show that the whole is likely to be near it.

    The parts come in a random order, so that no text can start sparsely to get past this.
    """
    starts = list(range(0, len(text), _PART))
    if len(starts) <= 2 * _TRIAL_PARTS:
        return
    random.Random().shuffle(starts)
    tokens = 0
    for parts, start in enumerate(starts, 1):
        tokens += count(text[start : start + _PART])
        if tokens - _SLACK * parts > limit:
            raise PromptTooLong(f"the prompt has more tokens than the {limit} of the context")
        expected = tokens * len(starts) / parts
        if parts >= _TRIAL_PARTS and expected < 1.1 * limit:
            return
