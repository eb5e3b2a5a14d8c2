"""A weight as the arguments that `WEIGHT_PARAMETERS` in `weights.cuh` declares."""

from typing import Any

import torch

from enfilade.kernels.formats import Layout, Matrix, Stack
from enfilade.kernels.triton.unpacking import as_packed

_SCALE_TYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def arguments(weight: Matrix | Stack | None) -> tuple[Any, ...]:
    if weight is None:
        return None, None, None, None, 0, 0, 0
    packed = as_packed(weight)
    if packed.layout is Layout.PLAIN and packed.codes.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels multiply float16, not {packed.codes.dtype}")
    scale_type = 0 if packed.scales is None else _SCALE_TYPES.get(packed.scales.dtype, 0)
    group_bits, block_bits = max(packed.group, 1).bit_length() - 1, packed.block_rows.bit_length() - 1
    return packed.codes, packed.scales, packed.zeros, packed.row_scales, group_bits, block_bits, scale_type
