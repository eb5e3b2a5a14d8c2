"""FP8 and int8: one code a byte in `NAME.weight`, and a scale for each block, for each channel or for the tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.kernels.reference.packing import E8M0, look_up
from enfilade.kernels.reference.weights import E4M3_MAX
from enfilade.runtime.loader.formats.base import PER_CHANNEL, SCALE_TYPES, WHOLE, Format, Found, Grid, Stored

SCALE_SUFFIXES = "weight_scale", "weight_scale_inv", "scale"
"""A weight is its code times the scale under each of these names. The last is DeepSeek-V4's."""
POWERS_OF_TWO = "F8_E8M0", "U8"


def read_eight_bit(found: Found, suffix: str) -> Format:
    """`suffix` is that of the scales."""
    if found.dtype("weight", ("F8_E4M3", "I8")) == "I8":
        layout, codes = Layout.INT8, Stored("weight", "I8", decode=add_offset)
    else:
        layout, codes = Layout.FP8, Stored("weight", "F8_E4M3")
    scales = _scales(found, suffix)
    if layout is Layout.INT8 and "weight_zero_point" in found.headers:
        zeros = scales._replace(suffix="weight_zero_point", dtype="I8", decode=add_offset)
        return Format(layout, codes, scales, zeros, default_zeros=(0,))
    if scales.block[1] == WHOLE:
        return Format(layout, codes, row_scales=scales)
    return Format(layout, codes, scales)


def _scales(found: Found, suffix: str) -> Stored:
    dtype, shape = found.dtype(suffix, (*SCALE_TYPES, *POWERS_OF_TWO)), found.headers[suffix].shape
    if shape in ((), (1,)) and dtype in SCALE_TYPES:
        return found.scalar(suffix)
    if len(shape) == 1:
        scales = Stored(suffix, dtype, PER_CHANNEL, axes=(0,))
    elif len(shape) == 4:  # ModelOpt's blocks.
        scales = Stored(suffix, dtype, found.block(suffix, shape[::2]), axes=(0, None, 1, None))
    else:
        scales = Stored(suffix, dtype, found.block(suffix, shape))
    return scales._replace(decode=powers_of_two) if dtype in POWERS_OF_TWO else scales


def add_offset(signed: Tensor, stored: Stored) -> Tensor:
    """From two's complement to the value plus 128."""
    return signed ^ 0x80


def powers_of_two(exponents: Tensor, stored: Stored) -> Tensor:
    return look_up(E8M0, exponents)


@dataclass(frozen=True, eq=False)
class QuantizeToFp8(Format):
    """Rounds 16-bit weights as they load. A row's scale comes from all of the row, so it is the same at any TP."""

    @property
    def has_row_scales(self) -> bool:
        return True

    def columns_read(self, columns: range, inputs: int) -> range:
        return range(inputs)

    def convert(self, grids: dict[str, Grid]) -> dict[str, Grid]:
        rows = grids["codes"]
        values = rows.values.float()
        scales = values.abs().amax(2, keepdim=True).clamp(min=1e-30) / E4M3_MAX
        codes = (values / scales).to(torch.float8_e4m3fn).view(torch.uint8)
        return {"codes": rows._replace(values=codes), "row_scales": Grid(scales, PER_CHANNEL, rows.first)}
