"""The norm and RoPE of each head, with the write of keys and values to pages, to rings, or to a block's scratch.

A program takes a few of one token's heads, be they queries, keys or values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import PLAIN_HEADS, Batch, HeadOptions, Rows
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.packing import to_fp8
from enfilade.kernels.triton.sums import row_sum

LIVE = tl.constexpr(layouts.LIVE)
SPARE_PAGE = tl.constexpr(layouts.SPARE_PAGE)
BLOCK_HEADS = tl.constexpr(8)


@triton.jit
def _dims(BLOCK_HALF: tl.constexpr) -> tl.tensor:
    # Loads of one shape share one layout, which saves trips through shared memory.
    return tl.broadcast_to(tl.arange(0, BLOCK_HALF)[None, :], (BLOCK_HEADS, BLOCK_HALF))


@triton.jit
def _heads() -> tl.tensor:
    return tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]


@triton.jit
def _pairs(dims: tl.tensor, HALF: tl.constexpr, APART: tl.constexpr) -> tl.tuple:
    """The two channels of each pair. The first `APART` pairs' are that far apart, and the rest cover the others."""
    if APART == HALF:
        return dims, HALF + dims
    else:
        return tl.where(dims < APART, dims, APART + dims), tl.where(dims < APART, APART + dims, HALF + dims)


@triton.jit
def _halves(source: tl.tensor, dims: tl.tensor, HALF: tl.constexpr, APART: tl.constexpr) -> tl.tuple:
    left, right = _pairs(dims, HALF, APART)
    return tl.load(source + left, dims < HALF), tl.load(source + right, dims < HALF)


@triton.jit
def _rotate(
    qkv: tl.tensor, q: tl.tensor, entry: tl.tensor, angles: tl.tensor, q_gains: tl.tuple, k_gains: tl.tuple,
    dims: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, ROTARY_PAIRS: tl.constexpr, APART: tl.constexpr, cache_scales: tl.tensor = None,
    query_scale: tl.tensor = None, mean_squares: tl.tensor = None, KEYS_ARE_VALUES: tl.constexpr = False,
    NORM_VALUES: tl.constexpr = False, INVARIANT: tl.constexpr = False,
) -> None:  # fmt: skip
    """`entry` is where the token's first key head goes, and `angles` is its position's row of `cos_sin_cache`."""
    HALF: tl.constexpr = SIZE // 2
    token, heads = tl.program_id(0).to(tl.int64), _heads()
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = ~(is_query | is_value)

    if KEYS_ARE_VALUES:
        source = qkv + (token * (HEADS + KV_HEADS) + tl.where(is_value, heads - KV_HEADS, heads)) * SIZE
    else:
        source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    left, right = _pairs(dims, HALF, APART)
    a = tl.load(source + left, inside, 0.0).to(tl.float32)
    b = tl.load(source + right, inside, 0.0).to(tl.float32)
    cos, sin = _halves(angles, dims, ROTARY_PAIRS, ROTARY_PAIRS)
    if cache_scales is not None:
        head_scales = tl.load(cache_scales + (heads - HEADS), is_key | is_value & (heads < HEADS + 2 * KV_HEADS), 1.0)
    scale = tl.rsqrt(row_sum(a * a + b * b, INVARIANT)[:, None] / SIZE + eps)
    if NORM_VALUES:
        a, b = tl.where(is_value, a * scale, a), tl.where(is_value, b * scale, b)
    if mean_squares is not None:
        scale = tl.rsqrt(tl.load(mean_squares + 2 * token + is_key.to(tl.int32)) + eps)
    if q_gains is not None:
        a, b = tl.where(is_query, a * scale * q_gains[0], a), tl.where(is_query, b * scale * q_gains[1], b)
    if k_gains is not None:
        a, b = tl.where(is_key, a * scale * k_gains[0], a), tl.where(is_key, b * scale * k_gains[1], b)
    unrotated = is_value if ROTARY_PAIRS == HALF else is_value | (dims >= ROTARY_PAIRS)
    a, b = tl.where(unrotated, a, a * cos - b * sin), tl.where(unrotated, b, b * cos + a * sin)
    if query_scale is not None:
        factors = tl.where(is_query, tl.load(query_scale), 1.0)
        a, b = a * factors, b * factors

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
    q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor, cache_scales: tl.tensor, query_scales: tl.tensor,
    mean_squares: tl.tensor, KEYS_ARE_VALUES: tl.constexpr, NORM_VALUES: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr, APART: tl.constexpr, BLOCK_HALF: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0), _dims(BLOCK_HALF)
    if mean_squares is not None:  # Each head has its own gains.
        q_norm += tl.minimum(_heads(), HEADS - 1) * SIZE
        k_norm += tl.minimum(tl.maximum(_heads() - HEADS, 0), KV_HEADS - 1) * SIZE
    q_gains = None if q_norm is None else _halves(q_norm, dims, SIZE // 2, APART)
    k_gains = None if k_norm is None else _halves(k_norm, dims, SIZE // 2, APART)
    await_inputs(PDL)
    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    entry, angles = cache + slot // PAGE * PAGE_STRIDE + slot % PAGE * SIZE, cos_sin_cache + position * 2 * ROTARY_PAIRS
    _rotate(
        qkv, q, entry, angles, q_gains, k_gains, dims, eps, HEADS, KV_HEADS, SIZE, PAGE, ROTARY_PAIRS, APART,
        cache_scales, None if query_scales is None else query_scales + position, mean_squares, KEYS_ARE_VALUES,
        NORM_VALUES, INVARIANT,
    )  # fmt: skip


def rope_store(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache_scales: Tensor | None = None,
    options: HeadOptions = PLAIN_HEADS,
) -> Tensor:
    _, _, kv_heads, page_size, size = cache.shape
    tokens = qkv.shape[0]
    heads = qkv.shape[1] // size - (1 if options.keys_are_values else 2) * kv_heads
    pairs = cos_sin_cache.shape[1] // 2
    q = qkv.new_empty(tokens, heads, size)
    launch(
        _rope_store, (tokens, cdiv(heads + 2 * kv_heads, BLOCK_HEADS.value)), qkv.contiguous(), cache, q,
        batch.positions, batch.slots, cos_sin_cache.contiguous(), q_norm, k_norm, eps, cache_scales,
        options.query_scales, options.mean_squares, options.keys_are_values, options.norm_values, heads, kv_heads, size,
        page_size, cache.stride(0), pairs, size // 2 if options.half_head_pairs else pairs, power_of_two(size // 2),
        num_warps=2 if size <= 256 else 8,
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
        _rotate(kv, None, entry, angles, None, gains, dims, eps, 0, KV_HEADS, SIZE, PAGE, SIZE // 2, SIZE // 2)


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
    _rotate(qkv, q, entry, angles, q_gains, k_gains, dims, eps, HEADS, KV_HEADS, SIZE, BLOCK, SIZE // 2, SIZE // 2)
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
