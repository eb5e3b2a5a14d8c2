"""A mixture of experts for a few tokens: two launches, in the router's order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.fragments import (
    CHUNK,
    Shape,
    chunks_from,
    load_inputs,
    load_weights,
    multiply_chunks,
    multiply_lines,
    prefetch,
)
from enfilade.kernels.triton.gating import activate, layers, paired, widths
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.sorted_experts import mix_sorted

FEW_TOKENS = 32
UP, DOWN = Shape(16, 8, 4), Shape(16, 8, 4)
PF_UP, PF_DOWN = 1, 1
EXTRA_UP, EXTRA_DOWN = {}, {}


@triton.jit
def _prefetch_lines(
    codes: tl.tensor, scales: tl.tensor, first: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr,
    BITS: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    first = first.to(tl.int64)
    if BITS == 4:
        prefetch(scales + first * (COLUMNS // 32), LINES * COLUMNS // 32, HOPPER)
        prefetch(codes + first * (COLUMNS // 2), LINES * COLUMNS // 2, HOPPER)
    else:
        prefetch(codes + first * COLUMNS, LINES * COLUMNS, HOPPER)


@triton.jit
def _hidden_values(
    x: tl.tensor, rows: tl.tensor, used: tl.tensor, codes: tl.tensor, scales: tl.tensor, expert: tl.tensor,
    first: tl.tensor, limit: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr,
    LINES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, HOPPER: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values, side = paired(first, LINES)
    if WIDTH % (LINES // 2):
        values = tl.minimum(values, WIDTH - 1)
    else:
        for half in tl.static_range(2):
            _prefetch_lines(codes, scales, (2 * expert + half) * WIDTH + first, LINES // 2, HIDDEN, BITS, HOPPER)
    lines = (2 * expert + side) * WIDTH + values
    sums = multiply_lines(x, rows, used, HIDDEN, codes, scales, lines, HIDDEN, BITS, CHUNKS, WARPS, AWAIT)
    return activate(sums, limit)


@kernel("x", "codes", "shared_codes", "hidden")
def _experts_up(
    x: tl.tensor, numbers: tl.tensor, hidden: tl.tensor, tokens: tl.tensor, first_expert: tl.tensor, count: tl.tensor,
    limit: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor, shared_scales: tl.tensor,
    BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, PLACES: tl.constexpr, LINES: tl.constexpr, CHUNKS: tl.constexpr,
    WARPS: tl.constexpr, ROWS: tl.constexpr, c2, s2, PF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's line of `hidden` holds the values of each of its routes, and then the shared expert's.

    Within a block of tokens, the first route to an expert does the work of all the others.
    """
    STRIDE: tl.constexpr = TOP_K * WIDTH + SHARED_WIDTH
    first, route = tl.program_id(0) * (LINES // 2), tl.program_id(1) - (SHARED_WIDTH > 0)
    block = tl.program_id(2) * ROWS
    rows, outputs = block + tl.arange(0, ROWS), first + tl.arange(0, LINES // 2)
    if route < 0:
        if SHARED_WIDTH > 0:
            if first < SHARED_WIDTH:
                values = _hidden_values(
                    x, rows, rows < tokens, shared_codes, shared_scales, 0, first, limit, HIDDEN, SHARED_WIDTH,
                    SHARED_BITS, LINES, CHUNKS, WARPS, PDL and PF % 2 == 1, PDL,
                )  # fmt: skip
                inside = (rows[None, :] < tokens) & (outputs[:, None] < SHARED_WIDTH)
                tl.store(hidden + rows[None, :] * STRIDE + TOP_K * WIDTH + outputs[:, None], values, inside)
            else:
                await_inputs(PDL)
    else:
        await_inputs(PDL)
        places = tl.arange(0, PLACES)[None, :]
        route += block * TOP_K
        routes = rows[:, None] * TOP_K + places
        real = (rows[:, None] < tokens) & (places < TOP_K)
        number = tl.load(numbers + route, route < tokens * TOP_K, -1)
        same = real & (tl.load(numbers + routes, real) == number)
        expert = number - first_expert
        if (expert >= 0) & (expert < count) & (first < WIDTH) & (tl.min(tl.where(same, routes, route)) == route):
            if PF >= 2:
                SHARE: tl.constexpr = HIDDEN * (LINES // 2) // WIDTH
                _prefetch_lines(c2, s2, expert * HIDDEN + tl.program_id(0) * SHARE, SHARE, WIDTH, BITS, PDL)
            used = tl.sum(tl.max(same.to(tl.int32), 1) << tl.arange(0, ROWS))
            found = _hidden_values(
                x, rows, (used >> tl.arange(0, ROWS) & 1) != 0, codes, scales, expert, first, limit, HIDDEN, WIDTH, BITS,
                LINES, CHUNKS, WARPS, PDL and PF % 2 == 1, False,
            )  # fmt: skip
            at = (rows[:, None] * STRIDE + places * WIDTH)[None, :, :] + outputs[:, None, None]
            tl.store(hidden + at, found[:, :, None], same[None, :, :] & (outputs[:, None, None] < WIDTH))


@kernel("hidden", "codes", "shared_codes", "out")
def _experts_down(
    hidden: tl.tensor, numbers: tl.tensor, weights: tl.tensor, out: tl.tensor, first_expert: tl.tensor,
    count: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared_codes: tl.tensor, shared_scales: tl.tensor,
    BITS: tl.constexpr, SHARED_BITS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, LINES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr,
    ROWS: tl.constexpr, SHARED_CHUNKS: tl.constexpr, PF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some outputs of one token. Its routes' chunks are taken as one long line, and every row of a dot is the token.

    Programs of the same lines are neighbours, so that L2 serves an expert that several tokens take.
    """
    EACH: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    token, first = tl.program_id(0), tl.program_id(1) * LINES
    outputs, rows = first + tl.arange(0, LINES), tl.zeros((1, ROWS), tl.int32)
    lines = tl.minimum(outputs, HIDDEN - 1) if HIDDEN % LINES else outputs
    hidden += token * (TOP_K * WIDTH + SHARED_WIDTH)
    numbers += token * TOP_K
    if SHARED_WIDTH > 0 and HIDDEN % LINES == 0:
        _prefetch_lines(shared_codes, shared_scales, first, LINES, SHARED_WIDTH, SHARED_BITS, PDL)
    await_inputs(PDL)
    if PF and HIDDEN % LINES == 0:
        for place in tl.static_range(TOP_K):
            ahead = tl.load(numbers + place) - first_expert
            if (ahead >= 0) & (ahead < count):
                _prefetch_lines(codes, scales, ahead * HIDDEN + first, LINES, WIDTH, BITS, PDL)
    zeros = tl.zeros((CHUNKS, LINES, ROWS), tl.float32)
    sums = zeros
    if SHARED_WIDTH > 0:
        shared = tl.zeros((SHARED_CHUNKS, LINES, ROWS), tl.float32)
        for start in tl.static_range(0, (SHARED_WIDTH + CHUNK - 1) // CHUNK, SHARED_CHUNKS):
            chunks, live = chunks_from(start, SHARED_WIDTH, SHARED_CHUNKS)
            tile, scale = load_weights(
                shared_codes, shared_scales, lines[None, :], chunks, live, SHARED_WIDTH, SHARED_BITS, WARPS
            )
            inputs = load_inputs(hidden + TOP_K * WIDTH, rows, chunks, live, 0, SHARED_WIDTH, SHARED_BITS, WARPS)
            shared = multiply_chunks(tile, scale, inputs, shared, SHARED_BITS)
    if EACH % CHUNKS == 0:
        for place in range(TOP_K):
            one = tl.load(numbers + place) - first_expert
            if (one >= 0) & (one < count):
                part = zeros
                for start in tl.static_range(0, EACH, CHUNKS):
                    these, all_live = chunks_from(start, WIDTH, CHUNKS)
                    w, s = load_weights(codes, scales, one * HIDDEN + lines[None, :], these, all_live, WIDTH, BITS, WARPS)
                    h = load_inputs(hidden + place * WIDTH, rows, these, all_live, 0, WIDTH, BITS, WARPS)
                    part = multiply_chunks(w, s, h, part, BITS)
                sums += part * tl.load(weights + token * TOP_K + place)
    else:
        for start in tl.static_range(0, TOP_K * EACH, CHUNKS):
            i = start + tl.arange(0, CHUNKS)[:, None]
            places = tl.minimum(i // EACH, TOP_K - 1)
            expert = tl.load(numbers + places) - first_expert
            here = (i < TOP_K * EACH) & (expert >= 0) & (expert < count)
            w, s = load_weights(codes, scales, expert * HIDDEN + lines[None, :], i % EACH, here, WIDTH, BITS, WARPS)
            h = load_inputs(hidden, places + rows, i % EACH, here, WIDTH, WIDTH, BITS, WARPS)
            weight = tl.load(weights + token * TOP_K + places, here, 0.0)
            sums += multiply_chunks(w, s, h, zeros, BITS) * weight[:, :, None]
    column = tl.arange(0, ROWS)[None, None, :] == 0
    total = tl.sum(tl.where(column, sums, 0.0), 2)
    if SHARED_WIDTH > 0:
        total = tl.sum(tl.reshape(total, (CHUNKS // SHARED_CHUNKS, SHARED_CHUNKS, LINES)), 0)
        total += tl.sum(tl.where(column, shared, 0.0), 2)
    tl.store(out + token * HIDDEN + outputs, tl.sum(total, 0), outputs < HIDDEN)


def mix_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    x, routes = x.contiguous(), Routes(routes.experts.contiguous(), routes.weights.contiguous())
    (tokens, size), top_k = x.shape, routes.experts.shape[1]
    if not tokens:
        return torch.empty_like(x)
    if tokens > FEW_TOKENS or x.dtype == torch.float32:
        return mix_sorted(x, routes, experts)
    w13, w2 = layers(experts)
    (width, shared_width), here = widths(w13), (experts.first, len(w13.codes))
    sizes = (size, width, shared_width, top_k)
    hidden, out = x.new_empty(tokens, top_k * width + shared_width), torch.empty_like(x)

    up = UP.within(size)
    programs = min(tokens, up.rows) * top_k + bool(shared_width)
    launch(
        _experts_up, (cdiv(2 * max(width, shared_width), up.lines), programs, cdiv(tokens, up.rows)), x, routes.experts,
        hidden, tokens, *here, float(experts.limit), *w13, *sizes, power_of_two(top_k), *up, w2.codes, w2.scales, PF_UP, num_warps=up.warps, **EXTRA_UP
    )  # fmt: skip
    down = DOWN.within(top_k * width)
    shared_chunks = max(down.within(shared_width).chunks, down.warps)
    launch(
        _experts_down, (tokens, cdiv(size, down.lines)), hidden, *routes, out, *here, *w2, *sizes, *down, shared_chunks,
        PF_DOWN, num_warps=down.warps, **EXTRA_DOWN
    )  # fmt: skip
    return out
