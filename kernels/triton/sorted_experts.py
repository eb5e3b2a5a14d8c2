"""`fused_moe` for many tokens: sort the routes by expert, multiply in tiles, and sum each token's routes.

A route is one token's choice of one expert, and a tile is up to `BLOCK_M` routes to one expert. The shared expert's
tiles come first in the same launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Layout, Stack, layout_of, rounds_activations
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.fp8_inputs import Inputs, inputs_for
from enfilade.kernels.triton.gating import activate, expert_operands, paired, widths
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch
from enfilade.kernels.triton.tiling import FLOAT32_TILE, Tile, multiply_tiles
from enfilade.kernels.triton.unpacking import Weight


def choose_tiles(routes_per_expert: float, layout: Layout, x: Tensor, in_fp8: bool) -> tuple[Tile, Tile]:
    """For W13 and W2, given an expert's mean number of routes. They have the same rows."""
    if x.dtype == torch.float32:
        return FLOAT32_TILE, FLOAT32_TILE
    if routes_per_expert <= 24:
        rows = 16 if routes_per_expert <= 10 else 32
        up = Tile(64, rows, 4, 3, step=256) if layout.bits == 4 else Tile(128, rows, 4, 3)
        return up, Tile(128, rows, 4, 2 if (rows, layout.bits) == (32, 4) else 3)
    if routes_per_expert <= 56 or in_fp8:
        tile = Tile(128, 64, 4, 3)
    else:  # Before Hopper, four warps would run out of registers.
        tile = Tile(128, 128, 4, 2) if layout.bits == 4 and gpu_info(x.device).pdl else Tile(128, 128, 8, 3)
    return tile, tile


@kernel("topk_ids")
def _sort_routes(
    topk_ids: tl.tensor, order: tl.tensor, tiles: tl.tensor, routes: tl.tensor, first_expert: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert lists its routes in `order`.

    A row of `tiles` is an expert, an index into `order`, and how many of the expert's routes are left from there.
    Expert e's rows start at e + (routes of lower experts) // `BLOCK_M`. That leaves each expert room for a partial
    tile, and needs no other program's count. Spare rows have no routes.
    """
    expert = tl.program_id(0)
    await_inputs(PDL)
    i = tl.arange(0, BLOCK)
    lower, equal = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, routes, BLOCK):
        local = tl.load(topk_ids + first + i, first + i < routes, -1) - first_expert
        lower += ((local >= 0) & (local < expert)).to(tl.int32)
        equal += (local == expert).to(tl.int32)
    begin, size = tl.sum(lower), tl.sum(equal)
    # Each lane of the block has its own stretch of the list, so that no step needs a scan.
    at = begin + tl.cumsum(equal) - equal
    for first in range(0, routes, BLOCK):
        mine = tl.load(topk_ids + first + i, first + i < routes, -1) - first_expert == expert
        tl.store(order + at, first + i, mine)
        at += mine.to(tl.int32)
    start = begin // BLOCK_M + expert
    end = tl.where(expert == tl.num_programs(0) - 1, routes, begin + size) // BLOCK_M + expert + 1
    for first in range(start, end, 128):
        tile = first + tl.arange(0, 128)
        tl.store(tiles + 3 * tile, expert, tile < end)
        tl.store(tiles + 3 * tile + 1, begin + (tile - start) * BLOCK_M, tile < end)
        tl.store(tiles + 3 * tile + 2, size - (tile - start) * BLOCK_M, tile < end)


@triton.jit
def _up_tile(
    w: Weight, bias: tl.tensor, expert: tl.tensor, first: tl.tensor, rows: tl.tensor, used: tl.tensor,
    input_scales: tl.tensor, targets: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """W13 and the gate for one tile."""
    values, side = paired(first, BLOCK_N)
    outputs = first + tl.arange(0, BLOCK_N // 2)[:, None]
    channels = (2 * expert + side) * WIDTH + tl.minimum(values, WIDTH - 1)
    acc = multiply_tiles(w, channels, rows, used, input_scales, 0, 1, BLOCK_K)
    if bias is not None:
        acc += tl.load(bias + channels[:, None])
    hidden = activate(acc, limit, ACTIVATION)
    tl.store(targets[None, :] + outputs, hidden, used[None, :] & (outputs < WIDTH))


@kernel("x", "inputs", "hidden", "shared_hidden", "w", "shared_w")
def _sorted_up(
    x: tl.tensor, inputs: tl.tensor, input_scales: tl.tensor, order: tl.tensor, tiles: tl.tensor, hidden: tl.tensor,
    shared_hidden: tl.tensor, tokens: tl.tensor, limit: tl.tensor, w: Weight, shared_w: Weight, bias: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`inputs` is x as the routed experts take it. `hidden` is in the sorted order."""
    ACROSS: tl.constexpr = (2 * max(WIDTH, SHARED_WIDTH) + BLOCK_N - 1) // BLOCK_N
    tile, first, i = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * (BLOCK_N // 2), tl.arange(0, BLOCK_M)
    shared_tiles = tl.cdiv(tokens, BLOCK_M) if SHARED_WIDTH else 0
    await_inputs(PDL)
    if tile >= shared_tiles:
        tile_ptr = tiles + 3 * (tile - shared_tiles)
        expert, sorted_ids, left = tl.load(tile_ptr), tl.load(tile_ptr + 1).to(tl.int64) + i, tl.load(tile_ptr + 2)
        if (left > 0) & (first < WIDTH):
            own = (tl.load(order + sorted_ids, i < left, 0) // TOP_K).to(tl.int64)
            _up_tile(
                w, bias, expert, first, inputs + own * w.COLUMNS, i < left,
                None if input_scales is None else input_scales + own, hidden + sorted_ids * WIDTH, limit, ACTIVATION,
                WIDTH, BLOCK_N, BLOCK_K,
            )  # fmt: skip
    elif SHARED_WIDTH:
        token = tile.to(tl.int64) * BLOCK_M + i
        if first < SHARED_WIDTH:
            _up_tile(
                shared_w, None, 0, first, x + token * w.COLUMNS, token < tokens, None,
                shared_hidden + token * SHARED_WIDTH, limit, ACTIVATION, SHARED_WIDTH, BLOCK_N, 128,
            )  # fmt: skip


@kernel("hidden", "shared_hidden", "route_out", "w", "shared_w")
def _sorted_down(
    hidden: tl.tensor, input_scales: tl.tensor, shared_hidden: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    route_out: tl.tensor, tokens: tl.tensor, w: Weight, shared_w: Weight, bias: tl.tensor, HIDDEN: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """W2. `route_out` has a row for each route, in the router's order, and then one for each token's shared expert."""
    ACROSS: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    tile, i = tl.program_id(0) // ACROSS, tl.arange(0, BLOCK_M)
    outputs = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    channels, inside = tl.minimum(outputs, HIDDEN - 1), outputs[:, None] < HIDDEN
    shared_tiles = tl.cdiv(tokens, BLOCK_M) if SHARED_WIDTH else 0
    await_inputs(PDL)
    if tile >= shared_tiles:
        tile_ptr = tiles + 3 * (tile - shared_tiles)
        expert, sorted_ids, left = tl.load(tile_ptr), tl.load(tile_ptr + 1).to(tl.int64) + i, tl.load(tile_ptr + 2)
        if left > 0:
            route = tl.load(order + sorted_ids, i < left, 0).to(tl.int64)
            acc = multiply_tiles(
                w, expert * HIDDEN + channels, hidden + sorted_ids * w.COLUMNS, i < left,
                None if input_scales is None else input_scales + sorted_ids, 0, 1, BLOCK_K,
            )  # fmt: skip
            if bias is not None:
                acc += tl.load(bias + expert * HIDDEN + channels[:, None])
            tl.store(route_out + route[None, :] * HIDDEN + outputs[:, None], acc, inside & (i[None, :] < left))
    elif SHARED_WIDTH:
        token = tile.to(tl.int64) * BLOCK_M + i
        used = token < tokens
        shared = multiply_tiles(shared_w, channels, shared_hidden + token * SHARED_WIDTH, used, None, 0, 1, 128)
        tl.store(
            route_out + (tokens * TOP_K + token[None, :]) * HIDDEN + outputs[:, None], shared, inside & used[None, :]
        )


@kernel("route_out", "out")
def _add_routes(
    route_out: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, shared_weights: tl.tensor, out: tl.tensor,
    first_expert: tl.tensor, num_experts: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        expert = tl.load(topk_ids + route) - first_expert
        is_local = (expert >= 0) & (expert < num_experts)
        route_value = tl.load(route_out + route * HIDDEN + k, is_local & (k < HIDDEN), 0.0)
        acc += tl.where(is_local, tl.load(topk_weights + route), 0.0) * route_value.to(tl.float32)
    if SHARED:
        shared = tl.load(route_out + (tokens * TOP_K + token) * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
        acc += shared if shared_weights is None else shared * tl.load(shared_weights + token)
    tl.store(out + token * HIDDEN + k, acc, k < HIDDEN)


def _options(tile: Tile, x: Tensor, inputs: Inputs, routed: Stack, shared: Stack | None) -> dict[str, int]:
    options = tile.options(x, layout_of(routed), layout_of(routed if shared is None else shared))
    return options | {"BLOCK_K": inputs.step or tile.step}


def route_outputs(x: Tensor, routes: Routes, experts: Experts, up: Tile, down: Tile) -> Tensor:
    """Each local route's output, not yet weighted, as `_sorted_down` stores it. In bfloat16 it is rounded."""
    w13, w2 = expert_operands(experts)
    shared_w13, shared_w2 = experts.shared or (None, None)
    tokens, size = x.shape
    top_k = routes.experts.shape[1]
    width, shared_width = widths(experts)
    total = tokens * top_k
    count = experts.w13.shape[0]

    order = routes.experts.new_empty(total)
    tiles = routes.experts.new_empty(total // up.rows + count, 3)
    launch(_sort_routes, (count,), routes.experts, order, tiles, total, experts.first, up.rows, 2048, num_warps=8)

    inputs = inputs_for(x, experts.w13, tokens)
    hidden = x.new_empty(total, width)
    shared_hidden = x.new_empty(tokens, shared_width) if shared_width else None
    all_tiles = len(tiles) + (cdiv(tokens, up.rows) if shared_width else 0)
    launch(
        _sorted_up, (all_tiles * cdiv(2 * max(width, shared_width), up.channels),), x, inputs.values, inputs.scales,
        order, tiles, hidden, shared_hidden, tokens, float(experts.limit), *w13, experts.w13_bias,
        experts.activation.value, width, shared_width, top_k, **_options(up, x, inputs, experts.w13, shared_w13),
    )  # fmt: skip

    inputs = inputs_for(hidden, experts.w2, tokens)
    out_dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # A route may overflow float16.
    route_out = x.new_empty(total + (tokens if shared_width else 0), size, dtype=out_dtype)
    launch(
        _sorted_down, (all_tiles * cdiv(size, down.channels),), inputs.values, inputs.scales, shared_hidden, order,
        tiles, route_out, tokens, *w2, experts.w2_bias, size, shared_width, top_k,
        **_options(down, x, inputs, experts.w2, shared_w2),
    )  # fmt: skip
    return route_out


def sorted_moe(x: Tensor, routes: Routes, experts: Experts, out: Tensor) -> Tensor:
    """`fused_moe` of contiguous tensors."""
    tokens, size = x.shape
    top_k = routes.experts.shape[1]
    in_fp8 = rounds_activations(experts.w13, tokens)
    tiles = choose_tiles(tokens * top_k / experts.total, layout_of(experts.w13), x, in_fp8)
    route_out = route_outputs(x, routes, experts, *tiles)
    args = (route_out, *routes, out, experts.first, experts.w13.shape[0], size, top_k, bool(experts.shared), 1024)
    launch(_add_routes, (tokens, cdiv(size, 1024)), *args)
    return out
