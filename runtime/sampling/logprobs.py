"""Log probabilities, computed outside the round's graph and only for the requests that ask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.invariant.logprobs import log_softmax, top_ids

SLICE = 256
"""Positions at a time. It bounds the scratch memory, which is a few floats for each position and token id."""
INVARIANT_SLICE = 64
"""The same with a batch-invariant backend, whose sums and keys are 64-bit integers."""
PROCESSED_SLICE = 32
"""The same for processed logits, which take several times as much."""


def score(logits_of: Callable[[slice], Tensor], tokens: Tensor, top: int, mode: str, size: int = SLICE) -> list[Tensor]:
    """The logprobs of `tokens`, and the ids and logprobs of the `top` likeliest tokens at their positions.

    If the `logprobs_mode` asks for logits, they are not normalised.
    """
    if backends.chosen.invariant:
        size = min(size, INVARIANT_SLICE)
    parts = []
    for start in range(0, len(tokens), size):
        span = slice(start, start + size)
        logprobs, best = _ranked(logits_of(span), top, normalise=not mode.endswith("logits"))
        parts.append((logprobs.gather(1, tokens[span, None].long())[:, 0], best, logprobs.gather(1, best)))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _ranked(logits: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """Every token's logprob, and the ids of the likeliest."""
    if backends.chosen.invariant:  # PyTorch's order of addition follows a row's address, and it breaks ties freely.
        return log_softmax(logits) if normalise else logits, top_ids(logits, top)
    logprobs = logits.log_softmax(-1) if normalise else logits
    return logprobs, logprobs.topk(top).indices


def to_lists(scores: list[Tensor], span: slice) -> list[Any]:
    """Some positions of `score`'s result, on the host, as a `(logprob, top ids, top logprobs)` for each."""
    return list(zip(*(column[span].tolist() for column in scores), strict=True))
