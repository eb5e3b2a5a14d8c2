"""Activations rounded to e4m3, for the FP8 tensor cores of Ada and Hopper."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Matrix, Stack, activation_group
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two


class Inputs(NamedTuple):
    """A matmul's activations, as they are or in FP8."""

    values: Tensor
    """[rows, columns]. In FP8, each 16 columns are in the order of a run of `Packed.codes`."""
    scales: Tensor | None = None
    """float32 [rows, groups]"""
    step: int | None = None
    """The columns of a group, if the weight has block scales. A matmul then takes that many at a time."""


@kernel("x", "out", "stride")
def _round_to_fp8(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row of one part. A thread holds whole runs, so that it reorders them in its registers."""
    GROUPS: tl.constexpr = (COLUMNS - 1) // GROUP + 1
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = token * tl.num_programs(1) + part
    runs = tl.arange(0, BLOCK // 16)[:, None] * 16
    source = x + token * stride + part * COLUMNS + runs + tl.arange(0, 8)[None, :]
    await_inputs(PDL)
    values = tl.join(tl.load(source, runs < COLUMNS, 0.0), tl.load(source + 8, runs < COLUMNS, 0.0))
    values = tl.reshape(values, (BLOCK // GROUP, GROUP)).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448.0
    groups = tl.arange(0, BLOCK // GROUP)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)
    rounded = tl.reshape((values * (1.0 / scale)[:, None]).to(tl.float8e4nv), (BLOCK // 16, 16))
    tl.store(out + row * COLUMNS + runs + tl.arange(0, 16)[None, :], rounded, runs < COLUMNS)


def inputs_for(x: Tensor, weight: Matrix | Stack, rows: int) -> Inputs:
    """x as a matmul of `rows` rows with this weight takes it. x may hold several parts, each as wide as the weight."""
    if not (group := activation_group(weight, rows)):
        return Inputs(x)
    assert not isinstance(weight, Tensor)
    columns = weight.shape[-1]
    parts = x.shape[1] // columns
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), parts * cdiv(columns, group), dtype=torch.float32)
    block = max(power_of_two(columns), power_of_two(group))
    sizes = columns, power_of_two(group), block
    launch(_round_to_fp8, (len(x), parts), x, values, scales, x.stride(0), *sizes, num_warps=min(cdiv(block, 1024), 16))
    return Inputs(values, scales, None if weight.scales is None else group)
