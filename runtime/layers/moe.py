"""A mixture of experts under tensor and expert parallelism.

After attention every rank has every token, and routes it alike. So there is no all-to-all: a rank adds up its slices of
the experts that its group owns, and the all-reduce that a dense MLP would need completes the sum.

In an invariant layout every expert is whole on one shard, since no one order of addition suits both kinds of cut.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import Activation, Experts, Router
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.leaves import halve
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.partial_sum import PartialSum
from enfilade.runtime.loader.formats.choice import has_matrix
from enfilade.runtime.loader.matrices import Shard, aligned, load_stack, margins
from enfilade.runtime.loader.weights import Weights

_GATE_UP_DOWN = "gate_proj", "up_proj", "down_proj"


class SharedExpert(Layer):
    """An expert that every token takes. Shards divide its width, but in an invariant layout the first has it all."""

    matrices: tuple[Matrix, Matrix] | None = None
    """As `Experts.shared`."""
    is_padded = False

    def __init__(
        self, build: Builder, prefix: str, hidden_size: int, width: int, *, names: tuple[str, str, str] = _GATE_UP_DOWN
    ) -> None:
        super().__init__(prefix)
        if build.parallel.invariant:
            if build.parallel.shard > 0:
                return
            build = replace(build, mesh=Mesh(build.parallel.in_group))
        mlp = GatedMLP(build, prefix, hidden_size, width, names=names)
        self.matrices, self.is_padded = (mlp.gate_up_proj.weight, mlp.down_proj.weight), any(mlp.gate_up_proj.padding)


class FusedMoE(Layer):
    """Expert e's matrices are `{experts_prefix}.{e}.{name}`, for the `names` of its gate, up and down projections.

    `experts_prefix` is `{prefix}.experts` by default. Experts that are stored in stacks there load just the same.
    `limit` clamps the gate and up projections. A `shared` expert runs for every token, in the same kernels.
    """

    def __init__(
        self,
        build: Builder,
        prefix: str,
        router: Router,
        width: int,
        *,
        experts_prefix: str | None = None,
        names: tuple[str, str, str] = _GATE_UP_DOWN,
        bias: bool = False,
        activation: Activation = Activation.SILU,
        limit: float = math.inf,
        shared: SharedExpert | None = None,
    ) -> None:
        super().__init__(prefix)
        self.mesh, self.router = build.mesh, router
        self.float32_updates = build.float32_updates or build.parallel.invariant
        num_experts, hidden_size = router.num_experts, router.weight.shape[1]
        own_experts = build.parallel.experts(num_experts)
        experts_prefix = experts_prefix or f"{prefix}.experts"
        if has_matrix(build.weights, f"{experts_prefix}.0.{_GATE_UP_DOWN[0]}"):
            names = _GATE_UP_DOWN  # The matrices in stacks have these names in every family.

        def whole(projection: str, outputs: int, inputs: int) -> list[Shard]:
            layers = [f"{experts_prefix}.{expert}.{projection}" for expert in own_experts]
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
        if shared and (self.padding or shared.is_padded):
            raise ConfigError(f"{prefix} is quantised and has a shared expert, so hidden_size must be a multiple of 32")

        def own_rows(shard: Shard) -> list[Shard]:
            return shard._replace(rows=own).padded(*margins(own, held))

        w13_rows = [own_rows(gate) + own_rows(up) for gate, up in zip(gates, ups, strict=True)]
        w2_rows = [down.padded(0, self.padding) for down in downs]
        adds_bias = bias and build.parallel.in_group.shard == 0  # Or the all-reduce would count it for each shard.
        self.experts = Experts(
            w13=load_stack(build.weights, w13_rows, hidden),
            w2=load_stack(build.weights, w2_rows, held),
            first=own_experts.start,
            total=num_experts,
            limit=limit,
            shared=shared.matrices if shared else None,
            activation=activation,
            w13_bias=_read_biases(build.weights, w13_rows) if bias else None,
            w2_bias=_read_biases(build.weights, w2_rows) if adds_bias else None,
            leaves=build.parallel.own_leaves(halve(num_experts), own_experts.start),
        )

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        ids: Tensor | None = None,
        router_input: Tensor | None = None,
    ) -> PartialSum:
        """The update for `residual`.

        The router reads `router_input`, or else x. Only one that looks its experts up by token needs the `ids`.
        """
        if (leaves := self.experts.leaves) and leaves[0] == leaves[-1]:  # There are more shards than experts.
            return PartialSum(self.mesh, torch.zeros_like(x, dtype=torch.float32))
        routes = ops.route(x if router_input is None else router_input, self.router, ids)
        if not self.padding:
            return PartialSum(self.mesh, ops.fused_moe(x, routes, self.experts, float32=self.float32_updates))
        padded = ops.fused_moe(F.pad(x, (0, self.padding)), routes, self.experts, float32=self.float32_updates)
        return PartialSum(self.mesh, padded[:, : -self.padding].contiguous())


def _read_biases(weights: Weights, experts: Sequence[Sequence[Shard]]) -> Tensor:
    """In float32, for each row of each expert's shards."""
    sizes = [len(shard.rows) for shard in experts[0]]
    biases = torch.zeros(len(experts), sum(sizes), dtype=torch.float32, device=weights.device)
    for row, shards in zip(biases, experts, strict=True):
        for target, shard in zip(row.split(sizes), shards, strict=True):
            if not shard.is_padding:
                target.copy_(weights.read_float32(f"{shard.name}.bias", shard.shape[:1], shard.rows))
    return biases
