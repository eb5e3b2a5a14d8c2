"""A prefill's FP8 matmul on Hopper: PyTorch's where it can, or else one that applies block scales and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from enfilade.kernels.formats import Packed
from enfilade.kernels.layouts import Activation
from enfilade.kernels.triton.fp8_inputs import Inputs
from enfilade.kernels.triton.gated_tiles import on_hopper, tile_at
from enfilade.kernels.triton.gating import gate_times_up
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch
from enfilade.kernels.triton.tiling import Tile
from enfilade.kernels.triton.unpacking import Weight, operand

MIN_ROWS = 129


@triton.jit
def _finish_half(acc: tl.tensor, channels: tl.tensor, w: Weight, bias: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    channels = (tl.minimum(channels, CHANNELS - 1) if CHANNELS % (2 * acc.shape[1]) else channels)[None, :]
    if w.row_scales is not None:
        acc *= tl.load(w.row_scales + channels)
    if bias is not None:
        acc += tl.load(bias + channels).to(tl.float32)
    return acc


@kernel("w")
def _fp8_tiles(
    input_scales: tl.tensor, x: tl.tensor, codes: tl.tensor, out: tl.tensor, w: Weight, bias: tl.tensor,
    rows: tl.tensor, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent kernel. A tile has two halves: gates and their up projections, or else neighbouring channels."""
    HALF: tl.constexpr = BLOCK_N // 2
    APART: tl.constexpr = CHANNELS // 2 if ACTIVATION else HALF
    OUTPUT_TILES: tl.constexpr = (CHANNELS - 1) // BLOCK_N + 1
    row_tiles = tl.cdiv(rows, BLOCK_M)
    await_inputs(PDL)
    for tile in tl.range(tl.program_id(0), row_tiles * OUTPUT_TILES, tl.num_programs(0), flatten=True):
        row_tile, output_tile = tile_at(tile, row_tiles, OUTPUT_TILES)
        row, first = row_tile * BLOCK_M, output_tile * (HALF if ACTIVATION else BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range((w.COLUMNS - 1) // BLOCK_K + 1):
            inputs = x.load([row, step * BLOCK_K])
            if ACTIVATION:
                weights = codes.load([0, first, step * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            else:
                weights = codes.load([first, step * BLOCK_K])
            if w.scales is None:
                acc = tl.dot(inputs, weights.T, acc)
            else:  # Each half lies within one block of scales.
                low = tl.load(w.scales + first // w.BLOCK_ROWS * w.GROUPS + step * BLOCK_K // w.GROUP)
                second = tl.minimum(first + APART, CHANNELS - 1)
                high = tl.load(w.scales + second // w.BLOCK_ROWS * w.GROUPS + step * BLOCK_K // w.GROUP)
                factors = tl.where(tl.arange(0, BLOCK_N)[None, :] < HALF, low, high).to(tl.float32)
                acc += tl.dot(inputs, weights.T) * factors
        acc *= tl.load(input_scales + tl.minimum(row + tl.arange(0, BLOCK_M), rows - 1))[:, None]
        left, right = acc.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
        left = _finish_half(left, first + tl.arange(0, HALF), w, bias, CHANNELS)
        right = _finish_half(right, first + APART + tl.arange(0, HALF), w, bias, CHANNELS)
        if ACTIVATION:
            out.store([row, first], gate_times_up(left, right, ACTIVATION).to(out.dtype))
        else:
            out.store([row, first], left.to(out.dtype))
            out.store([row, first + HALF], right.to(out.dtype))


def _tile(weight: Packed) -> Tile:
    return Tile(256, 128, 8, 4) if weight.scales is None else Tile(128, 128, 8, 5)  # Block scales need a second sum.


def try_on_hopper(inputs: Inputs, weight: Packed, bias: Tensor | None, out: Tensor, activation: Activation) -> bool:
    """Fill `out`, if this is a matmul of FP8 activations that the kernels here suit."""
    rows, outputs = out.shape
    is_aligned = (out.data_ptr() | 2 * out.stride(0)) % 16 == 0 and out.element_size() == 2
    if inputs.scales is None or rows < MIN_ROWS or not is_aligned or not on_hopper(out.device):
        return False
    scales = weight.row_scales if weight.scales is None else None
    if scales is not None and not activation and out.is_contiguous() and (scales.data_ptr() | outputs) % 16 == 0:
        codes = weight.codes.view(torch.float8_e4m3fn).T
        torch._scaled_mm(
            inputs.values, codes, inputs.scales, scales[None], bias, out_dtype=out.dtype, use_fast_accum=True, out=out
        )
        return True
    tile = _tile(weight)
    half = tile.channels // 2
    halves_share_scales = weight.scales is None or weight.block_rows % half == outputs % half == 0
    tiles = cdiv(rows, tile.rows) * cdiv(weight.shape[0], tile.channels)
    if not halves_share_scales or 2 * tiles < gpu_info(out.device).num_sms:
        return False
    _launch_tiles(inputs, weight, bias, out, activation, tile, tiles)
    return True


def _launch_tiles(
    inputs: Inputs, weight: Packed, bias: Tensor | None, out: Tensor, activation: Activation, tile: Tile, tiles: int
) -> None:
    channels, columns = weight.shape
    half, step = tile.channels // 2, inputs.step or tile.step
    codes = weight.codes.view(torch.float8_e4m3fn)
    descriptors = (
        TensorDescriptor.from_tensor(inputs.values, [tile.rows, step]),
        TensorDescriptor.from_tensor(codes.view(2, -1, columns), [2, half, step])
        if activation
        else TensorDescriptor.from_tensor(codes, [tile.channels, step]),
        TensorDescriptor.from_tensor(out, [tile.rows, half]),
    )
    launch(
        _fp8_tiles, (min(gpu_info(out.device).num_sms, tiles),), inputs.scales, *descriptors, operand(weight), bias,
        len(out), channels, activation.value, tile.channels, tile.rows, step, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
