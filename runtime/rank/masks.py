"""The tokens that are allowed at each sampled position of a step, where the sampler and its graphs can read them."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from enfilade.runtime.rank.staging import upload
from enfilade.runtime.sampling.token_masks import mask_words

_decompress = lru_cache(256)(zlib.decompress)


class Masks:
    """One bit for each token id at each position. Only constrained rows read theirs, so the rest may be stale."""

    def __init__(self, positions: int, vocab_size: int, device: torch.device) -> None:
        self.bits = torch.full((positions, mask_words(vocab_size)), -1, dtype=torch.int32, device=device)
        self._held = [b""] * positions

    def put(self, masks: Sequence[tuple[bytes, Sequence[int]]]) -> None:
        """Upload each mask of `Step.masks` once, and copy it to those of its positions that do not hold it yet."""
        masks = [(mask, new) for mask, slots in masks if (new := [slot for slot in slots if self._held[slot] != mask])]
        if not masks:
            return
        for mask, changed in masks:
            for slot in changed:
                self._held[slot] = mask
        device = self.bits.device
        distinct = upload([np.frombuffer(_decompress(mask), "<i4") for mask, _ in masks], device)
        pairs = [(slot, index) for index, (_, slots) in enumerate(masks) for slot in slots]
        slots, indices = upload(list(zip(*pairs, strict=True)), device, np.int64)
        self.bits.index_copy_(0, slots, distinct.index_select(0, indices))

    def view(self, sampled: int, width: int) -> Tensor:
        return self.bits[: sampled * width].view(sampled, width, -1)
