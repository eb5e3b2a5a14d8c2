"""Products of many tokens, in tiles that pass through shared memory. The weight is decoded on its way out of it.

MXFP4 is decoded one place of each int16 at a time, so its activations are **dealt**: each step of their columns holds
first those that are 0 modulo 4, then those that are 1, and so on, and zeros fill the last step.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import card
from enfilade.kernels.triton.unpacking import decode_fp4, decode_fp8, powers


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
def dealt(places: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The columns that these places of dealt activations hold."""
    return places // STEP * STEP + places % (STEP // 4) * 4 + places % STEP // (STEP // 4)


@triton.jit
def _multiply_fp4(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, sums: tl.tensor,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    i = tl.arange(0, STEP // 4)[None, :]
    words = codes.to(tl.pointer_type(tl.int16)) + lines[:, None] * (COLUMNS // 4) + i
    for step in range((COLUMNS + STEP - 1) // STEP):
        if COLUMNS % STEP:
            inside = step * STEP + 4 * i < COLUMNS
            tile = tl.load(words + step * (STEP // 4), inside, 0)
            scale = tl.load(scales + lines[:, None] * (COLUMNS // 32) + step * (STEP // 32) + i // 8, inside, 0)
        else:
            tile = tl.load(words + step * (STEP // 4))
            fours = scales.to(tl.pointer_type(tl.int32)) + lines * (COLUMNS // 128) + step * (STEP // 128)
            four = tl.load(fours)[:, None]
            if STEP == 256:
                four = tl.where(i < 32, four, tl.load(fours + 1)[:, None])
            scale = four >> (i & 24) & 255
        factors = powers(scale, rows.dtype.element_ty)
        for place in tl.static_range(4):
            inputs = tl.load(rows[:, None] + step * STEP + place * (STEP // 4) + i, used[:, None], 0.0)
            sums = tl.dot(decode_fp4(tile, factors, place), tl.trans(inputs), sums, input_precision="ieee")
    return sums


@triton.jit
def _multiply_fp8(
    rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, sums: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    STEPS: tl.constexpr = COLUMNS // 128
    i = tl.arange(0, 128)[None, :]
    blocks = scales + lines // 128 * STEPS
    scale = tl.load(blocks)
    for step in range(STEPS):
        inputs = tl.load(rows[:, None] + step * 128 + i, used[:, None], 0.0)
        tile = decode_fp8(tl.load(codes + lines[:, None] * COLUMNS + step * 128 + i), inputs)
        if inputs.dtype == tl.bfloat16:
            sums = tl.dot(tile * powers(scale, tl.bfloat16)[:, None], tl.trans(inputs), sums)
        else:  # Float16 has too little range for scaled weights.
            sums += tl.dot(tile, tl.trans(inputs), input_precision="ieee") * powers(scale, tl.float32)[:, None]
        scale = tl.load(blocks + tl.minimum(step + 1, STEPS - 1))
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
