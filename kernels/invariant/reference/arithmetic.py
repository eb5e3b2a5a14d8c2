"""The reference's sums, matmuls and activations, with bits that depend on the values alone.

PyTorch's `sigmoid`, `silu`, `gelu` and `softplus` treat the end of a tensor, or of a thread's part, with other code
than the rest. Its `exp`, `log1p` and `tanh` do not, so the activations are made from those.
"""

import math

import torch
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.invariant.reference.products import product, running_sum, weighted_sum
from enfilade.kernels.reference.arithmetic import Arithmetic

_SCORES = 2**20
"""Attention makes about this many scores at a time."""


class InvariantArithmetic(Arithmetic):
    def sum(self, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return running_sum(x, dim, keepdim)

    def mean(self, x: Tensor) -> Tensor:
        return running_sum(x, -1, keepdim=True) / x.shape[-1]

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        odds = (x - x.amax(dim, keepdim=True)).exp()
        return odds / running_sum(odds, dim, keepdim=True)

    def sigmoid(self, x: Tensor) -> Tensor:
        return (1 + (-x).exp()).reciprocal()

    def silu(self, x: Tensor) -> Tensor:
        return x / (1 + (-x).exp())

    def gelu(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())

    def softplus(self, x: Tensor) -> Tensor:
        return x.clamp(min=0) + (-x.abs()).exp().log1p()

    def activations(self, x: Tensor, weight: Matrix, rows: int) -> Tensor:
        return x.float()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = product(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return result if bias is None else result + bias

    def mix(self, shares: Tensor, values: Tensor) -> Tensor:
        return weighted_sum(shares, values)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None
    ) -> Tensor:
        heads, tokens, size = q.shape
        kv_heads, keys, _ = k.shape
        step = max(_SCORES // (heads * keys), 1)
        pieces = []
        for start in range(0, tokens, step):
            queries = q[:, start : start + step].reshape(kv_heads, -1, size)
            scores = product(queries, k).view(heads, -1, keys) * scale
            if visible is not None:
                scores.masked_fill_(~visible[start : start + step], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=2)
            shares = self.softmax(scores, 2)[:, :, :keys].reshape(kv_heads, -1, keys)
            pieces.append(weighted_sum(shares, v).view(heads, -1, size))
        return torch.cat(pieces, dim=1)


INVARIANT = InvariantArithmetic()
