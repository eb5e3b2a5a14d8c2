"""Paged attention in the fixed splits of `invariant/splits.py`, whose tiles of keys are at fixed positions too.

Short queries give each split a program. Long ones take the same splits in turn, and merge them in the same way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import attend_chunks
from enfilade.kernels.invariant.splits import (
    is_cut,
    merge,
    merge_splits,
    most_splits,
    seen_splits,
    split_scratch,
    start_of,
)
from enfilade.kernels.layouts import Batch
from enfilade.kernels.triton.attention import (
    FEW_SEQUENCES,
    SHORT_WINDOW,
    WIDE_TILE_BYTES,
    Tiles,
    attention_passes,
    cache_operand,
    sequence_operands,
    window_for,
)
from enfilade.kernels.triton.gated_tiles import on_hopper
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch
from enfilade.kernels.triton.online_softmax import (
    LOG2E,
    attend_keys,
    attend_tile,
    empty_softmax,
    finish_softmax,
    normalised,
    row_offsets,
    start_softmax,
    window_start,
)

MIN_LANES = 4
"""The fewest programs that share a sequence's splits, so that one long sequence does not hold up a large batch."""


def _tiles(q_rows: int, q: Tensor, split: bool, few: bool, like_cuda: bool) -> Tiles:
    """The keys in a tile are a part of the order, so only the layer and the GPU choose them.

    A layer whose prefills suit Hopper's CUDA kernel is `like_cuda`, and has that kernel's tiles of keys.
    """
    size = q.shape[2]
    if like_cuda:
        if q_rows > 16:
            return Tiles(64, 128, 4, 3, 2, value_parts=2)
        return Tiles(16, 128, 4, 5, 2) if few else Tiles(16, 128, 4, 3, 3)
    if q.dtype == torch.float32:
        return Tiles(16, 16, 4 if size <= 256 else 8, 2 if size <= 256 else 1, 2)
    if size > 256 and gpu_info(q.device).shared_bytes < WIDE_TILE_BYTES:
        return Tiles(16, 16, 4, 2, 2)
    keys = 64 if size <= 128 else 32
    if q_rows <= 16 or (split and size > 256):
        return Tiles(16, keys, 4 if few or size > 256 or not split else 2, 3, 3)
    if split:
        return Tiles(64, keys, 4, 3, 2)
    if size <= 128:
        return Tiles(128, keys, 8, 3)
    return Tiles(64, keys, 4, 2, value_parts=2 if size <= 256 else 4)  # A program holds two sets of outputs.


@triton.jit
def _attend_in_turn(
    total: tl.tuple, state: tl.tuple, fresh: tl.tuple, queries: tl.tensor, earliest: tl.tensor, latest: tl.tensor,
    keys: tl.tensor, pages: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor, cache_scales: tl.tensor,
    value_head: tl.tensor, first_value: tl.tensor, oldest: tl.tensor, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`total` is of the splits that have ended, and `state` of the present one. One loop keeps the loads flowing."""
    for start in range(begin, end, BLOCK_N):
        if is_cut(start):
            total = merge(total, finish_softmax(state, cache_scales, value_head))
            state = fresh
        state = attend_tile(
            state, queries, earliest, latest, keys, pages, start, end, scale, KV_HEADS, KEY_SIZE, PAGE_SIZE,
            PAGE_STRIDE, BLOCK_N, first_value, oldest, True,
        )  # fmt: skip
    return total, state


@kernel("q", "cache", "out")
def _attend_all_splits(
    q: tl.tensor, cache: tl.tensor, out: tl.tensor, page_table: tl.tensor, row_ids: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, max_pages: tl.tensor, first_sequence: tl.tensor, scale: tl.tensor,
    cache_scales: tl.tensor, sinks: tl.tensor, WINDOW: tl.constexpr, FIRST_KEY: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VALUE_PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of query rows. Later tiles see more keys, so they start first."""
    OUTPUTS: tl.constexpr = BLOCK_D // VALUE_PARTS
    head, sequence = tl.program_id(0) // VALUE_PARTS, first_sequence + tl.program_id(2)
    first_output = tl.program_id(0) % VALUE_PARTS * OUTPUTS
    first_value = None if VALUE_PARTS == 1 else first_output // (HEAD_SIZE // KEY_SIZE)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    q_rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    await_inputs(PDL)
    offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
    slots = tl.load(offsets + sequence + 1) - offset
    if first_row < slots * GROUP:
        pages = page_table + tl.load(row_ids + sequence).to(tl.int64) * max_pages
        offs = row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE)
        valid = (q_rows < count * GROUP)[:, None]
        queries = tl.load(q + offs + dims, valid & (dims < HEAD_SIZE), 0.0)
        keys, positions, lowest = (
            cache + head * PAGE_SIZE * KEY_SIZE,
            first + q_rows // GROUP,
            first + first_row // GROUP,
        )
        end = tl.where(first_row < count * GROUP, first + tl.minimum(count, (first_row + BLOCK_M - 1) // GROUP + 1), 0)
        fresh, operand, row_scale = start_softmax(queries, scale, cache_scales, head, OUTPUTS)
        total, state = empty_softmax(BLOCK_M, OUTPUTS), fresh
        if WINDOW:
            oldest = window_start(lowest, WINDOW, FIRST_KEY)
            begin, earliest = oldest // BLOCK_N * BLOCK_N, window_start(positions, WINDOW, FIRST_KEY)
        else:  # Every row sees the whole tiles before the first row, so those need no mask.
            oldest, earliest = None, None
            begin = tl.minimum(lowest, end) // BLOCK_N * BLOCK_N
            total, state = _attend_in_turn(
                total, state, fresh, operand, None, None, keys, pages, 0, begin, row_scale, cache_scales,
                KV_HEADS + head, first_value, None, KV_HEADS, KEY_SIZE, PAGE_SIZE, PAGE_STRIDE, BLOCK_N,
            )  # fmt: skip
        total, state = _attend_in_turn(
            total, state, fresh, operand, earliest, positions, keys, pages, begin, end, row_scale, cache_scales,
            KV_HEADS + head, first_value, oldest, KV_HEADS, KEY_SIZE, PAGE_SIZE, PAGE_STRIDE, BLOCK_N,
        )  # fmt: skip
        total = merge(total, finish_softmax(state, cache_scales, KV_HEADS + head))
        result = normalised(total, sinks, head * GROUP + q_rows % GROUP)
        outputs = first_output + tl.arange(0, OUTPUTS)[None, :]
        inside = (q_rows < slots * GROUP)[:, None] & (outputs < HEAD_SIZE)
        tl.store(out + offs + outputs, tl.where(valid, result, 0.0), inside)


@kernel("q", "cache", "split_acc", "split_stats")
def _attend_some_splits(
    q: tl.tensor, cache: tl.tensor, split_acc: tl.tensor, split_stats: tl.tensor, page_table: tl.tensor,
    row_ids: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, max_pages: tl.tensor,
    first_sequence: tl.tensor, max_splits: tl.tensor, max_rows: tl.tensor, scale: tl.tensor, cache_scales: tl.tensor,
    WINDOW: tl.constexpr, FIRST_KEY: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of query rows has several lanes, which are programs that take its splits round robin."""
    head, first_row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * BLOCK_M
    lane, lanes, sequence = tl.program_id(2), tl.num_programs(2), first_sequence + tl.program_id(1)
    q_rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    await_inputs(PDL)
    offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
    pages = page_table + tl.load(row_ids + sequence).to(tl.int64) * max_pages
    first_split, num_splits = seen_splits(first, count, WINDOW)
    if (lane < num_splits) & (first_row < count * GROUP):
        valid, positions = q_rows < count * GROUP, first + q_rows // GROUP
        inside = valid[:, None] & (dims < HEAD_SIZE)
        queries = tl.load(q + row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE) + dims, inside, 0.0)
        fresh, operand, row_scale = start_softmax(queries, scale, cache_scales, head, BLOCK_D)
        oldest = window_start(first, WINDOW, FIRST_KEY)
        for i in range(lane, num_splits, lanes):
            begin = tl.maximum(start_of(first_split + i), oldest) // BLOCK_N * BLOCK_N
            end = tl.minimum(start_of(first_split + i + 1), first + count)
            state = attend_keys(
                fresh, operand, window_start(positions, WINDOW, FIRST_KEY) if WINDOW else None, positions,
                cache + head * PAGE_SIZE * KEY_SIZE, pages, begin, end, row_scale, KV_HEADS, KEY_SIZE, PAGE_SIZE,
                PAGE_STRIDE, BLOCK_N, None, oldest if WINDOW else None, True,
            )  # fmt: skip
            acc, m_i, l_i = finish_softmax(state, cache_scales, KV_HEADS + head)
            at = ((tl.program_id(1) * KV_HEADS + head) * max_splits + i) * max_rows + q_rows
            tl.store(split_acc + at[:, None] * HEAD_SIZE + dims, acc, inside)
            tl.store(split_stats + 2 * at, m_i, valid)
            tl.store(split_stats + 2 * at + 1, l_i, valid)


def _attend(
    q: Tensor, cache: Tensor, cache_scales: Tensor | None, out: Tensor, batch: Batch, scale: float, sequences: range,
    longest: int, split: bool, window: int, sinks: Tensor | None,
) -> None:  # fmt: skip
    is_plain = cache_scales is None and not window and sinks is None
    like_cuda = is_plain and q.shape[2] == attend_chunks.SIZE and q.element_size() == 2 and on_hopper(q.device)
    if like_cuda and not split and attend_chunks.takes(q, cache):
        attend_chunks.attend_chunks(q, cache, None, out, batch, scale, sequences, gpu_info(q.device).num_sms)
        return
    max_splits = most_splits(batch.page_table.shape[1] * cache.shape[3], window, longest)
    cache, sizes = cache_operand(q, cache, cache_scales is not None)
    kv_heads, group = sizes[:2]
    count = len(sequences)
    q_rows = longest * group
    wants_splits = split and not 0 < window <= SHORT_WINDOW
    scratch = split_scratch(q, count, kv_heads, max_splits, q_rows) if wants_splits else None
    tiles = _tiles(q_rows if split else 128, q, scratch is not None, count <= FEW_SEQUENCES, like_cuda)
    metadata = sequence_operands(batch, sequences)
    shape = (window, batch.first_key, *sizes, tiles.q_rows, tiles.keys)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    row_tiles = cdiv(q_rows, tiles.q_rows)
    if scratch is None:
        launch(
            _attend_all_splits, (kv_heads * tiles.value_parts, row_tiles, count), q, cache, out, *metadata, scale,
            cache_scales, sinks, *shape, tiles.value_parts, **options,
        )  # fmt: skip
        return

    wanted_lanes = cdiv(tiles.per_sm * gpu_info(q.device).num_sms, kv_heads * row_tiles * count)
    grid = kv_heads * row_tiles, count, min(max(wanted_lanes, MIN_LANES), max_splits)
    args = *metadata, max_splits, q_rows, scale, cache_scales, *shape
    launch(_attend_some_splits, grid, q, cache, *scratch, *args, **options)
    merge_splits(scratch, out, batch, sequences.start, window, sinks)


def paged_attention(
    q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None, *, window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q, window = q.contiguous(), window_for(batch, window)
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    for sequences, longest, split in attention_passes(batch.plan):
        _attend(q, cache, cache_scales, out, batch, scale * LOG2E.value, sequences, longest, split, window, sinks)
    return out
