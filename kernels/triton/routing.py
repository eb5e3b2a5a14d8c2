"""The router: float32 logits, then one warp for each token's choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Router, Routes
from enfilade.kernels.triton.fragments import (
    ROWS,
    Shape,
    chunks_from,
    count_chunks,
    load_inputs,
    load_weights,
    multiply_chunks,
)
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.projections import project
from enfilade.kernels.triton.unpacking import operands

FEW_TOKENS = 64


@kernel("x", "weight", "parts")
def _router_parts(
    x: tl.tensor, weight: tl.tensor, parts: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr, HIDDEN: tl.constexpr,
    LINES: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The weight is too short to fill the card, so its columns are split. `parts` is [tokens, splits, experts]."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[None, :]
    chunks, live = chunks_from(split * CHUNKS, HIDDEN, CHUNKS)
    tile, _ = load_weights(weight, None, tl.minimum(lines, EXPERTS - 1)[None, :], chunks, live, HIDDEN, 16, WARPS)
    await_inputs(PDL)
    inputs = load_inputs(x, rows, chunks, live & (rows < tokens), HIDDEN, HIDDEN, 16, WARPS)
    sums = tl.sum(multiply_chunks(tile, None, inputs, 16), 0)
    at = (rows * splits + split) * EXPERTS + lines[:, None]
    tl.store(parts + at, sums, (rows < tokens) & (lines[:, None] < EXPERTS))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of `1 + small`, which would otherwise swamp a very negative logit."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + small * tl.where(rounded == 0.0, 1.0, tl.log(1.0 + small) / tl.maximum(rounded, 1e-30))


@kernel("parts", "bias")
def _choose_experts(
    parts: tl.tensor, bias: tl.tensor, table: tl.tensor, ids: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    scale: tl.tensor, vocabulary: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SPLITS: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr, BLOCK: tl.constexpr, PLACES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    LOWEST: tl.constexpr = -(2**31)
    token, i, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PLACES)
    offsets = 0.0 if bias is None else tl.load(bias + i, i < EXPERTS, 0.0)
    await_inputs(PDL)
    if table is not None:
        line = tl.minimum(tl.maximum(tl.load(ids + token), 0), vocabulary - 1).to(tl.int64)
        chosen = tl.load(table + line * TOP_K + places, places < TOP_K, 0).to(tl.int32)
    logits = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(parts + (token * SPLITS + split) * EXPERTS + i, i < EXPERTS, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sqrt(_softplus(logits))
    if table is None:
        # Integers in the order of the reals, in which NaN too has a place.
        bits = (scores + offsets).to(tl.int32, bitcast=True)
        keys = tl.where(i < EXPERTS, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST + 1), LOWEST)
        chosen = tl.zeros((PLACES,), tl.int32)
        for place in tl.static_range(TOP_K):
            best = tl.min(tl.where(keys == tl.max(keys), i, BLOCK))
            keys = tl.where(i == best, LOWEST, keys)
            chosen = tl.where(places == place, best, chosen)
    picked = tl.where(places < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if NORMALISE:
        picked /= tl.sum(picked) + 1e-20
    tl.store(experts + token * TOP_K + places, chosen, places < TOP_K)
    tl.store(weights + token * TOP_K + places, picked * scale, places < TOP_K)


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, parts that are still to be added, experts]"""
    tokens, (count, hidden) = len(x), weight.shape
    if tokens > FEW_TOKENS or x.dtype == torch.float32:
        return project(x, weight, 1, True)[:, None]
    shape = Shape(16, 4, 4).within(hidden)
    splits = cdiv(count_chunks(hidden), shape.chunks)
    parts = x.new_empty(tokens, splits, count, dtype=torch.float32)
    grid = (cdiv(count, shape.lines), splits, cdiv(tokens, ROWS.value))
    args = (x.contiguous(), operands(weight)[0], parts, tokens, count, hidden, shape.lines, shape.chunks, shape.warps)
    launch(_router_parts, grid, *args, num_warps=shape.warps)
    return parts


def choose_experts(parts: Tensor, router: Router, ids: Tensor | None) -> Routes:
    """`route` from its logits, which are float32 [tokens, parts that are still to be added, experts]."""
    tokens, count, top_k, table = len(parts), len(router.weight), router.top_k, router.table
    routes = Routes(parts.new_empty(tokens, top_k, dtype=torch.int32), parts.new_empty(tokens, top_k))
    choice: tuple[Tensor | None, ...] = (router.bias, None, None)
    if table is not None:
        if ids is None:
            raise ValueError("a router with a table needs the tokens' ids")
        choice = (None, table.contiguous(), ids.contiguous())
    launch(
        _choose_experts, (tokens,), parts, *choice, *routes, float(router.scale), 0 if table is None else len(table),
        count, top_k, parts.shape[1], router.softmax, router.normalise, power_of_two(count), power_of_two(top_k),
        num_warps=1,
    )  # fmt: skip
    return routes


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    return choose_experts(_logits(x, router.weight), router, ids)
