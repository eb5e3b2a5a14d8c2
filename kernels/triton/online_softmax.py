"""The online softmax over tiles of keys, which all of Triton's paged attention kernels share.

It keeps `acc`, the weighted sum of values, `m_i`, the running maximum, and `l_i`, the running sum of weights. Scores
are in base 2. A query row is one query head of one token.
"""

import math

import triton
import triton.language as tl

from enfilade.kernels.triton.fp8_cache import add_values, join_outputs, score_keys, split_queries
from enfilade.kernels.triton.sums import pairwise_sum

# The running maximum starts finite, so that a row which has seen no key yet gives zeros and not NaN.
LOWEST = tl.constexpr(-1e30)
LOG2E = tl.constexpr(math.log2(math.e))


@triton.jit
def _order_free_sum(p: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each row's sum of weights, with the same bits in any layout.

    For a 16-bit model, adding 2 rounds a weight to a multiple of 2 ** -22, and those are added up as integers.
    """
    if dtype == tl.float32:
        return pairwise_sum(p)
    else:
        units = tl.sum((p + 2.0).to(tl.uint32, bitcast=True), 1)  # The exponents' bits wrap round to zero.
        return units.to(tl.float32) * 2.0**-22


@triton.jit
def attend_tile(
    state: tl.tuple, queries: tl.tensor, earliest: tl.tensor, latest: tl.tensor, keys: tl.tensor, pages: tl.tensor,
    start: tl.tensor, end: tl.tensor, scale: tl.tensor, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr, first_value: tl.tensor = None,
    oldest: tl.tensor = None, INVARIANT: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """Fold the tile of keys from `start` on into the online softmax. With no `pages`, they lie in a ring of one page.

    A query row sees the positions from its `earliest`, if given, to its `latest`. Keys before `oldest`, if given, and
    from `end` on are not read. With no `latest` nothing is masked. An FP8 cache comes as int16 pairs, which `HEAD_SIZE`
    then counts, and the first arguments and the scale as from `start_softmax`. With a `first_value`, `acc` is for the
    values' channels from there on.
    """
    FP8: tl.constexpr = keys.dtype.element_ty == tl.int16
    dtype: tl.constexpr = queries[0].dtype if FP8 else queries.dtype
    acc, m_i, l_i = state
    dims = tl.arange(0, queries[0].shape[1] if FP8 else queries.shape[1])[None, :]
    at = start + tl.arange(0, BLOCK_N)
    stored = at < end if oldest is None else (at < end) & (at >= oldest)
    if pages is None:
        page = tl.zeros_like(at)
    elif latest is None:
        page = tl.load(pages + at // PAGE_SIZE)
    else:
        page = tl.load(pages + at // PAGE_SIZE, stored, 0)
    written = dims < HEAD_SIZE if latest is None else stored[:, None] & (dims < HEAD_SIZE)
    starts = (page.to(tl.int64) * PAGE_STRIDE + at % PAGE_SIZE * HEAD_SIZE)[:, None]
    source = keys + starts + dims
    k = tl.load(source, written, 0.0)
    if first_value is not None:
        own = first_value + tl.arange(0, acc[0].shape[1] if FP8 else acc.shape[1])[None, :]
        written = own < HEAD_SIZE if latest is None else stored[:, None] & (own < HEAD_SIZE)
        source = keys + starts + own
    v = tl.load(source + KV_HEADS * PAGE_SIZE * HEAD_SIZE, written, 0.0)
    scores = score_keys(queries, k) if FP8 else tl.dot(queries, tl.trans(k), input_precision="ieee")
    if latest is not None:
        scores = tl.where(at[None, :] <= latest[:, None], scores, -float("inf"))
    if earliest is not None:
        scores = tl.where(at[None, :] >= earliest[:, None], scores, -float("inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
    p, alpha = tl.exp2(tl.fma(scores, scale[:, None] if FP8 else scale, -m_new[:, None])), tl.exp2(m_i - m_new)
    l_i = l_i * alpha + (_order_free_sum(p, dtype) if INVARIANT else tl.sum(p, 1))
    if FP8:
        acc = add_values(acc, alpha, p.to(dtype), v)
    else:
        acc = tl.dot(p.to(dtype), v, acc * alpha[:, None], input_precision="ieee")
    return acc, m_new, l_i


@triton.jit
def attend_keys(
    state: tl.tuple, queries: tl.tensor, earliest: tl.tensor, latest: tl.tensor, keys: tl.tensor, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, scale: tl.tensor, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr, first_value: tl.tensor = None,
    oldest: tl.tensor = None, INVARIANT: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """`attend_tile` over the keys in [begin, end). With no `latest`, that must be whole tiles."""
    for start in range(begin, end, BLOCK_N):
        state = attend_tile(
            state, queries, earliest, latest, keys, pages, start, end, scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE,
            PAGE_STRIDE, BLOCK_N, first_value, oldest, INVARIANT,
        )  # fmt: skip
    return state


@triton.jit
def empty_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """`acc`, `m_i` and `l_i` before the first key."""
    return (
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )


@triton.jit
def start_softmax(
    queries: tl.tensor, scale: tl.tensor, cache_scales: tl.tensor, head: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tuple:
    """The state, the queries and the scale for `attend_keys`. Over an FP8 cache, `acc` and the queries are halved."""
    if cache_scales is None:
        return empty_softmax(queries.shape[0], OUTPUTS), queries, scale
    else:
        acc, m_i, l_i = empty_softmax(queries.shape[0], OUTPUTS // 2)
        halves, row_scales = split_queries(queries, scale, cache_scales + head)
        return ((acc, acc), m_i, l_i), halves, row_scales


@triton.jit
def finish_softmax(state: tl.tuple, cache_scales: tl.tensor, value_head: tl.tensor) -> tl.tuple:
    """The state with a whole `acc`, which includes the values' scale."""
    if cache_scales is None:
        return state
    else:
        return join_outputs(state[0], cache_scales + value_head), state[1], state[2]


@triton.jit
def row_offsets(
    offset: tl.tensor, head: tl.tensor, q_rows: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The offsets of one sequence's and KV head's query rows, in the queries or the output."""
    return ((((offset + q_rows // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + q_rows % GROUP) * HEAD_SIZE)[:, None]


@triton.jit
def normalised(state: tl.tuple, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The output of a finished softmax. `heads` are the query rows' heads, whose sinks join the sum of weights."""
    acc, m_i, l_i = state
    if sinks is not None:
        l_i += tl.exp2(tl.minimum(tl.load(sinks + heads) * LOG2E - m_i, 100.0))
    return acc * (1 / tl.maximum(l_i, 1e-30))[:, None]


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr, FIRST_KEY: tl.constexpr = 0) -> tl.tensor:
    return tl.maximum(position - WINDOW + 1, FIRST_KEY) if WINDOW else 0
