"""Lookups, norms and matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import Activation, NormedUpdate
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.weights import values_of


def rms(x: Tensor, eps: float, math: Arithmetic = PYTORCH) -> Tensor:
    return x * torch.rsqrt(math.mean(x.square()) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float, math: Arithmetic = PYTORCH) -> Tensor:
    return rms(x, eps, math) * weight


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    local = ids - first_id
    inside = (local >= 0) & (local < len(weight))
    return torch.where(inside[:, None], weight[local * inside].float(), 0.0)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    plus_one: bool = False,
    math: Arithmetic = PYTORCH,
) -> Tensor:
    if update is not None:
        residual += update
    return rms_norm(residual, 1 + weight.float() if plus_one else weight, eps, math).to(weight.dtype)


def sandwich_norm(
    residual: Tensor,
    update: NormedUpdate | None,
    gains: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    math: Arithmetic = PYTORCH,
) -> Tensor | None:
    if update is not None:
        branches = torch.stack([values.float() for values in update.values])
        if update.branch_gains is not None:
            branches = rms_norm(branches, update.branch_gains[:, None], eps, math)
        residual += rms_norm(branches.sum(0), update.gain, eps, math)
        if update.scale is not None:
            residual *= update.scale
    return None if gains is None else rms_norm(residual, gains[:, None], eps, math).to(dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    capped = cap * (logits / cap).tanh()
    return logits.copy_(capped.masked_fill(logits.isinf(), torch.nan))


def activate(gate: Tensor, up: Tensor, activation: Activation, math: Arithmetic = PYTORCH) -> Tensor:
    if activation is Activation.SWIGLU_OAI:
        return gate * math.sigmoid(1.702 * gate) * (up + 1)
    return (math.gelu(gate) if activation is Activation.GELU else math.silu(gate)) * up


def sigmoid_gate(x: Tensor, gates: Tensor, math: Arithmetic = PYTORCH) -> Tensor:
    return (x * math.sigmoid(gates.float())).to(x.dtype)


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


def project(
    x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int, math: Arithmetic = PYTORCH
) -> Tensor:
    return out.copy_(_matmul(x, weight, bias, groups, math))


def try_pair(x: Tensor, weight: Matrix, plain: Tensor, out: Tensor, wide: Tensor) -> bool:
    """Whether one kernel has filled both results of `linear_pair`. This backend has none."""
    return False


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix, math: Arithmetic = PYTORCH) -> Tensor:
    return _matmul(rms_norm(x.float(), norm, eps, math).to(x.dtype), weight, math=math).to(x.dtype)


def _matmul(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, groups: int = 1, math: Arithmetic = PYTORCH
) -> Tensor:
    """In float32."""
    inputs = [math.activations(part, weight, len(x)) for part in x.chunk(groups, dim=1)]
    pairs = zip(inputs, values_of(weight).chunk(groups), strict=True)
    result = torch.cat([math.linear(*pair) for pair in pairs], dim=1)
    return result if bias is None else result + bias
