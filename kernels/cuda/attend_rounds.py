"""Hopper's attention for decoding and a few drafts. It starts to read the cache before the queries are ready."""

import struct
from functools import cache

import torch
from torch import Tensor

from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import HOPPER, KINDS, Kernel
from enfilade.kernels.cuda.paged_boxes import BOX, describe_pages, fits
from enfilade.kernels.cuda.probe import can_build_for_hopper
from enfilade.kernels.layouts import Batch

_SIZES = 128, 256
SCHEDULE_ROUNDS = Kernel("cuda/schedule_rounds.cu", target=HOPPER, KIND=[1])
ATTEND_ROUNDS = Kernel("cuda/attend_rounds.cu", target=HOPPER, overlaps=True, KIND=KINDS.values(), SIZE=_SIZES)
MERGE_ROUNDS = Kernel("cuda/merge_rounds.cu", target=HOPPER, overlaps=True, KIND=KINDS.values(), SIZE=_SIZES)
_WARPS, _WARP_ROWS, _MOST_ROWS = 8, 8, 32
_RECORD_WORDS = 12 + 32
_BARRIER_BYTES = 1024 + 640
"""With the pieces, and the room to align the ring."""
_RING_BYTES, _SM_BYTES = 128 * 1024, 227 * 1024


def takes(q: Tensor, pages: Tensor, batch: Batch) -> bool:
    """With more query rows, Triton's kernel is faster, since its tiles suit Hopper's larger matmuls."""
    suits = q.dtype == pages.dtype and q.dtype in KINDS and q.shape[2] in _SIZES and not batch.first_key
    is_narrow = batch.plan.width * q.shape[1] // pages.shape[2] <= _MOST_ROWS
    return suits and is_narrow and fits(q, pages) and can_build_for_hopper(q.device)


def _schedule(batch: Batch, kv_heads: int, group: int, page_bits: int, num_sms: int) -> Tensor:
    """No kernel overlaps the one that makes it, so all that was stored before is there for those that come after."""
    plan, table = batch.plan, batch.page_table
    known = {} if batch.schedules is None else batch.schedules
    key = plan, batch.first, batch.counts, table.data_ptr(), kv_heads, group  # Tensors hash by identity.
    if key not in known:
        known[key] = records = table.new_empty(3 * num_sms + plan.num_rounds * kv_heads, _RECORD_WORDS)
        columns = plan.rows, plan.offsets, batch.first, batch.counts
        SCHEDULE_ROUNDS(
            (num_sms,), records, table, *columns, table.stride(0), page_bits, plan.num_rounds, kv_heads, group, KIND=1
        )
    return known[key]


@cache
def _ring_for(q_rows: int, team_bits: int, size: int) -> tuple[int, driver.Block]:
    """The number of slots, of which each team gets as many, and the block that has room for them."""
    teams, slot_bytes = _WARPS >> team_bits, 2 * BOX * 2 * size
    query_bytes = 2 * (_WARP_ROWS << team_bits) * 2 * size
    output_bytes = _WARPS * min(q_rows, _WARP_ROWS) * 4 * (size + 4)
    other_bytes = _BARRIER_BYTES + query_bytes + output_bytes
    slots = max(min(_RING_BYTES, _SM_BYTES - other_bytes) // (slot_bytes * teams), 1) * teams
    return slots, driver.Block(32 * (_WARPS + 1), other_bytes + slots * slot_bytes)


def attend_rounds(q: Tensor, pages: Tensor, out: Tensor, batch: Batch, scale: float, num_sms: int) -> None:
    """For the batch's rounds. `scale` includes log2(e), since scores are in base 2."""
    _, _, kv_heads, page_size, size = pages.shape
    table, page_bits = batch.page_table, page_size.bit_length() - 1
    group = q.shape[1] // kv_heads
    q_rows = batch.plan.width * group
    team_bits = (-(-q_rows // _WARP_ROWS) - 1).bit_length()
    slots, block = _ring_for(q_rows, team_bits, size)

    parts = q.new_empty(2 * num_sms, q_rows, size, dtype=torch.float32)
    part_sums = parts.new_empty(2 * num_sms, q_rows, 2)
    records = _schedule(batch, kv_heads, group, page_bits, num_sms)
    heads = struct.pack("3i", q.shape[1], group, -(-(2**16) // group))
    shared_work = out, parts, part_sums, records, heads, q_rows
    macros = {"KIND": KINDS[q.dtype], "SIZE": size}
    cache_operands = describe_pages(pages), table, table.stride(0), page_bits, kv_heads
    ATTEND_ROUNDS.with_block(block, (num_sms,), q, *shared_work, *cache_operands, team_bits, slots, scale, **macros)
    MERGE_ROUNDS((2 * num_sms,), *shared_work, **macros)
