"""Log probabilities, computed outside the round's graph and only for the requests that ask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SLICE = 256
"""Positions at a time. It bounds the scratch memory, which is a few floats for each position and token id."""
PROCESSED_SLICE = 32
"""The same for processed logits, which take several times as much."""


def score(logits_of: Callable[[slice], Tensor], tokens: Tensor, top: int, mode: str, size: int = SLICE) -> list[Tensor]:
    """The logprobs of `tokens`, and the ids and logprobs of the `top` likeliest tokens at their positions.

    If the `logprobs_mode` asks for logits, they are not normalised.
    """
    parts = []
    for start in range(0, len(tokens), size):
        span = slice(start, start + size)
        logprobs = logits_of(span) if mode.endswith("logits") else logits_of(span).log_softmax(-1)
        best = logprobs.topk(top)
        parts.append((logprobs.gather(1, tokens[span, None].long())[:, 0], best.indices, best.values))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def to_lists(scores: list[Tensor], span: slice) -> list[Any]:
    """Some positions of `score`'s result, on the host, as a `(logprob, top ids, top logprobs)` for each."""
    return list(zip(*(column[span].tolist() for column in scores), strict=True))
