"""Log probabilities, computed outside the round's graph and only for the requests that ask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SLICE = 256
"""Positions at a time. It bounds the scratch memory, which is a few floats for each position and token id."""


def score(logits_of: Callable[[slice], Tensor], tokens: Tensor, top: int) -> list[Tensor]:
    """The logprobs of `tokens`, and the ids and logprobs of the `top` likeliest tokens at their positions."""
    parts = []
    for start in range(0, len(tokens), SLICE):
        span = slice(start, start + SLICE)
        logprobs = logits_of(span).log_softmax(-1)
        best = logprobs.topk(top)
        parts.append((logprobs.gather(1, tokens[span, None].long())[:, 0], best.indices, best.values))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def to_lists(scores: list[Tensor], span: slice) -> list[Any]:
    """Some positions of `score`'s result, on the host, as a `(logprob, top ids, top logprobs)` for each."""
    return list(zip(*(column[span].tolist() for column in scores), strict=True))
