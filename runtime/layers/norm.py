"""RMS norm, fused with the residual add before it."""

from torch import Tensor

from enfilade.kernels import ops
from enfilade.runtime.layers.base import Builder, Layer


class RMSNorm(Layer):
    """With `plus_one` it multiplies by 1 + weight, as in Gemma and Qwen3.5."""

    def __init__(self, build: Builder, prefix: str, size: int, eps: float, *, plus_one: bool = False) -> None:
        super().__init__(prefix)
        self.weight = build.weights.read(f"{prefix}.weight", (size,))
        self.eps, self.plus_one = eps, plus_one

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to the float32 `residual` in place, and return the norm of the sum in the activations' type."""
        return ops.add_norm(residual, update, self.weight, self.eps, plus_one=self.plus_one)


def read_gain(build: Builder, prefix: str, size: int, *, plus_one: bool = False) -> Tensor:
    """A norm's gain in float32, in which 1 + weight loses nothing."""
    weight = build.weights.read_float32(f"{prefix}.weight", (size,))
    return 1 + weight if plus_one else weight
