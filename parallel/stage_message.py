"""The one message in which a step's tensors go to the next stage, and the slice of it that each shard sends.

A stage's shards hold the same tensors. So each sends only 1/TP of a large message, and the next stage gathers it.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

SMALLEST_SLICED = 2**16
"""Below this many bytes every shard sends the whole message, which saves the gather."""
_ALIGNMENT = 16
"""Kernels read 16 bytes at a time."""


class TokenSpec(Protocol):
    """What a tensor holds for each token."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def partial_sum(self) -> bool: ...


class MessageLayout:
    """The tensors' bytes lie one after another, in the order of `specs`."""

    def __init__(self, specs: Mapping[str, TokenSpec], shards: int) -> None:
        self._specs, self._shards = specs, shards
        self._token_bytes = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in specs.items()}
        self.partial_sums = [name for name, spec in specs.items() if spec.partial_sum]

    def whole_bytes(self, tokens: int) -> int:
        return sum(_aligned(tokens * size) for size in self._token_bytes.values())

    def is_sliced(self, tokens: int) -> bool:
        return self._shards > 1 and self.whole_bytes(tokens) >= SMALLEST_SLICED

    def slice_bytes(self, tokens: int) -> int:
        """What one shard sends."""
        whole = self.whole_bytes(tokens)
        return _aligned(-(-whole // self._shards)) if self.is_sliced(tokens) else whole

    def largest_slice(self, max_tokens: int) -> int:
        """A message just too small to be sliced may be larger than any slice."""
        return max(self.slice_bytes(max_tokens), min(self.whole_bytes(max_tokens), SMALLEST_SLICED))

    def pack(self, tensors: Mapping[str, Tensor], tokens: int, shard: int, out: Tensor) -> None:
        """Write this shard's slice to `out`, which has `slice_bytes` bytes."""
        first = shard * len(out) if self.is_sliced(tokens) else 0
        for name, place in self._places(tokens):
            start, stop = max(place.start, first), min(place.stop, first + len(out))
            if start < stop:
                source = tensors[name].flatten().view(torch.uint8)
                out[start - first : stop - first] = source[start - place.start : stop - place.start]

    def unpack(self, message: Tensor, tokens: int) -> dict[str, Tensor]:
        """Views of the whole message's bytes."""
        return {
            name: message[place].view(self._specs[name].dtype).view(tokens, *self._specs[name].shape)
            for name, place in self._places(tokens)
        }

    def _places(self, tokens: int) -> Iterator[tuple[str, slice]]:
        start = 0
        for name, size in self._token_bytes.items():
            yield name, slice(start, start + tokens * size)
            start += _aligned(tokens * size)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
