"""Lookups, norms and matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.reference.packing import unpack_matrix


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


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return (x * gates.float().sigmoid()).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and (x.dtype, out.dtype) == (torch.float16, torch.float32):  # The sum may pass float16's range.
        x = x.float()
        weight = weight.float()
        bias = None if bias is None else bias.float()
    result = F.linear(x, weight, bias)
    return result if out is None else out.copy_(result)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    residual += F.linear(x.float(), weight.float())


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    gate, up = F.linear(x, weight, bias).float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


def project(x: Tensor, weight: Matrix, groups: int, float32: bool) -> Tensor:
    parts = zip(x.float().chunk(groups, dim=1), unpack_matrix(weight).chunk(groups), strict=True)
    return torch.cat([F.linear(*part) for part in parts], dim=1).to(torch.float32 if float32 else x.dtype)


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    return project(rms_norm(x.float(), norm, eps).to(x.dtype), weight, 1, False)
