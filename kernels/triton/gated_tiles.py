"""A long prefill's gated matmul on Hopper. The gate is applied in registers, which saves cuBLAS's round trip."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from enfilade.kernels.layouts import Activation
from enfilade.kernels.triton import matmul
from enfilade.kernels.triton.gating import gate_times_up
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch

BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
"""A tile, and the columns that it reads at a time."""
GROUP_M = tl.constexpr(16)
"""Tiles go down this many tiles of rows before they move to the next outputs, so that those rows stay in L2."""
MIN_WAVES = 4
"""With fewer waves of tiles, the last wave would leave too much of the GPU idle."""
MAX_COLUMNS = 2560
"""With a larger K the saved round trip counts for less, so cuBLAS takes the matmul."""


@triton.jit
def tile_at(tile: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which tile of rows and which of outputs a persistent kernel takes as its number `tile`."""
    first_row_tile, in_group = tile // (output_tiles * GROUP_M) * GROUP_M, tile % (output_tiles * GROUP_M)
    height = tl.minimum(row_tiles - first_row_tile, GROUP_M)
    return first_row_tile + in_group % height, in_group // height


@kernel("columns")
def _gated_tiles(
    _: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor,
    columns: tl.tensor, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent kernel, with one program for each SM. The descriptors pad reads and clip writes.

    With no `ACTIVATION` both halves of the outputs are stored, and each must be whole tiles.
    """
    await_inputs(PDL)
    for tile in tl.range(tl.program_id(0), row_tiles * output_tiles, tl.num_programs(0), flatten=True):
        row_tile, output_tile = tile_at(tile, row_tiles, output_tiles)
        row, output = row_tile * BLOCK_M, output_tile * BLOCK_N
        acc = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for step in range(tl.cdiv(columns, BLOCK_K)):
            both = weight.load([0, output, step * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(x.load([row, step * BLOCK_K]), both.T, acc)
        gate, up = acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        if ACTIVATION:
            out.store([row, output], gate_times_up(gate, up, ACTIVATION).to(out.dtype))
        else:
            out.store([row, output], gate.to(out.dtype))
            out.store([row, output + output_tiles * BLOCK_N], up.to(out.dtype))


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    if bias is None and _suits(x, weight):
        return gated_tiles(x, weight, x.new_empty(len(x), len(weight) // 2), activation)
    return matmul.gated_linear(x, weight, bias, activation)


def on_hopper(device: torch.device) -> bool:
    return gpu_info(device).pdl and (device.type != "cuda" or torch.cuda.get_device_capability(device) == (9, 0))


def _suits(x: Tensor, weight: Tensor) -> bool:
    tiles = len(x) // BLOCK_M.value * (len(weight) // (2 * BLOCK_N.value))
    too_few_tiles = tiles < MIN_WAVES * gpu_info(x.device).num_sms
    return len(x) >= 1024 and x.shape[1] <= MAX_COLUMNS and not too_few_tiles and tma_reads(x, weight)


def tma_reads(x: Tensor, weight: Tensor) -> bool:
    """Whether Hopper's tensor memory accelerator can load the tiles of both operands."""
    aligned = weight.shape[1] % 16 == len(weight) % 16 == x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    return on_hopper(x.device) and aligned and x.element_size() == 2 and x.is_contiguous() and weight.is_contiguous()


def gated_tiles(x: Tensor, weight: Tensor, out: Tensor, activation: Activation) -> Tensor:
    rows, columns = x.shape
    outputs = len(weight) // 2
    descriptors = (
        TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, columns), [2, BLOCK_N.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(out, [BLOCK_M.value, BLOCK_N.value]),
    )
    tiles = cdiv(rows, BLOCK_M.value), cdiv(outputs, BLOCK_N.value)
    grid = (min(gpu_info(x.device).num_sms, tiles[0] * tiles[1]),)
    launch(_gated_tiles, grid, out, *descriptors, *tiles, columns, activation.value, num_warps=8, num_stages=4)
    return out
