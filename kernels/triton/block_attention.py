"""A drafter's attention: each block over its context, in pages or in a ring, and over itself.

It is split and combined as a round's is. The block's own keys are one more step, which a sequence's last part takes.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Rows
from enfilade.kernels.triton.attention import (
    FEW_SEQUENCES,
    Split,
    absorb,
    choose_tiles,
    find_part,
    line_places,
    nothing,
    store_part,
)
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.rope import rotate_block

NO_WINDOW = 2**30


@triton.jit
def _steps(context: tl.tensor, window: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.minimum(context, window - 1), KEYS) + 1


@kernel("q", "own", "cache", "means", "masses")
def _attend_block(
    q: tl.tensor, own: tl.tensor, cache: tl.tensor, means: tl.tensor, masses: tl.tensor, bounds: tl.tensor,
    page_table: tl.tensor, row_ids: tl.tensor, anchors: tl.tensor, counts: tl.tensor, floors: tl.tensor,
    max_pages: tl.tensor, sequences: tl.tensor, shares: tl.tensor, window: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, RING: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, DIMS: tl.constexpr, LINES: tl.constexpr,
    KEYS: tl.constexpr, OWN_KEYS: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token sees `window - 1` positions before its own, and `ahead` after it."""
    head, i = tl.program_id(0), tl.arange(0, SEQUENCES)
    lines, dims = tl.program_id(1) * LINES + tl.arange(0, LINES), tl.arange(0, DIMS)[None, :]
    inside, real, j = i < sequences, lines < BLOCK * GROUP, lines // GROUP
    await_inputs(PDL)
    contexts = tl.load(anchors + i, inside, 0)
    if floors is not None:
        contexts -= tl.load(floors + tl.load(row_ids + i, inside, 0))
    steps = tl.where(tl.load(counts + i, inside, 0) > 0, _steps(contexts, window, KEYS), 0)
    sequence, pieces, piece = find_part(steps, inside, shares, bounds)
    if pieces != 0:
        anchor, row = tl.load(anchors + sequence), tl.load(row_ids + sequence).to(tl.int64)
        places = line_places(sequence * BLOCK, head, lines, KV_HEADS, GROUP, SIZE) + dims
        queries = tl.load(q + places, real[:, None] & (dims < SIZE), 0.0)
        floor = 0 if floors is None else tl.load(floors + row)
        first, length = tl.maximum(anchor - window + 1, floor), _steps(anchor - floor, window, KEYS)
        begin = first + length * piece // pieces * KEYS
        end = tl.minimum(first + length * (piece + 1) // pieces * KEYS, anchor)
        keys = cache + head * PAGE * SIZE + (row * PAGE_STRIDE if RING else 0)
        state = absorb(
            nothing(LINES, DIMS), queries, anchor + j - window + 1 if RING else None, tl.zeros_like(j) + anchor - 1,
            keys, None if RING else page_table + row * max_pages, begin, end, scale, KV_HEADS, SIZE, PAGE, PAGE_STRIDE,
            KEYS,
        )  # fmt: skip
        if piece == pieces - 1:
            keys = own + (sequence.to(tl.int64) * 2 * KV_HEADS + head) * BLOCK * SIZE
            state = absorb(
                state, queries, j - window + 1, tl.minimum(j + ahead, BLOCK - 1), keys, None, 0, BLOCK, scale,
                KV_HEADS, SIZE, BLOCK, 0, OWN_KEYS,
            )  # fmt: skip
        store_part(state, means, masses, lines, real, BLOCK * GROUP, KV_HEADS, SIZE)


def attend_block(
    qkv: Tensor,
    cache: Tensor,
    rows: Rows,
    row_ids: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    window: int,
    causal: bool,
    *,
    floors: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page_size, size = cache.shape
    q, own, offsets, anchors, counts = rotate_block(qkv, kv_heads, rows, row_ids, cos_sin_cache, q_norm, k_norm, eps)
    sequences, block, group, reach = row_ids.shape[0], own.shape[3], q.shape[1] // kv_heads, window or NO_WINDOW
    tiles = choose_tiles(block * group, q, True, sequences <= FEW_SEQUENCES)
    parts = Split(q, kv_heads, sequences, block * group, tiles)
    # Looking pages up takes half of the pipeline's stages, and a ring has none to look up.
    stages = tiles.stages // 2 + 1 if window else tiles.stages
    launch(
        _attend_block, parts.grid, q, own, cache, *parts.scratch, rows.page_table, row_ids, anchors, counts, floors,
        rows.page_table.stride(0), sequences, parts.shares, reach, 0 if causal else reach - 1,
        math.log2(math.e) / math.sqrt(size), window > 0, kv_heads, group, size, page_size, cache.stride(0), block,
        max(power_of_two(size), 16), tiles.lines, tiles.keys, min(max(power_of_two(block), 16), tiles.keys),
        parts.padded_sequences, num_warps=tiles.warps, num_stages=stages,
    )  # fmt: skip
    out = q.new_empty(q.shape[0], q.shape[1] * size)
    parts.combine(out, offsets, counts, 0)
    return out
