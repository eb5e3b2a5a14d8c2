"""To and from the packed keys of `kernels/formats.py`. Rounding is to the nearest, with ties to the even code."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import FP4_GROUP, KEY_GROUP, ROTARY, index_key_bytes, key_bytes

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_PAIRS = torch.cartesian_prod(E2M1, E2M1).flip(1)
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
E8M0 = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), torch.nan])


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    values = table.to(codes.device).index_select(0, codes.flatten().int())
    return values.view(*codes.shape[:-1], codes.shape[-1] * table[0].numel())


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * look_up(E8M0, scales)[..., None]).flatten(-2)


def unpack_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    return _scaled(look_up(_E2M1_PAIRS, codes), scales)


def _scale_down(x: Tensor, group: int, largest: float, min_amax: float) -> tuple[Tensor, Tensor]:
    """Divide each group by the least power of two that brings it within `largest`. Also returns the scale bytes."""
    x = x.float().unflatten(-1, (-1, group))
    bits = (x.abs().amax(-1).clamp(min=min_amax) * (1 / largest)).view(torch.int32)
    scales = ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(0, 255).masked_fill(x.isnan().any(-1), 255).to(torch.uint8)
    return (x / look_up(E8M0, scales)[..., None]).clamp(-largest, largest).flatten(-2), scales


def pack_keys(keys: Tensor) -> Tensor:
    plain, scales = _scale_down(keys[:, :-ROTARY], KEY_GROUP, 448, 1e-4)
    parts = plain.to(torch.float8_e4m3fn), keys[:, -ROTARY:].to(torch.bfloat16).contiguous(), scales
    packed = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
    return F.pad(packed, (0, key_bytes(keys.shape[1]) - packed.shape[1]))


def unpack_keys(keys: Tensor, size: int) -> Tensor:
    if keys.dtype != torch.uint8:
        return keys.float()
    if not len(keys):
        return keys.new_empty(0, size, dtype=torch.float32)
    plain = size - ROTARY
    codes, rotary, scales = keys[:, : size + ROTARY + plain // KEY_GROUP].tensor_split([plain, size + ROTARY], dim=1)
    return torch.cat([_scaled(look_up(E4M3, codes), scales), rotary.contiguous().view(torch.bfloat16)], dim=1)


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal transform of the last dimension, in Sylvester's order, in x's type."""
    size = x.shape[-1]
    y = x.float()
    for level in range(size.bit_length() - 1):
        a, b = y.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        y = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return (y * size**-0.5).to(x.dtype)


def pack_index_keys(keys: Tensor) -> Tensor:
    """`keys` have been through `hadamard`."""
    values, scales = _scale_down(keys, FP4_GROUP, 6, 6 * 2.0**-126)
    size = values.abs()
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = codes.nan_to_num().to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    packed = torch.cat([codes[:, 0::2] | codes[:, 1::2] << 4, scales], dim=1)
    return F.pad(packed, (0, index_key_bytes(keys.shape[1]) - packed.shape[1]))


def unpack_index_keys(keys: Tensor, size: int) -> Tensor:
    if keys.dtype != torch.uint8:
        return keys.float()
    return unpack_fp4(keys[:, : size // 2], keys[:, size // 2 : size // 2 + size // FP4_GROUP])
