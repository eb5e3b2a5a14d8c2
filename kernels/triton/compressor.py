"""DeepSeek-V4's compressor. A program takes one token, and pools an entry if the token completes one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from enfilade.kernels.layouts import Compression
from enfilade.kernels.triton.launching import await_inputs, constants, power_of_two
from enfilade.kernels.triton.packing import hadamard, pack_key, store_index_key, store_packed_key
from enfilade.kernels.triton.scores import INF
from enfilade.kernels.triton.sums import folded_sum
from enfilade.kernels.triton.windows import SPARE_ROW, load_angles, make_key, ring_slot

LOWEST = tl.constexpr(-3e38)


class Pooling(NamedTuple):
    """A `Compression` as one kernel argument."""

    projected: Any
    tail: Any
    cache: Any
    ape: Any
    norm: Any
    page_table: Any
    stride: Any
    max_pages: Any
    eps: Any
    RATIO: Any
    WIDTH: Any
    SIZE: Any
    INDEXES: Any
    RING: Any
    RING_STRIDE: Any
    PAGE: Any
    PAGE_STRIDE: Any
    KEY: Any
    STEP: Any


def pooling(compression: Compression) -> Pooling:
    projected, (ape, norm, eps, indexes), tail, (cache, table, ratio) = compression
    width, size = ape.shape[1], len(norm)
    step = min(power_of_two(ratio * width // size), 16)
    rings, pages = (tail.shape[1], tail.stride(0)), (cache.shape[1], cache.stride(0), cache.shape[2])
    shape = constants(ratio, width, size, indexes, *rings, *pages, step)
    return Pooling(projected, tail, cache, ape, norm, table, projected.stride(0), table.stride(0), float(eps), *shape)


@triton.jit
def _pool(
    own: tl.tensor, stride: tl.tensor, tail: tl.tensor, ape: tl.tensor, position: tl.tensor, before: tl.tensor,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, RING: tl.constexpr, STEP: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A running softmax over the tokens that end at `own`. Those of earlier steps are in the row's `tail`."""
    SLOTS: tl.constexpr = RATIO * WIDTH // SIZE
    m_i = tl.full((1, SIZE), LOWEST, tl.float32)
    l_i, pooled = tl.zeros((1, SIZE), tl.float32), tl.zeros((1, SIZE), tl.float32)
    for start in range(0, SLOTS, STEP):
        slots = start + tl.arange(0, STEP)[:, None]
        back, channels = -slots + (SLOTS - 1), slots // RATIO * SIZE + tl.arange(0, SIZE)[None, :]
        real = (back >= 0) & (back <= position)
        fresh, kept = own - back.to(tl.int64) * stride, tail + (position - back) % RING * (2 * WIDTH)
        sources = tl.where(back <= before, fresh, kept) + channels
        values = tl.load(sources, real, 0.0)
        scores = tl.load(sources + WIDTH, real, -INF) + tl.load(ape + slots % RATIO * WIDTH + channels, real, 0.0)
        m_new = tl.maximum(m_i, tl.max(scores, 0, keep_dims=True))
        p, alpha = tl.exp(scores - m_new), tl.exp(m_i - m_new)
        l_i = l_i * alpha + folded_sum(p, 0, INVARIANT)[None, :]
        pooled = pooled * alpha + folded_sum(p * values, 0, INVARIANT)[None, :]
        m_i = m_new
    return pooled / l_i


@triton.jit
def compress_token(
    c: Pooling, token: tl.tensor, cos_sin_cache: tl.tensor, rows: tl.tensor, positions: tl.tensor, before: tl.tensor,
    after: tl.tensor, direct: tl.tensor, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    channels, columns = tl.arange(0, c.SIZE)[None, :], tl.arange(0, 2 * c.WIDTH)
    own, gains = c.projected + token * c.stride, tl.load(c.norm + channels)
    await_inputs(PDL)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    earlier, later, projection = tl.load(before + token), tl.load(after + token), tl.load(own + columns, token < direct)
    kept = (token < direct) & (row != SPARE_ROW) & (later < c.RING)
    tl.store(ring_slot(c.tail, row, position, c.RING, c.RING_STRIDE, 2 * c.WIDTH) + columns, projection, kept)
    if (row != SPARE_ROW) & (position % c.RATIO == c.RATIO - 1):
        entry = position // c.RATIO
        page = tl.load(c.page_table + row * c.max_pages + entry // c.PAGE).to(tl.int64)
        angles = load_angles(cos_sin_cache, entry * c.RATIO, 1, c.SIZE)
        pooled = _pool(
            own, c.stride, c.tail + row * c.RING_STRIDE, c.ape, position, earlier, c.RATIO, c.WIDTH, c.SIZE, c.RING,
            c.STEP, INVARIANT,
        )  # fmt: skip
        key = make_key(pooled.to(gains.dtype), gains, c.eps, angles, INVARIANT)
        target = c.cache + page * c.PAGE_STRIDE + entry % c.PAGE * c.KEY
        if c.cache.dtype.element_ty != tl.uint8:
            tl.store(target + channels, key)
        elif c.INDEXES:
            store_index_key(target, hadamard(key.to(tl.float32)).to(gains.dtype).to(tl.float32))
        else:
            store_packed_key(target, pack_key(key.to(tl.float32)))
