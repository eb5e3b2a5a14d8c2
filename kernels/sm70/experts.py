"""A mixture of experts: two launches in the router's order for a few tokens, and a sorted path for any number.

`routing.cuh` says what choices and slots are. An expert's output is rounded to float16 before it is weighted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.cuda.packed import arguments
from enfilade.kernels.formats import Layout, Matrix, Packed, Stack, layout_of
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.gating import widths
from enfilade.kernels.triton.launching import cdiv

FEW, MAX_TOP_K = 8, 16
# For each number of rows in a tile, the channels of W13 and of W2 that a block takes.
_CHANNELS = {1: (8, 64), FEW: (16, 64), 32: (128, 128), 64: (128, 128)}
_STRIP, _SUMMED = 16, 512

_UP = Kernel("sm70/experts_up.cu", BATCH=_CHANNELS, LAYOUT=Layout)
_DOWN = Kernel("sm70/experts_down.cu", BATCH=(1, FEW), LAYOUT=Layout)
_SORT = Kernel("sm70/experts_sort.cu")
_SORTED_DOWN = Kernel("sm70/experts_sorted_down.cu", BATCH=_CHANNELS, LAYOUT=Layout)
_SUM = Kernel("sm70/experts_sum.cu")


class _Routing(NamedTuple):
    topk_ids: Tensor
    top_k: int
    choices: int
    first: int
    num_local: int


class _MoeCall:
    """One call's tensors, and the unsorted and the sorted path through them."""

    def __init__(self, x: Tensor, routes: Routes, experts: Experts) -> None:
        self.x = x
        self.weights = routes.weights.contiguous()
        self.limit = float(experts.limit)
        self.tokens, self.size = x.shape
        top_k = routes.experts.shape[1]
        self.w13, self.w2 = experts.w13, experts.w2
        self.shared: tuple[Matrix | None, Matrix | None] = experts.shared or (None, None)
        choices = top_k + bool(experts.shared)
        self.widths = widths(experts)
        if self.size % 8 or any(width % 8 for width in self.widths) or self.w2.shape[1] != self.size:
            raise ValueError("an expert whose sizes are not multiples of 8 must be float16 throughout")
        self.routing = _Routing(routes.experts.contiguous(), top_k, choices, experts.first, self.w13.shape[0])
        self.slots = self.tokens * choices
        self.rows = _rows(self.tokens, self.tokens * top_k / experts.total)

    def _layer(self, routed: Stack, shared: Matrix | None) -> tuple[Any, ...]:
        return *arguments(routed), *arguments(shared), *self.widths

    def _hidden(self, order: Tensor | None = None, tiles: Tensor | None = None) -> Tensor:
        hidden = self.x.new_empty(self.slots, max(self.widths))
        grid = cdiv(2 * max(self.widths), _CHANNELS[self.rows][0]), self.slots if tiles is None else len(tiles)
        w13 = self._layer(self.w13, self.shared[0])
        args = self.x, hidden, order, tiles, self.tokens, self.size, self.limit, *w13, *self.routing
        _UP(grid, *args, BATCH=self.rows, LAYOUT=layout_of(self.w13))
        return hidden

    def in_router_order(self) -> Tensor:
        out = self.x.new_empty(self.x.shape)
        w2 = self._layer(self.w2, self.shared[1])
        args = self._hidden(), out, self.weights, self.tokens, self.size, *w2, *self.routing
        _DOWN((cdiv(self.size, _STRIP),), *args, BATCH=self.rows, LAYOUT=layout_of(self.w2))
        return out

    def sorted(self) -> Tensor:
        routing = self.routing
        slots = self.slots
        size = self.size
        rows = self.rows
        order = routing.topk_ids.new_empty(slots)
        tiles = order.new_empty(min(slots, slots // rows + routing.num_local + 1), 4)
        _SORT((1,), order, tiles, slots, len(tiles), rows, *routing)
        route_out = self.x.new_empty(slots, size)
        out = self.x.new_empty(self.x.shape)
        w2 = self._layer(self.w2, self.shared[1])
        args = self._hidden(order, tiles), route_out, order, tiles, size, *w2, routing.num_local
        _SORTED_DOWN((cdiv(size, _CHANNELS[rows][1]), len(tiles)), *args, BATCH=rows, LAYOUT=layout_of(self.w2))
        _SUM((self.tokens, cdiv(size, _SUMMED)), route_out, out, self.weights, size, *routing)
        return out


def _rows(tokens: int, routes_per_expert: float) -> int:
    """The rows of a tile, given an expert's mean number of routes."""
    if tokens <= FEW:
        return 1 if tokens == 1 else FEW
    if routes_per_expert <= 6:
        return FEW
    return 32 if routes_per_expert <= 28 else 64


def _padded(w13: Any, w2: Any) -> tuple[Any, Any]:
    """An expert, or a stack of them, with zeros up to sizes that are multiples of 8. Packed ones have such sizes."""
    size, width = w2.shape[-2:] if isinstance(w2, Tensor) and isinstance(w13, Tensor) else (0, 0)
    if not (size % 8 or width % 8):
        return w13, w2
    sides = F.pad(w13.unflatten(-2, (2, width)), (0, -size % 8, 0, -width % 8))
    return sides.flatten(-3, -2), F.pad(w2, (0, -width % 8, 0, -size % 8))


def _fits_beside(routed: Stack, shared: Matrix) -> bool:
    """Whether the routed experts' kernel is built for this shared expert too."""
    layout = layout_of(routed)
    return layout_of(shared) is (Layout.FP8 if layout is Layout.MXFP4 else layout)


def _stack_of_one(matrix: Matrix) -> Stack:
    if isinstance(matrix, Tensor):
        return matrix[None]
    return Packed._make(field[None] if isinstance(field, Tensor) else field for field in matrix)


def _run(path: Callable[[_MoeCall], Tensor], x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    if routes.experts.shape[1] > MAX_TOP_K:
        raise ValueError(f"a token may take at most {MAX_TOP_K} experts, not {routes.experts.shape[1]}")
    if x.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels multiply float16, not {x.dtype}")
    if not len(x):
        return torch.empty_like(x)
    if experts.shared and not all(map(_fits_beside, (experts.w13, experts.w2), experts.shared)):
        shared_w13, shared_w2 = map(_stack_of_one, experts.shared)
        every_token = Routes(routes.experts.new_zeros(len(x), 1), routes.weights.new_ones(len(x), 1))
        shared = _run(path, x, every_token, Experts(shared_w13, shared_w2, 0, 1, experts.limit))
        return shared.add_(_run(path, x, routes, experts._replace(shared=None)))
    size = x.shape[1]
    w13, w2 = _padded(experts.w13, experts.w2)
    experts = experts._replace(w13=w13, w2=w2, shared=experts.shared and _padded(*experts.shared))
    if size % 8 or x.data_ptr() % 16:
        x = F.pad(x, (0, -size % 8))
    return path(_MoeCall(x.contiguous(), routes, experts))[:, :size].contiguous()


def sorted_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """`fused_moe` by the sorted path, whatever the number of tokens. The bits are the same."""
    return _run(_MoeCall.sorted, x, routes, experts)


def fused_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    return _run(_MoeCall.in_router_order if len(x) <= FEW else _MoeCall.sorted, x, routes, experts)
