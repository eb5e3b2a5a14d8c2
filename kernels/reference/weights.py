"""To and from the packed weights of `kernels/formats.py`."""

import torch
from torch import Tensor

from enfilade.kernels.formats import Layout, Matrix, Packed, Stack, rounds_activations
from enfilade.kernels.reference.packing import E2M1, E4M3, E8M0, look_up

E4M3_MAX = 448.0


def pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """`Packed.codes`, from uint8 [..., inputs] with one code in each byte."""
    eights = _reinterpret(codes, torch.int64)  # Moving eight codes at once is five times as fast on a CPU.
    if layout.bits == 4:
        eights = eights[0::2] | eights[1::2] << 4
    words = _reinterpret(eights[1::2], torch.uint8).short() << 8
    words |= _reinterpret(eights[0::2], torch.uint8)
    return words.view(torch.uint8).view(*codes.shape[:-1], codes.shape[-1] * layout.bits // 8)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat copy of its bytes, as another type."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)


def unpack_codes(packed: Tensor, layout: Layout) -> Tensor:
    """The inverse of `pack_codes`."""
    fields = packed.unflatten(-1, (-1, 8, 2)).transpose(-1, -2)
    if layout.bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-2).flatten(-3, -2)
    return fields.flatten(-3)


def dequantize(weight: Matrix | Stack) -> Tensor:
    """A weight's values in float32."""
    if isinstance(weight, Tensor):
        return weight.float()
    layout, inputs = weight.layout, weight.shape[-1]

    def for_each_code(grid: Tensor) -> Tensor:
        by_row = grid.repeat_interleave(weight.block_rows, -2)
        return by_row.repeat_interleave(min(weight.group, inputs), -1)[..., :inputs]

    codes = unpack_codes(weight.codes, layout)
    if layout in (Layout.INT4, Layout.INT8):
        values = codes.float() - (2 ** (layout.bits - 1) if weight.zeros is None else for_each_code(weight.zeros))
    else:
        values = look_up(E4M3 if layout is Layout.FP8 else E2M1, codes)
    if weight.scales is not None:
        values *= for_each_code(scale_values(weight.scales, layout))
    if weight.row_scales is not None:
        values *= weight.row_scales[..., None]
    return values


def values_of(weight: Matrix) -> Tensor:
    """A packed weight's values in float32, or a plain weight as it is."""
    return weight if isinstance(weight, Tensor) else dequantize(weight)


def scale_values(scales: Tensor, layout: Layout) -> Tensor:
    """`Packed.scales` in float32."""
    if layout in (Layout.MXFP4, Layout.NVFP4):
        return look_up(E8M0 if layout is Layout.MXFP4 else E4M3, scales)
    return scales.float()


def matrix_of(stack: Stack, index: int) -> Matrix:
    if isinstance(stack, Tensor):
        return stack[index]
    return Packed._make(field[index] if isinstance(field, Tensor) else field for field in stack)


def activations_for(x: Tensor, weight: Matrix | Stack, rows: int) -> Tensor:
    """x in float32, rounded as a matmul of `rows` rows with this weight takes it."""
    x = x.float()
    if not rounds_activations(weight, rows):
        return x
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) * (1 / E4M3_MAX)
    return (x * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales
