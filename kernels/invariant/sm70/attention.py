"""`paged_attention`, in the order of `splits.cuh`."""

import math

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Batch
from enfilade.kernels.sm70.attention import are_aligned, choose_tiles
from enfilade.kernels.triton.attention import NO_WINDOW, attention_passes
from enfilade.kernels.triton.launching import cdiv, gpu_info, power_of_two

SPLITS = 64
SCRATCH_BYTES = 96 * 2**20
"""The most that unmerged splits take. A batch that needs more takes several launches."""
_WAVES = 4
"""The grid could fill the GPU this many times, so that a long sequence among short ones does not run alone for long."""
_MERGED = 128
"""The values that a block of `MERGE` makes."""


def _is_needed(DIMS: int, TEAMS: int, ALIGNED: int, FP8: int) -> bool:
    return bool(ALIGNED) or (TEAMS == 4 and not FP8)


ATTEND = Kernel(
    "invariant/sm70/attend_splits.cu", where=_is_needed, DIMS=(64, 128, 256, 512), TEAMS=(1, 4), ALIGNED=(0, 1),
    FP8=(0, 1),
)  # fmt: skip
MERGE = Kernel("invariant/sm70/merge_splits.cu")


def _attend(
    q: Tensor, cache: Tensor, out: Tensor, batch: Batch, sequences: range, longest: int, in_parallel: bool,
    scale: float, behind: int, cache_scales: Tensor | None, sinks: Tensor | None,
) -> None:  # fmt: skip
    _, _, kv_heads, page_size, size = cache.shape
    group = q.shape[1] // kv_heads
    q_rows = longest * group
    fitting = SCRATCH_BYTES // (kv_heads * SPLITS * q_rows * (size + 2) * torch.float32.itemsize)
    in_parallel = in_parallel and fitting > 0
    dims, aligned = max(power_of_two(size), 64), are_aligned(q, cache)
    tiles, teams = choose_tiles(dims, q_rows, aligned and in_parallel)
    row_tiles = cdiv(q_rows, tiles.q_rows)
    at_once, sharers = len(sequences), 1
    sums = totals = None
    if in_parallel:
        at_once = cdiv(at_once, cdiv(at_once, fitting))
        wanted_blocks = _WAVES * tiles.per_sm * gpu_info(q.device).num_sms
        sharers = min(power_of_two(cdiv(wanted_blocks, kv_heads * row_tiles * at_once)), SPLITS)
        sums, totals = (q.new_empty(at_once, kv_heads, SPLITS, q_rows, n, dtype=torch.float32) for n in (size, 2))
    spans = batch.plan.offsets, batch.first, batch.counts
    pages = cache.stride(0), page_size, batch.page_table.stride(0)
    rows = q_rows, group, size, behind, batch.first_key
    for first in sequences[::at_once]:
        count = min(at_once, sequences.stop - first)
        ATTEND(
            (kv_heads, row_tiles, count * sharers), q, cache, out, sums, totals, batch.page_table, batch.plan.rows,
            *spans, *pages, first, sharers, *rows, scale * math.log2(math.e), cache_scales, sinks, DIMS=dims,
            TEAMS=teams, ALIGNED=aligned, FP8=cache_scales is not None,
        )  # fmt: skip
        if in_parallel:
            grid = cdiv(q_rows * size, _MERGED), kv_heads, count
            MERGE(grid, sums, totals, out, *spans, first, *rows, cache_scales, sinks)


def paged_attention(
    q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None, *, window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q = q.contiguous()
    out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
    behind = min(window or NO_WINDOW, NO_WINDOW) - 1
    sinks = None if sinks is None else sinks.contiguous()
    for sequences, longest, in_parallel in attention_passes(batch.plan):
        _attend(q, cache, out, batch, sequences, longest, in_parallel, scale, behind, cache_scales, sinks)
    return out
