"""A mixture of experts: two launches in the router's order for a few tokens, and a sorted path for any number.

`routing.cuh` says what choices and slots are. Unless the result is float32, an expert's output is rounded to float16
before it gets its bias and its weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.cuda.packed import arguments
from enfilade.kernels.formats import Layout, Matrix, Packed, Stack, layout_of
from enfilade.kernels.layouts import Activation, Experts, Routes
from enfilade.kernels.triton.gating import widths
from enfilade.kernels.triton.launching import cdiv

FEW, MAX_TOP_K = 8, 16
# For each number of rows in a tile, the channels of W13 and of W2 that a block takes.
_CHANNELS = {1: (8, 64), FEW: (16, 64), 32: (128, 128), 64: (128, 128)}
_STRIP, _SUMMED = 16, 512


def _has_up(BATCH: int, SILU_ONLY: int, **_: int) -> bool:
    return BATCH > FEW or not SILU_ONLY


_UP = Kernel("sm70/experts_up.cu", where=_has_up, BATCH=_CHANNELS, LAYOUT=Layout, SILU_ONLY=(0, 1), INVARIANT=(0,))
_DOWN = Kernel("sm70/experts_down.cu", BATCH=(1, FEW), LAYOUT=Layout)
_SORT = Kernel("sm70/experts_sort.cu")
_SORTED_DOWN = Kernel("sm70/experts_sorted_down.cu", BATCH=_CHANNELS, LAYOUT=Layout, WIDE=(0, 1))
_SUM = Kernel("sm70/experts_sum.cu", WIDE=(0, 1), HAS_BIAS=(0, 1))


class _Routing(NamedTuple):
    topk_ids: Tensor
    top_k: int
    choices: int
    first: int
    num_local: int


class MoeCall:
    """One call's tensors, and the unsorted and the sorted path through them."""

    def __init__(self, x: Tensor, routes: Routes, experts: Experts, float32: bool) -> None:
        self.x, experts = _padded_inputs(x), _padded_experts(experts)
        self.weights = routes.weights.contiguous(), _floats(routes.shared_weights)
        self.gate = float(experts.limit), int(experts.activation), _floats(experts.w13_bias)
        self.silu_only = experts.activation is Activation.SILU and experts.w13_bias is None
        self.w2_bias = _floats(experts.w2_bias)
        self.wide = float32
        self.tokens, self.size = self.x.shape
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

    def _outputs(self, rows: int) -> Tensor:
        return self.x.new_empty(rows, self.size, dtype=torch.float32 if self.wide else self.x.dtype)

    def _sort(self) -> tuple[Tensor, Tensor]:
        """The slots by expert, and their tiles."""
        order = self.routing.topk_ids.new_empty(self.slots)
        tiles = order.new_empty(min(self.slots, self.slots // self.rows + self.routing.num_local + 1), 4)
        _SORT((1,), order, tiles, self.slots, len(tiles), self.rows, *self.routing)
        return order, tiles

    def _hidden(self, order: Tensor | None = None, tiles: Tensor | None = None) -> Tensor:
        return self._up(_UP, _CHANNELS[self.rows][0], order, tiles, INVARIANT=0)

    def _up(self, kernel: Kernel, channels: int, order: Tensor | None, tiles: Tensor | None, **macros: int) -> Tensor:
        hidden = self.x.new_empty(self.slots, max(self.widths))
        grid = cdiv(2 * max(self.widths), channels), self.slots if tiles is None else len(tiles)
        w13 = self._layer(self.w13, self.shared[0])
        args = self.x, hidden, order, tiles, self.tokens, self.size, *self.gate, *w13, *self.routing
        silu_only = self.silu_only and self.rows > FEW
        kernel(grid, *args, BATCH=self.rows, LAYOUT=layout_of(self.w13), SILU_ONLY=silu_only, **macros)
        return hidden

    def in_router_order(self) -> Tensor:
        out = self._outputs(self.tokens)
        w2 = self._layer(self.w2, self.shared[1])
        args = self._hidden(), out, *self.weights, self.w2_bias, self.tokens, self.size, self.wide, *w2, *self.routing
        _DOWN((cdiv(self.size, _STRIP),), *args, BATCH=self.rows, LAYOUT=layout_of(self.w2))
        return out

    def sorted(self) -> Tensor:
        routing = self.routing
        slots = self.slots
        size = self.size
        rows = self.rows
        order, tiles = self._sort()
        route_out = self._outputs(slots)
        out = self._outputs(self.tokens)
        w2 = self._layer(self.w2, self.shared[1])
        args = self._hidden(order, tiles), route_out, order, tiles, size, *w2, routing.num_local
        grid = cdiv(size, _CHANNELS[rows][1]), len(tiles)
        _SORTED_DOWN(grid, *args, BATCH=rows, LAYOUT=layout_of(self.w2), WIDE=self.wide)
        terms = route_out, out, *self.weights, self.w2_bias, size, *routing
        _SUM((self.tokens, cdiv(size, _SUMMED)), *terms, WIDE=self.wide, HAS_BIAS=self.w2_bias is not None)
        return out


def _floats(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.float().contiguous()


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


def _padded_experts(experts: Experts) -> Experts:
    """The same for the routed experts, their biases and the shared expert."""
    w13, w2 = _padded(experts.w13, experts.w2)
    size, width = experts.w2.shape[1:]
    w13_bias, w2_bias = experts.w13_bias, experts.w2_bias
    if w13_bias is not None and width % 8:
        w13_bias = F.pad(w13_bias.unflatten(1, (2, width)), (0, -width % 8)).flatten(1)
    if w2_bias is not None and size % 8:
        w2_bias = F.pad(w2_bias, (0, -size % 8))
    shared = experts.shared and _padded(*experts.shared)
    return experts._replace(w13=w13, w2=w2, shared=shared, w13_bias=w13_bias, w2_bias=w2_bias)


def _fits_beside(routed: Stack, shared: Matrix) -> bool:
    """Whether the routed experts' kernel is built for this shared expert too."""
    layout = layout_of(routed)
    return layout_of(shared) is (Layout.FP8 if layout is Layout.MXFP4 else layout)


def _stack_of_one(matrix: Matrix) -> Stack:
    if isinstance(matrix, Tensor):
        return matrix[None]
    return Packed._make(field[None] if isinstance(field, Tensor) else field for field in matrix)


def shared_as_routed(routes: Routes, experts: Experts) -> tuple[Routes, Experts]:
    """The shared expert, as the only one of a layer whose tokens all choose it."""
    assert experts.shared
    w13, w2 = map(_stack_of_one, experts.shared)
    tokens = len(routes.experts)
    weights = routes.weights.new_ones(tokens) if routes.shared_weights is None else routes.shared_weights
    every_token = Routes(routes.experts.new_zeros(tokens, 1), weights[:, None])
    return every_token, Experts(w13, w2, 0, 1, experts.limit, activation=experts.activation)


def shared_runs_apart(experts: Experts) -> bool:
    return experts.shared is not None and not all(map(_fits_beside, (experts.w13, experts.w2), experts.shared))


def check_inputs(x: Tensor, routes: Routes) -> None:
    if routes.experts.shape[1] > MAX_TOP_K:
        raise ValueError(f"a token may take at most {MAX_TOP_K} experts, not {routes.experts.shape[1]}")
    if x.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels multiply float16, not {x.dtype}")


def _padded_inputs(x: Tensor) -> Tensor:
    if x.shape[1] % 8 or x.data_ptr() % 16:
        x = F.pad(x, (0, -x.shape[1] % 8))
    return x.contiguous()


def _run(path: Callable[[MoeCall], Tensor], x: Tensor, routes: Routes, experts: Experts, float32: bool) -> Tensor:
    check_inputs(x, routes)
    if not len(x):
        return torch.empty_like(x, dtype=torch.float32 if float32 else x.dtype)
    if shared_runs_apart(experts):
        shared = _run(path, x, *shared_as_routed(routes, experts), float32)
        return shared.add_(_run(path, x, routes, experts._replace(shared=None), float32))
    return path(MoeCall(x, routes, experts, float32))[:, : x.shape[1]].contiguous()


def sorted_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    """`fused_moe` by the sorted path, whatever the number of tokens. The bits are the same."""
    return _run(MoeCall.sorted, x, routes, experts, float32)


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    return _run(MoeCall.in_router_order if len(x) <= FEW else MoeCall.sorted, x, routes, experts, float32)
