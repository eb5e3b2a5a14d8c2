"""Activations rounded to e4m3, for the FP8 tensor cores of Ada and Hopper."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Matrix, Stack, rounds_activations
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two


class Inputs(NamedTuple):
    """A matmul's activations, as they are or in FP8."""

    values: Tensor
    """[rows, columns]. In FP8, each 16 columns are in the order of a run of `Packed.codes`."""
    scales: Tensor | None = None
    """float32 [rows, parts]"""
    step: int | None = None
    """The columns that a matmul must take at a time, so that each FP8 dot has one of the weight's scales."""


@triton.jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    """For Ada, Triton 3.6's own conversion would round to float16 first."""
    assembly: tl.constexpr = (
        "{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
        "mov.b32 $0, {a, b};}"
    )
    return tl.inline_asm_elementwise(assembly, "=r,f,f,f,f", [values], tl.int8, True, 4).to(tl.float8e4nv, bitcast=True)


@kernel("x", "out", "stride")
def _round_to_fp8(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row of one part. A thread holds whole runs, so that it reorders them in its registers."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = token * tl.num_programs(1) + part
    runs = tl.arange(0, BLOCK // 16)[:, None] * 16
    source = x + token * stride + part * COLUMNS + runs + tl.arange(0, 8)[None, :]
    await_inputs(PDL)
    blocks: tl.tuple = ()
    largest = tl.zeros((BLOCK // 16, 16), x.dtype.element_ty)
    for first in tl.static_range(0, COLUMNS, BLOCK):
        inside = first + runs < COLUMNS
        halves = tl.join(tl.load(source + first, inside, 0.0), tl.load(source + first + 8, inside, 0.0))
        blocks += (tl.reshape(halves, (BLOCK // 16, 16)),)
        largest = tl.maximum(largest, tl.abs(blocks[first // BLOCK]))
    scale = tl.maximum(tl.max(largest).to(tl.float32), 1e-30) * (1 / 448)
    tl.store(scales + row, scale)
    target = out + row * COLUMNS + runs + tl.arange(0, 16)[None, :]
    for first in tl.static_range(0, COLUMNS, BLOCK):
        rounded = _to_e4m3(blocks[first // BLOCK].to(tl.float32) * tl.div_rn(1.0, scale))
        tl.store(target + first, rounded, first + runs < COLUMNS)


def inputs_for(x: Tensor, weight: Matrix | Stack, rows: int) -> Inputs:
    """x as a matmul of `rows` rows with this weight takes it. x may hold several parts, each as wide as the weight."""
    if isinstance(weight, Tensor) or not rounds_activations(weight, rows):
        return Inputs(x)
    columns = weight.shape[-1]
    parts = x.shape[1] // columns
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), parts, dtype=torch.float32)
    warps = min(power_of_two(cdiv(columns, 1536)), 8)
    launch(_round_to_fp8, (len(x), parts), x, values, scales, x.stride(0), columns, 512 * warps, num_warps=warps)
    return Inputs(values, scales, None if weight.scales is None else min(weight.group, 128))
