"""Random quantised weights. As with 16-bit dummy weights, a matrix roughly keeps the size of its input."""

import math
from functools import partial

import torch
from torch import Generator, Tensor

from enfilade.kernels.formats import Layout
from enfilade.runtime.loader.formats.base import PER_CHANNEL, SCALE_TYPES, Format, Stored
from enfilade.runtime.loader.formats.declared import Scheme
from enfilade.runtime.loader.formats.eight_bit import powers_of_two

_DEVIATIONS = {Layout.FP8: 64, Layout.INT8: 40, Layout.INT4: 2.5, Layout.MXFP4: 3, Layout.NVFP4: 3}
"""Of the codes' values. Those of e2m1 are drawn evenly."""
_NVFP4_SCALE = 256
"""Writers choose the global scale so that the groups' scales come near e4m3's largest value."""


def dummy_format(scheme: Scheme, inputs: int) -> Format:
    layout, block = scheme.layout, scheme.block
    scale = 1 / (_DEVIATIONS[layout] * math.sqrt(inputs))
    if layout in (Layout.MXFP4, Layout.NVFP4):
        codes = Stored("weight", "U8", per_word=(1, 2), draw=partial(_bytes_between, 0, 255))
    else:
        codes = Stored("weight", "U8", draw=partial(_normal_codes, layout))

    def floats(suffix: str, dtype: str, block: tuple[int, int], mean: float) -> Stored:
        return Stored(suffix, dtype, block, draw=partial(_around, mean, SCALE_TYPES.get(dtype, torch.float8_e4m3fn)))

    if block is None:
        return Format(layout, codes, row_scales=floats("weight_scale", "F32", PER_CHANNEL, scale))
    if layout is Layout.NVFP4:
        global_scale = floats("weight_scale_2", "F32", PER_CHANNEL, scale / _NVFP4_SCALE)
        return Format(layout, codes, floats("weight_scale", "F8_E4M3", block, _NVFP4_SCALE), row_scales=global_scale)
    if scheme.scale_type == "F8_E8M0":
        exponent = 127 + round(math.log2(scale))
        scales = Stored("scale", "F8_E8M0", block, draw=partial(_bytes_between, exponent - 1, exponent))
        return Format(layout, codes, scales if layout is Layout.MXFP4 else scales._replace(decode=powers_of_two))
    middle = 2 ** (layout.bits - 1)
    zeros = Stored("weight_zero_point", "U8", block, draw=partial(_bytes_between, middle - 1, middle + 1))
    scales = floats("weight_scale", scheme.scale_type, block, scale)
    return Format(layout, codes, scales, zeros if scheme.has_zeros else None)


def _bytes_between(low: int, high: int, shape: tuple[int, ...], generator: Generator) -> Tensor:
    return torch.randint(low, high + 1, shape, dtype=torch.uint8, generator=generator, device=generator.device)


def _around(mean: float, dtype: torch.dtype, shape: tuple[int, ...], generator: Generator) -> Tensor:
    return torch.empty(shape, device=generator.device).uniform_(0.75 * mean, 1.25 * mean, generator=generator).to(dtype)


def _normal_codes(layout: Layout, shape: tuple[int, ...], generator: Generator) -> Tensor:
    # On a GPU 16 bits halve the memory that a large head takes meanwhile. The CPU draws float32 faster.
    dtype = torch.float16 if generator.device.type == "cuda" else torch.float32
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    if layout is Layout.FP8:
        return values.normal_(0, _DEVIATIONS[layout], generator=generator).clamp_(-448, 448).to(torch.float8_e4m3fn)
    values.normal_(2 ** (layout.bits - 1) + 0.5, _DEVIATIONS[layout], generator=generator)  # The cast rounds down.
    return values.clamp_(0, 2**layout.bits - 1).to(torch.uint8)
