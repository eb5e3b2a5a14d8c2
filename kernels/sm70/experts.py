"""A mixture of experts: two launches in the router's order for a few tokens, and a sorted path for any number.

`routing.cuh` says what places and slots are. An expert's output is rounded to float16 before it is weighted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.gating import Layer, layers, widths
from enfilade.kernels.triton.launching import cdiv

FEW, MOST_TOP_K = 8, 16
# For each number of rows in a tile, the lines of W13 and of W2 that a block takes.
_LINES = {1: (8, 64), FEW: (16, 64), 32: (128, 128), 64: (128, 128)}
_STRIP, _SUMMED = 16, 512

_UP = Kernel("sm70/experts_up.cu", BATCH=_LINES, BITS=(4, 16))
_DOWN = Kernel("sm70/experts_down.cu", BATCH=(1, FEW), BITS=(4, 16))
_SORT = Kernel("sm70/experts_sort.cu")
_PARTS = Kernel("sm70/experts_parts.cu", BATCH=_LINES, BITS=(4, 16))
_SUM = Kernel("sm70/experts_sum.cu")


class _Routing(NamedTuple):
    numbers: Tensor
    top_k: int
    places: int
    first: int
    here: int


class _Mixture:
    """One call's tensors, and the two ways through them."""

    def __init__(self, x: Tensor, routes: Routes, experts: Experts) -> None:
        self.x, self.weights, self.limit = x, routes.weights.contiguous(), float(experts.limit)
        (self.tokens, self.size), top_k, (self.w13, self.w2) = x.shape, routes.experts.shape[1], layers(experts)
        places, self.widths = top_k + bool(experts.shared), widths(self.w13)
        if self.size % 8 or any(width % 8 for width in self.widths) or self.w2.codes.shape[1] != self.size:
            raise ValueError("an expert whose sizes are not multiples of 8 must be float16 throughout")
        self.routing = _Routing(routes.experts.contiguous(), top_k, places, experts.first, len(self.w13.codes))
        self.slots, self.rows = self.tokens * places, _rows(self.tokens, self.tokens * top_k / experts.total)

    def _layer(self, layer: Layer) -> tuple[Any, ...]:
        return layer.codes, layer.scales, layer.shared_codes, layer.shared_scales, *self.widths

    def _hidden(self, order: Tensor | None = None, tiles: Tensor | None = None) -> Tensor:
        hidden = self.x.new_empty(self.slots, max(self.widths))
        grid = cdiv(2 * max(self.widths), _LINES[self.rows][0]), self.slots if tiles is None else len(tiles)
        args = self.x, hidden, order, tiles, self.tokens, self.size, self.limit, *self._layer(self.w13), *self.routing
        _UP(grid, *args, BATCH=self.rows, BITS=self.w13.bits)
        return hidden

    def in_router_order(self) -> Tensor:
        out = self.x.new_empty(self.x.shape)
        args = self._hidden(), out, self.weights, self.tokens, self.size, *self._layer(self.w2), *self.routing
        _DOWN((cdiv(self.size, _STRIP),), *args, BATCH=self.rows, BITS=self.w2.bits)
        return out

    def sorted(self) -> Tensor:
        routing, slots, size, rows = self.routing, self.slots, self.size, self.rows
        order = routing.numbers.new_empty(slots)
        tiles = order.new_empty(min(slots, slots // rows + routing.here + 1), 4)
        _SORT((1,), order, tiles, slots, len(tiles), rows, *routing)
        parts, out = self.x.new_empty(slots, size), self.x.new_empty(self.x.shape)
        args = self._hidden(order, tiles), parts, order, tiles, size, *self._layer(self.w2), routing.here
        _PARTS((cdiv(size, _LINES[rows][1]), len(tiles)), *args, BATCH=rows, BITS=self.w2.bits)
        _SUM((self.tokens, cdiv(size, _SUMMED)), parts, out, self.weights, size, *routing)
        return out


def _rows(tokens: int, routes_each: float) -> int:
    """Of a tile, given an expert's mean number of routes."""
    if tokens <= FEW:
        return 1 if tokens == 1 else FEW
    return FEW if routes_each <= 6 else 32 if routes_each <= 28 else 64


def _padded(w13: Any, w2: Any) -> tuple[Any, Any]:
    """An expert, or a stack of them, with zeros up to sizes that are multiples of 8. Packed ones have such sizes."""
    size, width = w2.shape[-2:] if isinstance(w2, Tensor) and isinstance(w13, Tensor) else (0, 0)
    if not (size % 8 or width % 8):
        return w13, w2
    sides = F.pad(w13.unflatten(-2, (2, width)), (0, -size % 8, 0, -width % 8))
    return sides.flatten(-3, -2), F.pad(w2, (0, -width % 8, 0, -size % 8))


def _mix(path: Callable[[_Mixture], Tensor], x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    if routes.experts.shape[1] > MOST_TOP_K:
        raise ValueError(f"a token may take at most {MOST_TOP_K} experts, not {routes.experts.shape[1]}")
    if x.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels multiply float16, not {x.dtype}")
    if not len(x):
        return torch.empty_like(x)
    size, (w13, w2) = x.shape[1], _padded(experts.w13, experts.w2)
    experts = experts._replace(w13=w13, w2=w2, shared=experts.shared and _padded(*experts.shared))
    if size % 8 or x.data_ptr() % 16:
        x = F.pad(x, (0, -size % 8))
    return path(_Mixture(x.contiguous(), routes, experts))[:, :size].contiguous()


def mix_sorted(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """`fused_moe` by the sorted path, whatever the number of tokens. The bits are the same."""
    return _mix(_Mixture.sorted, x, routes, experts)


def fused_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    return _mix(_Mixture.in_router_order if len(x) <= FEW else _Mixture.sorted, x, routes, experts)
