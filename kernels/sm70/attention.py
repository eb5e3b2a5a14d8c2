"""`paged_attention` and `attend_block`: one kernel on tensor cores, with Triton's split, merge and block RoPE."""

import math
from typing import NamedTuple

from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Batch, Rows
from enfilade.kernels.triton.attention import NO_WINDOW, SplitKV, Tiles, attention_passes
from enfilade.kernels.triton.launching import cdiv, power_of_two
from enfilade.kernels.triton.rope import rotate_block

WARP_VALUES, SM_WARPS = 2048, 8
"""A warp holds this many values of the queries, and an SM has registers for this many warps."""
WARP_DIMS = 256
"""A longer head is shared by a team of two warps."""
MAX_SPLITS = 128


def _is_needed(DIMS: int, TEAMS: int, ALIGNED: int, HAS_FIRST_VALID: int, FP8: int) -> bool:
    """The rare cases have only the variant of four teams. An FP8 cache is never one of them."""
    if HAS_FIRST_VALID and DIMS > WARP_DIMS:  # No drafter has such heads.
        return False
    is_usual = bool(ALIGNED and not HAS_FIRST_VALID)
    return is_usual or (TEAMS == 4 and not FP8)


ATTEND = Kernel(
    "sm70/attend.cu", where=_is_needed, DIMS=(64, 128, 256, 512), TEAMS=(1, 4), ALIGNED=(0, 1),
    HAS_FIRST_VALID=(0, 1), FP8=(0, 1),
)  # fmt: skip


class Sequences(NamedTuple):
    """Where the kernel finds each sequence. With no page table, their keys are in rings."""

    page_table: Tensor | None
    rows: Tensor
    offsets: Tensor
    firsts: Tensor
    counts: Tensor


def choose_tiles(dims: int, q_rows: int, is_usual: bool) -> tuple[Tiles, int]:
    """A block's sizes, as `running_softmax.cuh` has them, and its number of teams."""
    team_warps = cdiv(dims, WARP_DIMS)
    team_rows = team_warps * WARP_VALUES // dims
    teams = 1 if is_usual and q_rows <= team_rows else 4
    keys = (32 if teams > 1 else 16) // (2 if dims > 128 else 1)
    warps = teams * team_warps
    per_sm = SM_WARPS // warps
    if team_warps > 1:  # Two blocks keep 32 KiB on its way. More would only add splits, each with 16 KiB of output.
        per_sm = min(per_sm, 2)
    return Tiles(teams * team_rows, keys, warps, 1, per_sm), teams


def are_aligned(q: Tensor, cache: Tensor) -> bool:
    """Whether every head starts on 16 bytes."""
    address_bits = cache.itemsize * (cache.shape[-1] | cache.stride(0)) | cache.data_ptr() | q.data_ptr()
    return address_bits % 16 == 0


def _attend(
    q: Tensor, cache: Tensor, out: Tensor, where: Sequences, sequences: range, longest: int, split: bool, scale: float,
    own: Tensor | None = None, behind: int = NO_WINDOW, ahead: int = 0, floors: Tensor | None = None,
    cache_scales: Tensor | None = None, sinks: Tensor | None = None, first_key: int = 0,
) -> None:  # fmt: skip
    _, _, kv_heads, page_size, size = cache.shape
    group = q.shape[1] // kv_heads
    count = len(sequences)
    dims = max(power_of_two(size), 64)
    q_rows = longest * group
    aligned = are_aligned(q, cache)
    tiles, teams = choose_tiles(dims, q_rows, aligned and floors is None)
    max_splits = min(MAX_SPLITS, count * cdiv(behind + longest, tiles.keys))  # A window may have fewer tiles.
    splits = SplitKV(q, kv_heads, count, q_rows, tiles, max_splits=max_splits) if split else None
    grid = splits.grid if splits else (kv_heads, cdiv(q_rows, tiles.q_rows), count)
    scratch = splits.scratch if splits else (None, None, None)
    target_splits = splits.target_splits if splits else 0
    max_pages = 0 if where.page_table is None else where.page_table.stride(0)
    ATTEND(
        grid, q, cache, own, out, *scratch, *where, cache.stride(0), page_size, max_pages, sequences.start, count,
        target_splits, q_rows, group, size, behind, ahead, scale * math.log2(math.e), floors, first_key, cache_scales,
        None if splits else sinks, DIMS=dims, TEAMS=teams, ALIGNED=aligned, HAS_FIRST_VALID=floors is not None,
        FP8=cache_scales is not None,
    )  # fmt: skip
    if splits:
        splits.combine(out, where.offsets, where.counts, sequences.start, sinks)


def paged_attention(
    q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None, *, window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q = q.contiguous()
    plan = batch.plan
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    where = Sequences(batch.page_table, plan.rows, plan.offsets, batch.first, batch.counts)
    behind = min(window or NO_WINDOW, NO_WINDOW) - 1
    sinks = None if sinks is None else sinks.contiguous()
    for sequences, longest, split in attention_passes(plan):
        _attend(
            q, cache, out, where, sequences, longest, split, scale, behind=behind, cache_scales=cache_scales,
            sinks=sinks, first_key=batch.first_key,
        )  # fmt: skip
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
