"""Matmuls of many tokens, in tiles that pass through shared memory. The weight is decoded as it leaves it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.kernels.triton.launching import INTERPRETED, gpu_info, prefetch
from enfilade.kernels.triton.unpacking import NVFP4, PLAIN, Weight, load_tile, row_factors, word_pointers


class Tile(NamedTuple):
    """The tile sizes and launch options of one program."""

    channels: int
    rows: int
    warps: int
    stages: int
    step: int = 128
    """Columns of a packed weight at a time."""

    def options(self, x: Tensor, *layouts: Layout) -> dict[str, int]:
        """Launch options for weights of these layouts, with as many pipeline stages as shared memory holds."""

        def stage_bytes(layout: Layout) -> int:
            if layout is Layout.PLAIN:
                return 128 * (self.rows + self.channels)
            codes_and_scales = self.channels * (self.step * layout.bits // 8 + self.step // 8)
            return self.step * self.rows * x.element_size() + codes_and_scales

        stages = max(min(self.stages, gpu_info(x.device).shared_bytes // max(map(stage_bytes, layouts))), 1)
        sizes = {"BLOCK_N": self.channels, "BLOCK_M": self.rows, "BLOCK_K": self.step}
        return {**sizes, "num_warps": self.warps, "num_stages": stages}


FLOAT32_TILE = Tile(32, 16, 4, 2)


@triton.jit
def _steps(w: Weight, split: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    STEPS: tl.constexpr = (w.COLUMNS - 1) // BLOCK_K + 1
    return split * STEPS // splits, (split + 1) * STEPS // splits


@triton.jit
def prefetch_tiles(w: Weight, channels: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> None:
    """Start to bring the first bytes that `multiply_tiles` will read into L2."""
    first = _steps(w, split, splits, BLOCK_K)[0] * BLOCK_K
    channels = channels[:, None]
    lines = first * w.BITS // 16 + tl.arange(0, 4)[None, :] * 64
    prefetch(word_pointers(w, channels) + tl.minimum(lines, w.COLUMNS * w.BITS // 16 - 1))
    if w.scales is not None and w.LAYOUT != NVFP4:
        prefetch(w.scales + (channels // w.BLOCK_ROWS).to(tl.int64) * w.GROUPS + first // w.GROUP)


@triton.jit
def _load_inputs(rows: tl.tensor, used: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """[columns, rows]"""
    if COLUMNS % k.shape[1]:
        return tl.trans(tl.load(rows[:, None] + k, used[:, None] & (k < COLUMNS), 0.0))
    else:
        return tl.trans(tl.load(rows[:, None] + k, used[:, None], 0.0))


@triton.jit
def finished(acc: tl.tensor) -> tl.tensor:
    """A use of the sums, which makes the loop wait for its dot.

    Otherwise, on Hopper, Triton 3.6 lets the next step decode into registers that the tensor cores are still reading.
    """
    return acc if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)


@triton.jit
def _multiply_fp8(
    w: Weight, channels: tl.tensor, rows: tl.tensor, used: tl.tensor, input_scales: tl.tensor, acc: tl.tensor,
    split: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """On FP8 tensor cores. The activations of a run are in the order of its codes, so neither is rearranged."""
    starts = w.codes.to(tl.pointer_type(tl.float8e4nv)) + channels.to(tl.int64)[:, None] * w.COLUMNS
    begin, end = _steps(w, split, splits, BLOCK_K)
    if w.scales is not None:  # The compiler would load each step's scales only when it needs them.
        first_scales = w.scales + (channels[:, None] // w.BLOCK_ROWS).to(tl.int64) * w.GROUPS
        scales = tl.load(first_scales + begin * BLOCK_K // w.GROUP)
    for step in range(begin, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(starts + k, k < w.COLUMNS, 0.0) if w.COLUMNS % BLOCK_K else tl.load(starts + k)
        inputs = _load_inputs(rows, used, k, w.COLUMNS)
        if w.scales is None:
            acc = tl.dot(tile, inputs, acc)
        else:
            factors = scales.to(tl.float32)
            scales = tl.load(first_scales + tl.minimum(step + 1, end - 1) * BLOCK_K // w.GROUP)
            acc += tl.dot(tile, inputs) * factors
    return acc * tl.load(input_scales, used, 0.0)[None, :]


@triton.jit
def multiply_tiles(
    w: Weight, channels: tl.tensor, rows: tl.tensor, used: tl.tensor, input_scales: tl.tensor, split: tl.tensor,
    splits: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply output channels by the `used` rows, over one of `splits` parts of the columns.

    `rows` are pointers, and so are `input_scales`, which only FP8 activations have. The result is float32 [channels,
    rows].
    """
    dtype: tl.constexpr = rows.dtype.element_ty
    acc = tl.zeros((channels.shape[0], rows.shape[0]), tl.float32)
    factors = row_factors(w, channels[:, None], dtype)
    if dtype == tl.float8e4nv:
        acc = _multiply_fp8(w, channels, rows, used, input_scales, acc, split, splits, BLOCK_K)
    else:
        STEP: tl.constexpr = 1024 // dtype.primitive_bitwidth if w.LAYOUT == PLAIN else BLOCK_K
        begin, end = _steps(w, split, splits, STEP)
        for step in range(begin, end):
            k = step * STEP + tl.arange(0, STEP)[None, :]
            if w.LAYOUT == PLAIN:
                tile = tl.load(w.codes + channels.to(tl.int64)[:, None] * w.COLUMNS + k, k < w.COLUMNS, 0.0)
            else:
                tile = load_tile(w, channels, step, STEP, dtype)
            acc = tl.dot(tile, _load_inputs(rows, used, k, w.COLUMNS), acc, input_precision="ieee")
            if w.LAYOUT != PLAIN:
                acc = finished(acc)
    return acc * factors
