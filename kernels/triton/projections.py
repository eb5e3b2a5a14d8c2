"""Matmuls with a weight that may be packed, or cut into groups. The number of rows chooses the kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from enfilade.kernels.cuda import stream_weight
from enfilade.kernels.formats import Matrix, Packed, layout_of, rounds_activations
from enfilade.kernels.layouts import Activation
from enfilade.kernels.triton import dequantize, fp8_tiles, gated_tiles, matmul
from enfilade.kernels.triton.fp8_inputs import Inputs, inputs_for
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
from enfilade.kernels.triton.gating import activate, paired
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch, power_of_two
from enfilade.kernels.triton.sums import row_sum
from enfilade.kernels.triton.tiling import FLOAT32_TILE, Tile, multiply_tiles, prefetch_tiles
from enfilade.kernels.triton.unpacking import Weight, operand, row_factors

_NORM_SHAPE = Shape(32, 8, 4, registers=168)


def _shape(x: Tensor, weight: Matrix) -> Shape:
    channels, columns = weight.shape
    if channels <= 16 * gpu_info(x.device).num_sms:  # Each program has an SM to itself.
        return Shape(16, 32, 8).within(columns)
    if isinstance(weight, Packed) and columns <= 4096:
        return Shape(16, 16, 4).within(columns)
    return Shape(16, 8, 4, ahead=2).within(columns)


def _tile(x: Tensor, weight: Matrix) -> tuple[Tile, int]:
    """Also the number of splits of K. A weight with too few tiles for the GPU needs several."""
    if x.dtype == torch.float32:
        return FLOAT32_TILE, 1
    channels, columns = weight.shape
    num_sms = gpu_info(x.device).num_sms
    rows = min(max(power_of_two(len(x)), 16), 128)
    if rows <= 32:
        return Tile(64, rows, 4, 4), max(min(5 * num_sms // (2 * cdiv(channels, 64)), columns // 512, 8), 1)
    if rows == 64 and cdiv(channels, 64) <= num_sms:  # Two of these fit an SM.
        return Tile(64, rows, 4, 3, 256), max(min(2 * num_sms // cdiv(channels, 64), columns // 512, 8), 1)
    tiles = cdiv(channels, 128) * cdiv(len(x), rows)
    splits = min(num_sms // tiles, columns // 512, 8) if len(x) < dequantize.MIN_ROWS else 1
    return Tile(128, rows, 8, 4), max(splits, 1)


@triton.jit
def tile_channels(tile: tl.tensor, OUTPUTS: tl.constexpr, BLOCK_N: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A tile's channels within their group, clamped to the weight."""
    if ACTIVATION:
        outputs, side = paired(tile * (BLOCK_N // 2), BLOCK_N)
        return (tl.minimum(outputs, OUTPUTS - 1) if OUTPUTS % (BLOCK_N // 2) else outputs) + side * OUTPUTS
    else:
        outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        return tl.minimum(outputs, OUTPUTS - 1) if OUTPUTS % BLOCK_N else outputs


@triton.jit
def store_tile(
    acc: tl.tensor,
    targets: tl.tensor,
    used: tl.tensor,
    tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Apply the gate to `acc`, which is [channels, rows], and store it. `targets` point at the rows' first outputs."""
    if ACTIVATION:
        acc = activate(acc, None, ACTIVATION)
    outputs = tile * acc.shape[0] + tl.arange(0, acc.shape[0])[:, None]
    tl.store(targets[None, :] + outputs, acc, used[None, :] & (outputs < OUTPUTS))


@kernel("x", "norm", "w", "out", "stride")
def _project_few(
    x: tl.tensor, norm: tl.tensor, w: Weight, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    out_stride: tl.tensor, eps: tl.tensor, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr,
    CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`OUTPUTS` is one group's. With a norm, one tile covers the columns."""
    group, tile = tl.program_id(2), tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = group * OUTPUTS + tile_channels(tile, OUTPUTS, BLOCK_N, ACTIVATION)
    if bias is not None:
        offsets = tl.load(bias + channels[:, None])
    if norm is None:
        acc = multiply_channels(
            w, channels, x + group * w.COLUMNS, rows, rows < tokens, stride, CHUNKS, WARPS, AHEAD, PDL
        )
    else:
        chunks, live = chunks_from(0, w.COLUMNS, CHUNKS)
        loaded = load_weights(w, channels[None, :], chunks, live, WARPS)
        factors = row_factors(w, channels[None, :, None], x.dtype.element_ty)
        gain = load_inputs(w, norm, rows[None, :], chunks, live, 0, WARPS)
        await_inputs(PDL)
        inputs = load_inputs(w, x, tl.minimum(rows, tokens - 1)[None, :], chunks, live, stride, WARPS).to(tl.float32)
        squares = tl.sum(tl.sum(tl.sum(inputs * inputs, 3), 2), 0)
        inputs *= tl.rsqrt(squares / w.COLUMNS + eps)[None, :, None, None]
        acc = multiply_chunks(w, loaded, (inputs * gain).to(gain.dtype)) * factors
    sums = tl.sum(acc, 0)
    if bias is not None:
        sums += offsets
    store_tile(sums, out + rows * out_stride + group * OUTPUTS, rows < tokens, tile, OUTPUTS, ACTIVATION)


@kernel("x", "w", "out", "stride", "out_stride")
def _project_many(
    x: tl.tensor, input_scales: tl.tensor, w: Weight, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    stride: tl.tensor, out_stride: tl.tensor, splits: tl.tensor, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With splits, `out` is float32 [splits, tokens, channels]."""
    group, split, tile = tl.program_id(2) // splits, tl.program_id(2) % splits, tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = group * OUTPUTS + tile_channels(tile, OUTPUTS, BLOCK_N, ACTIVATION)
    if input_scales is not None:
        input_scales += rows * (tl.num_programs(2) // splits) + group
    if PDL:
        prefetch_tiles(w, channels, split, splits, BLOCK_K)
        gdc_wait()
    starts = x + rows * stride + group * w.COLUMNS
    acc = multiply_tiles(w, channels, starts, rows < tokens, input_scales, split, splits, BLOCK_K)
    if PDL:
        gdc_launch_dependents()
    if bias is not None:
        acc += tl.load(bias + channels[:, None])
    store_tile(
        acc, out + (split * tokens + rows) * out_stride + group * OUTPUTS, rows < tokens, tile, OUTPUTS, ACTIVATION
    )


@kernel("x", "norm", "out", "stride")
def _norm_rows(
    x: tl.tensor, norm: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(norm + k, k < COLUMNS)
    await_inputs(PDL)
    values = tl.load(x + token * stride + k, k < COLUMNS, 0.0).to(tl.float32)
    scale = tl.rsqrt(row_sum(values * values, INVARIANT) / COLUMNS + eps)
    tl.store(out + token * COLUMNS + k, values * scale * gain, k < COLUMNS)


def _are_few(x: Tensor) -> bool:
    """Whether the operands go straight into the tensor cores' registers."""
    return 0 < len(x) <= BLOCK_M.value and x.dtype != torch.float32


def _few(
    x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, shape: Shape, *, groups: int = 1,
    activation: Activation = Activation.NONE, norm: Tensor | None = None, eps: float = 0.0,
) -> Tensor:  # fmt: skip
    grid = cdiv(len(x), BLOCK_M.value), cdiv(weight.shape[0] // groups, shape.channels), groups
    launch(
        _project_few, grid, x, norm, operand(weight), bias, out, len(x), x.stride(0), out.stride(0), eps,
        out.shape[1] // groups, activation.value, **shape.options(),
    )  # fmt: skip
    return out


def _many(
    inputs: Inputs, weight: Matrix, bias: Tensor | None, out: Tensor, tile: Tile, splits: int, *, groups: int = 1,
    activation: Activation = Activation.NONE,
) -> Tensor:  # fmt: skip
    x, channels = inputs.values, weight.shape[0]
    tile = tile._replace(step=inputs.step or tile.step)
    is_whole = splits == 1
    target = out if is_whole else x.new_empty(splits * len(x), channels, dtype=torch.float32)
    launch(
        _project_many, (cdiv(len(x), tile.rows), cdiv(channels // groups, tile.channels), groups * splits), x,
        inputs.scales, operand(weight), bias if is_whole else None, target, len(x), x.stride(0), target.stride(0),
        splits, target.shape[1] // groups, activation.value if is_whole else 0,
        **tile.options(x, layout_of(weight)),
    )  # fmt: skip
    return out if is_whole else matmul.finish_into(out, target.view(splits, len(x), channels), bias, activation)


def _for_cublas(x: Tensor, weight: Packed) -> bool:
    return dequantize.pays(x, weight) and not rounds_activations(weight, len(x))


def _multiply(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    *,
    groups: int = 1,
    activation: Activation = Activation.NONE,
) -> Tensor:
    if not out.numel():
        return out
    x = x if x.stride(1) == 1 else x.contiguous()
    if _are_few(x) and isinstance(weight, Packed) and stream_weight.takes(x, weight):
        blocks = stream_weight.blocks_for(*weight.codes.shape, weight.layout.bits, gpu_info(x.device).num_sms)
        stream_weight.stream_weight(x, weight, bias, out, groups, activation, blocks)
        return out
    if _are_few(x):
        return _few(x, weight, bias, out, _shape(x, weight), groups=groups, activation=activation)
    inputs = inputs_for(x, weight, len(x))
    if isinstance(weight, Packed) and groups == 1 and fp8_tiles.try_on_hopper(inputs, weight, bias, out, activation):
        return out
    return _many(inputs, weight, bias, out, *_tile(x, weight), groups=groups, activation=activation)


def project(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int) -> Tensor:
    if isinstance(weight, Packed) and _for_cublas(x, weight) and not dequantize.is_head(out):
        return matmul.cublas(x, dequantize.dequantized(weight, x), bias, out, groups)
    if isinstance(weight, Tensor) and groups == 1 and not (len(x) > 1 and _are_few(x)):
        return matmul.linear(x, weight, bias, out)
    return _multiply(x, weight, bias, out, groups=groups)


def try_pair(x: Tensor, weight: Matrix, plain: Tensor, out: Tensor, wide: Tensor) -> bool:
    if not (_are_few(x) and isinstance(weight, Packed) and stream_weight.takes_pair(x, weight, plain)):
        return False
    stream_weight.stream_weight(x, weight, None, out, 1, Activation.NONE, stream_weight.IN_A_PAIR, second=(plain, wide))
    return True


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    if isinstance(weight, Packed) and _for_cublas(x, weight):
        weight = dequantize.dequantized(weight, x)
    if isinstance(weight, Tensor):
        return gated_tiles.gated_linear(x, weight, bias, activation)
    return _multiply(x, weight, bias, x.new_empty(len(x), weight.shape[0] // 2), activation=activation)


def add_linear(residual: Tensor, x: Tensor, weight: Matrix) -> None:
    if isinstance(weight, Packed) and _for_cublas(x, weight):
        weight = dequantize.dequantized(weight, x)
    if isinstance(weight, Tensor):
        matmul.add_linear(residual, x, weight)
    else:
        residual += _multiply(x, weight, None, torch.empty_like(residual))


def norm_rows(x: Tensor, norm: Tensor, eps: float) -> Tensor:
    """The RMS norm of each row, in x's type. A row's values are neighbours."""
    tokens, columns = x.shape
    normed = x.new_empty(tokens, columns)
    block = power_of_two(columns)
    warps = min(max(block // 512, 1), 16)
    launch(_norm_rows, (tokens,), x, norm, normed, x.stride(0), eps, columns, block, num_warps=warps)
    return normed


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    tokens = len(x)
    channels, columns = weight.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(tokens, channels)
    if _are_few(x) and isinstance(weight, Packed) and stream_weight.takes_with_norm(x, norm, weight):
        blocks = stream_weight.WITH_NORM
        stream_weight.stream_weight(x, weight, None, out, 1, Activation.NONE, blocks, norm=norm, eps=eps)
        return out
    if _are_few(x) and count_chunks(columns) <= _NORM_SHAPE.chunks:
        return _few(x, weight, None, out, _NORM_SHAPE.within(columns), norm=norm, eps=eps)
    return project(norm_rows(x, norm, eps), weight, None, out, 1)
