"""A decode step's row-parallel matmul in one launch: each warp of a program takes a leaf. It has `matmul.py`'s bits."""

import math
from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from enfilade.kernels.invariant.trees import bound_of
from enfilade.kernels.layouts import Leaves
from enfilade.kernels.triton.launching import cdiv, gpu_info, kernel, launch, prefetch
from enfilade.kernels.triton.sums import pairwise_sum
from enfilade.kernels.triton.tiling import finished

BLOCK_M, BLOCK_N = tl.constexpr(8), tl.constexpr(16)
STEP, STAGES = 64, 4
"""A leaf's columns at a time, and the pipeline's depth."""


@kernel("x", "weight", "stride")
def _tree_warps(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, BOUNDS: tl.constexpr, UNIT: tl.constexpr, LEAVES: tl.constexpr,
    LONGEST: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [leaves, channels or rows, columns]. `BOUNDS` count `UNIT` columns."""
    leaves, rows = tl.arange(0, LEAVES)[:, None, None], tl.arange(0, BLOCK_M)
    begin, end = bound_of(BOUNDS, LEAVES, leaves) * UNIT, bound_of(BOUNDS, LEAVES, leaves + 1) * UNIT
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    channels = tl.minimum(outputs, OUTPUTS - 1)[None, :, None]
    starts = weight + channels.to(tl.int64) * COLUMNS
    if PDL:
        prefetch(starts + tl.minimum(begin, COLUMNS - 1))
        gdc_wait()
    acc = tl.zeros((LEAVES, BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, LONGEST, BLOCK_K):
        k = begin + start + tl.arange(0, BLOCK_K)[None, None, :]
        tile = tl.load(starts + k, k < end, 0.0)
        inputs = tl.load(x + rows[None, :, None] * stride + k, (rows[None, :, None] < tokens) & (k < end), 0.0)
        if PDL:  # noqa: SIM102
            if start + 2 * BLOCK_K >= LONGEST:  # The next kernel's start then overlaps the last steps.
                gdc_launch_dependents()
        acc = tl.dot(tile, tl.permute(inputs, (0, 2, 1)), acc)
    acc = finished(acc)
    if bias is not None:
        acc += tl.where(leaves == 0, tl.load(bias + channels), 0.0)
    inside = (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS)
    tl.store(out + rows[None, :] * OUTPUTS + outputs[:, None], pairwise_sum(tl.permute(acc, (1, 2, 0))), inside)


def suits(x: Tensor, leaves: Leaves) -> bool:
    count = len(leaves) - 1
    fits = count * (BLOCK_M.value + BLOCK_N.value) * STEP * 2 * (STAGES - 1) <= gpu_info(x.device).shared_bytes
    return len(x) <= BLOCK_M.value and count >= 4 and x.element_size() == 2 and x.stride(1) == 1 and fits


def tree_warps(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: Leaves) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    count, unit = len(leaves) - 1, math.gcd(16, *leaves)
    longest = max(end - begin for begin, end in pairwise(leaves))
    launch(
        _tree_warps, (cdiv(len(weight), BLOCK_N.value),), x, weight, bias, out, len(x), x.stride(0), *weight.shape,
        tuple(bound // unit for bound in leaves), unit, count, longest, STEP, num_warps=count, num_stages=STAGES,
    )  # fmt: skip
    return out
