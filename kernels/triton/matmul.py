"""Dense matmuls. Few rows are bound by reading the weight, and run here. Many rows go to cuBLAS.

In all matmul kernels a row is a token (M), a channel is an output channel, which is a row of the weight (N), and a
column is an input feature (K).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from enfilade.kernels.cuda import stream_boxes
from enfilade.kernels.layouts import Activation
from enfilade.kernels.triton.gating import gate_times_up
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch, power_of_two, prefetch

MAX_ROWS = 64
SMALL_BYTES = 24 * 2**20
"""The registers of an H200 hold half of such a weight."""
SLOW_ROW_COLUMNS = 5120
"""With this many columns, a tall weight meets one row 5 to 10% sooner on an H200's tensor cores than in `_one_row`."""


class Tiles(NamedTuple):
    channels: int
    """Output channels that one program takes."""
    step: int
    """Columns of the weight that it reads at a time."""
    warps: int
    stages: int = 1
    splits: int = 1
    """Split-K: the programs that share the columns of the same output channels."""
    early: int = 1
    """For one row: the steps that a program loads before it waits for x."""


def _one_row_tiles(channels: int, columns: int, size: int) -> Tiles:
    if columns > 8192:
        return Tiles(2, 2048, 2)
    if columns >= 4096 and channels * columns * size <= SMALL_BYTES:  # Such as the matmul that waits for attention.
        return Tiles(2, 1024, 2, early=2)
    step = min(power_of_two(columns), 1024)
    return Tiles(min(4096 // step, 16), step, 1 if step == 256 else 2)


def _tiles(block_rows: int, weight: Tensor) -> Tiles:
    channels, columns = weight.shape
    size = weight.element_size()
    if block_rows == 1:
        return _one_row_tiles(channels, columns, size)
    num_sms, shared_bytes, _ = gpu_info(weight.device)
    if channels <= 128 * num_sms:
        tile = 64
        step = 256 // size
        stages = 5 if block_rows == 16 else 4
    elif block_rows == 16:
        tile = 64
        step = 256 // size
        stages = 3
    else:
        tile = 128
        step = 128 // size
        stages = 4
    stages = min(stages, shared_bytes // ((tile + block_rows) * step * size))
    # A short weight has too few tiles to fill the GPU.
    splits = min(num_sms // cdiv(channels, tile), columns // (2 * step), 8)
    return Tiles(tile, step, 4, stages, max(splits, 1))


@triton.jit
def _channels(outputs: tl.tensor, BLOCK_N: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """This program's output channels, clamped to the weight. When gated, gate and up channels alternate."""
    i = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    return tl.minimum(i // 2, outputs - 1) + i % 2 * outputs if ACTIVATION else tl.minimum(i, outputs - 1)


@triton.jit
def _store(
    acc: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor, stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the bias and the gate to `acc`, which is [rows, channels], and store it."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    if bias is not None:
        acc += tl.load(bias + _channels(outputs, BLOCK_N, ACTIVATION)).to(tl.float32)[None, :]
    if ACTIVATION:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        acc = gate_times_up(gate, up, ACTIVATION)
    i = tl.arange(0, BLOCK_M)[:, None]
    j = tl.program_id(0) * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    tl.store(out + i * stride + j, acc, (i < rows) & (j < outputs))


@kernel("x", "weight")
def _one_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, outputs: tl.tensor, COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr, EARLY: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A matrix-vector product in many small programs. Each loads EARLY tiles of the weight before it waits for x."""
    starts = weight + _channels(outputs, BLOCK_N, ACTIVATION).to(tl.int64)[:, None] * COLUMNS
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    if PDL and EARLY > 1:
        gdc_launch_dependents()
    tiles: tl.tuple = ()
    for first in tl.static_range(0, min(EARLY * BLOCK_K, COLUMNS), BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        tiles += (tl.load(starts + k, k < COLUMNS, 0.0, eviction_policy="evict_first"),)
    await_inputs(PDL)
    for first in tl.static_range(0, COLUMNS, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        if first < EARLY * BLOCK_K:
            w = tiles[first // BLOCK_K]
        else:
            w = tl.load(starts + k, k < COLUMNS, 0.0, eviction_policy="evict_first")
        acc += w.to(tl.float32) * tl.load(x + k, k < COLUMNS, 0.0).to(tl.float32)
    _store(tl.sum(acc, 1)[None, :], bias, out, 1, outputs, 0, ACTIVATION)


@kernel("x", "weight", "out", "outputs", "columns", "stride")
def _few_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    columns: tl.tensor, stride: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The weight is the left operand, as tensor cores want that side to be the tall one."""
    split, splits, steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(columns, BLOCK_K)
    begin, end = steps * split // splits, steps * (split + 1) // splits
    starts = weight + _channels(outputs, BLOCK_N, ACTIVATION).to(tl.int64)[:, None] * columns
    if PDL:
        prefetch(starts + tl.minimum(begin * BLOCK_K + tl.arange(0, 4) * 64, columns - 1)[None, :])
        gdc_wait()
    i = tl.arange(0, BLOCK_M)[:, None]
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(begin, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        w = tl.load(starts + k, k < columns, 0.0)
        inputs = tl.load(x + i * columns + k, (i < rows) & (k < columns), 0.0)
        acc = tl.dot(w, tl.trans(inputs), acc, input_precision="ieee")
    if PDL:
        gdc_launch_dependents()  # Starting the next kernel any sooner was slower.
    _store(tl.trans(acc), bias, out + split * rows * stride, rows, outputs, stride, ACTIVATION)


@kernel("partials", "out", "stride")
def _finish(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor, stride: tl.tensor, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up [splits, rows, channels] in a fixed order, then apply the bias and the gate."""
    BLOCK_N: tl.constexpr = 2 * OUTPUTS if ACTIVATION else OUTPUTS
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    sums: tl.tuple = ()
    for side in tl.static_range(0, BLOCK_N, OUTPUTS):
        acc = tl.zeros((BLOCK,), tl.float32)
        for split in tl.static_range(SPLITS):
            acc += tl.load(partials + (split * rows + row) * BLOCK_N + side + j, j < OUTPUTS, 0.0).to(tl.float32)
        if bias is not None:
            acc += tl.load(bias + side + j, j < OUTPUTS, 0.0).to(tl.float32)
        sums += (acc,)
    result = gate_times_up(sums[0], sums[1], ACTIVATION) if ACTIVATION else sums[0]
    tl.store(out + row * stride + j, result, j < OUTPUTS)


def finish_into(out: Tensor, partials: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    rows, outputs = out.shape
    block = 1024 if partials.shape[0] == 1 else 512
    args = partials, bias, out, out.stride(0), outputs, activation.value, partials.shape[0], block
    launch(_finish, (rows, cdiv(outputs, block)), *args)
    return out


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, activation: Activation) -> Tensor:
    if not weight.is_contiguous():
        raise ValueError("the weight of a matmul must be contiguous")
    x = x.contiguous()
    rows, outputs = out.shape
    channels, columns = weight.shape
    is_slow_alone = columns == SLOW_ROW_COLUMNS and channels > 2 * columns and x.element_size() == 2
    block = 1 if rows == 1 and not is_slow_alone else max(power_of_two(rows), 16)
    tiles = _tiles(block, weight)
    grid = (cdiv(channels, tiles.channels), tiles.splits)
    options = {"BLOCK_N": tiles.channels, "BLOCK_K": tiles.step, "num_warps": tiles.warps, "num_stages": tiles.stages}
    if block == 1:
        launch(_one_row, grid, x, weight, bias, out, outputs, columns, activation.value, tiles.early, **options)
    elif tiles.splits == 1:
        sizes = rows, outputs, columns, out.stride(0)
        launch(_few_rows, grid, x, weight, bias, out, *sizes, activation.value, block, **options)
    else:
        partials = x.new_empty(tiles.splits, rows, channels, dtype=torch.float32)
        launch(_few_rows, grid, x, weight, None, partials, rows, channels, columns, channels, 0, block, **options)
        finish_into(out, partials, bias, activation)
    return out


def try_on_hopper(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, activation: Activation) -> bool:
    if not stream_boxes.takes(x, weight, out):
        return False
    if tiles := stream_boxes.tiles_for(len(x), *weight.shape, bool(activation), gpu_info(x.device).num_sms):
        stream_boxes.stream_boxes(x, weight, None if bias is None else bias.contiguous(), out, activation, tiles)
    return tiles is not None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        out = x.new_empty(x.shape[0], weight.shape[0])
    if try_on_hopper(x, weight, bias, out, Activation.NONE):
        return out
    if 0 < x.shape[0] <= MAX_ROWS:
        return _multiply(x, weight, bias, out, Activation.NONE)
    return cublas(x, weight, bias, out)


def cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, groups: int = 1) -> Tensor:
    if groups == 1 and out.dtype == x.dtype:
        return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    left, target = (tensor.unflatten(1, (groups, -1)).transpose(0, 1) for tensor in (x, out))
    right = weight.unflatten(0, (groups, -1)).mT
    if out.dtype == x.dtype:
        torch.bmm(left, right, out=target)
    elif x.is_cuda:
        torch.bmm(left, right, out_dtype=out.dtype, out=target)
    else:  # Only CUDA has `out_dtype`.
        target.copy_(left.float() @ right.float())
    return out if bias is None else out.add_(bias)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    if x.dtype == residual.dtype:
        residual.addmm_(x, weight.T)
    elif not x.is_meta:  # There, PyTorch 2.11 and earlier refuse `out_dtype`.
        torch.addmm(residual, x, weight.T, out_dtype=residual.dtype, out=residual)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0] // 2)
    if try_on_hopper(x, weight, bias, out, activation):
        return out
    if 0 < x.shape[0] <= MAX_ROWS:
        return _multiply(x, weight, bias, out, activation)
    return finish_into(out, torch.mm(x, weight.T)[None], bias, activation)
