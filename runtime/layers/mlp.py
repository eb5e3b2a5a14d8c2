"""The gated MLP."""

from torch import Tensor

from enfilade.kernels.layouts import Activation
from enfilade.runtime.layers.base import Builder, Layer, mlp_leaves
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from enfilade.runtime.layers.partial_sum import PartialSum
from enfilade.runtime.loader.matrices import aligned, margins


class GatedMLP(Layer):
    """`down(silu(gate(x)) * up(x))`, or with another `activation`. Ranks divide the width."""

    saturates = False
    """Whether hidden values that overflow are clamped. That suits only a drafter, whose mistakes change no answer."""

    def __init__(
        self,
        build: Builder,
        prefix: str,
        hidden_size: int,
        width: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.SILU,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__(prefix)
        self.activation = activation
        gate, up, down = (f"{prefix}.{name}" for name in names)
        down_format = build.format_of(down, hidden_size, width)
        own = build.shard_of(width, down_format)
        # If the down projection holds more inputs than this rank's own, rows of zeros in the other two feed them.
        held = aligned(own, [down_format])
        projections = [Projection(name, width, own, margins(own, held)) for name in (gate, up)]
        self.gate_up_proj = ColumnParallelLinear(build, f"{prefix}.gate_up_proj", hidden_size, projections, bias=bias)
        leaves = mlp_leaves(width, down_format)
        self.down_proj = RowParallelLinear(build, down, width, hidden_size, held, bias=bias, leaves=leaves)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> PartialSum | None:
        """Returns the update, as `RowParallelLinear.update` does."""
        x = self.gate_up_proj.gated(x, self.activation)
        return self.down_proj.update(x.nan_to_num_() if self.saturates else x, residual)
