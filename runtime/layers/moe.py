"""A mixture of experts under tensor and expert parallelism.

After attention every rank has every token, and routes it alike. So there is no all-to-all: a rank adds up its slices of
the experts that its group owns, and the all-reduce that a dense MLP would need completes the sum.
"""

import math

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Experts, Router
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.loader.formats import Shard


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
        gate, up, down = names
        gates_and_ups = [f"{prefix}.experts.{expert}.{name}" for expert in own_experts for name in (gate, up)]
        downs = [f"{prefix}.experts.{expert}.{down}" for expert in own_experts]

        reader = build.quantization.expert_format(build.weights, gates_and_ups[0])
        part = build.shard_of(width, reader, among=build.parallel.in_group)
        w13 = reader.read_experts(build.weights, gates_and_ups, Shard((width, hidden_size), part), together=2)
        w2 = reader.read_experts(build.weights, downs, Shard((hidden_size, width), part, dim=1))
        shared_weights = (shared.gate_up_proj.weight, shared.down_proj.weight) if shared else None
        self.experts = Experts(w13, w2, own_experts.start, num_experts, limit, shared_weights)

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, ids: Tensor | None = None) -> Tensor:
        """The update for `residual`. Only a router that looks its experts up by token needs the `ids`."""
        routes = ops.route(x, self.router, ids)
        return self.mesh.all_reduce(ops.fused_moe(x, routes, self.experts))
