"""The gated MLP."""

from torch import Tensor

from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear


class GatedMLP(Layer):
    """`down(silu(gate(x)) * up(x))`. Ranks divide the width."""

    def __init__(
        self,
        build: Builder,
        prefix: str,
        hidden_size: int,
        width: int,
        *,
        bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__(prefix)
        gate, up, down = (f"{prefix}.{name}" for name in names)
        part = build.shard_of(width, build.quantization.linear_format(build.weights, gate))
        projections = [Projection(gate, width, part), Projection(up, width, part)]
        self.gate_up_proj = ColumnParallelLinear(build, f"{prefix}.gate_up_proj", hidden_size, projections, bias=bias)
        self.down_proj = RowParallelLinear(build, down, width, hidden_size, part, bias=bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """Returns the update, as `RowParallelLinear.update` does."""
        return self.down_proj.update(self.gate_up_proj.silu_and_mul(x), residual)
