"""The norm and RoPE of each head, with the write of keys and values to pages, to rings, or to a block's scratch.

A program takes a few of one token's heads, be they queries, keys or values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import Batch, Rows
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.packing import to_fp8

LIVE = tl.constexpr(layouts.LIVE)
SPARE_PAGE = tl.constexpr(layouts.SPARE_PAGE)
BLOCK_HEADS = tl.constexpr(8)


@triton.jit
def _dims(BLOCK_HALF: tl.constexpr) -> tl.tensor:
    # Loads of one shape share one layout, which saves trips through shared memory.
    return tl.broadcast_to(tl.arange(0, BLOCK_HALF)[None, :], (BLOCK_HEADS, BLOCK_HALF))


@triton.jit
def _pairs(dims: tl.tensor, HALF: tl.constexpr, ROTARY_PAIRS: tl.constexpr) -> tl.tuple:
    """The two channels of each pair. The first `ROTARY_PAIRS` pairs rotate, and the rest cover the other channels."""
    if ROTARY_PAIRS == HALF:
        return dims, HALF + dims
    else:
        return tl.where(dims < ROTARY_PAIRS, dims, ROTARY_PAIRS + dims), tl.where(
            dims < ROTARY_PAIRS, ROTARY_PAIRS + dims, HALF + dims
        )


@triton.jit
def _halves(source: tl.tensor, dims: tl.tensor, HALF: tl.constexpr, ROTARY_PAIRS: tl.constexpr) -> tl.tuple:
    left, right = _pairs(dims, HALF, ROTARY_PAIRS)
    return tl.load(source + left, dims < HALF), tl.load(source + right, dims < HALF)


@triton.jit
def _rotate(
    qkv: tl.tensor, q: tl.tensor, entry: tl.tensor, angles: tl.tensor, q_gains: tl.tuple, k_gains: tl.tuple,
    dims: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, ROTARY_PAIRS: tl.constexpr, cache_scales: tl.tensor = None,
) -> None:  # fmt: skip
    """`entry` is where the token's first key head goes, and `angles` is its position's row of `cos_sin_cache`."""
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = ~(is_query | is_value)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    left, right = _pairs(dims, HALF, ROTARY_PAIRS)
    a = tl.load(source + left, inside, 0.0).to(tl.float32)
    b = tl.load(source + right, inside, 0.0).to(tl.float32)
    cos, sin = _halves(angles, dims, ROTARY_PAIRS, ROTARY_PAIRS)
    if cache_scales is not None:
        head_scales = tl.load(cache_scales + (heads - HEADS), is_key | is_value & (heads < HEADS + 2 * KV_HEADS), 1.0)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
    if q_gains is not None:
        a, b = tl.where(is_query, a * scale * q_gains[0], a), tl.where(is_query, b * scale * q_gains[1], b)
    if k_gains is not None:
        a, b = tl.where(is_key, a * scale * k_gains[0], a), tl.where(is_key, b * scale * k_gains[1], b)
    unrotated = is_value if ROTARY_PAIRS == HALF else is_value | (dims >= ROTARY_PAIRS)
    a, b = tl.where(unrotated, a, a * cos - b * sin), tl.where(unrotated, b, b * cos + a * sin)

    if HEADS > 0:
        to_q = q + (token * HEADS + heads) * SIZE
        tl.store(to_q + left, a, inside & is_query)
        tl.store(to_q + right, b, inside & is_query)
    # A page holds its key heads and then its value heads, in the same order as `qkv`.
    to_cache = entry + (heads - HEADS) * PAGE * SIZE
    if cache_scales is None:
        tl.store(to_cache + left, a, inside & ~is_query)
        tl.store(to_cache + right, b, inside & ~is_query)
    elif (tl.program_id(1) + 1) * BLOCK_HEADS > HEADS:  # Most programs have only queries, and need not divide.
        tl.store(to_cache + left, to_fp8(a, head_scales), inside & ~is_query)
        tl.store(to_cache + right, to_fp8(b, head_scales), inside & ~is_query)


@kernel("qkv", "cache", "q", "cos_sin_cache", "q_norm", "k_norm")
def _rope_store(
    qkv: tl.tensor, cache: tl.tensor, q: tl.tensor, positions: tl.tensor, slots: tl.tensor, cos_sin_cache: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor, cache_scales: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0), _dims(BLOCK_HALF)
    q_gains = None if q_norm is None else _halves(q_norm, dims, SIZE // 2, ROTARY_PAIRS)
    k_gains = None if k_norm is None else _halves(k_norm, dims, SIZE // 2, ROTARY_PAIRS)
    await_inputs(PDL)
    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    entry, angles = cache + slot // PAGE * PAGE_STRIDE + slot % PAGE * SIZE, cos_sin_cache + position * 2 * ROTARY_PAIRS
    _rotate(qkv, q, entry, angles, q_gains, k_gains, dims, eps, HEADS, KV_HEADS, SIZE, PAGE, ROTARY_PAIRS, cache_scales)


def rope_store(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache_scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page_size, size = cache.shape
    tokens = qkv.shape[0]
    all_heads = qkv.shape[1] // size
    heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, size)
    launch(
        _rope_store, (tokens, cdiv(all_heads, BLOCK_HEADS.value)), qkv.contiguous(), cache, q, batch.positions,
        batch.slots, cos_sin_cache.contiguous(), q_norm, k_norm, eps, cache_scales, heads, kv_heads, size, page_size,
        cache.stride(0), cos_sin_cache.shape[1] // 2, power_of_two(size // 2), num_warps=2,
    )  # fmt: skip
    return q


@kernel("kv", "cache", "cos_sin_cache", "k_norm")
def _store_context(
    kv: tl.tensor, cache: tl.tensor, positions: tl.tensor, slots: tl.tensor, rows: tl.tensor, offsets: tl.tensor,
    counts: tl.tensor, sequences: tl.tensor, cos_sin_cache: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    RING: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0), _dims(BLOCK_HALF)
    gains = _halves(k_norm, dims, SIZE // 2, SIZE // 2)
    await_inputs(PDL)
    position = tl.load(positions + token)
    if RING:
        sequence = -1
        for start in range(0, sequences, 256):
            i = start + tl.arange(0, 256)
            sequence += tl.sum((tl.load(offsets + i, i < sequences, 2**31 - 1) <= token).to(tl.int32))
        # Tokens that later ones would overwrite are left out, as programs run in no order.
        left = tl.load(offsets + sequence) + tl.load(counts + sequence) - token
        page, in_page, wanted = tl.load(rows + sequence), position % PAGE, (left > 0) & (left <= PAGE)
    else:
        slot = tl.load(slots + token)
        page, in_page, wanted = slot // PAGE, slot % PAGE, slot // PAGE != SPARE_PAGE
    if wanted:
        entry, angles = (
            cache + page.to(tl.int64) * PAGE_STRIDE + in_page * SIZE,
            cos_sin_cache + position.to(tl.int64) * SIZE,
        )
        _rotate(kv, None, entry, angles, None, gains, dims, eps, 0, KV_HEADS, SIZE, PAGE, SIZE // 2)


def store_context(
    kv: Tensor, cache: Tensor, batch: Batch, cos_sin_cache: Tensor, k_norm: Tensor, eps: float, window: int
) -> None:
    _, _, kv_heads, page_size, size = cache.shape
    plan = batch.plan
    launch(
        _store_context, (kv.shape[0], cdiv(2 * kv_heads, BLOCK_HEADS.value)), kv.contiguous(), cache, batch.positions,
        batch.slots, plan.rows, plan.offsets, batch.counts, plan.rows.shape[0], cos_sin_cache.contiguous(), k_norm, eps,
        window > 0, kv_heads, size, page_size, cache.stride(0), power_of_two(size // 2), num_warps=2,
    )  # fmt: skip


@kernel("qkv", "q", "own", "cos_sin_cache", "q_norm", "k_norm")
def _rotate_block(
    qkv: tl.tensor, q: tl.tensor, own: tl.tensor, offsets: tl.tensor, anchors: tl.tensor, counts: tl.tensor,
    row_ids: tl.tensor, lengths: tl.tensor, finish: tl.tensor, cos_sin_cache: tl.tensor, q_norm: tl.tensor,
    k_norm: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    sequence, j, dims = tl.program_id(0) // BLOCK, tl.program_id(0) % BLOCK, _dims(BLOCK_HALF)
    q_gains, k_gains = _halves(q_norm, dims, SIZE // 2, SIZE // 2), _halves(k_norm, dims, SIZE // 2, SIZE // 2)
    await_inputs(PDL)
    row = tl.load(row_ids + sequence)
    live = tl.load(finish + row) == LIVE
    anchor = tl.where(live, tl.load(lengths + row) - 1, 0)
    entry = own + (sequence.to(tl.int64) * 2 * KV_HEADS * BLOCK + j) * SIZE
    angles = cos_sin_cache + (anchor + j).to(tl.int64) * SIZE
    _rotate(qkv, q, entry, angles, q_gains, k_gains, dims, eps, HEADS, KV_HEADS, SIZE, BLOCK, SIZE // 2)
    if j + tl.program_id(1) == 0:
        tl.store(anchors + sequence, anchor)
        tl.store(counts + sequence, tl.where(live, BLOCK, 0))
        tl.store(offsets + sequence + 1, (sequence + 1) * BLOCK)
        tl.store(offsets, 0, sequence == 0)


def rotate_block(
    qkv: Tensor, kv_heads: int, rows: Rows, row_ids: Tensor, cos_sin_cache: Tensor, q_norm: Tensor, k_norm: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Blocks' queries; their keys and values, as a page each; and their offsets, anchors and counts, as in a batch."""
    tokens = qkv.shape[0]
    sequences = row_ids.shape[0]
    size = cos_sin_cache.shape[1]
    all_heads = qkv.shape[1] // size
    block = tokens // sequences
    q = qkv.new_empty(tokens, all_heads - 2 * kv_heads, size)
    own = qkv.new_empty(sequences, 2, kv_heads, block, size)
    offsets, anchors, counts = qkv.new_empty(3, sequences + 1, dtype=torch.int32).unbind()
    launch(
        _rotate_block, (tokens, cdiv(all_heads, BLOCK_HEADS.value)), qkv.contiguous(), q, own, offsets, anchors, counts,
        row_ids, rows.length, rows.finish, cos_sin_cache.contiguous(), q_norm, k_norm, eps, q.shape[1], kv_heads, size,
        block, power_of_two(size // 2), num_warps=2,
    )  # fmt: skip
    return q, own, offsets, anchors, counts
