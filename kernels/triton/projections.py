"""Matmuls with a weight that may be packed, or cut into groups."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Fp8, Matrix
from enfilade.kernels.triton import matmul
from enfilade.kernels.triton.fragments import (
    BLOCK_M,
    Shape,
    chunks_from,
    count_chunks,
    load_inputs,
    load_weights,
    multiply_channels,
    multiply_chunks,
)
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch, power_of_two
from enfilade.kernels.triton.tiling import FLOAT32_TILE, Tile, multiply_tiles
from enfilade.kernels.triton.unpacking import FP8, decode_fp8, operands, powers

FEW_TOKENS = 32
"""Up to this many are multiplied in registers. For more, it pays to dequantise the weight and call cuBLAS."""
_NORM_SHAPE = Shape(32, 8, 4, registers=168)


def _shape(x: Tensor, channels: int, columns: int, weight_format: int) -> Shape:
    if len(x) <= BLOCK_M.value and channels <= 16 * gpu_info(x.device).num_sms:  # Each program has an SM to itself.
        return Shape(16, 32, 8).within(columns)
    return (Shape(16, 16, 4) if weight_format == FP8 else Shape(16, 8, 4, ahead=2)).within(columns)


def _tile(x: Tensor) -> Tile:
    if x.dtype == torch.float32:
        return FLOAT32_TILE
    return Tile(64, 64, 4, 4) if len(x) <= 512 else Tile(128, 128, 8, 4)


@kernel("x", "norm", "codes", "out", "stride")
def _project_few(
    x: tl.tensor, norm: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    stride: tl.tensor, eps: tl.tensor, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
    BITS: tl.constexpr, BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`OUTPUTS` and `COLUMNS` are one group's. With a norm, one tile covers the columns."""
    group, outputs = tl.program_id(2), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = group * OUTPUTS + (tl.minimum(outputs, OUTPUTS - 1) if OUTPUTS % BLOCK_N else outputs)
    if norm is None:
        x += group * COLUMNS
        used = rows < tokens
        acc = multiply_channels(
            x, rows, used, stride, codes, scales, channels, COLUMNS, BITS, CHUNKS, WARPS, AHEAD, PDL
        )
    else:
        chunks, live = chunks_from(0, COLUMNS, CHUNKS)
        tile, scale = load_weights(codes, scales, channels[None, :], chunks, live, COLUMNS, BITS, WARPS)
        gain = load_inputs(norm, rows[None, :], chunks, live, 0, COLUMNS, BITS, WARPS)
        await_inputs(PDL)
        read = tl.minimum(rows, tokens - 1)[None, :]
        inputs = load_inputs(x, read, chunks, live, stride, COLUMNS, BITS, WARPS).to(tl.float32)
        squares = tl.sum(tl.sum(tl.sum(inputs * inputs, 3), 2), 0)
        inputs *= tl.rsqrt(squares / COLUMNS + eps)[None, :, None, None]
        acc = multiply_chunks(tile, scale, (inputs * gain).to(gain.dtype), BITS)
    at = rows[None, :] * (GROUPS * OUTPUTS) + group * OUTPUTS + outputs[:, None]
    tl.store(out + at, tl.sum(acc, 0), (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS))


@kernel("x", "codes", "out", "stride")
def _project_many(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, outputs = tl.program_id(2), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = group * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    await_inputs(PDL)
    acc = multiply_tiles(x + rows * stride + group * COLUMNS, rows < tokens, codes, scales, channels, COLUMNS, BITS, 0)
    at = rows[None, :] * (GROUPS * OUTPUTS) + group * OUTPUTS + outputs[:, None]
    tl.store(out + at, acc, (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS))


@kernel("codes", "out")
def _unpack_block(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr
) -> None:
    block, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK_N
    at = (first + tl.arange(0, BLOCK_N)[:, None]) * COLUMNS + block * 128 + tl.arange(0, 128)[None, :]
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


def _are_few(x: Tensor, weight_format: int) -> bool:
    return 0 < len(x) <= (FEW_TOKENS if weight_format == FP8 else BLOCK_M.value) and x.dtype != torch.float32


def _few(x: Tensor, norm: Tensor | None, eps: float, weight: Matrix, groups: int, out: Tensor, shape: Shape) -> Tensor:
    codes, scales, weight_format = operands(weight)
    outputs = len(codes) // groups
    columns = codes.shape[1]
    launch(
        _project_few, (cdiv(len(x), BLOCK_M.value), cdiv(outputs, shape.channels), groups), x, norm, codes, scales, out,
        len(x), x.stride(0), eps, outputs, columns, groups, weight_format, **shape.options(),
    )  # fmt: skip
    return out


def _dequantise_then_cublas(x: Tensor, weight: Fp8, groups: int, out: Tensor) -> Tensor:
    channels, columns = weight.codes.shape
    copy = x.new_empty(channels, columns)
    launch(_unpack_block, (columns // 128, channels // 32), *weight, copy, columns, 32)
    left, target = (tensor.unflatten(1, (groups, -1)).transpose(0, 1) for tensor in (x, out))
    right = copy.view(groups, -1, columns).mT
    if out.dtype == x.dtype:
        torch.bmm(left, right, out=target)
    else:
        torch.bmm(left, right, out_dtype=out.dtype, out=target)
    return out


def project(x: Tensor, weight: Matrix, groups: int, float32: bool) -> Tensor:
    codes, scales, weight_format = operands(weight)
    tokens = len(x)
    channels, columns = codes.shape
    out = x.new_empty(tokens, channels, dtype=torch.float32 if float32 else x.dtype)
    if not tokens:
        return out
    if scales is None and groups == 1 and not (tokens > 1 and _are_few(x, weight_format)):
        return matmul.linear(x, codes, None, out)
    x = x if x.stride(1) == 1 else x.contiguous()
    if _are_few(x, weight_format):
        return _few(x, None, 0.0, weight, groups, out, _shape(x, channels, columns, weight_format))
    if isinstance(weight, Fp8) and x.dtype == torch.bfloat16:
        return _dequantise_then_cublas(x, weight, groups, out)
    tile = _tile(x)
    launch(
        _project_many, (cdiv(tokens, tile.rows), cdiv(channels // groups, tile.channels), groups), x, codes, scales,
        out, tokens, x.stride(0), channels // groups, columns, groups, weight_format, **tile.options(x, weight_format),
    )  # fmt: skip
    return out


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    codes, _, weight_format = operands(weight)
    tokens = len(x)
    channels, columns = codes.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    if _are_few(x, weight_format) and count_chunks(columns) <= _NORM_SHAPE.chunks:
        return _few(x, norm, eps, weight, 1, x.new_empty(tokens, channels), _NORM_SHAPE.within(columns))
    normed = x.new_empty(tokens, columns)
    block = power_of_two(columns)
    warps = min(max(block // 512, 1), 16)
    launch(_norm_rows, (tokens,), x, norm, normed, x.stride(0), eps, columns, block, num_warps=warps)
    return project(normed, weight, 1, False)
