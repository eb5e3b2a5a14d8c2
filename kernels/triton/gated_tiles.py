"""A long prefill's gated product on Hopper. The gate is applied in registers, which saves cuBLAS's round trip."""

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from enfilade.kernels.triton import products
from enfilade.kernels.triton.launching import await_inputs, card, cdiv, kernel, launch

ROWS, OUTPUTS, STEP = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
"""A tile, and the columns that it reads at a time."""
BAND = tl.constexpr(16)
"""Tiles go down this many tiles of rows before they move to the next outputs, so that those rows stay in L2."""
LEAST_WAVES = 4
"""With fewer, the last would leave too much of the card idle."""
MOST_COLUMNS = 2560
"""A wider product has less to save for each multiplication, and is left to cuBLAS."""


@kernel("columns")
def _gated_tiles(
    _: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor,
    columns: tl.tensor, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each multiprocessor takes tile after tile. The descriptors pad reads and clip writes."""
    await_inputs(PDL)
    for tile in tl.range(tl.program_id(0), row_tiles * output_tiles, tl.num_programs(0), flatten=True):
        top, place = tile // (output_tiles * BAND) * BAND, tile % (output_tiles * BAND)
        height = tl.minimum(row_tiles - top, BAND)
        row, output = (top + place % height) * ROWS, place // height * OUTPUTS
        sums = tl.zeros((ROWS, 2 * OUTPUTS), tl.float32)
        for step in range(tl.cdiv(columns, STEP)):
            both = weight.load([0, output, step * STEP]).reshape(2 * OUTPUTS, STEP)
            sums = tl.dot(x.load([row, step * STEP]), both.T, sums)
        gate, up = sums.reshape(ROWS, 2, OUTPUTS).permute(0, 2, 1).split()
        out.store([row, output], tl.fdiv(gate * up, 1 + tl.exp(-gate)).to(out.dtype))


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and _suits(x, weight):
        return gated_tiles(x, weight, x.new_empty(len(x), len(weight) // 2))
    return products.gated_linear(x, weight, bias)


def _suits(x: Tensor, weight: Tensor) -> bool:
    device, tiles = card(x.device), len(x) // ROWS.value * (len(weight) // (2 * OUTPUTS.value))
    if len(x) < 1024 or x.shape[1] > MOST_COLUMNS or tiles < LEAST_WAVES * device.processors or not device.pdl:
        return False
    if x.is_cuda and torch.cuda.get_device_capability(x.device) != (9, 0):
        return False
    aligned = weight.shape[1] % 16 == len(weight) % 16 == x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    return aligned and x.element_size() == 2 and x.is_contiguous() and weight.is_contiguous()


def gated_tiles(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    (rows, outputs), columns = out.shape, weight.shape[1]
    parts = (
        TensorDescriptor.from_tensor(x, [ROWS.value, STEP.value]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, columns), [2, OUTPUTS.value, STEP.value]),
        TensorDescriptor.from_tensor(out, [ROWS.value, OUTPUTS.value]),
    )
    tiles = cdiv(rows, ROWS.value), cdiv(outputs, OUTPUTS.value)
    grid = (min(card(x.device).processors, tiles[0] * tiles[1]),)
    launch(_gated_tiles, grid, out, *parts, *tiles, columns, num_warps=8, num_stages=4)
    return out
