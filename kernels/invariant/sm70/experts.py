"""A mixture of experts. Its matmuls have the order of `chains.cuh`, and their outputs stay float32 until the sum."""

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.formats import Layout, layout_of
from enfilade.kernels.invariant.sm70.leaves import leaf_arguments
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.sm70.experts import MoeCall, check_inputs, shared_as_routed, shared_runs_apart
from enfilade.kernels.triton.launching import cdiv

_CHANNELS = {1: 32, 8: 32, 64: 128}
"""For each number of rows in a tile, the channels that a block takes."""
_FEW_ROUTES = 16
"""Up to this mean number of routes an expert, tiles have 8 rows."""
_SUMMED = 512

_UP = Kernel("sm70/experts_up.cu", BATCH=_CHANNELS, LAYOUT=Layout, INVARIANT=(1,), SILU_ONLY=(0,))
_DOWN = Kernel("invariant/sm70/chained_down.cu", BATCH=_CHANNELS, LAYOUT=Layout)
_SUM = Kernel("invariant/sm70/tree_sum.cu")


class _ChainedCall(MoeCall):
    def __init__(self, x: Tensor, routes: Routes, experts: Experts, float32: bool) -> None:
        super().__init__(x, routes, experts, float32)
        self.silu_only = False
        self.rows = 1 if len(x) == 1 else 8 if routes.experts.numel() <= _FEW_ROUTES * experts.total else 64
        self.leaves = leaf_arguments(experts.leaves or (0, self.routing.num_local), self.routing.num_local)

    def slot_outputs(self) -> Tensor:
        """Each slot's output, without its bias and its weight."""
        order, tiles = self._sort() if self.rows > 1 else (None, None)
        hidden = self._up(_UP, _CHANNELS[self.rows], order, tiles, INVARIANT=1)
        outputs = self.x.new_empty(self.slots, self.size, dtype=torch.float32)
        grid = cdiv(self.size, _CHANNELS[self.rows]), self.slots if tiles is None else len(tiles)
        args = hidden, outputs, order, tiles, self.size, *self._layer(self.w2, self.shared[1]), *self.routing
        _DOWN(grid, *args, BATCH=self.rows, LAYOUT=layout_of(self.w2))
        return outputs

    def weighted_sum(self, shared_outputs: Tensor | None) -> Tensor:
        """`shared_outputs` are those of a shared expert that has run apart."""
        out = self._outputs(self.tokens)
        terms = self.slot_outputs(), shared_outputs, out, *self.weights, self.w2_bias
        _SUM((self.tokens, cdiv(self.size, _SUMMED)), *terms, self.size, self.wide, *self.leaves, *self.routing)
        return out


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    check_inputs(x, routes)
    if not len(x):
        return torch.empty_like(x, dtype=torch.float32 if float32 else x.dtype)
    shared_outputs = None
    if shared_runs_apart(experts):
        shared_outputs = _ChainedCall(x, *shared_as_routed(routes, experts), float32).slot_outputs()
        experts = experts._replace(shared=None)
    return _ChainedCall(x, routes, experts, float32).weighted_sum(shared_outputs)[:, : x.shape[1]].contiguous()
