"""A weight as the arguments that `WEIGHT_PARAMETERS` in `packed.cuh` declares."""

from typing import Any

import torch

from enfilade.kernels.formats import Matrix, Packed, Stack, as_packed

_SCALE_TYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def scale_type(weight: Packed) -> int:
    """Zero unless the scales are floats."""
    return 0 if weight.scales is None else _SCALE_TYPES.get(weight.scales.dtype, 0)


def arguments(weight: Matrix | Stack | None) -> tuple[Any, ...]:
    if weight is None:
        return None, None, None, None, 0, 0, 0
    packed = as_packed(weight)
    group_bits, block_bits = max(packed.group, 1).bit_length() - 1, packed.block_rows.bit_length() - 1
    return packed.codes, packed.scales, packed.zeros, packed.row_scales, group_bits, block_bits, scale_type(packed)
