"""`paged_attention` and `attend_block`: one kernel on tensor cores, with Triton's split, merge and block RoPE."""

import math
from typing import NamedTuple

from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Batch, Rows
from enfilade.kernels.triton.attention import SplitKV, Tiles, attention_passes
from enfilade.kernels.triton.block_attention import NO_WINDOW
from enfilade.kernels.triton.launching import cdiv, power_of_two
from enfilade.kernels.triton.rope import rotate_block


def _is_needed(ALIGNED: int, HAS_FIRST_VALID: int, WARPS: int, FP8: int, **_: int) -> bool:
    """The rare cases have only the variant of four warps. An FP8 cache is never one of them."""
    is_usual = bool(ALIGNED and not HAS_FIRST_VALID)
    return is_usual or (WARPS == 4 and not FP8)


ATTEND = Kernel(
    "sm70/attend.cu", where=_is_needed, DIMS=(64, 128, 256), WARPS=(1, 4), ALIGNED=(0, 1), HAS_FIRST_VALID=(0, 1),
    FP8=(0, 1),
)  # fmt: skip
WARP_VALUES, SM_WARPS = 2048, 8
"""A warp holds this many values of the queries, and an SM has registers for this many warps."""
MAX_SPLITS = 128


class Sequences(NamedTuple):
    """Where the kernel finds each sequence. With no page table, their keys are in rings."""

    page_table: Tensor | None
    rows: Tensor
    offsets: Tensor
    firsts: Tensor
    counts: Tensor


def _attend(
    q: Tensor, cache: Tensor, out: Tensor, where: Sequences, sequences: range, longest: int, split: bool, scale: float,
    own: Tensor | None = None, behind: int = NO_WINDOW, ahead: int = 0, floors: Tensor | None = None,
    cache_scales: Tensor | None = None,
) -> None:  # fmt: skip
    _, _, kv_heads, page_size, size = cache.shape
    group = q.shape[1] // kv_heads
    count = len(sequences)
    dims = max(power_of_two(size), 64)
    q_rows = longest * group
    address_bits = cache.itemsize * (size | cache.stride(0)) | cache.data_ptr() | q.data_ptr()
    aligned = address_bits % 16 == 0
    warps = 1 if aligned and floors is None and q_rows * dims <= WARP_VALUES else 4
    tiles = Tiles(warps * WARP_VALUES // dims, 0, warps, 1, SM_WARPS // warps)
    splits = SplitKV(q, kv_heads, count, q_rows, tiles, max_splits=MAX_SPLITS) if split else None
    grid = splits.grid if splits else (kv_heads, cdiv(q_rows, tiles.q_rows), count)
    scratch = splits.scratch if splits else (None, None, None)
    target_splits = splits.target_splits if splits else 0
    max_pages = 0 if where.page_table is None else where.page_table.stride(0)
    ATTEND(
        grid, q, cache, own, out, *scratch, *where, cache.stride(0), page_size, max_pages, sequences.start, count,
        target_splits, q_rows, group, size, behind, ahead, scale * math.log2(math.e), floors, cache_scales, DIMS=dims,
        WARPS=warps, ALIGNED=aligned, HAS_FIRST_VALID=floors is not None, FP8=cache_scales is not None,
    )  # fmt: skip
    if splits:
        splits.combine(out, where.offsets, where.counts, sequences.start)


def paged_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None) -> Tensor:
    q = q.contiguous()
    plan = batch.plan
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    where = Sequences(batch.page_table, plan.rows, plan.offsets, batch.first, batch.counts)
    for sequences, longest, split in attention_passes(plan):
        _attend(q, cache, out, where, sequences, longest, split, scale, cache_scales=cache_scales)
    return out


def attend_block(
    qkv: Tensor, cache: Tensor, rows: Rows, row_ids: Tensor, cos_sin_cache: Tensor, q_norm: Tensor, k_norm: Tensor,
    eps: float, window: int, causal: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q, own, *columns = rotate_block(qkv, cache.shape[2], rows, row_ids, cos_sin_cache, q_norm, k_norm, eps)
    block, size = own.shape[3:]
    behind = (window or NO_WINDOW) - 1
    out = q.new_empty(q.shape[0], q.shape[1] * size)
    where = Sequences(None if window else rows.page_table, row_ids, *columns)
    ahead = 0 if causal else min(behind, block)
    _attend(q, cache, out, where, range(len(row_ids)), block, True, size**-0.5, own, behind, ahead, floors)
    return out
