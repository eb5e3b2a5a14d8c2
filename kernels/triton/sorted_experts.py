"""A mixture of experts for many tokens: sort the routes by expert, multiply in tiles, and add up each token's parts.

A tile is up to `ROWS` routes to one expert. The shared expert's tiles come first in the same launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.gating import activate, layers, paired, widths
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch
from enfilade.kernels.triton.tiling import FLOAT32_TILE, Tile, deal, dealt, multiply_tiles


def _tiles(routes_each: float, bits: int, dtype: torch.dtype) -> tuple[Tile, Tile]:
    """For W13 and W2, given an expert's mean number of routes. They have the same rows."""
    if dtype == torch.float32:
        return FLOAT32_TILE, FLOAT32_TILE
    if routes_each <= 24:
        rows = 16 if routes_each <= 10 else 32
        up = Tile(64, rows, 4, 3, step=256) if bits == 4 else Tile(128, rows, 4, 3)
        return up, Tile(128, rows, 4, 2 if (rows, bits) == (32, 4) else 3)
    if routes_each <= 56:
        tile = Tile(128, 64, 4, 3)
    else:  # In float16, FP8 needs a second set of sums.
        tile = Tile(128, 128, 4, 2) if (bits, dtype) == (4, torch.bfloat16) else Tile(128, 128, 8, 3)
    return tile, tile


@kernel("numbers", "x", "copy")
def _sort_routes(
    numbers: tl.tensor, order: tl.tensor, tiles: tl.tensor, x: tl.tensor, copy: tl.tensor, routes: tl.tensor,
    first_expert: tl.tensor, count: tl.tensor, HIDDEN: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert lists its routes in `order`. Any further ones deal a token each into `copy`.

    A line of `tiles` is an expert, a place in `order`, and how many of the expert's routes are left from there.
    Expert e's lines start at e plus the routes before it over `ROWS`, which leaves room for a part-filled tile each
    and needs no other program's count. Lines that are left over have no routes.
    """
    expert = tl.program_id(0)
    await_inputs(PDL)
    if expert < count:
        i = tl.arange(0, BLOCK)
        lower, equal = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, routes, BLOCK):
            local = tl.load(numbers + first + i, first + i < routes, -1) - first_expert
            lower += ((local >= 0) & (local < expert)).to(tl.int32)
            equal += (local == expert).to(tl.int32)
        begin, size = tl.sum(lower), tl.sum(equal)
        # Each place of the block has its own stretch of the list, so that no step needs a scan.
        at = begin + tl.cumsum(equal) - equal
        for first in range(0, routes, BLOCK):
            mine = tl.load(numbers + first + i, first + i < routes, -1) - first_expert == expert
            tl.store(order + at, first + i, mine)
            at += mine.to(tl.int32)
        start = begin // ROWS + expert
        end = tl.where(expert == count - 1, routes, begin + size) // ROWS + expert + 1
        for first in range(start, end, 128):
            tile = first + tl.arange(0, 128)
            tl.store(tiles + 3 * tile, expert, tile < end)
            tl.store(tiles + 3 * tile + 1, begin + (tile - start) * ROWS, tile < end)
            tl.store(tiles + 3 * tile + 2, size - (tile - start) * ROWS, tile < end)
    elif copy is not None:
        PADDED: tl.constexpr = (HIDDEN + STEP - 1) // STEP * STEP
        token = (expert - count).to(tl.int64)
        for column in tl.static_range(0, PADDED, 4096):
            k = column + tl.arange(0, 4096)
            tl.store(copy + token * PADDED + k, deal(tl.load(x + token * HIDDEN + k, k < HIDDEN, 0.0)), k < PADDED)


@triton.jit
def _up_tile(
    rows: tl.tensor, used: tl.tensor, targets: tl.tensor, codes: tl.tensor, scales: tl.tensor, expert: tl.tensor,
    first: tl.tensor, limit: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr,
    LINES: tl.constexpr, STEP: tl.constexpr, PADDED: tl.constexpr, DEAL: tl.constexpr,
) -> None:  # fmt: skip
    """Hidden values can be dealt for nothing, by the order in which W13's lines are read."""
    values, side = paired(first, LINES)
    outputs = first + tl.arange(0, LINES // 2)[:, None]
    lines = (2 * expert + side) * WIDTH + tl.minimum(dealt(values) if DEAL else values, WIDTH - 1)
    hidden = activate(multiply_tiles(rows, used, codes, scales, lines, HIDDEN, BITS, STEP), limit)
    if PADDED > WIDTH:
        hidden = tl.where(dealt(outputs) < WIDTH, hidden, 0.0)
    tl.store(targets[None, :] + outputs, hidden, used[None, :] & (outputs < PADDED))


@kernel("x", "inputs", "hidden", "shared_hidden", "codes", "scales", "shared_codes")
def _sorted_up(
    x: tl.tensor, inputs: tl.tensor, order: tl.tensor, tiles: tl.tensor, hidden: tl.tensor, shared_hidden: tl.tensor,
    tokens: tl.tensor, limit: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor,
    shared_scales: tl.tensor, BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, STRIDE: tl.constexpr, PADDED: tl.constexpr, DEAL: tl.constexpr,
    STEP: tl.constexpr, LINES: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`inputs` is x as the routed experts take it, with `STRIDE` columns. `hidden` is in the sorted order."""
    ACROSS: tl.constexpr = (2 * max(PADDED, SHARED_WIDTH) + LINES - 1) // LINES
    tile, first, i = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * (LINES // 2), tl.arange(0, ROWS)
    shared_tiles = tl.cdiv(tokens, ROWS) if SHARED_WIDTH else 0
    await_inputs(PDL)
    if tile >= shared_tiles:
        line = tiles + 3 * (tile - shared_tiles)
        expert, places, left = tl.load(line), tl.load(line + 1).to(tl.int64) + i, tl.load(line + 2)
        if (left > 0) & (first < PADDED):
            rows = inputs + (tl.load(order + places, i < left, 0) // TOP_K).to(tl.int64) * STRIDE
            _up_tile(
                rows, i < left, hidden + places * PADDED, codes, scales, expert, first, limit, HIDDEN, WIDTH, BITS,
                LINES, STEP, PADDED, DEAL,
            )  # fmt: skip
    elif SHARED_WIDTH:
        token = tile.to(tl.int64) * ROWS + i
        if first < SHARED_WIDTH:
            _up_tile(
                x + token * HIDDEN, token < tokens, shared_hidden + token * SHARED_WIDTH, shared_codes, shared_scales,
                0, first, limit, HIDDEN, SHARED_WIDTH, SHARED_BITS, LINES, 0, SHARED_WIDTH, False,
            )  # fmt: skip


@kernel("hidden", "shared_hidden", "parts", "codes", "scales", "shared_codes")
def _sorted_down(
    hidden: tl.tensor, shared_hidden: tl.tensor, order: tl.tensor, tiles: tl.tensor, parts: tl.tensor,
    tokens: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor, shared_scales: tl.tensor,
    BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr, LINES: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` has a line for each route, in the router's order, and then one for each token's shared expert."""
    ACROSS: tl.constexpr = (HIDDEN + LINES - 1) // LINES
    tile, i = tl.program_id(0) // ACROSS, tl.arange(0, ROWS)
    outputs = tl.program_id(0) % ACROSS * LINES + tl.arange(0, LINES)
    lines, inside = tl.minimum(outputs, HIDDEN - 1), outputs[:, None] < HIDDEN
    shared_tiles = tl.cdiv(tokens, ROWS) if SHARED_WIDTH else 0
    await_inputs(PDL)
    if tile >= shared_tiles:
        line = tiles + 3 * (tile - shared_tiles)
        expert, places, left = tl.load(line), tl.load(line + 1).to(tl.int64) + i, tl.load(line + 2)
        if left > 0:
            route = tl.load(order + places, i < left, 0).to(tl.int64)
            rows = hidden + places * PADDED
            sums = multiply_tiles(rows, i < left, codes, scales, expert * HIDDEN + lines, WIDTH, BITS, STEP)
            tl.store(parts + route[None, :] * HIDDEN + outputs[:, None], sums, inside & (i[None, :] < left))
    elif SHARED_WIDTH:
        token = tile.to(tl.int64) * ROWS + i
        shared_rows, used = shared_hidden + token * SHARED_WIDTH, token < tokens
        shared = multiply_tiles(shared_rows, used, shared_codes, shared_scales, lines, SHARED_WIDTH, SHARED_BITS, 0)
        tl.store(parts + (tokens * TOP_K + token[None, :]) * HIDDEN + outputs[:, None], shared, inside & used[None, :])


@kernel("parts", "out")
def _add_routes(
    parts: tl.tensor, numbers: tl.tensor, weights: tl.tensor, out: tl.tensor, first_expert: tl.tensor, count: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    sums = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        route = token * TOP_K + place
        expert = tl.load(numbers + route) - first_expert
        here = (expert >= 0) & (expert < count)
        part = tl.load(parts + route * HIDDEN + k, here & (k < HIDDEN), 0.0)
        sums += tl.where(here, tl.load(weights + route), 0.0) * part.to(tl.float32)
    if SHARED:
        sums += tl.load(parts + (tokens * TOP_K + token) * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + k, sums, k < HIDDEN)


def mix_sorted(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """`fused_moe` of contiguous tensors. In bfloat16, an expert's output is rounded before it is weighted."""
    w13, w2 = layers(experts)
    (tokens, size), top_k, (width, shared_width) = x.shape, routes.experts.shape[1], widths(w13)
    total, count, sizes = tokens * top_k, len(w13.codes), (size, width, shared_width, top_k)
    up, down = _tiles(total / experts.total, w13.bits, x.dtype)

    order, tiles = routes.experts.new_empty(total), routes.experts.new_empty(total // up.rows + count, 3)
    copy = x.new_empty(tokens, cdiv(size, up.step) * up.step) if w13.bits == 4 else None
    launch(
        _sort_routes, (count + (0 if copy is None else tokens),), routes.experts, order, tiles, x, copy, total,
        experts.first, count, size, up.step, up.rows, 2048, num_warps=8,
    )  # fmt: skip

    inputs = x if copy is None else copy
    padded = cdiv(width, down.step) * down.step if w2.bits == 4 else width
    hidden, shared_hidden = x.new_empty(total, padded), x.new_empty(tokens, shared_width) if shared_width else None
    all_tiles = len(tiles) + (cdiv(tokens, up.rows) if shared_width else 0)
    launch(
        _sorted_up, (all_tiles * cdiv(2 * max(padded, shared_width), up.lines),), x, inputs, order, tiles, hidden,
        shared_hidden, tokens, float(experts.limit), *w13, *sizes, inputs.shape[1], padded, w2.bits == 4, up.step,
        **up.options(x, w13.bits, w13.shared_bits or w13.bits),
    )  # fmt: skip
    del copy, inputs

    kind = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # A part may pass float16's range.
    parts, out = x.new_empty(total + (tokens if shared_width else 0), size, dtype=kind), torch.empty_like(x)
    launch(
        _sorted_down, (all_tiles * cdiv(size, down.lines),), hidden, shared_hidden, order, tiles, parts, tokens, *w2,
        *sizes, padded, down.step, **down.options(x, w2.bits, w2.shared_bits or w2.bits),
    )  # fmt: skip
    args = (parts, *routes, out, experts.first, count, size, top_k, shared_width > 0, 1024)
    launch(_add_routes, (tokens, cdiv(size, 1024)), *args)
    return out
