"""A mixture of experts under tensor and expert parallelism.

After attention every rank has every token, and routes it alike. So there is no all-to-all: a rank adds up its slices of
the experts that its group owns, and the all-reduce that a dense MLP would need completes the sum.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Experts, Router
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.loader.matrices import Shard, aligned, load_stack, margins


class FusedMoE(Layer):
    """Expert e's matrices are `{prefix}.experts.{e}.{name}`, for the `names` of its gate, up and down projections.

    `limit` clamps the gate and up projections. A `shared` expert runs for every token, in the same kernels.
    """

    def __init__(
        self,
        build: Builder,
        prefix: str,
        router: Router,
        width: int,
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        limit: float = math.inf,
        shared: GatedMLP | None = None,
    ) -> None:
        super().__init__(prefix)
        self.mesh, self.router = build.mesh, router
        num_experts, hidden_size = router.weight.shape
        own_experts = build.parallel.experts(num_experts)

        def whole(projection: str, outputs: int, inputs: int) -> list[Shard]:
            layers = [f"{prefix}.experts.{expert}.{projection}" for expert in own_experts]
            return [
                Shard(name, build.format_of(name, outputs, inputs), (outputs, inputs), range(outputs))
                for name in layers
            ]

        gates, ups = whole(names[0], width, hidden_size), whole(names[1], width, hidden_size)
        downs = whole(names[2], hidden_size, width)
        own = build.shard_of(width, downs[0].format, among=build.parallel.in_group)
        # Packed weights may hold more inputs than there are. Rows of zeros in the other stack match them.
        held = aligned(own, [down.format for down in downs] + [gates[0].format])
        hidden = aligned(range(hidden_size), [shard.format for shard in gates + ups])
        self.padding = len(hidden) - hidden_size
        if shared and (self.padding or any(shared.gate_up_proj.padding)):
            raise ConfigError(f"{prefix} is quantised and has a shared expert, so hidden_size must be a multiple of 32")

        def own_rows(shard: Shard) -> list[Shard]:
            return shard._replace(rows=own).padded(*margins(own, held))

        w13 = load_stack(
            build.weights, [own_rows(gate) + own_rows(up) for gate, up in zip(gates, ups, strict=True)], hidden
        )
        w2 = load_stack(build.weights, [down.padded(0, self.padding) for down in downs], held)
        shared_weights = (shared.gate_up_proj.weight, shared.down_proj.weight) if shared else None
        self.experts = Experts(w13, w2, own_experts.start, num_experts, limit, shared_weights)

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, ids: Tensor | None = None) -> Tensor:
        """The update for `residual`. Only a router that looks its experts up by token needs the `ids`."""
        routes = ops.route(x, self.router, ids)
        if not self.padding:
            return self.mesh.all_reduce(ops.fused_moe(x, routes, self.experts))
        padded = ops.fused_moe(F.pad(x, (0, self.padding)), routes, self.experts)
        return self.mesh.all_reduce(padded[:, : -self.padding].contiguous())
