"""Random weights of every layout, for checking and timing kernels. They keep the size of their inputs."""

from typing import NamedTuple

import torch

from enfilade.kernels.formats import FP4_GROUP, NVFP4_GROUP, Layout, Packed, Stack


class Scheme(NamedTuple):
    """A layout, and which of its optional tensors a weight has."""

    layout: Layout
    group: int = 0
    block_rows: int = 1
    scale_dtype: torch.dtype = torch.bfloat16
    zeros: bool = False
    row_scales: bool = False


SCHEMES = {
    "plain": Scheme(Layout.PLAIN),
    "fp8": Scheme(Layout.FP8, row_scales=True),
    "fp8-block": Scheme(Layout.FP8, 128, block_rows=128),
    "fp8-fine": Scheme(Layout.FP8, 32, block_rows=4, scale_dtype=torch.float32),
    "int8": Scheme(Layout.INT8, row_scales=True),
    "int8-zeros": Scheme(Layout.INT8, 64, scale_dtype=torch.float16, zeros=True),
    "int4": Scheme(Layout.INT4, 128),
    "int4-zeros": Scheme(Layout.INT4, 32, scale_dtype=torch.float16, zeros=True),
    "mxfp4": Scheme(Layout.MXFP4, FP4_GROUP),
    "nvfp4": Scheme(Layout.NVFP4, NVFP4_GROUP, row_scales=True),
}
_DEVIATIONS = {Layout.FP8: 64, Layout.INT8: 74, Layout.INT4: 4.6, Layout.MXFP4: 2.9, Layout.NVFP4: 2.9}


def random_weight(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Stack:
    """A matrix or a stack. Only a plain one has `dtype`."""
    *stack, outputs, inputs = shape
    layout = scheme.layout
    if layout is Layout.PLAIN:
        return torch.randn(shape, dtype=dtype, device=device).mul_(inputs**-0.5)

    def random_bytes(low: int, high: int, *size: int) -> torch.Tensor:
        return torch.randint(low, high, (*stack, *size), dtype=torch.uint8, device=device)

    def around(middle: float, *size: int) -> torch.Tensor:
        return torch.rand(*stack, *size, device=device).add_(0.5).mul_(middle)

    if layout is Layout.FP8:
        values = torch.randn(shape, dtype=torch.float16, device=device).mul_(64).clamp_(-448, 448)
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = random_bytes(0, 256, outputs, inputs * layout.bits // 8)
    factor = inputs**-0.5 / _DEVIATIONS[layout]
    if not scheme.group:
        return Packed(layout, codes, row_scales=around(factor, outputs))

    grid = outputs // scheme.block_rows, -(-inputs // scheme.group)
    if layout is Layout.NVFP4:
        scales = around(64, *grid).to(torch.float8_e4m3fn).view(torch.uint8)
        return Packed(layout, codes, scales, scheme.group, row_scales=around(factor / 64, outputs))
    if layout is Layout.MXFP4:
        middle = 126 - inputs.bit_length() // 2
        scales = random_bytes(middle - 1, middle + 2, *grid)
    else:
        scales = around(factor, *grid).to(scheme.scale_dtype)
    zeros = random_bytes(0, 2**layout.bits, *grid) if scheme.zeros else None
    return Packed(layout, codes, scales, scheme.group, zeros, around(1, outputs) if scheme.row_scales else None)
