"""Refuses quantised weights with values that the kernels cannot multiply in the activations' type."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor

from enfilade.kernels.formats import FLOAT16_SCALES, FP4_GROUP, LARGEST_SCALE, Layout, Packed
from enfilade.kernels.reference.weights import dequantize, matrix_of, scale_values
from enfilade.runtime.errors import ConfigError

_LARGEST_CODES = {Layout.FP8: 448, Layout.INT8: 255, Layout.INT4: 15, Layout.MXFP4: 6, Layout.NVFP4: 6}
_E4M3_NAN = 0x7F


def check_limits(stack: Packed, dtype: torch.dtype, names: Sequence[Sequence[str]], starts: Sequence[int]) -> None:
    """The rows of matrix m from `starts[i]` on are those of the layer `names[m][i]`."""

    def refuse(bad: Tensor, problem: str) -> None:
        """`bad` is [matrices, rows], or has an entry for each block of rows."""
        if bad.any():
            matrix, block = bad.nonzero()[0].tolist()
            row = block * stack.shape[1] // bad.shape[1]
            raise ConfigError(f"{names[matrix][bisect_right(starts, row) - 1]} has {problem}")

    layout, scales = stack.layout, stack.scales
    largest = torch.ones(stack.shape[:2], device=stack.codes.device)
    if layout is Layout.FP8:
        has_nan = (stack.codes.amax(2) == 0x80 | _E4M3_NAN) | (stack.codes.view(torch.int8).amax(2) == _E4M3_NAN)
        refuse(has_nan, "a weight that is not finite")
    if scales is not None:
        if layout is Layout.NVFP4:
            refuse(scales.amax(2) >= _E4M3_NAN, "a scale that is negative or not finite")
        extremes = torch.stack([scales.amin(2), scales.amax(2)], dim=2)
        in_block = scale_values(extremes, layout).abs().amax(2)
        refuse(~in_block.isfinite(), "a scale that is not finite")
        if dtype != torch.float32 and scales.is_floating_point():
            refuse(in_block > LARGEST_SCALE, f"a scale larger than {LARGEST_SCALE}; this checkpoint needs float32")
        largest *= in_block.repeat_interleave(stack.block_rows, 1)
    if stack.row_scales is not None:
        refuse(~stack.row_scales.isfinite(), "a scale that is not finite")
        largest *= stack.row_scales.abs()
    if dtype != torch.float16:
        return
    if layout is Layout.MXFP4 and stack.codes.is_cuda:
        low, high = FLOAT16_SCALES
        exact = f"in float16 only the bytes {low} to {high} are exact"
        refuse(inexact_in_float16(stack), f"a scale that is out of range: {exact}; this checkpoint needs bfloat16")
    limit = torch.finfo(torch.float16).max
    too_large = largest * _LARGEST_CODES[layout] > limit
    for matrix in too_large.any(1).nonzero().flatten().tolist():  # That was an upper bound, so look closer.
        too_large[matrix] = dequantize(matrix_of(stack, matrix)).abs().amax(1) > limit
    refuse(too_large, "a weight that is too large for float16; this checkpoint needs bfloat16")


def inexact_in_float16(stack: Packed) -> Tensor:
    """For each row of an MXFP4 stack, whether it has such a scale. A group of zeros may have any small one."""
    assert stack.scales is not None
    low, high = FLOAT16_SCALES
    inexact = stack.scales.amax(2) > high
    for matrix in (stack.scales.amin((1, 2)) < low).nonzero().flatten().tolist():
        groups = stack.codes[matrix].unflatten(1, (-1, FP4_GROUP // 2))
        is_nonzero = (groups & 0x77 != 0).any(2)  # The mask drops the two sign bits.
        inexact[matrix] |= ((stack.scales[matrix] < low) & is_nonzero).any(1)
    return inexact
