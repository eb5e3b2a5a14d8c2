"""Lookups, norms and matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    local = ids - first_id
    inside = (local >= 0) & (local < len(weight))
    return torch.where(inside[:, None], weight[local * inside].float(), 0.0)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        residual += update
    return rms_norm(residual, weight, eps).to(weight.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and (x.dtype, out.dtype) == (torch.float16, torch.float32):  # The sum may pass float16's range.
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    product = F.linear(x, weight, bias)
    return product if out is None else out.copy_(product)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    gate, up = F.linear(x, weight, bias).float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)
