"""Matmuls of many tokens, in tiles that pass through shared memory. The weight is decoded on its way out of it.

A thread decodes a whole group of MXFP4 codes, which share a scale, in the order that takes the fewest instructions. So
the activations that meet MXFP4 are **dealt**: every 128 columns are put in the order in which the tensor cores then get
the weights, and zeros fill the last step.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import card
from enfilade.kernels.triton.unpacking import decode_fp4, decode_fp8_pairs, fp4_factors, powers, restore_fp4


class Tile(NamedTuple):
    """What one program takes."""

    lines: int
    rows: int
    warps: int
    stages: int
    step: int = 128
    """Columns of MXFP4 at a time: 128 or 256. FP8 takes 128, and plain weights 128 bytes."""

    def options(self, x: Tensor, *formats: int) -> dict[str, int]:
        """For a launch that meets weights of these `BITS`, with as many stages as the card has room for."""
        size = x.element_size()
        stage = {
            4: self.step * (self.rows * size + self.lines // 2) + self.lines * 8,
            8: 128 * (self.rows * size + self.lines),
            16: 128 * (self.rows + self.lines),
        }
        stages = max(min(self.stages, card(x.device).shared_bytes // max(stage[bits] for bits in formats)), 1)
        return {"LINES": self.lines, "ROWS": self.rows, "num_warps": self.warps, "num_stages": stages}


FLOAT32_TILE = Tile(32, 16, 4, 2)


@triton.jit
def dealt(places: tl.tensor) -> tl.tensor:
    """The columns that these places of dealt activations hold."""
    return places // 128 * 128 + places // 2 % 4 * 32 + places // 8 % 4 * 8 + places % 2 * 4 + places // 32 % 4


@triton.jit
def deal(values: tl.tensor) -> tl.tensor:
    """`values[dealt(places)]`, for a vector."""
    SIZE: tl.constexpr = values.shape[0]
    return tl.reshape(tl.permute(tl.reshape(values, (SIZE // 128, 4, 4, 2, 4)), (0, 4, 2, 1, 3)), (SIZE,))


@triton.jit
def _multiply_fp4(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, sums: tl.tensor,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    LINES: tl.constexpr = lines.shape[0]
    GROUPS: tl.constexpr = STEP // 32
    words = codes.to(tl.pointer_type(tl.int16)) + lines[:, None] * (COLUMNS // 4)
    for step in range((COLUMNS + STEP - 1) // STEP):
        i, j = step * GROUPS * 8 + tl.arange(0, GROUPS * 8)[None, :], step * GROUPS + tl.arange(0, GROUPS)[None, :]
        if COLUMNS % STEP:
            tile = tl.load(words + i, i < COLUMNS // 4, 0)
            scale = tl.load(scales + lines[:, None] * (COLUMNS // 32) + j, j < COLUMNS // 32, 0)
        else:
            tile, scale = tl.load(words + i), tl.load(scales + lines[:, None] * (COLUMNS // 32) + j)
        inputs = tl.load(rows[:, None] + step * STEP + tl.arange(0, STEP)[None, :], used[:, None], 0.0)
        tile, factors = tl.reshape(tile, (LINES, GROUPS, 8)), fp4_factors(scale, inputs.dtype)[:, :, None]
        even = tl.join(decode_fp4(tile, factors, 0), decode_fp4(tile, factors, 2))
        odd = tl.join(decode_fp4(tile, factors, 1), decode_fp4(tile, factors, 3))
        values = tl.permute(tl.reshape(tl.join(even, odd), (LINES, STEP // 128, 4, 4, 2, 4)), (0, 1, 5, 3, 2, 4))
        sums = tl.dot(tl.reshape(values, (LINES, STEP)), tl.trans(inputs), sums, input_precision="ieee")
    return restore_fp4(sums, rows.dtype.element_ty)


@triton.jit
def _multiply_fp8(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, sums: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = codes.to(tl.pointer_type(tl.int16)) + lines[:, None] * (COLUMNS // 2) + tl.arange(0, 64)[None, :]
    for step in range(COLUMNS // 128):
        scale = tl.load(scales + lines // 128 * (COLUMNS // 128) + step)
        inputs = tl.load(rows[:, None] + step * 128 + tl.arange(0, 128)[None, :], used[:, None], 0.0)
        tile = tl.reshape(decode_fp8_pairs(tl.load(words + step * 64), inputs), (lines.shape[0], 128))
        if inputs.dtype == tl.bfloat16:
            sums = tl.dot(tile * powers(scale, tl.bfloat16)[:, None], tl.trans(inputs), sums)
        else:  # Float16 has too little range for scaled weights.
            sums += tl.dot(tile, tl.trans(inputs), input_precision="ieee") * powers(scale, tl.float32)[:, None]
    return sums


@triton.jit
def multiply_tiles(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, COLUMNS: tl.constexpr,
    BITS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole lines times the `used` rows, which are pointers, as float32 [lines, rows].

    The lines of a stack are numbered through all its matrices.
    """
    sums = tl.zeros((lines.shape[0], rows.shape[0]), tl.float32)
    lines = lines.to(tl.int64)
    if BITS == 4:
        sums = _multiply_fp4(rows, used, codes, scales, lines, sums, COLUMNS, STEP)
    elif BITS == 8:
        sums = _multiply_fp8(rows, used, codes, scales, lines, sums, COLUMNS)
    else:
        PLAIN_STEP: tl.constexpr = 1024 // codes.dtype.element_ty.primitive_bitwidth
        for first in range(0, COLUMNS, PLAIN_STEP):
            k = first + tl.arange(0, PLAIN_STEP)[None, :]
            tile = tl.load(codes + lines[:, None] * COLUMNS + k, k < COLUMNS, 0.0)
            inputs = tl.load(rows[:, None] + k, used[:, None] & (k < COLUMNS), 0.0)
            sums = tl.dot(tile, tl.trans(inputs), sums, input_precision="ieee")
    return sums
