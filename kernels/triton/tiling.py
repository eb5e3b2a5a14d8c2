"""Matmuls of many tokens, in tiles that pass through shared memory. The weight is decoded as it leaves it.

A thread decodes a whole group of MXFP4 codes, which share a scale, in the order that takes the fewest instructions. So
activations for an MXFP4 weight are permuted to match: every 128 columns are put in the order in which the tensor cores
get the weights, and zeros pad the last step.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import gpu_info
from enfilade.kernels.triton.unpacking import (
    FP8,
    MXFP4,
    PLAIN,
    decode_fp4,
    decode_fp8_pairs,
    fp4_factors,
    powers,
    restore_fp4,
)


class Tile(NamedTuple):
    """The tile sizes and launch options of one program."""

    channels: int
    rows: int
    warps: int
    stages: int
    step: int = 128
    """Columns of MXFP4 at a time: 128 or 256. FP8 takes 128, and plain weights 128 bytes."""

    def options(self, x: Tensor, *formats: int) -> dict[str, int]:
        """Launch options for weights of these formats, with as many pipeline stages as shared memory holds."""
        size = x.element_size()
        stage = {
            MXFP4: self.step * (self.rows * size + self.channels // 2) + self.channels * 8,
            FP8: 128 * (self.rows * size + self.channels),
            PLAIN: 128 * (self.rows + self.channels),
        }
        stage_bytes = max(stage[weight_format] for weight_format in formats)
        stages = max(min(self.stages, gpu_info(x.device).shared_bytes // stage_bytes), 1)
        return {"BLOCK_N": self.channels, "BLOCK_M": self.rows, "num_warps": self.warps, "num_stages": stages}


FLOAT32_TILE = Tile(32, 16, 4, 2)


@triton.jit
def fp4_columns(offs: tl.tensor) -> tl.tensor:
    """The original column at each of these offsets of permuted activations."""
    return offs // 128 * 128 + offs // 2 % 4 * 32 + offs // 8 % 4 * 8 + offs % 2 * 4 + offs // 32 % 4


@triton.jit
def permute_for_fp4(values: tl.tensor) -> tl.tensor:
    """`values[fp4_columns(offs)]`, for a vector."""
    SIZE: tl.constexpr = values.shape[0]
    return tl.reshape(tl.permute(tl.reshape(values, (SIZE // 128, 4, 4, 2, 4)), (0, 4, 2, 1, 3)), (SIZE,))


@triton.jit
def _multiply_fp4(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, channels: tl.tensor, acc: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BLOCK_N: tl.constexpr = channels.shape[0]
    GROUPS: tl.constexpr = BLOCK_K // 32
    words = codes.to(tl.pointer_type(tl.int16)) + channels[:, None] * (COLUMNS // 4)
    for step in range((COLUMNS + BLOCK_K - 1) // BLOCK_K):
        i, j = step * GROUPS * 8 + tl.arange(0, GROUPS * 8)[None, :], step * GROUPS + tl.arange(0, GROUPS)[None, :]
        if COLUMNS % BLOCK_K:
            tile = tl.load(words + i, i < COLUMNS // 4, 0)
            scale = tl.load(scales + channels[:, None] * (COLUMNS // 32) + j, j < COLUMNS // 32, 0)
        else:
            tile, scale = tl.load(words + i), tl.load(scales + channels[:, None] * (COLUMNS // 32) + j)
        inputs = tl.load(rows[:, None] + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], used[:, None], 0.0)
        tile, factors = tl.reshape(tile, (BLOCK_N, GROUPS, 8)), fp4_factors(scale, inputs.dtype)[:, :, None]
        even = tl.join(decode_fp4(tile, factors, 0), decode_fp4(tile, factors, 2))
        odd = tl.join(decode_fp4(tile, factors, 1), decode_fp4(tile, factors, 3))
        values = tl.permute(tl.reshape(tl.join(even, odd), (BLOCK_N, BLOCK_K // 128, 4, 4, 2, 4)), (0, 1, 5, 3, 2, 4))
        acc = tl.dot(tl.reshape(values, (BLOCK_N, BLOCK_K)), tl.trans(inputs), acc, input_precision="ieee")
    return restore_fp4(acc, rows.dtype.element_ty)


@triton.jit
def _multiply_fp8(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, channels: tl.tensor, acc: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = codes.to(tl.pointer_type(tl.int16)) + channels[:, None] * (COLUMNS // 2) + tl.arange(0, 64)[None, :]
    for step in range(COLUMNS // 128):
        scale = tl.load(scales + channels // 128 * (COLUMNS // 128) + step)
        inputs = tl.load(rows[:, None] + step * 128 + tl.arange(0, 128)[None, :], used[:, None], 0.0)
        tile = tl.reshape(decode_fp8_pairs(tl.load(words + step * 64), inputs), (channels.shape[0], 128))
        if inputs.dtype == tl.bfloat16:
            acc = tl.dot(tile * powers(scale, tl.bfloat16)[:, None], tl.trans(inputs), acc)
        else:  # Float16 has too little range for scaled weights.
            acc += tl.dot(tile, tl.trans(inputs), input_precision="ieee") * powers(scale, tl.float32)[:, None]
    return acc


@triton.jit
def multiply_tiles(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, channels: tl.tensor, COLUMNS: tl.constexpr,
    BITS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply whole output channels by the `used` rows, which are pointers. The result is float32 [channels, rows].

    A stack's channels are numbered through all its matrices.
    """
    acc = tl.zeros((channels.shape[0], rows.shape[0]), tl.float32)
    channels = channels.to(tl.int64)
    if BITS == 4:
        acc = _multiply_fp4(rows, used, codes, scales, channels, acc, COLUMNS, BLOCK_K)
    elif BITS == 8:
        acc = _multiply_fp8(rows, used, codes, scales, channels, acc, COLUMNS)
    else:
        PLAIN_STEP: tl.constexpr = 1024 // codes.dtype.element_ty.primitive_bitwidth
        for first in range(0, COLUMNS, PLAIN_STEP):
            k = first + tl.arange(0, PLAIN_STEP)[None, :]
            tile = tl.load(codes + channels[:, None] * COLUMNS + k, k < COLUMNS, 0.0)
            inputs = tl.load(rows[:, None] + k, used[:, None] & (k < COLUMNS), 0.0)
            acc = tl.dot(tile, tl.trans(inputs), acc, input_precision="ieee")
    return acc
