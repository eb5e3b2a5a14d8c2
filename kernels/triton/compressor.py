"""DeepSeek-V4's compressor. A program takes one token, and pools an entry if the token completes one."""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Compressor, Entries, Tokens
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.packing import hadamard, pack_key, store_index_key, store_packed_key
from enfilade.kernels.triton.scores import INF
from enfilade.kernels.triton.sums import folded_sum
from enfilade.kernels.triton.windows import SPARE_ROW, extend_ring, load_angles, make_key, ring_slot

LOWEST = tl.constexpr(-3e38)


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
        back, channels = SLOTS - 1 - slots, slots // RATIO * SIZE + tl.arange(0, SIZE)[None, :]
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


@kernel("projected", "tail", "cache", "ape", "norm", "cos_sin_cache", "stride")
def _compress(
    projected: tl.tensor, tail: tl.tensor, cache: tl.tensor, ape: tl.tensor, norm: tl.tensor, cos_sin_cache: tl.tensor,
    page_table: tl.tensor, rows: tl.tensor, positions: tl.tensor, before: tl.tensor, after: tl.tensor,
    stride: tl.tensor, max_pages: tl.tensor, direct: tl.tensor, eps: tl.tensor, RATIO: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, INDEXES: tl.constexpr, RING: tl.constexpr, RING_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEY: tl.constexpr, STEP: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, channels, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[None, :], tl.arange(0, 2 * WIDTH)
    own, gains = projected + token * stride, tl.load(norm + channels)
    await_inputs(PDL)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    earlier, later, projection = tl.load(before + token), tl.load(after + token), tl.load(own + columns, token < direct)
    kept = (token < direct) & (row != SPARE_ROW) & (later < RING)
    tl.store(ring_slot(tail, row, position, RING, RING_STRIDE, 2 * WIDTH) + columns, projection, kept)
    if (row != SPARE_ROW) & (position % RATIO == RATIO - 1):
        entry = position // RATIO
        page = tl.load(page_table + row * max_pages + entry // PAGE).to(tl.int64)
        angles = load_angles(cos_sin_cache, entry * RATIO, 1, SIZE)
        own_tail = tail + row * RING_STRIDE
        pooled = _pool(own, stride, own_tail, ape, position, earlier, RATIO, WIDTH, SIZE, RING, STEP, INVARIANT)
        key = make_key(pooled.to(gains.dtype), gains, eps, angles, INVARIANT)
        target = cache + page * PAGE_STRIDE + entry % PAGE * KEY
        if cache.dtype.element_ty != tl.uint8:
            tl.store(target + channels, key)
        elif INDEXES:
            store_index_key(target, hadamard(key.to(tl.float32)).to(gains.dtype).to(tl.float32))
        else:
            store_packed_key(target, pack_key(key.to(tl.float32)))


def compress(
    projected: Tensor, compressor: Compressor, tail: Tensor, entries: Entries, tokens: Tokens, cos_sin_cache: Tensor
) -> None:
    ape, norm, eps, indexes = compressor
    cache, table, _ = entries
    ratio, width = ape.shape
    size = len(norm)
    step = min(power_of_two(ratio * width // size), 16)
    launch(
        _compress, (len(projected),), projected, tail, cache, ape, norm, cos_sin_cache.contiguous(), table, tokens.rows,
        tokens.positions, tokens.before, tokens.after, projected.stride(0), table.stride(0), tokens.direct, eps, ratio,
        width, size, indexes, tail.shape[1], tail.stride(0), cache.shape[1], cache.stride(0), cache.shape[2], step,
        num_warps=max(size // 128, 1), num_stages=1,
    )  # fmt: skip
    extend_ring(tail, projected, tokens)
