"""The tiles of the invariant matmuls. They decide speed alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.kernels.triton.launching import cdiv, gpu_info, power_of_two


class Tiles(NamedTuple):
    channels: int
    rows: int
    step: int
    """Columns at a time."""
    warps: int
    stages: int
    in_turn: int = 1
    """The leaves that one program takes."""


def choose_tiles(x: Tensor, layout: Layout, channels: int, leaves: int) -> Tiles:
    if x.dtype == torch.float32:
        return Tiles(32, 16, 32 if layout is Layout.PLAIN else 128, 4, 2, leaves)
    num_sms, shared_bytes, _ = gpu_info(x.device)
    rows = min(max(power_of_two(len(x)), 16), 128)
    if leaves > 1:
        tiles = _for_leaves(rows, layout, cdiv(channels, 128) * cdiv(len(x), rows) / num_sms, leaves)
    else:
        tiles = _for_one_leaf(rows, layout, channels * (cdiv(len(x), rows) if len(x) <= 512 else num_sms) / num_sms)
    stage_bytes = tiles.step * (2 * tiles.rows + tiles.channels * (layout.bits + 1) // 8)
    if layout is not Layout.PLAIN:  # Decoding needs shared memory of its own.
        shared_bytes -= 16 * 1024
    return tiles._replace(stages=max(min(tiles.stages, shared_bytes // stage_bytes), 1))


def _for_one_leaf(rows: int, layout: Layout, channels_per_sm: float) -> Tiles:
    """With no split-K, only narrow tiles let a short weight fill the GPU.

    A packed weight never gets them. On Hopper they use the older tensor-core instruction, for which Triton would take
    its decoded columns in another order.
    """
    step = 128 if layout is Layout.PLAIN else 256
    if channels_per_sm <= 24 and rows <= 32 and layout is Layout.PLAIN:
        return Tiles(16, rows, 2 * step, 2, 4)
    if rows == 128 and channels_per_sm <= 64:
        return Tiles(64, 64, step, 4, 3)
    if rows < 128 and channels_per_sm <= 128:
        return Tiles(64, rows, step, 4, 5 if rows == 16 else 4)
    if rows == 16:
        return Tiles(64, rows, 128, 4, 3)
    warps = 4 if rows <= 64 and layout is Layout.PLAIN else 8
    is_one_wave = channels_per_sm <= 128
    stages = 4 if rows <= 64 or is_one_wave else 3
    return Tiles(128, rows, step // 2, warps, stages)


def _for_leaves(rows: int, layout: Layout, waves: float, leaves: int) -> Tiles:
    """`waves` is how often tiles of 128 channels would fill the GPU. A program with more leaves has more sums."""
    step = 64 if layout is Layout.PLAIN else 128
    if rows <= 32:
        return Tiles(64, rows, step, 4, 3 if layout is Layout.PLAIN else 4)
    if rows == 64:
        return Tiles(64, rows, step, 4, 4)
    if waves < 0.4 and layout is Layout.PLAIN:
        return Tiles(64, 64, step, 4, 4, in_turn=min(2 if waves < 0.2 else 4, leaves))
    if waves < 2:
        return Tiles(128, rows, step, 8, 4, in_turn=2)
    return Tiles(128, 64, step, 8, 4, in_turn=leaves)
