"""A mixture of experts across a stage's shards.

Every shard has every token after attention, and makes the same choice of experts. So no token travels: a shard adds up
its slices of the experts that its group owns, and the all-reduce that a dense MLP would need completes the sum.
"""

import math
from typing import NamedTuple

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import FP4_GROUP, FP8_BLOCK, Matrix
from enfilade.kernels.layouts import Experts, Router
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.layers.linear import Projection
from enfilade.runtime.loader.formats import PackedWeights


class ExpertNames(NamedTuple):
    """Expert e's gate is `{routed}.{e}.{gate}`."""

    routed: str
    gate: str
    up: str
    down: str
    shared: str | None = None


class ExpertLayer:
    def __init__(
        self,
        weights: PackedWeights,
        mesh: Mesh,
        names: ExpertNames,
        router: Router,
        width: int,
        limit: float = math.inf,
    ) -> None:
        self.mesh, self.router = mesh, router
        total, hidden = router.weight.shape
        own = mesh.parallel.experts(total)
        ups = [f"{names.routed}.{e}.{kind}" for e in own for kind in (names.gate, names.up)]
        part = _cut(mesh.parallel.in_group, width, weights.is_packed(ups[0]), FP4_GROUP)
        w13 = weights.stack(ups, (width, hidden), part, 0, together=2)
        w2 = weights.stack([f"{names.routed}.{e}.{names.down}" for e in own], (hidden, width), part, 1)
        shared: tuple[Matrix, Matrix] | None = None
        if names.shared:
            gate, up, down = (f"{names.shared}.{kind}" for kind in (names.gate, names.up, names.down))
            part = _cut(mesh.parallel, width, weights.is_packed(gate), FP8_BLOCK)
            joined = weights.joined(hidden, [Projection(gate, width, part), Projection(up, width, part)])
            shared = joined, weights.matrix(down, (hidden, width), part, 1)
        self.experts = Experts(w13, w2, own.start, total, limit, shared)

    def __call__(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.mesh.all_reduce(ops.fused_moe(x, ops.route(x, self.router, ids), self.experts))


def _cut(place: ParallelState, width: int, packed: bool, block: int) -> range:
    return place.blocks(width, block, "a quantised expert's width") if packed else place.columns(width)
