"""A drafter's attention: each block over its context, in pages or in a ring, and over itself.

Keys are split and merged as in `attention.py`. The block's own keys count as one more key tile, which the sequence's
last split takes.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Rows
from enfilade.kernels.triton.attention import (
    FEW_SEQUENCES,
    NO_WINDOW,
    SplitKV,
    choose_tiles,
    find_split,
    store_split,
    store_whole,
)
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.online_softmax import attend_keys, empty_softmax, row_offsets
from enfilade.kernels.triton.rope import rotate_block


@triton.jit
def _count_key_tiles(context: tl.tensor, window: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.minimum(context, window - 1), BLOCK_N) + 1


@kernel("q", "own", "cache", "out", "split_out", "split_lse")
def _attend_block(
    q: tl.tensor, own: tl.tensor, cache: tl.tensor, out: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    bounds: tl.tensor, page_table: tl.tensor, row_ids: tl.tensor, anchors: tl.tensor, counts: tl.tensor,
    first_valid_ptr: tl.tensor, max_pages: tl.tensor, sequences: tl.tensor, target_splits: tl.tensor, window: tl.tensor,
    ahead: tl.tensor, scale: tl.tensor, RING: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OWN_KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token sees `window - 1` positions before its own, and `ahead` after it."""
    head, i = tl.program_id(0), tl.arange(0, SEQUENCES)
    q_rows, dims = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    inside, valid, j = i < sequences, q_rows < BLOCK * GROUP, q_rows // GROUP
    await_inputs(PDL)
    contexts = tl.load(anchors + i, inside, 0)
    if first_valid_ptr is not None:
        contexts -= tl.load(first_valid_ptr + tl.load(row_ids + i, inside, 0))
    key_tiles = tl.where(tl.load(counts + i, inside, 0) > 0, _count_key_tiles(contexts, window, BLOCK_N), 0)
    sequence, num_splits, split = find_split(key_tiles, inside, target_splits, bounds)
    if num_splits != 0:
        anchor, row = tl.load(anchors + sequence), tl.load(row_ids + sequence).to(tl.int64)
        offs = row_offsets(sequence * BLOCK, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE) + dims
        queries = tl.load(q + offs, valid[:, None] & (dims < HEAD_SIZE), 0.0)
        first_valid = 0 if first_valid_ptr is None else tl.load(first_valid_ptr + row)
        first, length = (
            tl.maximum(anchor - window + 1, first_valid),
            _count_key_tiles(anchor - first_valid, window, BLOCK_N),
        )
        begin = first + length * split // num_splits * BLOCK_N
        end = tl.minimum(first + length * (split + 1) // num_splits * BLOCK_N, anchor)
        keys = cache + head * PAGE_SIZE * HEAD_SIZE + (row * PAGE_STRIDE if RING else 0)
        state = attend_keys(
            empty_softmax(BLOCK_M, BLOCK_D), queries, anchor + j - window + 1 if RING else None,
            tl.zeros_like(j) + anchor - 1, keys, None if RING else page_table + row * max_pages, begin, end, scale,
            KV_HEADS, HEAD_SIZE, PAGE_SIZE, PAGE_STRIDE, BLOCK_N,
        )  # fmt: skip
        if split == num_splits - 1:
            keys = own + (sequence.to(tl.int64) * 2 * KV_HEADS + head) * BLOCK * HEAD_SIZE
            state = attend_keys(
                state, queries, j - window + 1, tl.minimum(j + ahead, BLOCK - 1), keys, None, 0, BLOCK, scale, KV_HEADS,
                HEAD_SIZE, BLOCK, 0, OWN_KEYS,
            )  # fmt: skip
        if out is not None and num_splits == 1:
            store_whole(state, out + offs, valid[:, None] & (dims < HEAD_SIZE), valid)
        else:
            store_split(state, split_out, split_lse, q_rows, valid, BLOCK * GROUP, KV_HEADS, HEAD_SIZE)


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
    sequences = row_ids.shape[0]
    block = own.shape[3]
    group = q.shape[1] // kv_heads
    reach = window or NO_WINDOW
    tiles = choose_tiles(block * group, q, True, sequences <= FEW_SEQUENCES)
    splits = SplitKV(q, kv_heads, sequences, block * group, tiles)
    # Page lookups use half of Triton's pipeline stages. A ring has no pages, so it needs only the other half.
    stages = tiles.stages // 2 + 1 if window else tiles.stages
    out = q.new_empty(q.shape[0], q.shape[1] * size)
    launch(
        _attend_block, splits.grid, q, own, cache, None if splits.few else out, *splits.scratch, rows.page_table,
        row_ids, anchors, counts, floors, rows.page_table.stride(0), sequences, splits.target_splits, reach,
        0 if causal else reach - 1, math.log2(math.e) / math.sqrt(size), window > 0, kv_heads, group, size, page_size,
        cache.stride(0), block, max(power_of_two(size), 16), tiles.q_rows, tiles.keys,
        min(max(power_of_two(block), 16), tiles.keys), splits.padded_sequences, num_warps=tiles.warps,
        num_stages=stages,
    )  # fmt: skip
    splits.combine(out, offsets, counts, 0, skips_whole=not splits.few)
    return out
