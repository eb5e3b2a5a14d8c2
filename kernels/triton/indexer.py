"""DeepSeek-V4's indexer. For each slab of tokens, one kernel rounds queries, one scores entries and one chooses.

A *run* is a few neighbouring tokens of one sequence, and a *task* is one token's scores for one tile of keys. Tasks are
ordered by run, tile and token, and a fixed number of programs take equal shares of them. So a program unpacks a tile
once for a whole run, and the time follows the entries that are seen and not their bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch, Entries, Tokens
from enfilade.kernels.triton import launching
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.packing import (
    FP4_GROUP,
    hadamard,
    round_index_queries,
    round_index_queries_to_half,
    unpack_index_keys,
    widen,
)
from enfilade.kernels.triton.sums import folded_sum
from enfilade.kernels.triton.top_entries import FAN, Tree, plan_tree, store_scores, top_entries
from enfilade.kernels.triton.windows import load_angles, rotate

WORKSPACE_BYTES = 256 * 2**20
FEW_TOKENS, SLAB_TOKENS = 32, 2048
RUN = tl.constexpr(64)
"""The most tokens in a run."""
TILE_KEYS, BLOCK_HEADS = 128, 8


class Tiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    per_sm: int
    registers: int | None = None


class Slab(NamedTuple):
    """Token slots whose queries have been rounded, and the trees that their scores are to fill."""

    slots: range
    queries: Tensor
    gates: Tensor
    trees: Tensor
    tree: Tree
    few: bool


def choose_tiles(cache: Tensor, few: bool) -> Tiles:
    if cache.dtype == torch.float32:
        return Tiles(16, 8, 1, 2)
    # A third program on each SM keeps the tensor cores busier, but must give up registers.
    return Tiles(TILE_KEYS, 4, 3, 3, 168) if cache.dtype == torch.uint8 and not few else Tiles(TILE_KEYS, 4, 3, 2)


@kernel("q", "queries", "gates", "cos_sin_cache", "q_stride")
def _index_queries(
    q: tl.tensor, weights: tl.tensor, queries: tl.tensor, gates: tl.tensor, cos_sin_cache: tl.tensor,
    positions: tl.tensor, q_stride: tl.tensor, weights_stride: tl.tensor, first: tl.tensor, count: tl.tensor,
    RATIO: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PACKED: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Also copies the weights to `gates`. Heads are padded with zeros."""
    token, channels = first + tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    at = tl.program_id(0) * tl.num_programs(1) * BLOCK_HEADS + heads
    await_inputs(PDL)
    position = tl.load(positions + token)
    x = tl.load(q + token * q_stride + heads[:, None] * SIZE + channels, heads[:, None] < HEADS, 0.0)
    weight = tl.load(weights + token * weights_stride + heads, heads < HEADS, 0.0)
    if (position + 1) // RATIO > count:
        rotated = rotate(x.to(tl.float32), load_angles(cos_sin_cache, position, BLOCK_HEADS, SIZE)).to(x.dtype)
        if PACKED and queries.dtype.element_ty == tl.float16:
            # What would overflow is not rounded to float16 first, and each head's scale goes into its gate.
            transformed = hadamard(rotated.to(tl.float32))
            transformed = tl.where(tl.abs(transformed) > 65504, transformed, transformed.to(x.dtype).to(tl.float32))
            rotated, scales = round_index_queries_to_half(transformed)
            weight *= scales
        elif PACKED:
            rotated = round_index_queries(hadamard(rotated.to(tl.float32)).to(x.dtype).to(tl.float32))
        tl.store(queries + at[:, None] * SIZE + channels, rotated)
        tl.store(gates + at, weight)


@triton.jit
def _describe_run(slots: tl.tensor, slab: tl.tuple, RATIO: tl.constexpr) -> tl.tuple:
    """Of the runs that begin at these slots: the first position, the tokens and the entries that need scores."""
    positions, before, after, tokens, bound, count = slab
    inside = slots < tokens
    position, in_run = tl.load(positions + slots, inside, 0), tl.load(before + slots, inside, 0) % RUN
    size = tl.minimum(tl.minimum(tl.load(after + slots, inside, 0) + 1, RUN - in_run), tokens - slots)
    seen = tl.minimum((position + size) // RATIO, bound)
    return position, size, tl.where(inside & ((in_run == 0) | (slots == 0)) & (seen > count), seen, 0)


@triton.jit
def _load_keys(
    cache: tl.tensor, pages: tl.tensor, first: tl.tensor, seen: tl.tensor, SIZE: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, KEY: tl.constexpr, TILE: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of keys, with zeros past those that are seen."""
    if cache.dtype.element_ty == tl.uint8:
        GROUPS: tl.constexpr = SIZE // FP4_GROUP
        i, groups = tl.arange(0, TILE * GROUPS) // GROUPS, tl.arange(0, TILE * GROUPS) % GROUPS
        # A load gives each warp 8 keys, and a dot 16. In this order no key has to move to another warp.
        entries = first + i // (16 * WARPS) * (16 * WARPS) + i // 8 % WARPS * 16 + i // (8 * WARPS) % 2 * 8 + i % 8
        page = tl.load(pages + entries // PAGE, entries < seen, 0).to(tl.int64)
        at = cache.to(tl.pointer_type(tl.int32)) + page * (PAGE_STRIDE // 4) + entries % PAGE * (KEY // 4)
        words = tl.load((at + 4 * groups)[:, None] + tl.arange(0, 4)[None, :], (entries < seen)[:, None], 0)
        scales = tl.load(at + SIZE // 8 + groups // 4, entries < seen, 0) >> groups % 4 * 8 & 0xFF
        keys = unpack_index_keys(words.reshape(TILE, GROUPS, 4), scales.reshape(TILE, GROUPS))
        keys = keys.reshape(TILE // (16 * WARPS), 2, WARPS, 8, SIZE).permute(0, 2, 1, 3, 4).reshape(TILE, SIZE)
    else:
        entries = first + tl.arange(0, TILE)[:, None]
        page = tl.load(pages + entries // PAGE, entries < seen, 0).to(tl.int64)
        at = cache + page * PAGE_STRIDE + entries % PAGE * KEY
        keys = tl.load(at + tl.arange(0, SIZE)[None, :], entries < seen, 0.0)
    return keys


@triton.jit
def _share(total: tl.tensor, programs: tl.tensor, PROGRAMS: tl.constexpr) -> tl.tensor:
    """`total * programs // PROGRAMS`, without overflow."""
    return total // PROGRAMS * programs + total % PROGRAMS * programs // PROGRAMS


@kernel("queries", "gates", "cache", "trees")
def _score_entries(
    queries: tl.tensor, gates: tl.tensor, cache: tl.tensor, trees: tl.tensor, page_table: tl.tensor, rows: tl.tensor,
    positions: tl.tensor, before: tl.tensor, after: tl.tensor, max_pages: tl.tensor, first: tl.tensor,
    tokens: tl.tensor, bound: tl.tensor, base: tl.tensor, length: tl.tensor, count: tl.tensor, RATIO: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEY: tl.constexpr,
    TOKENS: tl.constexpr, TILE: tl.constexpr, WARPS: tl.constexpr, PROGRAMS: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    slab, heads = (positions + first, before + first, after + first, tokens, bound, count), tl.arange(0, HEADS)
    await_inputs(PDL)
    _, sizes, needed = _describe_run(tl.arange(0, TOKENS), slab, RATIO)
    tasks = sizes * tl.cdiv(needed, TILE)
    ends, total = tl.cumsum(tasks, 0), tl.sum(tasks)
    task, stop = _share(total, tl.program_id(0), PROGRAMS), _share(total, tl.program_id(0) + 1, PROGRAMS)
    while task < stop:
        slot, origin = tl.sum((ends <= task).to(tl.int32)), tl.max(tl.where(ends <= task, ends, 0))
        pages = page_table + tl.load(rows + first + slot).to(tl.int64) * max_pages
        position, size, seen = _describe_run(slot, slab, RATIO)
        end = tl.minimum(stop, origin + size * tl.cdiv(seen, TILE))
        for tile in range((task - origin) // size, tl.cdiv(end - origin, size)):
            keys = _load_keys(cache, pages, tile * TILE, seen, SIZE, PAGE, PAGE_STRIDE, KEY, TILE, WARPS)
            # Tokens that see nothing of the tile, or that need no scores, are passed over.
            blind = tl.maximum((tl.maximum(tile * TILE, count) + 1) * RATIO - 1 - position, 0)
            done = origin + tile * size
            for j in range(tl.maximum(task - done, blind), tl.minimum(end - done, size)):
                at = (slot + j) * HEADS + heads
                weights = tl.load(gates + at)
                query = widen(tl.load(queries + at[None, :] * SIZE + tl.arange(0, SIZE)[:, None]))
                by_head = tl.maximum(tl.dot(keys, query, input_precision="ieee"), 0.0) * weights[None, :]
                scores = folded_sum(by_head, 1, INVARIANT)
                tree_ptr = trees + (slot + j).to(tl.int64) * (length // FAN) * FAN
                store_scores(tree_ptr, base, tile * TILE, scores, tl.minimum((position + j + 1) // RATIO, seen))
        task = end


def _score(slab: Slab, entries: Entries, count: int, tokens: Tokens) -> None:
    cache, table, ratio = entries
    tiles = choose_tiles(entries.cache, slab.few)
    programs = tiles.per_sm * launching.gpu_info(cache.device).num_sms
    launch(
        _score_entries, (programs,), slab.queries, slab.gates, cache, slab.trees, table, tokens.rows, tokens.positions,
        tokens.before, tokens.after, table.stride(0), slab.slots.start, len(slab.slots), *slab.tree, count, ratio,
        *slab.queries.shape[1:], cache.shape[1], cache.stride(0), cache.shape[2],
        FEW_TOKENS if slab.few else SLAB_TOKENS, tiles.keys, tiles.warps, programs, num_warps=tiles.warps,
        num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


def indexer_topk_with(
    score: Callable[[Slab, Entries, int, Tokens], None], rounded: torch.dtype, q: Tensor, weights: Tensor,
    entries: Entries, count: int, batch: Batch, tokens: Tokens, cos_sin_cache: Tensor,
) -> Tensor:  # fmt: skip
    """`indexer_topk` with a backend's own `score`, which takes the queries for packed keys in the type `rounded`."""
    cache, table, ratio = entries
    num_tokens, heads = weights.shape
    plan = batch.plan
    size = q.shape[1] // heads
    padded = max(power_of_two(heads), 16)
    packed = cache.dtype == torch.uint8
    capacity = table.shape[1] * cache.shape[1]
    rounds = plan.num_rounds * plan.width
    max_slab = min(num_tokens, SLAB_TOKENS)
    longest = plan_tree(capacity, count, TILE_KEYS).length
    # Sizes must not depend on `max_end`. Under a lower bound, more rows fit in the same space.
    trees = table.new_empty(max(min(max_slab * longest, WORKSPACE_BYTES // 4), longest))
    queries = q.new_empty(max_slab, padded, size, dtype=rounded if packed else q.dtype)
    gates = weights.new_empty(max_slab, padded)
    chosen = table.new_empty(num_tokens, count)
    cos_sin_cache = cos_sin_cache.contiguous()
    round_pass = range(rounds), capacity
    prefill_pass = range(rounds, num_tokens), min(plan.max_end // ratio, capacity)
    for slots, bound in round_pass, prefill_pass:
        tree = plan_tree(bound, count, TILE_KEYS)
        few = len(slots) <= FEW_TOKENS
        step = min(len(trees) // tree.length, max_slab)
        for start in range(0, len(slots), step):
            slab = slots[start : start + step]
            launch(
                _index_queries, (len(slab), padded // BLOCK_HEADS), q, weights, queries, gates, cos_sin_cache,
                tokens.positions, q.stride(0), weights.stride(0), slab.start, count, ratio, heads, size, packed,
                BLOCK_HEADS, enable_fp_fusion=False,
            )  # fmt: skip
            score(Slab(slab, queries, gates, trees, tree, few), entries, count, tokens)
            top_entries(trees, tree, chosen, tokens.positions, slab, ratio)
    return chosen


def indexer_topk(
    q: Tensor, weights: Tensor, entries: Entries, count: int, batch: Batch, tokens: Tokens, cos_sin_cache: Tensor
) -> Tensor:
    return indexer_topk_with(_score, torch.bfloat16, q, weights, entries, count, batch, tokens, cos_sin_cache)
