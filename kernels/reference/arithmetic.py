"""The steps of the reference whose last bits PyTorch may choose by a tensor's shape, its address or the threads.

The ops take them from an `Arithmetic`, so that the batch-invariant twin can share the ops' definitions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.reference.weights import activations_for


class Arithmetic:
    """PyTorch's own. Results are float32, and so are the arguments, but for those of `activations` and `linear`."""

    def sum(self, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return x.sum(dim, keepdim)

    def mean(self, x: Tensor) -> Tensor:
        """Over the last dimension, which stays."""
        return x.mean(-1, keepdim=True)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        return x.softmax(dim)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def silu(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def softplus(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def activations(self, x: Tensor, weight: Matrix, rows: int) -> Tensor:
        """x as a matmul of `rows` rows with this weight takes it."""
        return activations_for(x, weight, rows)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x.float(), weight.float(), bias)

    def mix(self, shares: Tensor, values: Tensor) -> Tensor:
        """`shares @ values`: weighted sums of the rows of `values`."""
        return shares @ values

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """One sequence, as [heads, tokens, head size]. `visible` is [tokens, keys], or None for all."""
        mask = visible
        if sinks is not None:  # A sink is a key and a value of zeros, whose mask holds its logit.
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
            mask = q.new_zeros(*q.shape[:2], k.shape[1])
            mask[:, :, -1] = sinks[:, None]
            if visible is not None:
                mask[:, :, :-1].masked_fill_(~visible, -torch.inf)
            mask = mask[None]
        return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=scale, enable_gqa=True)[0]


PYTORCH = Arithmetic()
