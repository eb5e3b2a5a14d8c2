"""The tokens that grammars allow at each sampled position of a step, where the sampler and its graphs can read them."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from enfilade.runtime.rank.staging import upload

_unpacked = lru_cache(256)(zlib.decompress)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Masks:
    """Only constrained rows read this, so a step that has none leaves it stale."""

    def __init__(self, positions: int, vocab_size: int, device: torch.device) -> None:
        self._bits = torch.full((positions, mask_words(vocab_size)), -1, dtype=torch.int32, device=device)

    def put(self, masks: Sequence[tuple[bytes, Sequence[int]]]) -> None:
        """Take in `Step.masks`."""
        device = self._bits.device
        distinct = upload([np.frombuffer(_unpacked(mask), "<i4") for mask, _ in masks], device)
        pairs = [(slot, number) for number, (_, slots) in enumerate(masks) for slot in slots]
        slots, numbers = upload(list(zip(*pairs, strict=True)), device, np.int64)
        self._bits.index_copy_(0, slots, distinct.index_select(0, numbers))

    def view(self, sampled: int, width: int) -> Tensor:
        return self._bits[: sampled * width].view(sampled, width, -1)
