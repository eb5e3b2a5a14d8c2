"""Hyper-connections without tensor cores, so that a long prefill adds a token's sums as decoding does."""

from torch import Tensor

from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.kernels.triton.streams import Tiles, hyper_connection_with

STEP = 64
"""With the hidden size, it fixes the slices, and so the order of addition."""


def _choose_tiles(tokens: int) -> Tiles:
    if tokens <= 192:
        return Tiles(1 if tokens == 1 else 4, STEP)
    return Tiles(8, STEP, 4)


def hyper_connection(streams: Tensor, update: Update | None, hyper: HyperConnection) -> tuple[Tensor, Tensor]:
    return hyper_connection_with(_choose_tiles(len(streams)), streams, update, hyper)
