"""A softmax's sum and the best of a row, in PyTorch, with the same bits for any shape and on any device of a kind."""

import torch
from torch import Tensor

_LAST_ID = 2**31 - 1


def whole_odds(shifted: Tensor) -> tuple[Tensor, float]:
    """`exp` of logits less their row's highest, as int64, and the number that stands for 1.

    Integers add up to the same in any order, and a row of these cannot overflow.
    """
    one = 2.0 ** (62 - shifted.shape[1].bit_length())
    return shifted.exp().mul_(one).long(), one


def log_softmax(logits: Tensor) -> Tensor:
    """Of each row. One with NaN or +inf gives NaN."""
    highest = logits.amax(1, keepdim=True)
    shifted = logits - highest
    odds, one = whole_odds(shifted)
    log_total = (odds.sum(1, keepdim=True).double() / one).log().float()
    return shifted.sub_(log_total.where(highest.isfinite(), torch.nan))


def top_ids(logits: Tensor, count: int) -> Tensor:
    """The ids of each row's `count` highest float32 logits, best first, with ties to the lower id."""
    if count == 0:
        return logits.new_empty(len(logits), 0, dtype=torch.int64)
    bits = (logits + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    ordered = bits ^ ((bits >> 31) & _LAST_ID)
    # With the id in its low half, no key equals another.
    keys = ordered.long().mul_(2**32).add_(_LAST_ID - torch.arange(logits.shape[1], device=logits.device))
    return keys.topk(count).indices
