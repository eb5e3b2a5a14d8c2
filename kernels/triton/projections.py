"""Products with a weight that may be packed, or cut into groups."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Fp8, Matrix
from enfilade.kernels.triton import products
from enfilade.kernels.triton.fragments import (
    CHUNK,
    Shape,
    chunks_from,
    load_inputs,
    load_weights,
    multiply_chunks,
    multiply_lines,
    prefetch,
)
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.tiling import FLOAT32_TILE, Tile, multiply_tiles
from enfilade.kernels.triton.unpacking import decode_fp8, operands, powers

FEW_TOKENS = 32
MANY_TOKENS = 256
"""Beyond this, cuBLAS repays a bfloat16 copy of the weight."""
PF = 1


def _shape(tokens: int, lines: int, columns: int, bits: int) -> Shape:
    return Shape(32 if columns <= 1024 else 16, 16, 8).within(columns)


def _tile(tokens: int, lines: int) -> Tile:
    return Tile(64, 32, 4, 4)


@kernel("x", "norm", "codes", "out", "stride")
def _project_few(
    x: tl.tensor, norm: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    stride: tl.tensor, eps: tl.tensor, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
    BITS: tl.constexpr, LINES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, ROWS: tl.constexpr,
    PF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`OUTPUTS` and `COLUMNS` are one group's. With a norm, the chunks cover the columns."""
    group, first = tl.program_id(2), tl.program_id(1) * LINES
    rows, outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS), first + tl.arange(0, LINES)
    lines = group * OUTPUTS + (tl.minimum(outputs, OUTPUTS - 1) if OUTPUTS % LINES else outputs)
    if norm is None:
        if PF and COLUMNS > CHUNKS * CHUNK and OUTPUTS % LINES == 0:
            prefetch(codes + (group * OUTPUTS + first).to(tl.int64) * COLUMNS, LINES * COLUMNS, PDL)
        x += group * COLUMNS
        sums = multiply_lines(x, rows, rows < tokens, stride, codes, scales, lines, COLUMNS, BITS, CHUNKS, WARPS, PDL)
    else:
        chunks, live = chunks_from(0, COLUMNS, CHUNKS)
        tile, scale = load_weights(codes, scales, lines[None, :], chunks, live, COLUMNS, BITS, WARPS)
        gain = load_inputs(norm, rows[None, :], chunks, live, 0, COLUMNS, BITS, WARPS)
        await_inputs(PDL)
        live &= rows[None, :] < tokens
        inputs = load_inputs(x, rows[None, :], chunks, live, stride, COLUMNS, BITS, WARPS).to(tl.float32)
        squares = tl.sum(tl.sum(tl.sum(inputs * inputs, 3), 2), 0)
        inputs = (inputs * tl.rsqrt(squares / COLUMNS + eps)[None, :, None, None] * gain).to(gain.dtype)
        sums = tl.sum(multiply_chunks(tile, scale, inputs, tl.zeros((CHUNKS, LINES, ROWS), tl.float32), BITS), 0)
    at = rows[None, :] * (GROUPS * OUTPUTS) + group * OUTPUTS + outputs[:, None]
    tl.store(out + at, sums, (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS))


@kernel("x", "codes", "out", "stride")
def _project_many(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, LINES: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, outputs = tl.program_id(2), tl.program_id(1) * LINES + tl.arange(0, LINES)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lines = group * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    await_inputs(PDL)
    sums = multiply_tiles(x + rows * stride + group * COLUMNS, rows < tokens, codes, scales, lines, COLUMNS, BITS, 0)
    at = rows[None, :] * (GROUPS * OUTPUTS) + group * OUTPUTS + outputs[:, None]
    tl.store(out + at, sums, (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS))


@kernel("codes", "out")
def _unpack_block(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, LINES: tl.constexpr, PDL: tl.constexpr
) -> None:
    block, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * LINES
    at = (first + tl.arange(0, LINES)[:, None]) * COLUMNS + block * 128 + tl.arange(0, 128)[None, :]
    factor = powers(tl.load(scales + first // 128 * (COLUMNS // 128) + block), out.dtype.element_ty)
    values = decode_fp8(tl.load(codes + at), factor) * factor
    await_inputs(PDL)
    tl.store(out + at, values)


@kernel("x", "norm", "out", "stride")
def _norm_rows(
    x: tl.tensor, norm: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(norm + k, k < COLUMNS)
    await_inputs(PDL)
    values = tl.load(x + token * stride + k, k < COLUMNS, 0.0).to(tl.float32)
    tl.store(out + token * COLUMNS + k, values * tl.rsqrt(tl.sum(values * values) / COLUMNS + eps) * gain, k < COLUMNS)


def _are_few(x: Tensor) -> bool:
    return 0 < len(x) <= FEW_TOKENS and x.dtype != torch.float32


def _few(x: Tensor, norm: Tensor | None, eps: float, weight: Matrix, groups: int, out: Tensor, shape: Shape) -> Tensor:
    codes, scales, bits = operands(weight)
    outputs, columns = len(codes) // groups, codes.shape[1]
    launch(
        _project_few, (cdiv(len(x), shape.rows), cdiv(outputs, shape.lines), groups), x, norm, codes, scales, out,
        len(x), x.stride(0), eps, outputs, columns, groups, bits, *shape, PF, num_warps=shape.warps,
    )  # fmt: skip
    return out


def _through_copy(x: Tensor, weight: Fp8, groups: int, out: Tensor) -> Tensor:
    lines, columns = weight.codes.shape
    copy = x.new_empty(lines, columns)
    launch(_unpack_block, (columns // 128, lines // 32), *weight, copy, columns, 32)
    left, target = (part.unflatten(1, (groups, -1)).transpose(0, 1) for part in (x, out))
    right = copy.view(groups, -1, columns).mT
    if out.dtype == x.dtype:
        torch.bmm(left, right, out=target)
    else:
        torch.bmm(left, right, out_dtype=out.dtype, out=target)
    return out


def project(x: Tensor, weight: Matrix, groups: int, float32: bool) -> Tensor:
    codes, scales, bits = operands(weight)
    tokens, (lines, columns) = len(x), codes.shape
    out = x.new_empty(tokens, lines, dtype=torch.float32 if float32 else x.dtype)
    if not tokens:
        return out
    if scales is None and groups == 1 and not (tokens > 1 and _are_few(x)):
        return products.linear(x, codes, None, out)
    x = x if x.stride(1) == 1 else x.contiguous()
    if _are_few(x):
        return _few(x, None, 0.0, weight, groups, out, _shape(tokens, lines, columns, bits))
    if isinstance(weight, Fp8) and x.dtype == torch.bfloat16 and tokens > MANY_TOKENS:
        return _through_copy(x, weight, groups, out)
    tile = FLOAT32_TILE if x.dtype == torch.float32 else _tile(tokens, lines)
    launch(
        _project_many, (cdiv(tokens, tile.rows), cdiv(lines // groups, tile.lines), groups), x, codes, scales, out,
        tokens, x.stride(0), lines // groups, columns, groups, bits, **tile.options(x, bits),
    )  # fmt: skip
    return out


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    codes, _, bits = operands(weight)
    tokens, (lines, columns) = len(x), codes.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    shape = _shape(tokens, lines, columns, bits)
    if _are_few(x) and columns <= shape.chunks * CHUNK.value:
        return _few(x, norm, eps, weight, 1, x.new_empty(tokens, lines), shape)
    normed, block = x.new_empty(tokens, columns), power_of_two(columns)
    warps = min(max(block // 512, 1), 16)
    launch(_norm_rows, (tokens,), x, norm, normed, x.stride(0), eps, columns, block, num_warps=warps)
    return project(normed, weight, 1, False)
