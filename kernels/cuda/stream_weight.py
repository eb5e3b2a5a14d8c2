"""The matmul of a packed weight and a few tokens on Ampere and later, which Triton cannot keep near the byte floor."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel, can_build
from enfilade.kernels.cuda.packed import arguments, scale_type
from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.layouts import Activation

_KINDS = {torch.float16: 1, torch.bfloat16: 2}
_STEP_BYTES = 64
_SMALL_BYTES = 2**23


def _is_a_format(LAYOUT: Layout, SCALES: int, ZEROS: int, **_: int) -> bool:
    if LAYOUT in (Layout.MXFP4, Layout.NVFP4):
        return not (SCALES or ZEROS)
    return not ZEROS if LAYOUT is Layout.FP8 else bool(SCALES) or (LAYOUT is Layout.INT8 and not ZEROS)


STREAM_WEIGHT = Kernel(
    "cuda/stream_weight.cu", target=None, where=_is_a_format, overlaps=True, KIND=_KINDS.values(),
    LAYOUT=list(Layout)[1:], SCALES=range(4), ZEROS=(0, 1), TILES=range(2, 7), WARPS=(4, 8, 16), STAGES=(2, 3),
)  # fmt: skip


class Blocks(NamedTuple):
    height: int
    """The channels of one block."""
    warps: int
    stages: int
    starts_next_early: bool
    """Whether the next kernel may start before this one has read its weight."""


@cache
def blocks_for(channels: int, row_bytes: int, bits: int, num_sms: int) -> Blocks:
    """Every SM gets the same number of channels, in blocks that together have about 16 warps.

    The tokens have no say, so a token's sums do not depend on how many there are.
    """
    for_each_sm = -(-channels // num_sms)
    is_several_waves = for_each_sm > 160
    tallest = 48 if for_each_sm <= 48 else 40 if is_several_waves and bits == 4 else 32
    count = -(-for_each_sm // tallest)
    height = -(-for_each_sm // (2 * count)) * 2
    warps = 16 if count == 1 else 8 if count == 2 or (is_several_waves and bits == 8) else 4
    while warps > 4 and warps * _STEP_BYTES > row_bytes:
        warps //= 2
    stages = 3 if bits == 8 and height * warps <= 384 and count <= 2 else 2
    return Blocks(height, warps, stages, starts_next_early=row_bytes < 4096)


def takes(x: Tensor, weight: Packed) -> bool:
    """For up to eight tokens in 16 bits. Triton's kernel is faster for a small 8-bit weight, which it loads at once."""
    if weight.layout.bits == 8 and weight.codes.numel() <= _SMALL_BYTES:
        return False
    is_aligned = (x.data_ptr() | 2 * x.stride(0) | weight.codes.data_ptr()) % 16 == 0
    fits = weight.codes.shape[1] % _STEP_BYTES == 0 and 0 < weight.codes.numel() < 2**32
    return is_aligned and fits and can_build(x.device)


def stream_weight(
    x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, groups: int, activation: Activation, blocks: Blocks
) -> None:
    channels, columns = weight.shape[0] // groups, weight.shape[1]
    STREAM_WEIGHT(
        (-(-channels // blocks.height), groups), x, *arguments(weight), bias, out, x.stride(0), out.stride(0), len(x),
        channels, columns, blocks.height, activation, out.dtype == torch.float32, blocks.starts_next_early,
        KIND=_KINDS[x.dtype], LAYOUT=weight.layout, SCALES=scale_type(weight), ZEROS=weight.zeros is not None,
        TILES=max(-(-blocks.height // 8), 2), WARPS=blocks.warps, STAGES=blocks.stages,
    )  # fmt: skip
