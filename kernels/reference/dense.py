"""Lookups, norms and matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import Activation, NormedUpdate
from enfilade.kernels.reference.weights import activations_for, dequantize


def rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms(x, eps) * weight


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    local = ids - first_id
    inside = (local >= 0) & (local < len(weight))
    return torch.where(inside[:, None], weight[local * inside].float(), 0.0)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, *, plus_one: bool = False) -> Tensor:
    if update is not None:
        residual += update
    return rms_norm(residual, 1 + weight.float() if plus_one else weight, eps).to(weight.dtype)


def sandwich_norm(
    residual: Tensor, update: NormedUpdate | None, gains: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor | None:
    if update is not None:
        branches = torch.stack([values.float() for values in update.values])
        if update.branch_gains is not None:
            branches = rms_norm(branches, update.branch_gains[:, None], eps)
        residual += rms_norm(branches.sum(0), update.gain, eps)
        if update.scale is not None:
            residual *= update.scale
    return None if gains is None else rms_norm(residual, gains[:, None], eps).to(dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    capped = cap * (logits / cap).tanh()
    return logits.copy_(capped.masked_fill(logits.isinf(), torch.nan))


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.SWIGLU_OAI:
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    return (F.gelu(gate, approximate="tanh") if activation is Activation.GELU else F.silu(gate)) * up


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return (x * gates.float().sigmoid()).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and (x.dtype, out.dtype) == (torch.float16, torch.float32):  # The sum may pass float16's range.
        x = x.float()
        weight = weight.float()
        bias = None if bias is None else bias.float()
    result = F.linear(x, weight, bias)
    return result if out is None else out.copy_(result)


def add_linear(residual: Tensor, x: Tensor, weight: Matrix) -> None:
    residual += _matmul(x, weight)


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    both = F.linear(x, weight, bias).float() if isinstance(weight, Tensor) else _matmul(x, weight, bias)
    gate, up = both.chunk(2, dim=-1)
    return activate(gate, up, activation).to(x.dtype)


def project(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int) -> Tensor:
    return out.copy_(_matmul(x, weight, bias, groups))


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    return _matmul(rms_norm(x.float(), norm, eps).to(x.dtype), weight).to(x.dtype)


def _matmul(x: Tensor, weight: Matrix, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """In float32."""
    inputs = [activations_for(part, weight, len(x)) for part in x.chunk(groups, dim=1)]
    result = torch.cat([F.linear(*pair) for pair in zip(inputs, dequantize(weight).chunk(groups), strict=True)], dim=1)
    return result if bias is None else result + bias
