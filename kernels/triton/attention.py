"""Causal attention over the paged cache, in the manner of FlashAttention.

A query row is one query head of one token. The rows that share a KV head are packed into a tile token by token, so keys
and values are read once for the whole group and all of a round's drafts.

Short queries cut their keys into splits, whose outputs `_combine` merges.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import attend_chunks, attend_rounds
from enfilade.kernels.layouts import Batch, Plan
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch, power_of_two
from enfilade.kernels.triton.online_softmax import (
    LOG2E,
    attend_keys,
    empty_softmax,
    finish_softmax,
    normalised,
    row_offsets,
    start_softmax,
    window_start,
)

SHORT_CHUNK = 64
"""A few chunks of up to this many tokens have too few tiles to fill the GPU, so they are split as rounds are."""
MAX_SPLITS = 64
SHORT_WINDOW = 256
"""One program reads a window of up to this many keys sooner than several, whose outputs need merging."""
WIDE_TILE_BYTES = 200 * 1024
"""The shared memory that the best tiles for the widest heads need."""
NO_WINDOW = 2**30
FEW_SEQUENCES = 4
"""Up to this many sequences get many splits each, and tiles that favour latency over memory traffic."""


class Tiles(NamedTuple):
    q_rows: int
    keys: int
    warps: int
    stages: int
    per_sm: int = 1
    """How many programs each SM should get when the keys are split."""
    value_parts: int = 1
    """Where the keys are not split: the programs that share a tile's outputs, since one could not hold them all."""


def _widest_tiles(q_rows: int, q: Tensor, split: bool, fp8: bool) -> Tiles:
    """For heads of more than 256 values."""
    if q.dtype == torch.float32:
        return Tiles(16, 16, 8, 1)
    if gpu_info(q.device).shared_bytes < WIDE_TILE_BYTES:
        return Tiles(16, 16, 4, 2, 2)
    if split:
        return Tiles(16, 32, 4, 3)
    return Tiles(64, 32, 4, 2, value_parts=2)


def choose_tiles(q_rows: int, q: Tensor, split: bool, few: bool, fp8: bool = False) -> Tiles:
    if q.shape[2] > 256:
        return _widest_tiles(q_rows, q, split, fp8)
    narrow = q.shape[2] <= 128
    if q.dtype == torch.float32:
        return Tiles(16, 32 if narrow else 16, 4, 2, 2)
    if split and q_rows <= 16 and fp8:  # Twice the keys keep as many bytes on their way.
        return Tiles(16, 128 if narrow else 64, 4, 3, 3)
    if split and q_rows <= 16:
        return Tiles(16, 64 if narrow else 32, 4 if few else 2, 3, 3)
    if not narrow:
        return Tiles(64, 32, 4, 3)
    if split:
        return Tiles(64, 64, 4, 5)
    return Tiles(128, 32, 4, 3) if fp8 else Tiles(128, 64, 4, 2)  # Unpacking 64 keys would spill registers.


@kernel("q", "cache", "out")
def _attend_whole(
    q: tl.tensor, cache: tl.tensor, out: tl.tensor, page_table: tl.tensor, row_ids: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, max_pages: tl.tensor, first_sequence: tl.tensor, scale: tl.tensor,
    cache_scales: tl.tensor, sinks: tl.tensor, WINDOW: tl.constexpr, FIRST_KEY: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    VALUE_PARTS: tl.constexpr, SHORT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of query rows through all its keys. Later tiles see more keys, so they start first.

    Only the keys at the window's edge and on the diagonal are masked, unless there are so few that it is `SHORT`.
    """
    OUTPUTS: tl.constexpr = BLOCK_D // VALUE_PARTS
    head, sequence = tl.program_id(0) // VALUE_PARTS, first_sequence + tl.program_id(2)
    first_output = tl.program_id(0) % VALUE_PARTS * OUTPUTS
    first_value = None if VALUE_PARTS == 1 else first_output // (HEAD_SIZE // KEY_SIZE)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    q_rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    await_inputs(PDL)
    offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
    slots = tl.load(offsets + sequence + 1) - offset
    pages = page_table + tl.load(row_ids + sequence).to(tl.int64) * max_pages
    if first_row < slots * GROUP:
        offs = row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE)
        valid = (q_rows < count * GROUP)[:, None]
        queries = tl.load(q + offs + dims, valid & (dims < HEAD_SIZE), 0.0)
        keys, positions = cache + head * PAGE_SIZE * KEY_SIZE, first + q_rows // GROUP
        end = first + tl.minimum(count, (first_row + BLOCK_M - 1) // GROUP + 1)
        state, operand, row_scale = start_softmax(queries, scale, cache_scales, head, OUTPUTS)
        edge_end = 0
        if WINDOW:
            last_start = window_start(end - 1, WINDOW, FIRST_KEY)
            edge_end = end if SHORT else tl.minimum(tl.cdiv(last_start, BLOCK_N) * BLOCK_N, end)
            state = attend_keys(
                state, operand, positions - WINDOW + 1, tl.minimum(positions, edge_end - 1), keys, pages,
                window_start(first + first_row // GROUP, WINDOW, FIRST_KEY), edge_end, row_scale, KV_HEADS, KEY_SIZE,
                PAGE_SIZE, PAGE_STRIDE, BLOCK_N, first_value,
            )  # fmt: skip
        if not SHORT:
            unmasked_end = tl.maximum(tl.minimum(first + first_row // GROUP, end) // BLOCK_N * BLOCK_N, edge_end)
            state = attend_keys(
                state, operand, None, None, keys, pages, edge_end, unmasked_end, row_scale, KV_HEADS, KEY_SIZE,
                PAGE_SIZE, PAGE_STRIDE, BLOCK_N, first_value,
            )  # fmt: skip
            state = attend_keys(
                state, operand, None, positions, keys, pages, unmasked_end, end, row_scale, KV_HEADS, KEY_SIZE,
                PAGE_SIZE, PAGE_STRIDE, BLOCK_N, first_value,
            )  # fmt: skip
        result = normalised(finish_softmax(state, cache_scales, KV_HEADS + head), sinks, head * GROUP + q_rows % GROUP)
        outputs = first_output + tl.arange(0, OUTPUTS)[None, :]
        inside = (q_rows < slots * GROUP)[:, None] & (outputs < HEAD_SIZE)
        tl.store(out + offs + outputs, tl.where(valid, result, 0.0), inside)


@triton.jit
def find_split(key_tiles: tl.tensor, inside: tl.tensor, target_splits: tl.tensor, bounds: tl.tensor) -> tl.tuple:
    """Cut each sequence's key tiles into splits. Return this program's sequence, its number of splits, and the split.

    No split is much longer than 1 / `target_splits` of the batch's key tiles. So a fixed grid has a program for every
    split, and stays evenly loaded whatever the lengths are: there are fewer splits than `target_splits + sequences`. A
    spare program gets zeros. The first program writes each sequence's range of splits to `bounds`.
    """
    i, split = tl.arange(0, key_tiles.shape[0]), tl.program_id(2)
    splits = tl.cdiv(key_tiles, tl.maximum(tl.cdiv(tl.sum(key_tiles), target_splits), 1))
    past = tl.cumsum(splits)
    if tl.program_id(0) + tl.program_id(1) + split == 0:
        tl.store(bounds + 2 * i, past - splits, inside)
        tl.store(bounds + 2 * i + 1, past, inside)
    # The three results are packed into one integer, so that one reduction finds them all.
    mine = (past - splits <= split) & (split < past)
    found = tl.sum(tl.where(mine, i << 16 | splits << 8 | (split - past + splits), 0))
    return found >> 16, found >> 8 & 255, found & 255


@triton.jit
def store_split(
    state: tl.tuple, split_out: tl.tensor, split_lse: tl.tensor, q_rows: tl.tensor, valid: tl.tensor,
    max_rows: tl.tensor, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the normalised output and the log-sum-exp of this program's split."""
    acc, m_i, l_i = state
    l_i, dims = tl.maximum(l_i, 1e-30), tl.arange(0, acc.shape[1])[None, :]
    at = (tl.program_id(2) * KV_HEADS + tl.program_id(0)).to(tl.int64) * max_rows + q_rows
    tl.store(split_lse + at, m_i + tl.log2(l_i), valid)
    tl.store(split_out + at[:, None] * HEAD_SIZE + dims, acc / l_i[:, None], valid[:, None] & (dims < HEAD_SIZE))


@triton.jit
def store_whole(state: tl.tuple, targets: tl.tensor, inside: tl.tensor, valid: tl.tensor) -> None:
    """The output of a sequence that has only one split, and so needs no merging."""
    tl.store(targets, tl.where(valid[:, None], normalised(state, None, None), 0.0), inside)


@kernel("q", "cache", "out", "split_out", "split_lse")
def _attend_split(
    q: tl.tensor, cache: tl.tensor, out: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor, bounds: tl.tensor,
    page_table: tl.tensor, row_ids: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor,
    max_pages: tl.tensor, first_sequence: tl.tensor, sequences: tl.tensor, target_splits: tl.tensor,
    max_rows: tl.tensor, scale: tl.tensor, cache_scales: tl.tensor, WINDOW: tl.constexpr, FIRST_KEY: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of query rows through one split of their keys. `out` is for those with only one."""
    head, tile = tl.program_id(0), tl.program_id(1)
    q_rows, dims = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    i = tl.arange(0, SEQUENCES)
    await_inputs(PDL)
    every, inside = first_sequence + i, i < sequences
    all_firsts = tl.load(firsts + every, inside, 0)
    all_ends = all_firsts + tl.load(counts + every, inside, 0)
    key_tiles = tl.cdiv(all_ends - window_start(all_firsts, WINDOW, FIRST_KEY), BLOCK_N)
    found, num_splits, split = find_split(key_tiles, inside, target_splits, bounds)
    if num_splits != 0:
        sequence = first_sequence + found
        offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
        pages = page_table + tl.load(row_ids + sequence).to(tl.int64) * max_pages
        valid = q_rows < count * GROUP
        offs = row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE) + dims
        queries = tl.load(q + offs, valid[:, None] & (dims < HEAD_SIZE), 0.0)
        first_key, positions = window_start(first, WINDOW, FIRST_KEY), first + q_rows // GROUP
        length = tl.cdiv(first + count - first_key, BLOCK_N)
        begin = first_key + length * split // num_splits * BLOCK_N
        end = tl.minimum(first_key + length * (split + 1) // num_splits * BLOCK_N, first + count)
        end = tl.where(tile * BLOCK_M < count * GROUP, end, begin)
        state, operand, row_scale = start_softmax(queries, scale, cache_scales, head, BLOCK_D)
        state = attend_keys(
            state, operand, positions - WINDOW + 1 if WINDOW else None, positions, cache + head * PAGE_SIZE * KEY_SIZE,
            pages, begin, end, row_scale, KV_HEADS, KEY_SIZE, PAGE_SIZE, PAGE_STRIDE, BLOCK_N,
        )  # fmt: skip
        state = finish_softmax(state, cache_scales, KV_HEADS + head)
        if out is not None and num_splits == 1:
            slots = tl.load(offsets + sequence + 1) - offset
            store_whole(state, out + offs, (q_rows < slots * GROUP)[:, None] & (dims < HEAD_SIZE), valid)
        else:
            store_split(state, split_out, split_lse, q_rows, valid, max_rows, KV_HEADS, HEAD_SIZE)


@kernel("split_out", "split_lse", "out")
def _combine(
    split_out: tl.tensor, split_lse: tl.tensor, bounds: tl.tensor, out: tl.tensor, offsets: tl.tensor,
    counts: tl.tensor, first_sequence: tl.tensor, max_rows: tl.tensor, sinks: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, SKIPS_WHOLE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits' outputs, weighted by their log-sum-exp. A program takes a part of a wide head."""
    PARTS: tl.constexpr = (HEAD_SIZE - 1) // BLOCK_D + 1
    head, i = tl.program_id(0) // PARTS, tl.program_id(2)
    q_rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    dims = tl.program_id(0) % PARTS * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    await_inputs(PDL)
    begin, end = tl.load(bounds + 2 * i), tl.load(bounds + 2 * i + 1)
    if SKIPS_WHOLE and end - begin == 1:
        return
    offset, count = tl.load(offsets + first_sequence + i), tl.load(counts + first_sequence + i)
    slots = tl.load(offsets + first_sequence + i + 1) - offset
    acc, m_i, l_i = empty_softmax(BLOCK_M, BLOCK_D)
    for start in range(begin, end, BLOCK_SPLITS):
        splits = start + tl.arange(0, BLOCK_SPLITS)[:, None]
        at = (splits * KV_HEADS + head).to(tl.int64) * max_rows + q_rows[None, :]
        valid = (splits < end) & (q_rows < count * GROUP)[None, :]
        lse = tl.load(split_lse + at, valid, -float("inf"))
        partial = tl.load(
            split_out + at[:, :, None] * HEAD_SIZE + dims[None], valid[:, :, None] & (dims < HEAD_SIZE)[None], 0.0
        )
        m_new = tl.maximum(m_i, tl.max(lse, 0))
        p, alpha = tl.exp2(lse - m_new[None, :]), tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, 0)
        acc = acc * alpha[:, None] + tl.sum(p[:, :, None] * partial, 0)
        m_i = m_new
    offs = row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE) + dims
    result = normalised((acc, m_i, l_i), sinks, head * GROUP + q_rows % GROUP)
    tl.store(out + offs, result, (q_rows < slots * GROUP)[:, None] & (dims < HEAD_SIZE))


class SplitKV:
    """The grid and the scratch tensors of an attention kernel that splits the keys."""

    def __init__(
        self, q: Tensor, kv_heads: int, sequences: int, q_rows: int, tiles: Tiles, *, max_splits: int = MAX_SPLITS
    ) -> None:
        num_tiles = cdiv(q_rows, tiles.q_rows)
        self.few = sequences <= FEW_SEQUENCES
        wanted_programs = tiles.per_sm * gpu_info(q.device).num_sms
        self.target_splits = min(cdiv(wanted_programs, kv_heads * num_tiles), max_splits)
        self.padded_sequences = 32 if self.few else max(power_of_two(sequences), 256)
        splits = self.target_splits + sequences - 1
        self.grid = (kv_heads, num_tiles, splits)
        split_out = q.new_empty(splits, kv_heads, q_rows, q.shape[2], dtype=torch.float32)
        split_lse = split_out.new_empty(splits, kv_heads, q_rows)
        bounds = q.new_empty(sequences, 2, dtype=torch.int32)
        self.scratch = split_out, split_lse, bounds

    def combine(
        self,
        out: Tensor,
        offsets: Tensor,
        counts: Tensor,
        first_sequence: int,
        sinks: Tensor | None = None,
        *,
        skips_whole: bool = False,
    ) -> None:
        """With `skips_whole`, the sequences that have only one split are in `out` already."""
        split_out, _, bounds = self.scratch
        _, kv_heads, q_rows, size = split_out.shape
        sequences = bounds.shape[0]
        block_splits, block_rows, warps = (MAX_SPLITS, 1, 2) if self.few else (4, 4, 1)
        dims = min(max(power_of_two(size), 16), 128)
        launch(
            _combine, (kv_heads * cdiv(size, dims), cdiv(q_rows, block_rows), sequences), *self.scratch, out, offsets,
            counts, first_sequence, q_rows, sinks, kv_heads, out.shape[1] // (kv_heads * size), size, dims,
            block_splits, block_rows, skips_whole, num_warps=warps, num_stages=1,
        )  # fmt: skip


def attention_passes(plan: Plan) -> Iterator[tuple[range, int, bool]]:
    """One pass for the rounds and one for the prefill chunks: sequences, longest query, and whether to split."""
    rounds = range(plan.num_rounds)
    chunks = range(plan.num_rounds, plan.rows.shape[0])
    if rounds and plan.width:
        yield rounds, plan.width, True
    if chunks and plan.max_chunk:
        split = plan.max_chunk <= SHORT_CHUNK and len(chunks) <= FEW_SEQUENCES
        yield chunks, plan.max_chunk, split


def cache_operand(q: Tensor, cache: Tensor, fp8: bool) -> tuple[Tensor, tuple[int, ...]]:
    """The cache as the kernels take it, and their constants from `KV_HEADS` to `BLOCK_D`."""
    if fp8:
        cache = cache.view(torch.int16)
    _, _, kv_heads, page_size, key_size = cache.shape
    _, heads, size = q.shape
    dims = max(power_of_two(size), 32 if fp8 else 16)
    return cache, (kv_heads, heads // kv_heads, size, key_size, page_size, cache.stride(0), dims)


def window_for(batch: Batch, window: int) -> int:
    """The kernels skip the positions before `first_key` as they do those before a window."""
    return window or (NO_WINDOW if batch.first_key else 0)


def sequence_operands(batch: Batch, sequences: range) -> tuple[Tensor | int, ...]:
    """The kernels' arguments from `page_table` to `first_sequence`."""
    table, plan = batch.page_table, batch.plan
    return table, plan.rows, plan.offsets, batch.first, batch.counts, table.stride(0), sequences.start


def _attend(
    q: Tensor, cache: Tensor, cache_scales: Tensor | None, out: Tensor, batch: Batch, scale: float, sequences: range,
    longest: int, split: bool, window: int, sinks: Tensor | None,
) -> None:  # fmt: skip
    is_plain, num_sms = not window and sinks is None, gpu_info(q.device).num_sms
    if is_plain and not split and attend_chunks.takes(q, cache):
        attend_chunks.attend_chunks(q, cache, cache_scales, out, batch, scale, sequences, num_sms)
        return
    if is_plain and sequences.start < batch.plan.num_rounds and attend_rounds.takes(q, cache, batch):
        attend_rounds.attend_rounds(q, cache, out, batch, scale, num_sms)
        return
    fp8 = cache_scales is not None
    cache, sizes = cache_operand(q, cache, fp8)
    kv_heads, group = sizes[:2]
    count = len(sequences)
    q_rows = longest * group
    tiles = choose_tiles(q_rows, q, split, count <= FEW_SEQUENCES, fp8)
    metadata = sequence_operands(batch, sequences)
    shape = (window, batch.first_key, *sizes, tiles.q_rows, tiles.keys)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    short = 0 < window <= SHORT_WINDOW
    if short or not split:
        grid = (kv_heads * tiles.value_parts, cdiv(q_rows, tiles.q_rows), count)
        launch(
            _attend_whole, grid, q, cache, out, *metadata, scale, cache_scales, sinks, *shape,
            tiles.value_parts, short, **options,
        )  # fmt: skip
        return

    max_splits = min(cdiv(window, tiles.keys) * count, MAX_SPLITS) if window else MAX_SPLITS
    splits = SplitKV(q, kv_heads, count, q_rows, tiles, max_splits=max_splits)
    whole = None if splits.few or sinks is not None else out
    launch(
        _attend_split, splits.grid, q, cache, whole, *splits.scratch, *metadata, count, splits.target_splits, q_rows,
        scale, cache_scales, *shape, splits.padded_sequences, **options,
    )  # fmt: skip
    splits.combine(out, batch.plan.offsets, batch.counts, sequences.start, sinks, skips_whole=whole is not None)


def paged_attention(
    q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None, *, window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q, window = q.contiguous(), window_for(batch, window)
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    for sequences, longest, split in attention_passes(batch.plan):
        _attend(q, cache, cache_scales, out, batch, scale * LOG2E.value, sequences, longest, split, window, sinks)
    return out
