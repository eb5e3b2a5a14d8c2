"""Matrix products. Few rows are bound by reading the weight, and run here; many rows go to cuBLAS."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from enfilade.kernels.triton.launching import await_inputs, card, cdiv, kernel, launch, power_of_two

MAX_ROWS = 64


class Tiles(NamedTuple):
    lines: int
    """Rows of the weight that one program takes."""
    step: int
    """Columns of the weight that it reads at a time."""
    warps: int
    stages: int = 1
    splits: int = 1
    """Programs that share the columns of the same lines."""


def _tiles(block_rows: int, weight: Tensor) -> Tiles:
    (lines, columns), size = weight.shape, weight.element_size()
    if block_rows == 1:
        step = min(power_of_two(columns), 1024)
        return Tiles(2, 2048, 2) if columns > 8192 else Tiles(min(4096 // step, 16), step, 2)
    processors, shared_bytes, _ = card(weight.device)
    if lines <= 128 * processors:
        tile, step, stages = 64, 256 // size, 5 if block_rows == 16 else 4
    elif block_rows == 16:
        tile, step, stages = 64, 256 // size, 3
    else:
        tile, step, stages = 128, 128 // size, 4
    stages = min(stages, shared_bytes // ((tile + block_rows) * step * size))
    # A short weight has too few tiles to fill the card.
    splits = min(processors // cdiv(lines, tile), columns // (2 * step), 8)
    return Tiles(tile, step, 4, stages, max(splits, 1))


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def _lines(outputs: tl.tensor, LINES: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weight, clamped to it. When gated, each gate row is followed by its up row."""
    i = tl.program_id(0) * LINES + tl.arange(0, LINES)
    return tl.minimum(i // 2, outputs - 1) + i % 2 * outputs if GATED else tl.minimum(i, outputs - 1)


@triton.jit
def _store(
    sums: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr
) -> None:
    """Finish and store [rows, lines] of sums."""
    ROWS: tl.constexpr = sums.shape[0]
    LINES: tl.constexpr = sums.shape[1]
    if bias is not None:
        sums += tl.load(bias + _lines(outputs, LINES, GATED)).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, LINES // 2, 2)))
        sums = gate * tl.sigmoid(gate) * up
    i = tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(out + i * outputs + j, sums, (i < rows) & (j < outputs))


@kernel("x", "weight")
def _one_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, outputs: tl.tensor, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Many small programs, which wait for `x` with their first tile of the weight in hand."""
    starts = weight + _lines(outputs, LINES, GATED).to(tl.int64)[:, None] * COLUMNS
    sums = tl.zeros((LINES, STEP), tl.float32)
    for first in tl.static_range(0, COLUMNS, STEP):
        k = first + tl.arange(0, STEP)[None, :]
        w = tl.load(starts + k, k < COLUMNS, 0.0, eviction_policy="evict_first")
        if first == 0:
            await_inputs(PDL)
        sums += w.to(tl.float32) * tl.load(x + k, k < COLUMNS, 0.0).to(tl.float32)
    _store(tl.sum(sums, 1)[None, :], bias, out, 1, outputs, GATED)


@kernel("x", "weight", "out", "outputs", "columns")
def _few_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    columns: tl.tensor, GATED: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The weight is the left operand, as tensor cores want that side to be the tall one."""
    split, splits, steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(columns, STEP)
    begin, end = steps * split // splits, steps * (split + 1) // splits
    starts = weight + _lines(outputs, LINES, GATED).to(tl.int64)[:, None] * columns
    if PDL:
        _prefetch(starts + tl.minimum(begin * STEP + tl.arange(0, 4) * 64, columns - 1)[None, :])
        gdc_wait()
    i = tl.arange(0, ROWS)[:, None]
    sums = tl.zeros((LINES, ROWS), tl.float32)
    for step in range(begin, end):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        w = tl.load(starts + k, k < columns, 0.0)
        inputs = tl.load(x + i * columns + k, (i < rows) & (k < columns), 0.0)
        sums = tl.dot(w, tl.trans(inputs), sums, input_precision="ieee")
    if PDL:
        gdc_launch_dependents()  # Any sooner measured slower.
    _store(tl.trans(sums), bias, out + split * rows * outputs, rows, outputs, GATED)


@kernel("parts", "out")
def _finish(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up [splits, rows, lines] in a fixed order, then apply the bias and the gate."""
    LINES: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    for side in tl.static_range(0, LINES, OUTPUTS):
        sums = tl.zeros((BLOCK,), tl.float32)
        for split in tl.static_range(SPLITS):
            sums += tl.load(parts + (split * rows + row) * LINES + side + j, j < OUTPUTS, 0.0).to(tl.float32)
        if bias is not None:
            sums += tl.load(bias + side + j, j < OUTPUTS, 0.0).to(tl.float32)
        if side == 0:
            result = sums
        else:
            result *= tl.sigmoid(result) * sums
    tl.store(out + row * OUTPUTS + j, result, j < OUTPUTS)


def finish_into(out: Tensor, parts: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    rows, outputs = out.shape
    block = 1024 if parts.shape[0] == 1 else 512
    launch(_finish, (rows, cdiv(outputs, block)), parts, bias, out, outputs, gated, parts.shape[0], block)
    return out


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gated: bool) -> Tensor:
    if not weight.is_contiguous():
        raise ValueError("the weight of a product must be contiguous")
    x = x.contiguous()
    (rows, outputs), (lines, columns) = out.shape, weight.shape
    block = 1 if rows == 1 else max(power_of_two(rows), 16)
    tiles = _tiles(block, weight)
    grid = (cdiv(lines, tiles.lines), tiles.splits)
    options = {"LINES": tiles.lines, "STEP": tiles.step, "num_warps": tiles.warps, "num_stages": tiles.stages}
    if rows == 1:
        launch(_one_row, grid, x, weight, bias, out, outputs, columns, gated, **options)
    elif tiles.splits == 1:
        launch(_few_rows, grid, x, weight, bias, out, rows, outputs, columns, gated, block, **options)
    else:
        parts = x.new_empty(tiles.splits, rows, lines, dtype=torch.float32)
        launch(_few_rows, grid, x, weight, None, parts, rows, lines, columns, False, block, **options)
        finish_into(out, parts, bias, gated)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        out = x.new_empty(x.shape[0], weight.shape[0])
    if 0 < x.shape[0] <= MAX_ROWS:
        return _multiply(x, weight, bias, out, gated=False)
    if out.dtype == x.dtype:
        return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    return out if bias is None else out.add_(bias)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    if x.dtype == residual.dtype:
        residual.addmm_(x, weight.T)
    elif not x.is_meta:  # There, PyTorch 2.11 and earlier refuse `out_dtype`.
        torch.addmm(residual, x, weight.T, out_dtype=residual.dtype, out=residual)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0] // 2)
    if 0 < x.shape[0] <= MAX_ROWS:
        return _multiply(x, weight, bias, out, gated=True)
    return finish_into(out, torch.mm(x, weight.T)[None], bias, gated=True)
