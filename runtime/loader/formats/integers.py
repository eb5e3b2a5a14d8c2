"""Integers of 4 or 8 bits in int32 words, with a scale and a zero point for each group of inputs.

AWQ, GPTQ and compressed-tensors differ in the axis along which they pack. AutoRound writes one of the first two.
"""

from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.base import SCALE_TYPES, Format, Found, Stored, ceil_div, unpack_fields

_TRANSPOSED = 1, 0
_MIDDLE = {Layout.INT4: 0x88, Layout.INT8: 0x80}
"""A byte of the zero points of symmetric weights."""
_ONES = {Layout.INT4: 0x11, Layout.INT8: 0x01}


def read_awq(found: Found) -> Format:
    scales = _transposed_scales(found)
    codes = Stored("qweight", "I32", per_word=(8, 1), axes=_TRANSPOSED, decode=_in_awq_order)
    zeros = codes._replace(suffix="qzeros", block=scales.block)
    return Format(Layout.INT4, codes, scales, zeros, default_zeros=(_MIDDLE[Layout.INT4],))


def read_gptq(found: Found, version: int) -> Format:
    layout, scales = _layout(found, "qweight", dim=0), _transposed_scales(found)
    fields = 32 // layout.bits
    codes = Stored("qweight", "I32", per_word=(1, fields), axes=_TRANSPOSED)
    zeros = Stored("qzeros", "I32", scales.block, (fields, 1), _TRANSPOSED)
    if version == 1:
        zeros = zeros._replace(decode=_add_ones)
    middles = {1: _MIDDLE[layout] - _ONES[layout], 2: _MIDDLE[layout]}
    # Some published files name the wrong version. That goes unnoticed in engines that skip symmetric zero points.
    defaults = tuple(middles.values()) if found.is_symmetric else (middles[version],)
    return Format(layout, codes, scales, zeros, default_zeros=defaults)


def read_pack_quantized(found: Found) -> Format:
    layout, dtype = _layout(found, "weight_packed", dim=1), found.dtype("weight_scale", list(SCALE_TYPES))
    fields, grid = 32 // layout.bits, found.headers["weight_scale"].shape
    codes = Stored("weight_packed", "I32", per_word=(1, fields))
    if grid in ((), (1,)):
        scales = found.scalar("weight_scale")
    else:
        scales = Stored("weight_scale", dtype, found.block("weight_scale", grid))
    if "weight_zero_point" not in found.headers:
        return Format(layout, codes, scales)
    zeros = Stored("weight_zero_point", "I32", scales.block, (fields, 1))
    return Format(layout, codes, scales, zeros, default_zeros=(_MIDDLE[layout],))


def _layout(found: Found, suffix: str, dim: int) -> Layout:
    """The width of a code follows from how many words hold a row's inputs, which are along `dim`."""
    shape = found.headers[suffix].shape
    for layout in (Layout.INT4, Layout.INT8):
        if len(shape) == 2 and shape[dim] == ceil_div(found.shape[1] * layout.bits, 32):
            return layout
    raise ConfigError(
        f"{found.name}.{suffix} has the shape {list(shape)}, which holds neither 4 nor 8 bits for each weight of "
        f"{list(found.shape)}; other bit widths are not supported"
    )


def _transposed_scales(found: Found) -> Stored:
    dtype = found.dtype("scales", list(SCALE_TYPES))
    return Stored("scales", dtype, found.block("scales", found.headers["scales"].shape[::-1]), axes=_TRANSPOSED)


def _in_awq_order(words: Tensor, stored: Stored) -> Tensor:
    """A word holds its four even outputs, and then its four odd ones."""
    return unpack_fields(words, stored).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1, 3)


def _add_ones(words: Tensor, stored: Stored) -> Tensor:
    """GPTQ's first version subtracts 1 from every field at once, so a zero point of 0 borrows from its neighbour."""
    return unpack_fields(words + (0x11111111 if stored.per_word[0] == 8 else 0x01010101), stored)
