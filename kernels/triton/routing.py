"""The router: float32 logits, then one warp for each token's choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import relay
from enfilade.kernels.formats import as_packed
from enfilade.kernels.layouts import Router, Routes, Scoring
from enfilade.kernels.triton.fragments import (
    BLOCK_M,
    Shape,
    chunks_from,
    count_chunks,
    load_inputs,
    load_weights,
    multiply_chunks,
)
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.projections import project
from enfilade.kernels.triton.relay import hand_over
from enfilade.kernels.triton.unpacking import Weight, operand

FEW_TOKENS = 64
ONE_ROWS, ONE_COLUMNS = tl.constexpr(4), tl.constexpr(1024)
"""What a program of `route_one` takes of the weight."""
SOFTMAX, SIGMOID = tl.constexpr(Scoring.SOFTMAX.value), tl.constexpr(Scoring.SIGMOID.value)
LOWEST = tl.constexpr(-(2**31))
"""The key of what cannot be chosen."""


@kernel("x", "w", "split_logits")
def _router_splits(
    x: tl.tensor, w: Weight, split_logits: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Split-K logits, as [tokens, splits, experts]. Without splits the weight is too short to fill the GPU."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    channels = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    chunks, live = chunks_from(split * CHUNKS, w.COLUMNS, CHUNKS)
    tile = load_weights(w, tl.minimum(channels, EXPERTS - 1)[None, :], chunks, live, WARPS)
    await_inputs(PDL)
    inputs = load_inputs(w, x, rows, chunks, live & (rows < tokens), w.COLUMNS, WARPS)
    acc = tl.sum(multiply_chunks(w, tile, inputs), 0)
    at = (rows * splits + split) * EXPERTS + channels[:, None]
    tl.store(split_logits + at, acc, (rows < tokens) & (channels[:, None] < EXPERTS))


@triton.jit
def _add_logits(
    x: tl.tensor, weight: tl.tensor, split_logits: tl.tensor, ROWS: tl.constexpr, HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token times one split of a few rows, with no tensor cores."""
    split, rows = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS * ONE_ROWS + tl.arange(0, ONE_ROWS)
    k = split * ONE_COLUMNS + tl.arange(0, ONE_COLUMNS)[None, :]
    tile = tl.load(weight + tl.minimum(rows, ROWS - 1)[:, None] * HIDDEN + k, k < HIDDEN, 0.0)
    await_inputs(PDL)
    sums = tl.sum(tile.to(tl.float32) * tl.load(x + k, k < HIDDEN, 0.0).to(tl.float32), 1)
    tl.store(split_logits + split * ROWS + rows, sums, rows < ROWS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of `1 + small`, which would otherwise swamp a very negative logit."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + small * tl.where(rounded == 0.0, 1.0, tl.log(1.0 + small) / tl.maximum(rounded, 1e-30))


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        return scores / tl.sum(scores)
    elif SCORING == SIGMOID:
        return tl.sigmoid(logits)
    else:
        return tl.sqrt(_softplus(logits))


@triton.jit
def _keys(scores: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Integers in the floats' order, so that NaN is ordered too."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(allowed, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST + 1), LOWEST)


@triton.jit
def _best(keys: tl.tensor) -> tl.tensor:
    """The first place of the largest key."""
    return tl.min(tl.where(keys == tl.max(keys), tl.arange(0, keys.shape[0]), keys.shape[0]))


@triton.jit
def _in_best_groups(
    scores: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Whether each expert is in one of the groups whose two best scores add up to most."""
    i = tl.arange(0, scores.shape[0])
    groups, group_scores = i // (EXPERTS // GROUPS), tl.zeros_like(scores)
    for group in range(GROUPS):
        own = tl.where(groups == group, scores, -float("inf"))
        second = tl.max(tl.where(i == _best(_keys(own, groups == group)), -float("inf"), own))
        group_scores = tl.where(groups == group, tl.max(own) + second, group_scores)
    keys = _keys(group_scores, i < EXPERTS)
    for _ in range(TOP_GROUPS):
        keys = tl.where(groups == _best(keys) // (EXPERTS // GROUPS), LOWEST, keys)
    return (keys == LOWEST) & (i < EXPERTS)


@kernel("split_logits", "bias", "x", "weight")
def _choose_experts(
    split_logits: tl.tensor, x: tl.tensor, weight: tl.tensor, counter: tl.tensor, bias: tl.tensor, table: tl.tensor,
    ids: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, shared_weights: tl.tensor, logit_bias: tl.tensor,
    expert_scales: tl.tensor, scale: tl.tensor, vocabulary: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SPLITS: tl.constexpr, SCORING: tl.constexpr, NORMALISE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_TOP_K: tl.constexpr, HIDDEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a token. With a `weight` there is one token, and the last program to add its logits takes it."""
    STRIDE: tl.constexpr = EXPERTS if shared_weights is None else EXPERTS + 1
    token = tl.program_id(0).to(tl.int64) if weight is None else 0
    i, choices = tl.arange(0, BLOCK), tl.arange(0, BLOCK_TOP_K)
    offsets = 0.0 if bias is None else tl.load(bias + i, i < EXPERTS, 0.0)
    logits = tl.zeros((BLOCK,), tl.float32)
    if logit_bias is not None:
        logits += tl.load(logit_bias + i, i < EXPERTS, 0.0)
    if expert_scales is not None:
        factors = tl.load(expert_scales + i, i < EXPERTS, 0.0)
    if weight is None:
        await_inputs(PDL)
    else:
        _add_logits(x, weight, split_logits, STRIDE, HIDDEN, SPLITS, PDL)
        if hand_over(counter) < tl.num_programs(0) - 1:
            return
        tl.store(counter, 0)
    if table is not None:
        token_id = tl.minimum(tl.maximum(tl.load(ids + token), 0), vocabulary - 1).to(tl.int64)
        chosen = tl.load(table + token_id * TOP_K + choices, choices < TOP_K, 0).to(tl.int32)
    shared_logit = tl.zeros((1,), tl.float32)
    for split in tl.static_range(SPLITS):
        row = split_logits + (token * SPLITS + split) * STRIDE
        logits += tl.load(row + i, i < EXPERTS, -float("inf"))
        if shared_weights is not None:
            shared_logit += tl.load(row + EXPERTS)
    scores = _scores(logits, SCORING)
    if table is None:
        biased = scores + offsets
        allowed = _in_best_groups(biased, EXPERTS, GROUPS, TOP_GROUPS) if TOP_GROUPS < GROUPS else i < EXPERTS
        keys = _keys(biased, allowed)
        chosen = tl.zeros((BLOCK_TOP_K,), tl.int32)
        for choice in tl.static_range(TOP_K):
            best = _best(keys)
            keys = tl.where(i == best, LOWEST, keys)
            chosen = tl.where(choices == choice, best, chosen)
    picked = tl.where(choices < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if NORMALISE:
        picked /= tl.sum(picked) + 1e-20
    if expert_scales is not None:
        picked *= tl.gather(factors, chosen, 0)
    tl.store(topk_ids + token * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(topk_weights + token * TOP_K + choices, picked * scale, choices < TOP_K)
    if shared_weights is not None:
        tl.store(shared_weights + token + tl.arange(0, 1), tl.sigmoid(shared_logit))


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    """The logits as [tokens, splits, experts]. The splits are still to be summed."""
    tokens = len(x)
    count, hidden = weight.shape
    if tokens > FEW_TOKENS or x.dtype == torch.float32:
        return project(x, weight, None, x.new_empty(tokens, count, dtype=torch.float32), 1)[:, None]
    shape = Shape(16, 4, 4).within(hidden)
    splits = cdiv(count_chunks(hidden), shape.chunks)
    split_logits = x.new_empty(tokens, splits, count, dtype=torch.float32)
    grid = (cdiv(count, shape.channels), splits, cdiv(tokens, BLOCK_M.value))
    args = x.contiguous(), operand(weight), split_logits, tokens, count, shape.channels, shape.chunks, shape.warps
    launch(_router_splits, grid, *args, num_warps=shape.warps)
    return split_logits


def choose_experts(split_logits: Tensor, router: Router, ids: Tensor | None, x: Tensor | None = None) -> Routes:
    """`route` from its logits, which are float32 [tokens, splits, rows of the weight]. Given x, it makes them first."""
    tokens, splits, rows = split_logits.shape
    count = router.num_experts
    top_k = router.top_k
    table = router.table
    new = split_logits.new_empty
    routes = Routes(
        new(tokens, top_k, dtype=torch.int32), new(tokens, top_k), new(tokens) if router.gates_shared else None
    )
    choice: tuple[Tensor | None, ...] = (router.bias, None, None)
    if table is not None:
        if ids is None:
            raise ValueError("a router with a table needs the tokens' ids")
        choice = (None, table.contiguous(), ids.contiguous())
    programs = tokens if x is None else splits * cdiv(rows, ONE_ROWS.value)
    matmul = (None, None, None) if x is None else (x, as_packed(router.weight).codes, relay.counter(x.device))
    launch(
        _choose_experts, (programs,), split_logits, *matmul, *choice, *routes, router.logit_bias, router.expert_scales,
        float(router.scale), 0 if table is None else len(table), count, top_k, splits,
        router.scoring.value, router.normalise, router.groups, router.top_groups, power_of_two(count),
        power_of_two(top_k), router.weight.shape[1], num_warps=1,
    )  # fmt: skip
    return routes


def route_one(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    """`route` of one token, in one launch."""
    rows, hidden = router.weight.shape
    split_logits = x.new_empty(1, cdiv(hidden, ONE_COLUMNS.value), rows, dtype=torch.float32)
    return choose_experts(split_logits, router, ids, x.contiguous())


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    return choose_experts(_logits(x, router.weight), router, ids)
