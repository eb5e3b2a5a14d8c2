"""The tokens that grammars allow at each sampled position of a step, where the sampler and its graphs can read them."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from enfilade.runtime.rank.staging import upload

_decompress = lru_cache(256)(zlib.decompress)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Masks:
    """One bit for each token id at each position. Only constrained rows read theirs, so the rest may be stale."""

    def __init__(self, positions: int, vocab_size: int, device: torch.device) -> None:
        self._bits = torch.full((positions, mask_words(vocab_size)), -1, dtype=torch.int32, device=device)

    def put(self, masks: Sequence[tuple[bytes, Sequence[int]]]) -> None:
        """Upload each mask of `Step.masks` once, and copy it to its positions."""
        device = self._bits.device
        distinct = upload([np.frombuffer(_decompress(mask), "<i4") for mask, _ in masks], device)
        pairs = [(slot, index) for index, (_, slots) in enumerate(masks) for slot in slots]
        slots, indices = upload(list(zip(*pairs, strict=True)), device, np.int64)
        self._bits.index_copy_(0, slots, distinct.index_select(0, indices))

    def view(self, sampled: int, width: int) -> Tensor:
        return self._bits[: sampled * width].view(sampled, width, -1)
