"""DeepSeek-V4's attention over a window and entries."""

import math

import torch
from torch import Tensor

from enfilade.kernels.cuda import relay
from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Entries, Tokens
from enfilade.kernels.triton.launching import cdiv, gpu_info
from enfilade.kernels.triton.sparse_attention import MAX_SPLITS, check_size, merge_splits

ATTEND_SPARSE = Kernel("sm70/attend_sparse.cu", PACKED=(0, 1), HAS_FIRST_VALID=(0, 1))
BLOCK_HEADS = 16
TILE = 16
FEW_TOKENS = 8
"""For up to this many, the splits are merged in the same launch."""


def _aligned(x: Tensor) -> Tensor:
    """The float16 tensor, copied unless all its rows start on 16 bytes."""
    if x.dtype != torch.float16:
        raise ValueError(f"the sm70 kernels take float16, not {x.dtype}")
    whole = x.data_ptr() % 16 == 0 and x.stride(-1) == 1 and all(stride % 8 == 0 for stride in x.stride()[:-1])
    return x if whole else x.clone(memory_format=torch.contiguous_format)


def _stride_bytes(pool: Tensor) -> int:
    return pool.stride(0) * pool.element_size()


def attend_in_splits(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, floors: Tensor | None, max_splits: int,
    may_relay: bool = False,
) -> Tensor:  # fmt: skip
    num_tokens, heads, size = q.shape
    check_size(size)
    cache = None
    table = None
    ratio = 1
    page_size = 1
    page_stride = 0
    table_stride = 0
    count = 0
    if entries:
        cache, table, ratio = entries
        page_size = cache.shape[1]
        page_stride = _stride_bytes(cache)
        table_stride = table.stride(0)
        count = table.shape[1] * page_size
    if chosen is not None:
        chosen, count = chosen.contiguous(), chosen.shape[1]
    groups = cdiv(heads, BLOCK_HEADS)
    out = q.new_empty(num_tokens, heads * size)
    num_splits = min(max_splits, cdiv(window + block + count, TILE))
    split_out = q.new_empty(num_tokens, num_splits, heads, size) if num_splits > 1 else out
    split_lse = q.new_empty(num_tokens, num_splits, heads, dtype=torch.float32) if num_splits > 1 else None
    counter = relay.counter(q.device) if may_relay and num_splits > 1 else None
    merging = 0 if counter is None else BLOCK_HEADS  # Further blocks, which merge a head each.
    ATTEND_SPARSE(
        (num_tokens, groups, num_splits + merging), _aligned(q.contiguous()), keys.contiguous(), ring, cache, table,
        chosen, sinks, cos_sin_cache.contiguous(), tokens.rows, tokens.positions, tokens.before, tokens.after,
        split_out, split_lse, _stride_bytes(ring), page_stride, table_stride, ring.shape[1], page_size, ratio, count,
        window, block, heads, size, math.log2(math.e) * size**-0.5, floors, counter, out,
        PACKED=ring.dtype == torch.uint8, HAS_FIRST_VALID=floors is not None,
    )  # fmt: skip
    if split_lse is not None and counter is None:
        merge_splits(split_out, split_lse, out)
    return out


def attend_sparse(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    # Split the lists of keys until every SM has two blocks.
    room = max(2 * gpu_info(q.device).num_sms // (len(q) * cdiv(q.shape[1], BLOCK_HEADS)), 1)
    seen = entries, chosen, block, floors
    splits, is_few = min(room, MAX_SPLITS), len(q) <= FEW_TOKENS
    return attend_in_splits(q, keys, ring, window, sinks, tokens, cos_sin_cache, *seen, splits, may_relay=is_few)
