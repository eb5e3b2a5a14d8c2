"""DeepSeek-V4's queries and keys on their way into attention. For a few tokens, the compressors share the launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Compression, Tokens
from enfilade.kernels.triton.compressor import Pooling, compress_token, pooling
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch
from enfilade.kernels.triton.packing import pack_key, store_packed_key
from enfilade.kernels.triton.windows import SPARE_ROW, extend_ring, load_angles, make_key, ring_slot, rms, rotate

BLOCK_HEADS = tl.constexpr(4)
FEW_TOKENS = 64
"""With more, the compressors' registers would slow the other programs down."""


@kernel("kv", "q", "keys", "queries", "ring", "norm", "cos_sin_cache", "kv_stride", "q_stride", "first", "second")
def _store_window(
    kv: tl.tensor, q: tl.tensor, keys: tl.tensor, queries: tl.tensor, ring: tl.tensor, norm: tl.tensor,
    first: Pooling, second: Pooling, cos_sin_cache: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    before: tl.tensor, after: tl.tensor, direct: tl.tensor, kv_stride: tl.tensor, q_stride: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, RING: tl.constexpr, RING_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program takes its key, the next ones a few query heads each, and the last ones its poolings."""
    STORING: tl.constexpr = 1 + (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    if part < STORING:
        channels = tl.arange(0, SIZE)[None, :]
        gains = tl.load(norm + channels)
        await_inputs(PDL)
        position = tl.load(positions + token)
        if part == 0:
            row, later, raw = tl.load(rows + token), tl.load(after + token), tl.load(kv + token * kv_stride + channels)
            key = make_key(raw, gains, eps, load_angles(cos_sin_cache, position, 1, SIZE), INVARIANT)
            # Tokens that later ones would overwrite are left out, as programs run in no order.
            kept = (token < direct) & (row != SPARE_ROW) & (later < RING)
            _store_key(key, keys + token * WIDTH, ring_slot(ring, row, position, RING, RING_STRIDE, WIDTH), kept)
        elif HEADS > 0:
            heads = (part - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
            x = tl.load(q + token * q_stride + heads * SIZE + channels, heads < HEADS, 0.0).to(tl.float32)
            rotated = rotate(rms(x, eps, INVARIANT), load_angles(cos_sin_cache, position, BLOCK_HEADS, SIZE))
            tl.store(queries + (token * HEADS + heads) * SIZE + channels, rotated, heads < HEADS)
    elif first is not None:
        if part == STORING:
            compress_token(first, token, cos_sin_cache, rows, positions, before, after, direct, INVARIANT, PDL)
        elif second is not None:
            compress_token(second, token, cos_sin_cache, rows, positions, before, after, direct, INVARIANT, PDL)


@triton.jit
def _store_key(key: tl.tensor, fresh: tl.tensor, in_ring: tl.tensor, kept: tl.tensor) -> None:
    if fresh.dtype.element_ty == tl.uint8:
        packed = pack_key(key.to(tl.float32))
        store_packed_key(fresh, packed)
        if kept:
            store_packed_key(in_ring, packed)
    else:
        channels = tl.arange(0, key.shape[1])[None, :]
        tl.store(fresh + channels, key)
        tl.store(in_ring + channels, key, kept)


@kernel("cos_sin_cache", "own")
def _compress(
    cos_sin_cache: tl.tensor, rows: tl.tensor, positions: tl.tensor, before: tl.tensor, after: tl.tensor,
    direct: tl.tensor, own: Pooling, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    compress_token(own, token, cos_sin_cache, rows, positions, before, after, direct, INVARIANT, PDL)


def store_window(
    q: Tensor | None, kv: Tensor, norm: Tensor, eps: float, ring: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    compressions: Sequence[Compression] = (),
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    count, size = kv.shape
    _, ring_size, width = ring.shape
    heads, q_stride = (0, 0) if q is None else (q.shape[1] // size, q.stride(0))
    keys = ring.new_empty(count, width)
    queries = None if q is None else q.new_empty(count, heads, size)
    cos_sin_cache, poolings = cos_sin_cache.contiguous(), [pooling(each) for each in compressions]
    beside, apart = (poolings, []) if count <= FEW_TOKENS else ([], poolings)
    parts = 1 + cdiv(heads, BLOCK_HEADS.value) + len(beside)
    launch(
        _store_window, (count * parts,), kv, q, keys, queries, ring, norm, *beside, *[None] * (2 - len(beside)),
        cos_sin_cache, *tokens, kv.stride(0), q_stride, eps, heads, size, ring_size, ring.stride(0), width, parts,
        num_stages=1,
    )  # fmt: skip
    for own in apart:
        launch(_compress, (count,), cos_sin_cache, *tokens, own, num_warps=max(len(own.norm) // 128, 1), num_stages=1)
    for each in compressions:
        extend_ring(each.tail, each.projected, tokens)
    return queries, keys
