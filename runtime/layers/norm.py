"""RMS norm, fused with the all-reduce and the residual add before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import NormedUpdate
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.partial_sum import PartialSum, PendingUpdate


class RMSNorm(Layer):
    """With `plus_one` it multiplies by 1 + weight, as in Qwen3.5."""

    def __init__(self, build: Builder, prefix: str, size: int, eps: float, *, plus_one: bool = False) -> None:
        super().__init__(prefix)
        self.weight = build.weights.read(f"{prefix}.weight", (size,))
        self.eps, self.plus_one = eps, plus_one

    def __call__(self, residual: Tensor, update: PendingUpdate = None) -> Tensor:
        """Add `update` to the float32 `residual` in place, and return the norm of the sum in the activations' type."""
        if isinstance(update, PartialSum):
            return update.add_norm(residual, self.weight, self.eps, plus_one=self.plus_one)
        return ops.add_norm(residual, update, self.weight, self.eps, plus_one=self.plus_one)


class SandwichNorm(Layer):
    """One kernel between two of Gemma's sublayers: the first one's output norm, the add, and the next one's norms."""

    def __init__(self, build: Builder, prefix: str, gains: Sequence[Tensor], eps: float) -> None:
        super().__init__(prefix)
        self.gains, self.eps, self.dtype = torch.stack(list(gains)), eps, build.dtype

    def __call__(self, residual: Tensor, update: NormedUpdate | None) -> tuple[Tensor, ...]:
        """Add `update` to the float32 `residual` in place, and return the sum's norm with each of the gains."""
        normed = ops.sandwich_norm(residual, update, self.gains, self.eps, self.dtype)
        assert normed is not None
        return normed.unbind()


def read_gain(build: Builder, prefix: str, size: int, *, plus_one: bool = False) -> Tensor:
    """A norm's gain in float32, in which 1 + weight loses nothing."""
    weight = build.weights.read_float32(f"{prefix}.weight", (size,))
    return 1 + weight if plus_one else weight
