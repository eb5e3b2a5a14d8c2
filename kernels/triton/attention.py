"""Causal attention over the paged cache.

A *line* is one query head of one token. The lines that share a KV head are packed, token by token, into the rows of a
tile, so keys and values are read once for the whole group and all of a round's drafts. Scores are in base 2.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import attend_chunks
from enfilade.kernels.layouts import Batch, Plan
from enfilade.kernels.triton.launching import await_inputs, card, cdiv, kernel, launch, on_volta, power_of_two

# The running maximum starts finite, so that a line which has seen no key yet gives zeros and not NaN.
LOWEST = tl.constexpr(-1e30)
SHORT_CHUNK = 64
"""A few chunks of up to this many tokens have too few tiles to fill the card, so they are split as rounds are."""
MAX_SHARES = 64
FEW_SEQUENCES = 4
"""So few sequences have many parts each, and their latency counts for more than their traffic."""


class Tiles(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int
    per_processor: int = 1
    """How many programs a split aims to give each multiprocessor."""


def choose_tiles(lines: int, q: Tensor, split: bool, few: bool) -> Tiles:
    narrow = q.shape[2] <= 128
    if q.dtype == torch.float32:
        return Tiles(16, 32 if narrow else 16, 4, 2, 2)
    if split and lines <= 16:
        return Tiles(16, 64 if narrow else 32, 4 if few else 2, 3, 3)
    if not narrow:
        return Tiles(64, 32, 4, 3)
    return Tiles(64, 64, 4, 5) if split else Tiles(128, 64, 4, 2)


@triton.jit
def absorb(
    state: tl.tuple, queries: tl.tensor, earliest: tl.tensor, latest: tl.tensor, keys: tl.tensor, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, scale: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Fold the keys in [begin, end) into a running softmax. With no `pages`, they lie in a ring of one page.

    A line sees the positions from its `earliest`, if any, to its `latest`. With no `latest`, the keys are whole tiles.
    """
    mixed, top, total = state
    dims = tl.arange(0, queries.shape[1])[None, :]
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        if pages is None:
            page = tl.zeros_like(at)
        elif latest is None:
            page = tl.load(pages + at // PAGE)
        else:
            page = tl.load(pages + at // PAGE, at < end, 0)
        written = dims < SIZE if latest is None else (at < end)[:, None] & (dims < SIZE)
        source = keys + (page.to(tl.int64) * PAGE_STRIDE + at % PAGE * SIZE)[:, None] + dims
        k = tl.load(source, written, 0.0)
        v = tl.load(source + KV_HEADS * PAGE * SIZE, written, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if latest is not None:
            scores = tl.where(at[None, :] <= latest[:, None], scores, -float("inf"))
        if earliest is not None:
            scores = tl.where(at[None, :] >= earliest[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top = new_top
    return mixed, top, total


@triton.jit
def nothing(LINES: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    return tl.zeros((LINES, DIMS), tl.float32), tl.full((LINES,), LOWEST, tl.float32), tl.zeros((LINES,), tl.float32)


@triton.jit
def line_places(
    offset: tl.tensor, head: tl.tensor, lines: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where the lines of one sequence and KV head start, in the queries or the output."""
    return ((((offset + lines // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + lines % GROUP) * SIZE)[:, None]


@kernel("q", "cache", "out")
def _attend_whole(
    q: tl.tensor, cache: tl.tensor, out: tl.tensor, page_table: tl.tensor, rows: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, max_pages: tl.tensor, first_sequence: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    DIMS: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of lines through all its keys. The last tiles have the most, so they go first."""
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    first_line = (tl.num_programs(1) - 1 - tl.program_id(1)) * LINES
    lines, dims = first_line + tl.arange(0, LINES), tl.arange(0, DIMS)[None, :]
    await_inputs(PDL)
    offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
    slots = tl.load(offsets + sequence + 1) - offset
    pages = page_table + tl.load(rows + sequence).to(tl.int64) * max_pages
    if first_line < slots * GROUP:
        places = line_places(offset, head, lines, KV_HEADS, GROUP, SIZE) + dims
        real = (lines < count * GROUP)[:, None]
        queries = tl.load(q + places, real & (dims < SIZE), 0.0)
        keys, positions = cache + head * PAGE * SIZE, first + lines // GROUP
        end = first + tl.minimum(count, (first_line + LINES - 1) // GROUP + 1)
        common = tl.minimum(first + first_line // GROUP, end) // KEYS * KEYS
        state = nothing(LINES, DIMS)
        state = absorb(
            state, queries, None, None, keys, pages, 0, common, scale, KV_HEADS, SIZE, PAGE, PAGE_STRIDE, KEYS
        )
        mixed, _, total = absorb(
            state, queries, None, positions, keys, pages, common, end, scale, KV_HEADS, SIZE, PAGE, PAGE_STRIDE, KEYS
        )
        result = tl.where(real, mixed / tl.maximum(total, 1e-30)[:, None], 0.0)
        tl.store(out + places, result, (lines < slots * GROUP)[:, None] & (dims < SIZE))


@triton.jit
def find_part(steps: tl.tensor, inside: tl.tensor, shares: tl.tensor, bounds: tl.tensor) -> tl.tuple:
    """Cut each sequence's steps into parts. Return this program's sequence, its number of parts, and which this is.

    No part is much longer than 1 / `shares` of all the batch's steps. So there are fewer than `shares + sequences`,
    and a fixed grid stays evenly loaded whatever the lengths are. A program that is left over gets zeros.
    """
    i, part = tl.arange(0, steps.shape[0]), tl.program_id(2)
    parts = tl.cdiv(steps, tl.maximum(tl.cdiv(tl.sum(steps), shares), 1))
    past = tl.cumsum(parts)
    if tl.program_id(0) + tl.program_id(1) + part == 0:
        tl.store(bounds + 2 * i, past - parts, inside)
        tl.store(bounds + 2 * i + 1, past, inside)
    # One reduction finds all three.
    mine = (past - parts <= part) & (part < past)
    found = tl.sum(tl.where(mine, i << 16 | parts << 8 | (part - past + parts), 0))
    return found >> 16, found >> 8 & 255, found & 255


@triton.jit
def store_part(
    state: tl.tuple, means: tl.tensor, masses: tl.tensor, lines: tl.tensor, real: tl.tensor, max_lines: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Leave the mean and the log mass of this program's part."""
    mixed, top, total = state
    total, dims = tl.maximum(total, 1e-30), tl.arange(0, mixed.shape[1])[None, :]
    at = (tl.program_id(2) * KV_HEADS + tl.program_id(0)).to(tl.int64) * max_lines + lines
    tl.store(masses + at, top + tl.log2(total), real)
    tl.store(means + at[:, None] * SIZE + dims, mixed / total[:, None], real[:, None] & (dims < SIZE))


@kernel("q", "cache", "means", "masses")
def _attend_part(
    q: tl.tensor, cache: tl.tensor, means: tl.tensor, masses: tl.tensor, bounds: tl.tensor, page_table: tl.tensor,
    rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, max_pages: tl.tensor,
    first_sequence: tl.tensor, sequences: tl.tensor, shares: tl.tensor, max_lines: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    DIMS: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of lines through one part of their keys."""
    head, tile = tl.program_id(0), tl.program_id(1)
    lines, dims = tile * LINES + tl.arange(0, LINES), tl.arange(0, DIMS)[None, :]
    i = tl.arange(0, SEQUENCES)
    await_inputs(PDL)
    every, inside = first_sequence + i, i < sequences
    steps = tl.cdiv(tl.load(firsts + every, inside, 0) + tl.load(counts + every, inside, 0), KEYS)
    found, pieces, piece = find_part(steps, inside, shares, bounds)
    if pieces != 0:
        sequence = first_sequence + found
        offset, first, count = tl.load(offsets + sequence), tl.load(firsts + sequence), tl.load(counts + sequence)
        pages = page_table + tl.load(rows + sequence).to(tl.int64) * max_pages
        real = lines < count * GROUP
        places = line_places(offset, head, lines, KV_HEADS, GROUP, SIZE) + dims
        queries = tl.load(q + places, real[:, None] & (dims < SIZE), 0.0)
        length = tl.cdiv(first + count, KEYS)
        begin = length * piece // pieces * KEYS
        end = tl.minimum(length * (piece + 1) // pieces * KEYS, first + count)
        end = tl.where(tile * LINES < count * GROUP, end, begin)
        state = absorb(
            nothing(LINES, DIMS), queries, None, first + lines // GROUP, cache + head * PAGE * SIZE, pages, begin, end,
            scale, KV_HEADS, SIZE, PAGE, PAGE_STRIDE, KEYS,
        )  # fmt: skip
        store_part(state, means, masses, lines, real, max_lines, KV_HEADS, SIZE)


@kernel("means", "masses", "out")
def _combine(
    means: tl.tensor, masses: tl.tensor, bounds: tl.tensor, out: tl.tensor, offsets: tl.tensor, counts: tl.tensor,
    first_sequence: tl.tensor, max_lines: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    DIMS: tl.constexpr, PARTS: tl.constexpr, LINES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average the parts' means by their masses."""
    head, i = tl.program_id(0), tl.program_id(2)
    lines, dims = tl.program_id(1) * LINES + tl.arange(0, LINES), tl.arange(0, DIMS)[None, :]
    await_inputs(PDL)
    begin, end = tl.load(bounds + 2 * i), tl.load(bounds + 2 * i + 1)
    offset, count = tl.load(offsets + first_sequence + i), tl.load(counts + first_sequence + i)
    slots = tl.load(offsets + first_sequence + i + 1) - offset
    mixed, top, total = nothing(LINES, DIMS)
    for start in range(begin, end, PARTS):
        parts = start + tl.arange(0, PARTS)[:, None]
        at = (parts * KV_HEADS + head).to(tl.int64) * max_lines + lines[None, :]
        real = (parts < end) & (lines < count * GROUP)[None, :]
        mass = tl.load(masses + at, real, -float("inf"))
        mean = tl.load(means + at[:, :, None] * SIZE + dims[None], real[:, :, None] & (dims < SIZE)[None], 0.0)
        new_top = tl.maximum(top, tl.max(mass, 0))
        weights, decay = tl.exp2(mass - new_top[None, :]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 0)
        mixed = mixed * decay[:, None] + tl.sum(weights[:, :, None] * mean, 0)
        top = new_top
    places = line_places(offset, head, lines, KV_HEADS, GROUP, SIZE) + dims
    tl.store(out + places, mixed / tl.maximum(total, 1e-30)[:, None], (lines < slots * GROUP)[:, None] & (dims < SIZE))


class Split:
    """The grid and the scratch of a kernel that takes the keys in parts."""

    def __init__(
        self, q: Tensor, kv_heads: int, sequences: int, lines: int, tiles: Tiles, *, max_shares: int = MAX_SHARES
    ) -> None:
        num_tiles, self.few = cdiv(lines, tiles.lines), sequences <= FEW_SEQUENCES
        self.shares = min(cdiv(tiles.per_processor * card(q.device).processors, kv_heads * num_tiles), max_shares)
        self.padded_sequences = 32 if self.few else max(power_of_two(sequences), 256)
        parts = self.shares + sequences - 1
        self.grid = (kv_heads, num_tiles, parts)
        means = q.new_empty(parts, kv_heads, lines, q.shape[2], dtype=torch.float32)
        self.scratch = means, means.new_empty(parts, kv_heads, lines), q.new_empty(sequences, 2, dtype=torch.int32)

    def combine(self, out: Tensor, offsets: Tensor, counts: Tensor, first_sequence: int) -> None:
        (_, kv_heads, lines, size), sequences = self.scratch[0].shape, self.scratch[2].shape[0]
        block_parts, block_lines, warps = (MAX_SHARES, 1, 2) if self.few else (4, 4, 1)
        if size > 128 and on_volta(out.device):
            warps *= 2  # Or it spills.
        launch(
            _combine, (kv_heads, cdiv(lines, block_lines), sequences), *self.scratch, out, offsets, counts,
            first_sequence, lines, kv_heads, out.shape[1] // (kv_heads * size), size, max(power_of_two(size), 16),
            block_parts, block_lines, num_warps=warps, num_stages=1,
        )  # fmt: skip


def passes(plan: Plan) -> Iterator[tuple[range, int, bool]]:
    """For the rounds and then the chunks: their sequences, their most tokens, and whether their keys are split."""
    rounds, chunks = range(plan.num_rounds), range(plan.num_rounds, plan.rows.shape[0])
    if rounds and plan.width:
        yield rounds, plan.width, True
    if chunks and plan.max_chunk:
        yield chunks, plan.max_chunk, plan.max_chunk <= SHORT_CHUNK and len(chunks) <= FEW_SEQUENCES


def _attend(
    q: Tensor, cache: Tensor, out: Tensor, batch: Batch, scale: float, sequences: range, longest: int, split: bool
) -> None:
    if not split and attend_chunks.takes(q, cache):
        attend_chunks.attend_chunks(q, cache, out, batch, scale, sequences, card(q.device).processors)
        return
    _, _, kv_heads, page_size, size = cache.shape
    group, count, dims = q.shape[1] // kv_heads, len(sequences), max(power_of_two(size), 16)
    table, plan, lines, few = batch.page_table, batch.plan, longest * group, count <= FEW_SEQUENCES
    tiles = choose_tiles(lines, q, split, few)
    where = (table, plan.rows, plan.offsets, batch.first, batch.counts, table.stride(0), sequences.start)
    shape = (kv_heads, group, size, page_size, cache.stride(0), dims, tiles.lines, tiles.keys)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if not split:
        grid = (kv_heads, cdiv(lines, tiles.lines), count)
        launch(_attend_whole, grid, q, cache, out, *where, scale, *shape, **options)
        return

    parts = Split(q, kv_heads, count, lines, tiles)
    launch(
        _attend_part, parts.grid, q, cache, *parts.scratch, *where, count, parts.shares, lines, scale, *shape,
        parts.padded_sequences, **options,
    )  # fmt: skip
    parts.combine(out, plan.offsets, batch.counts, sequences.start)


def paged_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    q = q.contiguous()
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    for sequences, longest, split in passes(batch.plan):
        _attend(q, cache, out, batch, scale * math.log2(math.e), sequences, longest, split)
    return out
