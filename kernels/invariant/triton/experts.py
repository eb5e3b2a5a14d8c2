"""The router, and `fused_moe` by the sorted path at any number of tokens. Its matmuls have no split-K."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Layout, layout_of
from enfilade.kernels.invariant.trees import router_leaves, tree_sum
from enfilade.kernels.invariant.triton.matmul import tree_linear
from enfilade.kernels.layouts import Experts, Router, Routes
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch
from enfilade.kernels.triton.routing import choose_experts
from enfilade.kernels.triton.sorted_experts import choose_tiles, route_outputs
from enfilade.kernels.triton.tiling import Tile

_BLOCK = 512
_FEW_TOKENS = 4


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    logits = tree_linear(x, router.weight, None, router_leaves(x.shape[1]))
    return choose_experts(logits[:, None], router, ids)


@kernel("route_out", "out")
def _add_route_leaves(
    route_out: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, shared_weights: tl.tensor, out: tl.tensor,
    first_expert: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, BOUNDS: tl.constexpr,
    LEAVES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    weighted: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        expert = tl.load(topk_ids + route) - first_expert
        is_local = (expert >= 0) & (expert < BOUNDS[LEAVES])
        values = tl.load(route_out + route * HIDDEN + k, is_local & (k < HIDDEN), 0.0).to(tl.float32)
        weighted += ((expert, values * tl.load(topk_weights + route)),)
    leaves: tl.tuple = ()
    for leaf in tl.static_range(LEAVES):
        acc = tl.zeros((BLOCK,), tl.float32)
        for choice in tl.static_range(TOP_K):
            expert, values = weighted[choice]
            acc = tl.where((expert >= BOUNDS[leaf]) & (expert < BOUNDS[leaf + 1]), acc + values, acc)
        if SHARED and leaf == 0:
            shared = tl.load(route_out + (tokens * TOP_K + token) * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
            acc += shared if shared_weights is None else shared * tl.load(shared_weights + token)
        leaves += (acc,)
    tl.store(out + token * HIDDEN + k, tree_sum(leaves, 0, LEAVES), k < HIDDEN)


def _tiles(x: Tensor, top_k: int, experts: Experts) -> tuple[Tile, Tile]:
    """For W13 and W2. A few tokens choose so few experts that only narrow, deep tiles keep the memory busy."""
    layout = layout_of(experts.w13)
    if len(x) > _FEW_TOKENS or x.dtype == torch.float32:
        return choose_tiles(len(x) * top_k / experts.total, layout, x, False)
    tile = Tile(64, 16, 4, 8) if layout is Layout.PLAIN else Tile(64, 16, 4, 4, step=256)
    return tile, tile._replace(stages=4)


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    x = x.contiguous()
    routes = routes._replace(experts=routes.experts.contiguous(), weights=routes.weights.contiguous())
    tokens, size = x.shape
    top_k = routes.experts.shape[1]
    out = torch.empty_like(x, dtype=torch.float32 if float32 else x.dtype)
    if not tokens:
        return out
    route_out = route_outputs(x, routes, experts, *_tiles(x, top_k, experts))
    leaves = experts.leaves or (0, experts.w13.shape[0])
    launch(
        _add_route_leaves, (tokens, cdiv(size, _BLOCK)), route_out, *routes, out, experts.first, size, top_k,
        bool(experts.shared), leaves, len(leaves) - 1, _BLOCK,
    )  # fmt: skip
    return out
