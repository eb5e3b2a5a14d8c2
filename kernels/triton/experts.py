"""A mixture of experts for a few tokens: two launches, in the router's order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.fragments import (
    CHUNK,
    ROWS,
    Shape,
    after_loads,
    chunks_from,
    count_chunks,
    load_inputs,
    load_weights,
    multiply_chunks,
    multiply_lines,
)
from enfilade.kernels.triton.gating import activate, layers, paired, widths
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.sorted_experts import mix_sorted


@triton.jit
def _hidden_values(
    x: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, expert: tl.tensor, first: tl.tensor,
    limit: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, LINES: tl.constexpr,
    CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values, side = paired(first, LINES)
    lines = (2 * expert + side) * WIDTH + (tl.minimum(values, WIDTH - 1) if WIDTH % (LINES // 2) else values)
    rows = tl.arange(0, ROWS)
    sums = multiply_lines(x, rows, used, HIDDEN, codes, scales, lines, HIDDEN, BITS, CHUNKS, WARPS, AHEAD, AWAIT)
    return activate(tl.sum(sums, 0), limit)


@kernel("x", "codes", "shared_codes", "hidden")
def _experts_up(
    x: tl.tensor, numbers: tl.tensor, hidden: tl.tensor, tokens: tl.tensor, first_expert: tl.tensor, count: tl.tensor,
    limit: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor, shared_scales: tl.tensor,
    BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, PLACES: tl.constexpr, LINES: tl.constexpr, CHUNKS: tl.constexpr,
    WARPS: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's line of `hidden` holds the values of each of its routes, and then the shared expert's.

    The first route to an expert does the work of all the others. The shared expert's programs come before all routes,
    since they can load their weights while the router runs.
    """
    STRIDE: tl.constexpr = TOP_K * WIDTH + SHARED_WIDTH
    first, route = tl.program_id(0) * (LINES // 2), tl.program_id(1) - (SHARED_WIDTH > 0)
    rows, outputs = tl.arange(0, ROWS), first + tl.arange(0, LINES // 2)
    if (route < 0) & (first < SHARED_WIDTH):
        if SHARED_WIDTH > 0:
            shared = _hidden_values(
                x, rows < tokens, shared_codes, shared_scales, 0, first, limit, HIDDEN, SHARED_WIDTH, SHARED_BITS,
                LINES, WARPS, WARPS, 2, PDL,
            )  # fmt: skip
            inside = (rows[None, :] < tokens) & (outputs[:, None] < SHARED_WIDTH)
            tl.store(hidden + rows[None, :] * STRIDE + TOP_K * WIDTH + outputs[:, None], shared, inside)
    else:
        await_inputs(PDL)
        places = tl.arange(0, PLACES)[None, :]
        routes, real = rows[:, None] * TOP_K + places, (rows[:, None] < tokens) & (places < TOP_K)
        number = tl.load(numbers + route, route >= 0, -1)
        same, expert = real & (tl.load(numbers + routes, real) == number), number - first_expert
        # A bit for each token that takes the expert, and higher bits if an earlier route does.
        takers = tl.sum(tl.max(tl.where(same, tl.where(routes < route, 1 << ROWS.value, 1), 0), 1) << rows)
        if (expert >= 0) & (expert < count) & (first < WIDTH) & (takers < 1 << ROWS.value):
            values = _hidden_values(
                x, (takers >> rows & 1) != 0, codes, scales, expert, first, limit, HIDDEN, WIDTH, BITS, LINES, CHUNKS,
                WARPS, AHEAD, False,
            )  # fmt: skip
            at = (rows[:, None] * STRIDE + places * WIDTH)[None, :, :] + outputs[:, None, None]
            tl.store(hidden + at, values[:, :, None], same[None, :, :] & (outputs[:, None, None] < WIDTH))


@triton.jit
def _by_warp(sums: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Add up each warp's own chunks."""
    return tl.sum(tl.reshape(sums, (sums.shape[0] // WARPS, WARPS, sums.shape[1], sums.shape[2])), 0)


@triton.jit
def _add_wide_routes(
    total: tl.tensor, hidden: tl.tensor, numbers: tl.tensor, weights: tl.tensor, first_expert: tl.tensor,
    count: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, BITS: tl.constexpr, HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One route after another, skipping those that lead elsewhere."""
    rows = tl.arange(0, ROWS)
    for place in range(TOP_K):
        expert = tl.load(numbers + place) - first_expert
        if (expert >= 0) & (expert < count):
            sums = multiply_lines(
                hidden + place * WIDTH, rows, rows == 0, 0, codes, scales, expert * HIDDEN + lines, WIDTH, BITS, CHUNKS,
                WARPS, AHEAD, False,
            )  # fmt: skip
            total += _by_warp(sums, WARPS) * tl.load(weights + place)
    return total


@triton.jit
def _add_narrow_routes(
    total: tl.tensor, hidden: tl.tensor, numbers: tl.tensor, weights: tl.tensor, first_expert: tl.tensor,
    count: tl.tensor, codes: tl.tensor, scales: tl.tensor, lines: tl.tensor, BITS: tl.constexpr, HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The chunks of all routes are taken as one long line, and those that lead elsewhere are masked."""
    EACH: tl.constexpr = (WIDTH - 1) // CHUNK + 1
    STEPS: tl.constexpr = (TOP_K * EACH - 1) // CHUNKS + 1
    steps: tl.tuple = ()
    for step in tl.static_range(STEPS):
        i = step * CHUNKS + tl.arange(0, CHUNKS)[:, None]
        places = tl.minimum(i // EACH, TOP_K - 1)
        expert = tl.load(numbers + places) - first_expert
        steps += ((places, i % EACH, expert, (i < TOP_K * EACH) & (expert >= 0) & (expert < count)),)
    tiles: tl.tuple = ()
    for step in tl.static_range(-AHEAD, STEPS):
        if step + AHEAD < STEPS:
            places, chunks, expert, here = steps[step + AHEAD]
            tiles += (load_weights(codes, scales, expert * HIDDEN + lines[None, :], chunks, here, WIDTH, BITS, WARPS),)
        if step >= 0:
            places, chunks, expert, here = steps[step]
            rows = places + tl.zeros((1, ROWS), tl.int32)
            inputs = load_inputs(hidden, rows, chunks, here, WIDTH, WIDTH, BITS, WARPS)
            weight = tl.load(weights + places, here, 0.0)[:, :, None]
            if BITS == 4 or after_loads(codes, step):
                total += _by_warp(multiply_chunks(tiles[step][0], tiles[step][1], inputs, BITS) * weight, WARPS)
    return total


@kernel("hidden", "codes", "shared_codes", "out")
def _experts_down(
    hidden: tl.tensor, numbers: tl.tensor, weights: tl.tensor, out: tl.tensor, first_expert: tl.tensor,
    count: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor, shared_scales: tl.tensor,
    BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, SHARED_CHUNKS: tl.constexpr, SHARED_FIRST: tl.constexpr,
    LINES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some outputs of one token, which is the first row of each dot.

    Programs of the same lines are neighbours, so that L2 serves an expert that several tokens take. Taking the shared
    expert first frees its registers, and taking it last lets the routes' loads start sooner.
    """
    token, outputs = tl.program_id(0), tl.program_id(1) * LINES + tl.arange(0, LINES)
    lines = tl.minimum(outputs, HIDDEN - 1) if HIDDEN % LINES else outputs
    hidden += token * (TOP_K * WIDTH + SHARED_WIDTH)
    total = tl.zeros((WARPS, LINES, ROWS), tl.float32)
    if SHARED_WIDTH > 0:
        chunks, live = chunks_from(0, SHARED_WIDTH, SHARED_CHUNKS)
        tile, scale = load_weights(
            shared_codes, shared_scales, lines[None, :], chunks, live, SHARED_WIDTH, SHARED_BITS, WARPS
        )
    await_inputs(PDL)
    if SHARED_WIDTH > 0:
        rows = tl.zeros((1, ROWS), tl.int32)
        inputs = load_inputs(hidden + TOP_K * WIDTH, rows, chunks, live, 0, SHARED_WIDTH, SHARED_BITS, WARPS)
        if SHARED_FIRST:
            total += _by_warp(multiply_chunks(tile, scale, inputs, SHARED_BITS), WARPS)
    add_routes: tl.constexpr = _add_wide_routes if WIDTH // CHUNK >= 2 * CHUNKS else _add_narrow_routes
    total = add_routes(
        total, hidden, numbers + token * TOP_K, weights + token * TOP_K, first_expert, count, codes, scales, lines,
        BITS, HIDDEN, WIDTH, TOP_K, CHUNKS, WARPS, AHEAD,
    )  # fmt: skip
    if SHARED_WIDTH > 0 and not SHARED_FIRST:
        total += _by_warp(multiply_chunks(tile, scale, inputs, SHARED_BITS), WARPS)
    total = tl.sum(tl.where(tl.arange(0, ROWS)[None, None, :] == 0, total, 0.0), 2)
    tl.store(out + token * HIDDEN + outputs, tl.sum(total, 0), outputs < HIDDEN)


def fused_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    x, routes = x.contiguous(), Routes(routes.experts.contiguous(), routes.weights.contiguous())
    (tokens, size), top_k = x.shape, routes.experts.shape[1]
    if not tokens:
        return torch.empty_like(x)
    if tokens > ROWS.value or x.dtype == torch.float32:
        return mix_sorted(x, routes, experts)
    w13, w2 = layers(experts)
    (width, shared_width), here = widths(w13), (experts.first, len(w13.codes))
    sizes = (size, width, shared_width, top_k)
    hidden, out = x.new_empty(tokens, top_k * width + shared_width), torch.empty_like(x)

    up = (Shape(16, 8, 4, ahead=0) if w13.bits == 4 else Shape(16, 8, 4, registers=128)).within(size)
    launch(
        _experts_up, (cdiv(2 * max(width, shared_width), up.lines), tokens * top_k + bool(shared_width)), x,
        routes.experts, hidden, tokens, *here, float(experts.limit), *w13, *sizes, power_of_two(top_k), **up.options(),
    )  # fmt: skip
    # With several tokens there are more programs than fit the card, so small ones do better than quick ones.
    small = tokens > 2 and w2.bits == 4 and max(width, shared_width) <= 512
    down = (Shape(16, 4, 4, ahead=2, registers=64) if small else Shape(16, 8, 4)).within(top_k * width)
    launch(
        _experts_down, (tokens, cdiv(size, down.lines)), hidden, *routes, out, *here, *w2, *sizes,
        max(power_of_two(count_chunks(shared_width)), down.warps), small, **down.options(),
    )  # fmt: skip
    return out
