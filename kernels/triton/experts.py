"""`fused_moe` for a few tokens: two launches, with no sort. A route is one token's choice of one expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import stream_experts
from enfilade.kernels.formats import layout_of
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.triton.fragments import (
    BLOCK_M,
    CHUNK,
    Shape,
    after_loads,
    chunks_from,
    count_chunks,
    load_inputs,
    load_weights,
    multiply_channels,
    multiply_chunks,
)
from enfilade.kernels.triton.gating import activate, expert_operands, paired, widths
from enfilade.kernels.triton.launching import (
    await_inputs,
    await_inputs_first,
    cdiv,
    gpu_info,
    kernel,
    launch,
    power_of_two,
)
from enfilade.kernels.triton.sorted_experts import sorted_moe
from enfilade.kernels.triton.unpacking import Weight, row_factors


@triton.jit
def _hidden_values(
    w: Weight, bias: tl.tensor, expert: tl.tensor, first: tl.tensor, x: tl.tensor, used: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr,
    AHEAD: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values, side = paired(first, BLOCK_N)
    channels = (2 * expert + side) * WIDTH + (tl.minimum(values, WIDTH - 1) if WIDTH % (BLOCK_N // 2) else values)
    if bias is not None:
        offsets = tl.load(bias + channels[:, None])
    acc = multiply_channels(w, channels, x, tl.arange(0, BLOCK_M), used, w.COLUMNS, CHUNKS, WARPS, AHEAD, AWAIT)
    sums = tl.sum(acc, 0)
    if bias is not None:
        sums += offsets
    return activate(sums, limit, ACTIVATION)


@kernel("x", "w", "shared_w", "hidden")
def _experts_up(
    x: tl.tensor, topk_ids: tl.tensor, hidden: tl.tensor, tokens: tl.tensor, first_expert: tl.tensor,
    num_experts: tl.tensor, limit: tl.tensor, w: Weight, shared_w: Weight, bias: tl.tensor, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """W13 and the gate. A token's row of `hidden` holds the values of each of its routes, then the shared expert's.

    The first route to an expert does the work of all the others. The shared expert's programs come before all routes,
    since they can load their weights while the router runs.
    """
    STRIDE: tl.constexpr = TOP_K * WIDTH + SHARED_WIDTH
    first, route = tl.program_id(0) * (BLOCK_N // 2), tl.program_id(1) - (SHARED_WIDTH > 0)
    rows, outputs = tl.arange(0, BLOCK_M), first + tl.arange(0, BLOCK_N // 2)
    if (route < 0) & (first < SHARED_WIDTH):
        if SHARED_WIDTH > 0:
            used = rows < tokens
            shared = _hidden_values(
                shared_w, None, 0, first, x, used, limit, ACTIVATION, SHARED_WIDTH, BLOCK_N, WARPS, WARPS, 2, PDL
            )
            inside = (rows[None, :] < tokens) & (outputs[:, None] < SHARED_WIDTH)
            tl.store(hidden + rows[None, :] * STRIDE + TOP_K * WIDTH + outputs[:, None], shared, inside)
    else:
        await_inputs_first(PDL)  # `_experts_down` reads the routes before it waits.
        choices = tl.arange(0, BLOCK_TOP_K)[None, :]
        routes, real = rows[:, None] * TOP_K + choices, (rows[:, None] < tokens) & (choices < TOP_K)
        expert_id = tl.load(topk_ids + route, route >= 0, -1)
        same, expert = real & (tl.load(topk_ids + routes, real) == expert_id), expert_id - first_expert
        # A bit for each token that takes the expert, and higher bits if an earlier route does.
        takers = tl.sum(tl.max(tl.where(same, tl.where(routes < route, 1 << BLOCK_M.value, 1), 0), 1) << rows)
        if (expert >= 0) & (expert < num_experts) & (first < WIDTH) & (takers < 1 << BLOCK_M.value):
            taken = (takers >> rows & 1) != 0
            values = _hidden_values(
                w, bias, expert, first, x, taken, limit, ACTIVATION, WIDTH, BLOCK_N, CHUNKS, WARPS, AHEAD, False
            )
            at = (rows[:, None] * STRIDE + choices * WIDTH)[None, :, :] + outputs[:, None, None]
            tl.store(hidden + at, values[:, :, None], same[None, :, :] & (outputs[:, None, None] < WIDTH))


@triton.jit
def _by_warp(acc: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Add up each warp's own chunks."""
    return tl.sum(tl.reshape(acc, (acc.shape[0] // WARPS, WARPS, acc.shape[1], acc.shape[2])), 0)


@triton.jit
def _add_wide_routes(
    total: tl.tensor, hidden: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, first_expert: tl.tensor,
    num_experts: tl.tensor, w: Weight, channels: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
    CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add one route after another, and skip those whose expert is on another rank."""
    await_inputs(AWAIT)
    rows = tl.arange(0, BLOCK_M)
    for choice in range(TOP_K):
        expert = tl.load(topk_ids + choice) - first_expert
        if (expert >= 0) & (expert < num_experts):
            inputs = hidden + choice * w.COLUMNS
            acc = multiply_channels(
                w, expert * HIDDEN + channels, inputs, rows, rows == 0, 0, CHUNKS, WARPS, AHEAD, False
            )
            total += _by_warp(acc, WARPS) * tl.load(topk_weights + choice)
    return total


@triton.jit
def _add_narrow_routes(
    total: tl.tensor, hidden: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, first_expert: tl.tensor,
    num_experts: tl.tensor, w: Weight, channels: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
    CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Treat the chunks of all routes as one long K dimension, and mask those whose expert is on another rank.

    With `AWAIT` it waits for the hidden values only once it has loaded its first tiles. So it reads the routes past L1.
    """
    EACH: tl.constexpr = (w.COLUMNS - 1) // CHUNK + 1
    STEPS: tl.constexpr = (TOP_K * EACH - 1) // CHUNKS + 1
    steps: tl.tuple = ()
    for step in tl.static_range(STEPS):
        i = step * CHUNKS + tl.arange(0, CHUNKS)[:, None]
        choices = tl.minimum(i // EACH, TOP_K - 1)
        expert = tl.load(topk_ids + choices, cache_modifier=".cg") - first_expert
        steps += ((choices, i % EACH, expert, (i < TOP_K * EACH) & (expert >= 0) & (expert < num_experts)),)
    tiles: tl.tuple = ()
    for step in tl.static_range(-AHEAD, STEPS):
        if step + AHEAD < STEPS:
            choices, chunks, expert, is_local = steps[step + AHEAD]
            own = tl.where(is_local, expert, 0) * HIDDEN + channels[None, :]
            factors = row_factors(w, own[:, :, None], hidden.dtype.element_ty)
            tiles += ((load_weights(w, own, chunks, is_local, WARPS), factors),)
        if step >= 0:
            await_inputs(AWAIT and step == 0)
            choices, chunks, expert, is_local = steps[step]
            rows = choices + tl.zeros((1, BLOCK_M), tl.int32)
            inputs = load_inputs(w, hidden, rows, chunks, is_local, w.COLUMNS, WARPS)
            weight = tl.load(topk_weights + choices, is_local, 0.0)[:, :, None]
            if w.BITS == 4 or after_loads(w.codes, step):
                total += _by_warp(multiply_chunks(w, tiles[step][0], inputs) * (tiles[step][1] * weight), WARPS)
    return total


@triton.jit
def _weighted_biases(
    bias: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, first_expert: tl.tensor, num_experts: tl.tensor,
    channels: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(channels.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(topk_ids + choice) - first_expert
        is_local = (expert >= 0) & (expert < num_experts)
        weight = tl.where(is_local, tl.load(topk_weights + choice), 0.0)
        total += weight * tl.load(bias + expert * HIDDEN + channels, is_local, 0.0)
    return total


@triton.jit
def _shared_output(
    w: Weight, tile: tl.tuple, factors: tl.tensor, hidden: tl.tensor, weight: tl.tensor, chunks: tl.tensor,
    live: tl.tensor, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if weight is not None:
        factors *= tl.load(weight)
    inputs = load_inputs(w, hidden, tl.zeros((1, BLOCK_M), tl.int32), chunks, live, 0, WARPS)
    return _by_warp(multiply_chunks(w, tile, inputs), WARPS) * factors


@kernel("hidden", "w", "shared_w", "out")
def _experts_down(
    hidden: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, shared_weights: tl.tensor, out: tl.tensor,
    first_expert: tl.tensor, num_experts: tl.tensor, w: Weight, shared_w: Weight, bias: tl.tensor, HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr, SHARED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, SHARED_CHUNKS: tl.constexpr,
    SHARED_FIRST: tl.constexpr, BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """W2 and the weighted sum, for some output channels of one token, which is the first row of each dot.

    Programs with the same channels are neighbours, so that L2 serves an expert that several tokens take. Taking the
    shared expert first frees its registers, and taking it last lets the routes' loads start sooner.
    """
    token, outputs = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    channels = tl.minimum(outputs, HIDDEN - 1) if HIDDEN % BLOCK_N else outputs
    hidden += token * (TOP_K * WIDTH + SHARED_WIDTH)
    total = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    if SHARED_WIDTH > 0:
        chunks, live = chunks_from(0, SHARED_WIDTH, SHARED_CHUNKS)
        tile = load_weights(shared_w, channels[None, :], chunks, live, WARPS)
        factors = row_factors(shared_w, channels[None, :, None], hidden.dtype.element_ty)
        shared_hidden = hidden + TOP_K * WIDTH
        shared_weight = None if shared_weights is None else shared_weights + token
    topk_ids, topk_weights = topk_ids + token * TOP_K, topk_weights + token * TOP_K
    WAITS_FIRST: tl.constexpr = (SHARED_WIDTH > 0 and SHARED_FIRST) or bias is not None
    await_inputs(PDL and WAITS_FIRST)
    if bias is not None:
        biases = _weighted_biases(bias, topk_ids, topk_weights, first_expert, num_experts, channels, HIDDEN, TOP_K)
    if SHARED_WIDTH > 0 and SHARED_FIRST:
        total += _shared_output(shared_w, tile, factors, shared_hidden, shared_weight, chunks, live, WARPS)
    add_routes: tl.constexpr = _add_wide_routes if WIDTH // CHUNK >= 2 * CHUNKS else _add_narrow_routes
    total = add_routes(
        total, hidden, topk_ids, topk_weights, first_expert, num_experts, w, channels, HIDDEN, TOP_K, CHUNKS, WARPS,
        AHEAD, PDL and not WAITS_FIRST,
    )  # fmt: skip
    if SHARED_WIDTH > 0 and not SHARED_FIRST:
        total += _shared_output(shared_w, tile, factors, shared_hidden, shared_weight, chunks, live, WARPS)
    result = tl.sum(tl.sum(tl.where(tl.arange(0, BLOCK_M)[None, None, :] == 0, total, 0.0), 2), 0)
    if bias is not None:
        result += biases
    tl.store(out + token * HIDDEN + outputs, result, outputs < HIDDEN)


def _shapes(experts: Experts, tokens: int) -> tuple[Shape, Shape, bool]:
    """For W13 and W2, and whether W2 takes the shared expert first."""
    up = Shape(16, 8, 4, ahead=0) if layout_of(experts.w13).bits == 4 else Shape(16, 8, 4, registers=128)
    if tokens == 1 and isinstance(experts.w2, Tensor) and not experts.shared and experts.w2.shape[2] <= 1024:
        return up, Shape(16, 16, 16), False  # More warps load more of the weight before they wait.
    # Several tokens make more programs than the GPU holds at once, so programs with few registers do better.
    small = tokens > 2 and layout_of(experts.w2).bits == 4 and max(widths(experts)) <= 512
    return up, Shape(16, 4, 4, ahead=2, registers=64) if small else Shape(16, 8, 4), small


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    x = x.contiguous()
    routes = routes._replace(experts=routes.experts.contiguous(), weights=routes.weights.contiguous())
    tokens, size = x.shape
    top_k = routes.experts.shape[1]
    out = torch.empty_like(x, dtype=torch.float32 if float32 else x.dtype)
    if not tokens:
        return out
    if stream_experts.takes(x, routes, experts):
        return stream_experts.stream_experts(x, routes, experts, out, gpu_info(x.device).num_sms)
    if tokens > BLOCK_M.value or x.dtype == torch.float32:
        return sorted_moe(x, routes, experts, out)
    w13, w2 = expert_operands(experts)
    width, shared_width = widths(experts)
    local_experts = (experts.first, experts.w13.shape[0])
    sizes = (width, shared_width, top_k)
    hidden = x.new_empty(tokens, top_k * width + shared_width)

    up, down, shared_first = _shapes(experts, tokens)
    up, down = up.within(size), down.within(top_k * width)
    launch(
        _experts_up, (cdiv(2 * max(width, shared_width), up.channels), tokens * top_k + bool(shared_width)), x,
        routes.experts, hidden, tokens, *local_experts, float(experts.limit), *w13, experts.w13_bias,
        experts.activation.value, *sizes, power_of_two(top_k), **up.options(),
    )  # fmt: skip
    launch(
        _experts_down, (tokens, cdiv(size, down.channels)), hidden, *routes, out, *local_experts, *w2,
        experts.w2_bias, size, *sizes, max(power_of_two(count_chunks(shared_width)), down.warps), shared_first,
        **down.options(),
    )  # fmt: skip
    return out
