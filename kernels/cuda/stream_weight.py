"""The matmul of a packed weight and a few tokens on Ampere and later, which Triton cannot keep near the byte floor."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import KINDS, Kernel
from enfilade.kernels.cuda.packed import arguments, scale_type
from enfilade.kernels.cuda.probe import can_build
from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.layouts import Activation

_STEP_BYTES = 64
_SMALL_BYTES = 2**23


class Blocks(NamedTuple):
    height: int
    """The channels of one block."""
    warps: int
    stages: int
    starts_next_early: bool
    """Whether the next kernel may start before this one has read its weight."""


WITH_NORM = Blocks(64, 8, 2, starts_next_early=False)
IN_A_PAIR = Blocks(16, 16, 4, starts_next_early=True)
"""For DeepSeek-V4's FP8 weights, whose rows these rings hold whole."""


def _is_a_format(layout: Layout, scales: int, zeros: int) -> bool:
    if layout in (Layout.MXFP4, Layout.NVFP4):
        return not (scales or zeros)
    return not zeros if layout is Layout.FP8 else bool(scales) or (layout is Layout.INT8 and not zeros)


def _is_needed(
    LAYOUT: Layout, SCALES: int, ZEROS: int, NORM: int, PAIRED: int, TILES: int, WARPS: int, STAGES: int, **_: int
) -> bool:  # fmt: skip
    if NORM or PAIRED:
        has_its_blocks = (WITH_NORM if NORM else IN_A_PAIR)[:3] == (8 * TILES, WARPS, STAGES)
        suits = NORM != PAIRED and LAYOUT is Layout.FP8 and has_its_blocks
    else:
        suits = TILES <= 6 and STAGES <= 3
    return suits and _is_a_format(LAYOUT, SCALES, ZEROS)


STREAM_WEIGHT = Kernel(
    "cuda/stream_weight.cu", target=None, where=_is_needed, overlaps=True, KIND=KINDS.values(), LAYOUT=list(Layout)[1:],
    SCALES=range(4), ZEROS=(0, 1), NORM=(0, 1), PAIRED=(0, 1), TILES=range(2, 9), WARPS=(4, 8, 16), STAGES=(2, 3, 4),
)  # fmt: skip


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


def _reads(x: Tensor, *weights: Tensor) -> bool:
    """For up to eight tokens in 16 bits."""
    fit = all(w.data_ptr() % 16 == w.shape[1] * w.itemsize % _STEP_BYTES == 0 and w.nbytes < 2**32 for w in weights)
    return fit and (x.data_ptr() | 2 * x.stride(0)) % 16 == 0 and x.stride(1) == 1 and can_build(x.device)


def takes(x: Tensor, weight: Packed) -> bool:
    """Triton's kernel is faster for a small 8-bit weight, which it loads at once."""
    is_small = weight.codes.numel() <= (_SMALL_BYTES if weight.layout.bits == 8 else 0)
    return not is_small and _reads(x, weight.codes)


def takes_with_norm(x: Tensor, norm: Tensor, weight: Packed) -> bool:
    """In float16, an input times its gain could overflow before the norm has made it smaller."""
    suits = x.dtype == norm.dtype == torch.bfloat16 and weight.layout is Layout.FP8 and norm.data_ptr() % 16 == 0
    return suits and _reads(x, weight.codes)


def takes_pair(x: Tensor, weight: Packed, plain: Tensor) -> bool:
    suits = weight.layout is Layout.FP8 and plain.dtype == x.dtype and plain.is_contiguous()
    return suits and _reads(x, weight.codes, plain)


def stream_weight(
    x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, groups: int, activation: Activation, blocks: Blocks,
    *, norm: Tensor | None = None, eps: float = 0.0, second: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """`second` is a plain weight, and its contiguous float32 outputs."""
    channels, columns = weight.shape[0] // groups, weight.shape[1]
    second_channels = len(second[0]) if second else 0
    count = sum(-(-each // blocks.height) for each in (channels, second_channels))
    STREAM_WEIGHT(
        (count, groups), x, norm, *arguments(weight), bias, out, x.stride(0), out.stride(0), len(x), channels, columns,
        blocks.height, activation, out.dtype == torch.float32, blocks.starts_next_early, eps, *(second or (None, None)),
        second_channels, KIND=KINDS[x.dtype], LAYOUT=weight.layout, SCALES=scale_type(weight),
        ZEROS=weight.zeros is not None, NORM=norm is not None, PAIRED=bool(second),
        TILES=max(-(-blocks.height // 8), 2), WARPS=blocks.warps, STAGES=blocks.stages,
    )  # fmt: skip
