"""DeepSeek-V4's queries and keys on their way into attention, and the attention over a window and entries."""

import math

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Entries, Tokens
from enfilade.kernels.triton.launching import card, cdiv
from enfilade.kernels.triton.sparse_attention import MOST_PARTS, check_size, merge

STORE_WINDOW = Kernel("sm70/store_window.cu", PACKED=(0, 1))
ATTEND_SPARSE = Kernel("sm70/attend_sparse.cu", PACKED=(0, 1), FLOORED=(0, 1))
BLOCK_LINES, BLOCK_HEADS, TILE = 4, 16, 16


def _aligned(x: Tensor) -> Tensor:
    """Halves whose lines all start on 16 bytes."""
    if x.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels take float16, not {x.dtype}")
    whole = x.data_ptr() % 16 == 0 and x.stride(-1) == 1 and all(stride % 8 == 0 for stride in x.stride()[:-1])
    return x if whole else x.clone(memory_format=torch.contiguous_format)


def _stride_bytes(pool: Tensor) -> int:
    return pool.stride(0) * pool.element_size()


def store_window(
    q: Tensor | None, kv: Tensor, norm: Tensor, eps: float, ring: Tensor, tokens: Tokens, cos_sin_cache: Tensor
) -> tuple[Tensor | None, Tensor]:
    (count, size), (_, ring_size, width) = kv.shape, ring.shape
    check_size(size)
    kv, keys, queries, heads, q_stride = _aligned(kv), ring.new_empty(count, width), None, 0, 0
    if q is not None:
        q, heads = _aligned(q), q.shape[1] // size
        queries, q_stride = q.new_empty(count, heads, size), q.stride(0)
    STORE_WINDOW(
        (count, cdiv(1 + heads, BLOCK_LINES)), kv, q, _aligned(norm), cos_sin_cache.contiguous(), tokens.rows,
        tokens.positions, tokens.after, keys, queries, ring, kv.stride(0), q_stride, _stride_bytes(ring), ring_size,
        heads, size, tokens.direct, eps, PACKED=ring.dtype == torch.uint8,
    )  # fmt: skip
    return queries, keys


def attend_sparse(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, heads, size = q.shape
    check_size(size)
    cache, table, ratio, page_size, page_stride, table_stride, count = None, None, 1, 1, 0, 0, 0
    if entries:
        cache, table, ratio = entries
        page_size, page_stride, table_stride = cache.shape[1], _stride_bytes(cache), table.stride(0)
        count = table.shape[1] * page_size
    if chosen is not None:
        chosen, count = chosen.contiguous(), chosen.shape[1]
    # Lists are split until every multiprocessor has its two blocks.
    groups, out = cdiv(heads, BLOCK_HEADS), q.new_empty(num_tokens, heads * size)
    room = max(2 * card(q.device).processors // (num_tokens * groups), 1)
    parts = min(room, MOST_PARTS, cdiv(window + block + count, TILE))
    means = q.new_empty(num_tokens, parts, heads, size) if parts > 1 else out
    masses = q.new_empty(num_tokens, parts, heads, dtype=torch.float32) if parts > 1 else None
    ATTEND_SPARSE(
        (num_tokens, groups, parts), _aligned(q.contiguous()), keys.contiguous(), ring, cache, table, chosen, sinks,
        cos_sin_cache.contiguous(), tokens.rows, tokens.positions, tokens.before, tokens.after, means, masses,
        _stride_bytes(ring), page_stride, table_stride, ring.shape[1], page_size, ratio, count, window, block, heads,
        size, math.log2(math.e) * size**-0.5, floors, PACKED=ring.dtype == torch.uint8, FLOORED=floors is not None,
    )  # fmt: skip
    if masses is not None:
        merge(means, masses, out)
    return out
